"""Draw the papers' figures from the files in a run's folder.

python tools/plot_run.py RUN              # into RUN/plots
python tools/plot_run.py RUN1 RUN2 RUN3   # curves overlaid, and the other figures for each run
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import eval_cluster
import pec_cdc
from fewlabels import checkpoints, devices
from fewlabels.csv_files import read_table
from fewlabels.messages import BadInput, command

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patheffects import withStroke
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
except ImportError:
    sys.exit("error: plotting needs two more packages: pip install matplotlib scikit-learn")

TSNE_POINTS = 2000


class Missing(Exception):
    """The run lacks what a figure needs. The message says what."""


@dataclass
class Result(eval_cluster.Result):
    folder: Path = Path()
    classifies: bool = False  # its answers name classes, and not clusters


def read_run(folder: Path) -> Result:
    classifies = (folder / "predictions.csv").exists()
    return Result(**vars(eval_cluster.read_run(folder)), folder=folder, classifies=classifies)


def short(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def in_order(names: np.ndarray) -> list[str]:
    """The distinct names, with cluster 2 before cluster 10."""
    return sorted(set(names.tolist()), key=lambda name: (len(name) if name.isdecimal() else math.inf, name))


def canvas(columns: int = 0, rows: int = 0) -> tuple[Figure, Axes]:
    """A figure that grows with the number of names along each axis, so that all of them can be read."""
    size = (min(max(6.5, 3 + 0.15 * columns), 30), min(max(5, 2 + 0.15 * rows), 30))
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.add_subplot()


def name_ticks(axes: Axes, names: Sequence[str], axis: str = "x") -> None:
    shown = range(0, len(names), math.ceil(len(names) / 200))
    labels = [short(names[i]) for i in shown]
    turn = axis == "x" and (len(labels) > 20 or max(map(len, labels)) * len(labels) > 45)
    ticks = axes.set_xticks if axis == "x" else axes.set_yticks
    ticks(shown, labels, rotation=90 * turn, fontsize=9 if len(labels) <= 20 else 7)


def read_metrics(path: Path) -> dict[str, np.ndarray]:
    """The columns of metrics.csv, with NaN for a blank. A run that has only just started has none."""
    header, *rows = (read_table(path) if path.exists() else []) or [[]]
    try:
        table = np.array([[float(cell or "nan") for cell in row + [""] * (len(header) - len(row))] for row in rows])
        return dict(zip(header, table.T, strict=True)) if rows else {}
    except ValueError:
        raise BadInput(f"{path} is not a header above rows of numbers") from None


def curves(runs: dict[str, dict[str, np.ndarray]]) -> Figure:
    """A panel for each logged column. Steps and epochs cannot share an axis, so each gets its own panels."""
    panels: dict[tuple[str, str], dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for run, columns in runs.items():
        for name, values in list(columns.items())[1:]:
            clock, known = next(iter(columns)), np.isfinite(values)
            if name != "seconds" and known.any():
                panels.setdefault((clock, name), {})[run] = columns[clock][known], values[known]
    if not panels:
        raise Missing("metrics.csv has no rows yet")
    width = min(4, len(panels))
    height = math.ceil(len(panels) / width)
    figure, legend = Figure(figsize=(max(3.2 * width, 6), 2.4 * height + 0.6), layout="constrained"), {}
    for place, ((clock, name), lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, width, place, title=name, xlabel=clock)
        axes.grid(alpha=0.3)
        axes.locator_params(axis="x", nbins=4, integer=True)
        for run, (x, y) in lines.items():
            [legend[run]] = axes.plot(x, y, marker="." if len(x) < 30 else "", color=f"C{list(runs).index(run)}")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=min(width, len(legend)), frameon=False)
    return figure


def held_out(result: Result) -> Result:
    """A classifier is scored only on labels that it did not train on: forget the others."""
    keep = np.arange(len(result.truth)) >= result.n_train
    if not (result.truth[keep] >= 0).any():
        split = result.folder / "split.csv"
        rows = read_table(split) if split.exists() else []
        unseen = {row[0] for row in rows if row[-1] in ("val", "unlabelled", "test")}
        keep = np.array([name in unseen for name in result.names or []])
    return replace(result, truth=np.where(keep, result.truth, -1))


def paired_counts(result: Result) -> tuple[np.ndarray, list[str], list[str]]:
    """The confusion matrix, with the right answers on its diagonal, and its rows' and columns' names."""
    known = result.truth >= 0
    if result.answers is None or not known.any():
        raise Missing("the run has no answers with held-out labels to score them against")
    truth, answers = result.truth[known], result.answers[known]
    if not result.classifies:
        counts, classes, clusters = eval_cluster.aligned_confusion(truth, answers)
        return counts, [result.classes[i] for i in classes], clusters.tolist()
    # A classifier names the class itself: matching would forgive it for swapping two.
    names = list(dict.fromkeys([*result.classes, *answers]))
    counts = np.stack([np.bincount(truth[answers == name], minlength=len(result.classes)) for name in names], axis=1)
    return counts, result.classes, names


def confusion(result: Result) -> Figure:
    counts, classes, answers = paired_counts(result)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    figure, axes = canvas(len(answers) + 15, len(classes) + 15)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="share of the true class", aspect=40)
    if max(counts.shape) <= 20:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=7)
    name_ticks(axes, answers)
    name_ticks(axes, classes, "y")
    axes.set(xlabel="predicted class" if result.classifies else "cluster", ylabel="true class")
    axes.set_title(f"Accuracy {counts.trace() / counts.sum():.1%} on {counts.sum():,} images")
    return figure


def class_scores(result: Result) -> Figure:
    counts, classes, _ = paired_counts(result)
    right = np.eye(*counts.shape)  # with too few clusters, the last classes have no right answer
    hits, support, claimed = (counts * right).sum(1), counts.sum(1), right @ counts.sum(0)
    bars = {"precision": claimed, "recall": support, "F1": (claimed + support) / 2}
    figure, axes = canvas(len(classes))
    for shift, (name, total) in enumerate(bars.items(), start=-1):
        axes.bar(np.arange(len(classes)) + 0.27 * shift, hits / np.maximum(total, 1), 0.27, label=name)
    name_ticks(axes, classes)
    axes.set(xlim=(-0.6, len(classes) - 0.4), ylim=(0, 1), xlabel="true class")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def tsne(result: Result) -> Figure:
    if result.features is None or len(result.features) < 10 or not np.ptp(result.features, axis=0).any():
        raise Missing("the run has fewer than 10 images, or the same features for all")
    rows = np.random.default_rng(0).permutation(len(result.features))[:TSNE_POINTS]
    x = result.features[rows].astype(np.float32)
    x = PCA(min(50, *x.shape), random_state=0).fit_transform(x)
    points = TSNE(perplexity=min(30, len(x) / 4), max_iter=500, init="random", random_state=0).fit_transform(x)
    # The run's own answers colour the points unless most of them have a true label.
    by, groups, names = "true class", result.truth[rows], result.classes
    if result.answers is not None and (groups < 0).mean() > 0.5:
        by, names = "the run's answer", in_order(result.answers)
        groups = np.array([names.index(answer) for answer in result.answers[rows]])
    figure, axes = canvas(40, 40)
    axes.plot(*points[groups < 0].T, ".", ms=5, color="lightgrey")
    for group in np.unique(groups[groups >= 0]):
        members = points[groups == group]
        axes.plot(*members.T, ".", ms=5, color=matplotlib.colormaps["tab20"](group % 10 * 2 + group // 10 % 2))
        # Names go on the points, since nobody can match 100 colours to a legend.
        x0, y0 = members[np.linalg.norm(members - np.median(members, axis=0), axis=1).argmin()]
        label = axes.text(x0, y0, short(names[group]), ha="center", va="bottom", size=11 if len(names) <= 20 else 6)
        label.set_path_effects([withStroke(linewidth=2.5, foreground="white")])
    title = f"t-SNE of {len(x):,} images" + (f", coloured by {by}" if (groups >= 0).any() else "")
    axes.set(xticks=[], yticks=[], title=title)
    return figure


def students_errors(folder: Path, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's cluster (N,), and every student's error (N, C), as in PEC-CDC's Eq. 5."""
    state = checkpoints.read_checkpoint(folder)["model"] if (folder / "checkpoint.pt").exists() else {}
    state = {name.removeprefix("pec."): t for name, t in state.items() if name.startswith("pec.")}
    if not state:
        raise Missing("the run has no teacher and students")
    n_clusters, dim, narrow = state["w1"].shape
    outputs, wide = state["teacher.3.weight"].shape
    students, model = pec_cdc.PEC(dim, n_clusters, wide, narrow, outputs), pec_cdc.load_model(folder)
    checkpoints.restore(students, state)
    z = devices.infer(model.trunk.space, torch.from_numpy(features).float(), model.device)
    cluster = devices.infer(model.head, z, model.device).argmax(1)
    return cluster.numpy(), devices.infer(students.errors, z, model.device).numpy()


