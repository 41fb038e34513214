"""Time the scripts beside the bare network, the conventional recipe and other projects, on synthetic data.

    python tools/benchmark.py                                   # every section, on a GPU if there is one
    python tools/benchmark.py steps epoch --only 'fixmatch|epoch'
    python tools/benchmark.py steps --compile                   # also the papers' steps, compiled

The peers go into a folder of their own. One that is missing is skipped.

    pip install --no-deps --target PEERS semilearn lightly lightly_utils lightning_utilities tqdm kornia kornia_rs
    python tools/benchmark.py --peers PEERS

It needs Linux. This process only prints: it forks one process for our code, in which `devices.start` tunes the
allocator, and another for everybody else's, and they take turns.
"""

# ruff: noqa: E402
import argparse
import contextlib
import copy
import csv
import gc
import importlib.metadata
import io
import math
import multiprocessing
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import baselines
import peers

import eval_cluster
import image_data
import moco
import pec_cdc
import promatch
import randaugment
import wrn
from fewlabels import csv_files, devices, optimisers
from fewlabels.features import neighbours, pretrained
from fewlabels.flags import count, non_negative
from fewlabels.messages import BadInput, command

Call = Callable[[], object]
SCRIPTS: dict[str, Any] = {"promatch": promatch, "moco": moco, "pec_cdc": pec_cdc, "eval_cluster": eval_cluster}
CLUSTERS = 100
options = argparse.Namespace()  # the command's flags. Every forked process has them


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


# ---------------------------------------------------------------- processes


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


def alone(device: str, tuned: bool, *job: Any) -> Any:
    """Do a job in a new process, so that the peak memory is its own."""
    with contextlib.closing(Worker(device, tuned)) as worker:
        return worker(*job)


def describe(device: torch.device) -> tuple[str, str]:
    """The device that was chosen, and the hardware in words."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda}); " if device.type == "cuda" else ""
    threads = f"{torch.get_num_threads()} torch threads, {options.workers} DataLoader workers"
    return str(
        device
    ), f"{gpu}{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores; {threads}"


# ---------------------------------------------------------------- clocks


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def stretch(device: torch.device, call: Call, repeats: int = 1) -> float:
    start = clock(device)
    for _ in range(repeats):
        call()
    return (clock(device) - start) / repeats


def warm(device: torch.device, call: Call) -> float:
    """Get past the first call and, on a GPU, a graph's capture in the third. Gives a rough time."""
    for _ in range(3 * (device.type == "cuda")):
        call()
    rough = stretch(device, call)
    return stretch(device, call) if rough < options.seconds / 2 else rough


def in_turns(device: torch.device, calls: dict[str, Call]) -> Times:
    """Each call's mean time. They alternate, so that a change in the machine's load falls on all."""
    repeats = {name: max(1, round(options.seconds / 2 / warm(device, call))) for name, call in calls.items()}
    rounds = [{name: stretch(device, call, repeats[name]) for name, call in calls.items()} for _ in range(2)]
    return {name: Time(sum(times[name] for times in rounds) / 2) for name in calls}


