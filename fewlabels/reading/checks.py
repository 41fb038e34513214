"""What every source is checked for, whatever it came from, and the summary of what was understood."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fewlabels.messages import BadInput, some
from fewlabels.reading import copies
from fewlabels.reading.listing import Listing, natural, warn
from fewlabels.reading.shape import Shape

MAX_SIDE = 1024
CLASSES_SHOWN, SKIPPED_SHOWN = 12, 3


def check_sides(sides: Sequence[int]) -> None:
    if not all(1 <= side <= MAX_SIDE for side in sides):
        raise BadInput(f"an image's side must be from 1 to {MAX_SIDE} pixels, not {max(sides)}")


def check_kind(listing: Listing, shape: Shape, where: str) -> None:
    """A model of images takes any images, and a model of a table only a table of its width."""

    def called(width: int | None) -> str:
        return "images" if width is None else f"a table of embeddings {width} wide"

    wanted = shape[0] if len(shape) == 1 else None
    held = listing.rows.shape[1] if listing.rows is not None and listing.rows.ndim == 2 else None
    if wanted != held:
        raise BadInput(f"the model takes {called(wanted)}, but {where} holds {called(held)}")


def check_classes(listing: Listing, strict: bool, where: str) -> None:
    """Look for slips of the pen. If `strict`, a name that only the test set has, and that nothing declares, is one."""
    trained = listing.classes_in(held_out=False)
    if trained and (untrained := sorted(listing.classes_in(held_out=True) - trained, key=natural)):
        fault = f"{where}: only the held-out images have the class {some(untrained)}"
        if strict and not listing.classes and not all(label.isdigit() for label in untrained):
            raise BadInput(f"{fault}; check the spelling")
        warn(fault)
    spellings: dict[str, str] = {}
    for label in listing.ordered_classes():
        plain = re.sub(r"[\s\0]|\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
        if (other := spellings.setdefault(plain, label)) != label:
            warn(f"{other!r} and {label!r} count as two classes")


def check_variety(keys: Sequence[bytes], where: str) -> None:
    if len(keys) > 1 and len(set(keys)) == 1:
        raise BadInput(f"all {len(keys):,} images of {where} are identical, so there is nothing to learn from them")


def leaked(listing: Listing, keys: Sequence[bytes], sketches: np.ndarray | None) -> list[int]:
    """The labelled test rows that are copies of training rows, and so would flatter the score."""
    if not listing.classes_in(held_out=True):
        return []
    n_train, labels = listing.held_out.count(False), listing.labels
    near = {} if sketches is None else copies.near_copies(sketches, n_train)
    # Two near pictures with different labels are a fine distinction, such as a flaw in a part.
    found = {row: original for row, original in near.items() if labels[original] in ("", labels[row])}
    found |= copies.exact_copies(keys, n_train)
    rows = sorted(row for row in found if labels[row])
    if rows:
        example = f"{listing.names[rows[0]]!r} is {listing.names[found[rows[0]]]!r}"
        warn(f"{len(rows):,} test images are copies of training images, and are left out of the score ({example})")
    return rows


def reasons(skipped: Sequence[tuple[str, str]]) -> str:
    listed = [f"{name!r} ({why})" for name, why in skipped[:SKIPPED_SHOWN]]
    return ", ".join([*listed, "..."] if len(skipped) > SKIPPED_SHOWN else listed)


def summary(listing: Listing, classes: list[str], shape: Shape, left_out: dict[str, int]) -> str:
    """The splits; each class with its training and test counts; and what was left out."""
    counts, has_test = Counter(zip(listing.held_out, listing.labels, strict=True)), any(listing.held_out)

    def split(held_out: bool, what: str) -> str:
        total = listing.held_out.count(held_out)
        noun = "image" if total == 1 else "images"
        return f"{total:,} {what}{noun} ({total - counts[held_out, '']:,} labelled)"

    splits = (
        f"{split(False, 'training ')} and {split(True, 'test ')}" if has_test else f"{split(False, '')} and no test set"
    )
    size = f"as embeddings {shape[0]:,} wide" if len(shape) == 1 else f"at {shape[2]}×{shape[1]}"
    if shape.levels:
        size += f", with {shape.levels[0]:g} as black and {shape.levels[1]:g} as white"
    lines = [f"Read {splits}, {size}."]
    if classes:
        lines.append(class_counts(classes, counts, has_test))
    if notes := [f"{what} ({count:,})" for what, count in {**left_out, **listing.passed_over}.items() if count]:
        lines.append(f"Left out: {', '.join(notes)}.")
    return "\n".join(lines)


def class_counts(classes: list[str], counts: Counter[tuple[bool, str]], has_test: bool) -> str:
    def count(label: str) -> str:
        return f"{label} {counts[False, label]:,}" + (f" + {counts[True, label]:,}" if has_test else "")

    shown = [count(label) for label in classes[:CLASSES_SHOWN]]
    if rest := [counts[False, label] for label in classes[CLASSES_SHOWN:]]:
        shown.append(f"and {len(rest):,} more with {min(rest):,} to {max(rest):,} training images")
    heading = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
    return f"{heading}{' (training + test)' if has_test else ''}: {', '.join(shown)}."