def by_students(result: Result) -> Result:
    """The same run, with the PEC module's answers: each image goes to the student whose error is least."""
    assert result.features is not None
    _, errors = students_errors(result.folder, result.features)
    return replace(result, answers=errors.argmin(1).astype(str), confidence=None)


def students_confusion(result: Result) -> Figure:
    return confusion(by_students(result))


def students_tsne(result: Result) -> Figure:
    """The space in which the PEC module decides: each image's errors, less their mean."""
    assert result.features is not None
    _, errors = students_errors(result.folder, result.features)
    return tsne(replace(result, features=errors - errors.mean(1, keepdims=True)))


def cluster_errors(result: Result) -> Figure:
    assert result.features is not None
    cluster, errors = students_errors(result.folder, result.features)
    clusters = np.unique(cluster)
    figure, axes = canvas(len(clusters))
    boxes = [errors[cluster == each, each] for each in clusters]
    axes.boxplot(boxes, positions=range(len(boxes)), flierprops={"marker": ".", "markersize": 3, "alpha": 0.5})
    name_ticks(axes, [str(each) for each in clusters])
    axes.set(xlabel="cluster", ylabel="its student's squared error", title="Prediction error by cluster")
    return figure


def reliability(result: Result) -> Figure:
    known = result.truth >= 0
    if result.answers is None or result.confidence is None or not known.any():
        raise Missing("the run has no confidences with held-out labels to score them against")
    truth, answers, confidence = result.truth[known], result.answers[known], result.confidence[known]
    correct = np.array(result.classes)[truth] == answers if result.classifies else eval_cluster.matched(truth, answers)
    size, claimed, right = eval_cluster.reliability(confidence, correct)
    used, centres = size > 0, (np.arange(len(size)) + 0.5) / len(size)
    figure, axes = canvas()
    axes.bar(centres, size / size.sum(), 0.9 / len(size), color="lightgrey", label="share of the images")
    axes.plot([0, 1], [0, 1], "k--", linewidth=1, label="perfect calibration")
    axes.plot(claimed[used] / size[used], right[used] / size[used], "o-", clip_on=False, label="accuracy")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence")
    axes.set_title(f"ECE {eval_cluster.ece(confidence, correct):.3f} on {len(truth):,} images", pad=10)
    axes.legend(loc="upper left")
    return figure


