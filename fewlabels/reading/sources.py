"""A benchmark's name, a folder or an .npz file in; uint8 images (or embeddings), labels and names out."""

import hashlib
import importlib.util
import json
import re
import sys
import unicodedata
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewlabels.csv_files import atomic, printable
from fewlabels.messages import BadInput, some
from fewlabels.reading.image_folder import find_images, fit, is_image, read_images, usual_side
from fewlabels.reading.label_files import read_labels

BENCHMARKS = ("digits", "cifar10", "cifar100", "cifar20", "svhn", "eurosat", "mini-imagenet", "imagenet100")
FOLDER_BENCHMARKS = {"eurosat": (64, 10), "mini-imagenet": (84, 100), "imagenet100": (224, 100)}  # side, classes
MAX_SIDE = 1024
MAX_NPZ_BYTES = 64 * 10**9
ARRAYS = ("train_x", "train_y", "test_x", "test_y", "classes", "train_names", "test_names", "emphasis")
TRAIN, HELD_OUT = {"train", "training"}, {"val", "valid", "validation", "test", "testing"}
UNLABELLED = {"unlabeled", "unlabelled"}
CIFAR20 = {
    "aquatic_mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food_containers": "bottle bowl can cup plate",
    "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
    "household_electrical_devices": "clock keyboard lamp telephone television",
    "household_furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large_carnivores": "bear leopard lion tiger wolf",
    "large_man-made_outdoor_things": "bridge castle house road skyscraper",
    "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
    "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium_mammals": "fox porcupine possum raccoon skunk",
    "non-insect_invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small_mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles_1": "bicycle bus motorcycle pickup_truck train",
    "vehicles_2": "lawn_mower rocket streetcar tank tractor",
}

Layout = dict[str, tuple[bool, str]]  # image's name -> is it held out, and its label ("" for none)


class Shape(tuple[int, ...]):
    """What a model takes: (C, H, W), or (D,) for a table. It also carries how that model's images were read."""

    def reading(self) -> dict[str, Any]:
        """What a run stores, beside the sides, to read more images in the same way."""
        return {}

    @classmethod
    def restore(cls, sides: Sequence[int], reading: dict[str, Any] | None) -> "Shape":
        """A stored run's. Format 1 has no `reading`."""
        return cls(sides)

    def preparation(self) -> str:
        """How to make the model's input from a picture, for somebody who does not have this package."""
        return "Resize the picture with bicubic interpolation, and pass it as uint8, channels first."


@dataclass
class Split:
    x: Tensor  # uint8 N×C×H×W over channels-last memory, or float32 N×D embeddings
    y: Tensor  # int64 N; -1 for no label
    names: list[str]  # the path inside the folder, or "train/17" for a row of an array


@dataclass
class Data:
    all: Split  # train, then test: they are slices of it
    train: Split
    test: Split  # N = 0 when there is none
    classes: list[str]  # empty when nothing is labelled
    skipped: list[tuple[str, str]]  # name and reason of each image that could not be read
    fingerprint: str  # of pixels, names and labels
    shape: Shape  # of one image as it was read, even if x now holds its features
    pictures: Tensor | None  # uint8 N×C×h×w, to show to people. A table has none
    emphasis: Tensor | None = None  # (D,) how much each of x's features should count in a distance
    paths: list[Path] | None = None  # each image's file. Arrays have none
    labels_are_answers: bool = False  # the labels are a model's answers, so matching them is no accuracy


@dataclass
class Source:
    """What a folder and an .npz file have in common, before the labels become numbers."""

    x: np.ndarray  # N×H×W×C or N×D: train, then test
    n_train: int
    names: list[str]  # train, then test
    labels: list[str]  # "" for none
    classes: list[str]  # empty unless the source fixes their order
    skipped: dict[str, str]
    checksum: int
    emphasis: np.ndarray | None = None


def is_benchmark(dataset: str) -> bool:
    """`eurosat` is the benchmark; `eurosat/` and `./eurosat` are a folder."""
    return dataset in BENCHMARKS


