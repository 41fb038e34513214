"""`summary`: the mean and deviation of the last row of metrics, over runs that differ only in their seed."""

import argparse
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from fewlabels import checkpoints
from fewlabels.commands.answered import read_records
from fewlabels.messages import BadInput, say

INCIDENTAL = {"seed", "out", "resume", "typed", "versions", "device", "compile", "save_seconds", "data_dir"}
FOUND = ("n_clusters",)  # unless typed, such a setting is a result, and may change with the seed
COMMON = ("script", "dataset", "labels", "encoder")
OF_THE_DATA = {"fingerprint", "classes", "shape", "reading", "n_images"}  # named only if no flag explains them
SMALL = 1e-4  # four decimals would show this as 0


@dataclass
class Result:
    seed: int
    settings: dict[str, Any]
    metrics: dict[str, float]


def read_result(folder: Path) -> Result:
    config = checkpoints.read_config(folder)
    found = {name: config[name] for name in FOUND if config.get(name) and name not in config["typed"]}
    settings = {name: value for name, value in config.items() if name not in INCIDENTAL}
    try:
        last = read_records(folder / "metrics.csv")[-1]
        metrics = {name: float(cell) for name, cell in last.items() if cell}
    except (IndexError, ValueError):
        raise BadInput(f"{folder / 'metrics.csv'} does not end in a row of numbers") from None
    return Result(config["seed"], settings | dict.fromkeys(found, "not given"), metrics | found)


def differing(groups: list[dict[str, Any]]) -> list[str]:
    """The settings that tell these groups apart. Between scripts, only what they were given can be compared."""

    def varies(name: str) -> bool:
        pairs = itertools.combinations(groups, 2)
        comparable = [(one, other) for one, other in pairs if one["script"] == other["script"] or name in COMMON]
        return any(one.get(name) != other.get(name) for one, other in comparable)

    names = [name for name in {name: None for settings in groups for name in settings} if varies(name)]
    flags = [name for name in names if name not in OF_THE_DATA]
    is_explained = len({json.dumps([settings.get(name) for name in flags]) for settings in groups}) == len(groups)
    return flags if is_explained else [*flags, "fingerprint"]


def rounded(value: SupportsFloat) -> str:
    number = float(value)
    return f"{number:.1e}" if 0 < abs(number) < SMALL else f"{number:.4f}"


def print_group(results: list[Result], shown: list[str]) -> None:
    settings, seeds = results[0].settings, sorted(result.seed for result in results)
    about = [f"{name} {settings[name]}" for name in shown if name in settings and name != "script"]
    runs = "1 run, seed" if len(seeds) == 1 else f"{len(seeds)} runs, seeds"
    say(f"{', '.join([settings['script'], *about])}: {runs} {' '.join(map(str, seeds))}")
    if len(set(seeds)) < len(seeds):
        say("  warning: a seed is repeated, so the deviation is too small")
    names = {name: None for result in results for name in result.metrics}
    for name in names:
        values = [result.metrics[name] for result in results if name in result.metrics]
        line = f"  {name:<{max(map(len, names))}}  {rounded(np.mean(values)):>12}"
        if len(values) > 1:
            line += f" ± {rounded(np.std(values, ddof=1))}"
        if len(values) < len(results):
            line += f"  (in {len(values)} of the runs)"
        say(line)


def run(args: argparse.Namespace) -> None:
    groups: dict[str, list[Result]] = {}
    for folder in {Path(name).resolve(): Path(name) for name in args.runs}.values():
        if not folder.exists():
            raise BadInput(f"there is no folder {folder}")
        if not ((folder / "config.json").exists() and (folder / "features.npz").exists()):
            say(f"warning: leaving out {folder}, which is not a finished run")
            continue
        result = read_result(folder)
        groups.setdefault(json.dumps(result.settings, sort_keys=True), []).append(result)
    if not groups:
        raise BadInput("none of these is a finished run")
    shown = differing([results[0].settings for results in groups.values()])
    for results in groups.values():
        print_group(results, shown)
