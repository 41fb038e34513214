"""An .npz or .npy file as a listing, and its images as 8-bit pixels."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from fewlabels.messages import BadInput, some
from fewlabels.reading import pixels
from fewlabels.reading.listing import Listing, check_count, warn
from fewlabels.reading.shape import Shape
from fewlabels.reading.split_names import words

ENDINGS = (".npz", ".npy")
MAX_BYTES = 64 * 10**9
SPLITS = {
    "train": ("", "train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
CONTENTS = {
    "x": ("x", "images", "imgs", "data", "features", "embeddings", "arr_0"),
    "y": ("y", "labels", "label", "targets", "target", "arr_1"),
    "names": ("names", "filenames", "paths"),
}
MEANINGS = {"classes": "classes", "class_names": "classes", "emphasis": "emphasis"} | {
    spelling.strip("_"): f"{split}_{content}"
    for split, prefixes in SPLITS.items()
    for content, stems in CONTENTS.items()
    for prefix in prefixes
    for stem in stems
    for spelling in (f"{prefix}_{stem}", f"{stem}_{prefix}")
}
CHANNELS = (1, 3, 4)
CHUNK_VALUES = 2**22  # converted at a time, so that no array is copied whole as floats


@contextmanager
def members(path: Path) -> Iterator[dict[str, IO[bytes]]]:
    """The file's arrays, unread, by their keys. A fault in them, here or in the caller, becomes `BadInput`."""
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".npy":
                yield {"train_x": file}
                return
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {name.removesuffix(".npy"): archive.open(name) for name in names}
        except BadInput:
            raise
        except MemoryError:
            raise BadInput(f"{path} does not fit into the memory; use a folder") from None
        except Exception:  # zipfile, zlib and numpy each have their own
            raise BadInput(f"{path} is damaged, cut short or not an {path.suffix} file") from None


def header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    is_first = np.lib.format.read_magic(member) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(member)
    member.seek(0)
    return shape, dtype


def keys_by_meaning(keys: list[str], path: Path) -> dict[str, str]:
    """Our name for each array -> its key in the file. Our own spelling wins over any other."""
    found: dict[str, str] = {}
    for key in keys:
        meaning = MEANINGS.get("_".join(words(key)))
        if meaning and (meaning == key or meaning not in keys) and found.setdefault(meaning, key) != key:
            raise BadInput(f"{path} has both {found[meaning]} and {key}: name the one to be read {meaning}")
    return found


