"""Whole tiny runs on a second device, which refuses any tensor that was left on the wrong one."""

import numpy as np
import pytest
import torch
from pretend_gpu import DEVICE, Misplaced, pretend_gpu
from runs import SCRIPTS, answers, assert_same_weights, flags, stop_after, train

from fewlabels import devices

FROZEN = "--preset frozen --weights none"
SMALL_PEC = "--teacher-width 16 --student-width 8 --pec-outputs 8"
CASES = {  # script, data, flags
    "promatch": ("promatch", "bars", "--n-val 9"),
    "promatch-frozen": ("promatch", "bars", FROZEN),
    "promatch-fine-tuned": ("promatch", "bars", "--preset fine-tune --weights none"),
    "promatch-table": ("promatch", "blobs", ""),
    "promatch-learner": ("promatch", "bars", "--guesser learner --augment glimpse --contrast 1 --warm-up 0.5"),
    "pec_cdc-scratch": ("pec_cdc", "bars", "--preset scratch --epochs 2"),
    "moco": ("moco", "bars", "--epochs 1"),
    "pec_cdc": ("pec_cdc", "bars", "--epochs 1"),
    "pec_cdc-paper": ("pec_cdc", "bars", f"--preset cifar10 --variant cdc {SMALL_PEC} --epochs 1"),
    "pec_cdc-frozen": ("pec_cdc", "bars", f"{FROZEN} --variant pec-cdc --label-noise 0.1 --epochs 1 --min-steps 4"),
    "pec_cdc-count": ("pec_cdc", "unlabelled", "--epochs 1 --min-steps 4"),
    "pec_cdc-table": ("pec_cdc", "blobs", "--epochs 1 --min-steps 4"),
    "freematch": ("freematch", "bars", ""),
    "flexmatch-table": ("freematch", "blobs", "--threshold flexmatch"),
}
THERE = ("--device", "cuda")


@pytest.fixture(autouse=True)
def brief_start(monkeypatch):
    monkeypatch.setattr(SCRIPTS["pec_cdc"], "START_STEPS", 5)


@pytest.fixture
def unlabelled(blobs, tmp_path):
    np.savez(tmp_path / "unlabelled.npz", train_x=np.load(blobs)["train_x"])
    return tmp_path / "unlabelled.npz"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: torch.nn.Linear(3, 1)(there),
        lambda there: torch.ones(3)[there.long()],
        lambda there: there[:2].exp().numpy(),
        lambda there: np.asarray(there),
        lambda there: torch.rand(3, device=there.device, generator=torch.Generator()),
    ],
)
def test_it_refuses_what_a_gpu_refuses(mistake):
    with pretend_gpu(), pytest.raises(Misplaced):
        mistake(torch.ones(3).to(DEVICE))


def test_it_allows_what_a_gpu_allows():
    with pretend_gpu():
        there = torch.nn.Linear(3, 3).to(DEVICE)(torch.ones(3, device=DEVICE)).detach()
        result = (there * torch.tensor(0.0))[torch.tensor([0, 2])].copy_(torch.ones(2))
        assert result.device == DEVICE and result.cpu().numpy().tolist() == [1, 1]


@pytest.mark.parametrize("case", CASES)
def test_a_run_trains_resumes_and_predicts_there(case, request, tmp_path):
    script, data, more = CASES[case]
    dataset, run, module = request.getfixturevalue(data), tmp_path / "run", SCRIPTS[script]
    with pretend_gpu():
        stop_after(2, script, flags(script, dataset, run, *more.split(), *THERE))
        module.main(["--resume", str(run), *THERE])
        if script != "moco":
            module.main(["--predict", str(run), "--out", str(tmp_path / "new"), *THERE])
            assert {t.device for t in module.load_model(run, DEVICE).state_dict().values()} == {DEVICE}
    assert (run / "features.npz").exists()
    for name in ("predictions.csv", "assignments.csv"):
        if (run / name).exists():
            assert answers(tmp_path / "new" / name) == answers(run / name)


@pytest.mark.parametrize("script", SCRIPTS)
def test_fine_tuning_on_streamed_data_learns_what_it_does_on_the_cpu(script, bars, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "place", lambda x, device: x)
    encoder = train("moco", bars, tmp_path / "encoder", "--epochs", 1)
    more = "--weights", encoder, "--precision", "fp32", *(["--epochs", 1] if script in ("moco", "pec_cdc") else [])
    with pretend_gpu():
        there = train(script, bars, tmp_path / "there", *more, *THERE)
    assert_same_weights(there, train(script, bars, tmp_path / "here", *more))
