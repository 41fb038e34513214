"""A frozen encoder's features as data to train on: the space that a method sees them in, and their views.

A view takes row numbers. Another view of an image is one of its nearest neighbours, which costs nothing to embed.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import neighbours, partition
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views

WEAK_NEIGHBOURS, STRONG_DROPOUT = 5, 0.2  # for classifying
STRONG_NOISE, WHITENING = 1.5, 0.4  # for clustering


def fit_to_classify(space: Projection, features: Tensor, emphasis: Tensor | None, labelled: Tensor, y: Tensor) -> None:
    space.fit(features, emphasis)


def fit_to_cluster(space: Projection, features: Tensor, emphasis: Tensor | None) -> None:
    few = len(features) < partition.FEW_IMAGES  # then whitening mostly lifts noise
    space.fit(features, emphasis, whitening=0 if few else WHITENING)


def views_to_classify(z: Tensor, n_train: int) -> Views:
    itself = torch.arange(n_train, device=z.device)[:, None]
    near = torch.cat([itself, neighbours.nearest_others(z[:n_train], WEAK_NEIGHBOURS)], 1)
    weak = partial(neighbours.random_neighbour, z, near)
    return Views(weak, lambda rows: F.dropout(weak(rows), STRONG_DROPOUT), lambda rows: z[rows], lambda rows: z[rows])


def views_to_cluster(z: Tensor, near: Tensor) -> Views:
    def strong(rows: Tensor) -> Tensor:
        return torch.normal(neighbours.random_neighbour(z, near, rows), STRONG_NOISE)

    return Views(lambda rows: z[rows], strong, plain=lambda rows: z[rows])
