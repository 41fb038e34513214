"""Runs that earlier code wrote, with stored/make.py, must still open. If one fails, read the old format too."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from runs import SCRIPTS, rows

from fewlabels import checkpoints

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("format-*/*/checkpoint.pt"))
HALF_DONE = [run for run in RUNS if not run.endswith("finished")]
ANSWERING = [run for run in RUNS if (STORED / f"{run}.csv").exists()]


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    """A copy of the run, beside its data, in the working directory."""
    monkeypatch.chdir(shutil.copytree((STORED / run).parent, tmp_path / "stored"))
    return Path(Path(run).name)


def script_of(folder):
    return SCRIPTS[json.loads((folder / "config.json").read_text())["script"]]


def answers_in(folder):
    (path,) = (path for path in map(Path(folder).joinpath, ("predictions.csv", "assignments.csv")) if path.exists())
    return rows(path)


def assert_same_answers(then, now, tolerance):
    for old, new in zip(then, now, strict=True):
        for column, value in old.items():
            if column in ("confidence", "novelty"):
                assert float(new[column]) == pytest.approx(float(value), rel=tolerance, abs=tolerance / 10)
            elif column not in ("given", "suspect"):  # they are about the labels, which --predict is not given
                assert new[column] == value


def test_every_format_has_stored_runs():
    assert {run.split("/")[0] for run in RUNS} == {f"format-{n + 1}" for n in range(checkpoints.FORMAT)}


@pytest.mark.parametrize("run", HALF_DONE)
def test_it_resumes_to_the_end_that_it_had_then(folder):
    before, metrics = checkpoints.read_checkpoint(folder), rows(folder / "metrics.csv")
    script_of(folder).main(["--resume", str(folder)])
    after, all_metrics = checkpoints.read_checkpoint(folder), rows(folder / "metrics.csv")
    assert after["step"] > before["step"] and len(all_metrics) > len(metrics)
    assert any(not torch.equal(t, after["model"][name]) for name, t in before["model"].items())
    assert all(old.items() <= new.items() for old, new in zip(metrics, all_metrics, strict=False))
    assert (folder / "features.npz").exists()
    if Path(f"{folder}-finished.csv").exists():
        assert_same_answers(rows(f"{folder}-finished.csv"), answers_in(folder), 0.02)
        script_of(folder).main(["--predict", str(folder), "--out", "answers", "--device", "cpu"])
        for row, again in zip(answers_in(folder), answers_in("answers"), strict=True):
            assert again["confidence"] == row["confidence"]


@pytest.mark.parametrize("run", ANSWERING)
def test_it_predicts_what_it_did_then(folder):
    script_of(folder).main(["--predict", str(folder), "--out", "answers", "--device", "cpu"])
    assert_same_answers(rows(f"{folder}.csv"), answers_in("answers"), 2e-3)


@pytest.mark.parametrize("run", [run for run in RUNS if run not in HALF_DONE])
def test_a_finished_run_is_left_as_it_is_and_can_be_scored(folder, capsys):
    import eval_cluster

    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    script_of(folder).main(["--resume", str(folder)])
    assert all(path.read_bytes() == content for path, content in before.items())
    eval_cluster.main([str(folder)])
    assert "probe_top1" in capsys.readouterr().out


@pytest.mark.parametrize("run", [run for run in RUNS if Path(run).name in SCRIPTS])
def test_its_encoder_serves_as_moco_ckpt(folder):
    flags = f"--dataset digits.npz --moco-ckpt {folder}/checkpoint.pt --freeze --epochs 1 --device cpu --out new"
    SCRIPTS["pec_cdc"].main(flags.split())
    old, new = (checkpoints.read_checkpoint(run)["encoder"] for run in (folder, "new"))
    torch.testing.assert_close(new["weights"], old["weights"], rtol=0, atol=0)
    assert len(rows("new/assignments.csv")) == 60


@pytest.mark.parametrize("run", RUNS)
def test_it_is_small_and_names_no_machines_path(folder):
    assert sum(path.stat().st_size for path in folder.iterdir()) < 500_000
    for text in ((folder / "config.json").read_text(), json.dumps(checkpoints.read_checkpoint(folder)["config"])):
        assert not re.search(r'"(/|~|[A-Za-z]:\\)', text)
