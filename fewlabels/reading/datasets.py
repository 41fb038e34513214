"""What --dataset and --labels name, as one listing. No pixel is decoded here, so a mistake comes to light at once."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fewlabels.messages import BadInput, some
from fewlabels.reading import arrays, label_files
from fewlabels.reading.benchmarks import BENCHMARKS, list_benchmark
from fewlabels.reading.folders import find_images, is_image, no_images
from fewlabels.reading.image_names import Finder
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.label_files import NO_LABEL, Labels
from fewlabels.reading.layout import layout
from fewlabels.reading.listing import Listing, check_count, warn
from fewlabels.reading.split_names import HELD_OUT, TRAIN, UNLABELLED, split_name

Paths = str | Path | Sequence[str | Path] | None  # of a flag that may be given several times
Layout = Callable[[str, list[str]], tuple[list[bool], list[str]]]


def listed(value: Paths) -> list[str]:
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | Path) else list(dict.fromkeys(map(str, value)))


def is_benchmark(dataset: Paths) -> bool:
    """`eurosat` is the benchmark; `eurosat/` and `./eurosat` are a folder."""
    return isinstance(dataset, str) and dataset in BENCHMARKS


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in arrays.ENDINGS and not path.is_dir()


def list_one(dataset: str, data_dir: Path, read_layout: Layout, may_be_image: bool) -> Listing:
    path = Path(dataset).expanduser()
    if is_benchmark(dataset):
        try:
            return list_benchmark(dataset, data_dir, NO_LABEL)
        except BadInput as error:
            hint = f"; for your own folder of that name, write ./{dataset}" if path.is_dir() else ""
            raise BadInput(f"{error}{hint}") from None
    if not dataset or not path.exists():
        raise BadInput(f"{dataset!r} is not a folder, an .npz or .npy file, or one of {', '.join(BENCHMARKS)}")
    if path.is_dir():
        names, passed_over = find_images(path)
        if not names:
            raise no_images(path)
        return Listing(names, *read_layout(str(path), names), [path / name for name in names], passed_over=passed_over)
    if is_arrays(path):
        return arrays.list_arrays(path, NO_LABEL)
    if may_be_image and is_image(str(path)):
        return Listing([path.name], [False], [""], [path])
    raise BadInput(f"{path} is neither a folder of images nor an .npz or .npy file")


def short_names(paths: list[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    for depth in itertools.count(1):
        names = ["/".join(path.parts[1:][-depth:]) for path in paths]
        if len(set(names)) == len(names) or depth > max(len(path.parts) for path in paths):
            return names
    raise AssertionError


def joined(parts: dict[str, Listing]) -> Listing:
    """Several data sets as one. Each image's name starts with that of its data set."""
    paths = [Path(os.path.abspath(os.path.expanduser(dataset))) for dataset in parts]
    for inner, outer in itertools.permutations(paths, 2):
        if inner.is_relative_to(outer):
            raise BadInput(f"--dataset {outer} already holds {inner}: give only one of them")
    rows = {dataset: part.rows for dataset, part in parts.items() if part.rows is not None}
    if rows and len(rows) < len(parts):
        raise BadInput(f"arrays ({some(list(rows))}) and image files cannot be one data set: give one kind")
    roles = [split_name(path.stem) for path in paths]
    has_training = any(role != HELD_OUT for role, _ in roles)
    training_rests = {(), *(rest for role, rest in roles if role == TRAIN)}

    result = Listing([], [], [], None if rows else [], arrays.stacked(rows) if rows else None)
    for part, path, prefix, (role, rest) in zip(parts.values(), paths, short_names(paths), roles, strict=True):
        is_image_file = part.paths is not None and not path.is_dir() and len(part.names) == 1
        is_test = has_training and role == HELD_OUT and rest in training_rests and not is_image_file
        result.names += [prefix] if is_image_file else [f"{prefix}/{name}" for name in part.names]
        result.held_out += [is_test or held_out for held_out in part.held_out]
        result.labels += [""] * len(part.names) if role == UNLABELLED else part.labels
        result.passed_over += part.passed_over
        if result.paths is not None and part.paths is not None:
            result.paths += part.paths
    first = next(iter(parts.values()))
    same_classes = all(part.classes == first.classes for part in parts.values())
    return replace(result, classes=first.classes if same_classes else [], emphasis=first.emphasis)


