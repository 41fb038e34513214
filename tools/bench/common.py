"""What every section shares: the command's flags, the scripts, and what a row of a table is."""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import eval_cluster
import moco
import pec_cdc
import promatch
from fewlabels.flags import Settings

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS: dict[str, Any] = {"promatch": promatch, "moco": moco, "pec_cdc": pec_cdc, "eval_cluster": eval_cluster}
options = argparse.Namespace()  # the command's flags. Every forked process has them

Call = Callable[[], object]


class Time(NamedTuple):
    seconds: float
    memory: str = ""  # the process's peak


Times = dict[str, Time]  # by variant; "" where there is one


class Row(NamedTuple):
    case: str
    ours: Callable[[], Time]
    against: str = ""
    other: Callable[[], Times] | None = None
    needs: str = ""  # a peer's module
    steps: int = 0  # project the time of a run of this many


def single(measure: Callable[[], Times]) -> Callable[[], Time]:
    return lambda: measure()[""]


def wanted(row: Row) -> bool:
    return bool(options.only.search(f"{row.case} {row.against}"))


def sizes(usual: int, least: int = 1000) -> tuple[int, int]:
    return (least, 2 * least) if options.quick else (usual, 10 * usual)


def settings(line: str) -> Settings:
    """What this command line resolves to, with an untrained encoder."""
    script, *flags = line.split()
    ours = "--weights", "none", "--device", options.device, "--precision", options.precision
    return SCRIPTS[script].parse_args([*flags, *ours])


def run_script(device: torch.device, script: str, *flags: object) -> Call:
    def call() -> Path:
        out = Path(tempfile.mkdtemp(dir=options.scratch)) / "run"
        where = [] if script == "eval_cluster" else ["--out", out, "--device", device]
        with contextlib.redirect_stderr(io.StringIO()):
            SCRIPTS[script].main([str(flag) for flag in (*flags, *where)])
        return out

    return call


def finished_run(device: torch.device, script: str, *flags: object) -> object:
    return run_script(device, script, *flags)()
