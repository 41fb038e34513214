"""One image file to 8-bit pixels, within a budget of memory that all threads share."""

import hashlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageMode, UnidentifiedImageError

from fewlabels.reading import format_1
from fewlabels.reading.folders import UNREADABLE
from fewlabels.reading.shape import Levels, Shape

VERSION = 2  # of the cache: raise it whenever this file would give other pixels or facts
MAX_PIXELS = 250_000_000  # in one file; the largest phone cameras make 200 million
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this number, from the header alone
# Blocks of this size go back to the system when freed. Pillow's usual 16 MB would stay with each thread that used them.
Image.core.set_block_size(2**26)

MEMORY = 1_100_000_000  # bytes, for all the files that are being decoded at one time
COPIES = {"WEBP": 4, "AVIF": 4, "JPEG2000": 6, "TIFF": 2}  # of the picture, that a format's decoder holds
TILE = 1024  # a picture is converted in squares of this side, so that it is never copied whole
TILE_MEMORY = 48  # bytes that converting takes, for each pixel of a tile
REDUCING_GAP = 3  # averaging blocks down to this multiple of the final size cannot be told from bicubic all the way
NEARLY_WHITE = 215  # the mean brightness above which a picture would be lost on a white ground
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270",
         7: "TRANSVERSE", 8: "ROTATE_90"}  # fmt: skip

Box = tuple[int, int, int, int]
Extent = tuple[float, float, float, float]


class Unreadable(Exception):
    """Its message says why a file gives no picture."""


class Facts(NamedTuple):
    """What must be known of every file before any is scaled."""

    digest: str  # of its bytes
    side: int  # the longer one
    extremes: Levels | None  # its least and greatest value, unless it is 8-bit
    has_more_pages: bool


class Budget:
    """Bytes that threads borrow. They are served in turn, so small files cannot starve a large one."""

    def __init__(self, total: int) -> None:
        self.free, self.turn, self.changed = total, threading.Lock(), threading.Condition()

    @contextmanager
    def borrow(self, amount: int) -> Iterator[None]:
        with self.turn, self.changed:
            self.changed.wait_for(lambda: self.free >= amount)
            self.free -= amount
        try:
            yield
        finally:
            with self.changed:
                self.free += amount
                self.changed.notify()


