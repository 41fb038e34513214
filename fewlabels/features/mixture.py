"""Clusters as Gaussians of any size that share one covariance: how well a partition fits, and which clusters to merge.

k-means gains by halving a large cluster. This model does not, since a Gaussian's halves fit worse than the whole.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fewlabels.features import kmeans
from fewlabels.features.graph import NeighbourGraph

RIDGE = 0.3  # added to the covariance, in mean variances, so that faint directions do not count as much as strong ones
MERGED_SHARE = 0.15  # of the surplus clusters, in one round
POLISH_ROUNDS, VOTE_WORTH = 3, 8.0  # the worth of all of a row's neighbours, in nats


def shares(cluster: Tensor) -> Tensor:
    return cluster.bincount() / len(cluster)


def entropy(cluster: Tensor) -> float:
    """Of the clusters' sizes, in nats."""
    share = shares(cluster)
    return -float(torch.xlogy(share, share).sum())


def unevenness(cluster: Tensor) -> float:
    """How far the entropy falls short of that of even sizes: 0.2 for sizes from 10 to 1, and 0.5 for 95 and 5."""
    return max(0, math.log(int(cluster.max()) + 1) - entropy(cluster))


class Mixture:
    """A partition (N,) here uses every number from 0 to its largest."""

    def __init__(self, x: Tensor, graph: NeighbourGraph) -> None:
        x = x - x.mean(0)
        self.identity = torch.eye(x.shape[1], device=x.device)
        covariance = x.T @ x / len(x)
        root = torch.linalg.cholesky(covariance + (RIDGE * covariance.diag().mean() + 1e-12) * self.identity)
        self.white, self.graph = torch.linalg.solve_triangular(root, x.T, upper=False).T.contiguous(), graph

    def within(self, share: Tensor, centres: Tensor) -> Tensor:
        """The Cholesky factor (D, D) of the covariance within the clusters: the whole, less that of their centres."""
        return torch.linalg.cholesky(self.identity - centres.T * share @ centres)

    def fit(self, cluster: Tensor) -> float:
        """How much likelier a row is, in nats, than under a single Gaussian."""
        root = self.within(shares(cluster), kmeans.means(self.white, cluster))
        return -float(root.diag().log().sum()) - entropy(cluster)

    def polished(self, cluster: Tensor) -> Tensor:
        """Give each row its likeliest cluster, with its neighbours' vote, a few times. No cluster is left empty."""
        for _ in range(POLISH_ROUNDS):
            share, centres = shares(cluster), kmeans.means(self.white, cluster)
            slopes = torch.cholesky_solve(centres.T, self.within(share, centres))
            logits = torch.addmm(share.log() - (centres * slopes.T).sum(1) / 2, self.white, slopes)
            moved = self.graph.add_votes(logits, cluster, VOTE_WORTH).argmax(1)
            if len(moved.unique()) < len(share):
                break
            cluster = moved
        return cluster

    def gains(self, share: Tensor, centres: Tensor, size_weight: float) -> Tensor:
        """What merging each pair of clusters would add to `fit` (C, C), with the entropy's part weighted."""
        centres = torch.linalg.solve_triangular(self.within(share, centres), centres.T, upper=False).T
        joint, own = share[:, None] + share, share * share.log()
        spread = 0.5 * torch.log1p(share[:, None] * share / joint * kmeans.squared_distances(centres, centres))
        return size_weight * (joint * joint.log() - own[:, None] - own) - spread

    def merged(self, pieces: Tensor, n_clusters: int, size_weight: float, edge_weight: float) -> Iterator[Tensor]:
        """Ever coarser partitions, from `pieces` down to `n_clusters`. A round merges the best few of the pairs that
        prefer each other. A pair's worth is its gain in fit, and `edge_weight` times the edges that join it."""
        share = shares(pieces)
        sums, links = kmeans.means(self.white, pieces) * share[:, None], self.graph.between(pieces, len(share))
        yield pieces
        while len(share) > n_clusters:
            worth = self.gains(share, sums / share[:, None], size_weight) + 2 * edge_weight * links
            new = merge_best(worth, math.ceil(MERGED_SHARE * (len(share) - n_clusters)))
            share, sums = kmeans.totals(share, new), kmeans.totals(sums, new)
            links = kmeans.totals(kmeans.totals(links, new).T, new)
            pieces = new[pieces]
            yield pieces


def merge_best(worth: Tensor, most: int) -> Tensor:
    """Each cluster's new number (C,), after merging at most so many pairs, by their `worth` (C, C)."""
    worth = torch.maximum(worth, worth.T).fill_diagonal_(-math.inf)
    best, partner = worth.max(1)
    new = torch.arange(len(worth), device=worth.device)
    mutual = ((partner[partner] == new) & (partner < new)).nonzero()[:, 0]
    chosen = mutual[best[mutual].argsort(descending=True)[:most]]
    new[chosen] = partner[chosen]
    return kmeans.renumbered(new)
