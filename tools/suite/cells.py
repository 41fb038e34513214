"""The suite's cells: a data set, thinned to a shape that a user's folder may have, and what is known of it."""

import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

TUNING_SETS = ("flowers", "eurosat", "dogs", "cifar10")
HELD_OUT_SETS = ("steel", "cifar100")  # reported apart, and never used to choose a setting
SHAPES = ("even", "10:1", "85%", "95:5", "60")
KNOWLEDGE = ("2 labels", "10 labels", "unlabelled kinds")
LABELS_BESIDE_UNLABELLED_KINDS = (2, 5, 10)  # a class, by turns for the seeds
SEEDS = (0, 1, 2)

EVEN_IMAGES, FEWEST_EVEN = 1500, 30  # in all, and in a class
LONGEST_HEAD, LARGEST_MAJORITY = 300, 500
FEWEST_MINORITY = 7  # beside a class of 85% there are only as many others as can have so many images
SMALL_IMAGES, SMALL_CLASSES = 60, 5


class Cell(NamedTuple):
    x: np.ndarray  # (N, D) features, in random order
    y: np.ndarray  # (N,) the true class, from 0
    given: np.ndarray  # (N,) the label that the user gave, or -1. Classes that have labels come first
    emphasis: np.ndarray | None  # (D,) as in a run's features.npz
    spare_x: np.ndarray  # the set's other images, which a run never sees
    spare_y: np.ndarray  # their class, or -1 for one that is not in the cell


@cache
def table(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A set's features, labels and emphasis, from `folder`/`name`.npz."""
    arrays = np.load(folder / f"{name}.npz")
    labelled = arrays["train_y"] >= 0  # a test image that copies a training image has lost its label
    return arrays["train_x"][labelled].astype(np.float32), arrays["train_y"][labelled], arrays.get("emphasis")


def class_sizes(shape: str, n_classes: int, available: int) -> list[int]:
    """How many images each class has, largest first."""
    if shape == "even":
        return [min(available, max(FEWEST_EVEN, EVEN_IMAGES // n_classes))] * n_classes
    if shape == "10:1":
        head = min(available, LONGEST_HEAD)
        return np.geomspace(head, head / 10, n_classes).round().astype(int).tolist()
    if shape == "60":
        return [SMALL_IMAGES // SMALL_CLASSES] * SMALL_CLASSES
    majority = min(available, LARGEST_MAJORITY)
    if shape == "95:5":
        return [majority, round(majority * 5 / 95)]
    rest = round(majority * 15 / 85)
    others = min(n_classes - 1, rest // FEWEST_MINORITY)
    return [majority] + [rest // others] * others


def labels_a_class(knowledge: str, seed: int) -> int:
    if knowledge == "unlabelled kinds":
        return LABELS_BESIDE_UNLABELLED_KINDS[seed % len(LABELS_BESIDE_UNLABELLED_KINDS)]
    return 0 if knowledge == "no labels" else int(knowledge.split()[0])


def make_cell(folder: Path, name: str, shape: str, knowledge: str, seed: int) -> Cell:
    """`knowledge` is "N labels" a class, "unlabelled kinds" or "no labels". At most half of a class is labelled.

    With "unlabelled kinds" a third of the classes get no label; two classes get a third one that has none.
    """
    x, y, emphasis = table(folder, name)
    rng = np.random.default_rng([seed, zlib.crc32(f"{name} {shape}".encode())])
    classes = rng.permutation(y.max() + 1)
    sizes = class_sizes(shape, len(classes), np.bincount(y).min())
    n_labelled = len(sizes)
    if knowledge == "unlabelled kinds" and len(sizes) == 2:
        sizes.append(sizes[0] // 5)
    elif knowledge == "unlabelled kinds":
        n_labelled -= len(sizes) // 3
        sizes[1:] = rng.permutation(sizes[1:]).tolist()  # so that they are not always the smallest
    rows, truth, given = [], [], []
    for c, size in enumerate(sizes):
        labels = min(labels_a_class(knowledge, seed), size // 2) if c < n_labelled else 0
        rows += rng.permutation(np.flatnonzero(y == classes[c]))[:size].tolist()
        truth += [c] * size
        given += [c] * labels + [-1] * (size - labels)
    order, spare = rng.permutation(len(rows)), np.setdiff1d(np.arange(len(y)), rows)
    number = np.full(len(classes), -1)
    number[classes[: len(sizes)]] = range(len(sizes))
    return Cell(x[rows][order], np.array(truth)[order], np.array(given)[order], emphasis, x[spare], number[y[spare]])
