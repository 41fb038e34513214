"""The sections on training. A row is measured only when it is printed, and nothing is measured twice."""

import contextlib
import csv
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import moco
from bench import baselines, peers, workers
from bench.before import SideBySide
from bench.clocks import fed, repeated
from bench.common import Row, Time, Times, finished_run, options, settings, wanted
from bench.steps import compile_step, compiled_step, our_view, step_and_floor
from bench.synthetic import images_for, pictures, write_pictures, written


def command_lines() -> dict[str, str]:
    """The steps to time, by name."""
    if options.quick:
        batch, resnet_batch, unlabelled = "--batch 4", "--batch 4", "--unlabelled-batch 4"
    else:
        batch, resnet_batch, unlabelled = "", "--batch 32" if options.device == "cpu" else "", ""
    return {
        "fixmatch": f"promatch --dataset cifar10 --preset fixmatch {batch}",
        "ProMatch": f"promatch --dataset cifar10 {batch} {unlabelled}",
        "MoCo": f"moco --dataset cifar10 {resnet_batch}",
        "PEC-CDC": f"pec_cdc --dataset cifar10 {resnet_batch}",
        "ProMatch, digits": f"promatch --dataset digits {batch}",
        "MoCo, digits": f"moco --dataset digits {batch}",
        "PEC-CDC, digits": f"pec_cdc --dataset digits {batch} --encoder {moco.PRESETS['digits']['encoder']}",
    }


@cache
def step_times(line: str) -> Times:
    return workers.ours(step_and_floor, line)


def floors(line: str) -> Times:
    return {variant: time for variant, time in step_times(line).items() if variant != "ours"}


@cache
def recipe_times(make: Callable[..., baselines.Recipe], line: str) -> Times:
    return workers.theirs(fed, make, images_for(line), settings(line))


@cache
def view_time(name: str, n: int) -> Time:
    return workers.ours(repeated, our_view, pictures(n), name, n)[""]


def step_row(name: str, against: str = "conventional", make: Any = None, needs: str = "") -> Row:
    line = command_lines()[name]
    args, make = settings(line), make or getattr(baselines, f"{line.split()[0]}_recipe")
    batch = f"batch {args.batch}"
    if line.startswith("promatch"):
        batch = f"{args.batch} + {args.weak_views * args.unlabelled_batch} + {args.unlabelled_batch} images"
    case, run_length = f"{name} ({args.encoder}, {batch})", args.steps if name == "ProMatch" else 0
    return Row(case, lambda: step_times(line)["ours"], against, partial(recipe_times, make, line), needs, run_length)


def before_row(name: str, both: SideBySide) -> Row:
    times = cache(partial(both.times, command_lines()[name]))
    return Row(step_row(name).case, lambda: times()["ours"], "before", lambda: {"": times()["before"]})


def compiled_rows() -> Iterator[Row]:
    lines, rows = command_lines(), {name: step_row(name) for name in ("ProMatch", "MoCo", "PEC-CDC")}
    rows = {name: row._replace(case=f"{row.case}, compiled") for name, row in rows.items()}
    compilers = {name: workers.Worker(options.device, tuned=True) for name, row in rows.items() if wanted(row)}

    def compiled(name: str) -> Time:
        compilers[name].receive()
        return compilers[name](repeated, compiled_step, lines[name])[""]

    try:
        for name, worker in compilers.items():
            worker.send(compile_step, lines[name])
        for worker in compilers.values():
            worker.pipe.poll(None)  # all compile at once, but none is timed before all are done
        yield from (rows[name]._replace(ours=partial(compiled, name)) for name in compilers)
    finally:
        for worker in compilers.values():
            worker.close()


def steps() -> Iterator[Row]:
    """One update, augmentation included. The floor is the backbone's own passes, on ready-made inputs."""
    for name, line in command_lines().items():
        yield step_row(name)._replace(against="floor", other=partial(floors, line))
        yield step_row(name)
    if options.before:
        with contextlib.closing(SideBySide()) as both:
            yield from (before_row(name, both) for name in command_lines())
    if options.compile:
        yield from compiled_rows()


def epoch() -> Iterator[Row]:
    """The last epoch of a `pec_cdc.py` run, with selection and evaluation. CDC learns from as many images."""
    gpu = options.device != "cpu"
    n, size, batch = (32, 16, 8) if options.quick else (30_000, 1000, 256) if gpu else (512, 256, 32)
    line = f"pec_cdc --preset cifar10 --batch {batch} --epochs {1 + gpu} --weights none --start kmeans"

    @cache
    def log() -> list[dict[str, str]]:
        flags = "--precision", options.precision, "--dataset", written(write_pictures, "pictures.npz", n)
        run = workers.ours(finished_run, *line.split(), *flags)
        return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))

    def cdc() -> Times:
        share = float(log()[-2]["selected"])
        times = workers.theirs(fed, baselines.cdc_recipe, pictures(2048), settings(line), size, share)
        return {f"{share:.0%} selected {name}": Time(t.seconds * n / size) for name, t in times.items()}

    case = f"PEC-CDC epoch (resnet18, {n:,} images, batch {batch})"
    against = f"CDC's pattern, batches of {size:,}"
    yield Row(case, lambda: Time(float(log()[-1]["seconds"]) - float(log()[-2]["seconds"])), against, cdc)


def view_rows(against: str, *job: Any, needs: str = "") -> Iterator[Row]:
    n = 16 if options.quick else 448
    for name in ("strong", "cdc_strong", "moco"):
        other = partial(workers.theirs, *job, pictures(n), name, n)
        yield Row(f"{name} view, {n} images of 32×32", partial(view_time, name, n), against, other, needs)


def augment() -> Iterator[Row]:
    """One batch of views, on the device. Pillow runs in the DataLoader's workers."""
    yield from view_rows("Pillow", fed, baselines.augmentation)
    yield from view_rows("kornia", repeated, peers.kornia_view, needs="kornia")


def other_projects() -> Iterator[Row]:
    """One update, beside other projects' own code. kornia is under `augment`."""
    yield step_row("fixmatch", "semilearn", peers.semilearn_recipe, "semilearn")
    yield step_row("MoCo", "lightly", peers.lightly_recipe, "lightly")
