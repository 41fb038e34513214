"""How a run ends, and --predict: the answers as CSV files and sheets, their accuracy, and every image's features.

No file that exists is written again, so a finished run can be resumed without harm to the user's edits.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewlabels import old_formats, ranks, run_folder
from fewlabels.answers import sheets
from fewlabels.answers.models import Answers, Classifier, Clusterer, Model
from fewlabels.csv_files import atomic, write_csv
from fewlabels.flags import Settings
from fewlabels.messages import say
from fewlabels.reading import options
from fewlabels.reading.sources import Data
from fewlabels.run_folder import Run
from fewlabels.tasks import Classification, Task

DECIMALS = 4
Z_95 = 1.96
PREDICT_FLAGS = {"predict", "out", "device", "precision", *options.FLAGS}


def answers_name(model: Model) -> str:
    return "predictions" if isinstance(model, Classifier) else "assignments"


def is_free(path: Path) -> bool:
    """An empty file is only our claim on its folder."""
    return not path.exists() or not path.stat().st_size


def write_table(path: Path, columns: dict[str, Any]) -> None:
    def cells(column: Sequence[object] | Tensor) -> Sequence[object]:
        if not isinstance(column, Tensor):
            return column
        return (column.double().round(decimals=DECIMALS) if column.is_floating_point() else column).tolist()

    if is_free(path):
        write_csv(path, list(columns), zip(*map(cells, columns.values()), strict=True))


def write_answers(folder: Path, model: Model, data: Data, answers: Answers) -> None:
    """A row for every image, train then test, and the sheets. Unreadable images are listed in skipped.csv."""
    columns: dict[str, Any] = {"image": data.all.names, **answers}
    if isinstance(model, Classifier):
        groups, names = answers["label"], model.classes
        for column in ("label", "runner_up"):
            columns[column] = [names[i] for i in answers[column].tolist()]
    else:
        assert isinstance(model, Clusterer)
        groups, names = answers["cluster"], [str(c) for c in range(model.n_clusters)]
    write_table(folder / f"{answers_name(model)}.csv", columns)
    if data.skipped:
        skipped, reasons = zip(*data.skipped, strict=True)
        write_table(folder / "skipped.csv", {"image": skipped, "reason": reasons})
    sheets.write_sheets(folder, data, groups, names, answers["confidence"])
    if "novelty" in answers:
        sheets.write_extremes(folder, "most-novel", data, answers["novelty"])


def wilson(hits: float, n: float) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre = (hits + Z_95**2 / 2) / (n + Z_95**2)
    reach = Z_95 * math.sqrt(hits * (n - hits) / n + Z_95**2 / 4) / (n + Z_95**2)
    return max(0, centre - reach), min(1, centre + reach)


def write_scores(folder: Path, classes: list[str], guess: Tensor, y: Tensor, source: str) -> None:
    """classes.csv, and a line that says how accurate the labels are."""
    right, called, support = (t.bincount(minlength=len(classes)).double() for t in (y[guess == y], guess, y))
    scores = {"precision": right / called, "recall": right / support, "f1": 2 * right / (called + support)}
    scores = {name: score.nan_to_num(0) for name, score in scores.items()}
    write_table(folder / "classes.csv", {"class": classes, **scores, "support": support.long()})
    hits, n = float(right.sum()), len(y)
    low, high = wilson(hits, n)
    balanced = scores["recall"][support > 0].mean()
    say(f"Accuracy {hits / n:.1%} on {n:,} {source} (95% interval {low:.1%} to {high:.1%}); balanced {balanced:.1%}.")


def report_accuracy(folder: Path, task: Classification, label: Tensor) -> None:
    data, split = task.data, task.split
    rows, source = split.test, "test images" if (data.test.y >= 0).any() else "images whose labels were hidden"
    if not len(rows):
        rows, source = split.val, "labelled images that were held out"
    if not len(rows):
        say("The accuracy cannot be known: every label was used for training. Hold some out with --n-val N.")
        return
    write_scores(folder, data.classes, label[rows], data.all.y[rows], source)


def write_features(folder: Path, data: Data, features: Tensor, emphasis: Tensor | None) -> None:
    """features.npz is itself a --dataset. eval_cluster.py needs nothing else of the model."""
    x, n = features.half().cpu().numpy(), len(data.train.y)
    arrays: dict[str, Any] = {"train_x": x[:n], "test_x": x[n:], "classes": np.array(data.classes, str)}
    for name, split in (("train", data.train), ("test", data.test)):
        arrays |= {f"{name}_y": split.y.numpy(), f"{name}_names": np.array(split.names, str)}
    if emphasis is not None:
        arrays["emphasis"] = emphasis.cpu().numpy()
    if is_free(folder / "features.npz"):
        with atomic(folder / "features.npz") as file:
            np.savez(file, **arrays)


def final_features(task: Task, model: Model | None) -> tuple[Tensor, Tensor | None]:
    """Every image's features as the encoder gives them, and their emphasis."""
    if task.frozen:
        return task.data.all.x, task.data.emphasis
    encoder = (model.trunk if model else task.encoder).encoder
    assert encoder is not None
    return ranks.shared(encoder.embed, task.x), encoder.emphasis


@torch.no_grad()
def finish(run: Run) -> None:
    """Write all that a run leaves. features.npz comes last, and so marks a finished run."""
    task, model = run.task, run.model
    features, emphasis = final_features(task, model)
    if ranks.rank() == 0:
        if model:
            model.eval()
            if isinstance(model.novelty, old_formats.ErrorNovelty):
                model.novelty.fit(features)
                run.save()
            answers = model.answers(features)
            write_answers(run.path, model, task.data, answers)
            if isinstance(task, Classification):
                report_accuracy(run.path, task, answers["label"])
        write_features(run.path, task.data, features, emphasis)
    ranks.leave()


def predict(model: Model, args: Settings) -> None:
    """--predict: answer for --dataset, or else for the run's own data."""
    args.note_unused(set(args.typed) - PREDICT_FLAGS, "--predict uses the run's model as it is")
    if ranks.rank() == 0:
        encoder = model.trunk.encoder
        if encoder and "precision" in args.typed:
            encoder.run_on(model.device, args.precision)
        data = options.read(args, model.shape, (lambda shape: encoder) if encoder and args.freeze else None)
        features = data.all.x if args.freeze else model.features(data.all.x)
        name = answers_name(model)
        folder = run_folder.claim(args.out, name, f"{name}.csv")
        write_answers(folder, model, data, model.answers(features))
        say(f"Wrote {folder / name}.csv")
    ranks.leave()
