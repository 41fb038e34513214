"""The section on what a person with a folder waits for: whole commands, start-up included."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import promatch
from bench import workers
from bench.clocks import stretch
from bench.common import ROOT, Row, Time, Times, options
from bench.synthetic import blobs, written
from fewlabels.csv_files import write_csv
from fewlabels.features import pretrained

PHOTOS, EMBEDDED, LABELS, KINDS = 2000, 10_000, 50, 5
PHOTO_SIZE, PATCHES = (500, 375), 6
BARE_PHOTOS, BARE_BATCH = 96, 16  # the bare passes are timed on so many, and scaled up
TINY_ENCODER = ("--preset", "frozen", "--encoder", "cnn-6-4", "--weights", "none")  # --quick downloads nothing


def write_folder(device: torch.device, path: Path, n: int) -> None:
    """Photos of a few kinds, each a blur of its kind's colours, and labels for the first ones."""
    rng = np.random.default_rng(0)
    kinds = rng.integers(0, 160, (KINDS, PATCHES, PATCHES, 3))
    (path / "photos").mkdir(parents=True)
    for i in range(n):
        patches = (kinds[i % KINDS] + rng.integers(0, 96, kinds.shape[1:])).astype(np.uint8)
        file = io.BytesIO()
        Image.fromarray(patches).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
        (path / "photos" / f"{i}.jpg").write_bytes(file.getvalue())
    write_csv(path / "labels.csv", ["image", "label"], [(f"{i}.jpg", i % KINDS) for i in range(min(LABELS, n // 2))])


def write_table(device: torch.device, path: Path, n: int) -> None:
    np.savez(path, train_x=blobs(n, 1536)[0])


def bare_passes(device: torch.device, n: int) -> Times:
    """The default encoder in fp32, on images that are decoded already."""
    args = promatch.parse_args(TINY_ENCODER if options.quick else ["--preset", "frozen"])
    encoder = pretrained.encoder_for(args, (3, 224, 224)).run_on(device, "fp32").eval()
    call = partial(torch.no_grad()(encoder), torch.rand(BARE_BATCH, 3, 224, 224, device=device))
    call()
    return {"": Time(stretch(device, call, BARE_PHOTOS // BARE_BATCH) * n / BARE_BATCH)}


def timed(*words: object) -> Time:
    """A command, in a new process."""
    run = partial(subprocess.run, [sys.executable, *map(str, words)], cwd=ROOT, check=True)
    return Time(stretch(torch.device("cpu"), partial(run, capture_output=True)))


def new_path(name: str) -> Path:
    return Path(tempfile.mkdtemp(dir=options.scratch)) / name


def folder() -> Iterator[Row]:
    """Commands on JPEGs of 500×375 with the default encoder, which is downloaded once. Each is run one time."""
    n, n_embedded = (20, 200) if options.quick else (PHOTOS, EMBEDDED)
    flags = [*(TINY_ENCODER if options.quick else ()), "--device", options.device]
    root, run = partial(written, write_folder, "folder", n), new_path("run")

    def train() -> list[object]:
        return ["promatch.py", "--dataset", root() / "photos", "--labels", root() / "labels.csv", *flags]

    first = cache(lambda: timed(*train(), "--out", run))
    bare = partial(workers.theirs, bare_passes, n)
    yield Row(f"promatch.py, {n:,} photos, first run", first, "bare fp32 passes", bare)

    def later(*words: object, out: str = "out") -> Time:
        first()
        return timed(*words, "--out", new_path(out))

    yield Row("the same again, from the cache", lambda: later(*train()))
    yield Row("pec_cdc.py, with no count", lambda: later("pec_cdc.py", "--dataset", root() / "photos", *flags))
    yield Row("--predict", lambda: later("promatch.py", "--predict", run))
    yield Row("audit", lambda: later("-m", "fewlabels", "audit", run, "-n", n // 10))
    yield Row("sort", lambda: later("-m", "fewlabels", "sort", run))
    yield Row("export to .pt2", lambda: later("-m", "fewlabels", "export", run, out="model.pt2"))
    table = partial(written, write_table, "table.npz", n_embedded)
    yield Row(
        f"pick, {n_embedded:,} × 1,536", lambda: timed("-m", "fewlabels", "pick", table(), "--out", new_path("out"))
    )
