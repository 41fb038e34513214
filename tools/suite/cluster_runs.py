"""Running the real pec_cdc.py on a cell."""

import contextlib
import csv
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pec_cdc
from fewlabels.answers.models import Clusterer
from suite.cells import Cell

TOO_FEW_SHAPES = ("even", "10:1")


class Outcome(NamedTuple):
    model: Clusterer
    cluster: np.ndarray
    confidence: np.ndarray


def counts_to_ask(cell: Cell, shape: str) -> dict[str, int | None]:
    n_classes = int(cell.y.max()) + 1
    counts = {"the true count": n_classes, "no count": None}
    return counts | {"half the count": (n_classes + 1) // 2} if shape in TOO_FEW_SHAPES else counts


def cluster(cell: Cell, n_clusters: int | None, flags: Sequence[str] = ()) -> Outcome:
    """What a user gets who passes the cell's features as a table, with no labels."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        table, run = Path(scratch) / "cell.npz", Path(scratch) / "run"
        arrays: dict[str, Any] = {"train_x": cell.x, "emphasis": cell.emphasis}
        np.savez(table, **{name: array for name, array in arrays.items() if array is not None})
        count = ["--n-clusters", str(n_clusters)] if n_clusters else []
        pec_cdc.main(["--dataset", str(table), "--out", str(run), *count, *flags])
        rows = list(csv.DictReader((run / "assignments.csv").read_text().splitlines()))
        model = pec_cdc.load_model(run)
    return Outcome(model, np.array([int(r["cluster"]) for r in rows]), np.array([float(r["confidence"]) for r in rows]))
