"""The chance that an image's cluster is right, which the head's softmax overstates: it only learnt its own answers.

An answer counts as right if the best one-to-one matching pairs its cluster with its kind. Nobody knows the kinds, so
other plausible partitions stand in for them. Those with more clusters show which clusters hold several kinds. The
chance is a logistic function of a few signs, whose weights `tools/suite/fit_cluster_confidence.py` fitted.

Shapes: B images in a batch, M in the bank, C clusters, P features.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.answers.models import Fitted
from fewlabels.features import kmeans, neighbours
from fewlabels.features.count import Option

WEIGHTS = {"same count": 2.5, "any count": 2.5, "neighbours": 3.0, "constant": -4.5}
NEIGHBOURS = 5
BANK, BANK_PER_CLUSTER = 5000, 10
SCORE_TEMPERATURE = 0.3  # how fast a partition's say falls with its score
STRANGE = 2.0  # the novelty above which the confidence falls


class ClusterConfidence(Fitted):
    """z (B, P), the head's probabilities (B, C) and novelty (B,) -> each cluster's chance (B, C). What a row lacks to
    1 is the chance of a kind that has no cluster of its own."""

    bank: Tensor  # (M, P) unit vectors, in fp16
    cluster: Tensor  # (M,) the model's answers
    support: Tensor  # (M, 3) the signs, for an image of this one's cluster that has it as a neighbour
    weights: Tensor

    def signs(self, z: Tensor, p: Tensor) -> Tensor:
        """Those of WEIGHTS, a column each."""
        near = (z @ self.bank.float().T).topk(min(NEIGHBOURS, self.bank.shape[0])).indices
        agrees = self.cluster[near] == p.argmax(1, keepdim=True)
        return F.pad((self.support[near] * agrees[:, :, None]).mean(1), (0, 1), value=1)

    def forward(self, z: Tensor, p: Tensor, novelty: Tensor) -> Tensor:
        right = (self.signs(z, p) @ self.weights).sigmoid() / (novelty / STRANGE).clamp(min=1).square()
        return p * right[:, None]


def matched(cluster: Tensor, other: Tensor) -> Tensor:
    """Whether each row's clusters in two partitions (N,) overlap each other more than any third one."""
    overlap = kmeans.totals(F.one_hot(other).float(), cluster)
    return ((overlap.argmax(1)[cluster] == other) & (overlap.argmax(0)[other] == cluster)).float()


@torch.no_grad()
def fit(z: Tensor, p: Tensor, same_count: Sequence[Tensor], any_count: Sequence[Option]) -> ClusterConfidence:
    """From some images' z (N, P), the head's probabilities (N, C), and other partitions of them."""
    cluster = p.argmax(1)
    say = (z.new_tensor([option.score for option in any_count]) / SCORE_TEMPERATURE).softmax(0)
    support = [
        torch.stack([matched(cluster, other) for other in same_count]).mean(0),
        say @ torch.stack([matched(cluster, option.cluster) for option in any_count]),
        z.new_ones(len(z)),
    ]
    rows = neighbours.sample_rows(len(z), max(BANK, BANK_PER_CLUSTER * p.shape[1]), z.device)
    return ClusterConfidence(
        bank=F.normalize(z[rows]).half(),
        cluster=cluster[rows],
        support=torch.stack(support, 1)[rows],
        weights=z.new_tensor([*WEIGHTS.values()]),
    )
