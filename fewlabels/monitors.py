"""What the methods log and warn of as they train. Nothing here steers them."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features import neighbours
from fewlabels.messages import say

COLLAPSE = 0.95  # the share of the images in one cluster that counts as a collapse
VOTERS, VOTE_TEMPERATURE, ASKED_SHARE = 20, 0.1, 0.2  # of the nearest-neighbour monitor

Row = dict[str, float | None]


def count_guesses(name: str, guess: Tensor, mask: Tensor, hidden_y: Tensor) -> dict[str, Tensor]:
    """The shares of a batch's guesses (B,) that were used, of those that can be checked too, and that were wrong."""
    checked = mask & (hidden_y >= 0)
    shares = torch.stack([mask, checked, checked & (guess != hidden_y)]).float().mean(1)
    return dict(zip((f"mask_{name}", f"checked_{name}", f"wrong_{name}"), shares, strict=True))


def with_error_rates(means: dict[str, float], names: Iterable[str]) -> Row:
    """A step's mean statistics, with `count_guesses`'s last two as one rate."""
    row: Row = dict(means)
    rates: Row = {}
    for name in names:
        checked, wrong = row.pop(f"checked_{name}", None), row.pop(f"wrong_{name}", None)
        rates[f"mask_{name}"] = row.pop(f"mask_{name}", None)
        rates[f"pseudo_error_{name}"] = (wrong or 0) / checked if checked else None
    return row | rates


def accuracy(logits: Tensor, y: Tensor, top: int = 1) -> float | None:
    """How often the label (N,) is among the `top` largest logits (N, C). None without images."""
    if not len(y):
        return None
    hits = logits.topk(min(top, logits.shape[1])).indices == y[:, None].to(logits.device)
    return hits.any(1).float().mean().item()


def knn_accuracy(features: Tensor, y: Tensor, n_train: int) -> float | None:
    """A weighted vote of the nearest labelled training images, scored on the test images. Without labelled test
    images, a random fifth of the labelled images serves."""
    rows = (y >= 0).nonzero()[:, 0]
    is_test = rows >= n_train
    if not is_test.any():
        is_test[neighbours.sample_rows(len(rows), int(ASKED_SHARE * len(rows)), rows.device)] = True
    if is_test.all() or not is_test.any():
        return None
    z, voters, asked = F.normalize(features), rows[~is_test], rows[is_test]
    similarity, index = (t.cpu() for t in neighbours.nearest(z[asked], z[voters], min(VOTERS, len(voters))))
    weights = (similarity / VOTE_TEMPERATURE).exp()
    votes = torch.zeros(len(asked), int(y.max()) + 1).scatter_add(1, y[voters][index], weights)
    return accuracy(votes, y[asked])


def cluster_health(cluster: Tensor, before: Tensor, near: Tensor, selected: Tensor, start_sizes: Tensor) -> Row:
    """How a clustering (N,) is going, by signs that need no labels. `before` is -1 in the first epoch."""
    sizes, is_first = cluster.bincount(minlength=len(start_sizes)), bool(before[0] < 0)
    cause = "the encoder hardly tells the images apart"
    if not is_first and start_sizes.max() <= COLLAPSE * start_sizes.sum():  # the start was sound
        cause = "the rates may be too high (--lr, --encoder-lr)"
    empty = (sizes == 0).nonzero()[:, 0].tolist()
    if sizes.max() > COLLAPSE * len(cluster):
        say(f"warning: collapse: one cluster holds {sizes.max() / len(cluster):.0%} of the images; {cause}")
    elif empty:
        say(f"warning: clusters {empty} are empty; there may be fewer groups than --n-clusters, or {cause}")
    if not selected.any():
        say("warning: no image is confident enough to be selected; try fewer --n-clusters, or a larger --alpha")
    return {
        "selected": selected.float().mean().item(),
        "smallest_cluster": int(sizes.min()),
        "largest_cluster": int(sizes.max()),
        "neighbour_agreement": (cluster[near] == cluster[:, None]).float().mean().item(),
        "changed": None if is_first else (cluster != before).float().mean().item(),
    }
