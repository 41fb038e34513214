"""Runs that earlier code wrote, with stored/make.py, must still open. If one fails, read the old format too."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from runs import SCRIPTS, rows

from fewlabels import run_folder

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, run_folder.FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    """A copy of one format's runs, as the working directory."""
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored"))
    return Path()


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_resumes_to_the_end(script, stored):
    run = stored / script
    before, metrics = run_folder.read_checkpoint(run, script), rows(run / "metrics.csv")
    SCRIPTS[script].main(["--resume", script])
    after = run_folder.read_checkpoint(run, script)
    assert (before["step"], after["step"]) == (6, 12)
    assert any(not torch.equal(t, after["encoder"]["weights"][n]) for n, t in before["encoder"]["weights"].items())
    *kept, _, _ = rows(run / "metrics.csv")
    assert all(old.items() <= new.items() for old, new in zip(metrics, kept, strict=True))
    assert (run / "features.npz").exists()


@pytest.mark.parametrize(("script", "name"), [("promatch", "predictions.csv"), ("pec_cdc", "assignments.csv")])
def test_it_predicts_what_it_did_then(script, name, stored):
    SCRIPTS[script].main(["--predict", script, "--dataset", "digits.npz", "--out", "answers", "--device", "cpu"])
    for old, new in zip(rows(f"{script}.csv"), rows(stored / "answers" / name), strict=True):
        for column, value in old.items():
            if column in ("confidence", "novelty"):
                assert float(new[column]) == pytest.approx(float(value), rel=2e-3, abs=2e-4)
            else:
                assert new[column] == value


@pytest.mark.parametrize("script", SCRIPTS)
def test_its_encoder_serves_as_moco_ckpt(script, stored):
    flags = f"--dataset digits.npz --moco-ckpt {script}/checkpoint.pt --freeze --epochs 1 --device cpu --out new"
    SCRIPTS["pec_cdc"].main(flags.split())
    old, new = (run_folder.read_checkpoint(run, None)["encoder"] for run in (script, "new"))
    torch.testing.assert_close(new["weights"], old["weights"], rtol=0, atol=0)
    assert len(rows(stored / "new" / "assignments.csv")) == 60


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_is_small_and_names_no_machines_path(script, stored):
    run = stored / script
    assert sum(path.stat().st_size for path in run.iterdir()) < 450_000
    for text in ((run / "config.json").read_text(), json.dumps(run_folder.read_checkpoint(run, script)["config"])):
        assert not re.search(r'"(/|~|[A-Za-z]:\\)', text)
