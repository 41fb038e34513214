"""The scripts under torchrun. One launch runs this file as two gloo processes, which record what they did."""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageFile
from runs import ROOT, SCRIPTS, answers, assert_same_weights, before_step, flags, rows, untimed_metrics, weights

from fewlabels import devices, label_split, run_folder
from fewlabels.ranks import waiting_room

CASES = {  # script, flags
    "promatch": ("promatch", ""),
    "promatch-frozen": ("promatch", "--preset frozen --weights none"),
    "promatch-fast": ("promatch", "--preset fast"),
    "pec_cdc-scratch": ("pec_cdc", "--preset scratch"),
    "freematch": ("freematch", ""),
    "flexmatch": ("freematch", "--threshold flexmatch"),
    "moco": ("moco", ""),
    "pec_cdc": ("pec_cdc", "--variant pec-cdc"),
}
ANSWERS = {"promatch": "predictions.csv", "pec_cdc": "assignments.csv"}


def record(script, argv, stop_at=None):
    """Run a command on this rank. With `stop_at`, rank 1 alone gets SIGTERM in that step."""
    seen = {"status": 0, "batches": [], "written": [], "decoded": [], "patient": []}
    steps, batches, draw, replace = run_folder.Run.steps, devices.batches, label_split.draw, os.replace

    def watched_steps(run, *args, **kwargs):
        for s in steps(run, *args, **kwargs):
            if s == stop_at and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            yield s
        seen["model"] = run.method.state_dict()

    def watched_batches(*args):
        for batch in batches(*args):
            seen["batches"].append(batch.tolist())
            yield batch

    def watched_draw(*args):
        seen["split"] = vars(split := draw(*args))
        return split

    def watched_replace(source, target):
        seen["written"].append(Path(target).name)
        replace(source, target)

    def watched_load(image, load=ImageFile.ImageFile.load):
        seen["decoded"].append(image.size)
        return load(image)

    def watched_barrier(group=None, barrier=dist.barrier):
        seen["patient"].append(group is waiting_room())
        barrier(group)

    dist.barrier()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as said:
        patch.setattr(run_folder.Run, "steps", watched_steps)
        patch.setattr(devices, "batches", watched_batches)
        patch.setattr(label_split, "draw", watched_draw)
        patch.setattr(os, "replace", watched_replace)
        patch.setattr(ImageFile.ImageFile, "load", watched_load)
        patch.setattr(dist, "barrier", watched_barrier)
        try:
            SCRIPTS[script].main(argv)
        except SystemExit as stop:
            seen["status"] = stop.code
    return seen | {"said": said.getvalue()}


def drive(bars):
    devices.start("cpu")
    seen = {}
    for case, (script, more) in CASES.items():
        seen[case, "whole"] = record(script, flags(script, bars, case, *more.split()))
        seen[case, "stopped"] = record(script, flags(script, bars, f"{case}-broken", *more.split()), stop_at=4)
        seen[case, "resumed"] = record(script, ["--resume", f"{case}-broken"])
    for script in SCRIPTS:
        seen[script, "odd"] = record(script, flags(script, bars, "odd", "--batch", 7))
    for script in ANSWERS:
        argv = ["--predict", script, "--dataset", bars, "--device", "cpu"]
        seen[script, "predict"] = record(script, [*argv, "--out", f"{script}-answers"])
        seen[script, "predict-anywhere"] = record(script, argv)
    seen["photos", "whole"] = record("moco", flags("moco", "photos", "from-photos", "--epochs", 1))
    torch.save(seen, f"rank{dist.get_rank()}.pt")

    # Last, rank 1 fails in the middle of a run, while rank 0 waits for its gradients.
    def fail(run):
        if dist.get_rank() == 1:
            raise OSError("rank 1 lost its disk")

    before_step(pytest.MonkeyPatch(), 2, fail)
    SCRIPTS["promatch"].main(flags("promatch", bars, "failing"))