def kind(dataset: str) -> str:
    """What decides the default preset, without reading the data: "glyphs" (arrays of small grey images, such as the
    digits), "benchmark", "table" (of embeddings) or "photos"."""
    if is_benchmark(dataset):
        return "glyphs" if dataset == "digits" else "benchmark"
    try:
        with zipfile.ZipFile(Path(dataset).expanduser()) as archive, archive.open("train_x.npy") as member:
            np.lib.format.read_magic(member)
            shape = np.lib.format.read_array_header_1_0(member)[0]
    except Exception:  # a folder; or a fault, which `load` will name
        return "photos"
    if len(shape) == 2:
        return "table"
    return "glyphs" if shape[3:] in ((), (1,)) and max(shape[1:], default=0) <= 32 else "photos"


def may_flip(dataset: str) -> bool:
    """A mirrored digit or letter is another one, or none."""
    return dataset != "svhn" and kind(dataset) != "glyphs"


def load(
    dataset: str,
    data_dir: str | Path = "data",
    labels: str | Path | None = None,
    max_side: int = 224,
    shape: tuple[int, ...] | None = None,
) -> Data:
    """Read `dataset`. `labels` replaces its own labels; `shape`, (C, H, W) or (D,), is what a trained model takes."""
    shape = tuple(shape) if shape else None
    if not all(1 <= side <= MAX_SIDE for side in (shape[1:] if shape else [max_side])):
        raise BadInput(f"an image's side must be from 1 to {MAX_SIDE} pixels, not {max(shape or [max_side])}")
    if labels and not Path(labels).expanduser().is_file():
        raise BadInput(f"there is no label file {labels}")
    path = Path(dataset).expanduser()
    if is_benchmark(dataset):
        try:
            source = read_benchmark(dataset, Path(data_dir).expanduser(), max_side, shape)
        except BadInput as error:
            hint = f"; for your own folder of that name, write ./{dataset}" if path.is_dir() else ""
            raise BadInput(f"{error}{hint}") from None
    elif not dataset or not path.exists():
        raise BadInput(f"{dataset!r} is not a folder, an .npz file or one of {', '.join(BENCHMARKS)}")
    elif path.is_dir():
        layout = folder_layout(path, find_images(path), strict=not (labels or shape))
        source = read_folder(path, layout, shape or (3, *[min(max_side, usual_side(path, list(layout)))] * 2))
    elif path.suffix.lower() == ".npz":
        source = read_npz(path, max_side, shape)
    elif shape and is_image(str(path)):
        source = read_folder(path.parent, {path.name: (False, "")}, shape)
    else:
        raise BadInput(f"{path} is neither a folder of images nor an .npz file")
    if source.skipped:
        print(f"warning: skipped {len(source.skipped):,} unreadable: {reasons(source.skipped)}", file=sys.stderr)

    if labels:
        try:
            given = read_labels(Path(labels).expanduser(), [*source.names, *source.skipped], path.absolute().name)
        except BadInput as error:
            if not shape:
                raise
            print(f"warning: going on without labels: {error}", file=sys.stderr)
            given = {}
        source.labels, source.classes = [given.get(i, "") for i in range(len(source.names))], []
    paths = [path / name for name in source.names] if path.is_dir() and not is_benchmark(dataset) else None
    are_answers = Path(labels or "").name in ("predictions.csv", "assignments.csv", "cluster-names.csv")
    return replace(number_labels(source), paths=paths, labels_are_answers=are_answers)


