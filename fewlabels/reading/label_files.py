"""Which label a file of labels gives to which image."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fewlabels.csv_files import read_table
from fewlabels.messages import BadInput, some
from fewlabels.reading import label_json
from fewlabels.reading.image_names import Finder, split_of, whole_number
from fewlabels.reading.label_columns import (
    IMAGE_WORDS,
    MAX_CELLS,
    Columns,
    Table,
    as_table,
    is_heading_of,
    names_and_labels,
    split_column,
)
from fewlabels.reading.listing import warn
from fewlabels.reading.split_names import HELD_OUT, TRAIN, split_name

MAX_BYTES = 500_000_000
NO_LABEL = frozenset({"nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "-1", "-1.0",
                      "unlabeled", "unlabelled"})  # fmt: skip


@dataclass
class Labels:
    """What label files say, by the images' positions."""

    given: dict[int, str] = field(default_factory=dict)
    held_out: set[int] = field(default_factory=set)  # by a column headed `split`
    are_answers: bool = False  # of one of our models


def table_in(path: Path, find: Finder, columns: Columns) -> Table:
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than {MAX_BYTES // 10**6} MB, which is the limit for a label file")
    if sum(map(path.read_bytes().count, b",;\t\n")) > MAX_CELLS:
        raise BadInput(f"{path} has more than {MAX_CELLS:,} cells, which is the limit")
    rows = label_json.json_rows(path) if path.suffix.lower() in label_json.ENDINGS else read_table(path)
    return as_table(rows, find, columns, str(path))


def is_cluster_names(table: Table) -> bool:
    headings = [heading.casefold() for heading in table.header]
    return {"cluster", "label"} <= set(headings) and not any(is_heading_of(h, IMAGE_WORDS | {"id"}) for h in headings)


def by_cluster(names: Table, path: Path, find: Finder) -> list[tuple[str, str]]:
    """Each image of the assignments.csv beside `path`, with the name that `path` gives to its cluster."""
    beside = path.with_name("assignments.csv")
    if not beside.is_file():
        raise BadInput(f"{path} names clusters, so it must lie beside their assignments.csv, in the run's folder")
    label_of: dict[str, str] = {}
    for number, label in names_and_labels(names, find, Columns("cluster", "label")):
        cluster = whole_number(number) or number
        if label and label_of.setdefault(cluster, label) != label:
            raise BadInput(f"{path}: cluster {cluster} has two names, {label_of[cluster]!r} and {label!r}")
    columns = Columns("image", "cluster")
    pairs = names_and_labels(table_in(beside, find, columns), find, columns)
    if unknown := [c for c in label_of if not c.isdigit() and c not in {cluster for _, cluster in pairs}]:
        raise BadInput(f"{path}: {beside.name} has no cluster {some(unknown)}")
    return [(name, label_of.get(whole_number(cluster) or cluster, "")) for name, cluster in pairs]


def is_our_answers(table: Table, path: Path) -> bool:
    has_our_columns = table.header[:3] in (["image", "label", "confidence"], ["image", "cluster", "confidence"])
    has_our_name = any(name in path.stem for name in ("predictions", "assignments"))
    return has_our_columns and (has_our_name or bool({"novelty", "runner_up"} & set(table.header)))


def cleaned(labels: Sequence[str], own_classes: Collection[str], path: Path) -> list[str]:
    """With "" for each way to say that there is no label, unless the data set has a class of that name."""
    distinct = set(labels).difference(own_classes)
    blanks = {label for label in distinct if label in NO_LABEL or whole_number(label) == "-1"}
    if blanks:
        warn(f"{path}: {some(sorted(blanks))} in {sum(label in blanks for label in labels):,} rows is read as no label")
    meanings = dict.fromkeys(blanks, "")
    # pandas writes whole numbers as 1.0 if one is missing, and numpy always as 1.000e+00.
    numbers = {label: whole_number(label) or "" for label in distinct - blanks - {""}}
    if all(number and not label.isdigit() for label, number in numbers.items()):
        meanings |= numbers
    return [meanings.get(label, unicodedata.normalize("NFC", label)) for label in labels]


def images_named(cells: Sequence[str], find: Finder, path: Path) -> list[list[int]]:
    """For each cell, the images that it may mean."""
    matches = [find(cell) for cell in cells]
    # Among paths that lead to our images, one that leads elsewhere is a mistake, not another machine's.
    is_local = any(
        m.rows and not m.foreign and re.search(r"\w[/\\]", cell) for cell, m in zip(cells, matches, strict=True)
    )
    found = [[] if match.foreign and is_local else match.rows for match in matches]
    # Competitions number train/ and test/ alike, and train.csv speaks of the first.
    role = split_name(path.stem).role
    if role in (TRAIN, HELD_OUT):
        found = [
            [r for r in rows if split_of(find.names[r]) == role] or rows if len(rows) > 1 else rows for rows in found
        ]
    return found


def read_file(
    path: Path, find: Finder, columns: Columns, own_classes: Collection[str], one_of_several: bool = False
) -> Labels:
    table = table_in(path, find, columns)
    if one_of_several and table.header[:2] == ["image", "label"]:  # the flags may be meant for another file
        columns = Columns(*(heading if heading in table.header else None for heading in columns))
    names_clusters = is_cluster_names(table)
    pairs = by_cluster(table, path, find) if names_clusters else names_and_labels(table, find, columns)
    cells = [name for name, _ in pairs]
    labels = cleaned([label for _, label in pairs], own_classes, path)
    split = None if names_clusters else split_column(table)
    splits = [""] * len(cells) if split is None else table.cells(split)
    held_out = {name for name in set(splits) if split_name(name) == (HELD_OUT, ())}

    result, unknown = Labels(are_answers=names_clusters or is_our_answers(table, path)), []
    for name, label, part, rows in zip(cells, labels, splits, images_named(cells, find, path), strict=True):
        if not rows:
            if label:  # an image without a label may well have been deleted since
                unknown.append(name or f"(blank, beside {label})")
            continue
        if len(rows) > 1:
            raise BadInput(f"{path}: {name!r} could be {some([find.names[i] for i in rows])}; give its path")
        if "\n" in label:
            raise BadInput(f"{path}: the label of {name!r} has several lines; look for a stray quotation mark")
        if label.startswith(("{", "[")) and label.endswith(("}", "]")):
            raise BadInput(f"{path}: {name!r} has the label {label[:60]!r}, but an image has one class, by its name")
        if label and result.given.setdefault(rows[0], label) != label:
            raise BadInput(f"{path}: {name!r} has two labels, {result.given[rows[0]]!r} and {label!r}")
        if part in held_out:
            result.held_out.add(rows[0])
    if unknown:
        raise BadInput(f"{path}: no image is named {some(unknown)}; correct or remove those rows")
    return result


def merged(parts: dict[Path, Labels], names: Sequence[str]) -> Labels:
    """All the files' labels count, and two that disagree are named."""
    result, source = Labels(), dict[int, Path]()
    for path, part in parts.items():
        for row, label in part.given.items():
            source.setdefault(row, path)
            if result.given.setdefault(row, label) != label:
                first = f"{result.given[row]!r} in {source[row]}"
                raise BadInput(f"{names[row]!r} has two labels, {first} and {label!r} in {path}: correct one of them")
        result.held_out |= part.held_out
        result.are_answers |= part.are_answers
    return result


def read_labels(path: Path, names: Sequence[str], folder: str = "", columns: Columns | None = None) -> dict[int, str]:
    """Index into `names` -> label. `folder` is the name of the one that holds the images."""
    return read_file(path, Finder(names, folder), columns or Columns(), ()).given
