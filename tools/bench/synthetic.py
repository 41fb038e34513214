"""Synthetic data, in memory and in files."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import eval_cluster
from bench import baselines
from bench.common import options
from bench.workers import alone
from fewlabels import csv_files

CLUSTERS = 100


def pictures(n: int, side: int = 32, channels: int = 3) -> np.ndarray:
    """Random 4×4 patches of colour with a little grain: uint8 (N, H, W, C)."""
    rng = np.random.default_rng(0)
    patches = rng.integers(16, 208, (n, 4, 4, channels), np.uint8).repeat(side // 4, 1).repeat(side // 4, 2)
    return patches + rng.integers(0, 32, patches.shape, np.uint8)


def images_for(line: str) -> np.ndarray:
    return pictures(2048, 28, 1) if "digits" in line else pictures(2048)


def blobs(n: int, width: int) -> tuple[np.ndarray, ...]:
    """Points around CLUSTERS centres, their classes, clusters that are 80% right, and confidences."""
    rng = np.random.default_rng(0)
    truth, x = rng.integers(CLUSTERS, size=n), rng.standard_normal((n, width), np.float32)
    centres = 0.5 * rng.standard_normal((CLUSTERS, width), np.float32)
    for part in eval_cluster.chunks(0, n):
        x[part] += centres[truth[part]]
    return x, truth, np.where(rng.random(n) < 0.8, truth, rng.integers(CLUSTERS, size=n)), rng.random(n)


@cache
def written(write: Callable[..., None], name: str, n: int) -> Path:
    path = options.scratch / f"{n}-{name}"
    alone("cpu", False, write, path, n)
    return path


def write_pictures(device: torch.device, path: Path, n: int) -> None:
    np.savez(path, train_x=pictures(n), train_y=np.arange(n) % baselines.CLASSES)


def write_embeddings(device: torch.device, path: Path, n: int) -> None:
    x, truth, *_ = blobs(n, 384)
    np.savez(path, train_x=x, train_y=truth)


def write_photos(device: torch.device, path: Path, n: int) -> None:
    (path / "photos").mkdir(parents=True)
    smooth = np.asarray(Image.fromarray(pictures(1, 256)[0]).resize((3000, 2000), Image.Resampling.BICUBIC))
    grainy = smooth + np.random.default_rng(0).integers(0, 12, smooth.shape, np.uint8)
    for i in range(n):  # each is shifted, since identical files would be decoded only once
        Image.fromarray(np.roll(grainy, 10 * i, 1)).save(path / "photos" / f"{i}.jpg", quality=90)


def write_tables(device: torch.device, path: Path, n: int) -> None:
    _, truth, clusters, confidence = (array.tolist() for array in blobs(n, 1))
    names = [f"photos/{i}.jpg" for i in range(n)]
    path.mkdir()
    csv_files.write_csv(path / "truth.csv", ["image", "label"], zip(names, truth, strict=True))
    rows = zip(names, clusters, confidence, strict=True)
    csv_files.write_csv(path / "assignments.csv", ["image", "cluster", "confidence"], rows)
