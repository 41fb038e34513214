"""How a run ends, and --predict: the answers as CSV files and sheets, their accuracy, and every image's features.

No file that exists is written again, so a finished run can be resumed without harm to the user's edits.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewlabels import label_split, old_formats, ranks, run_folder
from fewlabels.answers import doubt, folders, held_out, novelty, page, picks, sheets
from fewlabels.answers.models import Answers, Classifier, Clusterer, Model
from fewlabels.csv_files import atomic, write_csv
from fewlabels.features import copies
from fewlabels.flags import Settings
from fewlabels.messages import say, some
from fewlabels.reading import options
from fewlabels.reading.sources import Data
from fewlabels.run_folder import Run
from fewlabels.tasks import Classification, Clustering, Task

Columns = dict[str, Any]

DECIMALS = 4
NEXT_LABELS = 30  # images that the page suggests labelling
SURE = 0.9  # an answer this sure makes a label that differs suspect, if nothing else has judged it
PREDICT_FLAGS = {"predict", "out", "device", "precision", *options.FLAGS}


def answers_name(model: Model) -> str:
    return "predictions" if isinstance(model, Classifier) else "assignments"


def is_free(path: Path) -> bool:
    """An empty file is only our claim on its folder."""
    return not path.exists() or not path.stat().st_size


def write_table(path: Path, columns: Columns) -> None:
    def cells(column: Sequence[object] | Tensor) -> Sequence[object]:
        if not isinstance(column, Tensor):
            return column
        return (column.double().round(decimals=DECIMALS) if column.is_floating_point() else column).tolist()

    if is_free(path):
        write_csv(path, list(columns), zip(*map(cells, columns.values()), strict=True))


def label_columns(model: Classifier, answers: Answers, given: list[str], judged: Tensor, suspect: Tensor) -> Columns:
    """predictions.csv, but for the images' names. `suspect` (N,) holds where a label was `judged` by leaving it out."""
    label, runner_up = ([model.classes[i] for i in answers[name].tolist()] for name in ("label", "runner_up"))
    differs = torch.tensor([theirs not in ("", ours) for ours, theirs in zip(label, given, strict=True)])
    suspect = torch.where(judged, suspect, differs & (answers["confidence"] > SURE))
    return answers | {"label": label, "runner_up": runner_up, "given": given, "suspect": suspect.long()}


def write_answers(
    folder: Path, model: Model, data: Data, features: Tensor, answers: Answers, columns: Columns, args: Settings
) -> None:
    """A row for every image, train then test, the sheets and the page. Unreadable images are listed in skipped.csv."""
    columns = {"image": data.all.names, **columns}
    write_table(folder / f"{answers_name(model)}.csv", columns)
    if data.skipped:
        skipped, reasons = zip(*data.skipped, strict=True)
        write_table(folder / "skipped.csv", {"image": skipped, "reason": reasons})
    if isinstance(model, Classifier):
        groups, names, classes, script = answers["label"], model.classes, model.classes, args.script
    else:
        assert isinstance(model, Clusterer)
        groups, names, classes, script = answers["cluster"], [str(c) for c in range(model.n_clusters)], [], None
        write_table(folder / "cluster-names.csv", {"cluster": names, "label": [""] * len(names)})
    if data.pictures is None:
        return
    sheets.write_sheets(folder, data, groups, names, answers["confidence"])
    if "novelty" in answers:
        sheets.write_extremes(folder, "most-novel", data, answers["novelty"])
    if not (folder / page.NAME).exists():
        emphasis = model.trunk.encoder.emphasis if model.trunk.encoder else None
        to_label = picks.choose(features[: len(data.train.y)].cpu(), emphasis, data.train.y, NEXT_LABELS)
        command = page.next_command(args, script)
        page.write(folder, data, columns, classes=classes, next_command=command, to_label=to_label)


def interval(low: float, high: float) -> str:
    return f"95% interval {low:.1%} to {high:.1%}"


def score_name(data: Data) -> str:
    return "Agreement with the earlier run's answers" if data.labels_are_answers else "Accuracy"


def write_scores(folder: Path, data: Data, classes: list[str], guess: Tensor, y: Tensor, source: str) -> None:
    """classes.csv, and a line that says how accurate the labels are."""
    right, called, support = (t.bincount(minlength=len(classes)).double() for t in (y[guess == y], guess, y))
    scores = {"precision": right / called, "recall": right / support, "f1": 2 * right / (called + support)}
    scores = {name: score.nan_to_num(0) for name, score in scores.items()}
    write_table(folder / "classes.csv", {"class": classes, **scores, "support": support.long()})
    hits, n, balanced = float(right.sum()), len(y), scores["recall"][support > 0].mean()
    span = interval(*held_out.wilson(hits, n))
    say(f"{score_name(data)} {hits / n:.1%} on {n:,} {source} ({span}); balanced {balanced:.1%}.")


def report_accuracy(folder: Path, task: Classification, label: Tensor) -> None:
    data, split = task.data, task.split
    val = label_split.unseen(data, split.val, split.labelled)
    if len(split.test):
        source = "test images" if (data.test.y >= 0).any() else "images whose labels were hidden"
        write_scores(folder, data, data.classes, label[split.test], data.all.y[split.test], source)
    elif len(val):
        write_scores(folder, data, data.classes, label[val], data.all.y[val], "labelled images that were held out")
    elif task.survey and (task.survey.held_out >= 0).any():
        rows = (task.survey.held_out >= 0).nonzero()[:, 0]
        shares = label[task.survey.rows].bincount(minlength=len(data.classes))
        accuracy, low, high = held_out.estimate(task.survey.held_out[rows], data.all.y[rows], shares)
        how = f"estimated by leaving {len(rows):,} labels out in turn"
        say(f"{score_name(data)} about {accuracy:.0%} ({interval(low, high)}), {how}. `fewlabels audit` measures it.")
    else:
        say("The accuracy cannot be known: every label was used for training. Hold some out with --n-val N.")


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


