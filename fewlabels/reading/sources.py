"""A benchmark's name, folders or arrays in; uint8 images (or features), labels and names out."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fewlabels.messages import BadInput
from fewlabels.reading import arrays, checks, datasets, format_1
from fewlabels.reading.benchmarks import BENCHMARKS
from fewlabels.reading.contents import Contents, EncoderFor, read_contents
from fewlabels.reading.datasets import Paths, is_benchmark
from fewlabels.reading.image_files import Thumbnails
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.layout import layout
from fewlabels.reading.listing import Listing
from fewlabels.reading.shape import Shape

__all__ = ["BENCHMARKS", "Data", "Shape", "Split", "is_benchmark", "kind", "load", "may_flip"]

LARGEST_GLYPH = 32


@dataclass
class Split:
    x: Tensor  # uint8 N×C×H×W over channels-last memory, or float32 N×D embeddings
    y: Tensor  # int64 N; -1 for no label
    names: list[str]  # the path inside the folder, or "train/17" for a row of an array


@dataclass
class Data:
    all: Split  # train, then test: they are slices of it
    train: Split
    test: Split  # N = 0 when there is none
    classes: list[str]  # empty when nothing is labelled
    skipped: list[tuple[str, str]]  # name and reason of each image that could not be read
    fingerprint: str  # of the files' bytes, the names, the splits and the labels
    shape: Shape  # of one image as it was read, even if x now holds its features
    pictures: Tensor | Thumbnails | None  # uint8 N×C×h×w, to show to people. A table has none
    emphasis: Tensor | None = None  # (D,) how much each of x's features should count in a distance
    paths: list[Path] | None = None  # each image's file. Arrays have none
    labels_are_answers: bool = False  # the labels are a model's answers, so matching them is no accuracy
    originals: Tensor | None = None  # (N,) for each image, the first row that holds the very same picture
    summary: str = ""  # what was understood, for the user to check


def kind(dataset: Paths) -> str:
    """What decides the default preset, without reading the data: "glyphs" (arrays of small grey images, such as the
    digits), "benchmark", "table" (of embeddings) or "photos"."""
    first = datasets.listed(dataset)[0]  # the others must be of its kind
    if is_benchmark(first):
        return "glyphs" if first == "digits" else "benchmark" if is_benchmark(dataset) else "photos"
    with suppress(BadInput, OSError):  # a folder; or a fault, which `load` will name
        shape = arrays.row_shape(Path(first).expanduser())
        if len(shape) == 1:
            return "table"
        if shape[2:] == (1,) and max(shape) <= LARGEST_GLYPH:
            return "glyphs"
    return "photos"


def may_flip(dataset: Paths) -> bool:
    """A mirrored digit or letter is another one, or none."""
    return "svhn" not in datasets.listed(dataset) and kind(dataset) != "glyphs"


def load(
    dataset: Paths,
    data_dir: str | Path = "data",
    labels: Paths = None,
    max_side: int = 224,
    shape: tuple[int, ...] | None = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    encoder_for: EncoderFor | None = None,
    check: Callable[[Listing], None] | None = None,
) -> Data:
    """Read `dataset`, one or several. `labels` replaces its own labels. `shape`, (C, H, W) or (D,), is what a trained
    model takes. With `encoder_for`, x holds the features that its encoder gives, and not the pixels. `check` may
    refuse the names and labels before any time is spent on the images."""
    if shape is not None and not isinstance(shape, Shape):
        shape = Shape(shape)
    checks.check_sides(shape[1:] if shape else [max_side])
    label_paths, where = datasets.label_paths(labels), " with ".join(datasets.listed(dataset))
    strict = not (label_paths or shape)  # else the folders' own labels matter little
    read_layout = format_1.layout if shape and shape.format_1 else partial(layout, strict=strict)
    listing = datasets.list_datasets(dataset, Path(data_dir).expanduser(), read_layout, may_be_image=bool(shape))
    if shape:
        checks.check_kind(listing, shape, where)
    if label_paths:
        columns = Columns(image_column, label_column)
        listing = datasets.relabelled(listing, label_paths, datasets.folder_name(dataset), columns)
    listing = listing.training_first()
    checks.check_classes(listing, strict, where)
    if check:
        check(listing)

    contents = read_contents(listing, max_side, shape, encoder_for)
    listing = contents.listing.training_first()  # every training image may have been unreadable
    if shape is None:
        checks.check_variety(contents.keys, where)
    classes = listing.ordered_classes()
    described = json.dumps([listing.names, listing.held_out, listing.labels, classes]).encode()
    fingerprint = hashlib.sha256(described + b"".join(contents.digests)).hexdigest()[:16]
    # A benchmark's test set stays whole, so that a score can be set beside the published ones.
    copies = set() if is_benchmark(dataset) else set(checks.leaked(listing, contents.keys, contents.sketches))
    listing = replace(listing, labels=["" if row in copies else label for row, label in enumerate(listing.labels)])
    left_out = {"unreadable files": len(contents.skipped), "test labels of copies of training images": len(copies)}
    data = as_data(replace(contents, listing=listing), classes, fingerprint)
    return replace(data, summary=checks.summary(listing, classes, contents.shape, left_out))


def as_data(contents: Contents, classes: list[str], fingerprint: str) -> Data:
    listing = contents.listing
    number = {label: i for i, label in enumerate(classes)} | {"": -1}
    y = torch.tensor([number[label] for label in listing.labels], dtype=torch.int64)
    n_train, first_row = listing.held_out.count(False), dict[bytes, int]()
    parts = slice(None), slice(n_train), slice(n_train, None)
    every, train, test = (Split(contents.x[part], y[part], listing.names[part]) for part in parts)
    return Data(
        every,
        train,
        test,
        classes,
        contents.skipped,
        fingerprint,
        contents.shape,
        contents.pictures,
        contents.emphasis,
        listing.paths,
        listing.labels_are_answers,
        torch.tensor([first_row.setdefault(key, row) for row, key in enumerate(contents.keys)]),
    )
