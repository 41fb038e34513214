"""Which test images are copies of training images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

SKETCH_SIDE = 24
SKETCH_BYTES = 3 * SKETCH_SIDE**2
# How far saving again or resizing may move a sketch's brightness: on the whole, as a share of its contrast; and in
# grey levels, at any one place and in its mean. JPEG treats colour more roughly, so that has a limit of its own.
MOST_CHANGE, MOST_LOCAL_CHANGE, MOST_SHIFT, MOST_COLOUR_CHANGE = 0.15, 24, 1.5, 8
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
LEAST_CONTRAST = 4  # grey levels. Flatter pictures are all alike
# A copy is this many times nearer to its original than to the training image of this rank. Photos of one machine
# part, or scans of one form, are all near each other, and so none of them is taken for a copy.
STANDS_OUT, RIVAL_RANK = 3, 4
CHUNK = 128


def sketch(image: Image.Image) -> bytes:
    """A tiny version of a picture, which compression and resizing hardly change."""
    return image.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("RGB").tobytes()


def exact_copies(keys: Sequence[bytes], n_train: int) -> dict[int, int]:
    """Test row -> a training row with the same key."""
    first = {key: row for row, key in enumerate(keys[:n_train])}
    return {row: first[keys[row]] for row in range(n_train, len(keys)) if keys[row] in first}


def near_copies(sketches: np.ndarray, n_train: int) -> dict[int, int]:
    """Test row -> the training row that shows the same picture, saved again or at another size.

    Only images of nearly the same mean brightness are compared, which spares most of the pairs.
    """
    means = sketches.mean(1, dtype=np.float32)
    train, test = np.argsort(means[:n_train]), n_train + np.argsort(means[n_train:])
    train_means, found = means[train], {}
    coarse = np.concatenate([coarsened(sketches[i : i + CHUNK]) for i in range(0, len(sketches), CHUNK)])
    for start in range(0, len(test), CHUNK):
        rows = test[start : start + CHUNK]
        first, last = np.searchsorted(train_means, [means[rows[0]] - MOST_SHIFT, means[rows[-1]] + MOST_SHIFT])
        if first == last:
            continue
        others = coarse[train[first:last]]
        distances = np.square(others).sum(1) - 2 * coarse[rows] @ others.T  # squared, but for each row's own length
        count = min(RIVAL_RANK, len(others))
        for row, nearest in zip(rows, np.argpartition(distances, count - 1)[:, :count], strict=True):
            original = original_among(sketches[row], sketches[train[first + nearest]])
            if original is not None:
                found[int(row)] = int(train[first + nearest[original]])
    return found


def coarsened(sketches: np.ndarray) -> np.ndarray:
    """Their brightness on a grid of a third of the side."""
    rows = sketches.reshape(len(sketches), SKETCH_SIDE // 3, 3, -1).sum(2, dtype=np.uint16)
    return rows.reshape(len(sketches), -1, 9) @ np.full(9, 1 / 27, np.float32) - 128


def original_among(copy: np.ndarray, candidates: np.ndarray) -> int | None:
    colours = (candidates.astype(np.float32) - copy).reshape(len(candidates), -1, 3)
    differences = colours @ LUMA
    changes = np.sqrt(np.square(differences).mean(1))
    best = int(changes.argmin())
    if np.abs(differences[best]).max() > MOST_LOCAL_CHANGE or abs(differences[best].mean()) > MOST_SHIFT:
        return None
    contrast = (copy.reshape(-1, 3) @ LUMA).std()
    is_near = changes[best] <= MOST_CHANGE * contrast and np.sqrt(np.square(colours[best]).mean()) <= MOST_COLOUR_CHANGE
    stands_out = len(changes) < RIVAL_RANK or STANDS_OUT * changes[best] <= changes.max()
    return best if is_near and stands_out and contrast >= LEAST_CONTRAST else None