def repeated(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    return in_turns(device, {"": make(device, *arguments)})


def twice(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    return {"": Time(stretch(device, make(device, *arguments), 2))}


def with_memory(device: torch.device, make: Callable[..., Call], *arguments: Any) -> Times:
    """The time of one call or, if that is short, the mean of some more; and the process's peak memory."""
    call = make(device, *arguments)
    seconds = stretch(device, call)
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device.type == "cuda":
        memory += f" + {torch.cuda.max_memory_allocated(device) / 1e9:.2f} on the GPU"
    if seconds < 2 * options.seconds:
        seconds = stretch(device, call, math.ceil(options.seconds / 2 / seconds))
    return {"": Time(seconds, memory)}


def fed(device: torch.device, make: Callable[..., baselines.Recipe], *arguments: Any) -> Times:
    """A recipe's time for a step, fed by a DataLoader, in fp32 and on a GPU also with autocast.

    Workers deliver in waves of a batch each. The clock runs from the first batch of a new iterator, when nothing is
    stored up, to the first of a later wave, so neither starting the workers nor prefetching counts.
    """
    recipe, half, times = make(device, *arguments), devices.half_precision(device), {}
    loader, first = baselines.loader(recipe, options.workers, device), recipe.draw()

    def train(batch: list[Tensor], dtype: torch.dtype | None) -> None:
        amp = partial(torch.autocast, device.type, dtype, enabled=dtype is not None)
        recipe.train([tensor.to(device, non_blocking=True) for tensor in batch], amp)

    has_network = make is not baselines.augmentation
    for name, dtype in ({"fp32": None, "autocast": half} if half and has_network else {"": None}).items():
        train(first, dtype)  # cuDNN picks its kernels, and the optimiser makes its state
        gc.collect()
        batches = iter(loader)
        batch, start, done = next(batches), clock(device), 0
        while not done or done % options.workers or time.perf_counter() - start < options.seconds:
            train(batch, dtype)
            batch, done = next(batches), done + 1
        times[name] = Time((clock(device) - start) / done)
    return times


# ---------------------------------------------------------------- synthetic data


def pictures(n: int, side: int = 32, channels: int = 3) -> np.ndarray:
    """Random 4×4 patches of colour with a little grain: uint8 (N, H, W, C)."""
    rng = np.random.default_rng(0)
    patches = rng.integers(16, 208, (n, 4, 4, channels), np.uint8).repeat(side // 4, 1).repeat(side // 4, 2)
    return patches + rng.integers(0, 32, patches.shape, np.uint8)


def blobs(n: int, width: int) -> tuple[np.ndarray, ...]:
    """Points around CLUSTERS centres, their classes, clusters that are 80% right, and confidences."""
    rng = np.random.default_rng(0)
    truth, x = rng.integers(CLUSTERS, size=n), rng.standard_normal((n, width), np.float32)
    centres = 0.5 * rng.standard_normal((CLUSTERS, width), np.float32)
    for part in eval_cluster.chunks(0, n):
        x[part] += centres[truth[part]]
    return x, truth, np.where(rng.random(n) < 0.8, truth, rng.integers(CLUSTERS, size=n)), rng.random(n)


@cache
def written(write: Callable[..., None], name: str, n: int) -> Path:
    path = options.scratch / f"{n}-{name}"
    alone("cpu", False, write, path, n)
    return path


def write_pictures(device: torch.device, path: Path, n: int) -> None:
    np.savez(path, train_x=pictures(n), train_y=np.arange(n) % baselines.CLASSES)


def write_embeddings(device: torch.device, path: Path, n: int) -> None:
    x, truth, *_ = blobs(n, 384)
    np.savez(path, train_x=x, train_y=truth)


def write_photos(device: torch.device, path: Path, n: int) -> None:
    (path / "photos").mkdir(parents=True)
    smooth = np.asarray(Image.fromarray(pictures(1, 256)[0]).resize((3000, 2000), Image.Resampling.BICUBIC))
    file = io.BytesIO()
    Image.fromarray(smooth + np.random.default_rng(0).integers(0, 12, smooth.shape, np.uint8)).save(
        file, "JPEG", quality=90
    )
    for i in range(n):
        (path / "photos" / f"{i}.jpg").write_bytes(file.getvalue())


def write_tables(device: torch.device, path: Path, n: int) -> None:
    _, truth, clusters, confidence = (array.tolist() for array in blobs(n, 1))
    names = [f"photos/{i}.jpg" for i in range(n)]
    path.mkdir()
    csv_files.write_csv(path / "truth.csv", ["image", "label"], zip(names, truth, strict=True))
    rows = zip(names, clusters, confidence, strict=True)
    csv_files.write_csv(path / "assignments.csv", ["image", "cluster", "confidence"], rows)


# ---------------------------------------------------------------- our code, ready to time


def settings(line: str) -> argparse.Namespace:
    script, *flags = line.split()
    return SCRIPTS[script].parse_args([*flags, "--weights", "none", "--device", options.device])


def images_for(line: str) -> np.ndarray:
    return pictures(2048, 28, 1) if "digits" in line else pictures(2048)


def our_step(device: torch.device, line: str) -> tuple[Call, torch.nn.Module]:
    """The step of the script that this command line starts, fed as its loop feeds it; and the model."""
    args, x = settings(line), torch.from_numpy(images_for(line)).permute(0, 3, 1, 2).to(device)
    y, shape = torch.arange(len(x), device=device) % baselines.CLASSES, x.shape[1:]
    encoder, rows = pretrained.encoder_for(args, shape), torch.arange(len(x), device=device)
    batches = devices.batches(rows, args.batch, (0,))
    model: Any
    inputs: Callable[[Tensor, Tensor], tuple[Tensor | float, ...]]
    if line.startswith("promatch"):
        model = promatch.ProMatch(args, encoder, [str(c) for c in range(baselines.CLASSES)], shape)
        step, _ = promatch.make_step(devices.to_device(model, device), device)
        others = devices.batches(rows, args.unlabelled_batch, (1,))
        inputs = lambda i, j: (x[i], y[i], x[j], y[j], 0.1, 100)  # noqa: E731
    elif line.startswith("moco"):
        model, others = moco.MoCo(args, encoder), batches
        step, _ = moco.make_step(devices.to_device(model, device), device)
        inputs = lambda i, j: (x[i], 0.1, args.momentum)  # noqa: E731
    else:
        args.n_clusters = baselines.CLASSES
        model, others = pec_cdc.PECCDC(args, encoder, len(x), shape), batches
        step, _ = pec_cdc.make_step(devices.to_device(model, device), device)
        inputs = lambda i, j: (x[i], y[i], 0.1)  # noqa: E731

    def call() -> None:
        devices.seed(device, time.perf_counter_ns())
        step(*inputs(next(batches), next(others)))

    return call, model


def floor_of(device: torch.device, call: Call, model: torch.nn.Module) -> devices.Step:
    """Watch one step's passes through the backbones, and give a function that makes those passes and nothing else."""
    seen = []

    def watch(net: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        seen.append((net, inputs[0].detach().clone(), net.training, torch.is_grad_enabled()))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, wrn.Encoder):
                hooks.enter_context(module.net.register_forward_pre_hook(watch))
        call()
    twins = {net: copy.deepcopy(net) for net in {net for net, *_ in seen}}
    passes = [(twins[net], x, training, learns) for net, x, training, learns in seen]

    def floor() -> dict[str, Tensor]:
        for net, x, training, learns in passes:
            with torch.set_grad_enabled(learns), devices.autocast(device):
                features = (net if net.training == training else net.train(training))(x)
            if features.requires_grad:
                features.backward(features.detach())
                net.zero_grad()
        return {"features": features.detach()}

    return floor


def step_and_floor(device: torch.device, line: str) -> Times:
    call, model = our_step(device, f"{line} --no-compile")
    floor = floor_of(device, call, model)
    floors = {"eager": floor, "graph": devices.replayed(floor, device)} if device.type == "cuda" else {"": floor}
    return in_turns(device, {"ours": call, **floors})


@cache
def compiled_step(device: torch.device, line: str) -> Call:
    return our_step(device, f"{line} --compile")[0]


def compile_step(device: torch.device, line: str) -> None:
    warm(device, compiled_step(device, line))


def our_view(device: torch.device, images: np.ndarray, name: str, n: int) -> Call:
    x = torch.from_numpy(images[:n]).permute(0, 3, 1, 2).to(device)
    view = partial(getattr(randaugment, name), flip=True, **({} if name == "strong" else {"min_area": 0.08}))
    return partial(devices.replayed(lambda x: {"view": view(x)}, device), x)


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


def our_folder(device: torch.device, root: Path, cached: bool) -> Call:
    def call() -> None:
        if not cached:
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=options.scratch)
        image_data.load(str(root)).all.x.max()  # reads every pixel of the mapped cache

    if cached:
        call()
    return call


def bare_prediction(device: torch.device, run: Path, n: int) -> Call:
    model = promatch.load_model(run, device)
    return partial(model.probabilities, torch.from_numpy(pictures(n, model.shape[1])).permute(0, 3, 1, 2))


def new_python(device: torch.device, *words: str) -> Call:
    return partial(subprocess.run, [sys.executable, *words], cwd=ROOT, check=True, capture_output=True)


def our_selection(device: torch.device, variant: str, n: int) -> Call:
    args = settings(f"pec_cdc --preset frozen --variant {variant} --n-clusters {CLUSTERS}")
    features = torch.from_numpy(blobs(n, 128)[0])
    model = devices.to_device(pec_cdc.PECCDC(args, None, n, features.shape[1:]), device).eval()
    pec_cdc.warm_start(model, features[:1000])
    z, near = model.each(model.whiten, features), torch.randint(n, (n, args.neighbours), device=device)
    calibrator = optimisers.Optimiser("adamw", [(model.calibration, args.lr)], decay=0)
    return partial(pec_cdc.choose_pseudo_labels, model, calibrator, z, near)


def on_blobs(device: torch.device, name: str, n: int, width: int, ours: bool) -> Call:
    """The metric or the search of this name: ours, or scikit-learn's."""
    x, truth, clusters, confidence = blobs(n, width)
    if name == "neighbours":  # of unit vectors, the nearest by distance are the nearest by inner product
        x = F.normalize(torch.from_numpy(x)).numpy()
    if not ours:
        return peers.sklearn_call(name, x, truth, clusters, confidence)
    z, counts, test = torch.from_numpy(x).to(device), partial(eval_cluster.confusion, truth, clusters), n // 5
    calls: dict[str, Call] = {
        "acc": lambda: eval_cluster.accuracy(counts()),
        "nmi": lambda: eval_cluster.nmi(counts()),
        "ami": lambda: eval_cluster.ami(counts()),
        "ari": lambda: eval_cluster.ari(counts()),
        "ece": partial(eval_cluster.ece, confidence, truth == clusters),
        "silhouette": partial(eval_cluster.silhouette, x, clusters),
        "davies_bouldin": partial(eval_cluster.davies_bouldin, x, clusters),
        "linear probe": partial(eval_cluster.linear_probe, x[test:], clusters[test:], x[:test], clusters[:test]),
        "neighbours": partial(neighbours.nearest_others, z, 15),
        "k-means": partial(neighbours.kmeans, z, CLUSTERS),
    }
    return calls[name]


# ---------------------------------------------------------------- the sections


class Sections:
    """A method for each table. Its rows are measured only when they are printed, and nothing is measured twice."""

    def __init__(self, ours: Worker, theirs: Worker) -> None:
        self.ours, self.theirs, self.gpu = ours, theirs, options.device != "cpu"
        self.step_times = cache(partial(ours, step_and_floor))
        self.recipe_times = cache(lambda make, line: theirs(fed, make, images_for(line), settings(line)))
        self.view_time = cache(lambda name, n: ours(repeated, our_view, pictures(n), name, n)[""])
        tiny = " --batch 4" * options.quick
        resnet = tiny or ("" if self.gpu else " --batch 32")
        self.lines = {
            "fixmatch": f"promatch --dataset cifar10 --preset fixmatch{tiny}",
            "ProMatch": f"promatch --dataset cifar10{tiny}{' --unlabelled-batch 4' * options.quick}",
            "MoCo": f"moco --dataset cifar10{resnet}",
            "PEC-CDC": f"pec_cdc --dataset cifar10{resnet}",
            "ProMatch, digits": f"promatch --dataset digits{tiny}",
            "MoCo, digits": f"moco --dataset digits{tiny}",
            "PEC-CDC, digits": f"pec_cdc --dataset digits{tiny} --encoder {moco.PRESETS['digits']['encoder']}",
        }

    def sizes(self, usual: int, least: int = 1000) -> tuple[int, int]:
        return (least, 2 * least) if options.quick else (usual, 10 * usual)

    def peak(self, device: str, tuned: bool, make: Callable[..., Call], *arguments: Any) -> Callable[[], Times]:
        """A measurement in a process of its own. An argument that is a `partial` is a file to write first."""

        def measure() -> Times:
            given = [value() if isinstance(value, partial) else value for value in arguments]
            return alone(device, tuned, with_memory, make, *given)

        return cache(measure)

    def step_row(self, name: str, against: str = "conventional", make: Any = None, needs: str = "") -> Row:
        line = self.lines[name]
        args, make = settings(line), make or getattr(baselines, f"{line.split()[0]}_recipe")
        batch = f"batch {args.batch}"
        if line.startswith("promatch"):
            batch = f"{args.batch} + {args.weak_views * args.unlabelled_batch} + {args.unlabelled_batch} images"
        other, steps = partial(self.recipe_times, make, line), args.steps if name == "ProMatch" else 0
        return Row(
            f"{name} ({args.encoder}, {batch})", lambda: self.step_times(line)["ours"], against, other, needs, steps
        )

    def floors(self, name: str) -> Times:
        return {variant: time for variant, time in self.step_times(self.lines[name]).items() if variant != "ours"}

    def steps(self) -> Iterator[Row]:
        """One update, augmentation included. The floor is the backbone's own passes, on ready-made inputs."""
        for name in self.lines:
            row = self.step_row(name)
            yield row._replace(against="floor", other=partial(self.floors, name))
            yield row
        rows = {name: self.step_row(name) for name in ("ProMatch", "MoCo", "PEC-CDC") if options.compile}
        rows = {name: row._replace(case=f"{row.case}, compiled") for name, row in rows.items()}
        workers = {name: Worker(options.device, tuned=True) for name, row in rows.items() if wanted(row)}
        try:
            for name, worker in workers.items():
                worker.send(compile_step, self.lines[name])
            for worker in workers.values():
                worker.pipe.poll(None)  # all compile at once, but none is timed before all are done

            def compiled(name: str) -> Time:
                workers[name].receive()
                return workers[name](repeated, compiled_step, self.lines[name])[""]

            yield from (rows[name]._replace(ours=partial(compiled, name)) for name in workers)
        finally:
            for worker in workers.values():
                worker.close()

    def epoch(self) -> Iterator[Row]:
        """The last epoch of a `pec_cdc.py` run, with selection and evaluation. CDC learns from as many images."""
        n, size, batch = (32, 16, 8) if options.quick else (30_000, 1000, 256) if self.gpu else (512, 256, 32)
        line = f"pec_cdc --preset cifar10 --batch {batch} --epochs {1 + self.gpu} --weights none --no-compile"

        @cache
        def log() -> list[dict[str, str]]:
            run = self.ours(finished_run, *line.split(), "--dataset", written(write_pictures, "pictures.npz", n))
            return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))

        def cdc() -> Times:
            share = float(log()[-2]["selected"])
            times = self.theirs(fed, baselines.cdc_recipe, pictures(2048), settings(line), size, share)
            return {f"{share:.0%} selected {name}": Time(t.seconds * n / size) for name, t in times.items()}

        case = f"PEC-CDC epoch (resnet18, {n:,} images, batch {batch})"
        against = f"CDC's pattern, batches of {size:,}"
        yield Row(case, lambda: Time(float(log()[-1]["seconds"]) - float(log()[-2]["seconds"])), against, cdc)

    def view_rows(self, against: str, *job: Any, needs: str = "") -> Iterator[Row]:
        n = 16 if options.quick else 448
        for name in ("strong", "cdc_strong", "moco"):
            other = partial(self.theirs, *job, pictures(n), name, n)
            yield Row(f"{name} view, {n} images of 32×32", partial(self.view_time, name, n), against, other, needs)

    def augment(self) -> Iterator[Row]:
        """One batch of views, on the device. Pillow runs in the DataLoader's workers."""
        yield from self.view_rows("Pillow", fed, baselines.augmentation)
        yield from self.view_rows("kornia", repeated, peers.kornia_view, needs="kornia")

    def peers(self) -> Iterator[Row]:
        """One update, beside other projects' own code. kornia is under `augment`."""
        yield self.step_row("fixmatch", "semilearn", peers.semilearn_recipe, "semilearn")
        yield self.step_row("MoCo", "lightly", peers.lightly_recipe, "lightly")

    def data(self) -> Iterator[Row]:
        """Cold means without our cache: the files are in the system's. `--predict` leaves out start-up."""
        for n in self.sizes(24, least=2):
            root = partial(written, write_photos, "photos", n)
            other = self.peak("cpu", False, baselines.read_folder, root, 224, options.workers)
            for state in ("cold", "cached"):
                ours = self.peak("cpu", True, our_folder, root, state == "cached")
                yield Row(f"{n} JPEGs of 3000×2000, {state}", single(ours), "ImageFolder", other)
        imports = {
            name: cache(partial(self.theirs, twice, new_python, "-c", f"import {name}")) for name in ("torch", "numpy")
        }
        for script in SCRIPTS:
            ours = partial(self.theirs, twice, new_python, f"{script}.py", "--help")
            library = "numpy" if script == "eval_cluster" else "torch"
            yield Row(f"start-up, {script}.py --help", single(ours), f"import {library}", imports[library])

        @cache
        def train() -> Path:
            flags = "--preset", "cifar10", "--steps", 1, "--batch", 2, "--unlabelled-batch", 2, "--n-val", 0
            return self.ours(finished_run, "promatch", *flags, "--dataset", written(write_pictures, "pictures.npz", 40))

        for n in self.sizes(500, least=20):
            run, dataset = partial(train), partial(written, write_pictures, "pictures.npz", n)
            ours = self.peak(options.device, True, run_script, "promatch", "--predict", run, "--dataset", dataset)
            other = self.peak(options.device, True, bare_prediction, run, n)
            yield Row(f"--predict, wrn-28-2, {n:,} images", single(ours), "the network alone", other)

    def sklearn_rows(
        self, name: str, usual: int, width: int, device: str = "cpu", tuned: bool = False
    ) -> Iterator[Row]:
        if peers.installed("sklearn"):
            importlib.import_module("sklearn.cluster")  # once, and not in every fork
        for n in self.sizes(usual):
            ours = self.peak(device, tuned, on_blobs, name, n, width, True)
            other = self.peak("cpu", False, on_blobs, name, n, width, False)
            yield Row(f"{name}, {n:,}{f' × {width}' * (width > 1)}", single(ours), "scikit-learn", other, "sklearn")

    def growth_rows(self, case: str, measure: Callable[[int], Callable[[], Times]]) -> Iterator[Row]:
        """The usual size, then the larger one beside it."""
        usual, large = self.sizes(50_000)
        first = measure(usual)
        yield Row(case.format(usual), single(first))
        yield Row(case.format(large), single(measure(large)), f"ours on {usual:,}", first)

    def search(self) -> Iterator[Row]:
        """With 100 clusters. Both neighbour searches find 15 among the same rows; k-means has at most 25 rounds."""
        for variant in ("pec-neighbours", "pec-cdc"):
            measure = partial(self.peak, options.device, True, our_selection, variant)
            yield from self.growth_rows(f"selection, {variant}, {{:,}} images", measure)
        for name in ("neighbours", "k-means"):
            yield from self.sklearn_rows(name, 5000, 128, options.device, tuned=True)

        def whole_run(n: int) -> Callable[[], Times]:
            flags = (
                "--dataset",
                partial(written, write_embeddings, "embeddings.npz", n),
                *["--epochs", 1] * options.quick,
            )
            return self.peak(options.device, True, run_script, "pec_cdc", *flags)

        yield from self.growth_rows("whole pec_cdc.py run, {:,} × 384", whole_run)

    def metrics(self) -> Iterator[Row]:
        """With 100 classes and clusters, on the CPU. `acc` is set beside SciPy's matching."""
        for name in ("acc", "nmi", "ami", "ari", "ece"):
            yield from self.sklearn_rows(name, 50_000, 1)
        for name, usual in (("silhouette", 2000), ("davies_bouldin", 50_000), ("linear probe", 5000)):
            yield from self.sklearn_rows(name, usual, 128)

        def score(n: int) -> Callable[[], Times]:
            answers, truth = (
                partial(lambda name: written(write_tables, "tables", n) / name, name)
                for name in ("assignments.csv", "truth.csv")
            )
            return self.peak("cpu", False, run_script, "eval_cluster", answers, "--labels", truth)

        yield from self.growth_rows("eval_cluster.py, a CSV of {:,} rows", score)


