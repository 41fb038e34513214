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
    """The searches for groups among some images' features (M, D), for so many clusters or for any number. Each is made
    when it is first needed, from its own seed, so that a resumed run finds what the first one did."""

    def __init__(
        self, features: Tensor, space: Projection, n_clusters: int | None, most_neighbours: int, seed: int
    ) -> None:
        self.features, self.n_clusters, self.most_neighbours, self.seed = features, n_clusters, most_neighbours, seed
        self.gain = space.gain[:SEARCH_DIM]
        self.x = devices.infer(space.components, features, self.gain.device)[:, :SEARCH_DIM] / self.gain

    def landscape(self, groups: int) -> Landscape:
        devices.seed(self.x.device, self.seed, groups)
        return Landscape(self.x, self.gain, groups, self.most_neighbours)

    @cached_property
    def counts(self) -> list[count.Option]:
        """Partitions into different numbers of clusters, the best first. They reach beyond the number asked for."""
        groups = count.expected_groups(len(self.x), self.n_clusters or 0)
        return count.options(self.landscape(groups), groups)

    @cached_property
    def partition(self) -> Tensor:
        """Each image's cluster (M,)."""
        if self.n_clusters is None:
            return self.counts[0].cluster
        return partition.best_partition(self.landscape(self.n_clusters), self.n_clusters)