@pytest.fixture(scope="module")
def folder(bars, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "photos").mkdir()
    for number, pixels in enumerate(np.load(bars)["train_x"][:20]):
        Image.fromarray(pixels).save(folder / "photos" / f"{number}.png")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(folder), "GLOO_SOCKET_IFNAME": loopback}
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    argv = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", __file__, bars]
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert (folder / "rank0.pt").exists(), result.stderr
    (folder / "ending").write_text(f"{result.returncode}\n{result.stderr}")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_ranks_end_with_the_same_weights_queues_and_selection(case, ranks, folder):
    # MoCo's key network normalises by each batch, so nothing reads the running statistics that each rank keeps.
    saved = {name: t for name, t in weights(folder / case).items() if not re.match(r"key\..*\.running_", name)}
    for seen in (rank[case, "whole"] for rank in ranks):
        assert seen["status"] == 0
        torch.testing.assert_close({name: seen["model"][name] for name in saved}, saved, rtol=0, atol=0)


def test_the_queues_and_the_selection_hold_both_ranks_images(folder):
    assert weights(folder / "moco")["oldest"] == 12 * 32
    assert weights(folder / "promatch")["queues.filled"].tolist() == [4, 4, 4]
    selected = weights(folder / "pec_cdc")["pseudo_label"] >= 0
    assert selected[:90].any() and selected[90:].any()


@pytest.mark.parametrize("case", ["promatch", "promatch-frozen"])
def test_ranks_have_the_same_split(case, ranks, folder):
    first, second = (rank[case, "whole"]["split"] for rank in ranks)
    torch.testing.assert_close(first, second)
    written = [i for i, row in enumerate(rows(folder / case / "split.csv")) if row["role"] == "labelled"]
    assert sorted(second["labelled"].tolist()) == written and len(written) == 12


@pytest.mark.parametrize(("script", "size"), [("promatch", 8), ("moco", 32), ("pec_cdc", 48)])
def test_each_rank_takes_its_own_half_of_a_batch(script, size, ranks):
    first, second = (rank[script, "whole"]["batches"] for rank in ranks)
    assert {len(batch) for batch in first + second} == {size // 2}
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))


def test_only_rank_zero_writes_and_prints(ranks):
    assert not any(seen["written"] or seen["said"] for seen in ranks[1].values())
    for case in CASES:
        assert {"config.json", "metrics.csv", "checkpoint.pt"} <= set(ranks[0][case, "whole"]["written"])


@pytest.mark.parametrize("case", CASES)
def test_a_signal_to_one_rank_stops_both_and_resume_loses_nothing(case, ranks, folder):
    assert [rank[case, run]["status"] for run in ("stopped", "resumed") for rank in ranks] == [143, 143, 0, 0]
    assert "Stopped and saved at step 5." in ranks[0][case, "stopped"]["said"]
    whole, broken = folder / case, folder / f"{case}-broken"
    assert_same_weights(broken, whole)
    assert untimed_metrics(broken) == untimed_metrics(whole)
    for name in {path.name for path in whole.glob("*.csv")} - {"metrics.csv"}:
        assert rows(broken / name) == rows(whole / name)


@pytest.mark.parametrize("script", ANSWERS)
def test_predict_writes_the_runs_own_answers_into_one_folder(script, ranks, folder):
    assert [rank[script, run]["status"] for run in ("predict", "predict-anywhere") for rank in ranks] == [0] * 4
    name = ANSWERS[script]
    (unnamed,) = folder.glob(f"runs/{Path(name).stem}-*")
    assert answers(folder / f"{script}-answers" / name) == answers(unnamed / name) == answers(folder / script / name)


def test_only_one_rank_decodes_a_folder(ranks):
    first, second = (rank["photos", "whole"] for rank in ranks)
    assert first["status"] == second["status"] == 0
    assert len(first["decoded"]) >= 20 and not second["decoded"]


@pytest.mark.parametrize("case", CASES)
def test_ranks_wait_for_the_reading_and_the_answers_where_nccl_cannot_time_out(case, ranks):
    assert [rank[case, "whole"]["patient"] for rank in ranks] == [[True] * 3] * 2


def test_a_rank_that_fails_ends_the_whole_launch(folder):
    status, *errors = (folder / "ending").read_text().splitlines()
    assert status == "1" and "error: rank 1 lost its disk" in errors


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_batch_that_does_not_divide_gets_one_line(script, ranks, folder):
    assert {rank[script, "odd"]["status"] for rank in ranks} == {
        "error: a batch of 7 does not divide among 2 processes"
    }
    assert not (folder / "odd").exists()


if __name__ == "__main__":
    drive(*sys.argv[1:])
