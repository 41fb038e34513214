"""CSV files in and out: written whole and safe to open in a spreadsheet, read as a spreadsheet saves them."""

import csv
import io
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fewlabels.messages import BadInput

# A leading apostrophe keeps a formula as text. Cells that look escaped already get one more, so it can be undone.
FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def printable(name: str) -> str:
    """Spell out, with backslashes, the bytes of a file name that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically, as UTF-8. None is a blank cell, and no text can run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
        for row in (header, *rows)
    )
    with atomic(path) as file:
        file.write(printable(text.getvalue()).encode())


def read_table(path: Path) -> list[list[str]]:
    """The rows that hold anything, as stripped cells, with `write_csv`'s escaping undone."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it from the spreadsheet as 'CSV UTF-8'") from None

    def parse(part: str, delimiter: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(part, newline=""), delimiter=delimiter, skipinitialspace=True))

    def filled_rows(delimiter: str) -> int:
        return sum(sum(bool(cell.strip()) for cell in row) > 1 for row in parse(text[:50_000], delimiter))

    try:
        # The comma loses a tie, because names, labels and decimals hold commas far more often than the others.
        delimiter = max("\t;,", key=lambda d: (filled_rows(d), d in text))
        if delimiter not in text:
            delimiter = " "  # as R's write.table and many lists of training files have it
        *rows, end = parse(text + "\nend", delimiter)
    except csv.Error as error:
        raise BadInput(f"{path} cannot be read as CSV; look for a quotation mark left open ({error})") from None
    if end != ["end"]:
        raise BadInput(f"{path}: the quotation mark before {end[-1].splitlines()[0][:50]!r} is never closed")
    rows = [[cell.strip() for cell in row] for row in rows]
    return [[c[1:] if c.startswith("'") and FORMULA.match(c) else c for c in row] for row in rows if any(row)]
