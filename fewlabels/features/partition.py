"""A first partition of the images into a given number of clusters, made from their features and without labels."""

import math
from collections import deque

import torch
from torch import Tensor

from fewlabels.features import kmeans, mixture, neighbours
from fewlabels.features.landscape import TASTES, Landscape

PIECES = ((2, 4), (4, 10), (8, 40))  # so many for each cluster, and so many more
MOST_TRIES, MOST_RESTARTS, RESTART_WORK = 2, 30, 1_000_000  # the work is images times centres
EVEN_PRIOR = 0.4  # nats for an image, times the root of the unevenness
ABOUT_EVEN, CHANCE_IMAGES = 0.08, 16  # sizes count as even up to an unevenness of 0.08 + 16 / N
SMALL_CLUSTER = 100  # images


def neighbour_graph(z: Tensor, n_clusters: int, most: int) -> Tensor:
    """(N, k), with k at most `most`. Small clusters get fewer neighbours, which would else lie mostly outside them."""
    size = min(len(z), neighbours.ANCHORS) // n_clusters
    return neighbours.most_alike(z, min(most, max(3, size // 4)), n_clusters)


def affordable(most: int, n_images: int, n_centres: int) -> int:
    """How many runs of k-means."""
    return min(most, math.ceil(RESTART_WORK / (n_images * n_centres)))


def merged_pieces(landscape: Landscape, n_clusters: int) -> list[Tensor]:
    """Partitions (N,) with clusters of any size, each made by merging small pieces."""
    n, found = len(landscape.x), []
    counts = {landscape.bounded(each * n_clusters + more, n_clusters) for each, more in PIECES}
    for n_pieces in sorted(count for count in counts if count > n_clusters):
        for pieces in landscape.pieces(n_pieces, affordable(MOST_TRIES, n, n_pieces)):
            found += [deque(landscape.mixture.merged(pieces, n_clusters, *taste), maxlen=1)[0] for taste in TASTES]
    return found


def even_partition(landscape: Landscape, n_clusters: int) -> Tensor:
    """Of the restarts of k-means, the best (N,) by modularity less the mean squared error."""
    n, points = len(landscape.x), landscape.points_for(n_clusters)
    clusters, errors = kmeans.kmeans_restarts(points, n_clusters, affordable(MOST_RESTARTS, n, n_clusters))
    cut = errors.new_tensor([landscape.graph.cut(cluster) for cluster in clusters])
    chance = torch.stack([mixture.shares(cluster).square().sum() for cluster in clusters])
    return kmeans.renumbered(clusters[(1 - cut - chance - errors / n).argmax()])


def best_partition(landscape: Landscape, n_clusters: int) -> Tensor:
    """The likeliest partition (N,), if it is clearly uneven. Among even clusters, k-means draws better borders."""

    def score(cluster: Tensor) -> float:
        return landscape.mixture.fit(cluster) - EVEN_PRIOR * math.sqrt(mixture.unevenness(cluster))

    even = even_partition(landscape, n_clusters)
    likeliest = max([even, *merged_pieces(landscape, n_clusters)], key=score)
    is_even = mixture.unevenness(likeliest) < ABOUT_EVEN + CHANCE_IMAGES / len(even)
    return landscape.mixture.polished(even if is_even else likeliest)


def extended(found: Tensor, near: Tensor) -> Tensor:
    """From the clusters of the rows among which neighbours are sought, every row's (N,), by its neighbours (N, k)."""
    rows = neighbours.sample_rows(len(near), neighbours.ANCHORS, near.device)
    cluster = near.new_zeros(len(near)).index_copy_(0, rows, found)
    return cluster[near].mode(1).values.index_copy_(0, rows, found)


def shielded(near: Tensor, cluster: Tensor) -> Tensor:
    """The neighbours (N, k), with a row itself in place of each that lies across a small cluster's border. Most of a
    small cluster's neighbours can lie outside it, and training on them would wear it away."""
    is_small = (cluster.bincount() < SMALL_CLUSTER)[cluster]
    crosses = (cluster[near] != cluster[:, None]) & (is_small[near] | is_small[:, None])
    return torch.where(crosses, torch.arange(len(near), device=near.device)[:, None], near)
