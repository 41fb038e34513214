"""FreeMatch's and FlexMatch's equations against plain loops. The tests of all scripts cover its runs."""

import copy
import math

import numpy as np
import pytest
import torch
from runs import first_step, last, rows, train

import freematch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sum_norm_of_ratios(p, h):
    ratios = [a / b if b else 0 for a, b in zip(p, h, strict=True)]
    return [ratio / sum(ratios) for ratio in ratios]


@pytest.mark.parametrize("mask", [[1] * 12, [1, 0] * 6, [1] + [0] * 11])
def test_the_fairness_term_is_minus_a_cross_entropy(mask):
    logits, p_mean, histogram = torch.randn(12, 3), torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.7, 0.3, 0])
    counted = [q for q, counts in zip(logits.softmax(1).tolist(), mask, strict=True) if counts]
    batch = sum_norm_of_ratios(np.mean(counted, 0), np.mean([np.eye(3)[np.argmax(q)] for q in counted], 0))
    running = sum_norm_of_ratios(p_mean.tolist(), histogram.tolist())
    expected = sum(a * math.log(b + 1e-12) for a, b in zip(running, batch, strict=True))
    found = freematch.fairness_loss(logits, torch.tensor(mask).bool(), p_mean, histogram)
    assert found.item() == pytest.approx(expected, rel=1e-4) and expected < 0


def test_with_no_image_that_counts_the_fairness_term_and_its_gradient_are_zero():
    logits, even = torch.randn(4, 3, requires_grad=True), torch.full((3,), 1 / 3)
    loss = freematch.fairness_loss(logits, torch.zeros(4, dtype=torch.bool), even, even)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@pytest.mark.parametrize(("n_unlabelled", "betas"), [(20, [3 / 16, 1 / 16, 0]), (5, [1, 1 / 3, 0])])
def test_flexmatchs_thresholds_warm_up_while_most_images_are_unused(n_unlabelled, betas):
    remembered = torch.tensor([0, 0, 0, 1] + [-1] * 30)
    expected = [0.9 * beta / (2 - beta) for beta in betas]
    assert freematch.curriculum_thresholds(remembered, n_unlabelled, 3, 0.9).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("threshold", ["freematch", "flexmatch"])
def test_a_steps_mask_and_memory_equal_plain_loops(threshold, blobs, tmp_path):
    more = ["--threshold", threshold, *(["--decay", 0.5] if threshold == "freematch" else ["--tau", 0.6])]
    step, (x, y, u, u_rows, *rest) = first_step("freematch", blobs, tmp_path, *more)
    args, model, optimiser, views = step.args
    model.net[1].weight.data.normal_(0, 0.3)
    model.tau.fill_(0.9)
    model.remembered[:230] = torch.arange(230) % 7 % 4
    before, plain = copy.deepcopy(model), views._replace(weak=views.plain, strong=views.plain)
    found = freematch.update(args, model, optimiser, plain, x, y, u, u_rows, *rest)

    p = before.net(views.plain(u)).softmax(1).detach().numpy()
    if threshold == "freematch":
        tau, p_mean = (0.9 + p.max(1).mean()) / 2, (0.25 + p.mean(0)) / 2
        thresholds = tau * p_mean / p_mean.max()
        assert model.histogram.tolist() == pytest.approx((0.25 + np.bincount(p.argmax(1), minlength=4) / len(p)) / 2)
    else:
        counts = np.bincount(before.remembered[:230])
        thresholds = 0.6 * counts / (2 * counts.max() - counts)
        for row, q in zip(u_rows, p, strict=True):
            assert model.remembered[row] == (q.argmax() if q.max() >= 0.6 else before.remembered[row])
    mask = [q.max() >= thresholds[q.argmax()] for q in p]
    assert found["mask_u"].item() == np.mean(mask) and any(mask)
    assert found["loss_u"].item() == pytest.approx(np.mean(mask * -np.log(p.max(1))), rel=1e-4)
    assert found["threshold"].item() == pytest.approx(thresholds.mean(), rel=1e-4)


@pytest.mark.parametrize("threshold", ["freematch", "flexmatch"])
def test_it_learns_and_its_thresholds_rise(threshold, bars, tmp_path):
    run = train("freematch", bars, tmp_path, "--steps", 80, "--eval-every", 20, "--threshold", threshold, "--lr", 0.03)
    assert last(run, "test_acc") > 0.8
    assert last(run, "threshold") > float(rows(run / "metrics.csv")[0]["threshold"])


def test_the_papers_settings():
    args = freematch.parse_args(["--dataset", "cifar10"])
    assert (args.encoder, args.batch, args.unlabelled_batch, args.lr, args.steps) == ("wrn-28-2", 64, 448, 0.03, 2**20)
    assert (args.decay, args.lambda_f, args.highest_threshold) == (0.999, 0.001, 1)
    assert freematch.parse_args(["--dataset", "svhn"]).highest_threshold == 0.95
