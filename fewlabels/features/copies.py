"""Which images are copies of each other: the same picture twice, or saved again a little differently."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import neighbours

COPY_DISTANCE = 0.05  # of the usual distance to a neighbour. Photos saved again as JPEG mostly lie within it
USUAL_NEIGHBOUR = 5
SKETCH = 96  # random directions, which keep the distances to about 15%
MOST_COMPARED = 20_000  # the work grows with the square, so beyond this only exact copies are found


def directions(features: Tensor, emphasis: Tensor | None) -> Tensor:
    """Unit vectors (N, D). The encoder's own angles say what is alike, whatever else is in the folder."""
    return F.normalize(features if emphasis is None else features * emphasis.to(features.device))


def nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k smallest squared distances to the references, and their rows: (N, k) each, nearest first."""
    halves = references.square().sum(1, keepdim=True) / 2
    closeness, rows = neighbours.nearest(F.pad(queries, (0, 1), value=-1), torch.cat([references, halves], 1), k)
    return (queries.square().sum(1, keepdim=True) - 2 * closeness).clamp(min=0), rows


def first_of(group: Tensor) -> Tensor:
    """For each row, the first row that has its group (N,)."""
    rows = torch.arange(len(group))
    return rows.scatter_reduce(0, group, rows, "amin", include_self=False)[group]


def originals(features: Tensor, emphasis: Tensor | None) -> Tensor:
    """For each row of features (N, D), on the CPU, the first row that it is a copy of, or else itself (N,)."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(2**40, (features.shape[1],), generator=generator)
    hashes = [(part.view(torch.int32) * weights).sum(1) for part in features.contiguous().split(4096)]
    original = first_of(torch.cat(hashes).unique(return_inverse=True)[1])
    rows = original.unique()
    if not 2 * USUAL_NEIGHBOUR < len(rows) <= MOST_COMPARED:
        return original

    points = directions(features[rows], emphasis)
    points = (points - points.mean(0)) @ torch.randn(points.shape[1], SKETCH, generator=generator)
    distance, near = nearest(points, points, USUAL_NEIGHBOUR + 1)
    is_copy = distance < COPY_DISTANCE * distance[:, -1].median()
    earliest = torch.where(is_copy, near, torch.arange(len(rows))[:, None]).amin(1)
    while not torch.equal(earliest, earliest[earliest]):  # a copy of a copy
        earliest = earliest[earliest]
    return rows[earliest][torch.searchsorted(rows, original)]


def distinct(features: Tensor, emphasis: Tensor | None) -> Tensor:
    """The rows that are no copy of an earlier one."""
    return originals(features, emphasis).unique()
