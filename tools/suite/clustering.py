"""Judge pec_cdc.py's defaults for frozen features against k-means, and against UMAP with HDBSCAN.

    python tools/suite/clustering.py FEATURES_DIR
    python tools/suite/clustering.py FEATURES_DIR --quick --sets dogs

A cell's figures are means over three seeds. Each rival gets the better of the class token and all features, in each
cell and by each measure. --quick scores the first partition, and so has no confidence.
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import eval_cluster
from fewlabels.features import landscape, to_cluster
from suite import cells, cluster_rivals, cluster_runs, runs
from suite.classifying import BEHIND, SURE, WORST_CELLS, pair

SMALL_FOLDERS, SMALL_DRAWS = ((7, 2), (12, 3), (20, 2), (30, 5), (100, 5), (200, 5)), 10  # images, and kinds


class Doubt(NamedTuple):
    """Of all seeds' images in a cell."""

    confidence: np.ndarray
    right: np.ndarray


class Result(NamedTuple):
    """One cell. Each method has its plain accuracy, balanced accuracy and ARI."""

    name: str
    shape: str
    told: np.ndarray  # ours, given the number of classes
    untold: np.ndarray  # ours, choosing it
    k_means: np.ndarray
    umap: np.ndarray
    doubts: dict[str, Doubt]

    @property
    def lead(self) -> np.ndarray:
        return (self.told - np.maximum(self.k_means, self.umap))[:2]


def scored(truth: np.ndarray, cluster: Sequence[int] | np.ndarray) -> list[float]:
    cluster = np.asarray(cluster)
    guess = np.where(eval_cluster.matched(truth, cluster), truth, -1)
    return [*runs.accuracies(truth, guess), eval_cluster.ari(eval_cluster.confusion(truth, cluster))]


def first_partition(cell: cells.Cell, n_clusters: int | None, seed: int) -> np.ndarray:
    features, emphasis = torch.from_numpy(cell.x), None if cell.emphasis is None else torch.from_numpy(cell.emphasis)
    space = to_cluster.fit_to_cluster(features, emphasis, to_cluster.SEARCH_DIM, features.device)
    return to_cluster.Search(features, space, n_clusters, landscape.MOST_NEIGHBOURS, seed).partition.numpy()


def answers(args: argparse.Namespace, cell: cells.Cell, n_clusters: int | None, seed: int) -> tuple[np.ndarray, ...]:
    """Each image's cluster and confidence."""
    if args.quick:
        return first_partition(cell, n_clusters, seed), np.zeros(len(cell.y))
    outcome = cluster_runs.cluster(cell, n_clusters, ["--seed", str(seed), *args.flags.split()])
    return outcome.cluster, outcome.confidence


def measure(args: argparse.Namespace, name: str, shape: str) -> Result:
    ours: dict[str, list[list[float]]] = {}
    doubts: dict[str, list[Doubt]] = {}
    theirs = []
    for seed in args.seeds:
        cell = cells.make_cell(args.features, name, shape, "no labels", seed)
        key = f"{name} {shape} clusters {seed}"
        found = runs.remembered(args.features, key, partial(cluster_rivals.clusterings, cell, seed))
        theirs.append([[scored(cell.y, cluster) for cluster in rival] for rival in found])
        for asked, n_clusters in cluster_runs.counts_to_ask(cell, shape).items():
            cluster, confidence = answers(args, cell, n_clusters, seed)
            ours.setdefault(asked, []).append(scored(cell.y, cluster))
            doubts.setdefault(asked, []).append(Doubt(confidence, eval_cluster.matched(cell.y, cluster)))
    pooled = {asked: Doubt(*map(np.concatenate, zip(*each, strict=True))) for asked, each in doubts.items()}
    k_means, umap = np.mean(theirs, 0).max(1)
    return Result(name, shape, np.mean(ours["the true count"], 0), np.mean(ours["no count"], 0), k_means, umap, pooled)


def summary_row(title: str, results: list[Result]) -> list[object]:
    told, untold, k_means, umap = (np.mean([getattr(r, name) for r in results], 0) for name in Result._fields[2:6])
    behind = f"{sum(result.lead.min() < -BEHIND for result in results)} of {len(results)}"
    return [title, pair(told[:2]), pair(k_means[:2]), pair(umap[:2]), behind, f"{untold[2]:.2f}", f"{umap[2]:.2f}"]