budget = Budget(MEMORY)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The file with its header read. Whatever goes wrong with it, here or in the caller, becomes `Unreadable`."""
    try:
        if path.suffix.lower() in UNREADABLE:
            raise ValueError(f"{path.suffix} files cannot be read; convert it to JPEG or PNG")
        if not path.is_file() and path.exists():  # opening a pipe would wait for ever
            raise ValueError("cannot be opened")
        with closing(Image.open(path)) as file:
            yield file
    except UnidentifiedImageError:
        raise Unreadable("not an image, or damaged") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except Exception as error:  # Pillow's readers raise many kinds on damaged files
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def progressive_bytes(file: Any) -> int:
    """A progressive JPEG keeps two bytes for each of its values until its last pass, at whatever size it is wanted."""
    if not file.info.get("progressive"):
        return 0
    samples = [across * down for _, across, down, _ in file.layer]  # colour may have fewer than brightness
    return 2 * file.width * file.height * sum(samples) // max(samples)


@contextmanager
def room_for(file: Image.Image, side: int) -> Iterator[Extent | None]:
    """Wait for the memory that decoding `file` for use at this `side` will take, and free it afterwards. If it will be
    decoded smaller, this gives the part that the picture then fills."""
    mode = ImageMode.getmode(file.mode)
    needed = progressive_bytes(file)
    drafted = file.draft(None, (side, side))  # a JPEG decodes several times faster at 1/2, 1/4 or 1/8 size
    area, depth = file.width * file.height, 4 if len(mode.bands) > 1 else np.dtype(mode.typestr).itemsize
    needed += area * depth * COPIES.get(file.format or "", 1) * (2 if is_deep_colour(file) else 1)
    needed += 16 * (file.width + file.height)  # for the decoder's rows, and a pointer to each
    if needed > MEMORY:
        raise ValueError(f"decoding it would take {needed / 1e9:.1f} GB, and the limit is {MEMORY / 1e9} GB")
    with budget.borrow(min(MEMORY, needed + TILE_MEMORY * min(area, TILE**2) + 8 * min(area, (6 * side) ** 2))):
        try:
            yield drafted[1] if drafted else None
        finally:
            file.close()


def raw_mode(tile: Any) -> str:
    """How the values in one part of a file are laid out, in Pillow's words."""
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def is_deep_colour(file: Image.Image) -> bool:
    """16 bits for each of red, green and blue. It can be told only before the file is loaded."""
    tiles = getattr(file, "tile", None)
    return bool(tiles) and raw_mode(tiles[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")  # type: ignore[index]


def is_deep(file: Image.Image) -> bool:
    return file.mode == "F" or file.mode.startswith("I") or is_deep_colour(file)


def deep_values(file: Any, path: Path) -> Callable[[Box], np.ndarray]:
    """Load a file that is not 8-bit, and return a function from a box to its values as floats, H×W or H×W×C."""
    if not is_deep_colour(file):
        file.load()
        return lambda box: np.array(file.crop(box), np.float32)
    # Pillow keeps only the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low.
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    low: Any
    with Image.open(path) as low:
        for i, tile in enumerate(low.tile):
            swapped = raw_mode(tile)[:-1] + other[raw_mode(tile)[-1]]
            parts = (*tile[:3], (swapped, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped)
            low.tile[i] = getattr(tile, "_make", tuple)(parts)
        low.load()
    file.load()
    return lambda box: np.array(file.crop(box), np.float32) * 256 + np.asarray(low.crop(box))


def tiles(size: tuple[int, int], factors: tuple[int, int] = (1, 1)) -> Iterator[Box]:
    """Boxes that cover a picture, with sides that are multiples of `factors`."""
    (width, height), (across, down) = size, (factor * max(1, TILE // factor) for factor in factors)
    for top, left in itertools.product(range(0, height, down), range(0, width, across)):
        yield left, top, min(left + across, width), min(top + down, height)


def extremes(file: Image.Image, path: Path) -> Levels:
    values, found = deep_values(file, path), []
    for box in tiles(file.size):
        colours = np.atleast_3d(values(box))[..., :3]
        if (finite := colours[np.isfinite(colours)]).size:
            found += [float(finite.min()), float(finite.max())]
    return min(found, default=0), max(found, default=0)


def examine(path: Path) -> Facts:
    with opened(path) as file:
        side, deep = max(file.size), is_deep(file)
        with path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        # A phone's JPEG (MPO) has its preview or its depth map as a second picture.
        has_more_pages = file.format != "MPO" and getattr(file, "is_animated", False)
        if not deep:
            return Facts(digest, side, None, has_more_pages)
        with room_for(file, side):
            return Facts(digest, side, extremes(file, path), has_more_pages)


def to_bytes(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)


def eight_bit(file: Image.Image, path: Path, levels: Levels | None) -> Callable[[Box], Image.Image]:
    """Load a file, and return a function from a box to that part of it in RGB or RGBA."""
    if not is_deep(file):
        file.load()
        return lambda box: file.crop(box).convert("RGBA" if file.has_transparency_data else "RGB")
    deep = deep_values(file, path)

    def part(box: Box) -> Image.Image:
        assert levels is not None
        values = np.atleast_3d(deep(box))
        image = Image.fromarray(to_bytes(np.broadcast_to(values[..., :3], (*values.shape[:2], 3)), levels))
        if file.mode == "RGBA":
            image.putalpha(Image.fromarray((values[..., 3] // 256).astype(np.uint8)))
        elif "transparency" in file.info:
            image.putalpha(Image.fromarray((values != file.info["transparency"]).any(2)))
        return image

    return part


def reduced(file: Image.Image, path: Path, shape: Shape) -> tuple[Image.Image, Extent | None]:
    """The picture in 8 bits and no larger than resizing needs, and the box of it that the picture fills."""
    if file.mode in ("RGB", "L") and not file.has_transparency_data and not is_deep(file):
        file.load()
        return file, None
    part = eight_bit(file, path, shape.levels)
    across, down = (max(1, side // (REDUCING_GAP * max(shape[1:]))) for side in file.size)
    small = Image.new(part((0, 0, 1, 1)).mode, (-(-file.width // across), -(-file.height // down)))
    for box in tiles(file.size, (across, down)):
        small.paste(part(box).reduce((across, down)), (box[0] // across, box[1] // down))
    return small, (0, 0, file.width / across, file.height / down)


def as_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 H×W×C."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def upright(image: Image.Image, file: Image.Image) -> Image.Image:
    with suppress(Exception):  # no orientation, or damaged EXIF beside good pixels
        return image.transpose(Image.Transpose[TURNS[file.getexif()[ExifTags.Base.Orientation]]])
    return image


def opaque(image: Image.Image) -> Image.Image:
    """RGBA laid over white; or over black, if it would be lost on white."""
    brightness, alpha = np.asarray(image.convert("LA"), np.float32).reshape(-1, 2).T
    ground = "black" if brightness @ alpha > NEARLY_WHITE * alpha.sum() else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def fit(image: Image.Image, shape: Shape, box: Extent | None = None) -> np.ndarray:
    """An 8-bit picture, or its `box`, squashed to `shape`, as H×W×C."""
    channels, height, width = shape
    if shape.format_1:
        box = format_1.middle(image, shape)
    image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=REDUCING_GAP)
    if image.mode == "RGBA":
        image = opaque(image)
    return np.asarray(image.convert("RGB" if channels == 3 else "L")).reshape(height, width, channels)


def decode(path: Path, shape: Shape) -> np.ndarray:
    """One file's first page, upright, as uint8 H×W×C."""
    with opened(path) as file, room_for(file, max(shape[1:])) as drafted:
        if shape.format_1:
            file.load()
            return fit(upright(format_1.to_rgb(file), file), shape)
        image, box = reduced(file, path, shape)
        # Turning comes last, when the picture is small. A quarter turn swaps the sides to which it must be squashed.
        turned = upright(Image.new("L", (2, 1)), file).width == 1
        pixels = fit(image, Shape((shape[0], shape[2], shape[1])) if turned else shape, box or drafted)
        small = upright(as_image(pixels), file)
        return np.asarray(small).reshape(shape[1], shape[2], shape[0])
