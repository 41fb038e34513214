"""An encoder's features as data to cluster: the space that a method sees them in, their views, and their groups.

A view takes row numbers. Another view of an image is one of its nearest neighbours, which costs nothing to embed.
"""

from functools import cached_property

import torch
from torch import Tensor

from fewlabels import devices
from fewlabels.features import count, neighbours, partition
from fewlabels.features.landscape import FEW_IMAGES, Landscape
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views

STRONG_NOISE, WHITENING = 1.5, 0.4
SEARCH_DIM = 128


def fit_to_cluster(features: Tensor, emphasis: Tensor | None, dim: int, device: torch.device) -> Projection:
    space = Projection(features.shape[1], dim).to(device)
    few = len(features) < FEW_IMAGES  # then whitening mostly lifts noise
    space.fit(features, emphasis, whitening=0 if few else WHITENING)
    return space


def views_to_cluster(z: Tensor, near: Tensor) -> Views:
    def strong(rows: Tensor) -> Tensor:
        return torch.normal(neighbours.random_neighbour(z, near, rows), STRONG_NOISE)

    return Views(lambda rows: z[rows], strong, plain=lambda rows: z[rows])


class Search:
    """The searches for groups among some images' features (M, D). Each is made when it is first needed, from its own
    seed, so that a resumed run finds what the first one did."""

    def __init__(self, features: Tensor, space: Projection, most_neighbours: int, seed: int) -> None:
        self.features, self.device = features, space.mean.device
        self.most_neighbours, self.seed = most_neighbours, seed
        whitened = devices.infer(space.components, features, self.device)[:, :SEARCH_DIM]
        self.gain = space.gain[:SEARCH_DIM]
        self.x = whitened / self.gain
        self.found: dict[int, Tensor] = {}

    def landscape(self, groups: int) -> Landscape:
        devices.seed(self.device, self.seed, groups)
        return Landscape(self.x, self.gain, groups, self.most_neighbours)

    @cached_property
    def counts(self) -> list[count.Option]:
        """Partitions into different numbers of clusters, the best first."""
        return count.options(self.landscape(count.usual_groups(len(self.x))))

    def partition(self, n_clusters: int) -> Tensor:
        """Each image's cluster (M,), of so many."""
        if n_clusters not in self.found:
            self.found[n_clusters] = partition.best_partition(self.landscape(n_clusters), n_clusters)
        return self.found[n_clusters]

    def best(self, n_clusters: int, count_chosen: bool) -> Tensor:
        """The partition (M,) to start from. A chosen count comes with its own."""
        if count_chosen and self.counts[0].n_clusters == n_clusters:
            return self.counts[0].cluster
        return self.partition(n_clusters)
