"""Judge promatch.py's defaults for frozen features against a linear probe and Poisson learning.

    python tools/suite/classifying.py FEATURES_DIR
    python tools/suite/classifying.py FEATURES_DIR --sets dogs --flags '--lambda-pc 0'

A cell's figures are means over three seeds, on the images without a label. Each rival gets the better of the class
token and all features, in each cell.
"""

import argparse
import itertools
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import eval_cluster
from suite import cells, rivals, runs

SURE, BEHIND, WORST_CELLS = 0.9, 2, 4


class Result(NamedTuple):
    """One cell. The accuracies are pairs: plain and balanced."""

    name: str
    knowledge: str
    ours: np.ndarray
    probe: np.ndarray
    poisson: np.ndarray
    confidence: np.ndarray  # of all seeds' unlabelled images
    right: np.ndarray  # an image of a kind that has no label is never right
    covered: list[bool]  # whether each seed's interval held the accuracy
    widths: list[float]

    @property
    def lead(self) -> np.ndarray:
        return self.ours - np.maximum(self.probe, self.poisson)


def scored(cell: cells.Cell, guess: np.ndarray) -> list[float]:
    hidden = (cell.given < 0) & (cell.y <= cell.given.max())
    return runs.accuracies(cell.y[hidden], guess[hidden])


def rivals_on(cell: cells.Cell) -> list[list[list[float]]]:
    """By rival, by choice of features: the accuracies."""
    choices = rivals.feature_choices(cell.x, cell.emphasis).values()
    return [[scored(cell, rival(x, cell.given).argmax(1)) for x in choices] for rival in (rivals.probe, rivals.poisson)]


def measure(args: argparse.Namespace, name: str, shape: str, knowledge: str) -> Result:
    ours, theirs, confidence, right, covered, widths = [], [], [], [], [], []
    for seed in args.seeds:
        cell = cells.make_cell(args.features, name, shape, knowledge, seed)
        theirs.append(runs.remembered(args.features, f"{name} {shape} {knowledge} {seed}", partial(rivals_on, cell)))
        outcome = runs.classify(cell, args.flags.split())
        ours.append(scored(cell, outcome.label))
        confidence.append(outcome.confidence[cell.given < 0])
        right.append((outcome.label == cell.y)[cell.given < 0])
        if outcome.estimate:
            _, low, high = outcome.estimate
            covered.append(low <= ours[-1][0] / 100 <= high)
            widths.append(high - low)
    probe, poisson = np.mean(theirs, 0).max(1)
    pooled = np.concatenate(confidence), np.concatenate(right)
    return Result(
        f"{name}, {shape}, {knowledge}", knowledge, np.mean(ours, 0), probe, poisson, *pooled, covered, widths
    )


def pair(values: np.ndarray, digits: int = 1) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in values)


def accuracy_row(results: list[Result]) -> list[object]:
    ours, probe, poisson = (np.mean([getattr(r, name) for r in results], 0) for name in ("ours", "probe", "poisson"))
    leads = np.array([result.lead for result in results])
    behind = f"{(leads.min(1) < -BEHIND).sum()} of {len(results)}"
    ratio = pair((100 - ours) / (100 - probe), 2)
    return [results[0].knowledge, pair(ours), pair(probe), pair(poisson), ratio, behind, pair(leads.min(0))]


def confidence_row(results: list[Result]) -> list[object]:
    eces = [eval_cluster.ece(result.confidence, result.right) for result in results]
    sure = [result.right[result.confidence > SURE] for result in results]
    share = np.mean([len(right) / len(result.right) for right, result in zip(sure, results, strict=True)])
    precisions = [right.mean() for right in sure if len(right)] or [np.nan]
    covered, widths = ([value for r in results for value in getattr(r, name)] for name in ("covered", "widths"))
    return [
        results[0].knowledge,
        f"{share:.0%}",
        f"{np.mean(precisions):.1%} ({min(precisions):.1%})",
        f"{np.mean(eces):.3f} ({max(eces):.3f})",
        f"{sum(covered)} of {len(covered)}",
        f"{100 * np.mean(widths or [np.nan]):.0f}",
    ]


def report(title: str, results: list[Result]) -> None:
    groups = [[result for result in results if result.knowledge == knowledge] for knowledge in cells.KNOWLEDGE]
    print(f"## {title}\n\nAccuracy is plain / balanced.\n")
    header = ["known", "ours", "probe", "Poisson", "our error over the probe's", "cells over 2 behind", "worst lead"]
    runs.print_table(header, [accuracy_row(group) for group in groups])
    worst = sorted(results, key=lambda result: result.lead.min())[:WORST_CELLS]
    rows = [[result.name, pair(result.ours), pair(result.probe), pair(result.poisson)] for result in worst]
    runs.print_table(["worst cells", "ours", "probe", "Poisson"], rows)
    header = ["known", "above 0.9", "right of those (worst cell)", "ECE (worst cell)", "interval holds", "its width"]
    runs.print_table(header, [confidence_row(group) for group in groups])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", type=Path, help="the folder that tools/suite/embed.py filled")
    parser.add_argument("--sets", nargs="+", default=[*cells.TUNING_SETS, *cells.HELD_OUT_SETS])
    parser.add_argument("--seeds", nargs="+", type=int, default=cells.SEEDS)
    parser.add_argument("--flags", default="", help="more flags for promatch.py, in quotes")
    args = parser.parse_args()
    for title, is_held_out in (("Tuning sets", False), ("Held-out sets", True)):
        names = [name for name in args.sets if (name not in cells.TUNING_SETS) == is_held_out]
        keys = itertools.product(names, cells.SHAPES, cells.KNOWLEDGE)
        if names:
            report(f"{title}: {', '.join(names)}", [measure(args, *key) for key in keys])


if __name__ == "__main__":
    main()
