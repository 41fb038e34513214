"""The section on reading images, starting up and predicting."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch

import image_data
import promatch
from bench import baselines, workers
from bench.clocks import peak, twice
from bench.common import ROOT, SCRIPTS, Call, Row, finished_run, options, run_script, single, sizes
from bench.synthetic import pictures, write_photos, write_pictures, written


def our_folder(device: torch.device, root: Path, cached: bool) -> Call:
    def call() -> None:
        if not cached:
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=options.scratch)
        image_data.load(str(root)).all.x.max()  # reads every pixel, also where they are mapped from a file

    if cached:
        call()
    return call


def bare_prediction(device: torch.device, run: Path, n: int) -> Call:
    model = promatch.load_model(run, device)
    return partial(model.probabilities, torch.from_numpy(pictures(n, model.shape[1])).permute(0, 3, 1, 2))


def new_python(device: torch.device, *words: str) -> Call:
    return partial(subprocess.run, [sys.executable, *words], cwd=ROOT, check=True, capture_output=True)


def data() -> Iterator[Row]:
    """Cold means without our cache: the files are in the system's. `--predict` leaves out start-up."""
    for n in sizes(24, least=2):
        root = partial(written, write_photos, "photos", n)
        other = peak("cpu", False, baselines.read_folder, root, 224, options.workers)
        for state in ("cold", "cached"):
            ours = peak("cpu", True, our_folder, root, state == "cached")
            yield Row(f"{n} JPEGs of 3000×2000, {state}", single(ours), "ImageFolder", other)
    imports = {
        name: cache(partial(workers.theirs, twice, new_python, "-c", f"import {name}")) for name in ("torch", "numpy")
    }
    for script in SCRIPTS:
        ours = partial(workers.theirs, twice, new_python, f"{script}.py", "--help")
        library = "numpy" if script == "eval_cluster" else "torch"
        yield Row(f"start-up, {script}.py --help", single(ours), f"import {library}", imports[library])

    @cache
    def train() -> Path:
        flags = "--preset", "cifar10", "--steps", 1, "--batch", 2, "--unlabelled-batch", 2, "--n-val", 0
        return workers.ours(finished_run, "promatch", *flags, "--dataset", written(write_pictures, "pictures.npz", 40))

    for n in sizes(500, least=20):
        run, dataset = partial(train), partial(written, write_pictures, "pictures.npz", n)
        ours = peak(options.device, True, run_script, "promatch", "--predict", run, "--dataset", dataset)
        other = peak(options.device, True, bare_prediction, run, n)
        yield Row(f"--predict, wrn-28-2, {n:,} images", single(ours), "the network alone", other)
