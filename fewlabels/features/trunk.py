"""All that lies before a method's heads: the views of an image, and the trunk that encodes them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import randaugment
from fewlabels import devices, ranks
from fewlabels.features.encoder import Encoder


class Views(NamedTuple):
    """Each takes a batch of a task's x, and gives what its encoder takes."""

    weak: Callable[[Tensor], Tensor]
    strong: Callable[[Tensor], Tensor]
    labelled: Callable[[Tensor], Tensor] = randaugment.plain  # the weak view of an image whose label is known
    plain: Callable[[Tensor], Tensor] = randaugment.plain


class Trunk(nn.Module):
    """A view -> z (B, dim): the encoder, then the projection of its features, where each is there.

    With neither it passes its input on. That is the "encoder" that a script trains on a table of features.
    """

    def __init__(self, encoder: Encoder | None, space: nn.Module | None, dim: int, pretrained: bool = True) -> None:
        super().__init__()
        self.encoder, self.space = encoder, nn.Identity() if space is None else space
        self.dim, self.pretrained = dim, pretrained

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the forward pass."""
        return torch.float32 if self.encoder is None else self.encoder.dtype

    def forward(self, view: Tensor) -> Tensor:
        return self.space(view if self.encoder is None else self.encoder(view))

    def embed(self, x: Tensor, view: randaugment.View, device: torch.device) -> Tensor:
        """z (N, dim) of a view of each of x, in eval mode and without gradients. The ranks share the work."""
        if not len(x):
            return torch.zeros(0, self.dim, device=device)
        if self.encoder is None:
            return self.space(view(x.to(device)))
        encoder = self.encoder
        return devices.infer(self.space, ranks.shared(lambda part: encoder.embed(part, view), x), device)
