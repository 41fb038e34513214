"""The flags that say what to read, and reading as they say."""

import argparse
from collections.abc import Callable
from typing import Any

from fewlabels.flags import Settings, side
from fewlabels.messages import say
from fewlabels.reading import format_1_resume
from fewlabels.reading.contents import EncoderFor
from fewlabels.reading.listing import Listing
from fewlabels.reading.sources import Data, Shape, load

DATA_DIR = "data"
# Those that --predict reads too, and that --resume may change.
FLAGS = ("dataset", "labels", "data_dir", "image_column", "label_column")


class OnceOrMore(argparse.Action):
    """A str if the flag is given once, and a list if it is given again."""

    filling: argparse.Namespace | None = None
    values: list[str]

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if namespace is not self.filling:  # the first time in this command line, so the default is dropped
            self.filling, self.values = namespace, []
        self.values = [*self.values, value]
        setattr(namespace, self.dest, value if len(self.values) == 1 else self.values)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    what = "digits, a benchmark's name, a folder, an .npz or an .npy; repeat it for more"
    add("--dataset", action=OnceOrMore, default="digits", metavar="NAME|PATH", help=what)
    add("--labels", action=OnceOrMore, metavar="FILE.csv", help="image names and labels; repeat it for more")
    add("--image-column", metavar="HEADING|N", help="the label file's column of images, if two could be")
    add("--label-column", metavar="HEADING|N", help="likewise, its column of labels")
    add("--data-dir", default=DATA_DIR, metavar="DIR", help="where benchmarks are kept")
    add("--image-size", type=side, default=224, help="shrink larger images to this")


def read(
    args: Settings,
    shape: Shape | None = None,
    encoder_for: EncoderFor | None = None,
    check: Callable[[Listing], None] | None = None,
) -> Data:
    """The data that the flags name, at a model's `shape` if one is given, and a summary of it for the user.

    With `encoder_for`, x holds the features that its encoder gives, and not the pixels. `check` sees the names and
    labels before any image is decoded.
    """
    settings = vars(args)
    if shape is None and settings.get("resume"):
        shape = Shape.restore(args.shape, args.reading)
    if shape and shape.format_1 and settings.get("resume"):
        data = format_1_resume.read(args, shape, encoder_for)
    else:
        if not args.labels and "typed" in settings:
            args.note_unused(("image_column", "label_column"), "there is no --labels file")
        data = load(
            args.dataset,
            args.data_dir,
            args.labels,
            args.image_size,
            shape,
            image_column=settings.get("image_column"),
            label_column=settings.get("label_column"),
            encoder_for=encoder_for,
            check=check,
        )
    say(data.summary)
    return data
