"""Which image a name means, as somebody typed it or another program wrote it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from fewlabels.csv_files import printable
from fewlabels.reading.folders import has_image_ending
from fewlabels.reading.split_names import HELD_OUT, TRAIN, split_name

ARRAY_ROW = re.compile(r"(train|val|test)/\d+")
NUMBER = re.compile(r"-?\d{1,30}(\.\d{0,30})?(e[+-]\d\d)?", re.IGNORECASE)
LABEL_STUDIO = re.compile(r".*/upload/(\d+/)?[0-9a-f]{8}-|.*/local-files/\?d=")  # what it puts before a name
URL_QUERY = re.compile(r"\?.*")


class Match(NamedTuple):
    rows: list[int]  # the images that the name may mean
    foreign: bool = False  # it names folders that the data set does not have


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", printable(name)).replace("\\", "/").strip().removeprefix("./")


def whole_number(cell: str) -> str | None:
    """7 for 007, 7.0 and 7.000e+00, as spreadsheets, pandas and numpy respell it. None for anything else."""
    if not NUMBER.fullmatch(cell):
        return None
    value = Decimal(cell)
    return str(int(value)) if value == int(value) else None


def is_file_name(cell: str) -> bool:
    """Unlike an id, it can be nothing else."""
    return has_image_ending(URL_QUERY.sub("", cell) if "://" in cell else cell) or bool(ARRAY_ROW.fullmatch(cell))


def tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def split_of(path: str) -> str | None:
    """What the innermost folder that has a split's name says."""
    roles = (split_name(folder).role for folder in reversed(path.split("/")[:-1]))
    return next((role for role in roles if role in (TRAIN, HELD_OUT)), None)


class Finder:
    """Looks names up among `names`, the paths inside a folder that is itself called `folder`."""

    def __init__(self, names: Sequence[str], folder: str = "") -> None:
        self.names, self.folder = names, tidy(folder)
        self.exact = {name: row for row, name in enumerate(names)}

    @cached_property
    def tidied(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(self.names):
            found[tidy(name)].append(row)
        return dict(found)

    @cached_property
    def shortened(self) -> dict[str, list[int]]:
        """By any tail of the path, in any case, with or without its ending."""
        found: dict[str, list[int]] = defaultdict(list)
        for name, rows in self.tidied.items():
            path = name.casefold()
            for key in {*tails(path), *tails(path.rpartition(".")[0] if has_image_ending(path) else path)}:
                found[key] += rows
        return dict(found)

    @cached_property
    def respelt(self) -> dict[str, list[int]]:
        """By what other programs make of the file's name."""
        found: dict[str, list[int]] = defaultdict(list)
        for key, rows in self.shortened.items():
            if "/" not in key:
                found[respell(key)] += rows
        return dict(found)

    def __call__(self, cell: str) -> Match:
        if cell in self.exact:
            return Match([self.exact[cell]])
        name = tidy(cell)
        match = self.by_path(name)
        if not match.rows or LABEL_STUDIO.match(name):
            address = LABEL_STUDIO.sub("", name)
            name = tidy(unquote(URL_QUERY.sub("", address) if "://" in address else address))
            match = self.by_path(name)
        return match if match.rows else Match(self.respelt.get(respell(name.casefold()), []))

    def by_path(self, name: str) -> Match:
        inside = f"/{name}".rpartition(f"/{self.folder}/")[2].removeprefix("/")  # it may start above the folder
        if rows := self.tidied.get(name) or self.shortened.get(name.casefold()) or self.tidied.get(inside):
            return Match(rows)
        # A path from another machine: its longest tail that we know, unless one says train/ and the other test/.
        for tail in tails(name)[1:]:
            if rows := self.tidied.get(tail) or self.shortened.get(tail.casefold()):
                theirs = split_of(name)
                ours = {row: split_of(f"{self.folder}/{self.names[row]}") if theirs else None for row in rows}
                return Match([row for row in rows if ours[row] in (None, theirs)], foreign=tail != inside)
        return Match([])


def respell(name: str) -> str:
    return whole_number(name) or name.replace(" ", "_")
