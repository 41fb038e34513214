"""A linear classifier for a table of features, from a few labels, in closed form.

Self-training from nothing lets a large class swallow a small one, or a small one eat into a large one. So a head starts
from this guess, which learns each class's share as it goes. It takes milliseconds, so it can also be fitted again
without some of the labels, to see how well it does on those.

Shapes: N images, C classes, P principal directions, k neighbours.
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import neighbours

NEIGHBOURS, GRAPH_DIRECTIONS = 8, 128
RIDGE, RIDGE_SHARPNESS = 0.3, 10  # the regression on the labels alone, and how its scores become logits
SMOOTHING, LABELLED_SMOOTHING = 0.5, 0.3  # how far an image moves toward its neighbours for that regression
WALK_STEPS, WALK_ON, WALK_WEIGHT, WALK_FLOOR = 25, 0.95, 0.8, 0.01  # the random walks from the labelled images
ROUNDS = 6
DIRECTIONS, IMAGES_A_DIRECTION = 96, 4  # the mixture uses so many, as far as the images can support them
SHRINKAGE = 0.1  # of the classes' covariance, toward a sphere
TEMPERATURE = 1.75
NEVER = -30  # the logit of a class that has no label
FOLDS = 10


def for_neighbours(u: Tensor) -> Tensor:
    """Unit vectors from the images' own mean, among which to look for neighbours."""
    return F.normalize((u - u.mean(0))[:, :GRAPH_DIRECTIONS])


class Graph(NamedTuple):
    """Each image joined to its nearest neighbours, in both directions."""

    walk: Tensor  # sparse (N, N): walk @ x is the mean of x over each image's neighbours
    degree: Tensor  # (N, 1)

    @classmethod
    def of(cls, u: Tensor) -> "Graph":
        n = len(u)
        k = max(1, min(NEIGHBOURS, n // NEIGHBOURS))
        near = neighbours.nearest_others(for_neighbours(u), k)
        edges = torch.stack([torch.arange(n, device=u.device).repeat_interleave(k), near.flatten()])
        edges = torch.cat([edges, edges.flip(0)], 1)
        degree = edges[0].bincount(minlength=n).float()
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR matrices a beta
            walk = torch.sparse_coo_tensor(edges, 1 / degree[edges[0]], (n, n), check_invariants=False)
            return cls(walk.coalesce().to_sparse_csr(), degree[:, None])

    def reach(self, members: Tensor) -> Tensor:
        """How often short random walks from each class's members (N, C) end at each image (N, C). Walks that spread
        evenly over all images would give 1."""
        source = members / members.sum(0).clamp(min=1) * self.degree.sum() / self.degree
        density = source
        for _ in range(WALK_STEPS):
            density = torch.addmm(source, self.walk, density, beta=1 - WALK_ON, alpha=WALK_ON)
        return density


class Guess(NamedTuple):
    centre: Tensor  # (P,) the mean of the labelled classes' means
    weight: Tensor  # (C, P), for unit vectors from the centre
    bias: Tensor  # (C,)

    def logits(self, u: Tensor) -> Tensor:
        return F.linear(F.normalize(u - self.centre), self.weight, self.bias)


def middle(x: Tensor, labels: Tensor) -> Tensor:
    """The mean (P,) of the labelled classes' means. A folder's own mean lies inside its largest class, whose images
    would point in all directions from there."""
    known = (labels >= 0).nonzero()[:, 0]
    weights = 1 / labels[known].bincount()[labels[known]]
    return weights @ x[known] / weights.sum()


def regression(z: Tensor, one_hot: Tensor) -> Tensor:
    """Ridge regression of labelled rows (L, P) on their classes (L, C), which all weigh the same: weights (P, C)."""
    weights = one_hot @ (1 / one_hot.sum(0))
    weighted = z.T * (weights / weights.mean())
    gram = weighted @ z + RIDGE * torch.eye(z.shape[1], device=z.device)
    return torch.linalg.solve(gram, weighted @ (one_hot - 1 / one_hot.shape[1]))


def discriminant(z: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (C, P) and biases (C,) of Gaussian classes with one covariance, from how much each row is in each."""
    sizes = membership.sum(0).clamp(min=1e-6)
    means = membership.T @ z / sizes[:, None]
    covariance = ((z.T * membership.sum(1)) @ z - (means.T * sizes) @ means) / sizes.sum()
    sphere = (covariance.diagonal().mean().clamp(min=0) + 1e-4) * torch.eye(len(covariance), device=z.device)
    weight = torch.linalg.solve(covariance.lerp(sphere, SHRINKAGE), means.T).T / TEMPERATURE
    return weight, (sizes / sizes.sum()).log() - (weight * means).sum(1) / 2


def fit(u: Tensor, graph: Graph, labels: Tensor, n_classes: int) -> Guess:
    """From principal components u (N, P), largest first, and labels (N,) with -1 for none.

    A regression on the labels, and random walks from them, give every image a first, soft class. Then rounds of
    expectation and maximisation fit a Gaussian to each class, in which the unlabelled images teach the means, the
    covariance and the classes' shares.
    """
    known = (labels >= 0).nonzero()[:, 0]
    present, y = labels[known].unique(return_inverse=True)
    one_hot = F.one_hot(y, len(present)).float()
    centre = middle(u, labels)
    z = F.normalize(u - centre)

    around = graph.walk @ z
    examples = F.normalize(z[known].lerp((graph.walk @ around)[known], LABELLED_SMOOTHING))
    logits = RIDGE_SHARPNESS * F.normalize(z.lerp(around, SMOOTHING)) @ regression(examples, one_hot)
    reach = graph.reach(torch.zeros_like(logits).index_copy(0, known, one_hot))
    logits += WALK_WEIGHT * (F.normalize(reach, p=1) + WALK_FLOOR).log()

    wanted = min(max(DIRECTIONS, 2 * len(present)), len(z) // IMAGES_A_DIRECTION)
    z = z[:, : max(wanted, len(present))].contiguous()
    for _ in range(ROUNDS):
        p = logits.softmax(1)
        membership = p * p.amax(1, keepdim=True).square()  # an image between two classes teaches neither
        membership[known] = one_hot
        weight, bias = discriminant(z, membership)
        logits = F.linear(z, weight, bias)

    guess = Guess(centre, u.new_zeros(n_classes, u.shape[1]), u.new_full((n_classes,), NEVER))
    guess.weight[present, : z.shape[1]] = weight
    guess.bias[present] = bias
    return guess


def folds(labels: Tensor) -> Tensor:
    """The fold (N,) in which each label is left out. -1 for no label, and for a class's only one.

    A fold takes from every class alike: a class that alone lacked a label would lose its images to the others.
    """
    known = (labels >= 0).nonzero()[:, 0]
    known = known[labels[known].bincount()[labels[known]] > 1]
    chance = torch.rand(len(known), generator=torch.Generator().manual_seed(0)).to(known.device)
    return torch.full_like(labels, -1).index_copy(0, known, neighbours.places(labels[known], chance) % FOLDS)


def leave_out(u: Tensor, graph: Graph, labels: Tensor, n_classes: int) -> Tensor:
    """For each labelled image, its logits (L, C) from a fit that did not see its label; NaN for a class's only one."""
    fold, known = folds(labels), (labels >= 0).nonzero()[:, 0]
    logits = u.new_full((len(known), n_classes), torch.nan)
    for number in range(int(fold.max()) + 1):
        guess = fit(u, graph, labels.masked_fill(fold == number, -1), n_classes)
        logits[fold[known] == number] = guess.logits(u[fold == number])
    return logits
