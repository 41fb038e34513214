"""Try everything that needs a GPU, within a time limit, and write one report. A failed check does not stop the rest.

    python tools/gpu_check.py --out gpu-check                      # needs no data and no network
    python tools/gpu_check.py --out gpu-check --dataset cifar10    # the fast-gpu run on real photos
    python tools/gpu_check.py --out gpu-check --tiny               # on the CPU, to see that it all runs

report.md is rewritten after every check, so a machine that is taken away still leaves one. It needs Linux: each check
is a forked process, with its own folder and log.
"""

import argparse
import contextlib
import csv
import importlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fewlabels import checkpoints, devices, run_folder
from fewlabels.flags import PlainParser, count, positive
from fewlabels.messages import BadInput, command

ROOT = Path(__file__).resolve().parents[1]
SHARED_TIME = 0.55  # of the limit, for the checks that run side by side. Those that measure speed then run alone
FAST_GPU_STEPS, STOP_STEP, LOG_LINES = 8000, 3, 25
# A short run on the digits, and the column of metrics.csv that must pass a low bar.
SHORT = {
    "promatch": ("--n-labels 200 --steps 300", "test_acc", 0.9),
    "freematch": ("--n-labels 200 --steps 300", "test_acc", 0.9),
    "moco": ("--epochs 4", "knn_acc", 0.85),
    "pec_cdc": ("--weights none --epochs 2", "acc", 0.5),
}
TINY = {
    "promatch": "--n-labels 4 --steps 6 --batch 4 --unlabelled-batch 4",
    "freematch": "--n-labels 4 --steps 6 --batch 4 --unlabelled-batch 4",
    "moco": "--epochs 1 --batch 8",
    "pec_cdc": "--weights none --epochs 1 --batch 8 --min-steps 6",
}
WITH_DINO = ("promatch", "pec_cdc")


@dataclass
class Check:
    name: str
    work: Callable[[], object]  # raises if it fails. The last line that it prints goes into the report
    timed: bool = False  # it measures speed, so it runs alone and its whole output is reported
    result: str = "not run"
    seconds: float = 0

    def folder(self, out: Path) -> Path:
        return out / re.sub(r"\W+", "-", self.name).strip("-")


# ---------------------------------------------------------------- the checks. Each runs in its own folder


def describe(device: str) -> None:
    chosen = devices.choose(device)
    name = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else "the CPU"
    print(f"{name}, {os.cpu_count()} cores, torch {torch.__version__}, CUDA {torch.version.cuda}")


def python(*words: str) -> None:
    subprocess.run([sys.executable, *words], cwd=ROOT, check=True)


def train(script: str, flags: list[str], column: str = "", least: float = 0) -> None:
    importlib.import_module(script).main([*flags, "--out", "run"])
    with open("run/metrics.csv", newline="", encoding="utf-8") as file:
        *_, row = csv.DictReader(file)
    if column and not float(row[column]) >= least:
        sys.exit(f"{column} is {row[column]}, below {least}")
    print(", ".join(f"{name} {row[name]}" for name in (column, "seconds", "images_per_second") if name in row))


def train_and_predict(script: str, flags: list[str], device: str) -> None:
    train(script, flags)
    importlib.import_module(script).main(["--predict", "run", "--out", "answers", "--device", device])


def streamed(work: Callable[[], object]) -> None:
    """Do the work as if the data were too large for the device."""
    devices.place = lambda x, device: x
    work()


def resumed(script: str, flags: list[str], device: str) -> None:
    main, add, calls = importlib.import_module(script).main, run_folder.Run.add, itertools.count(1)

    def add_then_stop(run: run_folder.Run, statistics: Any) -> None:
        add(run, statistics)
        if next(calls) == STOP_STEP:
            signal.raise_signal(signal.SIGTERM)

    run_folder.Run.add = add_then_stop  # type: ignore[method-assign,assignment]
    with contextlib.suppress(SystemExit):
        main([*flags, "--out", "run"])
    stopped = checkpoints.read_checkpoint("run")["step"]
    main(["--resume", "run", "--device", device])
    finished = checkpoints.read_checkpoint("run")["step"]
    if not stopped == STOP_STEP < finished:
        sys.exit(f"it was to stop at step {STOP_STEP}, and stopped at {stopped} of {finished}")
    print(f"stopped at step {stopped}, and finished at {finished}")


def write_noise(path: Path, n: int = 48) -> Path:
    """Small colour images in two classes."""
    y = np.arange(n) % 2
    x = np.random.default_rng(0).integers(0, 128, (n, 16, 16, 3)) + 127 * y[:, None, None, None]
    np.savez(path, train_x=x.astype(np.uint8), train_y=y)
    return path


