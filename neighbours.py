"""Geometry on features: whitening, nearest neighbours, k-means and a graph's spectrum, in bounded memory."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ANCHORS = 30_000  # neighbours are sought among this many rows, so that time grows in line with N
CHUNK = 2**22  # entries of a similarity matrix held at once


class Whitener(nn.Module):
    """Centres features, shrinks their strongest directions, and gives every row the length √dim."""

    mean: Tensor
    basis: Tensor

    def __init__(self, inputs: int, dim: int = 128) -> None:
        super().__init__()
        self.dim = min(inputs, dim)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("basis", torch.eye(inputs, self.dim))

    def fit(self, features: Tensor, emphasis: Tensor | float = 1, power: float = 0) -> None:
        """Standardise each feature to its `emphasis`. Then keep the `dim` principal directions, each divided by its
        standard deviation to the `power`."""
        x = features[:: math.ceil(len(features) / 50_000)].to(self.mean.device)
        self.mean.copy_(x.mean(0))
        spread = (x - self.mean).square().mean(0).sqrt()
        scale = emphasis / spread.clamp(min=spread.mean() / 2 + 1e-30)  # a feature that hardly varies stays small
        x = F.normalize((x - self.mean) * scale)
        variance, directions = torch.linalg.eigh(x.T @ x / len(x))
        variance = variance[-self.dim :].clamp(min=1e-4 * variance[-1] + 1e-12)  # few images span few directions
        self.basis.copy_(scale[:, None] * directions[:, -self.dim :] / variance ** (power / 2))

    def favour_shared(self, z: Tensor, near: Tensor) -> None:
        """Reweight the directions of z, this module's output, by how alike neighbours (N, k) are along each. What
        neighbours share is mostly what the images show; the rest is mostly noise."""
        z = z - z.mean(0)
        variance, directions = torch.linalg.eigh(z.T @ z / len(z))
        to_white = directions / (variance.clamp(min=0) + 0.05 * variance.mean() + 1e-12).sqrt()
        white = z @ to_white
        shared = white.T @ F.embedding_bag(near, white, mode="mean") / len(z)
        likeness, directions = torch.linalg.eigh((shared + shared.T) / 2)
        self.basis.copy_(self.basis @ to_white @ directions * likeness.clamp(min=0.01) ** 2)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) @ self.basis) * self.dim**0.5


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


def random_neighbour(z: Tensor, near: Tensor, rows: Tensor) -> Tensor:
    """For each of `rows`, the features of one of its neighbours."""
    return z[near[rows, torch.randint_like(rows, near.shape[1])]]


def kmeans(x: Tensor, k: int, rounds: int = 25, restarts: int = 1, careful: bool = True) -> Tensor:
    """Each row's cluster (N,), from the restart with the least squared error. A `careful` start is k-means++."""
    lengths, results = x.square().sum(1), []
    for _ in range(restarts):
        centres = x[torch.randperm(len(x), device=x.device)[:k]]
        distance = (x - centres[0]).square().sum(1)
        for c in range(1, len(centres) if careful else 0):  # the best of four draws, likelier far from all centres
            drawn = torch.multinomial(distance + 1e-12, 4, replacement=True)
            options = torch.addmm(lengths[drawn, None] + lengths, x[drawn], x.T, alpha=-2).clamp_(min=0)
            options = options.minimum(distance)
            best = options.sum(1).argmin(keepdim=True, dim=0)
            centres[c], distance = x[drawn[best]][0], options[best][0]
        for _ in range(rounds):
            error, clusters = torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).min(1)
            sizes = x.new_zeros(len(centres)).index_add_(0, clusters, torch.ones_like(error))[:, None]
            centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, clusters, x) / sizes, centres)
        results.append((error.sum(), clusters))
    return min(results, key=lambda result: result[0])[1]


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
