"""An encoder's features as data to cluster: the space that a method sees them in, their views, and their groups.

A view takes row numbers. Another view of an image is one of its nearest neighbours, which costs nothing to embed.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels import devices
from fewlabels.features import count, neighbours, partition
from fewlabels.features.landscape import Landscape
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views

STRONG_NOISE, WHITENING = 1.5, 0.4
FEW_IMAGES = 200  # below this, whitening mostly lifts noise
SEARCH_DIM = 128


def fit_to_cluster(features: Tensor, emphasis: Tensor | None, dim: int, device: torch.device) -> Projection:
    space = Projection(features.shape[1], dim).to(device)
    space.fit(features, emphasis, whitening=0 if len(features) < FEW_IMAGES else WHITENING)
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
        self.x, self.z = whitened / space.gain[:SEARCH_DIM], F.normalize(whitened)
        self.found: dict[int, list[Tensor]] = {}

    def landscape(self, groups: int) -> Landscape:
        devices.seed(self.device, self.seed, groups)
        return Landscape(self.x, self.z, groups, self.most_neighbours)

    @cached_property
    def counts(self) -> list[count.Option]:
        """Partitions into different numbers of clusters, the best first."""
        return count.options(self.landscape(count.usual_groups(len(self.x))))

    def partitions(self, n_clusters: int) -> list[Tensor]:
        """Partitions (M,) into so many clusters, the best first."""
        if n_clusters not in self.found:
            self.found[n_clusters] = partition.candidates(self.landscape(n_clusters), n_clusters)
        return self.found[n_clusters]

    def best(self, n_clusters: int, count_chosen: bool) -> Tensor:
        """The partition (M,) to start from. A chosen count comes with its own."""
        if count_chosen and self.counts[0].n_clusters == n_clusters:
            return self.counts[0].cluster
        return self.partitions(n_clusters)[0]
