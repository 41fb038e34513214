"""Time the scripts beside the bare network, the conventional recipe and other projects, on synthetic data.

    python tools/benchmark.py                                   # every section, on a GPU if there is one
    python tools/benchmark.py steps epoch --only 'fixmatch|epoch'
    python tools/benchmark.py steps --compile                   # also the papers' steps, compiled
    python tools/benchmark.py steps --before ../old             # also beside another checkout's steps

The peers go into a folder of their own. One that is missing is skipped.

    pip install --no-deps --target PEERS semilearn lightly lightly_utils lightning_utilities tqdm kornia kornia_rs
    python tools/benchmark.py --peers PEERS

It needs Linux. This process only prints: it forks one process for our code, in which `devices.start` tunes the
allocator, and another for everybody else's, and they take turns.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import folder, peers, reading, scaling, training
from bench.common import Row, Time, options, wanted
from bench.steps import our_step
from bench.workers import Worker, alone, describe, lasting_worker

from fewlabels.flags import PRECISIONS, count, non_negative
from fewlabels.messages import BadInput, command

__all__ = ["Worker", "main", "options", "our_step"]  # another checkout's --before needs these

SECTIONS = {
    "steps": training.steps,
    "epoch": training.epoch,
    "augment": training.augment,
    "peers": training.other_projects,
    "data": reading.data,
    "folder": folder.folder,
    "search": scaling.search,
    "metrics": scaling.metrics,
}


def show(time: Time, steps: int = 0) -> str:
    text = f"{time.seconds:,.2f} s" if time.seconds >= 0.9995 else f"{1000 * time.seconds:.3g} ms"
    projected = f" ({time.seconds * steps / 3600:,.1f} h for {steps:,} steps)" if steps else ""
    return text + projected + (f" ({time.memory})" if time.memory else "")


def report(row: Row) -> bool:
    """Measure and print a row, as one line for each variant of the other. False if it failed."""

    def line(*cells: str) -> None:
        print("|", " | ".join(" ".join(cell.replace("|", "/").split()) for cell in (row.case, *cells)), "|", flush=True)

    shown = ""
    try:
        ours = row.ours()
        shown = show(ours, row.steps)
        if row.other is None or (row.needs and not peers.installed(row.needs)):
            line(shown, row.against, "skipped: not installed" if row.other else "", "")
            return True
        for variant, other in row.other().items():
            ratio = other.seconds / ours.seconds
            verdict = f"{ratio:.2f}×" if ratio >= 1 else f"1/{1 / ratio:.2f}"
            line(shown, ", ".join(filter(None, [row.against, variant])), show(other, row.steps), verdict)
    except Exception as error:
        line(shown, row.against, f"failed: {error}"[:200], "")
        return False
    return True


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in ("torch", "torchvision", "numpy", "pillow", "scikit-learn", "scipy", "semilearn", "lightly", "kornia"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def read_flags(argv: Sequence[str] | None) -> None:
    """Fill `options`."""
    names = list(SECTIONS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(names)} (default: all)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--peers", type=Path, metavar="DIR", help="the folder that the peers are installed in")
    add("--before", type=Path, metavar="DIR", help="another checkout, to time each step beside its own")
    add("--precision", choices=PRECISIONS, default="auto", help="of our encoders, and so of the floor")
    add("--compile", action="store_true", help="add the papers' steps under torch.compile, which takes minutes")
    add("--only", default="", metavar="REGEX", help="measure only the rows that match")
    add("--workers", type=count, default=len(os.sched_getaffinity(0)), help="of a DataLoader (default: one a core)")
    add("--seconds", type=non_negative, default=1.0, help="about how long to repeat anything short")
    add("--quick", action="store_true", help="tiny sizes, to see that it all runs; the times mean nothing")
    parser.parse_intermixed_args(argv, options)
    if unknown := [name for name in options.sections if name not in names]:
        raise BadInput(f"there is no section {unknown[0]}: choose from {', '.join(names)}")
    try:
        options.only = re.compile(options.only)
    except re.error as error:
        raise BadInput(f"--only is no regular expression: {error}") from None
    if options.peers:
        if not options.peers.is_dir():
            raise BadInput(f"--peers {options.peers} is not a folder")
        sys.path.append(str(options.peers))
    if options.before and not (options.before / "tools" / "benchmark.py").is_file():
        raise BadInput(f"--before {options.before} is not a checkout: it has no tools/benchmark.py")
    if options.quick:
        options.seconds = 0


@command
def main(argv: Sequence[str] | None = None) -> None:
    read_flags(argv)
    with contextlib.ExitStack() as stack:
        options.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.setdefault("TORCH_HOME", str(Path(torch.hub.get_dir()).parent))  # weights stay where they are
        os.environ["XDG_CACHE_HOME"] = str(options.scratch)
        try:
            options.device, hardware = alone(options.device, True, describe)
        except RuntimeError as error:
            raise BadInput(str(error)) from None
        for tuned in (True, False):
            stack.callback(lasting_worker(tuned).close)
        title = "Benchmark (--quick: the times mean nothing)" if options.quick else "Benchmark"
        print(f"# {title}\n\n{hardware}. {versions()}.\n")
        print("The ratio is the other's time over ours: 2× is twice as fast, and 1/2 is twice as slow.")
        print("GB is the peak resident memory of the row's process, with torch and the inputs, without its workers.")
        passed = True
        for name in options.sections or SECTIONS:
            section, start = SECTIONS[name], time.perf_counter()
            print(f"\n## {name}\n\n{section.__doc__}\n")
            print("| case | ours | against | other | ratio |\n|---|---|---|---|---|", flush=True)
            for row in filter(wanted, section()):
                passed &= report(row)
            print(f"\nMeasured in {time.perf_counter() - start:.0f} s.", flush=True)
    if not passed:
        sys.exit("error: some rows failed")


if __name__ == "__main__":
    main()
