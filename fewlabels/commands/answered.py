"""Reading back the folder of a finished run or of --predict: its answers, and the images that they are for."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from fewlabels import checkpoints
from fewlabels.answers import folders
from fewlabels.csv_files import printable, read_table
from fewlabels.flags import Parser
from fewlabels.messages import BadInput, some
from fewlabels.reading import options
from fewlabels.reading.sources import Data, Shape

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


def read_source(folder: Path) -> dict[str, object]:
    """The settings with which the images were read, as far as the folder has them."""
    if (folder / "config.json").exists():
        return checkpoints.read_config(folder)
    if not (folder / folders.SOURCE).exists():
        return {"dataset": None}
    try:
        return dict(json.loads((folder / folders.SOURCE).read_bytes()))
    except (ValueError, TypeError):
        raise BadInput(f"{folder / folders.SOURCE} is damaged") from None


def read_images(folder: Path, dataset: str | None, names: list[str]) -> tuple[Data, list[int]]:
    """The data that was answered for, from `dataset` if it has moved, and the row of each of these images."""
    parser = Parser(None, ())
    options.add_flags(parser)
    args = parser.restore(read_source(folder) | {"labels": None} | ({"dataset": dataset} if dataset else {}))
    if not args.dataset:
        raise BadInput(f"{folder} does not say where its images are: add --dataset PATH")
    sides = vars(args).get("shape", ())
    shape = Shape.restore(sides, args.reading) if len(sides) > 1 else None  # a table's --dataset may be its images
    try:
        data = options.read(args, shape)
    except BadInput as error:
        raise BadInput(f"{error}. If the images have moved, add --dataset PATH") from None
    row_of = {printable(name).strip(): row for row, name in enumerate(data.all.names)}
    if missing := [name for name in names if name not in row_of]:
        raise BadInput(f"{args.dataset} has no readable image {some(missing)}, for which {folder} has an answer")
    return data, [row_of[name] for name in names]
