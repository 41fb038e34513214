"""Folders that the commands make. Each holds a marker, so that its pictures are never read as data."""

from pathlib import Path

from fewlabels.messages import BadInput

MARKER = ".fewlabels"


def mark(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()


def check_unused(folder: Path) -> None:
    """Refuse an --out that holds anything: marking the user's own folder would hide its images from every run."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"--out {folder} exists and is not an empty folder: choose a new one")
