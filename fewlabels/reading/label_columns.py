"""Which row of a table is its header, which column names the images, and which gives their labels."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fewlabels.messages import BadInput, some
from fewlabels.reading.image_names import NUMBER, Finder, is_file_name, whole_number
from fewlabels.reading.split_names import words

MAX_CELLS = 50_000_000
TOP_ROWS, SAMPLE_ROWS = 30, 500  # in which to look for the header, and by which to judge a column
IMAGE_WORDS = {"image", "images", "img", "file", "files", "filename", "filenames", "filepath", "filepaths", "fname",
               "path", "paths", "photo", "picture", "url", "imageid", "imagename"}  # fmt: skip
LABEL_WORDS = {"label", "labels", "class", "classes", "classname", "category", "target", "choice"}
ID_WORDS = {"id", "name", "no", "nr", "number", "index", "idx", "code", "true"}  # they may stand beside either
COUNTER_HEADINGS = re.compile(r"|index|idx|row( ?id| number)?|(unnamed|level)( \d+)*|x|(s |sr )?no|nr|n")
SPLIT_HEADINGS = {"split", "set", "subset", "data set", "dataset", "usage"}
YES, NO = {"1", "true", "yes", "x"}, {"", "0", "false", "no", "nan", "na"}  # in a one-hot column


class Columns(NamedTuple):
    """As the user chose them: by heading, or by number from 1."""

    image: str | None = None
    label: str | None = None


def is_heading_of(cell: str, kind: set[str]) -> bool:
    """'Image ID' is a heading of images, and 'image_width' is not."""
    found = set(words(cell))
    return bool(found & kind) and found <= kind | ID_WORDS


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


@functools.lru_cache(1024)
def mark(cell: str) -> bool | None:
    """What a cell of a one-hot column says, or None if it cannot be one."""
    plain = whole_number(cell) or cell.casefold()
    return plain in YES if plain in YES | NO else None


@dataclass
class Table:
    where: str
    header: list[str]  # blank if it has none
    body: list[list[str]]  # its rows are as wide as the header

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.body]

    def called(self, columns: Sequence[int]) -> str:
        return some([self.header[column] or f"column {column + 1}" for column in columns], 6)

    def chosen(self, flag: str, wanted: str) -> int:
        found = [i for i, heading in enumerate(self.header) if heading.casefold() == wanted.strip().casefold()]
        if len(found) == 1:
            return found[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.header):
            return int(wanted) - 1
        columns = self.called(range(len(self.header)))
        raise BadInput(f"{flag} {wanted} must be one heading of {self.where}, or a number from 1; it has {columns}")


def header_row(rows: list[list[str]], find: Finder, columns: Columns) -> tuple[int | None, int]:
    """Where the header is, if there is one, and where the data starts. What stands above them is a title."""
    chosen = {name.casefold() for name in columns if name and not name.isdecimal()}

    def is_known(cell: str) -> bool:
        named = cell.casefold() in {"id", "cluster", *chosen}
        return named or is_heading_of(cell, IMAGE_WORDS) or is_heading_of(cell, LABEL_WORDS)

    def is_wide(row: list[str]) -> bool:
        return sum(map(bool, row)) > 1 or (len(row) == 2 and not row[0])  # pandas gives its index no heading

    def recurs(i: int, below: int) -> bool:
        """A label is met again in its column, and a heading is not."""
        later = [row for row in rows[below:SAMPLE_ROWS] if row != rows[i]]
        return any(cell and row[column] == cell for row in later for column, cell in enumerate(rows[i]))

    def names_image(row: list[str]) -> bool:
        return any(cell and find(cell).rows for cell in row)

    def known_headings(i: int) -> int:
        known = [cell for cell in rows[i] if is_known(cell)]
        if len(known) == 1 and not any(is_heading_of(c, IMAGE_WORDS) or c.casefold() == "id" for c in known):
            return int(not names_image(rows[i]) and not recurs(i, i + 1))  # not so the row 17,target
        later = (row for row in rows[i + 1 : SAMPLE_ROWS] if row != rows[i])
        return 0 if len(known) == 1 and any(known[0] in row for row in later) else len(known)  # nor 17,photo

    wide = [i for i, row in enumerate(rows[:TOP_ROWS]) if is_wide(row)]
    above_files = list(itertools.takewhile(lambda i: not any(map(is_file_name, rows[i])), wide))
    best = max(above_files, key=known_headings, default=None)
    if best is not None and known_headings(best):
        return best, best + 1
    if not wide:
        return None, 0
    first = [cell for cell in rows[wide[0]] if cell]
    is_numbered = first == [str(i) for i in range(len(first))]  # pandas, for columns without names
    if is_numbered and (not rows[wide[0]][0] or (above_files == wide[:1] and len(wide) > 1)):
        return wide[0], wide[0] + 1
    strange = list(itertools.takewhile(lambda i: not names_image(rows[i]), above_files))
    if strange and len(strange) < len(wide) and not recurs(strange[-1], strange[-1] + 1):
        return strange[-1], strange[-1] + 1
    return None, wide[0]


def as_table(rows: list[list[str]], find: Finder, columns: Columns, where: str) -> Table:
    lengths = [len(row) for row in rows]
    width = max(lengths, default=0)
    if width * len(rows) > MAX_CELLS:
        raise BadInput(f"{where} has {len(rows):,} rows of up to {width:,} cells; the limit is {MAX_CELLS:,} cells")
    rows = [row + [""] * (width - len(row)) for row in rows]
    at, start = header_row(rows, find, columns)
    if at is None:
        return Table(where, [""] * width, rows[start:])
    header = rows[at]
    body = [row for row in rows[start:] if row != header]
    is_one_short = lengths[at] == width - 1 and set(lengths[start:]) == {width}
    if is_one_short and all(row[0].isdigit() and any(map(is_file_name, row[1:])) for row in body):
        header = ["", *header[:-1]]  # R's write.table gives the row names no heading, and no separator
    last = max(column for column, cell in enumerate(header) if cell)
    long = [row[0] for row in body if any(row[last + 1 :])]
    if long and (len(long) < len(body) or lengths[at] < width):  # else it is a whole column with a blank heading
        raise BadInput(f"{where} has more cells than headings for {some(long)}: quote any text that holds a comma")
    return Table(where, header, body)


def first_count(table: Table, column: int) -> int | None:
    """0 or 1, if the column counts up from there."""
    cells = table.cells(column)
    return next(
        (start for start in (0, 1) if all(whole_number(cell) == str(i) for i, cell in enumerate(cells, start))), None
    )


def is_counter(table: Table, column: int) -> bool:
    """Row numbers, as pandas and R write them. Sorting or sampling may have shuffled them."""
    heading = " ".join(words(table.header[column].removeprefix("...1")))  # R's name for a blank heading
    if not any(table.header) or not COUNTER_HEADINGS.fullmatch(heading):
        return False
    return all(is_number(row[column]) for row in table.body[:SAMPLE_ROWS] if sum(map(bool, row)) > 1)


def image_column(table: Table, find: Finder, label: Sequence[int]) -> int:
    """File names beat ids; of ids, the one headed as images wins; and a row counter loses to everything."""
    sample = table.body[:SAMPLE_ROWS]
    free = [column for column in range(len(table.header)) if column not in label and any(r[column] for r in sample)]
    free = [column for column in free if not is_heading_of(table.header[column], LABEL_WORDS)]
    room = len(free) - (not label and not any(is_heading_of(heading, LABEL_WORDS) for heading in table.header))
    if room > 1 and not one_hot(table, free[1:]):
        free = [column for column in free if not is_counter(table, column)]

    distinct_rows = {tuple(row) for row in sample if sum(map(bool, row)) > 1}

    def meant(column: int) -> list[list[int]]:
        return [find(row[column]).rows if row[column] else [] for row in sample]

    def rank(column: int) -> tuple[bool, ...]:
        cells = {row[column] for row in sample} - {""}
        files = [cell for cell in cells if is_file_name(cell)]
        found = [cell for cell in cells if find(cell).rows]
        half = sum(bool(row[column]) for row in distinct_rows) / 2
        is_no_accident = sum(not is_number(cell) for cell in found) > half  # any number can happen to name an image
        is_headed = is_heading_of(table.header[column], IMAGE_WORDS)
        return is_no_accident, len(files) > len(cells) / 2, is_headed, len(found) > half, bool(found)

    ranks = {column: rank(column) for column in free}
    top = max(ranks.values(), default=None)
    best = [column for column in free if ranks[column] == top]
    if not best or not any(any(meant(column)) for column in best):
        cells = [row[column] for row in sample for column in best or range(len(row)) if row[column]]
        seen = some(cells) or "nothing"
        raise BadInput(
            f"{table.where} names none of the images: it holds {seen}, and needs rows like "
            f"'{find.names[0]},cat'; --image-column picks another column"
        )
    if any(meant(column) != meant(best[0]) for column in best[1:]):
        raise BadInput(f"{table.where}: {table.called(best)} could each name the images; choose with --image-column")
    check_not_counting(table, find, best[0], [column for column in free if column not in best])
    return best[0]


def check_not_counting(table: Table, find: Finder, column: int, others: list[int]) -> None:
    """Numbers that run 0, 1, 2 match numbered images by accident, so they must be the only way to read the file."""
    start, n = first_count(table, column), len(table.body)
    if start is None or is_heading_of(table.header[column], IMAGE_WORDS):
        return
    if start == 1 and is_counter(table, column) and find("0").rows:
        raise BadInput(f"{table.where} numbers its rows from 1, but the images start at 0; see --image-column")
    ids = [
        other for other in others if set(words(table.header[other])) & ID_WORDS and len(set(table.cells(other))) == n
    ]
    if ids and n < len(find.names):
        raise BadInput(f"{table.where}: {table.called([column, *ids])} could each name the images; see --image-column")


def one_hot(table: Table, columns: Sequence[int]) -> bool:
    """Whether these are a column for each class."""
    is_headed = len(columns) > 1 and all(table.header[column] for column in columns)
    return is_headed and all(mark(row[column]) is not None for row in table.body for column in columns)


def split_column(table: Table) -> int | None:
    return next(
        (column for column, heading in enumerate(table.header) if " ".join(words(heading)) in SPLIT_HEADINGS), None
    )


def headed_as_labels(table: Table, columns: list[int]) -> list[int]:
    """`label` beats the other headings of labels, and they beat `cluster`."""
    headings = {column: table.header[column].casefold() for column in columns}
    return (
        [column for column in columns if headings[column] == "label"]
        or [column for column in columns if is_heading_of(table.header[column], LABEL_WORDS)]
        or [column for column in columns if headings[column] == "cluster"]
    )


def could_be_labels(table: Table, image: int) -> list[int]:
    """The columns that are not blank, a counter, the split, or more names of files."""

    split = split_column(table)

    def is_something_else(column: int) -> bool:
        counts = is_counter(table, column) and bool(column < image or table.header[column])
        filled = filter(None, table.cells(column))
        names_files = is_heading_of(table.header[column], IMAGE_WORDS) or all(map(is_file_name, filled))
        return counts or names_files or column == split

    found = [column for column in range(len(table.header)) if column != image and not is_something_else(column)]
    is_counted = (
        len(found) > 1 and found[0] < image and len(table.body) > 3 and first_count(table, found[0]) is not None
    )
    return found[1:] if is_counted else found


def one_hot_columns(table: Table, image: int, candidates: list[int]) -> list[int]:
    """Those of 0 and 1, unless another candidate could be the labels too: ids and notes cannot, as none is repeated."""
    others = [column for column, heading in enumerate(table.header) if heading and column != image]
    binary = [column for column in others if all(mark(cell) is not None for cell in table.cells(column))]
    for column in set(candidates) - set(binary):
        filled = list(filter(None, table.cells(column)))
        if len(set(filled)) < len(filled) and "id" not in words(table.header[column]):
            return []
    has_marks = any(mark(row[column]) for row in table.body for column in binary)
    return binary if len(binary) > 1 and has_marks else []


def label_columns(table: Table, image: int) -> list[int]:
    """The column headed as labels; or a one-hot column for each class; or else the only one that could be labels."""
    found = headed_as_labels(table, [column for column in range(len(table.header)) if column != image])
    if not found:
        found = could_be_labels(table, image)
        if binary := one_hot_columns(table, image, found):
            return binary
    if not found:
        raise BadInput(f"{table.where} has names but no labels: it needs rows like 'cats/1.jpg,cat'")
    if len(found) == 1:
        return found
    # class_id and class_name say the same thing twice, and the names are the better way to say it.
    named = [column for column in found if not all(is_number(cell) for cell in table.cells(column) if cell)]
    pairs = {tuple(row[column] for column in found) for row in table.body}
    say_the_same = len(pairs) < len(table.body) and all(len(set(table.cells(c))) == len(pairs) for c in found)
    if say_the_same and any(table.header) and len(named) == 1:
        return named
    raise BadInput(f"{table.where}: {table.called(found)} could each be the labels; choose with --label-column")


def names_and_labels(table: Table, find: Finder, columns: Columns) -> list[tuple[str, str]]:
    label = []
    if columns.label:
        is_one = columns.label.casefold() in map(str.casefold, table.header)
        label = [
            table.chosen("--label-column", name) for name in ([columns.label] if is_one else columns.label.split(","))
        ]
    image = table.chosen("--image-column", columns.image) if columns.image else image_column(table, find, label)
    label = label or label_columns(table, image)
    if image in label:
        raise BadInput(f"{table.where}: {table.called([image])} cannot be both the images and their labels")
    if len(label) == 1:
        return [(row[image], row[label[0]]) for row in table.body]

    if not one_hot(table, label):
        raise BadInput(f"{table.where}: {table.called(label)} must be one-hot, with headings and only 0 and 1")
    headings = [table.header[column] for column in label]
    prefixes = {heading.partition("_")[0] for heading in headings}
    if len(prefixes) == 1 and prefixes <= LABEL_WORDS:  # pandas' get_dummies writes label_cat
        headings = [heading.partition("_")[2] or heading for heading in headings]
    pairs = []
    for row in table.body:
        ones = [heading for heading, column in zip(headings, label, strict=True) if mark(row[column])]
        if len(ones) > 1:
            advice = "an image has one class; --label-column picks one column"
            raise BadInput(f"{table.where}: {row[image]!r} has {len(ones)} labels, {some(ones)}, but {advice}")
        pairs.append((row[image], "".join(ones)))
    return pairs