FIGURES = (confusion, class_scores, tsne, students_confusion, students_tsne, cluster_errors, reliability)


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--out", type=Path, help="folder for the pictures (default: plots/ in the first run)")
    args = parser.parse_args(argv)
    names = [run.resolve().name for run in args.runs]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, start=1)]
    runs = dict(zip(names, args.runs, strict=True))
    for run in args.runs:
        eval_cluster.check_run(run)  # refuse a folder that is no run before anything is written
    out = args.out or args.runs[0] / "plots"
    out.mkdir(parents=True, exist_ok=True)

    def save(name: str, draw: Callable[[Any], Figure], source: Any) -> None:
        try:
            with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a name is only a $
                draw(source).savefig(out / f"{name}.png", dpi=120)
            print(out / f"{name}.png")
        except Missing as reason:
            print(f"skipped {name}: {reason}")

    save("curves", curves, {name: read_metrics(run / "metrics.csv") for name, run in runs.items()})
    for name, run in runs.items():
        if not (run / "features.npz").exists():
            print(f"skipped the other figures of {run}: it has not finished")
            continue
        result = read_run(run)
        scored = held_out(result) if result.classifies else result
        for draw in FIGURES:
            prefix = f"{name}_" if len(runs) > 1 else ""
            save(prefix + draw.__name__, draw, result if draw is tsne else scored)


if __name__ == "__main__":
    main()
