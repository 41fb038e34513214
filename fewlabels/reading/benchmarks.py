"""The data sets that are known by name."""

import importlib.util
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewlabels.csv_files import atomic
from fewlabels.messages import BadInput
from fewlabels.reading.arrays import list_arrays
from fewlabels.reading.folders import find_images
from fewlabels.reading.listing import Listing, warn
from fewlabels.reading.split_names import HELD_OUT, ROLES

BENCHMARKS = ("digits", "cifar10", "cifar100", "cifar20", "svhn", "eurosat", "mini-imagenet", "imagenet100")
FOLDER_BENCHMARKS = {"eurosat": (64, 10), "mini-imagenet": (84, 100), "imagenet100": (224, 100)}  # side, classes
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


def list_benchmark(name: str, data_dir: Path, blanks: frozenset[str]) -> Listing:
    path = data_dir / f"{name}.npz"
    if path.exists():
        return list_arrays(path, blanks)
    if name == "digits":
        return list_arrays(Path(__file__).parent / "samples" / "digits.npz", blanks)
    if name == "cifar20":
        fine = list_benchmark("cifar100", data_dir, blanks)
        coarse = {label: group for group, members in CIFAR20.items() for label in members.split()}
        if set(fine.labels) - {"", *coarse}:
            raise BadInput(f"cifar20 needs CIFAR-100's own class names as `classes` in {data_dir / 'cifar100.npz'}")
        return replace(fine, labels=[coarse.get(label, "") for label in fine.labels], classes=list(CIFAR20))
    if name not in FOLDER_BENCHMARKS:
        download(name, data_dir)
        return list_arrays(path, blanks)

    root, (side, n_classes) = data_dir / name, FOLDER_BENCHMARKS[name]
    if not (root.is_dir() and (names := find_images(root)[0])):
        download(name, data_dir)
        names, _ = find_images(root)
    held_out, labels = benchmark_layout(name, root, names)
    if len(set(labels)) != n_classes:
        warn(f"{name} has {n_classes} classes, but the copy in {root} has {len(set(labels))}")
    return Listing(names, held_out, labels, [root / file for file in names], side=side)


def benchmark_layout(benchmark: str, root: Path, names: list[str]) -> tuple[list[bool], list[str]]:
    """Whether each image is held out, and its class: the WordNet id in its path (n01532829), or else its folder."""
    held_out, labels, members = [], [], defaultdict(list)
    for row, name in enumerate(names):
        *folders, file = name.split("/")
        roles = [ROLES.get(folder.lower().partition(".")[0]) for folder in folders]  # one copy has train.X1 and val.X
        wordnet = re.search(r"n\d{8}", name)
        if not wordnet and (not roles or roles[-1]):
            raise BadInput(f"{root / name} is in no class's folder")
        held_out.append(HELD_OUT in roles)
        labels.append(wordnet[0] if wordnet else folders[-1])
        members[labels[-1]].append((file, row))
    if len(set(zip(held_out, labels, strict=True))) == 2 * len(members):  # the copy has every class in both splits
        return held_out, labels
    if benchmark == "imagenet100":
        raise BadInput(f"{root} must hold train/ and val/, with the same class folders in each")
    # EuroSAT has no split, and Mini-ImageNet's divides the classes: hold out each class's last fifth or sixth.
    for files in members.values():
        n_train = len(files) - len(files) // (5 if benchmark == "eurosat" else 6)
        for position, (_, row) in enumerate(sorted(files)):
            held_out[row] = position >= n_train
    return held_out, labels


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
