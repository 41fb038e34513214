"""What labels say when they are left out in turn: which of them are wrong, and how accurate the answers are."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.features.first_guess import FOLDS

Z_95 = 1.96
SPARE_HITS = 1.5  # near 100%, the top of Wilson's interval is too low
SHARPNESSES = (0.2, 0.3, 0.45, 0.7, 1.0, 1.5, 2.2, 3.3, 5.0)  # tried as factors of the logits
ERROR_RATES = (0.002, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.3)
CLEAN_PRIOR = 10  # as if so many more labels had been seen to be right
RANDOM_SLIPS = 5  # as if each class had had so many more, to any other
FEWEST_TO_JUDGE = 3  # labels of a class. Of two that disagree, either may be the wrong one
FEWEST_DROPPED, LEAST_DROPPED_SHARE = 3, 0.04
MOST_DROPPED = 0.24  # of a class's labels


class Estimate(NamedTuple):
    accuracy: float
    low: float
    high: float


def wilson(hits: float, n: float) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre = (hits + Z_95**2 / 2) / (n + Z_95**2)
    reach = Z_95 * math.sqrt(max(0, hits * (n - hits)) / n + Z_95**2 / 4) / (n + Z_95**2)
    return max(0, centre - reach), min(1, centre + reach)


def estimate(guess: Tensor, y: Tensor, shares: Tensor) -> Estimate:
    """The accuracy on a folder whose classes have these shares (C,), from held-out guesses (L,) of the labels y.

    People label about as many of each class, so each label stands for its class's share. Uneven weights leave fewer
    labels' worth of evidence (Kish's effective sample size), and the interval is as wide as that.

    The guesses were made with fewer labels than the model has: half, if a class has two. The error falls about in
    proportion, so the estimate and the interval's top allow for that. Its bottom does not.
    """
    counts = y.bincount()[y]
    weights = (shares.double() + 1e-9)[y] / counts
    weights /= weights.sum()
    n = float(1 / weights.square().sum())
    hits = n * float(weights[guess == y].sum())
    labels_used = float(weights @ (1 - 1 / counts.clamp(max=FOLDS).double()))

    def with_all_labels(accuracy: float) -> float:
        return 1 - (1 - accuracy) * labels_used

    top = wilson(min(n, hits + SPARE_HITS), n)[1]
    return Estimate(with_all_labels(hits / n), wilson(hits, n)[0], with_all_labels(top))


def slips(guess: Tensor, y: Tensor, n_classes: int) -> Tensor:
    """For each label (L,), the chance (L, C) that a mistake on an image of each class would give that label. People
    make the same mistake often, so this is read from the other labels that differ from their guesses (L,)."""
    differs = (guess != y).float()
    counts = torch.zeros(n_classes, n_classes).index_put((y, guess), differs, accumulate=True)
    own = F.one_hot(guess, n_classes) * differs[:, None]
    chances = (counts[y] - own + RANDOM_SLIPS / (n_classes - 1)) / (counts.sum(0) - own + RANDOM_SLIPS)
    return chances.scatter(1, y[:, None], 0)


def chance_wrong(logits: Tensor, y: Tensor) -> Tensor:
    """For each label (L,), the chance that it is wrong, from logits (L, C) that did not see it.

    A label is the true class or, at some rate, a slip. That rate and the logits' sharpness are those that explain the
    labels best, so clean labels raise few alarms.
    """
    slip = slips(logits.argmax(1), y, logits.shape[1])
    own, slipped = [], []
    for sharpness in SHARPNESSES:
        p = (sharpness * logits).softmax(1)
        own.append(p.gather(1, y[:, None])[:, 0])
        slipped.append((p * slip).sum(1))
    rate = torch.tensor(ERROR_RATES)[:, None, None]
    wrong = rate * torch.stack(slipped)  # (rates, sharpnesses, L)
    either = wrong + (1 - rate) * torch.stack(own)
    likelihood = either.log().sum(2) + CLEAN_PRIOR * (1 - rate[:, :, 0]).log()
    weights = likelihood.flatten().softmax(0)
    return weights @ (wrong / either).flatten(0, 1)


def suspects(logits: Tensor, y: Tensor, least_chance: float) -> Tensor:
    """Which labels (L,) have at least this chance of being wrong."""
    if not len(y):
        return torch.zeros(0, dtype=torch.bool)
    return (chance_wrong(logits, y) > least_chance) & (logits.argmax(1) != y) & (y.bincount()[y] >= FEWEST_TO_JUDGE)


def trusted(y: Tensor, suspect: Tensor) -> Tensor:
    """Which labels (L,) to train on. A few suspects are more often hard examples than mistakes, and do little harm if
    not, so they stay. So do those of a class with many, which the features do not show well."""
    if suspect.sum() < max(FEWEST_DROPPED, LEAST_DROPPED_SHARE * len(y)):
        return torch.ones_like(suspect)
    share = y.bincount(suspect.float()) / y.bincount().clamp(min=1)
    return ~suspect | (share[y] > MOST_DROPPED)
