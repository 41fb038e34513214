"""Geometry on features: whitening, nearest neighbours, k-means and a graph's spectrum, in bounded memory."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ANCHORS = 30_000  # neighbours are sought among this many rows, so that time grows in line with N
CHUNK = 2**22  # entries of a similarity matrix held at once


def sample(x: Tensor, most: int = ANCHORS) -> Tensor:
    """At most so many evenly spaced rows."""
    return x[:: math.ceil(len(x) / most)]


class Whitener(nn.Module):
    """Centres features, shrinks their strongest directions, and gives every row the length √dim."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    gain: Tensor

    def __init__(self, inputs: int, dim: int = 128) -> None:
        super().__init__()
        self.dim = min(inputs, dim)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.register_buffer("directions", torch.eye(inputs, self.dim))
        self.register_buffer("gain", torch.ones(self.dim))

    def fit(self, features: Tensor, emphasis: Tensor | float = 1, power: float = 0) -> None:
        """Standardise each feature to its `emphasis`. Then keep the `dim` principal directions, each divided by its
        standard deviation to the `power`."""
        x = sample(features).to(self.mean.device)
        self.mean.copy_(x.mean(0))
        spread = (x - self.mean).square().mean(0).sqrt()
        scale = emphasis / spread.clamp(min=spread.mean() / 2 + 1e-12)  # a feature that hardly varies stays small
        self.scale.copy_(scale / (scale * spread).norm().clamp(min=1e-6))  # a row's mean square length becomes 1
        x = F.normalize((x - self.mean) * self.scale)
        variance, directions = torch.linalg.eigh(x.T @ x / len(x))
        variance = variance[-self.dim :].clamp(min=1e-4 * variance[-1] + 1e-12)  # few images span few directions
        self.directions.copy_(directions[:, -self.dim :])
        self.gain.copy_(variance ** (-power / 2))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) * self.scale @ self.directions * self.gain) * self.dim**0.5

    def dropped(self, features: Tensor) -> Tensor:
        """Each row's squared length outside the directions that are kept, as a share of an average row's: (N,)."""
        x = (features - self.mean) * self.scale
        return (x - x @ self.directions @ self.directions.T).square().sum(1)


def nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k largest inner products with the references, and their rows: (N, k) each, largest first."""
    values, rows = queries.new_empty(len(queries), k), queries.new_empty(len(queries), k, dtype=torch.long)
    size = max(64, CHUNK * (64 if queries.is_cuda else 1) // len(references))
    for start in range(0, len(queries), size):
        part = slice(start, start + size)
        torch.topk(queries[part] @ references.T, k, out=(values[part], rows[part]))
    return values, rows


def nearest_others(z: Tensor, k: int, anchors: int = ANCHORS) -> Tensor:
    """For each row, its k nearest other rows (N, k), among about `anchors` evenly spaced ones: linear in N."""
    stride = math.ceil(len(z) / anchors)
    rows = nearest(z, z[::stride].contiguous(), min(k + 1, len(z[::stride])))[1] * stride
    is_self = rows == torch.arange(len(z), device=z.device)[:, None]
    return rows.gather(1, is_self.int().argsort(dim=1, stable=True)[:, :-1])


def most_alike(z: Tensor, k: int, groups: int) -> Tensor:
    """Better neighbours (N, k). A first search shows the directions along which neighbours are alike, which mostly
    carry what the images show, and not noise. The second search stresses those (as in slow feature analysis).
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
    return nearest_others(F.normalize(z @ metric - mean @ metric), k)


def random_neighbour(z: Tensor, near: Tensor, rows: Tensor) -> Tensor:
    """For each of `rows`, the features of one of its neighbours."""
    return z[near[rows, torch.randint_like(rows, near.shape[1])]]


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


def spectrum(near: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """The m largest eigenvalues (m,) and eigenvectors (N, m) of the neighbour graph's normalised adjacency matrix."""
    n, k = near.shape
    edges = torch.stack([torch.arange(n, device=near.device).repeat_interleave(k), near.flatten()])
    edges = torch.cat([edges, edges.flip(0)], 1)
    weights = edges[0].bincount(minlength=n).float().rsqrt()[edges].prod(0)
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR matrices a beta
        adjacency = torch.sparse_coo_tensor(edges, weights, (n, n), check_invariants=False).coalesce().to_sparse_csr()
    vectors = torch.randn(n, min(n, m + 10), device=near.device)
    for _ in range(6):  # subspace iteration. The lazy step keeps eigenvalues near -1 from growing
        for _ in range(8):
            vectors = torch.addmm(vectors, adjacency, vectors, beta=0.25, alpha=0.75)
        vectors = torch.linalg.qr(vectors)[0].contiguous()
    values, rotation = torch.linalg.eigh(vectors.T @ (adjacency @ vectors))
    return values[-m:], vectors @ rotation[:, -m:]
