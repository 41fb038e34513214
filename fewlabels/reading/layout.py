"""Each image's split and class, read off its path.

A name alone cannot say whether `train` or `valid` is a split or a class. Its siblings and its content do.
"""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fewlabels.csv_files import printable
from fewlabels.messages import BadInput, some
from fewlabels.reading.listing import warn
from fewlabels.reading.split_names import FILLERS, HELD_OUT, TRAIN, UNLABELLED, is_filler, split_name, words


@dataclass
class Folder:
    images: list[str] = field(default_factory=list)  # those directly in it, by their whole paths
    inside: dict[str, "Folder"] = field(default_factory=dict)

    @cached_property
    def class_folders(self) -> set[str]:
        """The folders in it whose names say something, looking through those that do not."""
        found, splits = set(), split_roles(self.inside)
        for name, folder in self.inside.items():
            says_nothing = name in splits or is_plain_split(name) or is_filler(name)
            found |= folder.class_folders if says_nothing else {name}
        return found


class Place(NamedTuple):
    held_out: bool = False
    label: str | None = None  # None until a folder settles it, and "" for no label
    below: tuple[str, ...] = ()  # the folders on its path, but for the one that holds it out


def is_plain_split(name: str) -> bool:
    role, rest = split_name(name)
    return role is not None and not rest


def split_roles(folders: Mapping[str, Folder]) -> dict[str, str]:
    """Which of these siblings are splits, and of what kind."""
    parsed = {name: split_name(name) for name in folders}
    splits = {name: UNLABELLED for name in folders if parsed[name].role == UNLABELLED}
    named = {name: role for name in folders if name not in splits and (role := parsed[name].role)}
    if any(name.casefold() == "invalid" for name in folders):
        named = {name: role for name, role in named.items() if name.casefold() != "valid"}
    others = [name for name in folders if name not in splits and name not in named and not is_filler(name)]
    classes = {name: folders[name].class_folders for name in named}
    trains, tests = ([name for name in named if named[name] == role] for role in (TRAIN, HELD_OUT))

    # A test set that repeats the folders beside it, or those inside its one sibling. Then they are the classes.
    beside = set(folders) | (folders[others[0]].class_folders if len(others) == 1 and not trains else set())
    repeating = [name for name in tests if classes[name] & beside - {name}]
    if repeating and not any(classes[name] & classes[test] for name in trains for test in repeating):
        return splits | dict.fromkeys(repeating, HELD_OUT)

    def is_pair(train: str, test: str) -> bool:
        rests = parsed[train].rest, parsed[test].rest
        return rests[0] == rests[1] or bool(classes[train] & classes[test]) or not (others or all(rests))

    if any(is_pair(train, test) for train in trains for test in tests):
        return splits | named
    # Alone, only a bare name is a split. Even so it is a class if it holds its images as the classes beside it do.
    has_siblings = bool(others) or not all(map(is_plain_split, named))
    for name in filter(is_plain_split, named):
        folder = folders[name]
        holds_own_images = bool(folder.images) or TRAIN in split_roles(folder.inside).values()
        if not (has_siblings and holds_own_images) or FILLERS.intersection(words(name)):  # "test set" is no class
            splits[name] = named[name]
    return splits


def places(folder: Folder, place: Place, where: str, strict: bool) -> Iterator[tuple[str, Place]]:
    for image in folder.images:
        yield image, place
    splits = split_roles(folder.inside)
    others = sorted(set(folder.inside) - set(splits))
    trains = [name for name, role in splits.items() if role == TRAIN]
    if strict and trains and others and place.label is None:
        raise BadInput(f"{where} has {some(others)} beside {trains[0]}/: move that into it or into unlabeled/, or out")
    if strict and place.label and trains:
        tests = [name for name, role in splits.items() if role == HELD_OUT]
        inner = sorted(folder.inside[trains[0]].class_folders)
        if len(inner) > 1 and any(folder.inside[name].class_folders.intersection(inner) for name in tests):
            advice = "for the inner ones, give each such folder as a --dataset of its own; else use --labels"
            raise BadInput(f"{where} could be a class, and so could {some(inner)} inside it: {advice}")
    in_names = len({split_name(name).rest for name in trains} - {()}) > 1  # cats_train, dogs_train, cats_test

    for name, child in folder.inside.items():
        role, label = splits.get(name), place.label
        if role and role not in (TRAIN, HELD_OUT):
            label = ""
        elif label is None and role and in_names and not child.class_folders:
            label = "_".join(split_name(name).rest)
        elif label is None and not role:
            is_wrapper = len(others) == 1 and (child.inside or is_filler(name))  # as unzipping leaves
            label = None if is_wrapper else name
        holds_out = role == HELD_OUT and not place.held_out
        below = place.below if holds_out else (*place.below, name)
        yield from places(child, Place(place.held_out or holds_out, label, below), f"{where}/{name}", strict)


def layout(root: str, names: list[str], strict: bool = True) -> tuple[list[bool], list[str]]:
    """For each path, whether it is held out, and its label or "". If `strict`, refuse what could mean two things."""
    top = Folder()
    folders: dict[str, Folder] = {"": top}
    for name in names:
        parent = name.rpartition("/")[0]
        if parent not in folders:
            folder = top
            for part in unicodedata.normalize("NFC", printable(parent)).split("/"):
                folder = folder.inside.setdefault(part, Folder())
            folders[parent] = folder
        folders[parent].images.append(name)

    found = dict(places(top, Place(), root.rstrip("/"), strict))
    trained = {place.label for place in found.values() if place.label and not place.held_out}

    def label_of(place: Place) -> str:
        """A test set may lack all classes but one, which then looks like a wrapper or a split."""
        if place.held_out and place.label != "" and place.label not in trained:
            return next((name for name in place.below if name in trained), place.label or "")
        return place.label or ""

    for name in sorted(trained):
        if strict and is_plain_split(name) and split_name(name).role == HELD_OUT:
            warn(f"{name}/ is read as a class, like the folders beside it; a test set has class folders inside")
    return [found[name].held_out for name in names], [label_of(found[name]) for name in names]
