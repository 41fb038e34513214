"""Find the images in a folder, and decode them, once, into a memory-mapped cache."""

import hashlib
import json
import os
import shutil
import sys
import time
import warnings
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fewlabels.csv_files import atomic
from fewlabels.messages import BadInput

MAX_IMAGES = 2_000_000
MAX_PIXELS = 250_000_000  # in one file; the largest phone cameras make 200 million
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this number, from the header alone

READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".tga",
            ".ppm", ".pgm", ".pbm", ".pnm"}  # fmt: skip
# Refused by their ending: from a camera's RAW file, Pillow would read the thumbnail and not say so.
UNREADABLE = {".heic", ".heif", ".hif", ".jxl", ".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2",
              ".pef", ".srw", ".psd", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".fits"}  # fmt: skip
NOTES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".yaml", ".html"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270",
         7: "TRANSVERSE", 8: "ROTATE_90"}  # fmt: skip
CACHE_VERSION = 1  # raise it whenever decoding would give other pixels


@dataclass
class Decoded:
    """One file of the cache: `pixels`, then the other fields as JSON, then that JSON's length in 8 bytes."""

    pixels: np.ndarray  # uint8 N×H×W×C
    names: list[str]
    skipped: dict[str, str]  # name -> reason
    checksum: int  # of the pixels
    root: str
    stamps: dict[str, str]  # name -> size and times of each file, when it was read


def cache_dir() -> Path:
    """Where decoded images and embeddings are kept. They show what the photos show, so it is private."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fewlabels"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def is_image(path: str) -> bool:
    """Judge by the ending or, as pictures saved from the web often have none, by the first bytes."""
    ending = os.path.splitext(path)[1].lower()
    if ending in READABLE or ending in UNREADABLE:
        return True
    if ending not in NOTES and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(12)
            return head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or head.endswith(b"WEBP")
    return False


def is_run_folder(folder: Path) -> bool:
    """A run's contact sheets must not become the next run's data."""
    with suppress(OSError, ValueError, TypeError):
        return (folder / "config.json").is_file() and {"format", "script"} <= set(
            json.loads((folder / "config.json").read_bytes())
        )
    return False


def find_images(root: Path) -> list[str]:
    """The sorted posix paths, inside `root`, of everything that is meant as an image."""
    names, seen = [], set(root.resolve().parents)
    queue = deque([""])
    while queue:
        prefix = queue.popleft()
        folder = (root / prefix).resolve()
        if folder in seen or is_run_folder(folder):
            continue
        seen.add(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            if not prefix:
                raise
            names.append(prefix.rstrip("/"))  # it fails again in `decode`, and so is reported
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            if entry.is_symlink() and os.path.isdir(entry):
                queue.append(f"{prefix}{entry.name}/")  # last, so that a folder keeps its own name, not a link's
            elif entry.is_dir(follow_symlinks=False):
                queue.appendleft(f"{prefix}{entry.name}/")
            elif is_image(entry.path):
                names.append(prefix + entry.name)
        if len(names) > MAX_IMAGES:
            raise BadInput(f"{root} holds more than {MAX_IMAGES:,} images, which is the limit")
    return sorted(names)


def open_image(path: Path) -> Image.Image:
    if path.suffix.lower() in UNREADABLE:
        raise ValueError(f"{path.suffix} files cannot be read; convert it to JPEG or PNG")
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("cannot be opened")
    return Image.open(path)


def usual_side(root: Path, names: list[str]) -> int:
    """The shorter side that one image in twenty exceeds, from the headers of at most 500 evenly spaced files."""
    names = [name for name in names if os.path.splitext(name)[1].lower() not in UNREADABLE]
    sides = []
    with warnings.catch_warnings(action="ignore"):
        for name in names[:: len(names) // 501 + 1]:
            with suppress(Exception), open_image(root / name) as image:  # `decode` reports the broken ones
                sides.append(min(image.size))
    return sorted(sides)[len(sides) * 19 // 20] if sides else 224


def to_rgb(image: Image.Image) -> Image.Image:
    """Any mode as 8-bit colour, with what is transparent laid over white."""
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.array(image, dtype=np.float32)
        finite = values[np.isfinite(values)]
        low, high = finite.min(), finite.max()
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            low, high = 0, 65535
        elif low >= 0 and high <= 1:
            low, high = 0, 1
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = high
        values = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def fit(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """The middle of an 8-bit image, scaled to fill `shape` (C, H, W), as H×W×C."""
    channels, height, width = shape
    scale = min(image.width / width, image.height / height)
    left, top = max(0, image.width - width * scale) / 2, max(0, image.height - height * scale) / 2
    box = (left, top, image.width - left, image.height - top)
    image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=3)
    return np.asarray(image.convert("RGB" if channels == 3 else "L")).reshape(height, width, channels)


def decode(path: Path, shape: tuple[int, ...]) -> np.ndarray | str:
    """One file's upright pixels, H×W×C, or the reason why there are none."""
    try:
        with open_image(path) as file:
            file.draft(None, (max(shape[1:]),) * 2)  # a JPEG decodes several times faster at 1/2, 1/4 or 1/8 size
            file.load()
            image = to_rgb(file)
            with suppress(Exception):  # no orientation, or damaged EXIF beside good pixels
                image = image.transpose(Image.Transpose[TURNS[file.getexif()[ExifTags.Base.Orientation]]])
            return fit(image, shape)
    except UnidentifiedImageError:
        return "not an image, or damaged"
    except Image.DecompressionBombError:
        return f"more than {MAX_PIXELS:,} pixels, which is the limit"
    except Exception as error:  # Pillow's readers raise many kinds on damaged files
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # copying can preserve mtime, not ctime
    return ""


