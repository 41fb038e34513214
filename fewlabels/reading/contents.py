"""The images of a listing, as pixels or as an encoder's features."""

import os
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fewlabels.features import embeddings
from fewlabels.features.encoder import Encoder
from fewlabels.messages import BadInput, Progress, some
from fewlabels.reading import arrays, checks
from fewlabels.reading.image_files import QUICKER, ImageFiles, Picture, Thumbnails, key_of
from fewlabels.reading.listing import Listing, warn
from fewlabels.reading.pixel_table import pixel_table
from fewlabels.reading.shape import Shape

EncoderFor = Callable[[Shape], Encoder]


@dataclass
class Contents:
    listing: Listing  # of the images that could be read
    shape: Shape
    x: Tensor
    pictures: Tensor | Thumbnails | None
    digests: list[bytes]  # of each image as the user stores it
    keys: list[bytes]  # the same for the same picture, however it is stored
    emphasis: Tensor | None = None
    sketches: np.ndarray | None = None
    skipped: list[tuple[str, str]] = field(default_factory=list)


def as_tensor(pixels: np.ndarray) -> Tensor:
    """N×H×W×C as N×C×H×W, over the same memory."""
    with warnings.catch_warnings(action="ignore"):  # a mapped file larger than the memory is read-only
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2))


def with_scale(shape: Shape, low: float, high: float) -> Shape:
    shape = shape.for_values(low, high)
    if shape.levels and (low < shape.levels[0] or high > shape.levels[1]):
        black, white = shape.levels
        warn(f"the values run from {low:g} to {high:g}, and are clipped to the model's {black:g} to {white:g}")
    return shape


def of_arrays(listing: Listing, max_side: int, shape: Shape | None, encoder_for: EncoderFor | None) -> Contents:
    rows = listing.rows
    assert rows is not None
    shape, keys = shape or arrays.own_shape(rows, max_side), [key_of(row) for row in rows]
    if rows.ndim == 2:
        emphasis = None if listing.emphasis is None else torch.from_numpy(listing.emphasis)
        return Contents(listing, shape, torch.from_numpy(rows), None, keys, keys, emphasis)
    if rows.dtype != np.uint8:
        shape = with_scale(shape, float(rows.min()), float(rows.max()))
    pixels = arrays.to_pixels(rows, shape)
    if encoder_for is None:
        return Contents(listing, shape, as_tensor(pixels), as_tensor(pixels), keys, keys)

    def stream(known: Container[bytes]) -> Iterator[Picture]:
        progress = Progress("image", 0, len(pixels), QUICKER)
        for row, image in enumerate(pixels):
            yield Picture(keys[row] if pixels is rows else key_of(image), image.view)
            progress.show(row)

    encoder = encoder_for(shape)
    features = embeddings.cached(encoder, shape, stream, len(pixels))
    return Contents(listing, shape, features, as_tensor(pixels), keys, keys, encoder.emphasis)


def of_files(listing: Listing, max_side: int, shape: Shape | None, encoder_for: EncoderFor | None) -> Contents:
    assert listing.paths is not None
    home = os.path.abspath(listing.paths[0]).removesuffix(os.path.normpath(listing.names[0]))
    files = ImageFiles(listing.paths, home)

    def skipped() -> list[tuple[str, str]]:
        found = [(listing.names[row], why) for row, why in sorted(files.skipped.items())]
        if not files.facts:
            raise BadInput(f"no image can be read: {checks.reasons(found)}")
        return found

    skipped()
    shape = shape or Shape((3, *[min(max_side, listing.side or files.usual_side())] * 2))
    if extremes := files.extremes():
        shape = with_scale(shape, *extremes)
    pictures: Tensor | Thumbnails
    if encoder_for is None:
        x = pictures = as_tensor(pixel_table(files, shape))
        emphasis = None
    else:
        encoder = encoder_for(shape)
        x = embeddings.cached(encoder, shape, partial(files.pictures, shape, True), len(files.facts))
        pictures, emphasis = files.thumbnails(shape), encoder.emphasis

    if skipped():
        warn(f"skipped {len(files.skipped):,} unreadable: {checks.reasons(skipped())}")
    if paged := [listing.names[row] for row, facts in files.facts.items() if facts.has_more_pages]:
        warn(f"reading only the first page or frame of {len(paged):,} files that have several: {some(paged)}")
    digests = [bytes.fromhex(facts.digest) for facts in files.facts.values()]
    readable = listing.take(list(files.facts))
    return Contents(readable, shape, x, pictures, digests, files.keys(), emphasis, files.sketches(), skipped())


def read_contents(listing: Listing, max_side: int, shape: Shape | None, encoder_for: EncoderFor | None) -> Contents:
    """At `shape`, or else at the images' own size up to `max_side`. With `encoder_for`, x holds features."""
    if listing.rows is not None:
        return of_arrays(listing, max_side, shape, encoder_for)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about large pictures and odd metadata
        return of_files(listing, max_side, shape, encoder_for)
