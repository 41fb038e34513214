"""Contact sheets: a picture of each class or cluster."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fewlabels.csv_files import atomic
from fewlabels.reading.sources import Data

COLUMNS, MOST_SHEETS = 12, 100
TILE, MARGIN, GAP, MOST_ZOOM = 96, 2, 16, 2  # pixels, and how far a small picture is enlarged
WHITE = 255


def write_sheets(folder: Path, data: Data, groups: Tensor, names: Sequence[str], confidence: Tensor) -> None:
    """For each class or cluster, a sheet with its surest images above a gap and its least sure ones below."""
    order = confidence.argsort(descending=True, stable=True)
    for group, name in enumerate(names[:MOST_SHEETS]):
        members = order[groups[order] == group].tolist()
        surest, others = members[: 3 * COLUMNS], members[3 * COLUMNS :]
        safe = re.sub(r"[^\w-]+", "_", name)[:50]  # a label is the user's text, and may hold a slash
        write_sheet(folder, f"{group}-{safe}".removesuffix(f"-{group}"), data, surest, others[-COLUMNS:])


def write_extremes(folder: Path, name: str, data: Data, score: Tensor) -> None:
    """One sheet of the images with the highest score, highest first."""
    write_sheet(folder, name, data, score.argsort(descending=True, stable=True)[: 4 * COLUMNS].tolist())


def write_sheet(folder: Path, name: str, data: Data, *blocks: list[int]) -> None:
    path = folder / "sheets" / f"{name}.png"
    if data.pictures is None or not blocks[0] or path.exists():
        return
    height, width = data.pictures.shape[2:]
    scale = min(MOST_ZOOM, TILE / max(height, width))
    size = (math.ceil(height * scale), math.ceil(width * scale))
    grids: list[Tensor] = []
    for rows in filter(None, blocks):
        tiles = F.interpolate(data.pictures[rows], size, mode="bilinear", antialias=True)
        tiles = F.pad(tiles, (MARGIN, 0, MARGIN, 0, 0, 0, 0, -len(tiles) % COLUMNS), value=WHITE)
        grid = tiles.unflatten(0, (-1, COLUMNS)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        grids.append(F.pad(grid, (0, MARGIN, GAP if grids else 0, MARGIN), value=WHITE))
    pixels = torch.cat(grids, 1).expand(3, -1, -1).permute(1, 2, 0).contiguous()
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as file:
        Image.fromarray(pixels.numpy()).save(file, "png", compress_level=1)
