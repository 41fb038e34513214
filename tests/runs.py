"""Tiny runs of the scripts, and readers for what they write."""

import csv
import signal
from pathlib import Path

import pytest
import torch

import freematch
import moco
import pec_cdc
import promatch
from fewlabels import devices, run_folder

ROOT = Path(__file__).parent.parent
SCRIPTS = {"promatch": promatch, "moco": moco, "pec_cdc": pec_cdc, "freematch": freematch}
TINY = {
    "promatch": "--encoder cnn-6-4 --n-labels 12 --steps 12 --batch 8 --unlabelled-batch 8 --eval-every 4",
    "freematch": "--encoder cnn-6-4 --n-labels 12 --steps 12 --batch 8 --unlabelled-batch 8 --eval-every 4",
    "moco": "--encoder cnn-6-4 --epochs 3 --batch 32 --hidden 32",
    "pec_cdc": "--encoder cnn-6-4 --weights none --epochs 3 --batch 48",
}


def flags(script, dataset, out, *more):
    return ["--dataset", str(dataset), "--out", str(out), "--device", "cpu", *TINY[script].split(), *map(str, more)]


def train(script, dataset, out, *more):
    SCRIPTS[script].main(flags(script, dataset, out, *more))
    return out


def before_step(patch, step, action):
    """Call action(run) as this step begins."""
    steps = run_folder.Run.steps

    def watched(run, *args, **kwargs):
        for s in steps(run, *args, **kwargs):
            if s == step:
                action(run)
            yield s

    patch.setattr(run_folder.Run, "steps", watched)


def stop_after(step, script, argv):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        before_step(patch, step - 1, lambda _: signal.raise_signal(signal.SIGTERM))
        SCRIPTS[script].main(argv)


class FirstStep(Exception):
    """Ends a run where its first update would begin."""


def first_step(script, dataset, out, *more):
    """The script's `update` as its loop would first call it: a partial, and the tensors that remain to be passed."""
    replayed = devices.replayed

    def stop(step, device, compiled):
        def catch(*inputs):
            raise FirstStep(step, inputs)

        return replayed(catch, device)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(FirstStep) as caught:
        patch.setattr(devices, "replayed", stop)
        train(script, dataset, out, *more)
    return caught.value.args


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def answers(path):
    """A table of answers, without the columns that depend on which labels were given."""
    return [row | {"given": "", "suspect": ""} for row in rows(path)]


def last(run, column):
    return float(rows(run / "metrics.csv")[-1][column])


def untimed_metrics(run):
    return [row | {"seconds": "", "images_per_second": ""} for row in rows(run / "metrics.csv")]


def weights(run):
    return torch.load(run / "checkpoint.pt", weights_only=True, map_location="cpu")["model"]


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
