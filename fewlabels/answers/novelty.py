"""How unlike the run's own images an image is: the distance to its nearest ones, over the usual such distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels import devices
from fewlabels.answers.models import Fitted
from fewlabels.features import copies, neighbours

NEIGHBOURS = 5
BANK = 8192  # images that the model keeps to compare with
LOCALNESS = 0.25  # how far a distance is judged against its neighbourhood's own: some kinds vary more than others


class Novelty(Fitted):
    """Features (B, D) -> (B,). An image in the bank is measured as if it were not, so new and old compare."""

    emphasis: Tensor  # (D,)
    centre: Tensor  # (D,) of the bank, which holds the small offsets from it
    bank: Tensor  # (M, D) in fp16
    lengths: Tensor  # (M,) their squared lengths
    spacing: Tensor  # (M,) the usual distance around each, over the median image's
    same: Tensor  # the distance within which an image is one in the bank
    typical: Tensor

    def distances(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The squared distances (B, k) to the nearest other images, and their rows in the bank."""
        offsets = F.normalize(features * self.emphasis) - self.centre
        k = max(1, min(NEIGHBOURS, (self.bank.shape[0] - 1) // 3))
        partial = torch.addmm(self.lengths, offsets, self.bank.float().T, alpha=-2)
        partial, rows = partial.topk(k + 1, largest=False)
        distance = (partial + offsets.square().sum(1, keepdim=True)).clamp(min=0)
        is_known = distance[:, :1] <= self.same
        return torch.where(is_known, distance[:, 1:], distance[:, :-1]), torch.where(
            is_known, rows[:, 1:], rows[:, :-1]
        )

    def relative(self, distance: Tensor, rows: Tensor) -> Tensor:
        return distance.mean(1) / self.spacing[rows].mean(1) ** LOCALNESS / self.typical

    def forward(self, features: Tensor) -> Tensor:
        return self.relative(*self.distances(features))


@torch.no_grad()
def fit(features: Tensor, emphasis: Tensor | None, device: torch.device) -> Novelty:
    """From the features (N, D) of distinct images."""
    features = neighbours.sample(features, BANK).to(device)
    if len(features) == 1:
        features = features.expand(2, -1)
    emphasis = torch.ones_like(features[0]) if emphasis is None else emphasis.to(device)
    points = copies.directions(features, emphasis)
    bank = (points - points.mean(0)).half()
    one = torch.ones((), device=device)
    model = Novelty(
        emphasis=emphasis,
        centre=points.mean(0),
        bank=bank,
        lengths=bank.float().square().sum(1),
        spacing=one.expand(len(bank)),
        same=one * torch.inf,  # for now: every image that is measured here is in the bank
        typical=one,
    )
    chunks = features.split(devices.chunk_rows(BANK, device))
    distance, rows = (torch.cat(parts) for parts in zip(*map(model.distances, chunks), strict=True))
    usual = distance.mean(1).median().clamp(min=1e-12)
    model.same = copies.COPY_DISTANCE * usual
    model.spacing = (distance.mean(1) / usual).clamp(min=copies.COPY_DISTANCE)
    model.typical = model.relative(distance, rows).median().clamp(min=1e-12)
    return model