def confidence_row(asked: str, results: list[Result]) -> list[object]:
    doubts = [result.doubts[asked] for result in results if asked in result.doubts]
    weights = np.concatenate([np.full(len(doubt.right), 1 / len(doubt.right)) for doubt in doubts])
    confidence, right = map(np.concatenate, zip(*doubts, strict=True))
    drawn = np.random.default_rng(0).choice(len(right), 10 * len(right), p=weights / weights.sum())  # cells weigh alike
    pooled = Doubt(confidence[drawn], right[drawn])
    eces = [eval_cluster.ece(*doubt) for doubt in doubts]
    precisions = [doubt.right[doubt.confidence > SURE].mean() for doubt in doubts if doubt.confidence.max() > SURE]
    return [
        asked,
        f"{pooled.right.mean():.0%}",
        f"{(pooled.confidence > SURE).mean():.0%}",
        f"{pooled.right[pooled.confidence > SURE].mean():.1%} ({min(precisions, default=np.nan):.1%})",
        f"{sum(precision < SURE for precision in precisions)} of {len(doubts)}",
        f"{eval_cluster.ece(*pooled):.3f}",
        f"{np.mean(eces):.3f} ({max(eces):.3f})",
    ]


def small_folder_row(args: argparse.Namespace, names: list[str], n_images: int, n_kinds: int) -> list[object]:
    """Even folders of a few kinds, drawn at random. There are many, so the first partition is scored."""
    ours, theirs = [], []
    for name, seed in itertools.product(names, range(args.seeds[0], args.seeds[0] + SMALL_DRAWS)):
        x, y, emphasis = cells.table(args.features, name)
        rng, truth = np.random.default_rng([seed, n_images]), np.arange(n_images) % n_kinds
        members = [rng.permutation(np.flatnonzero(y == kind)) for kind in rng.permutation(y.max() + 1)[:n_kinds]]
        rows = [members[kind][i // n_kinds] for i, kind in enumerate(truth)]
        cell = cells.Cell(x[rows], truth, np.full(n_images, -1), emphasis, x[:0], y[:0])
        ours.append(scored(truth, first_partition(cell, n_kinds, seed))[0])
        theirs.append([scored(truth, cluster_rivals.k_means(x, n_kinds, seed))[0] for x in cluster_rivals.inputs(cell)])
    return [n_images, n_kinds, f"{np.mean(ours):.1f}", f"{np.mean(theirs, 0).max():.1f}"]


def report(args: argparse.Namespace, title: str, names: list[str]) -> None:
    results = [measure(args, *key) for key in itertools.product(names, cells.SHAPES)]
    print(f"## {title}: {', '.join(names)}\n\nAccuracy is plain / balanced. UMAP is never told the count.\n")
    header = ["ours", "k-means", "UMAP", "cells over 2 behind", "ARI with no count", "UMAP's ARI"]
    rows = [summary_row(shape, [r for r in results if r.shape == shape]) for shape in cells.SHAPES]
    rows += [summary_row(name, [r for r in results if r.name == name]) for name in names]
    runs.print_table(["cells", *header], [*rows, summary_row("all", results)])
    worst = sorted(results, key=lambda result: result.lead.min())[:WORST_CELLS]
    worst += sorted(results, key=lambda result: result.untold[2] - result.umap[2])[:WORST_CELLS]
    named = {f"{result.name}, {result.shape}": result for result in worst}
    runs.print_table(["worst cells", *header], [summary_row(name, [result]) for name, result in named.items()])
    rows = [small_folder_row(args, names, *folder) for folder in SMALL_FOLDERS]
    runs.print_table(["images", "kinds", "our first partition", "k-means"], rows)
    if not args.quick:
        header = ["right", "above 0.9", "right of those (worst cell)", "cells under 90%", "ECE", "cells' ECE (worst)"]
        runs.print_table(["asked for", *header], [confidence_row(asked, results) for asked in results[0].doubts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", type=Path, help="the folder that tools/suite/embed.py filled")
    parser.add_argument("--sets", nargs="+", default=[*cells.TUNING_SETS, *cells.HELD_OUT_SETS])
    parser.add_argument("--seeds", nargs="+", type=int, default=cells.SEEDS)
    parser.add_argument("--quick", action="store_true", help="score the first partition, and train nothing")
    parser.add_argument("--flags", default="", help="more flags for pec_cdc.py, in quotes")
    args = parser.parse_args()
    for title, is_held_out in (("Tuning sets", False), ("Held-out sets", True)):
        names = [name for name in args.sets if (name not in cells.TUNING_SETS) == is_held_out]
        if names:
            report(args, title, names)


if __name__ == "__main__":
    main()
