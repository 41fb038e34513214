"""Runs that earlier releases wrote: their config and checkpoint in today's form, and their own kind of novelty.

An upgraded run has `first_format`, and keeps the answers that it gave then.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fewlabels.features import neighbours

HEAD_TENSORS = 6  # the weights and biases of PEC-CDC's head, which lead its optimiser's state


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Name what format 1 did without being told."""
    if config["format"] > 1:
        return config
    added: dict[str, Any] = {"first_format": 1, "precision": "gpu-only", "reading": None}
    frozen = config.get("freeze", False)
    if config["script"] == "pec_cdc":
        added |= {"pca": 128, "teacher_width": 512, "student_width": 32, "pec_outputs": 64}
        added |= {"min_steps": 20 if frozen else 1, "refresh_norms": False}
    return config | added | {"format": 2}


def under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}


def renamed(state: dict[str, Tensor], prefixes: dict[str, str | None]) -> dict[str, Tensor]:
    """Replace the start of each name by the first of `prefixes` that fits. None drops the tensor."""
    result = {}
    for name, tensor in state.items():
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        if (new := prefixes.get(old, "")) is not None:
            result[new + name.removeprefix(old)] = tensor
    return result


def upgrade_optimiser(old: dict[str, Any], dropped: int = 0) -> dict[str, Any]:
    """Format 1 kept torch's state by position, and none before the first step. The first `dropped` weights are gone."""
    state = [entry for position, entry in sorted(old["inner"][0].items()) if position >= dropped]
    if state:
        state += [{"momentum_buffer": momentum} for momentum in old["momenta"]]
    return {"state": state, "scaler": old["scaler"]}


def upgrade_promatch(old: dict[str, Any]) -> dict[str, Any]:
    prefixes = {"frozen.": None, "net.encoder.": "net.encoder.encoder.", "ema.encoder.": "ema.encoder.encoder."}
    return {"model": renamed(old["model"], prefixes), "space": under("frozen.whiten.", old["model"])}


def upgrade_pec_cdc(old: dict[str, Any]) -> dict[str, Any]:
    frozen, variant, state = old["config"]["freeze"], old["config"]["variant"], old["model"]
    has_head, has_calibration = variant != "pec-clu-cdc", variant in ("cdc", "pec-clu-cdc")
    prefixes = {
        "encoder.": None if frozen else "encoder.encoder.",
        "whiten.": None if frozen else "encoder.space.",
        "head.": "head." if has_head else None,
        "calibration.": "calibration." if has_calibration else None,
        "alpha": "pec.alpha",
        "pec.centre": "pec.output_mean",
        "pec.scale": "pec.output_std",
        "typical_error": None,
    }
    unscaled = {"pec.input_mean": torch.zeros(state["pec.w1"].shape[1]), "pec.input_std": torch.ones(())}
    optimisers = [upgrade_optimiser(old["optimisers"][0], 0 if has_head else HEAD_TENSORS)]
    if has_calibration:
        optimisers.append(upgrade_optimiser(old["optimisers"][1]))
    return {
        "config": upgrade_config(old["config"]) | {"n_images": len(state["assigned"])},
        "model": renamed(state, prefixes) | unscaled,
        "space": under("whiten.", state),
        "fitted": {"novelty": {"typical": state["typical_error"]}},
        "optimisers": optimisers,
    }


def upgrade_checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    if old["format"] > 1:
        return old
    new = old | {"format": 2, "config": upgrade_config(old["config"]), "reading": None, "space": {}, "fitted": {}}
    new["optimisers"] = [upgrade_optimiser(optimiser) for optimiser in old["optimisers"]]
    if old["script"] == "promatch":
        new |= upgrade_promatch(old)
    if old["script"] == "pec_cdc":
        new |= upgrade_pec_cdc(old)
    if old["script"] == "moco":
        new["model"] = renamed(old["model"], {"query.0.": "query.0.encoder.", "key.0.": "key.0.encoder."})
    return new


class ErrorNovelty(nn.Module):
    """Format 1's novelty: the best student's error, plus what the projection drops, over the median image's."""

    typical: Tensor

    def __init__(self, space: Any, students: Any, typical: Tensor) -> None:
        super().__init__()
        self.space, self.students = space, students
        self.register_buffer("typical", typical)

    def forward(self, features: Tensor) -> Tensor:
        x = (features - self.space.mean) * self.space.scale
        dropped = (x - x @ self.space.directions @ self.space.directions.T).square().sum(1)
        errors = self.students.errors(self.space(features))
        return (errors.amin(1) / self.students.output_mean.shape[0] + dropped) / self.typical

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        scores = [self(part.to(self.typical.device)) for part in neighbours.sample(features, 5000).split(256)]
        self.typical.mul_(torch.cat(scores).median()).clamp_(min=1e-12)
