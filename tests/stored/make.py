"""Write tiny runs of each script into format-N/, beside this file: half-finished ones, and some that are finished.

    python tests/stored/make.py

Run it when checkpoints.FORMAT rises, and keep the older folders: later code must still open them. NAME.csv holds what a
run answers as it is stored, and NAME-finished.csv what it answers once it has been resumed to its end.
"""

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent))

import freematch  # noqa: E402
import moco  # noqa: E402
import pec_cdc  # noqa: E402
import promatch  # noqa: E402
from fewlabels import checkpoints, run_folder  # noqa: E402

DATA = ("digits.npz", "table.npz", "photos.csv")
DIGITS = "--dataset digits.npz --encoder cnn-6-2"
PHOTOS = "--dataset photos --preset frozen --encoder cnn-6-2 --weights none"
STEPS = "--steps 12 --batch 8 --unlabelled-batch 8 --eval-every 4"
EPOCHS = "--epochs 2 --batch 16 --teacher-width 16 --student-width 4 --pec-outputs 4"
RUNS = {
    "promatch": (promatch, f"{DIGITS} --n-labels 8 {STEPS}"),
    "freematch": (freematch, f"{DIGITS} --n-labels 8 {STEPS}"),
    "moco": (moco, f"{DIGITS} --epochs 3 --batch 12 --hidden 16"),
    "pec_cdc": (pec_cdc, f"{DIGITS} --preset cifar10 --weights moco/checkpoint.pt {EPOCHS}"),
    "promatch-fast": (promatch, f"{DIGITS} --preset fast --n-labels 8 {STEPS}"),
    "pec_cdc-scratch": (pec_cdc, f"{DIGITS} --preset scratch --weights moco/checkpoint.pt {EPOCHS}"),
    "promatch-photos": (promatch, f"{PHOTOS} {STEPS}"),
    "promatch-table": (promatch, f"--dataset table.npz --n-labels 9 {STEPS}"),
    "pec_cdc-photos": (pec_cdc, f"{PHOTOS} --labels photos.csv {EPOCHS}"),
    "pec_cdc-table": (pec_cdc, f"--dataset table.npz --variant cdc {EPOCHS}"),
}
KEPT_FINISHED = ("promatch-photos", "pec_cdc-photos")
ALL_STEPS = run_folder.Run.steps


def half(run: run_folder.Run, total: int, quicker: str) -> Iterator[int]:
    for step in ALL_STEPS(run, total, quicker):
        if step == total // 2:
            signal.raise_signal(signal.SIGTERM)
        yield step


def answers_in(folder: str) -> Path:
    return next(path for path in map(Path(folder).joinpath, ("predictions.csv", "assignments.csv")) if path.exists())


def write(name: str, script, flags: str) -> None:
    try:
        with mock.patch.object(run_folder.Run, "steps", half):
            script.main([*flags.split(), "--device", "cpu", "--precision", "fp32", "--out", name])
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
    if script is moco:
        return
    script.main(["--predict", name, "--device", "cpu", "--out", "answers"])
    answers_in("answers").rename(f"{name}.csv")
    shutil.rmtree("answers")

    finished = shutil.copytree(name, f"{name}-finished")
    script.main(["--resume", finished])
    shutil.copy(answers_in(finished), f"{finished}.csv")
    shutil.rmtree(Path(finished) / "sheets" if name in KEPT_FINISHED else finished)
    Path(finished, "review.html").unlink(missing_ok=True)  # it names this machine's paths


def main() -> None:
    folder = HERE / f"format-{checkpoints.FORMAT}"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(HERE / "format-1" / "photos", folder / "photos")
    for name in DATA:
        shutil.copy(HERE / "format-1" / name, folder)
    os.chdir(folder)
    torch.set_num_threads(1)
    with mock.patch.object(run_folder, "absolute", lambda name, value: value):  # as typed: no path of this machine
        for name, (script, flags) in RUNS.items():
            write(name, script, flags)


if __name__ == "__main__":
    main()