# ---------------------------------------------------------------- the report


def single(measure: Callable[[], Times]) -> Callable[[], Time]:
    return lambda: measure()[""]


def wanted(row: Row) -> bool:
    return bool(options.only.search(f"{row.case} {row.against}"))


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


@command
def main(argv: Sequence[str] | None = None) -> None:
    names = ["steps", "epoch", "augment", "peers", "data", "search", "metrics"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(names)} (default: all)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--peers", type=Path, metavar="DIR", help="the folder that the peers are installed in")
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
    options.seconds *= not options.quick

    with contextlib.ExitStack() as stack:
        options.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_CACHE_HOME"] = str(options.scratch)
        try:
            options.device, hardware = alone(options.device, True, describe)
        except RuntimeError as error:
            raise BadInput(str(error)) from None
        workers = [stack.enter_context(contextlib.closing(Worker(options.device, tuned))) for tuned in (True, False)]
        sections, passed = Sections(*workers), True
        print(f"# Benchmark{' (--quick: the times mean nothing)' * options.quick}\n\n{hardware}. {versions()}.\n")
        print("The ratio is the other's time over ours: 2× is twice as fast, and 1/2 is twice as slow.")
        print("GB is the peak resident memory of the row's process, with torch and the inputs, without its workers.")
        for name in options.sections or names:
            section, start = getattr(sections, name), time.perf_counter()
            print(
                f"\n## {name}\n\n{section.__doc__}\n\n| case | ours | against | other | ratio |\n{'|---' * 5}|",
                flush=True,
            )
            for row in filter(wanted, section()):
                passed &= report(row)
            print(f"\nMeasured in {time.perf_counter() - start:.0f} s.", flush=True)
    if not passed:
        sys.exit("error: some rows failed")


if __name__ == "__main__":
    main()
