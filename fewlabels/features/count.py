"""How many groups the images hold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fewlabels.features import kmeans, mixture
from fewlabels.features.landscape import TASTES, Landscape

USUAL_GROUPS, USUAL_SMALLEST = 10, 12  # the landscape is made for so many groups, of at least so many images
PIECES_PER_ROOT, SMALLEST_PIECE = 3, 4  # N images are cut into 3√N pieces, which is the largest count
CUT_PRICE, SILHOUETTE_WORTH = 12.0, 4.0  # in nats
CLOSE, MOST_CLOSE = 0.15, 4


class Option(NamedTuple):
    n_clusters: int
    score: float
    cluster: Tensor  # (N,)


def usual_groups(n_images: int) -> int:
    return min(USUAL_GROUPS, max(2, n_images // USUAL_SMALLEST))


def silhouette(x: Tensor, cluster: Tensor) -> float:
    """By squared distances, whose means over a cluster follow from its centre and variance. A lone row has 0."""
    distance = kmeans.squared_distances(x, kmeans.means(x, cluster))
    distance += kmeans.means(distance.gather(1, cluster[:, None]), cluster).T
    size = cluster.bincount()[cluster]
    own = distance.gather(1, cluster[:, None])[:, 0] * size / (size - 1).clamp(min=1)
    other = distance.scatter_(1, cluster[:, None], math.inf).amin(1)
    return float(((other - own) / torch.maximum(other, own).clamp(min=1e-12) * (size > 1)).mean())


def score(landscape: Landscape, cluster: Tensor) -> float:
    """A partition should say much, part few neighbours, and have clusters that lie far apart for their width."""
    apart = silhouette(landscape.x, cluster)
    return mixture.entropy(cluster) - CUT_PRICE * landscape.graph.cut(cluster) + SILHOUETTE_WORTH * apart


def options(landscape: Landscape) -> list[Option]:
    """The best partition for each count that merging passes through, the best first."""
    n = len(landscape.x)
    n_pieces = max(2, min(n // SMALLEST_PIECE, round(PIECES_PER_ROOT * math.sqrt(n))))
    found = []
    for pieces, taste in zip(landscape.pieces(n_pieces, len(TASTES)), TASTES, strict=True):
        for cluster in landscape.mixture.merged(pieces, 2, *taste):
            found.append(Option(int(cluster.max()) + 1, score(landscape, cluster), cluster))
    best = {option.n_clusters: option for option in sorted(found, key=lambda option: option.score)}
    return sorted(best.values(), key=lambda option: -option.score)


def close_counts(ranked: list[Option]) -> list[int]:
    """The other counts that score nearly as well as the best."""
    close = [option for option in ranked[1 : 1 + MOST_CLOSE] if option.score > ranked[0].score - CLOSE]
    return sorted(option.n_clusters for option in close)
