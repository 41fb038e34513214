"""Every picture's pixels in one array, for training an encoder: in memory or, if that is too much, in a mapped file."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fewlabels.csv_files import atomic
from fewlabels.messages import BadInput
from fewlabels.reading import pixels
from fewlabels.reading.cache import Store, cache_dir, name_for, report_unusable
from fewlabels.reading.image_files import ImageFiles, Picture
from fewlabels.reading.shape import Shape

MOST_IN_MEMORY = 4_000_000_000  # bytes


class Everything:
    def __contains__(self, key: object) -> bool:
        return True


def pixel_table(files: ImageFiles, shape: Shape) -> np.ndarray:
    """uint8 N×H×W×C, of the files that can be read."""
    size = len(files.facts) * math.prod(shape)
    try:
        flat = in_memory(files, shape) if size <= MOST_IN_MEMORY else on_disk(files, shape, size)
    except MemoryError:
        raise BadInput(f"the pixels take {size / 1e9:.1f} GB, too much for the memory: lower --image-size") from None
    return flat.reshape(-1, shape[1], shape[2], shape[0])


def family(files: ImageFiles, shape: Shape) -> str:
    """Pixels are large, so each folder's have files of their own, which are removed when they have lain unused."""
    return name_for(files.home, tuple(shape))


def in_memory(files: ImageFiles, shape: Shape) -> np.ndarray:
    """Each picture is cached on its own, so one more photo costs one photo's work."""
    table = np.empty((len(files.facts), math.prod(shape)), np.uint8)
    with Store("pixels", family(files, shape)) as store:
        for row, picture in enumerate(files.pictures(shape, False, store)):
            content = store.get(picture.key)
            if content is None:
                content = picture.pixels().tobytes()
                store.put(picture.key, content)
            table[row] = np.frombuffer(content, np.uint8)
    return table[: len(files.facts)]


def on_disk(files: ImageFiles, shape: Shape, size: int) -> np.ndarray:
    """The file is named after its content, so it is never replaced, and the ranks of a run share its pages."""
    content = name_for(pixels.VERSION, shape.reading(), [facts.digest for facts in files.facts.values()])
    try:
        path = cache_dir() / f"table-{family(files, shape)}-{content}"
        if path.exists():
            count = sum(1 for _ in files.pictures(shape, False, Everything()))
            if path.stat().st_size == count * math.prod(shape):
                os.utime(path)
                return mapped(path)
        for outdated in path.parent.glob(f"table-{family(files, shape)}-*"):
            with suppress(OSError):  # Windows keeps a file that another run has mapped
                outdated.unlink()
        check_room(path.parent, size)
        with atomic(path) as file:
            write(file, files.pictures(shape, False, ()))
        return mapped(path)
    except OSError as error:
        report_unusable(error)
    check_room(Path(tempfile.gettempdir()), size)
    with tempfile.TemporaryFile() as file:
        write(file, files.pictures(shape, False, ()))
        return mapped(file)


def check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise BadInput(
            f"the decoded images need {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free: "
            "make room, lower --image-size, or set XDG_CACHE_HOME to a folder on a larger disk"
        )


def write(file: BinaryIO, pictures: Iterable[Picture]) -> None:
    file.writelines(picture.pixels().tobytes() for picture in pictures)
    file.flush()


def mapped(file: Path | BinaryIO) -> np.ndarray:
    try:
        return np.asarray(np.memmap(file, mode="c"))  # copy on write: nothing done to the pixels reaches the file
    except OSError:
        return np.asarray(np.memmap(file, mode="r"))  # Linux grants no such copy of a file larger than its memory
    except ValueError:  # no file could be read, so this one is empty
        return np.empty(0, np.uint8)
