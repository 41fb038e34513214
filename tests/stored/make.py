"""Write a tiny, half-finished run of each script into format-N/, beside this file.

    python tests/stored/make.py

Run it when run_folder.FORMAT rises, and keep the older folders: later code must still open them.
"""

import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent))

import moco  # noqa: E402
import pec_cdc  # noqa: E402
import promatch  # noqa: E402
from fewlabels import run_folder  # noqa: E402

RUNS = {  # 12 steps each
    "promatch": (promatch, "--n-labels 8 --steps 12 --batch 8 --unlabelled-batch 8 --eval-every 4"),
    "moco": (moco, "--epochs 3 --batch 12 --hidden 16"),
    "pec_cdc": (pec_cdc, "--epochs 3 --batch 15 --weights moco/checkpoint.pt"),
}
STEPS = run_folder.Run.steps


def half(run: run_folder.Run, total: int, quicker: str) -> Iterator[int]:
    run.config |= {"dataset": "digits.npz", "weights": run.args.weights}  # as typed: no path of this machine
    (run.path / "config.json").write_text(json.dumps(run.config, indent=2) + "\n")
    for step in STEPS(run, total, quicker):
        if step + 1 == total // 2:
            signal.raise_signal(signal.SIGTERM)
        yield step


def main() -> None:
    folder = HERE / f"format-{run_folder.FORMAT}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    torch.set_num_threads(1)
    digits = np.load(HERE.parent.parent / "samples" / "digits.npz")
    x, y = (digits[name][digits["train_y"] < 2][:60] for name in ("train_x", "train_y"))
    np.savez_compressed("digits.npz", train_x=x[:48], train_y=y[:48], test_x=x[48:], test_y=y[48:])
    data = ["--dataset", "digits.npz", "--device", "cpu"]
    for name, (script, flags) in RUNS.items():
        try:
            with mock.patch.object(run_folder.Run, "steps", half):
                script.main([*data, "--out", name, "--encoder", "cnn-6-2", *flags.split()])
        except SystemExit as stop:
            if stop.code != 128 + signal.SIGTERM:
                raise
        if script is not moco:  # what the half-trained model answers today
            script.main([*data, "--predict", name, "--out", "answers"])
            next(Path("answers").glob("*.csv")).rename(f"{name}.csv")
            shutil.rmtree("answers")


if __name__ == "__main__":
    main()
