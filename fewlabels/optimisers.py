"""Weight updates that never wait for the host: fused SGD, AdamW and Muon, loss scaling, clipping, and the EMA."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# torch.optim's own update rules. Its classes, which call these, would import the compiler: a second of every run.
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fewlabels import ranks

NAMES = ("sgd", "adamw", "muon")
MOMENTUM = 0.9
ADAM = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False)
NEWTON_SCHULZ, NEWTON_SCHULZ_ROUNDS = (3.4445, -4.7750, 2.0315), 5  # Jordan et al. 2024
SMALL_FILTER = 2**15  # weights. Below this, a CPU orthogonalises faster in fp32 than in bf16
ADAMW_UPDATE_SIZE = 0.2  # Muon's update is scaled to this, so that one rate serves both (Liu et al. 2025)

Rates = Sequence[tuple[nn.Module, float]]


def orthogonalise(gradient: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring a matrix's singular values near 1."""
    a, b, c = NEWTON_SCHULZ
    tall = gradient.shape[0] > gradient.shape[1]
    x = gradient.T if tall else gradient
    x = (x / (x.norm() + 1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Rules:
    """Each weight's update rule and state. To torch's GradScaler it is one optimiser, so an overflow in any gradient
    skips the update of all weights."""

    _step_supports_amp_scaling = True  # the scaler then sets `found_inf`, and does not read it on the host
    found_inf: Tensor | None = None

    def __init__(self, name: str, modules: Rates, decay: float, nesterov: bool, dtype: torch.dtype) -> None:
        self.nesterov, self.dtype = nesterov, dtype
        groups: dict[tuple[str, float, float], list[Tensor]] = {}
        for module, rate in modules:
            for p in filter(lambda p: p.requires_grad, module.parameters()):
                rule = "adamw" if name == "muon" and p.ndim != 4 else name
                groups.setdefault((rule, rate, decay if p.ndim > 1 else 0), []).append(p)
        self.param_groups: list[dict[str, Any]] = [
            {"rule": rule, "lr": rate, "weight_decay": weight_decay, "params": params}
            for (rule, rate, weight_decay), params in sorted(groups.items(), key=lambda group: group[0][0] == "muon")
        ]
        self.state = {p: self.first_state(p, group["rule"]) for group in self.param_groups for p in group["params"]}

    @staticmethod
    def first_state(p: Tensor, rule: str) -> dict[str, Tensor]:
        if rule == "adamw":
            return {"step": p.new_zeros(()), "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        return {"momentum_buffer": torch.zeros_like(p)}

    def orthogonal_gradient(self, gradient: Tensor, momentum: Tensor) -> None:
        """Muon: replace a filter's gradient by its Nesterov momentum, orthogonalised."""
        if self.found_inf is None:
            momentum.lerp_(gradient, 1 - MOMENTUM)
        else:  # an overflow must not reach the momentum either
            momentum.lerp_(gradient.nan_to_num_(0, 0, 0), (1 - MOMENTUM) * (self.found_inf == 0))
        matrix = gradient.lerp_(momentum, MOMENTUM).permute(0, 2, 3, 1)
        is_small = matrix.is_cpu and matrix.numel() < SMALL_FILTER
        update = orthogonalise(matrix.flatten(1), torch.float32 if is_small else self.dtype)
        matrix.copy_(update.unflatten(1, matrix.shape[1:])).mul_(ADAMW_UPDATE_SIZE * math.sqrt(max(update.shape)))

    @torch.no_grad()
    def step(self, lr_multiplier: Tensor | float) -> None:
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            gradients = [p.grad for p in params]
            state: Any = {key: [self.state[p][key] for p in params] for key in self.state[group["params"][0]]}
            common: Any = dict(lr=group["lr"] * lr_multiplier, weight_decay=group["weight_decay"])
            common |= dict(fused=True, found_inf=self.found_inf)
            if group["rule"] == "adamw":
                adamw(params, gradients, state["exp_avg"], state["exp_avg_sq"], [], state["step"], **common | ADAM)
                continue
            common |= dict(momentum=MOMENTUM, nesterov=self.nesterov, dampening=0, maximize=False)
            if group["rule"] == "muon":
                for gradient, momentum in zip(gradients, state["momentum_buffer"], strict=True):
                    self.orthogonal_gradient(gradient, momentum)
                common |= dict(momentum=0, nesterov=False)
            sgd(params, gradients, state["momentum_buffer"], **common)


class Optimiser:
    """Trains `modules`, each at its own rate. An update is `scaled(loss).backward()`, then `step()`.

    sgd has momentum 0.9. muon orthogonalises the momentum of convolutions and leaves the rest to AdamW. Biases and
    norms are not decayed. `dtype` is the precision of the forward pass.
    """

    def __init__(
        self,
        name: str,
        modules: Rates,
        decay: float = 0,
        clip: float = 0,
        nesterov: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.rules, self.clip, self.dtype = Rules(name, modules, decay, nesterov, dtype), clip, dtype
        self.parameters = list(self.rules.state)
        self.statistics = [b for module, _ in modules for b in module.buffers() if b.is_floating_point()]
        kind = "cuda" if any(p.is_cuda for p in self.parameters) else "cpu"
        self.scaler = torch.amp.GradScaler(kind, enabled=dtype == torch.float16)

    def scaled(self, loss: Tensor) -> Tensor:
        """In fp16, the loss made so large that small gradients do not vanish. Otherwise the loss itself."""
        return self.scaler.scale(loss)

    def step(self, lr_multiplier: Tensor | float = 1) -> None:
        """Clip the gradients, update the weights, and clear the gradients. Under torchrun, gradients and BatchNorm's
        statistics are averaged first, so all ranks stay equal."""
        if torch.compiler.is_compiling():  # the update is fused already
            return torch.compiler.disable(self.step)(lr_multiplier)
        rules: Any = self.rules
        ranks.average([p.grad for p in self.parameters if p.grad is not None] + self.statistics)
        self.scaler.unscale_(rules)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip)
        self.scaler.step(rules, lr_multiplier)
        self.scaler.update()
        for p in self.parameters:
            p.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": list(self.rules.state.values()), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["state"]:
            for ours, theirs in zip(self.rules.state.values(), saved["state"], strict=True):
                for name, tensor in ours.items():
                    tensor.copy_(theirs[name])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def averaged_tensors(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module, decay: Tensor) -> None:
    """average ← decay·average + (1 − decay)·model, for the weights and for BatchNorm's statistics."""
    ours = averaged_tensors(average)
    gaps = torch._foreach_sub(averaged_tensors(model), ours)
    torch._foreach_mul_(gaps, 1 - decay)
    torch._foreach_add_(ours, gaps)
