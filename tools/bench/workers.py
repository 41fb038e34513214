"""The processes in which everything is measured."""

import contextlib
import gc
import io
import multiprocessing
import os
import platform
import re
import sys
import traceback
import warnings
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from bench.common import options
from fewlabels import devices


class Worker:
    """A forked process that answers `function(device, *arguments)`. It starts when asked, and anew after a failure.

    Forking saves importing torch again. It is safe because the parent never runs torch or looks for a GPU.
    """

    def __init__(self, device: str, tuned: bool) -> None:
        self.device, self.tuned = device, tuned
        self.process: Any = None

    def serve(self, pipe: Connection) -> None:
        self.pipe.close()
        gc.freeze()
        warnings.simplefilter("ignore")
        sys.stdout = io.StringIO()  # the scripts' own lines must not break the tables
        torch.backends.cudnn.benchmark = True
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while job := pipe.recv():
                gc.collect()  # now, since freeing CUDA memory in a DataLoader's fork, or during a capture, is fatal
                try:
                    device = devices.start(self.device) if self.tuned else torch.device(self.device)
                    if device.type == "cuda":
                        torch.cuda.set_device(device.index or 0)
                    pipe.send((job[0](device, *job[1:]), ""))
                except (Exception, SystemExit) as error:
                    traceback.print_exc()
                    pipe.send((None, f"{type(error).__name__}: {error}"))

    def send(self, *job: Any) -> None:
        if self.process is None:
            self.pipe, theirs = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("fork").Process(target=self.serve, args=[theirs])
            self.process.start()
            theirs.close()
        self.pipe.send(job)

    def receive(self) -> Any:
        try:
            result, error = self.pipe.recv()
        except EOFError:
            result, error = None, "its process died, perhaps for lack of memory"
        if error:
            self.close()  # a CUDA error would fail every later row too
            raise RuntimeError(error)
        return result

    def __call__(self, *job: Any) -> Any:
        self.send(*job)
        return self.receive()

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None


@cache
def lasting_worker(tuned: bool) -> Worker:
    return Worker(options.device, tuned)


def ours(*job: Any) -> Any:
    """Do a job in the process for our code, whose allocator is tuned as a script tunes it."""
    return lasting_worker(True)(*job)


def theirs(*job: Any) -> Any:
    """Do a job in the process for everybody else's code."""
    return lasting_worker(False)(*job)


def alone(device: str, tuned: bool, *job: Any) -> Any:
    """Do a job in a new process, so that the peak memory is its own."""
    with contextlib.closing(Worker(device, tuned)) as worker:
        return worker(*job)


def describe(device: torch.device) -> tuple[str, str]:
    """The device that was chosen, and the hardware in words."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    gpu = f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda}); " if device.type == "cuda" else ""
    dtype = str(devices.dtype_for(options.precision, device)).removeprefix("torch.")
    threads = f"{torch.get_num_threads()} torch threads, {options.workers} DataLoader workers"
    return str(device), f"{gpu}{cpu}; our encoders in {dtype}; {threads}"
