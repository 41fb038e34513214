"""Multinomial logistic regression, for the linear probe."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_STEPS, HISTORY = 200, 10
TOLERANCE = 1e-4  # of the mean loss's gradient, as scikit-learn has it
ROWS_FOR_COVARIANCE = 2048
RIDGE = 1.0  # added to the covariance: in directions that hardly vary, the penalty gives the curvature
SUFFICIENT_DECREASE, LEAST_LENGTH = 1e-4, 1e-6  # of the line search
LEAST_LOGIT = -60  # below the largest. Less would give numbers so small that they are slow to multiply


class Move(NamedTuple):
    step: np.ndarray  # of the weights
    change: np.ndarray  # of the gradient
    curvature: float  # their inner product


def fit(x: np.ndarray, y: np.ndarray, n_classes: int) -> np.ndarray:
    """The weights (C, D) that minimise the summed cross-entropy plus half their squared length. x (N, D) is float32 and
    standardised, but for a last column of 1, whose weights are the biases and carry no penalty.

    L-BFGS starts from the inverse covariance of x. That undoes the features' correlation, and saves many steps.
    """
    n, width = x.shape
    sample = x[np.random.default_rng(0).permutation(n)[:ROWS_FOR_COVARIANCE]]
    inverse = np.linalg.inv(sample.T @ sample / len(sample) + RIDGE * np.eye(width, dtype=np.float32))
    penalty = np.r_[np.full(width - 1, 1 / n), 0].astype(np.float32)
    truth, logits = (y, np.arange(n)), np.empty((n_classes, n), np.float32)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        np.matmul(weights, x.T, out=logits)
        right = np.subtract(logits, logits.max(0), out=logits)[truth]
        total = np.exp(np.maximum(logits, LEAST_LOGIT, out=logits), out=logits).sum(0)
        loss = np.mean(np.log(total) - right, dtype=np.float64) + np.vdot(penalty * weights, weights) / 2
        errors = np.multiply(logits, 1 / total, out=logits)
        errors[truth] -= 1
        return float(loss), errors @ x / n + penalty * weights

    weights, moves = np.zeros((n_classes, width), np.float32), deque[Move](maxlen=HISTORY)
    loss, gradient = loss_and_gradient(weights)
    scale = n_classes / 2  # at the start, the loss curves by about 1 / C
    for _ in range(MOST_STEPS):
        if np.abs(gradient).max() <= TOLERANCE:
            break
        step, length = -newton_guess(gradient, moves, inverse, scale), 1.0
        while True:
            new_loss, new_gradient = loss_and_gradient(weights + length * step)
            if new_loss <= loss + SUFFICIENT_DECREASE * length * np.vdot(gradient, step):
                break
            length /= 2
            if length < LEAST_LENGTH:  # rounding hides any further gain
                return weights
        step, change = length * step, new_gradient - gradient
        weights, loss, gradient = weights + step, new_loss, new_gradient
        if (curvature := float(np.vdot(step, change))) > 0:
            moves.append(Move(step, change, curvature))
            scale = curvature / float(np.vdot(change, change @ inverse))
    return weights


def newton_guess(gradient: np.ndarray, moves: Sequence[Move], inverse: np.ndarray, scale: float) -> np.ndarray:
    """L-BFGS's two loops: the gradient times the inverse Hessian that the last moves suggest."""
    result, shares = gradient.copy(), []
    for move in reversed(moves):
        shares.append(float(np.vdot(move.step, result)) / move.curvature)
        result -= shares[-1] * move.change
    result = scale * result @ inverse
    for move in moves:
        result += (shares.pop() - float(np.vdot(move.change, result)) / move.curvature) * move.step
    return result
