"""review.html: one static page for looking at the answers and labelling. It needs no server and no network."""

import json
import uuid
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from fewlabels.answers.page import pictures
from fewlabels.answers.page.command import CHECKED, LABELS, next_command
from fewlabels.csv_files import atomic, printable
from fewlabels.reading.sources import Data

__all__ = ["next_command", "write", "write_blind"]

NAME = "review.html"
SCRIPTS = ("dom.js", "work.js", "views.js", "pictures.js", "grid.js", "tiles.js", "review.js")
MOST_BYTES = 19_000_000  # pictures are embedded only as far as the page stays below this
THOUSANDTHS = 1000  # scores travel as whole numbers, which are short and quick to write

Column = Sequence[Any] | Tensor


def write(
    folder: Path,
    data: Data,
    columns: Mapping[str, Column],
    *,
    classes: Sequence[str],
    next_command: str,
    to_label: Sequence[int] | Tensor = (),
) -> None:
    """Write the page into `folder`, unless it has one.

    `columns` are those of predictions.csv or assignments.csv, with a row for each of `data.all`; any may be absent.
    `classes` are the model's. `to_label` holds rows, most useful first. `next_command` is shown after saving.
    """
    every_class = list(dict.fromkeys([*classes, *data.classes, *columns.get("label", ())]))
    number = {name: i for i, name in enumerate(every_class)} | {"": -1}
    renumbered = torch.tensor([number[name] for name in (*data.classes, "")])  # so that -1 stays -1
    table = {
        "classes": every_class,
        "old": renumbered[data.all.y].tolist(),
        "firstHeldOut": len(data.train.y),
        "toLabel": whole_numbers(to_label),
    }
    for column in columns.keys() & {"label", "runner_up"}:
        table[column] = [number[name] for name in columns[column]]
    for column in columns.keys() & {"cluster", "suspect"}:
        table[column] = whole_numbers(columns[column])
    for column in columns.keys() & {"confidence", "novelty"}:
        table[column] = whole_numbers(torch.as_tensor(columns[column]).nan_to_num(0, 0, 0).mul(THOUSANDTHS).round())
    rows = range(len(data.all.y))
    render(folder, data, rows, table | {"saveAs": LABELS, "nextCommand": next_command})


def write_blind(folder: Path, data: Data, rows: Sequence[int], *, classes: Sequence[str], next_command: str) -> None:
    """The page of an audit: only these rows, in this order, and nothing that could sway the person who labels them."""
    table = {"classes": list(classes), "old": [-1] * len(rows), "firstHeldOut": len(rows)}
    render(folder, data, rows, table | {"toLabel": [*range(len(rows))], "saveAs": CHECKED, "nextCommand": next_command})


def whole_numbers(column: Column) -> list[int]:
    return torch.as_tensor(column).long().tolist()


def source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def as_script(value: object) -> str:
    """JSON in which no text can end the <script> element that holds it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


def render(folder: Path, data: Data, rows: Sequence[int], table: dict[str, Any]) -> None:
    if (folder / NAME).exists():
        return
    names = [data.all.names[row] for row in rows]
    files = [data.paths[row] for row in rows] if data.paths else [None] * len(rows)
    links, linked = pictures.links(folder, names, files)
    about = {"id": uuid.uuid4().hex, "title": folder.resolve().name, "names": names, "links": links}
    parts = {
        "style": source("review.css"),
        "script": "\n".join(map(source, SCRIPTS)),
        "table": as_script(with_printable_text(about | table)),
    }
    room = MOST_BYTES - sum(len(part.encode()) for part in parts.values())
    thumbnails = None
    if data.pictures is not None:
        thumbnails = pictures.thumbnails(folder, data.pictures, torch.tensor(rows), table, linked, room)
    html = Template(source(NAME)).substitute(parts, thumbnails=as_script(thumbnails))
    with atomic(folder / NAME) as file:
        file.write(html.encode())


def with_printable_text(table: dict[str, Any]) -> dict[str, Any]:
    """Names as the CSV files spell them, so that a saved label finds its image."""
    lists = {key: [printable(text) for text in table[key]] for key in ("names", "classes")}
    return table | lists | {"title": printable(table["title"])}