def row_shape(path: Path) -> tuple[int, ...]:
    """(H, W, C) or (D,), from the header alone."""
    with members(path) as found:
        shape, _ = header(found[keys_by_meaning(list(found), path)["train_x"]])
        return channels_last(np.broadcast_to(0, shape)).shape[1:]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By our names for them. The limits are checked on the headers, before anything is unpacked."""
    with members(path) as found:
        keys = keys_by_meaning(list(found), path)
        if not any(f"{split}_x" in keys for split in SPLITS):
            raise BadInput(f"{path} has no array named train_x; it holds {some(list(found)) or 'nothing'}")
        if unused := sorted(set(found) - set(keys.values())):
            warn(f"{path}: ignoring {some(unused)}; the arrays read are train_x, train_y, test_x, test_y and classes")
        headers = {meaning: header(found[key]) for meaning, key in keys.items()}
        if pickled := [keys[meaning] for meaning, (_, dtype) in headers.items() if dtype.hasobject]:
            raise BadInput(f"{path}: {pickled[0]} holds pickled objects, which are unsafe; save numbers or str")
        if sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values()) > MAX_BYTES:
            raise BadInput(f"{path} unpacks to more than {MAX_BYTES // 10**9} GB, which is the limit; use a folder")
        check_count(sum(shape[0] for name, (shape, _) in headers.items() if name.endswith("_x") and shape), path)
        return {meaning: np.lib.format.read_array(found[key]) for meaning, key in keys.items()}


def channels_last(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[..., None]
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 and x.shape[3] not in CHANNELS and x.shape[1] in CHANNELS else x


def checked_rows(array: np.ndarray, where: str) -> np.ndarray:
    """Finite images N×H×W×C, or finite float32 N×D."""
    x = channels_last(array)
    is_shaped = x.ndim == 2 or (x.ndim == 4 and x.shape[3] in CHANNELS)
    if x.dtype.kind not in "biuf" or not is_shaped or 0 in x.shape[1:]:
        wanted = "images (N×H×W, N×H×W×C or N×C×H×W, with 1, 3 or 4 channels) or embeddings (N×D)"
        raise BadInput(f"{where} is {array.dtype} of shape {array.shape}, but must be {wanted}")
    if x.ndim == 2:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x, dtype=np.float32)
    if x.dtype.kind == "f" and len(bad := np.flatnonzero(~np.isfinite(x).all(axis=tuple(range(1, x.ndim))))):
        raise BadInput(f"{where} has NaN or infinity in {len(bad):,} of its rows, first in row {bad[0]}")
    return x


def text(array: np.ndarray) -> list[str]:
    return [(v.decode(errors="replace") if isinstance(v, bytes) else str(v)).strip() for v in array.ravel().tolist()]


def checked_labels(y: np.ndarray, n: int, classes: list[str], blanks: frozenset[str], where: str) -> list[str]:
    """`y` as the names of classes, with "" for no label. Text in `blanks` is no label."""
    if y.ndim == 2 and len(y) == n and y.shape[1] > 1 and y.dtype.kind in "biuf":
        if not np.isin(y, (0, 1)).all() or (y.sum(1) > 1).any():
            raise BadInput(f"{where} has {y.shape[1]} columns, so it must be one-hot: at most one 1 in a row of 0s")
        y = np.where(y.any(1), y.argmax(1), -1)
    if y.shape not in ((n,), (n, 1)):
        raise BadInput(f"{where} has shape {y.shape}, but must hold one label for each of {n:,} rows")
    y = y.reshape(n)
    if y.dtype.kind in "US":
        blanks = blanks.difference(classes)
        labels = ["" if label in blanks else label for label in text(y)]
        if classes and (unknown := sorted(set(labels) - {"", *classes})):
            raise BadInput(f"{where} has {some(unknown)}, which classes does not list")
        return labels
    if y.dtype.kind == "f":
        y = np.where(np.isnan(y), -1, y)
    if y.dtype.kind not in "biuf" or not (np.isfinite(y) & (y == np.floor(y * 1.0)) & (y >= -1)).all():
        raise BadInput(f"{where} must hold text or whole numbers from 0, with -1 for no label")
    if classes and n and y.max() >= len(classes):
        raise BadInput(f"{where} has the label {y.max()}, but classes names only 0 to {len(classes) - 1}")
    return ["" if i < 0 else classes[i] if classes else str(i) for i in map(int, y.tolist())]


def stacked(parts: dict[str, np.ndarray]) -> np.ndarray:
    """One array of the rows of all, which are named for a message."""
    (first, model), *others = parts.items()
    for name, x in others:
        if x.shape[1:] != model.shape[1:]:
            raise BadInput(f"{first} has rows of shape {model.shape[1:]}, but {name} has {x.shape[1:]}")
        if x.dtype != model.dtype and not x.dtype.kind == model.dtype.kind == "f":
            raise BadInput(f"{first} is {model.dtype}, but {name} is {x.dtype}: save them alike")
    return np.concatenate(list(parts.values())) if others else model


def list_arrays(path: Path, blanks: frozenset[str]) -> Listing:
    arrays = read_arrays(path)
    listing = Listing([], [], [], classes=text(arrays.get("classes", np.array([]))))
    if len(set(listing.classes) - {""}) != len(listing.classes):
        raise BadInput(f"{path}: classes has a blank or repeated name")
    parts = {}
    for split in SPLITS:
        x = arrays.get(f"{split}_x", np.array([]))
        if x.size:
            x = parts[f"{path}: {split}_x"] = checked_rows(x, f"{path}: {split}_x")
        y = arrays.get(f"{split}_y", np.full(len(x), -1))
        listing.labels += checked_labels(y, len(x), listing.classes, blanks, f"{path}: {split}_y")
        names = arrays.get(f"{split}_names")
        if names is not None and names.shape != (len(x),):
            raise BadInput(f"{path}: {split}_names has shape {names.shape}, but there are {len(x):,} rows to name")
        listing.names += [f"{split}/{i}" for i in range(len(x))] if names is None else names.astype(str).tolist()
        listing.held_out += [split != "train"] * len(x)
    if not parts:
        raise BadInput(f"{path}: train_x is empty")
    listing.rows = stacked(parts)
    if "emphasis" in arrays:
        listing.emphasis = checked_rows(arrays["emphasis"].reshape(1, -1), f"{path}: emphasis")[0]
        if listing.emphasis.shape != listing.rows.shape[1:]:
            raise BadInput(f"{path}: emphasis must hold one number for each column of a table")
    return listing


def own_shape(rows: np.ndarray, max_side: int) -> Shape:
    """Images keep their size, square or not, up to `max_side`."""
    if rows.ndim == 2:
        return Shape(rows.shape[1:])
    _, height, width, channels = rows.shape
    longer = max(height, width, max_side)
    return Shape((min(channels, 3), *(max(1, round(side * max_side / longer)) for side in (height, width))))


def to_pixels(rows: np.ndarray, shape: Shape) -> np.ndarray:
    """Images of any type and size as contiguous uint8 N×H×W×C of this shape."""
    fits = rows.shape[1:] == (*shape[1:], shape[0])
    if fits and rows.dtype == np.uint8:
        return np.ascontiguousarray(rows)
    result = np.empty((len(rows), *shape[1:], shape[0]), np.uint8)
    size = max(1, CHUNK_VALUES // rows[0].size)
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        if chunk.dtype != np.uint8:
            assert shape.levels is not None
            chunk = pixels.to_bytes(chunk, shape.levels)
        result[start : start + size] = chunk if fits else [pixels.fit(pixels.as_image(x), shape) for x in chunk]
    return result
