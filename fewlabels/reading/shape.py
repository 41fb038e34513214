"""What a model takes, and how pictures become that."""

from collections.abc import Sequence
from typing import Any

Levels = tuple[float, float]  # the values that are black and white

USUAL_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
DIM = 64  # data that stays below this is taken to have a scale of its own, not to be dark 8-bit data
UNIT = (0.0, 1.0)


class Shape(tuple[int, ...]):
    """(C, H, W), or (D,) for a table. It also carries how a model's images were read.

    `levels` is the scale of pixels that are not 8-bit, if the model saw any. `format_1` reads as such runs did.
    """

    levels: Levels | None
    format_1: bool

    def __new__(cls, sides: Sequence[int], levels: Levels | None = None, format_1: bool = False) -> "Shape":
        shape = super().__new__(cls, sides)
        shape.levels, shape.format_1 = levels, format_1
        return shape

    def reading(self) -> dict[str, Any] | None:
        """What a run stores, beside the sides, to read more images in the same way."""
        return None if self.format_1 else {"crop": "whole", "levels": self.levels and list(self.levels)}

    @classmethod
    def restore(cls, sides: Sequence[int], reading: dict[str, Any] | None) -> "Shape":
        """A stored run's. Format 1 has no `reading`."""
        if reading is None:
            return cls(sides, format_1=True)
        levels = reading.get("levels")
        return cls(sides, (levels[0], levels[1]) if levels else None)

    def for_values(self, low: float, high: float) -> "Shape":
        """This shape, with a scale for values from `low` to `high`. A scale that it has stays, except that 0 to 1
        is another spelling of 0 to 255, and of the deeper scales."""
        own = levels_for(low, high)
        respelt = any({own, self.levels} == {UNIT, (0, white)} for white in USUAL_WHITES)
        return self if self.format_1 or (self.levels and not respelt) else Shape(self, own)

    def preparation(self) -> str:
        """How to make the model's input from a picture, for somebody who does not have this package."""
        if len(self) == 1:
            return (
                f"The input is a float32 table, N × {self[0]}, of the same kind of embeddings as the model learnt from."
            )
        channels, height, width = self
        steps = [f"Turn the picture upright by its EXIF tag, and convert it to {'RGB' if channels == 3 else 'grey'}."]
        if self.format_1:
            steps += [
                "Lay what is transparent over white, and map 16-bit values from 0..65535 to 0..255.",
                f"Cut out the largest middle part that has the proportions of {width} × {height} (width × height),",
                "and resize that to this size with antialiased bicubic interpolation.",
            ]
        else:
            if self.levels:
                black, white = self.levels
                steps += [f"Unless it is 8-bit, map its values linearly from {black:g}..{white:g} to 0..255, and clip."]
            steps += [
                "Lay what is transparent over white, or over black if what is visible is itself nearly white.",
                f"Resize the whole picture to {width} × {height} (width × height), without cropping or padding,",
                "with antialiased bicubic interpolation, as Pillow's resize does.",
            ]
        return " ".join([*steps, f"Pass uint8 values from 0 to 255, as N × {channels} × {height} × {width}."])


def levels_for(low: float, high: float) -> Levels:
    """The scale for a data set whose values run from `low` to `high`: the least usual one that holds them all."""
    if low < 0:
        return (-1.0, 1.0) if low >= -1 and high <= 1 and high - low > 1.5 else (low, max(high, 0))
    if high <= 1:
        return UNIT
    if high < DIM:
        return 0, high
    return 0, next((white for white in USUAL_WHITES if high <= white), high)
