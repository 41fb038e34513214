"""Reading back the folder of a finished run or of --predict: its answers, and the images that they are for."""

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fewlabels import checkpoints
from fewlabels.answers import folders
from fewlabels.csv_files import printable, read_table
from fewlabels.messages import BadInput, some
from fewlabels.reading import datasets
from fewlabels.reading.layout import layout
from fewlabels.reading.listing import Listing

ANSWER_COLUMNS = {"predictions.csv": "label", "assignments.csv": "cluster"}
CLUSTER_NAMES = "cluster-names.csv"


@dataclass
class Answer:
    image: str
    group: str  # a class, or a cluster's number
    confidence: float
    given: str  # the user's label, if the run used one
    is_suspect: bool


@dataclass
class Answered:
    answers: list[Answer]
    cluster_names: dict[str, str] | None  # of the clusters that have one. A classifier's run has None

    def labels(self) -> dict[str, str]:
        """The label for which each group stands."""
        if self.cluster_names is None:
            return {answer.group: answer.group for answer in self.answers}
        return self.cluster_names


def read_records(path: Path, *needed: str) -> list[dict[str, str]]:
    """The rows of a table of ours, by column."""
    header, *rows = read_table(path) or [[]]
    if missing := [column for column in needed if column not in header]:
        raise BadInput(f"{path} has no column {some(missing)}")
    return [dict.fromkeys(header, "") | dict(zip(header, row, strict=False)) for row in rows]


def read_cluster_names(folder: Path) -> dict[str, str]:
    if not (folder / CLUSTER_NAMES).exists():
        return {}
    records = read_records(folder / CLUSTER_NAMES, "cluster", "label")
    return {record["cluster"]: record["label"] for record in records if record["label"]}


def parse_answer(record: dict[str, str], column: str, path: Path) -> Answer:
    try:
        confidence = float(record["confidence"])
    except ValueError:
        confidence = math.nan
    if not 0 <= confidence <= 1:
        raise BadInput(f"{path}: the confidence of {record['image']!r} is not a number from 0 to 1")
    return Answer(record["image"], record[column], confidence, record.get("given", ""), record.get("suspect") == "1")


def read(folder: Path) -> Answered:
    for name, column in ANSWER_COLUMNS.items():
        path = folder / name
        if path.is_file():
            answers = [parse_answer(row, column, path) for row in read_records(path, "image", column, "confidence")]
            return Answered(answers, read_cluster_names(folder) if column == "cluster" else None)
    raise BadInput(f"{folder} has no {' or '.join(ANSWER_COLUMNS)}: name the folder of a finished run or of --predict")


def read_source(folder: Path) -> dict[str, Any]:
    """The settings that say where the images are, as far as the folder has them."""
    if (folder / "config.json").exists():
        return checkpoints.read_config(folder)
    if not (folder / folders.SOURCE).exists():
        return {}
    try:
        return dict(json.loads((folder / folders.SOURCE).read_bytes()))
    except (ValueError, TypeError):
        raise BadInput(f"{folder / folders.SOURCE} is damaged") from None


def find_images(folder: Path, moved_to: list[str] | None, names: list[str]) -> Listing:
    """These images, in this order, of the data that `folder` answers for. None is decoded."""
    source = read_source(folder)
    dataset = moved_to or source.get("dataset")
    if not dataset:
        raise BadInput(f"{folder} does not say where its images are: add --dataset PATH")
    data_dir = Path(source.get("data_dir", "data")).expanduser()
    try:
        listing = datasets.list_datasets(dataset, data_dir, partial(layout, strict=False), may_be_image=True)
    except BadInput as error:
        raise BadInput(f"{error}. If the images have moved, add --dataset PATH") from None
    row_of = {printable(name).strip(): row for row, name in enumerate(listing.names)}
    if missing := [name for name in names if name not in row_of]:
        where = " with ".join(datasets.listed(dataset))
        raise BadInput(f"{where} has no image {some(missing)}, for which {folder} has an answer")
    return listing.take([row_of[name] for name in names])
