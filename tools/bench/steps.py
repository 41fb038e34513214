"""Each script's step, ready to time, and its floor."""

import contextlib
import copy
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import moco
import pec_cdc
import promatch
import randaugment
from bench.baselines import CLASSES
from bench.clocks import in_turns, warm
from bench.common import SCRIPTS, Call, Times, settings
from bench.synthetic import images_for
from fewlabels import devices
from fewlabels.features import pretrained
from fewlabels.features.encoder import Encoder
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Trunk

LR_SHARE, STEP = 0.1, 100  # somewhere early in a run


def our_step(device: torch.device, line: str) -> tuple[Call, torch.nn.Module]:
    """The step of the script that this command line starts, fed as its loop feeds it; and the model."""
    args, x = settings(line), torch.from_numpy(images_for(line)).permute(0, 3, 1, 2).to(device)
    rows, script = torch.arange(len(x), device=device), SCRIPTS[line.split()[0]]
    y, batches, views = rows % CLASSES, devices.batches(rows, args.batch, (0,)), script.image_views(args)
    encoder = pretrained.encoder_for(args, x.shape[1:]).run_on(device, args.precision)
    space = Projection(encoder.dim, args.pca) if script is pec_cdc and args.pca else None
    trunk = Trunk(encoder, space, (space or encoder).dim, pretrained=False)
    model: Any
    if script is promatch:
        model = devices.to_device(promatch.ProMatch(args, trunk, torch.nn.Linear(trunk.dim, CLASSES)), device)
        update = partial(promatch.update, args, model, promatch.make_optimiser(args, model.net), views)
        pairs = zip(batches, devices.batches(rows, args.unlabelled_batch, (1,)), strict=True)
        inputs: Iterator[Any] = ((x[i], y[i], x[j], y[j], STEP, LR_SHARE) for i, j in pairs)
    elif script is moco:
        model = devices.to_device(moco.MoCo(args, trunk), device)
        update = partial(moco.update, args, model, moco.make_optimiser(args, model, trunk.dtype), views)
        inputs = ((x[i], LR_SHARE, args.momentum) for i in batches)
    else:
        model = devices.to_device(pec_cdc.PECCDC(args.completed(n_clusters=CLASSES), trunk, len(x)), device)
        update = partial(pec_cdc.update, model, pec_cdc.make_optimisers(args, model)[0], views)
        inputs = ((x[i], y[i], LR_SHARE) for i in batches)
    step = devices.replayed(update, device, args.compile)

    def call() -> None:
        devices.seed(device, time.perf_counter_ns())
        step(*next(inputs))

    return call, model


def floor_of(device: torch.device, call: Call, model: torch.nn.Module) -> devices.Step:
    """Watch one step's passes through the backbones, and give a function that makes those passes and nothing else."""
    seen = []

    def watch(net: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        seen.append((net, inputs[0].detach().clone(), net.training, torch.is_grad_enabled()))

    encoders = [module for module in model.modules() if isinstance(module, Encoder)]
    with contextlib.ExitStack() as hooks:
        for encoder in encoders:
            hooks.enter_context(encoder.net.register_forward_pre_hook(watch))
        call()
    twins = {net: copy.deepcopy(net) for net in {net for net, *_ in seen}}
    passes = [(twins[net], x, training, learns) for net, x, training, learns in seen]

    def floor() -> dict[str, Tensor]:
        for net, x, training, learns in passes:
            with torch.set_grad_enabled(learns), devices.autocast(device, encoders[0].dtype):
                features = (net if net.training == training else net.train(training))(x)
            if features.requires_grad:
                features.backward(features.detach())
                net.zero_grad()
        return {"features": features.detach()}

    return floor


def step_and_floor(device: torch.device, line: str) -> Times:
    call, model = our_step(device, f"{line} --no-compile")
    floor = floor_of(device, call, model)
    floors = {"eager": floor, "graph": devices.replayed(floor, device)} if device.type == "cuda" else {"": floor}
    return in_turns(device, {"ours": call, **floors})


@cache
def compiled_step(device: torch.device, line: str) -> Call:
    return our_step(device, f"{line} --compile")[0]


def compile_step(device: torch.device, line: str) -> None:
    warm(device, compiled_step(device, line))


def our_view(device: torch.device, images: np.ndarray, name: str, n: int) -> Call:
    x = torch.from_numpy(images[:n]).permute(0, 3, 1, 2).to(device)
    view = partial(getattr(randaugment, name), flip=True, **({} if name == "strong" else {"min_area": 0.08}))
    return partial(devices.replayed(lambda x: {"view": view(x)}, device), x)
