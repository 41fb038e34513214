"""How runs of format 1 read a folder: splits only at its top, a picture's middle alone, and a fixed scale."""

import unicodedata

import numpy as np
from PIL import Image

from fewlabels.csv_files import printable

TRAIN, HELD_OUT = {"train", "training"}, {"val", "valid", "validation", "test", "testing"}
UNLABELLED = {"unlabeled", "unlabelled"}
SPLITS = TRAIN | HELD_OUT | UNLABELLED


def layout(root: str, names: list[str]) -> tuple[list[bool], list[str]]:
    """For each path, whether it is held out, and its label or ""."""
    folders = [unicodedata.normalize("NFC", printable(name)).split("/")[:-1] for name in names]
    while len(tops := {f[0] if f else "" for f in folders}) == 1 and any(len(f) > 1 for f in folders):
        if tops.pop().lower() in SPLITS:
            break
        folders = [f[1:] for f in folders]
    has_others = any(f and f[0].lower() not in SPLITS for f in folders)
    inside_train = [f[1:] for f in folders if f and f[0].lower() in TRAIN]
    inside_held_out = {"".join(f[1:2]).lower() for f in folders if f and f[0].lower() in HELD_OUT}
    train_is_class = has_others and [] in inside_train and (not inside_held_out or bool(inside_held_out & TRAIN))

    held_out, labels = [], []
    for parts in folders:
        top = parts[0].lower() if parts else ""
        if top in HELD_OUT or (top in TRAIN and not train_is_class):
            parts = parts[1:]
        held_out.append(top in HELD_OUT)
        labels.append(parts[0] if parts and not any(part.lower() in UNLABELLED for part in parts) else "")
    return held_out, labels


def to_rgb(image: Image.Image) -> Image.Image:
    """Any mode as 8-bit colour, with what is transparent laid over white."""
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.array(image, dtype=np.float32)
        finite = values[np.isfinite(values)]
        low, high = finite.min(), finite.max()
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            low, high = 0, 65535
        elif low >= 0 and high <= 1:
            low, high = 0, 1
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = high
        values = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def middle(image: Image.Image, shape: tuple[int, ...]) -> tuple[float, float, float, float]:
    """The largest central box with the proportions of `shape` (C, H, W)."""
    _, height, width = shape
    scale = min(image.width / width, image.height / height)
    left, top = max(0, image.width - width * scale) / 2, max(0, image.height - height * scale) / 2
    return left, top, image.width - left, image.height - top
