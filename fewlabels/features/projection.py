"""The space in which a method sees an encoder's features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabels.features.neighbours import sample

SPARE_DIRECTIONS, POWER_ROUNDS = 32, 3


def principal_directions(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest variances (k,) of the rows of x (N, D), largest first, and their directions (D, k).

    They are sought in a random subspace that a few rounds have turned toward them (Halko et al. 2011).
    """
    width = min(x.shape[1], k + SPARE_DIRECTIONS)
    basis = torch.randn(x.shape[1], width, generator=torch.Generator().manual_seed(0)).to(x.device)
    for _ in range(POWER_ROUNDS):
        basis = torch.linalg.qr(x.T @ (x @ basis))[0]
    inside = x @ basis
    variance, rotation = torch.linalg.eigh(inside.T @ inside / len(x))
    return variance.flip(0)[:k], basis @ rotation.flip(1)[:, :k]


class Projection(nn.Module):
    """Centres and scales features, keeps `dim` principal directions, and gives every row the length √dim."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    gain: Tensor

    def __init__(self, inputs: int, dim: int = 128) -> None:
        super().__init__()
        self.dim = min(inputs, dim)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.register_buffer("directions", torch.eye(inputs, self.dim))
        self.register_buffer("gain", torch.ones(self.dim))

    def fit(self, features: Tensor, emphasis: Tensor | None = None, whitening: float = 0) -> None:
        """Standardise each feature to its `emphasis`. Then keep the `dim` principal directions, each divided by its
        standard deviation to the power `whitening`."""
        x = sample(features).to(self.mean.device)
        self.mean.copy_(x.mean(0))
        spread = (x - self.mean).square().mean(0).sqrt()
        scale = 1 / spread.clamp(min=spread.mean() / 2 + 1e-12)  # a feature that hardly varies stays small
        if emphasis is not None:
            scale *= emphasis.to(x.device)
        self.scale.copy_(scale / (scale * spread).norm().clamp(min=1e-6))  # a row's mean square length becomes 1
        x = F.normalize((x - self.mean) * self.scale)
        variance, directions = principal_directions(x, self.dim)
        variance = variance.clamp(min=1e-4 * variance[0] + 1e-12)  # few images span few directions
        self.directions.copy_(directions)
        self.gain.copy_(variance ** (-whitening / 2))

    def components(self, features: Tensor) -> Tensor:
        """(N, D) -> (N, dim), before the rows get one length."""
        return (features - self.mean) * self.scale @ self.directions * self.gain

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.components(features)) * self.dim**0.5
