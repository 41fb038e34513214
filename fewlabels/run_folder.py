"""A run's folder: its config, its metrics and its checkpoint, and the count of its steps."""

import io
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import checkpoints, devices, ranks
from fewlabels.answers.models import Model
from fewlabels.csv_files import atomic, write_csv
from fewlabels.flags import Preset, spelt
from fewlabels.messages import BadInput, Progress, duration, say
from fewlabels.optimisers import Optimiser
from fewlabels.reading import options
from fewlabels.reading.sources import BENCHMARKS
from fewlabels.tasks import Classification, Task

OUR_FILES = ["config.json", "metrics.csv", "checkpoint.pt", "predictions.csv", "assignments.csv", "classes.csv"]
OUR_FILES += ["split.csv", "skipped.csv", "features.npz", "sheets", "review.html", "review-pictures", "to-label.csv"]
OUR_FILES += ["cluster-names.csv"]
# A resumed run may change these. The data may move, since it is known by its content.
MOVABLE = {"resume", "device", "compile", "save_seconds", *options.FLAGS}
# The settings that are paths, and the words that are not, even if a folder has that name.
PATHS = {"dataset": BENCHMARKS, "labels": (), "data_dir": (), "split": (), "weights": ("hub", "none")}
LIBRARIES = ("torch", "torchvision", "numpy", "pillow")
CHECK_EVERY = 16  # steps between looks at the loss and at the other ranks: reading from a GPU makes the host wait
SLOW_FIRST_STEPS = 4  # compiling, or capturing a graph, says nothing of the speed
SAVE_AFTER_ROW_SECONDS = 5  # a row of metrics brings a checkpoint, unless they come so fast that saving is the work


def stored_config(script: str, typed: Preset) -> dict[str, Any] | None:
    """The settings that --resume or --predict takes from its run. A new run has none, and its --out must be free."""
    if "resume" in typed and "predict" in typed:
        raise BadInput("--resume trains and --predict answers: give one of them")
    if "resume" in typed:
        return resumed_config(script, typed)
    check_out(typed.get("out"))
    if "predict" not in typed:
        return None
    config = checkpoints.read_checkpoint(typed["predict"], script)["config"]
    new = {"out": None, "device": "auto", "labels": None, "image_column": None, "label_column": None}
    if "dataset" in typed:
        new["data_dir"] = options.DATA_DIR  # the run may be from another machine
    return config | new | typed | {"typed": dict(typed)}


def resumed_config(script: str, typed: Preset) -> dict[str, Any]:
    """The settings of the run that --resume names. A flag that disagrees with them is refused."""
    folder = Path(typed["resume"])
    config = checkpoints.read_config(folder, script) | {"out": typed["resume"]}
    for name, value in typed.items():
        same = value in (config.get(name), config["typed"].get(name))
        if not (same or name in MOVABLE or (name == "out" and Path(value).resolve() == folder.resolve())):
            raise BadInput(f"{spelt(name)} {value} conflicts with the run in {folder}, which has {config.get(name)}")
        if name in PATHS and same and absolute(name, value) == value:
            continue  # the first command again, from another folder: the stored path still leads to the file
        if name in MOVABLE or name in PATHS:
            config[name] = value
    if "device" not in typed and config["device"] != "cpu" and not torch.cuda.is_available():
        config["device"] = "auto"
    return config


def absolute(name: str, value: Any) -> Any:
    """A setting's paths, where they exist, as they can be found from any folder."""
    if isinstance(value, list):
        return [absolute(name, each) for each in value]
    is_path = value and value not in PATHS[name] and os.path.exists(value)
    return os.path.abspath(value) if is_path else value


def check_out(out: str | None, ours: str = "") -> None:
    """Refuse an --out in which we would overwrite something, other than the file `ours`."""
    if not out:
        return
    if Path(out).is_file():
        raise BadInput(f"--out {out} is a file, not a folder")
    for name in OUR_FILES:
        if name != ours and (Path(out) / name).exists():
            raise BadInput(f"--out {out} already holds a run ({name}): choose another, or carry it on with --resume")


