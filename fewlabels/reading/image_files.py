"""Many image files as a stream of pictures. Threads decode ahead of the reader, and only what the cache lacks."""

import hashlib
import io
import json
import os
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewlabels.messages import BadInput, Progress
from fewlabels.reading import pixels
from fewlabels.reading.cache import Store
from fewlabels.reading.copies import SKETCH_BYTES, sketch
from fewlabels.reading.pixels import Facts, Unreadable
from fewlabels.reading.shape import Shape

# Pillow lets go of the interpreter while it works, so threads are enough. Each keeps some of the memory that it frees.
THREADS = min(os.cpu_count() or 1, 8)
AHEAD, AHEAD_BYTES = 512, 80_000_000  # the most files, and decoded pixels, that wait for the reader
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 96, 90
SIDE_STEP = 32
KEY_BYTES = 32
QUICKER = "Try --encoder-size 112, or --encoder resnet18."


class Picture(NamedTuple):
    key: bytes  # the same for the same pixels
    pixels: Callable[[], np.ndarray]  # uint8 H×W×C


Stream = Callable[[Container[bytes]], Iterable[Picture]]  # it takes the keys whose pixels will not be asked for


class Thumbnails:
    """Small pictures, held as JPEG, that are indexed like a uint8 tensor N×C×h×w."""

    def __init__(self, files: list[memoryview], shape: Shape) -> None:
        self.files = files
        self.shape = torch.Size([len(files), shape[0], *thumbnail_size(shape)[::-1]])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> Tensor:
        chosen = torch.arange(len(self))[rows] if isinstance(rows, slice) else torch.as_tensor(rows, dtype=torch.long)
        _, channels, height, width = self.shape
        images = [np.asarray(Image.open(io.BytesIO(self.files[row]))) for row in chosen.flatten().tolist()]
        return torch.from_numpy(np.array(images, np.uint8)).view(*chosen.shape, height, width, channels).movedim(-1, -3)


def thumbnail_size(shape: Shape) -> tuple[int, int]:
    scale = min(1, THUMBNAIL_SIDE / max(shape[1:]))
    return max(1, round(shape[2] * scale)), max(1, round(shape[1] * scale))


def key_of(row: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(row).data).digest()