def read_cache(path: Path) -> Decoded | None:
    """Map one file of the cache; None if it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        end = file.seek(-8, os.SEEK_END)
        start = file.seek(end - int.from_bytes(file.read(8)))
        fields = json.loads(file.read(end - start))
        shape = fields.pop("shape")
        try:
            data = np.memmap(file, mode="c")  # copy on write: nothing done to the pixels reaches the file
        except OSError:
            data = np.memmap(file, mode="r")  # Linux grants no such copy of a file larger than its memory
        return Decoded(np.asarray(data[:start]).reshape(shape), **fields)
    return None


def prune_cache(keep: Path, root: Path, stamps: dict[str, str]) -> None:
    """Remove what killed processes left, and the copies of folders that have changed, gone or lain unused."""
    for path in keep.parent.iterdir():
        with suppress(OSError):
            hours = (time.time() - path.stat().st_mtime) / 3600
            if path.suffix == ".tmp":
                stale = hours > 1
            else:
                old = read_cache(path)
                stale = not old or not os.path.exists(old.root) or (old.root == str(root) and old.stamps != stamps)
            if path != keep and (stale or hours > 30 * 24):
                path.unlink()


def write_cache(path: Path, root: Path, stamps: dict[str, str], shape: tuple[int, ...]) -> None:
    """Decode the files that are new or changed since `path` was written, and copy the rest from it."""
    prune_cache(path, root, stamps)
    needed, free = len(stamps) * int(np.prod(shape)), shutil.disk_usage(path.parent).free
    if needed > free:
        raise BadInput(
            f"decoding {root} needs {needed / 1e9:.1f} GB, and {path.parent} has {free / 1e9:.1f} GB free: "
            "make room, or set XDG_CACHE_HOME to a folder on a larger disk"
        )
    old = read_cache(path)
    known = {n: old.pixels[i] for i, n in enumerate(old.names) if old.stamps[n] == stamps.get(n)} if old else {}
    files, names, skipped, checksum = list(stamps), [], {}, 0
    # Threads are enough: Pillow lets go of the interpreter's lock while it decodes and resizes.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    with atomic(path) as file, warnings.catch_warnings(action="ignore"), pool:
        for start in range(0, len(files), 256):  # in batches, so memory stays flat and Ctrl-C is prompt
            if sys.stderr.isatty():
                print(f"reading images: {start:,} of {len(files):,}", end="\r", file=sys.stderr)
            batch = files[start : start + 256]
            results = pool.map(lambda name: known[name] if name in known else decode(root / name, shape), batch)
            for name, result in zip(batch, results, strict=True):
                if isinstance(result, str):
                    skipped[name] = result
                else:
                    names.append(name)
                    file.write(result.data)
                    checksum = zlib.crc32(result.data, checksum)
        if sys.stderr.isatty():
            print(" " * 40, end="\r", file=sys.stderr)
        fields = dict(names=names, skipped=skipped, checksum=checksum, root=str(root), stamps=stamps)
        trailer = json.dumps({**fields, "shape": (len(names), *shape[1:], shape[0])}).encode()
        file.write(trailer + len(trailer).to_bytes(8))


def read_images(root: Path, names: list[str], shape: tuple[int, ...]) -> Decoded:
    """The files `names` inside `root`, in that order and at `shape` (C, H, W), from the cache where it is current."""
    root = root.resolve()
    stamps = {name: stamp(f"{root}/{name}") for name in names}
    if len(names) == 1 and not isinstance(pixels := decode(root / names[0], shape), str):
        # Asking about one image must not displace the cache of the folder that it is in.
        return Decoded(np.stack([pixels]), names, {}, zlib.crc32(pixels.data), str(root), stamps)
    path = cache_dir() / "images" / hashlib.sha256(ascii((str(root), shape, CACHE_VERSION)).encode()).hexdigest()[:32]
    path.parent.mkdir(mode=0o700, exist_ok=True)
    for attempt in range(3):  # another process may replace the file between our write and our read
        found = read_cache(path)
        if found and list(found.stamps.items()) == list(stamps.items()):
            # What failed before is tried again: the cause may have been the disk or the network, not the file.
            with warnings.catch_warnings(action="ignore"):
                if attempt or all(isinstance(decode(root / name, shape), str) for name in found.skipped):
                    with suppress(OSError):
                        os.utime(path)
                    return found
        write_cache(path, root, stamps, shape)
    raise BadInput(f"{root} keeps changing while it is read; try again when nothing is writing to it")
