"""PEC-CDC's Tables 6 and 9.

python tools/pec_tables.py cost                  # Table 6: parameters, FLOPs, a step's time, and peak memory
python tools/pec_tables.py compactness RUN...    # Table 9: silhouette and Davies–Bouldin, by the head and the students

For Table 9's "before training", give a run of the same command with --epochs 0.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import plot_run
from bench import clocks, workers
from bench.common import Call, options
from bench.steps import our_step

import eval_cluster
from fewlabels import devices
from fewlabels.flags import PRECISIONS, PlainParser, several
from fewlabels.messages import BadInput, command

IMAGE = (1, 3, 32, 32)
TIMED_SECONDS = 10


def parameters(module: nn.Module) -> str:
    return f"{sum(p.numel() for p in module.parameters()) / 1e6:.2f} M"


def sizes(device: torch.device, line: str) -> dict[str, str]:
    _, model = our_step(device, line)
    encoder = model.get_submodule("encoder").eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        encoder(torch.zeros(IMAGE, device=device))
    found = {"parameters": parameters(model)}
    for name in ("encoder", "head", "pec.teacher"):
        found[f"of them, {name.removeprefix('pec.')}"] = parameters(model.get_submodule(name))
    return found | {"the backbone's multiply-adds for an image": f"{counter.get_total_flops() / 2e6:.1f} M"}


def warm_step(device: torch.device, line: str) -> Call:
    call, _ = our_step(device, line)
    clocks.stretch(device, call, devices.WARM_UP_STEPS + 1)  # a GPU captures its graph in the last
    return call


def cost(batch: int) -> None:
    line = f"pec_cdc --dataset cifar10 --batch {batch}"
    options.device, hardware = workers.alone(options.device, True, workers.describe)
    (time,) = clocks.peak(options.device, True, warm_step, line)().values()
    rows = workers.alone(options.device, True, sizes, line)
    rows |= {f"a step of {batch} images": f"{1000 * time.seconds:,.1f} ms", "peak memory": time.memory}
    print(f"{hardware}\n\n| | |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")


def compactness(runs: Sequence[Path]) -> None:
    results = [plot_run.read_run(run) for run in runs]
    try:
        students = [plot_run.by_students(result) for result in results]
    except plot_run.Missing as reason:
        raise BadInput(f"give runs of pec_cdc.py: {reason}") from None
    print("| run | clusters by | silhouette | Davies–Bouldin |\n|---|---|---|---|")
    for run, *both in zip(runs, results, students, strict=True):
        for name, result in zip(("head", "students"), both, strict=True):
            assert result.features is not None and result.answers is not None
            scores = eval_cluster.compactness(result.features, result.answers)
            print(f"| {run.name} | {name} | {scores['silhouette']:.4f} | {scores['davies_bouldin']:.4f} |")


@command
def main(argv: Sequence[str] | None = None) -> None:
    parser = PlainParser(__doc__)
    tables = parser.add_subparsers(dest="table", required=True)
    add = tables.add_parser("cost", help="Table 6").add_argument
    add("--batch", type=several, default=256, help="images a step")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--precision", choices=PRECISIONS, default="auto", help="the encoder's")
    add("--seconds", type=float, default=TIMED_SECONDS, help="about how long to time")
    tables.add_parser("compactness", help="Table 9").add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.set_defaults(workers=0)
    parser.parse_args(argv, options)
    if options.table == "cost":
        cost(options.batch)
    else:
        compactness(options.runs)


if __name__ == "__main__":
    main()
