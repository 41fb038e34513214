"""Time, memory and disk for reading folders of photos that it draws itself. Prints a Markdown table.

    python tools/scale.py                    # 2,000 and 20,000 photos; it needs 4 GB of disk for a while
    python tools/scale.py --photos 100 1000

The encoder is an untrained ResNet-18 that sees 32 pixels, so that the table shows the reader and not the network.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

PHOTO_SIZE, CLASSES, TEST_EVERY = (500, 375), 10, 5
MEGABYTE = 10**6
KEPT = ("features", "pixels")


def draw(root: Path, number: int) -> None:
    """Patches of colour, in class folders under train/ and test/."""
    rng = np.random.default_rng(number)
    coarse = rng.integers(256, size=(30, 40, 3)) * rng.uniform(0.3, 1)
    split = "test" if number // CLASSES % TEST_EVERY == 1 else "train"
    path = root / split / f"class-{number % CLASSES}" / f"{number}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse.astype(np.uint8)).resize(PHOTO_SIZE, Image.Resampling.BILINEAR).save(path, quality=85)


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / MEGABYTE


def read(root: Path, cache: Path, frozen: bool) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the megabytes by which reading raises the process's peak."""
    import torch

    from fewlabels.features.encoder import Encoder
    from fewlabels.reading.sources import load

    os.environ["XDG_CACHE_HOME"] = str(cache)
    torch.manual_seed(0)
    encoder = Encoder((3, 224, 224), "resnet18", stem="7x7", side=32)
    before, began, cpu_began = peak_megabytes(), time.perf_counter(), time.process_time()
    load(str(root), encoder_for=(lambda shape: encoder) if frozen else None)
    return time.perf_counter() - began, time.process_time() - cpu_began, peak_megabytes() - before


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / MEGABYTE


def measure(root: Path, n: int, kept: str) -> None:
    cache = root.with_name("cache")
    for step in ("first time", "again", "one photo more"):
        if step == "one photo more":
            draw(root / "unlabeled", n)
        disk_before = megabytes_in(cache)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, cpu_seconds, memory = fresh.submit(read, root, cache, kept == "features").result()
        disk = megabytes_in(cache) - disk_before
        print(
            f"| {kept} | {n:,} | {step} | {seconds:.2f} | {cpu_seconds:.2f} | {memory:,.0f} | {disk:,.1f} |", flush=True
        )
    shutil.rmtree(cache)
    shutil.rmtree(root / "unlabeled")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, nargs="+", default=[2000, 20_000], help="the sizes of the folder")
    parser.add_argument("--kept", nargs="+", choices=KEPT, default=KEPT, help="as a frozen or a trained encoder needs")
    args = parser.parse_args(argv)
    sizes = sorted(args.photos)
    print("| kept | photos | reading | seconds | CPU seconds | added memory, MB | added cache, MB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "photos")
        for drawn, n in zip([0, *sizes], sizes, strict=False):
            for number in range(drawn, n):
                draw(root, number)
            for kept in args.kept:
                measure(root, n, kept)


if __name__ == "__main__":
    main()
