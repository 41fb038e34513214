"""How many groups the images hold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fewlabels.features import kmeans, mixture
from fewlabels.features.graph import NeighbourGraph
from fewlabels.features.landscape import MOST_NEIGHBOURS, TASTES, Landscape

USUAL_GROUPS, USUAL_SIZE = 10, 12  # the search expects up to so many groups, of at least so many images
PIECES_PER_ROOT = 3  # N images are cut into 3√N pieces, which is the largest count
CUT_PRICE, PRICE_GROWTH = (
    10.0,
    1.4,
)  # nats for all the edges: more for many images, where any border cuts a smaller share
CLOSE, MOST_CLOSE = 0.1, 4  # the other counts to name: within so many nats, and at most so many


class Option(NamedTuple):
    n_clusters: int
    score: float
    cluster: Tensor  # (N,)


def expected_groups(n_images: int, asked: int) -> int:
    """What to prepare the search for. A small number that was `asked` for is left aside: it may be too small."""
    return asked if asked > USUAL_GROUPS else min(USUAL_GROUPS, max(2, n_images // USUAL_SIZE))


def silhouettes(x: Tensor, cluster: Tensor) -> Tensor:
    """(N,), by squared distances, whose mean over a cluster follows from its centre and variance. A lone row has 0."""
    distance = kmeans.squared_distances(x, kmeans.means(x, cluster))
    distance += kmeans.means(distance.gather(1, cluster[:, None]), cluster).T
    size = cluster.bincount()[cluster]
    own = distance.gather(1, cluster[:, None])[:, 0] * size / (size - 1).clamp(min=1)
    other = distance.scatter_(1, cluster[:, None], math.inf).amin(1)
    return ((other - own) / torch.maximum(other, own)).nan_to_num(0) * (size > 1)


def options(landscape: Landscape, groups: int) -> list[Option]:
    """The best partition for each count that merging passes through, the best first.

    A partition should say much (its entropy), part few neighbours, and have clusters far apart for their width. The
    neighbours are the plain ones: the landscape's own graph made the pieces, and would flatter them.
    """
    n = len(landscape.x)
    judge = NeighbourGraph(landscape.z, min(MOST_NEIGHBOURS, max(2, n // USUAL_SIZE)))
    n_pieces = max(2, landscape.bounded(max(2 * groups, round(PIECES_PER_ROOT * math.sqrt(n))), groups))
    price = max(CUT_PRICE, PRICE_GROWTH * math.log(n))
    best: dict[int, Option] = {}
    for pieces, taste in zip(landscape.pieces(n_pieces, len(TASTES)), TASTES, strict=True):
        for cluster in landscape.mixture.merged(pieces, 2, *taste):
            apart = float(silhouettes(landscape.x, cluster).mean())
            score = mixture.entropy(cluster) - price * judge.cut(cluster) + apart
            count = int(cluster.max()) + 1
            if count not in best or score > best[count].score:
                best[count] = Option(count, score, cluster)
    ranked = sorted(best.values(), key=lambda option: -option.score)
    return [ranked[0]._replace(cluster=landscape.mixture.polished(ranked[0].cluster)), *ranked[1:]]


def close_counts(ranked: list[Option]) -> list[int]:
    """The other counts that score nearly as well as the best."""
    close = [option for option in ranked[1 : 1 + MOST_CLOSE] if option.score > ranked[0].score - CLOSE]
    return sorted(option.n_clusters for option in close)
