"""How the learning rate and the EMA's decay change over a semi-supervised run."""

import math

from torch import Tensor

NAMES = ("cosine", "constant", "linear")
WARM_UP, FIRST_SHARE = 0.05, 0.1  # the linear schedule rises for this share of the run, from this share of the rate
EMA_WARM_UP = 10


def lr_share(schedule: str, progress: float) -> float:
    """The share of --lr at step s of S, `progress` = s/S. FixMatch's cosine; or up, and then straight down to 0."""
    if schedule == "cosine":
        return math.cos(7 * math.pi * progress / 16)
    if schedule == "linear":
        return min(FIRST_SHARE + (1 - FIRST_SHARE) * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
    return 1.0


def ema_decay(step: Tensor, highest: float) -> Tensor:
    """It starts low: at 0.999 throughout, the EMA of a short run would remain mostly random weights."""
    return ((1 + step) / (EMA_WARM_UP + step)).clamp(max=highest)
