import itertools
import math

import pytest
import torch
from runs import SCRIPTS, answers, last, rows, train

import pec_cdc
import promatch
from fewlabels import checkpoints, devices, run_folder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = ("--device", "cuda")


@pytest.mark.parametrize("half", ["bf16", "fp16"])
@pytest.mark.parametrize("more", ["", "--optimiser sgd --lr 0.05 --weight-decay 0.0005 --augment fixed"])
def test_promatch_learns_the_digits_in_both_precisions(tmp_path, half, more):
    more += f" --precision {half}"
    promatch.main(["--steps", "400", "--n-labels", "200", "--out", str(tmp_path), *CUDA, *more.split()])
    assert last(tmp_path, "test_acc") > 0.85


@pytest.mark.parametrize(
    ("script", "more"),
    [
        *((script, "") for script in SCRIPTS),
        ("promatch", "--guesser learner --augment glimpse --contrast 0.25 --warm-up 0.8"),
        ("pec_cdc", "--preset scratch"),
    ],
)
def test_graph_replay_gives_the_losses_of_plain_steps(script, more, bars, tmp_path, monkeypatch):
    graphed = train(script, bars, tmp_path / "graphed", *CUDA, *more.split())
    monkeypatch.setattr(devices, "WARM_UP_STEPS", math.inf)
    plain = train(script, bars, tmp_path / "plain", *CUDA, *more.split())
    column = "loss_pec" if script == "pec_cdc" else "loss"
    assert last(graphed, column) == pytest.approx(last(plain, column), rel=0.1)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_a_run_moves_between_devices(script, first, then, bars, tmp_path, monkeypatch):
    steps = run_folder.Run.steps
    with monkeypatch.context() as patch, pytest.raises(SystemExit):

        def stop_early(run, *args, **kwargs):
            yield from itertools.islice(steps(run, *args, **kwargs), 5)
            raise SystemExit

        patch.setattr(run_folder.Run, "steps", stop_early)
        train(script, bars, tmp_path, "--device", first, "--save-seconds", 0)
    SCRIPTS[script].main(["--resume", str(tmp_path), "--device", then])
    assert checkpoints.read_checkpoint(tmp_path, script)["step"] == 12
    assert (tmp_path / "features.npz").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_data_too_large_for_the_device_streams(script, bars, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert not devices.place(torch.zeros(9), torch.device("cuda")).is_cuda
    assert (train(script, bars, tmp_path, *CUDA) / "features.npz").exists()


@pytest.mark.parametrize("variant", pec_cdc.VARIANTS)
def test_every_variant_clusters_embeddings_and_images(variant, blobs, bars, tmp_path):
    assert last(train("pec_cdc", blobs, tmp_path / "table", "--variant", variant, *CUDA), "acc") > 0.9
    assert (
        len(rows(train("pec_cdc", bars, tmp_path / "images", "--variant", variant, *CUDA) / "assignments.csv")) == 180
    )


@pytest.mark.parametrize(("script", "name"), [("promatch", "predictions.csv"), ("pec_cdc", "assignments.csv")])
def test_a_frozen_vit_trains_and_predicts(script, name, bars, tmp_path):
    frozen = ("--preset", "frozen", "--encoder", "dinov2-small", "--weights", "none")
    run = train(script, bars, tmp_path / "run", *frozen, *CUDA)
    SCRIPTS[script].main(["--predict", str(run), "--dataset", str(bars), "--out", str(tmp_path / "new"), *CUDA])
    assert answers(tmp_path / "new" / name) == answers(run / name)


def test_overflowing_queues_keep_the_same_rows_as_on_the_cpu():
    here, there = promatch.PrototypeQueues(5, 4, 7), promatch.PrototypeQueues(5, 4, 7).cuda()
    for _ in range(3):
        batch = torch.randn(200, 7), torch.rand(200, 5), torch.randint(4, (200,))
        here.push(*batch)
        there.push(*(tensor.cuda() for tensor in batch))
    torch.testing.assert_close(here.state_dict(), there.cpu().state_dict(), rtol=0, atol=0)


def test_a_compiled_run_learns(tmp_path):
    promatch.main(["--steps", "300", "--compile", "--out", str(tmp_path), *CUDA])
    assert last(tmp_path, "test_acc") > 0.85
