"""A run's folder: its config, its metrics, its checkpoint and its progress line."""

import argparse
import io
import itertools
import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import devices
from fewlabels.csv_files import atomic, write_csv
from fewlabels.messages import BadInput, Progress, duration, say
from fewlabels.optimisers import Optimiser
from fewlabels.reading.sources import BENCHMARKS, Data
from wrn import Encoder

FORMAT = 1
OUR_FILES = ["config.json", "metrics.csv", "checkpoint.pt", "predictions.csv", "assignments.csv", "classes.csv"]
OUR_FILES += ["split.csv", "skipped.csv", "features.npz", "sheets"]
# A resumed run may change these. The data may move, since it is known by its content.
MOVABLE = {"resume", "dataset", "labels", "data_dir", "device", "compile", "save_seconds"}
# The settings that are paths, and the words that are not, even if a folder has that name.
PATHS = {"dataset": BENCHMARKS, "labels": (), "data_dir": (), "weights": ("hub", "none")}


# ---------------------------------------------------------------- reading a run


def read_tensors(path: Path) -> dict[str, Any]:
    """Open a torch file without running any code in it."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception:  # torch raises a dozen kinds, depending on where the file breaks
        content = None
    if not isinstance(content, dict):
        raise BadInput(f"{path} is cut short, is not a PyTorch checkpoint, or holds pickled code, which we never run")
    return content


def check_origin(stored: Any, path: Path, script: str | None) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int) or "script" not in stored:
        raise BadInput(f"{path} was not written by fewlabels")
    if stored["format"] > FORMAT:
        raise BadInput(f"{path} has format {stored['format']}, from a later fewlabels; this one reads {FORMAT}")
    if script and stored["script"] != script:
        raise BadInput(f"{path} is from {stored['script']}.py, not {script}.py")


def read_checkpoint(folder: str | Path, script: str | None) -> dict[str, Any]:
    path = Path(folder) / "checkpoint.pt"
    if not path.is_file():
        raise BadInput(f"{folder} is not a run's folder with a checkpoint.pt")
    checkpoint = read_tensors(path)
    check_origin(checkpoint, path, script)
    if missing := {"config", "encoder", "model", "optimisers"} - set(checkpoint):
        raise BadInput(f"{path} is damaged: it has no {min(missing)}")
    return checkpoint


def restore(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise BadInput(f"the checkpoint does not fit its settings: {' '.join(str(error).split())[:300]}") from None


def stored_settings(script: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the run that --resume names; a flag that disagrees with them is refused. For a new run there
    are none, and its --out must be free."""
    if "resume" not in given:
        check_out(given.get("out"))
        return {}
    path = Path(given["resume"]) / "config.json"
    if not path.is_file():
        raise BadInput(f"{given['resume']} holds no run to resume: it has no config.json")
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}") from None
    check_origin(stored, path, script)
    for name, kind in (("dataset", str), ("device", str), ("fingerprint", str), ("typed", dict)):
        if not isinstance(stored.get(name), kind):
            raise BadInput(f"{path} is damaged: it has no {name}")
    stored["out"] = given["resume"]
    for name, value in given.items():
        same = value in (stored.get(name), stored["typed"].get(name))
        if not (same or name in MOVABLE or (name == "out" and Path(value).resolve() == path.parent.resolve())):
            flag = "--" + name.replace("_", "-")
            raise BadInput(f"{flag} {value} conflicts with the run in {path.parent}, which has {stored.get(name)}")
        if name in PATHS and same and not os.path.exists(value):
            continue  # the first command again, from another folder: the stored path still leads to the file
        if name in MOVABLE or name in PATHS:
            stored[name] = value
    if "device" not in given and stored["device"] != "cpu" and not torch.cuda.is_available():
        stored["device"] = "auto"
    return stored


# ---------------------------------------------------------------- writing a run


