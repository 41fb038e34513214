"""Nearest neighbours, in bounded memory and in time that grows in line with the number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

ANCHORS = 30_000  # neighbours are sought among at most this many rows
CHUNK = 2**22  # entries of a similarity matrix held at once


def sample_rows(n: int, most: int, device: torch.device) -> Tensor:
    """At most so many of n rows, in order. Files often come in a pattern, so the rows are random, but fixed."""
    if n <= most:
        return torch.arange(n, device=device)
    return torch.randperm(n, generator=torch.Generator().manual_seed(0))[:most].sort().values.to(device)


def sample(x: Tensor, most: int = ANCHORS) -> Tensor:
    return x if len(x) <= most else x[sample_rows(len(x), most, x.device)]


def places(group: Tensor, score: Tensor) -> Tensor:
    """Each row's place within its group (N,), from 0 for the highest score."""
    order = score.argsort(descending=True, stable=True)
    order = order[group[order].argsort(stable=True)]
    sizes = group.bincount()
    return order.argsort() - (sizes.cumsum(0) - sizes)[group]


def random_members(group: Tensor, n_groups: int, n: int) -> Tensor:
    """n random rows (n_groups, n) of each group, with repeats. An empty group gets one row of another."""
    sizes = group.bincount(minlength=n_groups)
    offsets = (sizes[:, None] * torch.rand(n_groups, n, device=group.device)).long()
    return group.argsort(stable=True)[((sizes.cumsum(0) - sizes)[:, None] + offsets).clamp(max=len(group) - 1)]


def nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k largest inner products with the references, and their rows: (N, k) each, largest first."""
    values, rows = queries.new_empty(len(queries), k), queries.new_empty(len(queries), k, dtype=torch.long)
    size = max(64, CHUNK * (64 if queries.is_cuda else 1) // len(references))
    for start in range(0, len(queries), size):
        part = slice(start, start + size)
        torch.topk(queries[part] @ references.T, k, out=(values[part], rows[part]))
    return values, rows


def nearest_others(z: Tensor, k: int, anchors: int = ANCHORS) -> Tensor:
    """For each row, its k nearest other rows (N, k), among at most `anchors` of them."""
    among = sample_rows(len(z), anchors, z.device)
    rows = among[nearest(z, sample(z, anchors), min(k + 1, len(among)))[1]]
    is_self = rows == torch.arange(len(z), device=z.device)[:, None]
    return rows.gather(1, is_self.int().argsort(dim=1, stable=True)[:, :-1])


def stress_likeness(z: Tensor, k: int, groups: int) -> Tensor:
    """Rows of length 1 with better neighbours than z's. The directions along which a row and its k nearest are alike
    mostly carry what the images show, and not noise, so those are stressed (as in slow feature analysis).
    So many `groups` can differ along as many directions, so that many count in full."""
    some = sample(z)
    near, mean = nearest_others(some, k), some.mean(0)
    variance, directions = torch.linalg.eigh((some - mean).T @ (some - mean) / len(some))
    to_white = directions / (variance.clamp(min=0) + 0.05 * variance.mean() + 1e-12).sqrt()
    white = (some - mean) @ to_white
    shared = white.T @ F.embedding_bag(near, white, mode="mean") / len(some)
    likeness, directions = torch.linalg.eigh((shared + shared.T) / 2)
    weights = likeness.clamp(max=likeness[-groups:][0]).clamp(min=0.01) ** 2
    metric = (to_white @ directions * weights)[:, -max(64, 2 * groups) :]
    return F.normalize(z @ metric - mean @ metric)


def most_alike(z: Tensor, k: int, groups: int) -> Tensor:
    """Each row's k nearest others (N, k), after `stress_likeness`."""
    return nearest_others(stress_likeness(z, k, groups), k)


def random_neighbour(z: Tensor, near: Tensor, rows: Tensor) -> Tensor:
    """For each of `rows`, the features of one of its neighbours."""
    return z[near[rows, torch.randint_like(rows, near.shape[1])]]