def all_checks(args: argparse.Namespace) -> Iterator[Check]:
    """The quick ones come first, since time may run out."""
    device, noise = "cpu" if args.tiny else args.device, write_noise(args.out / "noise.npz")
    on_noise = {script: [*TINY[script].split(), "--dataset", str(noise), "--device", device] for script in SHORT}
    small = ["--encoder", "cnn-6-4", "--weights", "none"]

    def flags(script: str) -> list[str]:
        return [*on_noise[script], *small] if args.tiny else [*SHORT[script][0].split(), "--device", device]

    def learns(script: str, *more: str) -> Callable[[], None]:
        _, column, least = SHORT[script]
        return partial(train, script, [*flags(script), *more], column, 0 if args.tiny else least)

    yield Check("the machine", partial(describe, device))
    if not args.tiny:
        yield Check("tests/test_gpu.py", partial(python, "-m", "pytest", "-q", "tests/test_gpu.py"))
    for script, precision in itertools.product(SHORT, ("bf16", "fp16")):
        yield Check(f"{script}, {precision}", learns(script, "--precision", precision))
    for script, preset in itertools.product(WITH_DINO, ("frozen", "fine-tune")):
        encoder = small if args.tiny else ["--weights", args.weights]
        work = partial(train_and_predict, script, [*on_noise[script], "--preset", preset, *encoder], device)
        yield Check(f"{script}, {preset}", work)
    for script in SHORT:
        yield Check(f"{script}, streamed", partial(streamed, learns(script)))
        yield Check(f"{script}, resumed", partial(resumed, script, flags(script), device))
    for precision, script in itertools.product(() if args.tiny else ("bf16", "fp16"), SHORT):
        yield Check(f"{script}, {precision}, compiled", learns(script, "--precision", precision, "--compile"))

    rows = ["--quick", "--workers", "1", "--only", "ProMatch, digits"] if args.tiny else ["--only", "^[^,]* \\("]
    steps = partial(python, "tools/benchmark.py", "steps", "--device", device, *rows)
    yield Check("the steps, beside the conventional recipe", steps, timed=True)
    data = ["--dataset", args.dataset, "--data-dir", args.data_dir, "--steps", str(FAST_GPU_STEPS), "--device", device]
    fast = [*(flags("promatch") if args.tiny else data), "--preset", "fast-gpu"]
    yield Check("promatch, fast-gpu", partial(train, "promatch", fast, "test_acc"), timed=True)


# ---------------------------------------------------------------- running them


def in_folder(check: Check, folder: Path) -> None:
    os.setsid()  # so that a check that runs out of time can be ended with all its processes
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    with open("log.txt", "w", buffering=1, encoding="utf-8") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    if not check.timed:
        torch.set_num_threads(1)
    check.work()


def run(checks: list[Check], out: Path, at_once: int, deadline: float, done: Callable[[Check], None]) -> None:
    """Run the checks in order, so many at once. Those that have not ended by the deadline are stopped."""
    waiting = list(checks)
    running: dict[int, tuple[Check, Any, float]] = {}

    def end(sentinel: int, result: str = "") -> None:
        check, process, began = running.pop(sentinel)
        if result:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.join()
        check.result = result or ("FAILED" if process.exitcode else "passed")
        check.seconds = time.monotonic() - began
        done(check)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                check = waiting.pop(0)
                check.folder(out).mkdir()
                process = multiprocessing.get_context("fork").Process(target=in_folder, args=(check, check.folder(out)))
                process.start()
                running[process.sentinel] = check, process, time.monotonic()
            ended: list[Any] = multiprocessing.connection.wait(list(running), deadline - time.monotonic())
            for sentinel in ended:
                end(sentinel)
    finally:
        for sentinel in list(running):
            end(sentinel, "OUT OF TIME")


def report(checks: list[Check], out: Path) -> str:
    passed = sum(check.result == "passed" for check in checks)
    lines = ["# GPU check", "", f"{passed} of {len(checks)} checks passed.", ""]
    lines += ["| check | result | seconds | last line |", "|---|---|---|---|"]
    details = []
    for check in checks:
        path = check.folder(out) / "log.txt"
        log = path.read_text("utf-8", "replace").strip().splitlines() if path.exists() else []
        last = log[-1].replace("|", "/")[:200] if log else ""
        lines.append(f"| {check.name} | {check.result} | {check.seconds:.0f} | {last} |")
        if log and (check.timed or check.result not in ("passed", "not run")):
            details += ["", f"## {check.name}", "", "```", *(log if check.timed else log[-LOG_LINES:]), "```"]
    return "\n".join([*lines, *details, ""])


@command
def main(argv: Sequence[str] | None = None) -> None:
    parser = PlainParser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, for report.md and the checks' runs")
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--minutes", type=positive, default=9.5, help="checks that have not ended by then are stopped")
    add("--at-once", type=count, default=max(1, (os.cpu_count() or 1) // 2), help="checks that run side by side")
    add("--only", default="", metavar="TEXT", help="run only the checks whose name holds this")
    add("--dataset", default="digits", help="for the fast-gpu run: a benchmark's name, or an absolute path")
    add("--data-dir", default="data", type=os.path.abspath, metavar="DIR", help="where benchmarks are kept")
    add("--weights", default="none", help="of the frozen and fine-tuned encoders: none, hub or an absolute path")
    add("--tiny", action="store_true", help="tiny runs on the CPU, without the GPU's tests and without compiling")
    args = parser.parse_args(argv)
    args.out = args.out.resolve()
    if args.out.exists() and any(args.out.iterdir()):
        raise BadInput(f"--out {args.out} is not empty")
    args.out.mkdir(parents=True, exist_ok=True)
    began, checks = time.monotonic(), [check for check in all_checks(args) if args.only in check.name]
    if not checks:
        raise BadInput(f"no check's name holds {args.only!r}")
    path, limit = args.out / "report.md", 60 * args.minutes

    def done(check: Check) -> None:
        path.write_text(report(checks, args.out), "utf-8")
        print(f"{check.result:12}{check.seconds:4.0f} s  {check.name}", flush=True)

    timed = [check for check in checks if check.timed]
    shared = [check for check in checks if not check.timed]
    run(shared, args.out, args.at_once, began + (SHARED_TIME if timed else 1) * limit, done)
    run(timed, args.out, 1, began + limit, done)
    if any(check.result != "passed" for check in checks):
        raise BadInput(f"some checks did not pass: see {path}")
    print(f"All checks passed: see {path}")


if __name__ == "__main__":
    main()
