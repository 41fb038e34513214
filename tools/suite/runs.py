"""Running the real promatch.py on a cell, and remembering the rivals' results."""

import contextlib
import csv
import io
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import promatch
from fewlabels.answers.models import Classifier
from suite.cells import Cell

ESTIMATE = re.compile(r"about (\d+)% \(95% interval ([\d.]+)% to ([\d.]+)%\)")


class Outcome(NamedTuple):
    model: Classifier
    label: np.ndarray
    confidence: np.ndarray
    suspect: np.ndarray
    estimate: tuple[float, ...]  # of the accuracy, and its interval; empty if the run gave none


def classify(cell: Cell, flags: Sequence[str] = ()) -> Outcome:
    """What a user gets who passes the cell's features and given labels as a table."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as said:
        table, run = Path(scratch) / "cell.npz", Path(scratch) / "run"
        arrays: dict[str, Any] = {"train_x": cell.x, "train_y": cell.given}
        if cell.emphasis is not None:
            arrays["emphasis"] = cell.emphasis
        np.savez(table, **arrays)
        promatch.main(["--dataset", str(table), "--out", str(run), *flags])
        rows = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
        model = promatch.load_model(run)
    label, confidence, suspect = (np.array([float(row[name]) for row in rows]) for name in Outcome._fields[1:4])
    estimate = ESTIMATE.search(said.getvalue())
    shares = tuple(float(percent) / 100 for percent in estimate.groups()) if estimate else ()
    return Outcome(model, label.astype(int), confidence, suspect == 1, shares)


def remembered(folder: Path, key: str, compute: Callable[[], Any]) -> Any:
    """compute(), kept as JSON beside the features. Delete `folder`/rivals when those change."""
    path = folder / "rivals" / f"{re.sub(r'[^A-Za-z0-9]+', '-', key)}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def accuracies(truth: np.ndarray, guess: np.ndarray) -> list[float]:
    """Plain and balanced, in percent."""
    right = truth == guess
    return [100 * float(right.mean()), 100 * float(np.mean([right[truth == c].mean() for c in np.unique(truth)]))]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
