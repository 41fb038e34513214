"""One table of semi-supervised methods, with the same network, labels, optimiser and compute.

    python tools/compare.py --dataset cifar10 --n-labels 250 --steps 1000 --out runs/compare

Flags that are not listed below go to every script. Runs that are in --out already are carried on or read, so processes
with other --seeds or --only can share the work.

A step costs each method about 500 passes of an image through the network: a pass with its gradient counts 3, and a
small view 0.56. "Ours" is ProMatch with the recipe that `--preset fast` has for scarce labels.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import promatch  # noqa: E402
from fewlabels.flags import spelt, whole  # noqa: E402
from fewlabels.messages import BadInput, command  # noqa: E402

# Every setting in which promatch.py's presets for short runs differ is spelt out, so a row means the same anywhere.
COMMON = "--preset fast --encoder cnn-6-32 --image-size 32 --balanced --weight-decay 0.1"
RATIO_7 = "--batch 16 --unlabelled-batch 112"  # FixMatch's
NO_GUESSES = "--lambda-u 0 --lambda-pc 0 --guesser learner"  # which then only has BatchNorm measured on plain images
PLAIN = "--augment randaugment --contrast 0 --warm-up 0 --no-ramp --debias 0 --tau 0.95 --lr 0.01 --encoder-lr 0.01"
OURS = " ".join(f"{spelt(name)} {value}" for name, value in promatch.SCARCE.items() if name != "steps")
METHODS = {
    "labels only": f"promatch.py {PLAIN} {NO_GUESSES} --labelled-view strong --batch 168",
    "FixMatch": f"promatch.py {PLAIN} {RATIO_7} --lambda-u 1 --lambda-pc 0 --guesser model --temperature 0",
    "FlexMatch": f"freematch.py {RATIO_7} --threshold flexmatch",
    "FreeMatch": f"freematch.py {RATIO_7}",
    "ProMatch": f"promatch.py {PLAIN} {RATIO_7} --lambda-u 1 --guesser ema",
    "ours without the PC loss": f"promatch.py {OURS} --lambda-pc 0",
    "ours": f"promatch.py {OURS}",
}


def last_row(run: Path, line: str, seed: int, flags: Sequence[str]) -> dict[str, str]:
    """Bring this run to its end, and give the last row of its metrics."""
    script, *own = line.split()
    arguments = [*COMMON.split(), *own, "--seed", str(seed), *flags]
    record = run.parent / f"{run.name}.json"
    if record.exists() and json.loads(record.read_bytes()) != arguments:
        raise BadInput(f"{run} was made with other flags: choose another --out")
    if not (run / "features.npz").exists():
        run.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(arguments))
        where = ["--resume", str(run)] if (run / "config.json").exists() else [*arguments, "--out", str(run)]
        if subprocess.run([sys.executable, ROOT / script, *where], stdout=sys.stderr, check=False).returncode:
            if not (run / "config.json").exists():
                record.unlink()
            raise BadInput(f"{run} did not finish")
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))[-1]


def table_row(name: str, rows: Sequence[dict[str, str]]) -> str:
    if not all(row["test_acc"] for row in rows):
        raise BadInput("there are no test images, and no hidden labels to score on: keep some back with --n-labels")
    scores = [100 * float(row["test_acc"]) for row in rows]
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    by_seed = ", ".join(f"{score:.1f}" for score in scores)
    seconds = statistics.mean(float(row["seconds"]) for row in rows)
    return f"| {name} | {statistics.mean(scores):.1f}{spread} | {by_seed} | {seconds:.0f} |"


@command
def main(argv: Sequence[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seeds", type=whole, nargs="+", default=[0, 1, 2], help="a seed also draws the labels")
    parser.add_argument("--only", nargs="+", choices=list(METHODS), default=list(METHODS), help="the rows to run")
    parser.add_argument("--steps", default="1000", help="of every method")
    args, flags = parser.parse_known_args(argv)
    flags += ["--steps", args.steps, "--eval-every", args.steps]
    lines = ["| method | accuracy | by seed | seconds |", "|---|---|---|---|"]
    for name in args.only:
        runs = {seed: args.out / re.sub(r"\W", "-", f"{name.lower()} {seed}") for seed in args.seeds}
        lines.append(table_row(name, [last_row(run, METHODS[name], seed, flags) for seed, run in runs.items()]))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
