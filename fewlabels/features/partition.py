"""A first partition of the images, made from their features' neighbour graph and without labels."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import kmeans, neighbours

FEW_IMAGES = 200  # below this, the neighbour graph is too coarse


def neighbour_graph(z: Tensor, n_clusters: int, most: int) -> Tensor:
    """(N, k), with k at most `most`. Small clusters get fewer neighbours, which would else lie mostly outside them."""
    size = min(len(z), neighbours.ANCHORS) // n_clusters
    return neighbours.most_alike(z, min(most, max(3, size // 4)), n_clusters)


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


def agreement(cluster: Tensor, near: Tensor) -> tuple[float, float]:
    """How often an image shares its cluster (N,) with a neighbour (N, k), and how often it would by chance."""
    chance = (cluster.bincount() / len(cluster)).square().sum()
    return (cluster[near] == cluster[:, None]).float().mean().item(), chance.item()


def spectral_partition(near: Tensor, n_clusters: int) -> Tensor:
    """Spectral clustering of the neighbour graph: (N, k) -> (N,). Few eigenvectors suit uneven clusters and more suit
    even ones, so we make candidates from several numbers of them, and take the consensus of the best."""
    candidates: list[Tensor] = []
    restarts = min(50, math.ceil(500_000 / (len(near) * n_clusters)))
    for graph in (near, near[:, : math.ceil(0.4 * near.shape[1])]):
        values, vectors = spectrum(graph, min(5 * n_clusters, n_clusters + 60))
        for times, power in ((1, 0), (2, 4), (3, 8), (5, 8)):
            points = F.normalize((vectors * values.clamp(min=0) ** power)[:, -times * n_clusters :])
            candidates.extend(kmeans.kmeans_restarts(points, n_clusters, restarts, rounds=12)[0])
    used = [len(cluster.unique()) for cluster in candidates]  # leaving clusters empty would cut the fewest edges
    candidates = [cluster for cluster, n in zip(candidates, used, strict=True) if n == max(used)]
    shared, chance = torch.tensor([agreement(cluster, near) for cluster in candidates]).T
    # Modularity, shared − chance, would halve a large cluster to even the sizes. The cut, relative to chance, would
    # merge two that are alike. We weigh both, among the candidates that cut about as few edges as the cleanest.
    cut = (1 - shared) / (1 - chance).clamp(min=1e-6)
    clean = (cut <= 1.3 * cut.min()).nonzero()[:, 0]
    best = clean[(shared - chance - cut)[clean].argsort(descending=True)[:8]]
    votes = torch.cat([F.one_hot(candidates[i], n_clusters) for i in best], 1).float()
    return kmeans.kmeans(votes, n_clusters, rounds=8, restarts=3)


def first_partition(z: Tensor, n_clusters: int, start: str, most_neighbours: int) -> Tensor:
    """Each row's cluster (N,), by the "graph" or by "kmeans"."""
    few = len(z) < FEW_IMAGES
    if few or start == "kmeans":
        return kmeans.kmeans(z, n_clusters, restarts=50 if few else 5)
    return spectral_partition(neighbour_graph(z, n_clusters, most_neighbours), n_clusters)
