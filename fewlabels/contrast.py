"""A loss that needs no labels, for short runs from scratch. It is in neither paper; our presets add it to both methods.

Early in a run most pseudo-labels are wrong or missing, and teach the encoder little. Telling which two views show the
same image (SimCLR, Chen et al. 2020) teaches from the first step, and uses passes that the methods make anyway.
Shapes: B images in a batch, D features, C classes or clusters.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabels import devices

HIDDEN, OUTPUTS = 256, 64
TEMPERATURE = 0.2
PARDON = 8  # nats: how much less two images repel if they are surely of one class


class Contrast(nn.Module):
    """The projector, and the loss on its outputs."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        hidden = nn.Linear(dim, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU()
        self.projector = nn.Sequential(*hidden, nn.Linear(HIDDEN, OUTPUTS))

    def space(self, z: Tensor) -> Tensor:
        """Features (N, D) as centred unit vectors of the hidden layer, where kinds lie further apart than in z."""
        hidden = devices.infer(self.projector[:-1], z, z.device)
        return F.normalize(hidden - hidden.mean(0))

    def forward(self, weak: Tensor, strong: Tensor, p: Tensor, trust: Tensor | float) -> Tensor:
        """Each view's features (B, D) must pick their twin from among the other view's. Images that the guesses p
        (B, C) put in one class are pushed apart less, as far as those are trusted (0 to 1)."""
        a, b = F.normalize(self.projector(torch.cat([weak, strong]))).chunk(2)
        twins = torch.arange(len(a), device=a.device)
        same_class = p @ p.T * (twins[:, None] != twins)
        logits = a @ b.T / TEMPERATURE - PARDON * trust * same_class
        return (F.cross_entropy(logits, twins) + F.cross_entropy(logits.T, twins)) / 2
