"""The exercises of docs/teaching.md: each one's own edit is made to a copy, and its own commands are run."""

import re
import runpy
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from runs import ROOT, before_step, last, rows, train, weights

import promatch
from fewlabels import checkpoints

BRIEF = "--steps 6 --batch 4 --unlabelled-batch 4 --device cpu"


@pytest.fixture(autouse=True)
def course(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), dtype=np.uint8)):
        path = Path("photos", ("cat", "dog", "unlabelled")[number % 3], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def exercise(title, script="promatch"):
    """The edited copy's `main`, and the flags of each command in the section."""
    section = (ROOT / "docs/teaching.md").read_text("utf-8").split(f"## {title}\n")[1].split("\n## ")[0]
    (diff,) = re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    text = (ROOT / f"{script}.py").read_text("utf-8")
    assert text.count(old) == 1
    Path("mine.py").write_text(text.replace(old, new), "utf-8")
    return runpy.run_path("mine.py")["main"], list(map(shlex.split, re.findall(r"python mine\.py (.*)", section)))


def test_a_new_loss_term_is_logged_and_learnt_from():
    main, (command,) = exercise("Add a loss term")
    main([*command, *BRIEF.split()])
    promatch.main(["--out", "plain", *BRIEF.split()])
    run = Path("runs/entropy")
    assert 0 < last(run, "loss_entropy") <= np.log(10)
    terms = [last(run, name) for name in ("loss_x", "loss_u", "loss_pc")]
    assert last(run, "loss") == pytest.approx(sum(terms) + 0.1 * last(run, "loss_entropy"), rel=1e-4)
    assert not torch.equal(weights(run)["net.head.weight"], weights(Path("plain"))["net.head.weight"])


def test_an_own_backbone_trains_resumes_and_predicts(monkeypatch):
    main, (first, resume, predict) = exercise("Use your own backbone")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        before_step(patch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
        main([*first, *BRIEF.split()])
    main(resume)
    main(predict)
    assert last(Path("runs/own"), "step") == 6 and weights(Path("runs/own"))["net.head.weight"].shape == (10, 256)
    assert len(rows("answers/predictions.csv")) == 12
    with pytest.raises(SystemExit, match=r"^error: cannot build --encoder my-net"):
        promatch.main([*predict[:-1], "others"])


@pytest.mark.parametrize("script", ["moco", "pec_cdc"])
def test_the_same_edit_gives_the_other_scripts_that_backbone(script, bars, monkeypatch):
    main, _ = exercise("Use your own backbone", script)
    monkeypatch.setattr(f"{script}.main", main)
    run = train(script, bars, Path("run"), "--encoder", "my-net", "--epochs", 1)
    assert np.load(run / "features.npz")["train_x"].shape == (150, 256)


def test_own_weights_are_loaded_whole():
    main, (command,) = exercise("Use your own encoder weights")
    state = torchvision.models.mobilenet_v3_small(num_classes=2).state_dict()
    torch.save(state, "mobilenet.pt")
    main([*command, *BRIEF.split()])
    stored = checkpoints.read_checkpoint("runs/mobilenet")["encoder"]["weights"]
    assert all(torch.equal(stored[f"net.{name}"], t) for name, t in state.items() if name.startswith("features"))
    assert len(rows("runs/mobilenet/predictions.csv")) == 12

    del state["features.0.0.weight"]
    torch.save(state, "mobilenet.pt")
    with pytest.raises(SystemExit, match=r"missing \(1\): features\.0\.0\.weight"):
        main([*command[:-1], "other"])
