"""What the commands share: flags that check their values, presets, and one-line errors."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

Row = Mapping[str, Any]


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
positive = number(float, 1e-30, 1e30, "a number above 0")
non_negative = number(float, 0, 1e30, "a number, 0 or more")
fraction = number(float, 0, 1, "a number from 0 to 1")
switch = argparse.BooleanOptionalAction


class Parser(argparse.ArgumentParser):
    """The flags that every method has. A setting comes from its flag, else from the preset, else from the default."""

    def __init__(self, doc: str | None, presets: Mapping[str, Row]) -> None:
        super().__init__(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        self.typed: dict[str, Any] = {}
        add = self.add_argument_group("data and run").add_argument
        add("--dataset", default="digits", metavar="NAME|PATH", help="digits, a benchmark's name, a folder or an .npz")
        add("--labels", metavar="FILE.csv", help="image names and labels, for a folder")
        add("--data-dir", default="data", metavar="DIR", help="where benchmarks are kept")
        add("--image-size", type=number(int, 8, 1024, "8 to 1024"), default=224, help="shrink larger images to this")
        add("--flip", action=switch, default=True, help="mirror images at random (not for digits, text or signs)")
        add("--preset", choices=list(presets), help="a row of the script's table; the default suits the data set")
        add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
        add("--resume", metavar="DIR", help="carry this run on")
        add("--seed", type=whole, default=0, help="decides every random draw")
        add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        add("--compile", action=switch, default=False, help="torch.compile the step, which takes a minute or more")
        add("--save-seconds", type=non_negative, default=120, help="the longest time between checkpoints")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def given(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The settings that the user typed, and no defaults."""
        unset = argparse.Namespace(**{action.dest: ... for action in self._actions})
        self.typed = {name: value for name, value in vars(self.parse_args(argv, unset)).items() if value is not ...}
        return self.typed

    def resolve(self, *rows: Row) -> argparse.Namespace:
        """The defaults, overridden by each row in turn."""
        settings = vars(self.parse_args([])) | {"typed": self.typed}
        for row in rows:
            settings |= row
        return argparse.Namespace(**settings)
