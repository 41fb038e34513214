"""Folders that the commands make. Each holds a marker, so that its pictures are never read as data."""

import json
from collections.abc import Mapping
from pathlib import Path

from fewlabels.csv_files import atomic
from fewlabels.messages import BadInput
from fewlabels.reading.folders import MARK

SOURCE = "source.json"  # in the folder of --predict, which has no config.json


def mark(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()


def note_source(folder: Path, settings: Mapping[str, object]) -> None:
    """Record how the images were read, so that `audit` and `sort` find them again."""
    with atomic(folder / SOURCE) as file:
        file.write(json.dumps(settings, indent=2).encode())


def check_unused(folder: Path) -> None:
    """Refuse an --out that holds anything: marking the user's own folder would hide its images from every run."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"--out {folder} exists and is not an empty folder: choose a new one")
