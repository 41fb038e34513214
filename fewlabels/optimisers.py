"""Weight updates that never wait for the host: fused SGD, AdamW and Muon, loss scaling, clipping, and the EMA."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import devices

NAMES = ("sgd", "adamw", "muon")
Rates = Sequence[tuple[nn.Module, float]]


def orthogonalise(gradient: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by Muon's five Newton–Schulz rounds (Jordan et al. 2024)."""
    tall = gradient.shape[0] > gradient.shape[1]
    x = gradient.T if tall else gradient
    x = (x / (x.norm() + 1e-7)).to(devices.half_precision(x.device) or x.dtype)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Optimiser:
    """`optimiser(loss, scale)` is one update of `modules`, each at its own rate times `scale`, the schedule.

    sgd has momentum 0.9. muon orthogonalises the momentum of convolutions and leaves the rest to AdamW. Biases and
    norms are not decayed. Under torchrun, gradients and BatchNorm statistics are averaged, so all ranks stay equal.
    """

    def __init__(self, name: str, modules: Rates, decay: float, clip: float = 0, nesterov: bool = True) -> None:
        trained = [(p, rate) for module, rate in modules for p in module.parameters() if p.requires_grad]
        self.parameters, self.clip = [p for p, _ in trained], clip
        self.statistics = [b for module, _ in modules for b in module.buffers() if b.is_floating_point()]
        device = self.parameters[0].device
        groups: dict[tuple[bool, float, float], list[Tensor]] = {}
        for p, rate in trained:
            groups.setdefault((name == "muon" and p.ndim == 4, rate, decay * (p.ndim > 1)), []).append(p)
        # A rate is a tensor, so that a CUDA graph reads the new one at each replay.
        filters, rest = (
            [
                {"params": params, "peak": rate, "lr": torch.full((), rate, device=device), "weight_decay": weight}
                for (is_filter, rate, weight), params in groups.items()
                if is_filter == wanted
            ]
            for wanted in (True, False)
        )
        self.inner: list[torch.optim.Optimizer] = []
        if name == "sgd":
            self.inner.append(torch.optim.SGD(rest, momentum=0.9, nesterov=nesterov, fused=True))
            for p in self.parameters:  # torch leaves these uninitialised if the loss scaler skips the first step
                self.inner[0].state[p]["momentum_buffer"] = torch.zeros_like(p)
        else:
            self.inner.append(torch.optim.AdamW(rest, fused=True, capturable=device.type == "cuda"))
        if filters:
            self.inner.append(torch.optim.SGD(filters, fused=True))
        self.filters = [p for (is_filter, *_), params in groups.items() if is_filter for p in params]
        self.momenta = [torch.zeros_like(p) for p in self.filters]
        self.scaler = torch.amp.GradScaler(enabled=devices.half_precision(device) == torch.float16)

    def __call__(self, loss: Tensor, scale: Tensor | float = 1) -> None:
        self.scaler.scale(loss).backward()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        devices.average(gradients + self.statistics)
        for optimiser in self.inner:
            self.scaler.unscale_(optimiser)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip)
        for p, momentum in zip(self.filters, self.momenta, strict=True):
            assert p.grad is not None
            gradient = p.grad.nan_to_num_(0, 0, 0)  # fp16 may overflow; the scaler then skips this step
            matrix = gradient.lerp_(momentum.lerp_(gradient, 0.1), 0.9).permute(0, 2, 3, 1)
            update = orthogonalise(matrix.flatten(1))
            # The factor makes the update as large as AdamW's, so one rate serves both (Liu et al. 2025).
            matrix.copy_(update.unflatten(1, matrix.shape[1:])).mul_(0.2 * math.sqrt(max(update.shape)))
        for optimiser in self.inner:
            for group in optimiser.param_groups:
                group["lr"].fill_(group["peak"]).mul_(scale)
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        inner = [optimiser.state_dict()["state"] for optimiser in self.inner]
        return {"inner": inner, "momenta": self.momenta, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimiser, saved in zip(self.inner, state["inner"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})  # the groups stay this device's
        for momentum, saved in zip(self.momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module, decay: Tensor) -> None:
    """average ← decay·average + (1 − decay)·model, for the weights and for BatchNorm's statistics."""
    ours, theirs = ([t for t in (*m.parameters(), *m.buffers()) if t.is_floating_point()] for m in (average, model))
    gaps = torch._foreach_sub(theirs, ours)
    torch._foreach_mul_(gaps, 1 - decay)
    torch._foreach_add_(ours, gaps)