def check_out(out: str | None, ours: str = "") -> None:
    """Refuse an --out in which we would overwrite something, other than the file `ours`."""
    if out and Path(out).is_file():
        raise BadInput(f"--out {out} is a file, not a folder")
    for name in OUR_FILES if out else ():
        if name != ours and (Path(str(out)) / name).exists():
            raise BadInput(f"--out {out} already holds a run ({name}): choose another, or carry it on with --resume")


def claim(out: str | None, script: str, first: str) -> Path:
    """Make the folder that --out names, or a new one under runs/. Its `first` file is made at once, empty, which
    only one of two racing runs can do."""
    check_out(out)
    for attempt in itertools.count(1):
        path = Path(out or f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}{f'-{attempt}' * (attempt > 1)}")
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


def make_out(out: str | None, answers: str) -> Path:
    """One folder, for all ranks, for the "predictions" or "assignments" of --predict."""
    return devices.from_rank_zero(lambda: claim(out, answers, f"{answers}.csv"))


class Run:
    """Makes the run's folder or, with --resume, restores `model` and the optimisers from it."""

    def __init__(
        self,
        script: str,
        args: argparse.Namespace,
        data: Data,
        encoder: Encoder | None,
        model: nn.Module,
        optimisers: list[Optimiser],
    ) -> None:
        self.args, self.encoder, self.model, self.optimisers = args, encoder, model, optimisers
        self.device = next(model.parameters()).device
        self.about = {"format": FORMAT, "script": script, "classes": data.classes, "shape": [*data.train.x.shape[1:]]}
        self.step, self.began = 0, time.monotonic()
        self.rows: list[dict[str, Any]] = []
        self.names: list[str] = []  # of the step's statistics, whose sums since the last row are `sums`
        self.sums, self.summed = torch.zeros(0, device=self.device), 0
        self.mark = (0, self.began)  # the step and time from which the speed is measured
        if args.resume and args.fingerprint != data.fingerprint:
            raise BadInput(f"--dataset {args.dataset} has other images or labels than the run in {args.resume} had")
        self.path: Path = devices.from_rank_zero(lambda: self._open(data))
        if args.resume and (checkpoint := devices.from_rank_zero(self._last_checkpoint)):
            self._restore(checkpoint)
        devices.agree(model)

    def _open(self, data: Data) -> Path:
        self.config: dict[str, Any] = {**vars(self.args), **self.about, "resume": None, "fingerprint": data.fingerprint}
        for name, words in PATHS.items():  # so that --resume works from any folder
            if (value := self.config.get(name)) and value not in words and os.path.exists(value):
                self.config[name] = os.path.abspath(value)
        self.config["versions"] = {name: metadata.version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
        if self.args.resume:
            path = Path(self.args.resume)
            for leftover in (*path.glob(".*.????????.tmp"), *path.glob("sheets/.*.????????.tmp")):
                leftover.unlink()  # from a kill in mid-write
            return path
        path = claim(self.args.out, str(self.about["script"]), "config.json")
        self.config["out"] = str(path)
        try:
            with atomic(path / "config.json") as file:
                file.write(json.dumps(self.config, indent=2).encode())
        except BaseException:
            (path / "config.json").unlink()  # no run began, so the same command may try again
            raise
        return path

    def _last_checkpoint(self) -> dict[str, Any] | None:
        exists = (self.path / "checkpoint.pt").exists()  # if not, the run was stopped early and starts again
        return read_checkpoint(self.path, str(self.about["script"])) if exists else None

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        restore(self.model, checkpoint["model"])
        for optimiser, state in zip(self.optimisers, checkpoint["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        self.step, self.rows, self.names, self.summed = (checkpoint[key] for key in ("step", "rows", "names", "summed"))
        self.sums = checkpoint["sums"].to(self.device)
        self.began -= checkpoint["seconds"]
        self.mark = (self.step, time.monotonic())
        self._write_metrics()

    def announce(self, what: str) -> None:
        encoder = f"{self.args.encoder}{' (frozen)' * getattr(self.args, 'freeze', 0)}, " * bool(self.encoder)
        resumed = f", from step {self.step:,}" * bool(self.args.resume)
        say(f"{what}; preset {self.args.preset}, {encoder}{self.device}. Writing to {self.path}{resumed}")

    def steps(self, total: int, quicker: str) -> Iterator[int]:
        """The steps still to do. Seeds each, shows progress, and saves: by the clock, after each row of metrics, at
        the end, and on Ctrl-C or SIGTERM. `quicker` is the advice for a run that would take days."""
        caught: list[int] = []

        def finish_step(number: int, _: object) -> None:
            if caught and number == signal.SIGINT and devices.world_size() == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            caught.append(number)

        handlers = {number: signal.signal(number, finish_step) for number in (signal.SIGINT, signal.SIGTERM)}
        warm = self.step + 4 * (self.device.type == "cuda" or bool(self.args.compile))  # compiling is not stepping
        progress, saved, logged = Progress("step", warm, total, quicker), time.monotonic(), len(self.rows)
        try:
            while self.step < total:
                devices.seed(self.device, self.args.seed, self.step, devices.rank())
                yield self.step
                self.step += 1
                if self.step == warm:
                    progress = Progress("step", warm, total, quicker)
                progress.show(self.step)
                stop = caught[0] if caught else 0
                if self.step % 16 == 0 or self.device.type == "cpu":  # reading from a GPU makes the host wait
                    self.check_finite(weights=False)
                    if devices.world_size() > 1:
                        stop = int(devices.gather(torch.tensor([stop], device=self.device)).max())
                elif devices.world_size() > 1:
                    stop = 0  # ranks stop together, or one would wait for the other for ever
                # A row of metrics brings a checkpoint, unless rows come so fast that saving would be the work.
                wait = min(self.args.save_seconds, 5 if len(self.rows) > logged else self.args.save_seconds)
                if stop or self.step == total or time.monotonic() - saved >= wait:
                    self.save()
                    saved, logged = time.monotonic(), len(self.rows)
                if stop:
                    say(f"Stopped and saved at step {self.step:,}. Carry on with --resume {self.path}")
                    sys.exit(128 + stop)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def add(self, statistics: Mapping[str, Tensor]) -> None:
        """Count one step's statistics toward the next row, without reading them from the device."""
        values = torch.stack(list(statistics.values()))
        devices.average([values])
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
        counter, *rest = row
        values = {name: float(f"{v:.6g}") if isinstance(v := row[name], float) else v for name in rest}
        self.rows.append({counter: row[counter], "seconds": round(time.monotonic() - self.began, 2)} | values)
        self._write_metrics()
        parts = [f"{name} {row[name]:.4f}" for name in shown if row.get(name) is not None]
        say("  ".join([f"{counter} {row[counter]}", duration(self.rows[-1]["seconds"]), *parts]))

    def _write_metrics(self) -> None:
        if devices.rank() == 0 and self.rows:
            header = list({name: None for row in reversed(self.rows) for name in row})
            write_csv(self.path / "metrics.csv", header, [[row.get(name) for name in header] for row in self.rows])

    def check_finite(self, weights: bool = True) -> None:
        """Stop a run that has blown up, before its numbers are used or saved."""
        tensors = [self.sums, *(self.model.state_dict().values() if weights else ())]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            kept = "The last good checkpoint stays. " * (self.path / "checkpoint.pt").exists()
            raise BadInput(
                f"the loss or the weights are no longer finite at step {self.step:,}. {kept}Try a lower --lr"
            )

    def save(self) -> None:
        if devices.rank() > 0:
            return
        self.check_finite()
        checkpoint = self.about | {
            "config": self.config,
            # The encoder's tensors are among the model's, and torch.save stores them once.
            "encoder": self.encoder and {"spec": self.encoder.spec, "weights": self.encoder.state_dict()},
            "model": self.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "seconds": time.monotonic() - self.began,
            **{key: getattr(self, key) for key in ("step", "rows", "names", "sums", "summed")},
        }
        content = io.BytesIO()  # torch's own writer would hide a full disk behind another error
        torch.save(checkpoint, content)
        with atomic(self.path / "checkpoint.pt") as file:
            file.write(content.getbuffer())
