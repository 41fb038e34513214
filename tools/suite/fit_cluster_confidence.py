"""Fit the weights in fewlabels/answers/cluster_confidence.py, on the tuning sets and on seeds that no report uses.

python tools/suite/fit_cluster_confidence.py FEATURES_DIR
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import eval_cluster
from fewlabels.answers import cluster_confidence, doubt
from suite import cells, cluster_runs
from suite.fit_confidence import NEW_MEMBERS, NEW_STRANGERS, OWN, SAMPLE, SEEDS, weights


def examples(cell: cells.Cell, n_clusters: int | None) -> Iterator[tuple[np.ndarray, ...]]:
    """For samples of a run's own images and of new ones: the signs, whether the answer is right, and weights."""
    model, cluster, _ = cluster_runs.cluster(cell, n_clusters)
    assert model.novelty and isinstance(model.confidence, cluster_confidence.ClusterConfidence)
    right, kind = eval_cluster.matched(cell.y, cluster), np.full(model.n_clusters, -1)
    kind[cluster[right]] = cell.y[right]
    for x, y, weight in (
        (cell.x, cell.y, OWN),
        (cell.spare_x[cell.spare_y >= 0], cell.spare_y[cell.spare_y >= 0], NEW_MEMBERS),
        (cell.spare_x[cell.spare_y < 0], cell.spare_y[cell.spare_y < 0], NEW_STRANGERS),
    ):
        rows = np.random.default_rng(0).permutation(len(y))[:SAMPLE]
        if len(rows):
            features, y = torch.from_numpy(x[rows]), y[rows]
            z, p = doubt.head_outputs(model, features)
            signs = model.confidence.signs(z, p, model.novelty(features))
            yield signs.numpy(), (kind[p.argmax(1).numpy()] == y) & (y >= 0), np.full(len(y), weight / len(y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="the folder that tools/suite/embed.py filled")
    folder = parser.parse_args().features
    found: list[tuple[np.ndarray, ...]] = []
    for name, shape, seed in itertools.product(cells.TUNING_SETS, cells.SHAPES, SEEDS):
        cell = cells.make_cell(folder, name, shape, "no labels", seed)
        for asked, n_clusters in cluster_runs.counts_to_ask(cell, shape).items():
            if asked != "no count" or seed == SEEDS[0]:  # a chosen count agrees with itself, and so teaches less
                found += examples(cell, n_clusters)
    print("WEIGHTS =", weights([*cluster_confidence.WEIGHTS], *map(np.concatenate, zip(*found, strict=True))))


if __name__ == "__main__":
    main()
