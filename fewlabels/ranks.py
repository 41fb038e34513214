"""torchrun: how several processes share one run. With one process, all of this does nothing."""

import atexit
import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fewlabels.messages import BadInput

Result = TypeVar("Result")
PATIENCE = timedelta(days=7)  # for one rank's work alone, such as decoding a folder. NCCL would wait 10 minutes


def join(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    atexit.unregister(dist.destroy_process_group)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        waiting_room()


@functools.cache
def waiting_room() -> Any:
    """A second process group, on the CPU, in which ranks wait for long work."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def leave() -> None:
    """End a run that went well. A rank that fails never comes here: closing the group would wait for the others."""
    if world_size() > 1:
        dist.barrier(waiting_room())
        atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def check_batches(*sizes: int) -> None:
    """Batch sizes are global, so each rank takes an equal share."""
    for size in sizes:
        if size % world_size():
            raise BadInput(f"a batch of {size} does not divide among {world_size()} processes")


def gather(x: Tensor) -> Tensor:
    """Every rank's rows, in the order of the ranks."""
    if world_size() == 1:
        return x
    parts = [x.new_empty(x.shape) for _ in range(world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def shared(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """function(x), for a function of each row alone. Each rank does a share, and gets the whole result."""
    if world_size() == 1:
        return function(x)
    share = -(-len(x) // world_size())
    firsts = [min(other * share, len(x) - share) for other in range(world_size())]  # the last shares may overlap
    mine = function(x[firsts[rank()] : firsts[rank()] + share])
    whole = mine.new_empty(len(x), *mine.shape[1:])
    for first, part in zip(firsts, gather(mine).split(share), strict=True):
        whole[first : first + share] = part
    return whole


@torch.no_grad()
def average(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one collective."""
    if world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / world_size()
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


@torch.no_grad()
def agree(module: nn.Module) -> None:
    """Give every rank the weights and buffers of rank 0."""
    if world_size() > 1:
        for tensor in module.state_dict().values():
            message = tensor.contiguous()
            dist.broadcast(message, 0)
            tensor.copy_(message)


def from_rank_zero(function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 alone, and give every rank its result."""
    message: list[Any] = [function() if rank() == 0 else None]
    if world_size() > 1:
        dist.broadcast_object_list(message, 0, waiting_room())
    return message[0]


def first_one_then_all(function: Callable[[], Result]) -> Result:
    """Call `function` on one rank of each machine, and then on the others, which find its work in the cache."""
    if world_size() == 1:
        return function()
    goes_first = os.environ.get("LOCAL_RANK", "0") == "0"
    if not goes_first:
        dist.barrier(waiting_room())
    result = function()
    if goes_first:
        dist.barrier(waiting_room())
    dist.barrier(waiting_room())
    return result
