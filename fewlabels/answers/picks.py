"""Which images to label next: those that stand for many others, of which none has a label or a sure answer yet.

It is greedy coverage, as in MaxHerding (Bae et al. 2024), on features that are smoothed over the neighbour graph.
Images in dense places count for less, so that a rare kind turns up early.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import copies, first_guess, neighbours, to_classify
from fewlabels.features.projection import principal_directions

POOL, POOL_A_PICK = 3000, 2  # the picks come from a random sample this large. The work grows with its square
MOST_LABELLED = 3000
DIRECTIONS, SMOOTHING_STEPS = 128, 2
SHARPNESS = 3  # an image at the mean distance is covered to e^-3
RARITY = 0.5  # an image counts as its density to the power of minus this
DOUBT_TEMPERATURE, LEAST_DOUBT = 3, 0.02  # a sure answer can be wrong too: its image may be of a new kind


def likeness(features: Tensor, emphasis: Tensor | None, graph: first_guess.Graph) -> Tensor:
    """How well each image would stand for each other (N, N), from 1 down to 0."""
    z = copies.directions(features, emphasis)
    z = F.normalize(z @ principal_directions(z, DIRECTIONS)[1])
    for _ in range(SMOOTHING_STEPS):
        z = F.normalize(z + graph.walk @ z)
    distance = torch.cdist(z - z.mean(0), z - z.mean(0)).square_()
    return distance.mul_(-SHARPNESS / distance.mean().clamp(min=1e-12)).exp_()


def doubt(u: Tensor, graph: first_guess.Graph, labels: Tensor) -> Tensor:
    """How close each image's two likeliest classes are (N,), by the first guess from the labels so far."""
    logits = first_guess.fit(u, graph, labels, int(labels.max()) + 1).logits(u)
    best, second = (logits / DOUBT_TEMPERATURE).softmax(1).topk(2).values.T
    return 1 - best + second + LEAST_DOUBT


def cover(likeness: Tensor, weights: Tensor, labelled: Tensor, n: int) -> Tensor:
    """Pick n rows in turn, each the one that adds most to the sum of weight × likeness to the nearest pick or label."""
    covered = likeness[labelled].amax(0) if labelled.any() else torch.zeros_like(weights)
    gain = weights @ (likeness - covered[:, None]).clamp_(min=0)
    gain[labelled] = -torch.inf
    picks = []
    for _ in range(min(n, int((~labelled).sum()))):
        pick = int(gain.argmax())
        nearer = (likeness[pick] > covered).nonzero()[:, 0]  # only these images' share in the gains changes
        now = likeness[pick, nearer]
        gain -= weights[nearer] @ (likeness[nearer].minimum(now[:, None]) - covered[nearer, None]).clamp_(min=0)
        covered[nearer], gain[pick] = now, -torch.inf
        picks.append(pick)
    return torch.tensor(picks, dtype=torch.long)


def choose(features: Tensor, emphasis: Tensor | None, labels: Tensor, n: int, seed: int = 0) -> Tensor:
    """Up to n rows without a label, most useful first, from features (N, D) and labels (N,) with -1 for none.
    No pick is a copy of another, or of a labelled image."""
    known, unknown = (labels >= 0).nonzero()[:, 0], (labels < 0).nonzero()[:, 0]
    if not len(unknown):
        return unknown
    shuffled = unknown[torch.randperm(len(unknown), generator=torch.Generator().manual_seed(seed))]
    # The labelled images lead, so each is the original of its copies.
    rows = torch.cat([known, shuffled[: max(POOL, POOL_A_PICK * n)]])
    rows = rows[copies.distinct(features[rows], emphasis)]
    known, unknown = rows[labels[rows] >= 0], rows[labels[rows] < 0]
    if len(unknown) < 2:
        return unknown
    rows = torch.cat([neighbours.sample(known, MOST_LABELLED), unknown])
    features, labels = features[rows], labels[rows]

    u = to_classify.fit_space(features, emphasis, torch.arange(len(rows))).components(features)
    graph = first_guess.Graph.of(u)
    table = likeness(features, emphasis, graph)
    weights = table.sum(1) ** -RARITY
    if len(labels[labels >= 0].unique()) > 1:
        weights *= doubt(u, graph, labels)
    return rows[cover(table, weights, labels >= 0, n)]
