"""What makes a step fast, whatever the method: the device, its precision, CUDA graphs and batches on the device."""

import ctypes
import itertools
import math
import os
import platform
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from fewlabels import ranks
from fewlabels.messages import BadInput, Progress, say

Step = Callable[..., dict[str, Tensor]]
Module = TypeVar("Module", bound=nn.Module)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AMPERE = 8  # the first generation of cards with bf16
# Numbers in a chunk's largest activation. A CPU is fastest when they fit its cache.
CPU_CHUNK, GPU_CHUNK, MOST_ROWS = 2**22, 2**27, 4096
HEAD_FOOTPRINT = 2**13  # numbers a row, allowed for a network that takes features
WARM_UP_STEPS = 2  # before a graph is captured: cuDNN picks its kernels in them
BLOCK_BATCHES = 256  # shuffled together, to copy to the device only now and then
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's names for two settings of its allocator


def missing_kernels(index: int) -> str | None:
    """Why this build of torch cannot run on a card, if it cannot."""
    major, minor = torch.cuda.get_device_capability(index)
    built = [name.split("_")[1].rstrip("af") for name in torch.cuda.get_arch_list() if "_" in name]
    if not built or min(map(int, built)) <= 10 * major + minor:
        return None
    card = f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"
    return f"torch {torch.__version__} has no kernels for the {card}; a build for an older CUDA may have them"


def is_gpu(name: str) -> bool:
    """Whether this --device means a GPU."""
    if name == "auto":
        return torch.cuda.is_available() and not missing_kernels(0)
    return name != "cpu"


def choose(name: str) -> torch.device:
    if not is_gpu(name):
        if name == "auto" and torch.cuda.is_available():
            say(f"warning: running on the CPU: {missing_kernels(0)}")
        elif name == "auto" and torch.backends.mps.is_available():
            say("Running on the CPU: fewlabels does not use an Apple GPU.")
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if kind not in ("auto", "cuda") or not index.isdecimal() or int(index) >= torch.cuda.device_count():
        raise BadInput(f"--device {name} is not here: torch sees the cpu and {torch.cuda.device_count()} cuda devices")
    if reason := missing_kernels(int(index)):
        raise BadInput(reason)
    return torch.device("cuda", int(index))


def start(name: str) -> torch.device:
    """Pick the device and, under torchrun, join the other ranks."""
    device = choose(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, which must then zero its pages again in the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
    ranks.join(device)
    return device


def seed(device: torch.device, *keys: int) -> None:
    """Seed the random draws from whole numbers. A run does so at every step, so checkpoints need no random state."""
    value = hash(keys) % 2**63  # unlike a string's, this hash is the same in every process
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


# ---------------------------------------------------------------- precision and placement


def dtype_for(precision: str, device: torch.device) -> torch.dtype:
    """What --precision means on this device. A CPU without bf16 instructions only emulates them, slowly."""
    if precision in DTYPES:
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_properties(device).major >= AMPERE else torch.float16
    fast = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if fast and precision == "auto" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
    # No cache: weights first cast under no_grad would get no gradient from a later pass.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def to_device(module: Module, device: torch.device) -> Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def place(x: Tensor, device: torch.device) -> Tensor:
    """Keep the data on the device if it leaves half of the memory free. Otherwise batches stream from the host."""
    if device.type == "cuda" and x.nbytes >= torch.cuda.mem_get_info(device)[0] / 2:
        return x
    return x.to(device)


# ---------------------------------------------------------------- the step


def replayed(step: Step, device: torch.device, compiled: bool = False) -> Step:
    """Feed `step` its tensors and numbers on the device and, on one GPU, replay it as a CUDA graph.

    A replay launches the step's hundreds of kernels with one call. It needs static shapes and no host reads.
    """
    if compiled:
        step = torch.compile(step, dynamic=False)

    def on_device(value: Tensor | float) -> Tensor:
        return value.to(device) if isinstance(value, Tensor) else torch.full((), float(value), device=device)

    if device.type != "cuda" or ranks.world_size() > 1:
        return lambda *values: step(*map(on_device, values))

    inputs: list[Tensor] = []
    outputs: dict[str, Tensor] = {}
    graph, side, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), itertools.count()

    def call(*values: Tensor | float) -> dict[str, Tensor]:
        if not inputs:
            inputs.extend(on_device(value).clone() for value in values)
        for static, value in zip(inputs, values, strict=True):
            if isinstance(value, Tensor):
                static.copy_(value)
            else:
                static.fill_(value)
        if next(calls) < WARM_UP_STEPS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = step(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            return result
        if not outputs:
            with torch.cuda.graph(graph, stream=side):
                outputs.update({name: value.detach() for name, value in step(*inputs).items()})
        graph.replay()
        return outputs

    return call


def batches(rows: Tensor, size: int, key: tuple[int, ...], start: int = 0) -> Iterator[Tensor]:
    """Endless full batches of `rows`, shuffled for each pass: this rank's share, from batch number `start` on.

    The order depends on `key` alone, so a resumed run and every rank see the same one.
    """
    passes = math.ceil(BLOCK_BATCHES * size / len(rows))
    per_block = passes * len(rows) // size
    for block in itertools.count(start // per_block):
        generator = torch.Generator().manual_seed(hash((*key, block)) % 2**63)
        order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(passes)])
        shuffled = rows[order[: per_block * size].to(rows.device)]
        mine = shuffled.view(per_block, ranks.world_size(), -1)[:, ranks.rank()]
        yield from mine[max(0, start - block * per_block) :]


def chunk_rows(footprint: int, device: torch.device) -> int:
    """How many rows to infer at once, if a network's largest activation has `footprint` numbers for each."""
    budget = GPU_CHUNK if device.type == "cuda" else CPU_CHUNK
    return max(1, min(MOST_ROWS, budget // footprint))


@torch.no_grad()
def infer(
    function: Callable[[Tensor], Tensor], x: Tensor, device: torch.device, footprint: int = HEAD_FOOTPRINT
) -> Tensor:
    """function(x) in fp32 on the device, a chunk at a time, with a progress line if that takes long."""
    size, progress = chunk_rows(footprint, device), Progress("image", 0, len(x))
    result = None
    for start in range(0, len(x), size):
        chunk = function(x[start : start + size].to(device))
        if result is None:
            result = torch.empty(len(x), *chunk.shape[1:], device=device)
        result[start : start + size] = chunk
        progress.show(start + len(chunk))
    assert result is not None, "x is empty"
    return result
