"""Fit the weights in fewlabels/answers/label_confidence.py, on the tuning sets and on seeds that no report uses.

python tools/suite/fit_confidence.py FEATURES_DIR
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from fewlabels.answers import doubt, label_confidence
from suite import cells, runs

SEEDS = (12, 13, 14)
KNOWLEDGE = (*cells.KNOWLEDGE, "40 labels")
# How much a cell's images weigh: its own unlabelled ones, and new ones of a class that it has or has not.
OWN, NEW_MEMBERS, NEW_STRANGERS = 1.0, 0.2, 0.03
SAMPLE = 300


def examples(cell: cells.Cell) -> list[tuple[np.ndarray, ...]]:
    """For samples of a run's images: both sets of signs, whether the answer is right and the kind known, weights."""
    model = runs.classify(cell).model
    assert model.novelty and isinstance(model.confidence, label_confidence.LabelConfidence)
    found: list[tuple[np.ndarray, ...]] = []
    for x, y, weight in (
        (cell.x[cell.given < 0], cell.y[cell.given < 0], OWN),
        (cell.spare_x[cell.spare_y >= 0], cell.spare_y[cell.spare_y >= 0], NEW_MEMBERS),
        (cell.spare_x[cell.spare_y < 0], cell.spare_y[cell.spare_y < 0], NEW_STRANGERS),
    ):
        rows = np.random.default_rng(0).permutation(len(y))[:SAMPLE]
        if len(rows):
            features, y = torch.from_numpy(x[rows]), y[rows]
            z, p = doubt.head_outputs(model, features)
            right_signs, known_signs = model.confidence.signs(z, p, model.novelty(features))
            right, known = p.argmax(1).numpy() == y, (y >= 0) & (y <= cell.given.max())
            found.append((right_signs.numpy(), known_signs.numpy(), right, known, np.full(len(y), weight / len(y))))
    return found


def weights(names: list[str], signs: np.ndarray, outcome: np.ndarray, weight: np.ndarray) -> dict[str, float]:
    regression = LogisticRegression(C=1e4, fit_intercept=False, max_iter=1000).fit(signs, outcome, weight)
    return {name: round(float(value), 2) for name, value in zip(names, regression.coef_[0], strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="the folder that tools/suite/embed.py filled")
    folder = parser.parse_args().features
    found = []
    for key in itertools.product(cells.TUNING_SETS, cells.SHAPES, KNOWLEDGE, SEEDS):
        found += examples(cells.make_cell(folder, *key))
    right_signs, known_signs, right, known, weight = map(np.concatenate, zip(*found, strict=True))
    print("RIGHT_WEIGHTS =", weights([*label_confidence.RIGHT_WEIGHTS], right_signs, right, weight * known))
    print("KNOWN_WEIGHTS =", weights([*label_confidence.KNOWN_WEIGHTS], known_signs, known, weight))


if __name__ == "__main__":
    main()
