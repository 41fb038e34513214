"""How the page shows each image: by a thumbnail inside it, by the image's own file, or by a thumbnail beside it."""

import base64
import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fewlabels.answers import folders
from fewlabels.csv_files import printable
from fewlabels.features.neighbours import places
from fewlabels.reading.image_files import Thumbnails

Pictures = Tensor | Thumbnails  # uint8 N×C×h×w

BESIDE = "review-pictures"  # the folder of the thumbnails that are needed and do not fit into the page
SHOWN_BY_BROWSERS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif")
ALL_PIXELS = 16_000_000  # the more images, the smaller their thumbnails, so the time to make them stays level
SMALLEST_SIDE, LARGEST_SIDE = 64, 224
MOST_LARGE = 200  # of the images to label, so many get the largest side
STRIP_PIXELS, STRIP_HEIGHT = 2**18, 2**14  # a strip is one JPEG: a column of thumbnails
QUALITY, GLYPH_QUALITY, GLYPH_SIDE = 80, 92, 32  # tiny images are shown enlarged, and their flaws with them
MOST_EMBEDDED_BYTES = 12_000_000
BYTES_A_ROW, BYTES_A_STRIP = 8, 32  # of the JSON that says which thumbnail is whose


def links(folder: Path, names: Sequence[str], files: Sequence[Path | None]) -> tuple[dict[str, Any], Tensor]:
    """Where a browser finds the files that it can show, and which images have one (N,).

    An address is a root and the image's name, or else a root and `tails[row]`. A root is given from the page's folder
    and then in full, so the page still works when it moves with the images, or without them.
    """
    roots: dict[str, int] = {}
    root_of, tails = [], {}
    for row, (name, file) in enumerate(zip(names, files, strict=True)):
        path = str(file or "").replace(os.sep, "/")
        if not path.lower().endswith(SHOWN_BY_BROWSERS):
            root_of.append(-1)
            continue
        tail = name
        if not f"/{path}".endswith(f"/{name}") or printable(name) != name:
            tail = os.path.basename(path)
            tails[row] = quote(os.fsencode(tail))
        root_of.append(roots.setdefault(path.removesuffix(tail), len(roots)))
    found = {"roots": [addresses(Path(root), folder) for root in roots], "rootOf": root_of, "tails": tails}
    return found, torch.tensor(root_of) >= 0


def addresses(root: Path, folder: Path) -> list[str]:
    found = [root.resolve().as_uri()]
    with suppress(ValueError):  # Windows has no relative path to another drive
        relative = Path(os.path.relpath(root.resolve(), folder.resolve())).as_posix()
        found.insert(0, quote(os.fsencode(relative)))
    return found


def by_prominence(table: Mapping[str, Any], n: int) -> Tensor:
    """All rows: those to label, and then the others by how near they are to the top of any view."""
    everyone = torch.zeros(n, dtype=torch.long)
    confidence = torch.tensor(table.get("confidence") or [0] * n).float()
    group = torch.tensor(table.get("label") or table.get("cluster") or table["old"]) + 1
    ranks = [places(group, confidence), places(group, -confidence), places(everyone, -confidence)]
    if "novelty" in table:
        ranks.append(places(everyone, torch.tensor(table["novelty"]).float()))
    if "suspect" in table:
        ranks.append(torch.where(torch.tensor(table["suspect"]) > 0, 0, n))
    rank = torch.stack(ranks).amin(0)
    rank[table["toLabel"]] = torch.arange(-len(table["toLabel"]), 0)
    return rank.argsort(stable=True)


def take(pictures: Pictures, rows: Tensor) -> Tensor:
    if not isinstance(pictures, Tensor):
        return pictures[rows]
    pixels = pictures.permute(0, 2, 3, 1).numpy()  # numpy picks rows of bytes five times as fast as torch
    return torch.from_numpy(pixels[rows.numpy()]).permute(0, 3, 1, 2)


def strips(pictures: Pictures, rows: Tensor, side: int) -> Iterator[tuple[int, bytes]]:
    """JPEGs of these rows, none wider or higher than `side`, each with the number that it holds."""
    height, width = pictures.shape[2:]
    scale = min(1, side / max(height, width))
    size = math.ceil(height * scale), math.ceil(width * scale)
    is_glyph = max(size) <= GLYPH_SIDE
    # Colour at half the resolution would run from one thumbnail into the next, unless they fill JPEG's blocks.
    subsampling = "4:4:4" if is_glyph or size[0] % 16 else "4:2:0"
    count = min(STRIP_PIXELS // math.prod(size), STRIP_HEIGHT // size[0])
    for start in range(0, len(rows), count):
        tiles = take(pictures, rows[start : start + count])
        if scale < 1:
            tiles = F.interpolate(tiles, size, mode="bilinear", antialias=True)
        column = tiles.permute(0, 2, 3, 1).flatten(0, 1).squeeze(2).numpy()
        jpeg = io.BytesIO()
        Image.fromarray(column).save(
            jpeg, "jpeg", quality=GLYPH_QUALITY if is_glyph else QUALITY, subsampling=subsampling
        )
        yield len(tiles), jpeg.getvalue()


def thumbnails(folder: Path, pictures: Pictures, table: Mapping[str, Any], linked: Tensor, room: int) -> dict[str, Any]:
    """Strips for the page's images, and the `order` in which the strips hold them.

    The most prominent are embedded, in at most `room` bytes. Of the others, those that are not `linked` to a file get
    strips in a folder beside the page.
    """
    order = by_prominence(table, len(pictures))
    side = int(math.sqrt(ALL_PIXELS / len(pictures))) // 16 * 16
    side = min(LARGEST_SIDE, max(SMALLEST_SIDE, side))
    n_large = min(MOST_LARGE, len(table["toLabel"]))
    room = min(MOST_EMBEDDED_BYTES, room - BYTES_A_ROW * len(pictures))

    def all_strips() -> Iterator[tuple[int, bytes]]:
        if isinstance(pictures, Thumbnails):  # JPEGs already, and making strips of them would take most of the time
            yield from ((1, pictures.files[row]) for row in order.tolist())
            return
        yield from strips(pictures, order[:n_large], LARGEST_SIDE)
        yield from strips(pictures, order[n_large:], side)

    made: list[dict[str, Any]] = []
    n_embedded = 0
    for count, jpeg in all_strips():
        address = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
        room -= len(address) + BYTES_A_STRIP
        if room < 0:
            break
        made.append({"count": count, "address": address})
        n_embedded += count

    left = order[n_embedded:]
    left = left[~linked[left]]
    if len(left):
        folders.mark(folder / BESIDE)
    for number, (count, jpeg) in enumerate(strips(pictures, left, side)):
        (folder / BESIDE / f"{number}.jpg").write_bytes(jpeg)
        made.append({"count": count, "address": f"{BESIDE}/{number}.jpg"})
    return {"strips": made, "order": torch.cat([order[:n_embedded], left]).tolist()}
