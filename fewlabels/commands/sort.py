"""`sort`: a folder for each class or cluster, with the unsure images apart. The user's files are only read."""

import argparse
import re
import shutil
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from PIL import Image
from torch import Tensor

from fewlabels.answers import folders
from fewlabels.commands import answered
from fewlabels.commands.answered import Answer, Answered
from fewlabels.csv_files import write_csv
from fewlabels.messages import BadInput, Progress, say
from fewlabels.reading.contents import read_contents
from fewlabels.reading.listing import Listing

UNSURE, LIST = "unsure", "sorted.csv"
FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')  # in a name, on one system or another
DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)  # no file on Windows has such a name
LARGEST_SIDE = 4096  # of a PNG that is made from an array
LONGEST_NAME = 200  # bytes, which leaves room for a number and an ending


class Namer:
    """Gives the entries of one folder names that are safe, and distinct even where the disk ignores case."""

    def __init__(self, *taken: str) -> None:
        self.uses = dict.fromkeys(taken, 1)

    def __call__(self, stem: str, ending: str = "") -> str:
        stem = unicodedata.normalize("NFC", stem).encode()[:LONGEST_NAME].decode(errors="ignore")
        stem = FORBIDDEN.sub("_", stem) or "_"
        if DEVICE.match(stem):
            stem = f"_{stem}"
        name = stem + ending
        wanted = name.casefold()
        while name.casefold() in self.uses:
            self.uses[wanted] += 1
            name = f"{stem}-{self.uses[wanted]}{ending}"
        self.uses[name.casefold()] = 1
        return name


def group_of(answer: Answer, found: Answered) -> str:
    if found.cluster_names is None:
        return answer.given or answer.group
    return found.cluster_names.get(answer.group, f"cluster-{answer.group}")


def is_unsure(answer: Answer, min_confidence: float) -> bool:
    return answer.is_suspect if answer.given else answer.confidence < min_confidence


def plan(found: Answered, min_confidence: float, are_files: bool) -> list[PurePosixPath]:
    """Where each image goes."""
    groups = [group_of(answer, found) for answer in found.answers]
    name_folder = Namer(UNSURE, LIST)
    folder_of = {group: name_folder(group) for group in sorted(set(groups))}
    name_file = {group: Namer() for group in folder_of}
    targets = []
    for answer, group in zip(found.answers, groups, strict=True):
        image = PurePosixPath(answer.image)
        stem, ending = (image.stem, image.suffix) if are_files else (answer.image, ".png")
        top = UNSURE if is_unsure(answer, min_confidence) else ""
        targets.append(PurePosixPath(top, folder_of[group], name_file[group](stem, ending)))
    return targets


def check_room(files: Sequence[Path], out: Path) -> None:
    disk = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    needed, free = sum(file.stat().st_size for file in files), shutil.disk_usage(disk).free
    if needed > free:
        raise BadInput(f"the copies need {needed / 1e9:.1f} GB, and {disk} has {free / 1e9:.1f} GB free: try --link")


def pixels_of(arrays: Listing) -> Tensor:
    pictures = read_contents(arrays, LARGEST_SIDE, None, None).pictures
    if not isinstance(pictures, Tensor):
        raise BadInput("these answers are for a table of embeddings; if its rows name images, add --dataset FOLDER")
    return pictures


def place(source: Path | Tensor, target: Path, link: bool) -> None:
    """No hard links: editing one would change the user's own file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Tensor):
        Image.fromarray(source.permute(1, 2, 0).squeeze(2).numpy()).save(target, "png")
    elif link:
        target.symlink_to(source.resolve())
    else:
        shutil.copy2(source, target)


def run(args: argparse.Namespace) -> None:
    folder, out = Path(args.run), Path(args.out)
    folders.check_unused(out)
    found = answered.read(folder)
    images = [answer.image for answer in found.answers]
    listing = answered.find_images(folder, args.dataset, images)
    if listing.paths and not args.link:
        check_room(listing.paths, out)
    sources = listing.paths or pixels_of(listing)

    targets = plan(found, args.min_confidence, are_files=bool(listing.paths))
    folders.mark(out)
    progress = Progress("image", 0, len(targets))
    for row, target in enumerate(targets):
        place(sources[row], out / target, args.link)
        progress.show(row + 1)
    write_csv(out / LIST, ["image", "file"], zip(images, map(str, targets), strict=True))
    n_unsure = sum(target.parts[0] == UNSURE for target in targets)
    say(f"Sorted {len(targets):,} images into {out}; {n_unsure:,} of them are under {UNSURE}/.")
