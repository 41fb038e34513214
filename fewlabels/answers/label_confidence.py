"""The chance that a classifier's answer is right, which its softmax overstates.

It is the product of two chances: that the image is of a kind which somebody labelled, and that the class is then the
right one. Each is a logistic function of a few signs. `tools/suite/fit_confidence.py` fitted their weights.

Shapes: B images in a batch, M in the bank, C classes, P features.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.answers.models import Fitted
from fewlabels.features.first_guess import Graph

RIGHT_WEIGHTS = {"margin": 0.88, "agreement": 3.03, "constant": -2.09}
KNOWN_WEIGHTS = {"kinship": 3.35, "reach": 2.98, "size": 0.63, "novelty": -1.44, "constant": -3.06}
NEIGHBOURS = 3  # in the bank, whose signs an image takes
LARGEST_SIZE = 2000  # the weights know no larger folders
KINSHIP_PRIOR, KINSHIP_RANGE = 2, (-1, 1.3)  # a class's own likeness is pooled with so many labels' of the others
FLOOR = 0.01


class LabelConfidence(Fitted):
    """z (B, P), the head's probabilities (B, C) and novelty (B,) -> probabilities (B, C) that can be believed."""

    bank: Tensor  # (M, P) unit vectors, in fp16
    label: Tensor  # (M,) the model's answers
    agreement: Tensor  # (M,) the share of short walks from the image that end in its own class
    support: Tensor  # (M, 3) the signs kinship, reach and size
    right_weights: Tensor
    known_weights: Tensor

    def signs(self, z: Tensor, p: Tensor, novelty: Tensor) -> tuple[Tensor, Tensor]:
        """Those of RIGHT_WEIGHTS and of KNOWN_WEIGHTS, a column each."""
        best, label = p.max(1, keepdim=True)
        others = p.scatter(1, label, 0).sum(1, keepdim=True).clamp(min=1e-30)
        near = (z @ self.bank.float().T).topk(min(NEIGHBOURS, self.bank.shape[0])).indices
        agreement = (self.agreement[near] * (self.label[near] == label)).mean(1, keepdim=True)
        constant = torch.ones_like(best)
        right = torch.cat([(best / others).log().asinh(), agreement, constant], 1)
        known = torch.cat([self.support[near].mean(1), novelty[:, None].clamp(min=1).log(), constant], 1)
        return right, known

    def forward(self, z: Tensor, p: Tensor, novelty: Tensor) -> Tensor:
        right_signs, known_signs = self.signs(z, p, novelty)
        even = 1 / p.shape[1]  # the least that a likeliest class can have
        chance = (right_signs @ self.right_weights).sigmoid() * (known_signs @ self.known_weights).sigmoid()
        chance = chance[:, None].clamp(min=(1 + FLOOR) * even)
        # The other classes share the rest: in the head's proportions, but so evenly that none passes the answer.
        label, rest = p.argmax(1, keepdim=True), 1 - chance
        level = rest / (p.shape[1] - 1)
        uneven = (chance - level) / chance.maximum(rest)
        shares = F.normalize((p + 1e-30).scatter(1, label, 0), p=1, eps=1e-38)
        return (level + uneven * (rest * shares - level)).scatter(1, label, chance)


def kinship(z: Tensor, graph: Graph, given: Tensor, label: Tensor) -> Tensor:
    """How like its class's labelled images (M, C) each image is, where 1 is as like as those are to each other."""
    smooth = F.normalize(z + graph.walk @ z)
    counts, sums = given.sum(0), given.T @ smooth
    pairs = (counts * (counts - 1)).clamp(min=1)
    within = (sums.square().sum(1) - counts) / pairs  # the mean product of two different labelled images
    shown = counts * (counts > 1)
    pooled = (shown * within).sum() / shown.sum().clamp(min=1)
    within = (shown * within + KINSHIP_PRIOR * pooled) / (shown + KINSHIP_PRIOR)
    likeness = (smooth * sums[label]).sum(1) / counts[label].clamp(min=1)
    return (likeness / within[label].clamp(min=0.05)).clamp(*KINSHIP_RANGE)


@torch.no_grad()
def fit(z: Tensor, p: Tensor, graph: Graph, labels: Tensor) -> LabelConfidence:
    """From the graph's images: their z (M, P), the head's probabilities (M, C), and the given labels (M,) or -1."""
    z, label = F.normalize(z), p.argmax(1)
    members = F.one_hot(label, p.shape[1]).float()
    given = F.one_hot(labels.clamp(min=0), p.shape[1]) * (labels >= 0)[:, None].float()

    def own(table: Tensor) -> Tensor:
        return table.gather(1, label[:, None])

    def smoothed(signs: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            signs = graph.walk @ signs
        return signs

    # Walks from a class's labelled images reach a stranger less often than walks from all its members do.
    reach = ((own(graph.reach(given)) + FLOOR) / (own(graph.reach(members)) + FLOOR)).log()
    size = torch.full_like(reach, math.log(min(len(z), LARGEST_SIZE)))
    support = [smoothed(kinship(z, graph, given, label)[:, None], 2), smoothed(reach, 1), size]
    return LabelConfidence(
        bank=z.half(),
        label=label,
        agreement=own(smoothed(members, 2))[:, 0],
        support=torch.cat(support, 1),
        right_weights=torch.tensor([*RIGHT_WEIGHTS.values()]),
        known_weights=torch.tensor([*KNOWN_WEIGHTS.values()]),
    )
