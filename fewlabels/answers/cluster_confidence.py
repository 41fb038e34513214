"""The chance that an image's cluster is right, which the head's softmax overstates: it only learnt its own answers.

An answer is right if the best one-to-one matching pairs its cluster with its kind. Nobody knows the kinds, so the
partitions that the search for a count liked stand in for them: if they split a cluster, it holds several kinds. The
chance is a logistic function of a few signs. `tools/suite/fit_cluster_confidence.py` fitted their weights.

Shapes: B images in a batch, M in the bank, C clusters, P features.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.answers.models import Fitted
from fewlabels.features import count, kmeans, mixture, neighbours

WEIGHTS = {
    "matched": 3.1,  # how often the other partitions would call the answer right
    "silhouette": 2.84,
    "shortfall": -0.89,  # how much more entropy those partitions have
    "neighbours": 1.55,  # the share that has the same answer
    "margin": 0.45,  # of the head's softmax
    "novelty": -0.85,
    "constant": -3.51,
}
NEIGHBOURS = 5  # in the bank, whose signs an image takes
BANK, BANK_PER_CLUSTER = 5000, 10
SCORE_TEMPERATURE = 0.08  # nats: how fast a partition's say falls with its score
OVERLAP_POWER = 3


class ClusterConfidence(Fitted):
    """z (B, P), the head's probabilities (B, C) and novelty (B,) -> each cluster's chance (B, C). What a row lacks to
    1 is the chance of a kind that has no cluster of its own."""

    bank: Tensor  # (M, P) unit vectors, in fp16
    cluster: Tensor  # (M,) the model's answers
    support: Tensor  # (M, 2) the signs matched and silhouette
    shortfall: Tensor  # ()
    weights: Tensor

    def signs(self, z: Tensor, p: Tensor, novelty: Tensor) -> Tensor:
        """Those of WEIGHTS, a column each."""
        best, cluster = p.max(1, keepdim=True)
        near = (z @ self.bank.float().T).topk(min(NEIGHBOURS, self.bank.shape[0])).indices
        agrees = (self.cluster[near] == cluster).float()
        support = (self.support[near] * agrees[:, :, None]).sum(1) / agrees.sum(1, keepdim=True).clamp(min=1)
        margin = (best / (1 - best).clamp(min=1e-4)).log().asinh()
        strangeness, constant = novelty[:, None].clamp(min=1).log(), torch.ones_like(best)
        columns = support, self.shortfall * constant, agrees.mean(1, keepdim=True), margin, strangeness, constant
        return torch.cat(columns, 1)

    def forward(self, z: Tensor, p: Tensor, novelty: Tensor) -> Tensor:
        right = (self.signs(z, p, novelty) @ self.weights).sigmoid()[:, None]
        return (p * right.minimum(1 - right)).scatter(1, p.argmax(1, keepdim=True), right)


def bank_size(n_clusters: int) -> int:
    return max(BANK, BANK_PER_CLUSTER * n_clusters)


def matched(cluster: Tensor, other: Tensor) -> Tensor:
    """How surely a matching would pair each row's clusters in two partitions (N,). Near ties share the chance."""
    width = int(other.max()) + 1
    overlap = (cluster * width + other).bincount(minlength=(int(cluster.max()) + 1) * width).view(-1, width)
    claim = overlap.float() ** OVERLAP_POWER
    return (F.normalize(claim, p=1, dim=0) * F.normalize(claim, p=1, dim=1))[cluster, other]


@torch.no_grad()
def fit(z: Tensor, p: Tensor, x: Tensor, options: Sequence[count.Option]) -> ClusterConfidence:
    """From some images' z (N, P) and the head's probabilities (N, C), with their principal coordinates x and the
    options of the search for their count."""
    cluster = p.argmax(1)
    say = (z.new_tensor([option.score for option in options]) / SCORE_TEMPERATURE).softmax(0)
    entropy = say @ z.new_tensor([mixture.entropy(option.cluster) for option in options])
    support = [
        say @ torch.stack([matched(cluster, option.cluster) for option in options]),
        count.silhouettes(x, kmeans.renumbered(cluster)),
    ]
    rows = neighbours.sample_rows(len(z), bank_size(p.shape[1]), z.device)
    return ClusterConfidence(
        bank=F.normalize(z[rows]).half(),
        cluster=cluster[rows],
        support=torch.stack(support, 1)[rows],
        shortfall=(entropy - mixture.entropy(cluster)).clamp(min=0),
        weights=z.new_tensor([*WEIGHTS.values()]),
    )
