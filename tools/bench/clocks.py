"""Ways to time a call."""

import gc
import math
import resource
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from bench import baselines
from bench.common import Call, Time, Times, options
from bench.workers import alone
from fewlabels import devices


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def stretch(device: torch.device, call: Call, repeats: int = 1) -> float:
    start = clock(device)
    for _ in range(repeats):
        call()
    return (clock(device) - start) / repeats


def warm(device: torch.device, call: Call) -> float:
    """Get past the first call and, on a GPU, a graph's capture in the third. Gives a rough time."""
    for _ in range(3 * (device.type == "cuda")):
        call()
    rough = stretch(device, call)
    return stretch(device, call) if rough < options.seconds / 2 else rough


def in_turns(device: torch.device, calls: dict[str, Call]) -> Times:
    """Each call's mean time. They alternate, so that a change in the machine's load falls on all."""
    repeats = {name: max(1, round(options.seconds / 2 / warm(device, call))) for name, call in calls.items()}
    rounds = [{name: stretch(device, call, repeats[name]) for name, call in calls.items()} for _ in range(2)]
    return {name: Time(sum(times[name] for times in rounds) / 2) for name in calls}


def repeated(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    return in_turns(device, {"": make(device, *arguments)})


def twice(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    return {"": Time(stretch(device, make(device, *arguments), 2))}


def with_memory(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    """The time of one call or, if that is short, the mean of some more; and the process's peak memory."""
    call = make(device, *arguments)
    seconds = stretch(device, call)
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device.type == "cuda":
        memory += f" + {torch.cuda.max_memory_allocated(device) / 1e9:.2f} on the GPU"
    if seconds < 2 * options.seconds:
        seconds = stretch(device, call, math.ceil(options.seconds / 2 / seconds))
    return {"": Time(seconds, memory)}


def peak(device: str, tuned: bool, make: Callable[..., Call], *arguments: Any) -> Callable[[], Times]:
    """A measurement in a process of its own. An argument that is a `partial` is a file to write first."""

    def measure() -> Times:
        given = [value() if isinstance(value, partial) else value for value in arguments]
        return alone(device, tuned, with_memory, make, *given)

    return cache(measure)


def fed(device: torch.device, make: Callable[..., baselines.Recipe], *arguments: Any) -> Times:
    """A recipe's time for a step, fed by a DataLoader, in fp32 and, where 16 bits are fast, also with autocast.

    Workers deliver in waves of a batch each. The clock runs from the first batch of a new iterator, when nothing is
    stored up, to the first of a later wave, so neither starting the workers nor prefetching counts.
    """
    recipe, half, times = make(device, *arguments), devices.dtype_for("auto", device), {}
    loader, first = baselines.loader(recipe, options.workers, device), recipe.draw()

    def train(batch: list[Tensor], dtype: torch.dtype | None) -> None:
        amp = partial(torch.autocast, device.type, dtype, enabled=dtype is not None)
        recipe.train([tensor.to(device, non_blocking=True) for tensor in batch], amp)

    has_network = make is not baselines.augmentation
    for name, dtype in (
        {"fp32": None, "autocast": half} if half != torch.float32 and has_network else {"": None}
    ).items():
        train(first, dtype)  # cuDNN picks its kernels, and the optimiser makes its state
        gc.collect()
        batches = iter(loader)
        batch, start, done = next(batches), clock(device), 0
        while not done or done % options.workers or time.perf_counter() - start < options.seconds:
            train(batch, dtype)
            batch, done = next(batches), done + 1
        times[name] = Time((clock(device) - start) / done)
    return times
