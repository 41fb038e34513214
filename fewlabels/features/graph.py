"""A weighted, symmetric graph of each row's nearest neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import neighbours

FALL_OFF = 1.5  # a neighbour at a row's mean distance weighs e^-1.5 times as much as its nearest one
STAY = 0.25  # the share of itself that a row keeps in a step of smoothing


class NeighbourGraph:
    """Rows (N, D) of length 1, each joined to its k nearest. The edges' weights add up to 1."""

    def __init__(self, z: Tensor, k: int) -> None:
        near = neighbours.nearest_others(z, k)
        self.nearest = near[:, 0]
        similarity = torch.stack([(z * z[column]).sum(1) for column in near.T], 1)
        gap = (similarity[:, :1] - similarity).clamp(min=0)
        weight = (-FALL_OFF * gap / gap.mean(1, keepdim=True).clamp(min=1e-6)).exp().flatten()
        rows = torch.arange(len(z), device=z.device).repeat_interleave(near.shape[1])
        self.source, order = torch.cat([rows, near.flatten()]).sort(stable=True)
        self.target = torch.cat([near.flatten(), rows])[order]
        self.weight = weight.repeat(2)[order] / (2 * weight.sum())
        edges = self.source.bincount()
        self.first_edge = edges.cumsum(0) - edges
        self.degree = self.sums(z.new_ones(len(z), 1))

    def sums(self, x: Tensor) -> Tensor:
        """For each row, the weighted sum of x (N, D) over its neighbours."""
        return F.embedding_bag(self.target, x, self.first_edge, mode="sum", per_sample_weights=self.weight)

    def smooth(self, x: Tensor, steps: int) -> Tensor:
        """Move each row of x (N, D) toward the mean of its neighbours, so many times."""
        for _ in range(steps):
            x = torch.lerp(self.sums(x) / self.degree, x, STAY)
        return x

    def add_votes(self, logits: Tensor, cluster: Tensor, worth: float) -> Tensor:
        """Add to each row of logits (N, C), in place, `worth` times its neighbours' shares in the clusters (N,)."""
        votes = worth * self.weight / self.degree[self.source, 0]
        return logits.index_put_((self.source, cluster[self.target]), votes, accumulate=True)

    def cut(self, cluster: Tensor) -> float:
        """The weight of the edges that lead from one cluster (N,) to another."""
        return float(self.weight @ (cluster[self.source] != cluster[self.target]).float())

    def between(self, cluster: Tensor, n_clusters: int) -> Tensor:
        """The weight of the edges from each cluster to each (C, C)."""
        pair = cluster[self.source] * n_clusters + cluster[self.target]
        return self.weight.new_zeros(n_clusters**2).index_add_(0, pair, self.weight).view(n_clusters, n_clusters)
