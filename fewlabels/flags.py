"""Flags that check their values, presets, and the settings that come of them."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from fewlabels.messages import say

Preset = Mapping[str, Any]
PRECISIONS = ("auto", "gpu-only", "fp32", "bf16", "fp16")


def number(kind: type, low: float, high: float, wanted: str) -> Callable[[str], Any]:
    """An argparse type for a finite int or float in [low, high]."""

    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return convert


count = number(int, 1, 2**31, "a whole number from 1 to 2^31")
whole = number(int, 0, 2**32, "a whole number from 0 to 2^32")
several = number(int, 2, 2**20, "2 or more")
side = number(int, 8, 1024, "8 to 1024")
positive = number(float, 1e-30, 1e30, "a number above 0")
non_negative = number(float, 0, 1e30, "a number, 0 or more")
fraction = number(float, 0, 1, "a number from 0 to 1")
switch = argparse.BooleanOptionalAction


def spelt(name: str) -> str:
    """A setting's flag."""
    return "--" + name.replace("_", "-")


class Settings(argparse.Namespace):
    """A run's settings, which nobody can change. `typed` holds those that the user gave as flags."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"the settings are resolved: `{name}` cannot change")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def completed(self, **values: Any) -> "Settings":
        """A copy, with the settings that could not be known before the data was read."""
        return Settings(**vars(self) | values)

    def note_unused(self, names: Iterable[str], why: str) -> None:
        """Tell the user which of these flags they typed in vain."""
        if unused := [spelt(name) for name in names if name in self.typed]:
            say(f"warning: ignoring {', '.join(unused)}: {why}")


class PlainParser(argparse.ArgumentParser):
    """Its help keeps the description's lines, and an error is one line."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


class Parser(PlainParser):
    """The flags that every method has. A setting comes from its flag, else from the preset, else from the default."""

    def __init__(self, description: str | None, presets: Iterable[str]) -> None:
        super().__init__(description)
        add = self.add_argument_group("run").add_argument
        add("--preset", choices=list(presets), help="a row of the script's table; the default suits the data set")
        add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
        add("--resume", metavar="DIR", help="carry this run on")
        add("--seed", type=whole, default=0, help="decides every random draw")
        add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        add("--precision", choices=PRECISIONS, default="auto", help="the encoder's; auto is 16 bits where that is fast")
        add("--compile", action=switch, default=False, help="torch.compile the step, which takes a minute or more")
        add("--save-seconds", type=non_negative, default=120, help="the longest time between checkpoints")

    def typed(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The settings that the user typed, and no defaults."""
        unset = argparse.Namespace(**{action.dest: ... for action in self._actions})
        return {name: value for name, value in vars(self.parse_args(argv, unset)).items() if value is not ...}

    def resolve(self, *presets: Preset, typed: Preset) -> Settings:
        """The defaults, overridden by each preset in turn, and then by what was typed."""
        values = vars(self.parse_args([]))
        for preset in (*presets, typed):
            values.update(preset)
        return Settings(**values | {"typed": dict(typed)})

    def restore(self, config: Preset) -> Settings:
        """The settings of a stored run."""
        return Settings(**{**vars(self.parse_args([])), **config})
