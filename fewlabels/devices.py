"""Devices, mixed precision, compilation, CUDA graphs and torchrun: what makes a step fast, whatever the method."""

import atexit
import ctypes
import itertools
import math
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fewlabels.messages import BadInput

Step = Callable[..., dict[str, Tensor]]
Function = TypeVar("Function", bound=Callable[..., Any])
Module = TypeVar("Module", bound=nn.Module)


def is_gpu(name: str) -> bool:
    return torch.cuda.is_available() if name == "auto" else name != "cpu"


def start(name: str) -> torch.device:
    """Pick the device and, under torchrun, join the other ranks."""
    if name == "auto":
        name = "cuda" if is_gpu(name) else "cpu"
    kind, _, index = name.partition(":")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if name == "cpu":
        device = torch.device("cpu")
    elif kind == "cuda" and index.isdecimal() and int(index) < torch.cuda.device_count():
        device = torch.device("cuda", int(index))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        raise BadInput(f"--device {name} is not here: torch sees the cpu and {torch.cuda.device_count()} cuda devices")
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, which must then zero its pages again in the next step.
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def seed(device: torch.device, *keys: int) -> None:
    """Seed the random draws from whole numbers. A run does so at every step, so checkpoints need no random state."""
    value = hash(keys) % 2**63  # unlike a string's, this hash is the same in every process
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


# ---------------------------------------------------------------- precision and placement


def half_precision(device: torch.device) -> torch.dtype | None:
    """bf16 on cards that have it, fp16 on older ones. A CPU stays in fp32: most only emulate bf16."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.get_device_properties(device).major >= 8 else torch.float16


def autocast(device: torch.device) -> torch.autocast:
    dtype = half_precision(device)
    # No cache: weights first cast under no_grad would get no gradient from a later pass.
    return torch.autocast("cuda" if dtype else "cpu", dtype, enabled=dtype is not None, cache_enabled=False)


def to_device(module: Module, device: torch.device) -> Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def place(x: Tensor, device: torch.device) -> Tensor:
    """Keep the data on the device if it leaves half of the memory free. Otherwise batches stream from the host."""
    return x.to(device) if device.type == "cuda" and x.nbytes < torch.cuda.mem_get_info(device)[0] / 2 else x


# ---------------------------------------------------------------- the step


def compiled(function: Function, wanted: bool) -> Function:
    return torch.compile(function, dynamic=False) if wanted else function  # type: ignore[return-value]


def replayed(step: Step, device: torch.device) -> Step:
    """Feed `step` its tensors and numbers on the device and, on one GPU, replay it as a CUDA graph.

    A replay launches the step's hundreds of kernels with one call. It needs static shapes and no host reads.
    """
    inputs: list[Tensor] = []
    outputs: dict[str, Tensor] = {}
    graph, calls = torch.cuda.CUDAGraph() if device.type == "cuda" and world_size() == 1 else None, itertools.count()
    side = torch.cuda.Stream(device) if graph else None

    def on_device(value: Tensor | float) -> Tensor:
        return value.to(device) if isinstance(value, Tensor) else torch.full((), float(value), device=device)

    def call(*values: Tensor | float) -> dict[str, Tensor]:
        if graph is None or side is None:
            return step(*map(on_device, values))
        if not inputs:
            inputs.extend(on_device(value).clone() for value in values)
        for static, value in zip(inputs, values, strict=True):
            static.copy_(value) if isinstance(value, Tensor) else static.fill_(value)
        if next(calls) < 2:  # real steps, in which cuDNN picks its kernels and the optimiser makes its state
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = step(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            return result
        if not outputs:
            with torch.cuda.graph(graph, stream=side):
                outputs.update(step(*inputs))
        graph.replay()
        return outputs

    return call


def batches(rows: Tensor, size: int, key: tuple[int, ...], start: int = 0) -> Iterator[Tensor]:
    """Endless full batches of `rows`, shuffled for each pass: this rank's share, from batch number `start` on.

    The order depends on `key` alone, so a resumed run and every rank see the same one.
    """
    passes = math.ceil(256 * size / len(rows))  # shuffled together, to copy to the device only now and then
    per_block = passes * len(rows) // size
    for block in itertools.count(start // per_block):
        generator = torch.Generator().manual_seed(hash((*key, block)) % 2**63)
        order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(passes)])
        mine = rows[order[: per_block * size].to(rows.device)].view(per_block, world_size(), -1)[:, rank()]
        yield from mine[max(0, start - block * per_block) :]


@torch.no_grad()
def infer(function: Callable[[Tensor], Tensor], x: Tensor, device: torch.device, width: int = 1) -> Tensor:
    """function(x) in fp32, a chunk at a time. The ranks share the work, and each gets the whole result.

    Chunks are smaller for larger images, and by `width` for a function that works on that many copies of each row.
    """
    cost = width * (math.prod(x.shape[2:]) if x.ndim == 4 else 8)
    size = max(1, min(4096, (2**21 if device.type == "cuda" else 2**17) // cost))
    share = math.ceil(len(x) / world_size())
    first = min(rank() * share, len(x) - share)  # equal shares: the last ones may overlap
    result = None
    for start in range(0, share, size):
        chunk = function(x[first + start : first + min(start + size, share)].to(device))
        if result is None:
            result = torch.empty(share, *chunk.shape[1:], device=device)
        result[start : start + size] = chunk
    assert result is not None, "x is empty"
    if world_size() == 1:
        return result
    whole = result.new_empty(len(x), *result.shape[1:])
    for other, part in enumerate(gather(result).split(share)):
        whole.narrow(0, min(other * share, len(x) - share), share).copy_(part)
    return whole


# ---------------------------------------------------------------- torchrun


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
    for tensor in module.state_dict().values() if world_size() > 1 else ():
        message = tensor.contiguous()
        dist.broadcast(message, 0)
        tensor.copy_(message)


def from_rank_zero(function: Callable[[], Any]) -> Any:
    """Call `function` on rank 0 alone, and give every rank its result."""
    message = [function() if rank() == 0 else None]
    if world_size() > 1:
        dist.broadcast_object_list(message, 0)
    return message[0]
