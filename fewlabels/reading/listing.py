"""What every kind of source becomes before a pixel is decoded, so that one set of checks serves them all."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fewlabels.messages import BadInput, is_speaker

MAX_IMAGES = 2_000_000


@dataclass
class Listing:
    """Each list has an entry for each image. Files have `paths`, and arrays have `rows`."""

    names: list[str]
    held_out: list[bool]
    labels: list[str]  # "" for none
    paths: list[Path] | None = None
    rows: np.ndarray | None = None  # N×H×W×C of any type, or float32 N×D
    classes: list[str] = field(default_factory=list)  # empty unless the source fixes them and their order
    emphasis: np.ndarray | None = None
    side: int | None = None  # at which a benchmark's files are read
    labels_are_answers: bool = False
    passed_over: Counter[str] = field(default_factory=Counter)  # what else the folders hold

    def take(self, kept: Sequence[int]) -> "Listing":
        """Only these images, in this order."""
        if list(kept) == list(range(len(self.names))):
            return self
        return replace(
            self,
            names=[self.names[i] for i in kept],
            held_out=[self.held_out[i] for i in kept],
            labels=[self.labels[i] for i in kept],
            paths=None if self.paths is None else [self.paths[i] for i in kept],
            rows=None if self.rows is None else self.rows[list(kept)],
        )

    def training_first(self) -> "Listing":
        """In the order that makes each split one slice. A lone test set is held out from nothing, so it is none."""
        if all(self.held_out):
            return replace(self, held_out=[False] * len(self.names))
        return self.take(sorted(range(len(self.names)), key=self.held_out.__getitem__))

    def classes_in(self, held_out: bool) -> set[str]:
        return {label for label, held in zip(self.labels, self.held_out, strict=True) if held == held_out} - {""}

    def ordered_classes(self) -> list[str]:
        present = set(self.labels) - {""}
        return (self.classes or sorted(present, key=natural)) if present else []


def natural(label: str) -> tuple[list[str], str]:
    """A key that sorts 2 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)], label


def check_count(n: int, where: object) -> None:
    if n > MAX_IMAGES:
        raise BadInput(f"{where} holds more than {MAX_IMAGES:,} images, which is the limit")


def warn(line: str) -> None:
    """On standard error, since some commands' output is read by programs."""
    if is_speaker():
        print(f"warning: {line}", file=sys.stderr)
