"""The flags that say what to read, and reading as they say."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from fewlabels.features import embeddings
from fewlabels.features.encoder import Encoder
from fewlabels.flags import Settings, side
from fewlabels.reading.sources import Data, Shape, Split, load

FLAGS = ("dataset", "labels", "data_dir")  # those that --predict reads too, and that --resume may change


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset", default="digits", metavar="NAME|PATH", help="digits, a benchmark's name, a folder or an .npz")
    add("--labels", metavar="FILE.csv", help="image names and labels, for a folder")
    add("--data-dir", default="data", metavar="DIR", help="where benchmarks are kept")
    add("--image-size", type=side, default=224, help="shrink larger images to this")


def read(args: Settings, shape: Shape | None = None, encoder_for: Callable[[Shape], Encoder] | None = None) -> Data:
    """The data that the flags name, at a model's `shape` if one is given. With `encoder_for`, x holds the features
    that its encoder gives, and not the pixels."""
    data = load(args.dataset, args.data_dir, args.labels, args.image_size, shape)
    if encoder_for is None or len(data.shape) == 1:
        return data
    encoder = encoder_for(data.shape)
    x, n = embeddings.cached(encoder, data.all.x), len(data.train.y)
    parts = (Split(x[part], data.all.y[part], data.all.names[part]) for part in (slice(None), slice(n), slice(n, None)))
    return replace(data, **dict(zip(("all", "train", "test"), parts, strict=True)), emphasis=encoder.emphasis)
