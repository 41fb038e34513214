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
from fewlabels.reading.split_names import HELD_OUT, split_name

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
        "savesSplit": not names_tell_split(data.test.names),
        "toLabel": whole_numbers(to_label),
    }
    for column in columns.keys() & {"label", "runner_up"}:
        table[column] = [number[name] for name in columns[column]]
    for column in columns.keys() & {"cluster", "suspect"}:
        table[column] = whole_numbers(columns[column])
    for column in columns.keys() & {"confidence", "novelty"}:
        table[column] = whole_numbers(torch.as_tensor(columns[column]).nan_to_num(0, 0, 0).mul(THOUSANDTHS).round())
    render(folder, data, table | {"saveAs": LABELS, "nextCommand": next_command})


def write_blind(folder: Path, sample: Data, *, classes: Sequence[str], next_command: str) -> None:
    """The page of an audit: every image is to be labelled, in order, and nothing may sway the person who does it."""
    n = len(sample.all.y)
    table = {"classes": list(classes), "old": [-1] * n, "firstHeldOut": n, "toLabel": list(range(n))}
    render(folder, sample, table | {"saveAs": CHECKED, "nextCommand": next_command})


def names_tell_split(held_out: Sequence[str]) -> bool:
    """If they do not, a label file held these images out, and the one that Save gives must do so again."""
    parents = {name.rpartition("/")[0] for name in held_out}
    return all(HELD_OUT in (split_name(part).role for part in parent.split("/")) for parent in parents)


def whole_numbers(column: Column) -> list[int]:
    return torch.as_tensor(column).long().tolist()


def source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def as_script(value: object) -> str:
    """JSON in which no text can end the <script> element that holds it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")


def render(folder: Path, data: Data, table: dict[str, Any]) -> None:
    if (folder / NAME).exists():
        return
    names = data.all.names
    # A browser knows nothing of the data's own scale, and would show a 12-bit image as black.
    files = data.paths if data.paths and not data.shape.levels else [None] * len(names)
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
        thumbnails = pictures.thumbnails(folder, data.pictures, table, linked, room)
    html = Template(source(NAME)).substitute(parts, thumbnails=as_script(thumbnails))
    with atomic(folder / NAME) as file:
        file.write(html.encode())


def with_printable_text(table: dict[str, Any]) -> dict[str, Any]:
    """Names as the CSV files spell them, so that a saved label finds its image."""
    lists = {key: [printable(text) for text in table[key]] for key in ("names", "classes")}
    return table | lists | {"title": printable(table["title"])}
