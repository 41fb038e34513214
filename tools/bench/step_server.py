"""Times one checkout's steps for before.py: `python step_server.py CHECKOUT DEVICE PRECISION`.

It reads a script's command line and a number of repeats, and prints the seconds that a step took. It imports nothing
of this checkout, and of that one only what every release's tools/benchmark.py has: `options`, `Worker` and `our_step`.
"""

import contextlib
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

GPU_WARM_UP = 3  # a graph is captured in the third call


@functools.lru_cache(maxsize=1)
def step_of(device: torch.device, line: str) -> Callable[[], object]:
    call = sys.modules["benchmark"].our_step(device, line)[0]
    for _ in range(GPU_WARM_UP if device.type == "cuda" else 1):
        call()
    return call


def clock(device: torch.device) -> float:
    """On one thread of a CPU this is CPU time, which other programs hardly disturb."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def seconds(device: torch.device, line: str, repeats: int) -> float:
    call = step_of(device, line)
    start = clock(device)
    for _ in range(repeats):
        call()
    return (clock(device) - start) / repeats


def main(checkout: str, device: str, precision: str) -> None:
    sys.path[0] = str(Path(checkout, "tools"))
    benchmark = importlib.import_module("benchmark")
    vars(benchmark.options).update(device=device, precision=precision)
    with contextlib.closing(benchmark.Worker(device, tuned=True)) as worker:
        for request in sys.stdin:
            print(worker(seconds, *json.loads(request)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
