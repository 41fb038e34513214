"""What a finished run leaves for people: the CSV of answers, contact sheets, and every image's features."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels import devices
from fewlabels.csv_files import atomic, write_csv
from fewlabels.label_split import LabelSplit
from fewlabels.messages import say
from fewlabels.reading.sources import Data

COLUMNS, TILE, MOST_SHEETS = 12, 96, 100


def write_answers(path: Path, data: Data, columns: Mapping[str, Sequence[object] | Tensor]) -> None:
    """A row for every image, train then test. The images that could not be read are listed in skipped.csv."""
    if devices.rank() > 0:
        return
    cells = [
        (c.double().round(decimals=4) if c.is_floating_point() else c).tolist() if isinstance(c, Tensor) else c
        for c in columns.values()
    ]
    write_csv(path, ["image", *columns], zip(data.all.names, *cells, strict=True))
    if data.skipped:
        write_csv(path.with_name("skipped.csv"), ["image", "reason"], data.skipped)


def write_scores(folder: Path, data: Data, split: LabelSplit, label: Tensor) -> None:
    """classes.csv, ProMatch's Figure 4, and a last line that says how accurate the labels are, if that can be known."""
    rows, source = split.test, "test images" if (data.test.y >= 0).any() else "images whose labels were hidden"
    if not len(rows):
        rows, source = split.val, "labelled images that were held out"
    if not len(rows):
        say("The accuracy cannot be known: every label was used for training. Hold some out with --n-val N.")
        return
    guess, y, n = label[rows], data.all.y[rows], len(rows)
    right, called, support = (t.bincount(minlength=len(data.classes)).double() for t in (y[guess == y], guess, y))
    scores = torch.stack([right / called, right / support, 2 * right / (called + support)]).nan_to_num(0)
    if devices.rank() == 0:
        table = zip(data.classes, *scores.round(decimals=4).tolist(), support.long().tolist(), strict=True)
        write_csv(folder / "classes.csv", ["class", "precision", "recall", "f1", "support"], table)
    hits = float(right.sum())
    centre, reach = (hits + 1.92) / (n + 3.84), 1.96 * math.sqrt(hits * (n - hits) / n + 0.96) / (n + 3.84)  # Wilson's
    interval = f"95% interval {max(0, centre - reach):.1%} to {min(1, centre + reach):.1%}"
    say(f"Accuracy {hits / n:.1%} on {n:,} {source} ({interval}); balanced {scores[1, support > 0].mean():.1%}.")


def write_features(folder: Path, data: Data, features: Tensor) -> None:
    """features.npz is itself a --dataset. eval_cluster.py and plot_run.py need nothing else of the model."""
    if devices.rank() == 0:
        x, n = features.half().cpu().numpy(), len(data.train.y)
        labels = {
            "train_y": data.train.y.numpy(),
            "test_y": data.test.y.numpy(),
            "classes": np.array(data.classes, str),
        }
        with atomic(folder / "features.npz") as file:
            np.savez(file, train_x=x[:n], test_x=x[n:], allow_pickle=False, **labels)


def write_sheets(folder: Path, data: Data, groups: Tensor, names: Sequence[str], confidence: Tensor) -> None:
    """For each class or cluster, a sheet with its surest images above a gap and its least sure ones below."""
    order = confidence.argsort(descending=True, stable=True)
    for group, name in enumerate(names[:MOST_SHEETS]):
        members = order[groups[order] == group].tolist()
        surest, others = members[: 3 * COLUMNS], members[3 * COLUMNS :]
        safe = re.sub(r"[^\w-]+", "_", name)[:50]  # a label is the user's text, and may hold a slash
        write_sheet(folder, f"{group}-{safe}".removesuffix(f"-{group}"), data, surest, others[-COLUMNS:])


def write_extremes(folder: Path, name: str, data: Data, score: Tensor) -> None:
    """One sheet of the images with the highest score, highest first."""
    write_sheet(folder, name, data, score.argsort(descending=True, stable=True)[: 4 * COLUMNS].tolist())


def write_sheet(folder: Path, name: str, data: Data, *blocks: list[int]) -> None:
    if devices.rank() > 0 or data.train.x.ndim != 4 or not blocks[0]:
        return
    from torchvision.transforms.functional import to_pil_image
    from torchvision.utils import make_grid

    height, width = data.all.x.shape[2:]
    scale = min(2, TILE / max(height, width))
    size = (math.ceil(height * scale), math.ceil(width * scale))
    grids: list[Tensor] = []
    for rows in filter(None, blocks):
        tiles = F.interpolate(data.all.x[rows].float(), size, mode="bilinear", antialias=True).round().byte()
        tiles = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, -len(tiles) % COLUMNS), value=255)
        grids.append(F.pad(make_grid(tiles, COLUMNS, pad_value=255), (0, 0, 16 * bool(grids), 0), value=255))
    (folder / "sheets").mkdir(exist_ok=True)
    with atomic(folder / "sheets" / f"{name}.png") as file:
        to_pil_image(torch.cat(grids, 1)).save(file, "png", compress_level=1)
