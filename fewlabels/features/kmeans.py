"""k-means, with all its restarts at once."""

import torch
from torch import Tensor

from fewlabels.features.neighbours import CHUNK


def seed_centres(x: Tensor, k: int, restarts: int) -> Tensor:
    """k-means++, (restarts, k, D): each new centre is the best of four draws, likelier far from the earlier ones."""
    lengths, each = x.square().sum(1), torch.arange(restarts, device=x.device)
    distance, chosen = torch.full((restarts, len(x)), 4 * lengths.max().item(), device=x.device), []
    for c in range(k):
        total = (distance + 1e-12).cumsum(1, dtype=torch.float64)
        draws = total[:, -1:] * torch.rand(restarts, 4 if c else 1, device=x.device)
        drawn = torch.searchsorted(total, draws).clamp(max=len(x) - 1)
        options = (x[drawn] @ x.T).mul_(-2).add_(lengths).add_(lengths[drawn, None]).clamp_(min=0)
        best = torch.minimum(options, distance[:, None], out=options).sum(2).argmin(1)
        chosen.append(drawn[each, best])
        distance = options[each, best]
    return x[torch.stack(chosen, 1)]


def kmeans_restarts(x: Tensor, k: int, restarts: int, rounds: int = 25, careful: bool = True) -> tuple[Tensor, Tensor]:
    """Independent k-means runs, all at once: each one's clusters (restarts, N), and its squared error less a constant.
    A `careful` start is k-means++; the other is random rows."""
    k = min(k, len(x))
    centres = seed_centres(x, k, restarts) if careful else x[x.new_empty(restarts, len(x)).uniform_().topk(k).indices]
    offsets, clusters = k * torch.arange(restarts, device=x.device), torch.full((len(x), restarts), -1, device=x.device)
    centres = centres.flatten(0, 1)
    sums, sizes = torch.zeros_like(centres), x.new_zeros(len(centres))
    for _ in range(rounds):
        lengths, size = centres.square().sum(1), max(64, CHUNK // len(centres))
        found = [torch.addmm(lengths, part, centres.T, alpha=-2).view(-1, restarts, k).min(2) for part in x.split(size)]
        before, clusters = clusters, torch.cat([part.indices for part in found]) + offsets
        rows, restart = (before != clusters).nonzero().T
        if not len(rows):
            break
        # Only the rows that moved change a centre, and after the first rounds those are few.
        for slots, sign in ((clusters[rows, restart], 1), (before[rows, restart], -1)):
            if slots[0] >= 0:
                sums.index_add_(0, slots, x[rows], alpha=sign)
                sizes += sign * slots.bincount(minlength=len(sizes))
        centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)
    return (clusters - offsets).T.contiguous(), sum(part.values.sum(0) for part in found)  # type: ignore[return-value]


def kmeans(x: Tensor, k: int, rounds: int = 25, restarts: int = 1, careful: bool = True) -> Tensor:
    """Each row's cluster (N,), from the restart with the least squared error."""
    clusters, errors = kmeans_restarts(x, k, restarts, rounds, careful)
    return clusters[errors.argmin()]


def renumbered(cluster: Tensor) -> Tensor:
    """The same partition (N,), with no number left unused."""
    return cluster.unique(return_inverse=True)[1]


def totals(x: Tensor, cluster: Tensor) -> Tensor:
    """The sum of each cluster's rows of x."""
    return x.new_zeros(int(cluster.max()) + 1, *x.shape[1:]).index_add_(0, cluster, x)


def means(x: Tensor, cluster: Tensor) -> Tensor:
    return totals(x, cluster) / cluster.bincount()[:, None]


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """(A, D), (B, D) -> (A, B)."""
    return torch.addmm(a.square().sum(1, keepdim=True) + b.square().sum(1), a, b.T, alpha=-2).clamp_(min=0)


def centres(x: Tensor, k: int) -> Tensor:
    """k centres (k, D). If x has fewer distinct rows, some centres repeat."""
    found = means(x, renumbered(kmeans(x, k)))
    return found[torch.arange(k, device=x.device) % len(found)]
