import io
import json
import sys

import numpy as np
import pytest
from runs import SCRIPTS, flags, rows

import eval_cluster

every_script = pytest.mark.parametrize("script", SCRIPTS)


@every_script
def test_nobody_can_change_resolved_settings(script, bars, tmp_path):
    args = SCRIPTS[script].parse_args(flags(script, bars, tmp_path))
    before = dict(vars(args))
    for name in ("lr", "new"):
        with pytest.raises(AttributeError, match=f"`{name}` cannot change"):
            setattr(args, name, 7)
    with pytest.raises(AttributeError, match="`lr` cannot change"):
        del args.lr
    assert args.completed(lr=7).lr == 7 and vars(args) == before


@pytest.mark.parametrize("command", [*SCRIPTS.values(), eval_cluster], ids=lambda module: module.__name__)
def test_help_can_be_piped_where_there_are_no_greek_letters(command, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    with pytest.raises(SystemExit) as stop:
        command.main(["--help"])
    assert stop.value.code == 0 and b"--data-dir" in pipe.buffer.getvalue()


@pytest.mark.parametrize("dataset", ["cifar10", "svhn"])
@pytest.mark.parametrize(
    ("script", "more", "answers"),
    [("promatch", "--n-labels 4 --steps 2", "predictions.csv"), ("pec_cdc", "--epochs 1", "assignments.csv")],
)
def test_the_frozen_preset_works_on_a_benchmark(script, more, answers, dataset, tmp_path):
    asked = ["--dataset", dataset, "--preset", "frozen", "--data-dir", str(tmp_path), "--out", str(tmp_path / "run")]
    args = SCRIPTS[script].parse_args(asked)
    assert (args.encoder, args.weights, args.freeze) == ("dinov2-small", "hub", True)
    x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), dtype=np.uint8), np.arange(24) % 2
    np.savez(tmp_path / f"{dataset}.npz", train_x=x[:20], train_y=y[:20], test_x=x[20:], test_y=y[20:])
    SCRIPTS[script].main([*asked, *f"--encoder cnn-6-4 --weights none --device cpu {more}".split()])
    assert len(rows(tmp_path / "run" / answers)) == 24
    assert json.loads((tmp_path / "run/config.json").read_text())["freeze"]