def list_datasets(dataset: Paths, data_dir: Path, read_layout: Layout = layout, may_be_image: bool = False) -> Listing:
    datasets = listed(dataset)
    parts = {each: list_one(each, data_dir, read_layout, may_be_image or len(datasets) > 1) for each in datasets}
    listing = parts[datasets[0]] if len(datasets) == 1 else joined(parts)
    check_count(len(listing.names), " with ".join(datasets))
    if len(set(listing.names)) < len(listing.names):
        twice = next(one for one, other in itertools.pairwise(sorted(listing.names)) if one == other)
        raise BadInput(f"{' with '.join(datasets)} has two images named {twice!r}")
    return listing


def folder_name(dataset: Paths) -> str:
    """Paths in a label file may start above the images' folder, which is known by this."""
    first, *more = listed(dataset)
    return "" if more else os.path.basename(os.path.abspath(os.path.expanduser(first)))


def label_paths(labels: Paths) -> list[Path]:
    paths = [Path(name).expanduser() for name in listed(labels or None)]
    if missing := [path for path in paths if not (path.is_file() or path.is_dir())]:
        raise BadInput(f"there is no label file {missing[0]}")
    return paths


def read_label_array(path: Path, listing: Listing) -> Labels:
    """A bare .npy with a label for each row of the data, or for each of its training rows."""
    if listing.rows is None:
        raise BadInput(f"{path} has no names, so it can label only arrays; for files, write rows like 'cats/1.jpg,cat'")
    y = arrays.read_arrays(path)["train_x"]
    training = [row for row, held_out in enumerate(listing.held_out) if not held_out]
    rows = training if y.shape[:1] == (len(training),) else range(len(listing.names))
    labels = arrays.checked_labels(y, len(rows), listing.classes, NO_LABEL, str(path))
    return Labels({row: label for row, label in zip(rows, labels, strict=True) if label})


def read_class_folders(path: Path, listing: Listing) -> Labels:
    """The labels that a folder's layout gives, so that a label file can add to them."""
    own = list_datasets(path.absolute(), Path())
    find = Finder(listing.names, folder_name(path))
    found = {
        name: (find(f"{find.folder}/{name}").rows, label) for name, label in zip(own.names, own.labels, strict=True)
    }
    if unknown := [name for name, (rows, label) in found.items() if label and len(rows) != 1]:
        raise BadInput(f"--labels {path} holds {some(unknown)}, which must each be one image of the data set")
    return Labels({rows[0]: label for rows, label in found.values() if label})


def relabelled(listing: Listing, paths: list[Path], folder: str, columns: Columns) -> Listing:
    """With the labels of these files for its own. If they label no test image, the test set keeps the labels it has."""
    find, own_classes = Finder(listing.names, folder), set(listing.labels)

    def read(path: Path) -> Labels:
        if path.is_dir():
            return read_class_folders(path, listing)
        if path.suffix.lower() == ".npy":
            return read_label_array(path, listing)
        return label_files.read_file(path, find, columns, own_classes, one_of_several=len(paths) > 1)

    found = label_files.merged({path: read(path) for path in paths}, listing.names)
    held_out = [held or row in found.held_out for row, held in enumerate(listing.held_out)]
    labels = [found.given.get(row, "") for row in range(len(held_out))]
    fits_test = listing.classes_in(held_out=True) & set(labels)
    if fits_test and not any(listing.held_out[row] for row in found.given):
        labels = [own if held else new for own, held, new in zip(listing.labels, listing.held_out, labels, strict=True)]
    if lost := sum(bool(own) and not new for own, new in zip(listing.labels, labels, strict=True)):
        advice = "; to keep them, give the folder as --labels too" if listing.paths else ""
        warn(
            f"--labels takes the place of the data set's own labels, so {lost:,} images that had one have none{advice}"
        )
    return replace(listing, held_out=held_out, labels=labels, classes=[], labels_are_answers=found.are_answers)