def complete_model(run: Run, model: Model, features: Tensor, emphasis: Tensor | None) -> None:
    """Fit the model's novelty and confidence, unless it has them, and save it."""
    task = run.task
    if isinstance(model.novelty, old_formats.ErrorNovelty):
        if (run.path / "features.npz").exists():
            return
        model.novelty.fit(features)
    elif model.novelty is None and run.args.first_format > 1:
        known = features[: len(task.data.train.y)] if isinstance(task, Classification) else features
        distinct = task.distinct if task.distinct is not None else copies.distinct(known.cpu(), emphasis)
        model.novelty = novelty.fit(known[distinct.to(known.device)], emphasis, model.device)
        if isinstance(model, Classifier) and isinstance(task, Classification) and task.survey:
            doubt.fit_label_confidence(model, features, task.survey)
        if isinstance(model, Clusterer) and isinstance(task, Clustering) and model.calibrator is None:
            doubt.fit_cluster_confidence(model, task.last_search(features, emphasis))
    else:
        return
    run.save()


def given_labels(task: Classification) -> tuple[list[str], Tensor, Tensor]:
    """For every image: the label that the run was given, or ""; whether leaving it out judged it; and the verdict."""
    data, n = task.data, len(task.data.all.y)
    given = [""] * n
    rows = torch.cat([task.split.labelled, task.split.val])
    for row, label in zip(rows.tolist(), data.all.y[rows].tolist(), strict=True):
        given[row] = data.classes[label]
    judged, suspect = torch.zeros(2, n, dtype=torch.bool)
    if task.survey:
        judged[task.split.labelled] = True
        suspect[: len(task.survey.suspect)] = task.survey.suspect
    return given, judged, suspect


@torch.no_grad()
def finish(run: Run) -> None:
    """Write all that a run leaves. features.npz comes last, and so marks a finished run."""
    task, model = run.task, run.model
    features, emphasis = final_features(task, model)
    if ranks.rank() == 0:
        if model:
            complete_model(run, model.eval(), features, emphasis)
            columns = answers = model.answers(features)
            if isinstance(model, Classifier) and isinstance(task, Classification):
                columns = label_columns(model, answers, *given_labels(task))
            write_answers(run.path, model, task.data, features, answers, columns, Settings(**run.config))
            if isinstance(task, Classification):
                report_accuracy(run.path, task, answers["label"])
        write_features(run.path, task.data, features, emphasis)
    ranks.leave()


def score_predictions(folder: Path, model: Model, data: Data, answers: Answers) -> None:
    """If the data has labels, say how the answers compare: on its test images, if any of those has one."""
    rows = (data.all.y >= 0).nonzero()[:, 0]
    source = "labelled images, which include any that the model learnt from"
    if (data.test.y >= 0).any():
        rows, source = rows[rows >= len(data.train.y)], "test images"
    if not len(rows):
        return
    if not isinstance(model, Classifier):
        together = torch.zeros(len(data.classes), int(answers["cluster"].max()) + 1)
        together.index_put_((data.all.y[rows], answers["cluster"][rows]), torch.ones(()), accumulate=True)
        purity = together.amax(0).sum() / len(rows)
        say(f"Purity {purity:.1%}: so many of {len(rows):,} labelled images have their cluster's commonest label.")
        return
    if not set(data.classes) & set(model.classes):
        say(f"No score: the data's labels, such as {some(data.classes)}, are none of the model's classes.")
        return
    classes = [*dict.fromkeys([*model.classes, *data.classes])]
    number = torch.tensor([classes.index(name) for name in data.classes])
    write_scores(folder, data, classes, answers["label"][rows], number[data.all.y[rows]], source)


def predict(model: Model, args: Settings) -> None:
    """--predict: answer for --dataset, or else for the run's own data."""
    args.note_unused(sorted(set(args.typed) - PREDICT_FLAGS), "--predict uses the run's model as it is")
    if ranks.rank() == 0:
        encoder = model.trunk.encoder
        if encoder and "precision" in args.typed:
            encoder.run_on(model.device, args.precision)
        data = options.read(args, model.shape, (lambda shape: encoder) if encoder and args.freeze else None)
        features = data.all.x if args.freeze else model.features(data.all.x)
        columns = answers = model.answers(features)
        if isinstance(model, Classifier):
            given = [data.classes[label] if label >= 0 else "" for label in data.all.y.tolist()]
            unjudged = torch.zeros(len(given), dtype=torch.bool)
            columns = label_columns(model, answers, given, unjudged, unjudged)
        name = answers_name(model)
        folder = run_folder.claim(args.out, name, f"{name}.csv")
        if len(list(folder.iterdir())) == 1:  # a marker would hide whatever else the user keeps there
            folders.mark(folder)
        source = {name: run_folder.absolute(name, vars(args)[name]) for name in ("dataset", "data_dir")}
        folders.note_source(folder, source)
        write_answers(folder, model, data, features, answers, columns, args)
        score_predictions(folder, model, data, answers)
        say(f"Wrote {folder / name}.csv")
    ranks.leave()
