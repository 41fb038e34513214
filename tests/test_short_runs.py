"""What our presets add for short runs from scratch: the contrastive loss, the learner's guesses, and regrouping."""

import math

import pytest
import torch
import torch.nn.functional as F
from runs import first_step, flags, last, rows, stop_after, train, weights

import pec_cdc
import promatch
from fewlabels import checkpoints, contrast
from fewlabels.features.trunk import Trunk, Views


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("trust", [0, 0.3, 1])
def test_the_contrastive_loss_equals_plain_loops(trust):
    loss, weak, strong, p = contrast.Contrast(5).eval(), torch.randn(6, 5), torch.randn(6, 5), torch.rand(6, 3)
    p = (5 * p).softmax(1)
    a, b = loss.projector(weak).detach(), loss.projector(strong).detach()
    terms = []
    for own, others in ((a, b), (b, a)):
        for i in range(6):
            pulls = [math.exp(F.cosine_similarity(own[i], others[j], dim=0) / 0.2) for j in range(6)]
            pardons = [1 if i == j else math.exp(-8 * trust * p[i] @ p[j]) for j in range(6)]
            terms.append(-math.log(pulls[i] / sum(x * y for x, y in zip(pulls, pardons, strict=True))))
    assert loss(weak, strong, p, trust).item() == pytest.approx(sum(terms) / 12, rel=1e-4)


@pytest.mark.parametrize(("step", "trust"), [(0, 0), (20, 0.25), (90, 1)])
def test_a_learners_step_learns_labels_and_contrast_from_the_pass_that_guesses(step, trust):
    args = promatch.parse_args("--preset fast --device cpu --steps 100 --lambda-pc 0 --debias 0 --tau 0.5".split())
    args, encoder = promatch.fitted_to(2, args), torch.nn.Linear(3, 4)
    encoder.dtype = torch.float32
    model = promatch.ProMatch(args, Trunk(encoder, None, 4, pretrained=False), torch.nn.Linear(4, 3))
    x, y, u = torch.randn(6, 3), torch.arange(6) % 3, 3 * torch.randn(10, 3)
    views = Views(lambda u: u + 0.1, lambda u: u.flip(1), lambda x: x - 0.1)

    (weak_z, weak_logits), (strong_z, strong_logits) = model.net(u + 0.1), model.net(u.flip(1))
    target = promatch.sharpen(weak_logits.softmax(1).detach(), 0.5)
    loss_u = ((target.amax(1) >= 0.5) * F.cross_entropy(strong_logits, target, reduction="none")).mean()
    unlabelled = trust * loss_u + args.contrast * model.net.contrast(weak_z, strong_z, target, trust)
    expected = F.cross_entropy(model.net(x - 0.1)[1], y) + args.lambda_u * unlabelled
    gradient = torch.autograd.grad(expected, encoder.weight)[0]

    seen = []
    encoder.weight.register_hook(seen.append)
    optimiser, numbers = promatch.make_optimiser(args, model.net), torch.tensor([step, 1.0])
    found = promatch.update(args, model, optimiser, views, x, y, u, torch.full((10,), -1), *numbers)
    torch.testing.assert_close([found["loss"], *seen], [expected, gradient])
    assert loss_u > 0 and not model.queues.features.requires_grad


def test_without_the_unlabelled_losses_fast_learns_from_the_labels_alone(bars, tmp_path):
    update, (x, y, u, *rest) = first_step(
        "promatch", bars, tmp_path, *"--preset fast --lambda-u 0 --lambda-pc 0".split()
    )
    found = update(x, y, torch.full_like(u, math.nan, dtype=torch.float32), *rest)
    assert found["loss"] == found["loss_x"] and "loss_contrast" not in found


@pytest.mark.parametrize(
    "more",
    [
        "--guesser ema",
        "--guesser model --augment fixed",
        "--labelled-view strong",
        "--weak-views 2 --strong-views 2",
        "--lambda-u 0",
        "--freeze",
    ],
)
def test_fast_takes_the_other_flags(more, bars, tmp_path):
    run = train("promatch", bars, tmp_path, "--preset", "fast", "--steps", 2, *more.split())
    assert 0 < last(run, "loss") < math.inf


def test_fast_suits_its_recipe_to_the_labels_but_keeps_what_was_typed_or_stored(bars, tmp_path, monkeypatch):
    def recipe(run):
        config = checkpoints.read_checkpoint(run)["config"]
        return config["guesser"], config["tau"], config["batch"]

    assert recipe(train("promatch", bars, tmp_path / "few", "--preset", "fast")) == ("learner", 0.95, 8)
    with monkeypatch.context() as patch:
        patch.setattr(promatch, "SCARCE_LABELS", 4)
        stop_after(3, "promatch", flags("promatch", bars, tmp_path / "many", "--preset", "fast"))
    promatch.main(["--resume", str(tmp_path / "many")])
    assert recipe(tmp_path / "many") == ("ema", 0.85, 8)


def test_regrouping_keeps_the_numbers_of_the_clusters_that_it_finds_again(blobs, tmp_path):
    update, _ = first_step("pec_cdc", blobs, tmp_path)
    model, args = update.args[0], pec_cdc.parse_args(["--dataset", str(blobs), "--n-clusters", "4"])
    z, old = update.args[2].plain(torch.arange(240)), model.assigned.clone()
    pec_cdc.regroup(args, model, z, (old + 1) % 4)
    assert len(old.unique()) == 4 and torch.equal(model.head(z).argmax(1), old)


def test_regrouping_leaves_a_wrong_start_behind(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabels.tasks.Clustering.first_partition", lambda _, z: torch.arange(len(z)) // 60)
    run = train("pec_cdc", blobs, tmp_path, "--epochs", 4, "--regroup", 1, "--lr", 1e-9)
    accuracies = [float(row["acc"]) for row in rows(run / "metrics.csv")]
    assert max(accuracies[:2]) < 0.6 and min(accuracies[2:]) > 0.95


def test_the_contrastive_loss_trains_the_clustering_encoder(bars, tmp_path):
    run = train("pec_cdc", bars, tmp_path, "--preset", "scratch", "--regroup", 0, "--epochs", 6)
    assert last(run, "loss_contrast") < float(rows(run / "metrics.csv")[1]["loss_contrast"])


def test_no_epochs_give_the_start_of_the_longer_run(bars, tmp_path):
    start, longer = (train("pec_cdc", bars, tmp_path / str(n), "--epochs", n) for n in (0, 1))
    before = weights(start)
    pec_cdc.main(["--resume", str(start)])
    (row,) = rows(start / "metrics.csv")
    assert (row | {"seconds": ""}).items() <= (rows(longer / "metrics.csv")[0] | {"seconds": ""}).items()
    assert [int(row["cluster"]) for row in rows(start / "assignments.csv")] == before["assigned"].tolist()