def number_labels(source: Source) -> Data:
    def natural(label: str) -> tuple[list[str], str]:  # 2 before 10
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)], label

    def digest(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    present = set(source.labels) - {""}
    classes = (source.classes or sorted(present, key=natural)) if present else []
    number = {label: i for i, label in enumerate(classes)} | {"": -1}
    y = torch.tensor([number[label] for label in source.labels], dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):  # a cache larger than memory is read-only
        x = torch.from_numpy(source.x.transpose(0, 3, 1, 2) if source.x.ndim == 4 else source.x)
    parts = slice(None), slice(source.n_train), slice(source.n_train, None)
    every, train, test = (Split(x[part], y[part], source.names[part]) for part in parts)
    fingerprint = digest(source.checksum, train.x.shape, source.names, classes, source.labels)
    return Data(
        every,
        train,
        test,
        classes,
        list(source.skipped.items()),
        fingerprint,
        Shape(x.shape[1:]),
        x if x.ndim == 4 else None,
        None if source.emphasis is None else torch.from_numpy(source.emphasis).float(),
    )


def reasons(skipped: dict[str, str]) -> str:
    return ", ".join(f"{name!r} ({why})" for name, why in list(skipped.items())[:3]) + ", ..." * (len(skipped) > 3)


# Folders


def folder_layout(root: Path, names: list[str], strict: bool) -> Layout:
    """Read each image's split and label off its path. If `strict`, refuse a layout that could mean two things."""
    folders = [unicodedata.normalize("NFC", printable(name)).split("/")[:-1] for name in names]
    # Unpacking an archive often leaves everything inside one more folder, which is no class.
    while len(tops := {f[0] if f else "" for f in folders}) == 1 and any(len(f) > 1 for f in folders):
        if tops.pop().lower() in TRAIN | HELD_OUT | UNLABELLED:
            break
        folders = [f[1:] for f in folders]

    others = sorted({f[0] for f in folders if f and f[0].lower() not in TRAIN | HELD_OUT | UNLABELLED})
    inside_train = [f[1:] for f in folders if f and f[0].lower() in TRAIN]
    inside_held_out = {"".join(f[1:2]).lower() for f in folders if f and f[0].lower() in HELD_OUT}
    # Beside bus/ and car/, a train/ with pictures directly in it is a class.
    train_is_class = bool(others) and [] in inside_train and (not inside_held_out or bool(inside_held_out & TRAIN))
    if strict and others and inside_train and not train_is_class:
        raise BadInput(f"{root} has {some(others)} beside train/: move that into train/ or unlabeled/, or out")

    layout = {}
    for name, parts in zip(names, folders, strict=True):
        top = parts[0].lower() if parts else ""
        if top in HELD_OUT or (top in TRAIN and not train_is_class):
            parts = parts[1:]
        labelled = parts and not any(part.lower() in UNLABELLED for part in parts)
        layout[name] = (top in HELD_OUT, parts[0] if labelled else "")
    trained = {label for held_out, label in layout.values() if not held_out} - {""}
    if strict and trained and (new := sorted({label for _, label in layout.values()} - trained - {""})):
        raise BadInput(f"{root}: only the held-out images have the class {some(new)}; check the folders' names")
    return layout


def read_folder(root: Path, layout: Layout, shape: tuple[int, ...]) -> Source:
    if len(shape) == 1:
        raise BadInput(f"the model takes a table of embeddings {shape[0]} wide, but {root} holds images")
    if not layout:
        raise BadInput(f"{root} holds no images (hidden files and the folders of runs are passed over)")
    # Training images come first, so that each split is one slice of the cache.
    images = read_images(root, sorted(layout, key=lambda name: layout[name][0]), shape)
    if not images.names:
        raise BadInput(f"no image in {root} can be read: {reasons(images.skipped)}")
    n = sum(not layout[name][0] for name in images.names) or len(images.names)  # a lone test/ is held out from nothing
    labels = [layout[name][1] for name in images.names]
    return Source(images.pixels, n, images.names, labels, [], images.skipped, images.checksum)


# Arrays


def open_npz(path: Path) -> dict[str, np.ndarray]:
    key = ""
    with path.open("rb") as file:
        try:
            archive: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_NPZ_BYTES:
                raise MemoryError
            arrays = {}
            for key in set(archive) & set(ARRAYS):
                arrays[key] = np.asarray(archive[key])
        except MemoryError:
            raise BadInput(f"{path} is over {MAX_NPZ_BYTES // 10**9} GB or the memory's size; use a folder") from None
        except Exception as error:  # zipfile, zlib and numpy each have their own
            if "allow_pickle" in str(error):
                raise BadInput(f"{path}: {key} holds pickled objects, which are unsafe; save numbers or str") from None
            raise BadInput(f"{path} is damaged, cut short or not an .npz file") from None
    if "train_x" not in arrays:
        raise BadInput(f"{path} has no array named train_x; it holds {some(list(archive)) or 'nothing'}")
    if unused := sorted(set(archive) - set(ARRAYS)):
        print(f"warning: {path}: ignoring {some(unused)}; the arrays read are {', '.join(ARRAYS)}", file=sys.stderr)
    return arrays


def checked_rows(x: np.ndarray, where: str) -> np.ndarray:
    """`x` as contiguous uint8 N×H×W×C or finite float32 N×D."""
    if x.ndim == 2 and x.dtype.kind == "f" and x.shape[1]:
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x, dtype=np.float32)
        if len(bad := np.flatnonzero(~np.isfinite(x).all(axis=1))):
            raise BadInput(f"{where} has NaN or infinity in {len(bad):,} of its rows, first in row {bad[0]}")
        return x
    images = x.reshape(*x.shape, 1) if x.ndim == 3 else x
    if x.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in x.shape[1:]:
        wanted = "uint8 images (N×H×W, N×H×W×1 or N×H×W×3) or float embeddings (N×D)"
        raise BadInput(f"{where} is {x.dtype} of shape {x.shape}, but must be {wanted}")
    return np.ascontiguousarray(images)


