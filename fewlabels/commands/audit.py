"""`audit`: draw a random sample to check; given its labels, say how accurate the answers are."""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np

from fewlabels.answers import audit, folders, page
from fewlabels.answers.page.command import CHECKED, command_line
from fewlabels.answers.page.pictures import LARGEST_SIDE
from fewlabels.commands import answered
from fewlabels.commands.answered import CLUSTER_NAMES, Answer, Answered
from fewlabels.csv_files import atomic, write_csv
from fewlabels.messages import BadInput, say, some
from fewlabels.reading.contents import read_contents
from fewlabels.reading.image_names import Finder
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.label_files import read_file
from fewlabels.reading.listing import natural
from fewlabels.reading.sources import as_data

TO_CHECK = "to-check.csv"
SAMPLE = "sample.json"  # the record of the draw: to-check.csv is the user's to edit


def unlabelled(folder: Path, found: Answered) -> list[Answer]:
    """The answers that can be audited. Those for images whose labels the run had would flatter it."""
    used = set()
    if (folder / "split.csv").exists():  # runs of format 1 have no column `given`
        roles = answered.read_records(folder / "split.csv", "image", "role")
        used = {record["image"] for record in roles if record["role"] in ("labelled", "val")}
    answers = [answer for answer in found.answers if not answer.given and answer.image not in used]
    if not answers:
        raise BadInput(f"every image of {folder} had a label: answer for new images with --predict, and audit that")
    return answers


def draw(answers: list[Answer], n: int, seed: int) -> list[str]:
    """The images in the order of a hash, which no answer can sway. A larger sample starts with the smaller."""
    images = (answer.image for answer in answers)
    return sorted(images, key=lambda image: hashlib.sha256(f"{seed} {image}".encode()).digest())[:n]


def read_sample(out: Path) -> list[str]:
    try:
        return [str(image) for image in json.loads((out / SAMPLE).read_bytes())]
    except (ValueError, TypeError):
        raise BadInput(f"{out / SAMPLE} is damaged") from None


def write_sample(args: argparse.Namespace, out: Path, found: Answered, sample: list[str]) -> None:
    words = ["python", "-m", "fewlabels", "audit", Path(args.run).resolve(), "--labels", CHECKED]
    words += ["--accuracy", args.accuracy, *(["--out", out.resolve()] if args.out else [])]
    if not ((out / SAMPLE).exists() and read_sample(out) == sample):
        folders.check_unused(out)
        listing = answered.find_images(Path(args.run), args.dataset, sample)
        data = as_data(read_contents(listing, LARGEST_SIDE, None, None), listing.ordered_classes(), fingerprint="")
        classes = sorted(set(found.labels().values()), key=natural)
        folders.mark(out)
        write_csv(out / TO_CHECK, ["image", "label"], [(image, "") for image in sample])
        page.write_blind(out, data, classes=classes, next_command=command_line(*words))
        with atomic(out / SAMPLE) as file:
            file.write(json.dumps(sample, indent=0).encode())
    say(f"Label the {len(sample):,} images in {out / page.NAME}, or in {TO_CHECK} saved as {CHECKED}. Then run:")
    say(f"  {command_line(*words)}")


def read_checks(path: Path, found: Answered, sample: list[str]) -> dict[str, str]:
    """The true label of each image of the sample, as far down as the user went. One that was passed over has ""."""
    if not path.is_file():
        raise BadInput(f"there is no label file {path}")
    images = [answer.image for answer in found.answers]
    checked = read_file(path, Finder(images, ""), Columns(), set(found.labels().values()))
    if checked.are_answers:
        raise BadInput(f"{path} holds a model's answers; an audit takes your own labels for the sample")
    labels = {images[row]: label for row, label in checked.given.items()}
    done = [place for place, image in enumerate(sample) if image in labels]
    if not done:
        raise BadInput(f"{path} labels no image of the sample")
    if len(labels) > len(done):
        say(f"Leaving out {len(labels) - len(done):,} labels of images that are not in the random sample.")
    checks = {image: labels.get(image, "") for image in sample[: done[-1] + 1]}
    if len(checks) > len(done):
        say(f"warning: {len(checks) - len(done):,} images of the sample were passed over, and count as wrong")
    return checks


def report(answers: list[Answer], names: dict[str, str], checks: dict[str, str], accuracy: float) -> None:
    """`names` gives the label for which each class or cluster stands."""
    named = [answer for answer in answers if answer.group in names]
    checked = [answer for answer in named if answer.image in checks]
    if not checked:
        raise BadInput("none of the checked images has an answer with a name")
    if len(named) < len(answers):
        say(f"Leaving out the {len(answers) - len(named):,} images in clusters with no name.")
    if unknown := sorted(set(checks.values()) - {"", *names.values()}):
        say(f"warning: the model never answers {some(unknown)}, so it is wrong on those")

    right = np.array([names[answer.group] == checks[answer.image] for answer in checked])
    low, high = audit.interval(right)
    say(f"Accuracy {right.mean():.1%} on {len(right):,} checked images (95% interval {low:.1%} to {high:.1%}).")
    everyone, confidence = (np.array([answer.confidence for answer in part]) for part in (named, checked))
    threshold = audit.promise(everyone, confidence, right, accuracy)
    wanted = f"{100 * accuracy:g}%"
    if threshold is None:
        needs = f"it takes {audit.fewest_checks(accuracy):,} confident answers without a mistake, or more with a few"
        say(f"This sample cannot promise {wanted} at any confidence: {needs}. A lower --accuracy may hold.")
        return
    covered = int((everyone >= threshold).sum())
    say(f"Answers with a confidence of {threshold:g} or more are at least {wanted} right (95% sure).")
    say(f"That covers {covered / len(answers):.1%} of the images without a label: {covered:,} of {len(answers):,}.")


def run(args: argparse.Namespace) -> None:
    folder = Path(args.run)
    out = Path(args.out) if args.out else folder / "audit"
    found = answered.read(folder)
    if found.cluster_names == {}:
        raise BadInput(f"a cluster is right or wrong only by its name: fill in {folder / CLUSTER_NAMES} first")
    answers = unlabelled(folder, found)
    if not args.labels:
        return write_sample(args, out, found, draw(answers, args.n, args.seed))
    sample = read_sample(out) if (out / SAMPLE).exists() else draw(answers, args.n, args.seed)
    report(answers, found.labels(), read_checks(Path(args.labels), found, sample), args.accuracy)
