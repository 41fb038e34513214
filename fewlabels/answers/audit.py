"""What a checked random sample says about all of a model's answers. Arrays in, numbers out.

The promise is Learn then Test (Angelopoulos et al. 2021): each threshold of confidence is a hypothesis, tested with
the exact binomial tail, in an order that is fixed before any label is seen.
"""

import math

import numpy as np

RISK = 0.05  # the chance that a statement made here is false
THRESHOLDS = 40  # evenly spaced in the share of the answers that they cover
STARTS = 2  # one would let a single confident mistake end the testing; many leave each too little of the risk
SPARE = 1.1  # a sample may hold fewer images above a threshold than expected
BISECTIONS = 40


def at_most(errors: int, n: int, rate: float) -> float:
    """The chance of so few errors among n answers, if each is wrong at this rate, 0 < rate < 1."""
    k = np.arange(errors + 1)
    log_choose = np.concatenate([[0], np.log((n - k[:-1]) / k[1:]).cumsum()])
    return float(np.exp(log_choose + k * math.log(rate) + (n - k) * math.log1p(-rate)).sum())


def highest_rate(errors: int, n: int, risk: float) -> float:
    """Clopper and Pearson's upper bound on the rate of errors."""
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if at_most(errors, n, middle) > risk else (low, middle)
    return high


def interval(right: np.ndarray) -> tuple[float, float]:
    """The exact 95% interval of the accuracy, from whether each answer of the sample is right (n,)."""
    hits, n = int(right.sum()), len(right)
    return 1 - highest_rate(n - hits, n, RISK / 2), highest_rate(hits, n, RISK / 2)


def fewest_checks(accuracy: float, risk: float = RISK) -> int:
    """So many answers, all right, are the least that can show this accuracy."""
    return math.ceil(math.log(risk) / math.log(accuracy))


def promise(everyone: np.ndarray, confidence: np.ndarray, right: np.ndarray, accuracy: float) -> float | None:
    """The lowest confidence from which the answers have this accuracy or more, or None if the sample shows none.

    `everyone` holds the confidence of all the answers (N,); `confidence` and `right` (n,) are a random sample of them.
    """
    shares = np.arange(1, THRESHOLDS + 1) / THRESHOLDS
    thresholds = np.quantile(everyone, 1 - shares, method="lower")
    # Testing starts where enough of the sample can be expected, and again part of the way from there to the end.
    enough = SPARE * fewest_checks(accuracy, RISK / STARTS)
    first = min(THRESHOLDS - 1, int(THRESHOLDS * enough / len(right)))
    starts = [first + start * (THRESHOLDS - first) // STARTS for start in range(STARTS)]
    best, risk = None, 0.0
    for place, threshold in enumerate(thresholds):
        risk += starts.count(place) * RISK / STARTS
        above = right[confidence >= threshold]
        if risk and at_most(int((~above).sum()), len(above), 1 - accuracy) <= risk:
            best = float(threshold)  # a test that passes hands its risk on (Wiens's fallback procedure)
        else:
            risk = 0
    return best