def checked_labels(y: np.ndarray, n: int, classes: list[str], where: str) -> list[str]:
    """`y` as the names of classes, with "" for no label."""
    if y.shape not in ((n,), (n, 1)):
        raise BadInput(f"{where} has shape {y.shape}, but must hold one label for each of {n:,} rows")
    y = y.reshape(n)
    if y.dtype.kind in "US":
        labels = ["" if label == "-1" else label for label in text(y)]
        if classes and (unknown := sorted(set(labels) - {"", *classes})):
            raise BadInput(f"{where} has {some(unknown)}, which classes does not list")
        return labels
    if y.dtype.kind == "f":
        y = np.where(np.isnan(y), -1, y)
    if y.dtype.kind not in "biuf" or not (np.isfinite(y) & (y == np.floor(y * 1.0)) & (y >= -1)).all():
        raise BadInput(f"{where} must hold text or whole numbers from 0, with -1 for no label")
    if classes and n and y.max() >= len(classes):
        raise BadInput(f"{where} has the label {y.max()}, but classes names only 0 to {len(classes) - 1}")
    return ["" if i < 0 else classes[i] if classes else str(i) for i in map(int, y.tolist())]


def text(array: np.ndarray) -> list[str]:
    return [(v.decode(errors="replace") if isinstance(v, bytes) else str(v)).strip() for v in array.ravel().tolist()]


def read_npz(path: Path, max_side: int, shape: tuple[int, ...] | None) -> Source:
    arrays = open_npz(path)
    train = checked_rows(arrays["train_x"], f"{path}: train_x")
    test = checked_rows(arrays["test_x"], f"{path}: test_x") if np.size(arrays.get("test_x", [])) else train[:0]
    if not len(train):
        raise BadInput(f"{path}: train_x is empty")
    if train.shape[1:] != test.shape[1:]:
        raise BadInput(f"{path}: train_x has rows of shape {train.shape[1:]}, but test_x has {test.shape[1:]}")
    classes = text(arrays.get("classes", np.array([])))
    if len(set(classes) - {""}) != len(classes):
        raise BadInput(f"{path}: classes has a blank or repeated name")
    names, labels = [], []
    for split, x in (("train", train), ("test", test)):
        stored = arrays.get(f"{split}_names")
        names += [f"{split}/{i}" for i in range(len(x))] if stored is None else stored.tolist()
        labels += checked_labels(arrays.get(f"{split}_y", np.full(len(x), -1)), len(x), classes, f"{path}: {split}_y")

    own = (train.shape[3], *train.shape[1:3]) if train.ndim == 4 else train.shape[1:]
    if shape and shape != own and 1 in (len(shape), len(own)):
        wanted, held = ("images" if len(s) == 3 else f"a table of embeddings {s[0]} wide" for s in (shape, own))
        raise BadInput(f"the model takes {wanted}, but {path} holds {held}")
    if not shape and len(own) == 3 and max(own[1:]) > max_side:
        shape = (own[0], *(max(1, round(side * max_side / max(own[1:]))) for side in own[1:]))
    x = np.concatenate([train, test]) if len(test) else train
    if shape and shape != own:
        x = resized(x, shape)
    return Source(x, len(train), names, labels, classes, {}, zlib.crc32(x.data), arrays.get("emphasis"))


