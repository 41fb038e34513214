"""Which label a file of labels gives to which image."""

import itertools
import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from fewlabels.csv_files import printable, read_table
from fewlabels.messages import BadInput, some

FILE_NAME = re.compile(r"\.[a-z]{3,4}\b|^(train|test)/\d+$", re.IGNORECASE)
LABEL_HEADINGS = ("label", "labels", "class", "category", "cluster")  # the first that a file has is read


def name_finder(names: Sequence[str], folder: str) -> Callable[[str], list[int]]:
    """A function from what someone typed to the indices of the images that it may mean."""

    def tidy(name: str) -> str:
        return unicodedata.normalize("NFC", printable(name)).replace("\\", "/").strip().removeprefix("./")

    @cache
    def index(loose: bool) -> dict[str, list[int]]:
        found = defaultdict(list)
        for i, name in enumerate(map(tidy, names)):
            keys = {name}
            if loose:  # in any case, and without its first folders or its ending
                parts = name.casefold().split("/")
                keys = {"/".join(parts[start:]) for start in range(len(parts))}
                keys |= {os.path.splitext(key)[0] for key in keys}
            for key in keys:
                found[key].append(i)
        return dict(found)

    @cache
    def listing() -> str:
        return "".join(f"/{tidy(name)}\n" for name in names).casefold()

    exact, misses = {name: i for i, name in enumerate(names)}, itertools.count()

    def find(cell: str) -> list[int]:
        if cell in exact:
            return [exact[cell]]
        name = tidy(cell)
        inside = f"/{name}".rpartition(f"/{tidy(folder)}/")[2]  # a path that starts above the folder
        # The first misses are mostly headings. Searching the names as one text rules them out without an index.
        endings = (f"/{key.casefold()}{end}" for key in (name, inside) for end in ".\n")
        if next(misses) < 20 and not any(ending in listing() for ending in endings):
            return []
        return index(False).get(name) or index(True).get(name.casefold()) or index(False).get(inside, [])

    return find


def label_rows(path: Path, find: Callable[[str], list[int]]) -> list[tuple[str, str]]:
    """The (name, label) pairs of a label file, whatever stands above them and whichever columns they are in."""
    rows = read_table(path)
    width = max(map(len, rows), default=0)
    if width * len(rows) > 50_000_000:
        raise BadInput(f"{path} has {len(rows):,} rows of up to {width:,} cells; a label file's limit is 50 million")
    rows = [row + [""] * (width - len(row)) for row in rows]

    def evidence(column: int, matches: Callable[[str], object] = find) -> int:
        cells = filter(matches, {row[column] for row in rows[:500]})
        return sum(1000 if FILE_NAME.search(cell) else 1 for cell in cells)  # a row number can match 17.jpg too

    # Looking up what is no exact name is slow, so pass over columns that would lose even if every cell matched.
    most = [evidence(column, lambda _: True) for column in range(width)]
    to_beat = evidence(most.index(max(most))) if most else 0
    image = max((column for column in range(width) if most[column] >= to_beat), key=evidence, default=0)
    start = next((i for i, row in enumerate(rows) if find(row[image])), None)
    if start is None:
        cells = [cell for row in rows for cell in row if cell]
        seen = some([cell for cell in cells if FILE_NAME.search(cell)] or cells) or "nothing"
        raise BadInput(f"{path} names none of the images: it holds {seen}, and needs rows like 'cats/1.jpg,cat'")

    def is_header(row: list[str]) -> bool:  # even the first match can be: the heading 'image' matches image.jpg
        return any(cell.casefold() in LABEL_HEADINGS for cell in row) and not FILE_NAME.search(row[image])

    below = {(column, cell) for row in rows[start:] for column, cell in enumerate(row) if cell and column != image}

    def is_mistyped(row: list[str]) -> bool:  # a wrong name in the first row must not pass for a header
        return bool(row[image] and (below.intersection(enumerate(row)) or FILE_NAME.search(row[image])))

    above = [i for i in range(start + 1) if sum(map(bool, rows[i])) > 1]  # a row of one cell is a title
    headers = [i for i in above if is_header(rows[i])] or [i for i in above if i < start and not is_mistyped(rows[i])]
    header = rows[headers[-1]] if headers else []
    body = [row for row in rows[headers[-1] + 1 if headers else min([start, *above]) :] if row != header]

    headings = [cell.casefold() for cell in header]
    named = next(([i for i, h in enumerate(headings) if h == word] for word in LABEL_HEADINGS if word in headings), [])
    columns = named or sorted({column for column, _ in below})
    if len(columns) > 1:
        raise BadInput(f"{path} has {len(columns)} columns that could be the labels: head just one of them 'label'")
    if not columns:
        raise BadInput(f"{path} has names but no labels: it needs rows like 'cats/1.jpg,cat'")
    last = max((column for column, cell in enumerate(header) if cell), default=width)
    if split := [row[image] for row in body if any(row[last + 1 :])]:
        raise BadInput(f"{path} has more cells than headings for {some(split)}: quote any text that holds a comma")
    return [(row[image], unicodedata.normalize("NFC", row[columns[0]])) for row in body]


def read_labels(path: Path, names: Sequence[str], folder: str = "") -> dict[int, str]:
    """Index into `names` -> label. Paths in the file may start above the images' folder if `folder` is its name."""
    find = name_finder(names, folder)
    labels: dict[int, str] = {}
    unknown = []
    for name, label in label_rows(path, find):
        found = find(name)
        if not found:
            if label or FILE_NAME.search(name):  # anything else is a note
                unknown.append(name or f"(blank, beside {label})")
        elif len(found) > 1:
            raise BadInput(f"{path}: {name!r} could be {some([names[i] for i in found])}; give its path in the folder")
        elif "\n" in label:
            raise BadInput(f"{path}: the label of {name!r} has several lines; look for a stray quotation mark")
        elif label and labels.setdefault(found[0], label) != label:
            raise BadInput(f"{path}: {name!r} has two labels, {labels[found[0]]!r} and {label!r}")
    if unknown:
        raise BadInput(f"{path}: no image is named {some(unknown)}; correct or remove those rows")
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        plain = re.sub(r"[\s\0]|\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
        if (other := spellings.setdefault(plain, label)) != label:
            print(f"warning: {path}: {other!r} and {label!r} count as two classes", file=sys.stderr)
    return labels
