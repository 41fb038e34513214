"""How CDC (Jia et al. 2025) starts a head without labels: each layer's weights are k-means centres of its input."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabels.features import kmeans, neighbours
from fewlabels.messages import Progress
from fewlabels.optimisers import Optimiser

STEPS, LR, DECAY, COSINE_SCALE = 2000, 0.1, 1e-4, 5


def spread_apart(centres: Tensor) -> Tensor:
    """Turn centres (K, D) into a layer's weights, so that each centre wakes its own unit and no other."""
    trained = nn.ParameterList([centres.clone(), centres.clone()])
    inputs, weights = trained
    optimiser = Optimiser("sgd", [(trained, LR)], DECAY, nesterov=False)
    own = torch.arange(len(centres), device=centres.device)
    progress = Progress("start", 0, STEPS)
    for step in range(STEPS):
        cosines = F.normalize(inputs.relu()) @ F.normalize(weights).T
        F.cross_entropy(COSINE_SCALE * cosines, own).backward()
        optimiser.step(0.5 + 0.5 * math.cos(math.pi * step / STEPS))
        progress.show(step + 1)
    return weights.detach()


def fitted(head: nn.Sequential, z: Tensor) -> nn.Sequential:
    """`head`, with its linear layers and its BatchNorm's statistics set from the features z (N, D)."""
    x = neighbours.sample(z)
    for layer in head.to(z.device).requires_grad_(False).eval():
        if isinstance(layer, nn.Linear):
            standardised = F.normalize(x - x.mean(1, keepdim=True))
            layer.weight.copy_(spread_apart(kmeans.centres(standardised, layer.out_features)))
            layer.bias.zero_()
        elif isinstance(layer, nn.BatchNorm1d):
            layer.load_state_dict(layer.state_dict() | {"running_mean": x.mean(0), "running_var": x.var(0)})
        x = layer(x)
    return head