def ahead(jobs: Iterable[Any], most: int) -> Iterator[Any]:
    """The results of `jobs`, in order. A `partial` is run in a thread, and its result may be the `Unreadable` that it
    raised. Any other job is its own result."""

    def result(job: Any) -> Any:
        try:
            return job.result() if isinstance(job, Future) else job
        except Unreadable as error:
            return Unreadable(str(error))  # without its traceback, which holds the pixels

    pool, waiting = ThreadPoolExecutor(THREADS), deque[Any]()
    try:
        for job in jobs:
            waiting.append(pool.submit(job) if isinstance(job, partial) else job)
            if len(waiting) > most:
                yield result(waiting.popleft())
        while waiting:
            yield result(waiting.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def stamp(path: Path) -> bytes:
    """It changes whenever the file does. Copying can preserve mtime, but not ctime."""
    with suppress(OSError):
        status = os.stat(path)
        return hashlib.sha256(
            ascii((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        ).digest()
    return b""


class ImageFiles:
    """Files, by their position in `paths`. A failure is never cached: its cause may be the disk, not the file."""

    def __init__(self, paths: list[Path], home: str) -> None:
        self.paths, self.home = paths, home  # the data set's own path
        self.skipped: dict[int, str] = {}  # why
        self.facts: dict[int, Facts] = {}  # of the others
        self.records: dict[int, bytes] = {}  # of those that `pictures` has given: key, sketch and thumbnail
        stamps, progress = [stamp(path) for path in paths], Progress("file", 0, len(paths))
        with Store("files", pixels.VERSION) as store:
            jobs = (store.get(key) or partial(pixels.examine, path) for key, path in zip(stamps, paths, strict=True))
            for i, result in enumerate(ahead(jobs, AHEAD)):
                if isinstance(result, Unreadable):
                    self.skipped[i] = str(result)
                elif isinstance(result, Facts):
                    self.facts[i] = result
                    if stamps[i]:
                        store.put(stamps[i], json.dumps(result).encode())
                else:
                    self.facts[i] = Facts(*json.loads(result))
                progress.show(i)

    def usual_side(self) -> int:
        """The longer side that one image in twenty exceeds. Where sizes vary it is rounded up, so that one more photo
        seldom changes it, and with it every cached picture."""
        sides = sorted(facts.side for facts in self.facts.values())
        side = sides[len(sides) * 19 // 20]
        if sides.count(side) * 2 > len(sides):
            return side
        step = SIDE_STEP if side > SIDE_STEP else SIDE_STEP // 4
        return side + -side % step

    def extremes(self) -> tuple[float, float] | None:
        """The least and greatest value in the files that are not 8-bit."""
        values = [value for facts in self.facts.values() for value in facts.extremes or ()]
        return (min(values), max(values)) if values else None

    def pictures(self, shape: Shape, with_thumbnails: bool, known: Container[bytes]) -> Iterator[Picture]:
        """Each readable file's picture. One whose key is `known` is decoded only if its pixels are asked for."""

        def entry(facts: Facts) -> bytes:
            return f"{facts.digest} {facts.extremes and shape.levels}".encode()

        def job(i: int) -> Any:
            record = store.get(entry(self.facts[i]))
            if record and record[:KEY_BYTES] in known:
                return record, None
            return partial(decode_and_describe, self.paths[i], shape, with_thumbnails)

        rows, progress = list(self.facts), Progress("image", 0, len(self.facts), QUICKER)
        most = min(AHEAD, AHEAD_BYTES // int(np.prod(shape)))
        with Store("pictures", pixels.VERSION, tuple(shape), shape.format_1, with_thumbnails) as store:
            for i, result in zip(rows, ahead(map(job, rows), most), strict=True):
                if isinstance(result, Unreadable):
                    self.skipped[i] = str(result)
                    del self.facts[i]
                    continue
                self.records[i], decoded = result
                if decoded is None:
                    yield Picture(self.records[i][:KEY_BYTES], partial(decode_again, self.paths[i], shape))
                else:
                    store.put(entry(self.facts[i]), self.records[i])
                    yield Picture(self.records[i][:KEY_BYTES], decoded.view)
                progress.show(len(self.records))

    def keys(self) -> list[bytes]:
        return [record[:KEY_BYTES] for record in self.records.values()]

    def sketches(self) -> np.ndarray:
        joined = b"".join(memoryview(record)[KEY_BYTES : KEY_BYTES + SKETCH_BYTES] for record in self.records.values())
        return np.frombuffer(joined, np.uint8).reshape(-1, SKETCH_BYTES)

    def thumbnails(self, shape: Shape) -> Thumbnails:
        return Thumbnails([memoryview(record)[KEY_BYTES + SKETCH_BYTES :] for record in self.records.values()], shape)


def decode_and_describe(path: Path, shape: Shape, with_thumbnail: bool) -> tuple[bytes, np.ndarray]:
    """A file's record and its pixels."""
    decoded, thumbnail = pixels.decode(path, shape), io.BytesIO()
    image = pixels.as_image(decoded)
    if with_thumbnail:
        small = image.resize(thumbnail_size(shape), Image.Resampling.HAMMING)
        small.save(thumbnail, "jpeg", quality=THUMBNAIL_QUALITY, subsampling=0)
    return key_of(decoded) + sketch(image) + thumbnail.getvalue(), decoded


def decode_again(path: Path, shape: Shape) -> np.ndarray:
    try:
        return pixels.decode(path, shape)
    except Unreadable as error:
        raise BadInput(f"{path} changed while it was read ({error}); try again") from None