def claim(out: str | None, prefix: str, first: str) -> Path:
    """Make the folder that --out names, or a new one under runs/. Its `first` file is made at once, empty, which
    only one of two racing runs can do."""
    check_out(out)
    for attempt in itertools.count(1):
        suffix = f"-{attempt}" if attempt > 1 else ""
        path = Path(out or f"runs/{prefix}-{time.strftime('%Y%m%d-%H%M%S')}{suffix}")
        path.mkdir(parents=True, exist_ok=True)
        try:
            (path / first).touch(exist_ok=False)
            break
        except FileExistsError:  # another run began in this second
            if out:
                raise BadInput(f"--out {out} already holds a run ({first}): choose another") from None
    try:
        check_out(out, ours=first)  # a rival of another kind has another first file
    except BadInput:
        (path / first).unlink()
        raise
    return path


class Run:
    """Makes the run's folder or, with --resume, restores the optimisers and the log from it.

    `method` holds all that the script trains and keeps. `model` is what answers, if the method gives answers.
    """

    def __init__(
        self, script: str, task: Task, method: nn.Module, optimisers: list[Optimiser], model: Model | None = None
    ) -> None:
        self.task, self.args, self.device = task, task.args, task.device
        self.method, self.optimisers, self.model = method, optimisers, model
        self.about = {
            "format": checkpoints.FORMAT,
            "script": script,
            "classes": task.classes,
            "shape": [*task.shape],
            "reading": task.shape.reading(),
        }
        self.config = {**vars(self.args), **self.about, "resume": None, "fingerprint": task.data.fingerprint}
        self.config |= {name: absolute(name, self.config[name]) for name in PATHS if name in self.config}
        self.config["versions"] = {name: metadata.version(name) for name in LIBRARIES}
        self.step, self.began = 0, time.monotonic()
        self.rows: list[dict[str, Any]] = []
        self.names: list[str] = []  # of the step's statistics, whose sums since the last row are `sums`
        self.sums, self.summed = torch.zeros(0, device=self.device), 0
        self.metrics_locked = False
        self.path: Path = ranks.from_rank_zero(self._reopen if self.args.resume else self._open)
        if task.checkpoint:
            self._restore(task.checkpoint)
        self.mark = (self.step, time.monotonic())  # the step and time from which the speed is measured
        if isinstance(task, Classification) and ranks.rank() == 0 and not (self.path / "split.csv").exists():
            task.split.write(self.path / "split.csv", task.data)
        ranks.agree(method)

    def _open(self) -> Path:
        path = claim(self.args.out, str(self.about["script"]), "config.json")
        self.config["out"] = str(path)
        try:
            with atomic(path / "config.json") as file:
                file.write(json.dumps(self.config, indent=2).encode())
        except BaseException:
            (path / "config.json").unlink()  # no run began, so the same command may try again
            raise
        return path

    def _reopen(self) -> Path:
        path = Path(self.args.resume)
        for leftover in (*path.glob(".*.????????.tmp"), *path.glob("*/.*.????????.tmp")):
            leftover.unlink()  # from a kill in mid-write
        return path

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        for optimiser, state in zip(self.optimisers, checkpoint["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        self.step, self.rows, self.names, self.summed = (checkpoint[key] for key in ("step", "rows", "names", "summed"))
        self.sums = checkpoint["sums"].to(self.device)
        self.began -= checkpoint["seconds"]
        path = self.path / "metrics.csv"
        if not path.exists() or len(path.read_bytes().splitlines()) <= len(self.rows):  # it lags the checkpoint
            self._write_metrics()

    def announce(self, what: str) -> None:
        where = f"Writing to {self.path}" + (f", from step {self.step:,}" if self.args.resume else "")
        say(f"{what}; preset {self.args.preset}, {self.task.describe_encoder()}, {self.device}. {where}")

    def steps(self, total: int, quicker: str) -> Iterator[int]:
        """The steps still to do. Seeds each, shows progress, and saves: by the clock, after each row of metrics, at
        the end, and on Ctrl-C or SIGTERM. `quicker` is the advice for a run that would take days."""
        caught: list[int] = []

        def finish_step(number: int, _: object) -> None:
            if caught and number == signal.SIGINT and ranks.world_size() == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            caught.append(number)

        handlers = {number: signal.signal(number, finish_step) for number in (signal.SIGINT, signal.SIGTERM)}
        warm = self.step + (SLOW_FIRST_STEPS if self.device.type == "cuda" or self.args.compile else 0)
        progress, saved, logged = Progress("step", warm, total, quicker), time.monotonic(), len(self.rows)
        try:
            while self.step < total:
                devices.seed(self.device, self.args.seed, self.step, ranks.rank())
                yield self.step
                self.step += 1
                if self.step == warm:
                    progress = Progress("step", warm, total, quicker)
                progress.show(self.step)
                stop = self._signal_to_stop(caught[0] if caught else 0)
                wait = self.args.save_seconds
                if len(self.rows) > logged:
                    wait = min(wait, SAVE_AFTER_ROW_SECONDS)
                if stop or self.step == total or time.monotonic() - saved >= wait:
                    self.save()
                    saved, logged = time.monotonic(), len(self.rows)
                if stop:
                    say(f"Stopped and saved at step {self.step:,}. Carry on with --resume {self.path}")
                    ranks.leave()
                    sys.exit(128 + stop)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _signal_to_stop(self, caught: int) -> int:
        """The signal that any rank has caught, or 0. Ranks stop together, or one would wait for the others for ever."""
        looks = self.step % CHECK_EVERY == 0 or self.device.type == "cpu"
        if looks:
            self.check_finite(weights=False)
        if ranks.world_size() == 1:
            return caught
        return int(ranks.gather(torch.tensor([caught], device=self.device)).max()) if looks else 0

    @torch.no_grad()
    def add(self, statistics: Mapping[str, Tensor]) -> None:
        """Count one step's statistics toward the next row, without reading them from the device."""
        values = torch.stack(list(statistics.values()))
        ranks.average([values])
        self.names, self.sums = list(statistics), self.sums + values if self.summed else values
        self.summed += 1

    def means(self) -> dict[str, float]:
        """The statistics' means since this was last asked."""
        self.check_finite()
        means = dict(zip(self.names, (self.sums / self.summed).tolist(), strict=True)) if self.summed else {}
        self.summed = 0
        return means

    def steps_per_second(self) -> float:
        """The speed since this was last asked, from inside a step."""
        (step, began), self.mark = self.mark, (self.step + 1, time.monotonic())
        return (self.mark[0] - step) / (self.mark[1] - began)

    def log(self, row: Mapping[str, float | None], shown: tuple[str, ...]) -> None:
        """Add a row to metrics.csv, and print its first entry and those named in `shown`."""
        counter = next(iter(row))
        seconds = round(time.monotonic() - self.began, 2)
        rounded = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in row.items()}
        self.rows.append({counter: row[counter], "seconds": seconds} | rounded)
        self._write_metrics()
        parts = [f"{name} {row[name]:.4f}" for name in shown if row.get(name) is not None]
        say("  ".join([f"{counter} {row[counter]}", duration(seconds), *parts]))

    def _write_metrics(self) -> None:
        if ranks.rank() > 0 or not self.rows:
            return
        path, header = self.path / "metrics.csv", list({name: None for row in reversed(self.rows) for name in row})
        try:
            write_csv(path, header, [[row.get(name) for name in header] for row in self.rows])
        except PermissionError:  # Windows locks a file that is open in a spreadsheet
            if not self.metrics_locked:
                say(f"warning: {path} is locked. Close it, and the next row, or --resume, brings it up to date")
            self.metrics_locked = True

    def check_finite(self, weights: bool = True) -> None:
        """Stop a run that has blown up, before its numbers are used or saved."""
        tensors = [self.sums, *(self.method.state_dict().values() if weights else ())]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            kept = "The last good checkpoint stays. " if (self.path / "checkpoint.pt").exists() else ""
            where = f"at step {self.step:,}"
            raise BadInput(f"the loss or the weights are no longer finite {where}. {kept}Try a lower --lr")

    def save(self) -> None:
        if ranks.rank() > 0:
            return
        self.check_finite()
        trunk = self.model.trunk if self.model else self.task.encoder
        checkpoint = self.about | {
            "config": self.config,
            # A trained encoder's tensors are among the method's, and torch.save stores them once.
            "encoder": trunk.encoder and {"spec": trunk.encoder.spec, "weights": trunk.encoder.state_dict()},
            "space": trunk.space.state_dict(),
            "fitted": self.model.fitted() if self.model else {},
            "model": self.method.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "seconds": time.monotonic() - self.began,
            **{key: getattr(self, key) for key in ("step", "rows", "names", "sums", "summed")},
        }
        content = io.BytesIO()  # torch's own writer would hide a full disk behind another error
        torch.save(checkpoint, content)
        with atomic(self.path / "checkpoint.pt") as file:
            file.write(content.getbuffer())
