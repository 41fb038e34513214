"""Find the images in a folder, and pass over what is not the user's data."""

import json
import os
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fewlabels.messages import BadInput
from fewlabels.reading.listing import check_count

READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".tga",
            ".ppm", ".pgm", ".pbm", ".pnm"}  # fmt: skip
# Refused by their ending: from a camera's RAW file, Pillow would read the thumbnail and not say so.
UNREADABLE = {".heic", ".heif", ".hif", ".jxl", ".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2",
              ".pef", ".srw", ".psd", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".fits"}  # fmt: skip
NOTES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".yaml", ".html"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
MARK = ".fewlabels"  # a file of this name says that we wrote its folder
ANSWER_FILES = ("predictions.csv", "assignments.csv")
# Folders of pictures that we draw, and the files beside which they lie.
DRAWN = {"sheets": ANSWER_FILES, "plots": ("checkpoint.pt",), "review-pictures": ("review.html",)}


def has_image_ending(name: str) -> bool:
    ending = os.path.splitext(name)[1].lower()
    return ending in READABLE or ending in UNREADABLE


def is_image(path: str) -> bool:
    """Judge by the ending or, as pictures saved from the web often have none, by the first bytes."""
    if has_image_ending(path):
        return True
    if os.path.splitext(path)[1].lower() not in NOTES and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(12)
            return head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or head.endswith(b"WEBP")
    return False


def is_ours(folder: Path) -> bool:
    """A run, or what a command wrote. Its contact sheets and sorted copies must not become the next run's data."""
    if os.path.exists(folder / MARK):
        return True
    with suppress(OSError, ValueError, TypeError):
        config = folder / "config.json"
        return config.is_file() and {"format", "script"} <= set(json.loads(config.read_bytes()))
    return False


def find_images(root: Path, drawn: Mapping[str, Sequence[str]] = DRAWN) -> tuple[list[str], Counter[str]]:
    """The sorted posix paths, inside `root`, of everything that is meant as an image; and a count of what was passed
    over. The folders in `drawn` are passed over even among the user's photos."""
    names, seen, passed_over = [], set(root.resolve().parents), Counter[str]()
    queue = deque([""])
    while queue:
        prefix = queue.popleft()
        folder = (root / prefix).resolve()
        if folder in seen:
            continue
        seen.add(folder)
        is_drawn = any(os.path.exists(folder.with_name(name)) for name in drawn.get(folder.name, ()))
        if prefix and (is_drawn or is_ours(folder)):
            passed_over["folders of our own output"] += 1
            continue
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            if not prefix:
                raise
            names.append(prefix.rstrip("/"))  # it fails again when it is opened, and so is reported
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            if entry.is_symlink() and os.path.isdir(entry):
                queue.append(f"{prefix}{entry.name}/")  # last, so that a folder keeps its own name, not a link's
            elif entry.is_dir(follow_symlinks=False):
                queue.appendleft(f"{prefix}{entry.name}/")
            elif is_image(entry.path):
                names.append(prefix + entry.name)
                check_count(len(names), root)
            else:
                passed_over["files that are not images"] += 1
    return sorted(names), passed_over


def no_images(root: Path) -> BadInput:
    return BadInput(f"{root} holds no images (hidden files, and the folders that we wrote, are passed over)")
