"""What the searches for a partition and for a count both need to know of the images."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import kmeans, neighbours
from fewlabels.features.graph import NeighbourGraph
from fewlabels.features.mixture import Mixture

FEW_IMAGES = 200
FULL_WHITENING = 1500  # images. With fewer, the faint directions that whitening lifts are more and more noise
MOST_NEIGHBOURS = 10
FEWEST_STEPS, MOST_STEPS, IMAGES_PER_STEP = 4, 20, 40  # of smoothing: it takes more steps to cross a larger cluster
NEIGHBOUR_SHARE = 2 / 3  # of an even cluster, at most: further neighbours would mostly lie outside it
LIKENESS_SHARE = 1 / 2  # of those, for finding the directions to stress
OUTLIER_TIMES, OUTLIER_QUANTILE = 1.5, 0.9  # of the rows' distances to their nearest
PIECE_ROUNDS, SMALLEST_PIECE, MOST_SURPLUS = 12, 3, 500
# The weights of the sizes' entropy and of the graph's edges, in merging: from a taste for even clusters to none.
TASTES = ((0.0, 0.0), (0.5, 2.0), (1.0, 4.0))


def without_outliers(x: Tensor, nearest: Tensor) -> Tensor:
    """A row far from all the others would earn a cluster of its own, so its nearest (N,) stands in for it."""
    distance = (x - x[nearest]).norm(dim=1, keepdim=True)
    return torch.where(distance > OUTLIER_TIMES * distance.quantile(OUTLIER_QUANTILE), x[nearest], x)


class Landscape:
    """Images that hold about so many `groups`. `x` (N, D) are their principal coordinates, the largest first.

    Whitened by `gain` (D,) and normalised, as `z`, they have better neighbours. But only x shows how far apart groups
    lie: a group that holds most of the images sits at the centre, and normalising blows it up.
    """

    def __init__(self, x: Tensor, gain: Tensor, groups: int, most_neighbours: int) -> None:
        k = min(most_neighbours, MOST_NEIGHBOURS, math.isqrt(len(x)), max(1, int(NEIGHBOUR_SHARE * len(x) / groups)))
        partly_white = F.normalize(x * gain ** min(1, len(x) / FULL_WHITENING))
        stressed = neighbours.stress_likeness(partly_white, math.ceil(LIKENESS_SHARE * k), groups)
        self.z, self.graph = F.normalize(x * gain), NeighbourGraph(stressed, k)
        self.x = x = without_outliers(x, self.graph.nearest)
        self.smoothed = F.normalize(self.graph.smooth(stressed, FEWEST_STEPS))
        self.mixture = Mixture(x[:, : math.ceil(len(x) / 2)], self.graph)  # in more, any partition would fit

    def points_for(self, n_clusters: int) -> Tensor:
        """Rows on which k-means finds so many even clusters: the smoothed features, and the leading principal
        coordinates. The fewer the images, the coarser their graph, and the more those coordinates count."""
        steps = min(MOST_STEPS, len(self.x) // (n_clusters * IMAGES_PER_STEP))
        smoothed = F.normalize(self.graph.smooth(self.smoothed, max(0, steps - FEWEST_STEPS)))
        leading = F.normalize(self.x[:, :n_clusters])
        return torch.cat([smoothed, FEW_IMAGES / len(self.x) * leading], 1)

    def bounded(self, n_pieces: int, groups: int) -> int:
        """So many pieces, unless they would be too small, or take too long to merge into `groups`."""
        return min(n_pieces, groups + MOST_SURPLUS, len(self.x) // SMALLEST_PIECE)

    def pieces(self, n_pieces: int, tries: int) -> Iterator[Tensor]:
        """Partitions (N,) so fine that a piece seldom spans two groups."""
        return map(kmeans.renumbered, kmeans.kmeans_restarts(self.smoothed, n_pieces, tries, PIECE_ROUNDS)[0])
