"""A frozen encoder's features as data to train on: the space that a method sees them in, and their views.

A view takes row numbers. Another view of an image is one of its nearest neighbours, which costs nothing to embed.
"""

import torch
from torch import Tensor

from fewlabels.features import neighbours, partition
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views

STRONG_NOISE, WHITENING = 1.5, 0.4  # for clustering


def fit_to_cluster(space: Projection, features: Tensor, emphasis: Tensor | None) -> None:
    few = len(features) < partition.FEW_IMAGES  # then whitening mostly lifts noise
    space.fit(features, emphasis, whitening=0 if few else WHITENING)


def views_to_cluster(z: Tensor, near: Tensor) -> Views:
    def strong(rows: Tensor) -> Tensor:
        return torch.normal(neighbours.random_neighbour(z, near, rows), STRONG_NOISE)

    return Views(lambda rows: z[rows], strong, plain=lambda rows: z[rows])