def resized(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.empty((len(x), *shape[1:], shape[0]), np.uint8)
    for i, image in enumerate(x[..., 0] if x.shape[3] == 1 else x):
        result[i] = fit(Image.fromarray(image), shape)
    return result


# Benchmarks


def read_benchmark(name: str, data_dir: Path, max_side: int, shape: tuple[int, ...] | None) -> Source:
    path = data_dir / f"{name}.npz"
    if path.exists():
        return read_npz(path, max_side, shape)
    if name == "digits":
        return read_npz(Path(__file__).parent / "samples" / "digits.npz", max_side, shape)
    if name == "cifar20":
        source = read_benchmark("cifar100", data_dir, max_side, shape)
        coarse = {fine: group for group, members in CIFAR20.items() for fine in members.split()}
        if set(source.labels) - {"", *coarse}:
            raise BadInput(f"cifar20 needs CIFAR-100's own class names as `classes` in {data_dir / 'cifar100.npz'}")
        source.labels, source.classes = [coarse.get(label, "") for label in source.labels], list(CIFAR20)
        return source
    if name not in FOLDER_BENCHMARKS:
        download(name, data_dir)
        return read_npz(path, max_side, shape)

    root, (side, n_classes) = data_dir / name, FOLDER_BENCHMARKS[name]
    if not (root.is_dir() and (names := find_images(root))):
        download(name, data_dir)
        names = find_images(root)
    source = read_folder(root, benchmark_layout(name, root, names), shape or (3, *[min(side, max_side)] * 2))
    if (found := len(set(source.labels))) != n_classes:
        print(f"warning: {name} has {n_classes} classes, but the copy in {root} has {found}", file=sys.stderr)
    return source


def benchmark_layout(benchmark: str, root: Path, names: list[str]) -> Layout:
    """A class is the WordNet id in an image's path (n01532829), or else its folder."""
    layout, members = {}, defaultdict(list)
    for name in names:
        *folders, file = name.split("/")
        kinds = [folder.lower().partition(".")[0] for folder in folders]  # one ImageNet-100 has train.X1 and val.X
        wordnet = re.search(r"n\d{8}", name)
        if not wordnet and (not kinds or kinds[-1] in TRAIN | HELD_OUT):
            raise BadInput(f"{root / name} is in no class's folder")
        layout[name] = (bool(HELD_OUT.intersection(kinds)), wordnet[0] if wordnet else folders[-1])
        members[layout[name][1]].append((file, name))
    if len({*layout.values()}) == 2 * len(members):  # the copy has every class in both splits
        return layout
    if benchmark == "imagenet100":
        raise BadInput(f"{root} must hold train/ and val/, with the same class folders in each")
    # EuroSAT has no split, and Mini-ImageNet's divides the classes: hold out each class's last fifth or sixth.
    for label, files in members.items():
        n_train = len(files) - len(files) // (5 if benchmark == "eurosat" else 6)
        layout.update({name: (i >= n_train, label) for i, (_, name) in enumerate(sorted(files))})
    return layout


def download(name: str, data_dir: Path) -> None:
    """Fetch a benchmark with torchvision: EuroSAT as a folder, the others into `data_dir`/`name`.npz."""
    from torchvision import datasets  # slow to import, and needed only here

    place = {
        "cifar10": f"cifar-10-python.tar.gz in {data_dir}",
        "cifar100": f"cifar-100-python.tar.gz in {data_dir}",
        "svhn": f"train_32x32.mat and test_32x32.mat in {data_dir}",
    }.get(name, f"its folders of images in {data_dir / name}")
    advice = f"put {place}, or arrays in {data_dir / name}.npz"
    if "imagenet" in name:
        raise BadInput(f"{name} cannot be downloaded: {advice}")
    if name == "svhn" and not importlib.util.find_spec("scipy"):
        raise BadInput(f"svhn comes as MATLAB files: `pip install scipy` to convert them once, and if offline {advice}")
    try:
        if name == "eurosat":
            datasets.EuroSAT(data_dir, download=True)
            return
        arrays: dict[str, Any] = {}
        for split in ("train", "test"):
            if name == "svhn":
                part = datasets.SVHN(data_dir, split, download=True)
                x, y, classes = part.data.transpose(0, 2, 3, 1), part.labels, list("0123456789")
            else:
                part = getattr(datasets, name.upper())(data_dir, train=split == "train", download=True)
                x, y, classes = part.data, part.targets, part.classes
            arrays |= {f"{split}_x": np.ascontiguousarray(x), f"{split}_y": y, "classes": classes}
    except Exception as error:  # urllib, http.client, tarfile and torchvision each have their own
        raise BadInput(f"could not fetch {name} ({' '.join(str(error).split())}): {advice}") from None
    with atomic(data_dir / f"{name}.npz") as file:
        np.savez(file, **arrays)
