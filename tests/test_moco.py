import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import assert_same_weights, flags, last, rows, train, weights

import moco
from fewlabels import checkpoints, monitors
from fewlabels.features import pretrained
from fewlabels.features.trunk import Trunk, Views


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def run(bars, tmp_path_factory):
    return train("moco", bars, tmp_path_factory.mktemp("run"))


@pytest.fixture
def args(bars, tmp_path):
    return moco.parse_args(flags("moco", bars, tmp_path, "--queue", 10))


@pytest.fixture
def model(args):
    encoder = pretrained.encoder_for(args, (1, 12, 12))
    return moco.MoCo(args, Trunk(encoder, None, encoder.dim))


def step(args, model, views, momentum):
    optimiser = moco.make_optimiser(args, model, torch.float32)
    return moco.update(args, model, optimiser, views, images(6), torch.tensor(1.0), torch.tensor(momentum))


def images(n):
    return torch.randint(256, (n, 1, 12, 12), dtype=torch.uint8)


@pytest.mark.parametrize("temperature", [0.005, 0.2, 1])
def test_info_nce_is_eq_1(temperature):
    q, k, queue = (F.normalize(torch.randn(n, 6)) for n in (5, 5, 11))
    expected = 0
    for query, key in zip(q, k, strict=True):
        scores = [math.exp(float(query @ other) / temperature) for other in (key, *queue)]
        expected -= math.log(scores[0] / sum(scores)) / 5
    assert moco.info_nce(q, k, queue, temperature).item() == pytest.approx(expected, rel=1e-5)


def test_the_queue_is_a_ring_of_the_newest_keys(model):
    ring, slot = model.queue.tolist(), 0
    for size in (4, 4, 4, 10, 1, 7):
        keys = torch.randn(size, model.queue.shape[1])
        model.enqueue(keys)
        for key in keys.tolist():
            ring[slot], slot = key, (slot + 1) % 10
        assert model.queue.tolist() == ring


@pytest.mark.parametrize("groups", [1, 3, 4])
def test_keys_are_encoded_in_shuffled_groups_and_come_back_in_order(groups):
    views, seen = torch.arange(14), []

    def network(group):
        seen.append(group.tolist())
        return 2 * group

    assert torch.equal(moco.shuffled_keys(network, views, groups), 2 * views)
    assert len(seen) == groups and any(group != sorted(group) for group in seen)


def test_each_view_is_the_key_of_its_images_other_view(args, model):
    both = torch.rand(12, 1, 12, 12)
    (q1, q2), (k1, k2) = (F.normalize(network.eval()(both)).split(6) for network in (model.query, model.key))
    halves = [moco.info_nce(q, k, model.queue.clone(), args.temperature) for q, k in ((q1, k2), (q2, k1))]
    loss = step(args, model, Views(None, strong=lambda x: both), 0.75)["loss"]
    torch.testing.assert_close(loss, sum(halves) / 2, atol=1e-6, rtol=0)
    torch.testing.assert_close(model.queue[:6], k2)


def test_a_step_trains_the_query_network_and_the_key_network_follows_by_eq_2(args, model):
    before, queue = [p.clone() for p in model.key.parameters()], model.queue.clone()
    step(args, model, moco.image_views(args), 0.75)
    for old, key, query in zip(before, model.key.parameters(), model.query.parameters(), strict=True):
        torch.testing.assert_close(key, 0.75 * old + 0.25 * query)
    assert not torch.equal(next(model.query.parameters()), before[0])
    assert (model.queue != queue).any(1).tolist() == [True] * 6 + [False] * 4


def test_the_rate_warms_up_then_falls_while_the_momentum_rises():
    rates, momenta = zip(*(moco.schedules(step, 104, 4, 0.99) for step in range(105)), strict=True)
    assert [*rates[:5], rates[54], rates[104]] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 0.5, 0])
    assert (momenta[0], momenta[-1]) == pytest.approx((0.99, 0.999)) and list(momenta) == sorted(momenta)


def test_cifar_gets_the_usual_recipe():
    recipe = dict(encoder="resnet18", hidden=2048, queue=32768, temperature=0.2, momentum=0.99, optimiser="sgd", lr=0.3)
    recipe |= dict(batch=256, weight_decay=1e-4, warmup_epochs=10, epochs=1000, min_area=0.08, view="moco", flip=True)
    assert vars(moco.parse_args(["--dataset", "cifar10"])).items() >= recipe.items()


@pytest.mark.parametrize("preset", moco.PRESETS)
def test_every_preset_keeps_its_queue_smaller_than_the_fewest_images(preset, tmp_path):
    np.savez(tmp_path / "few.npz", train_x=images(8)[:, 0].numpy())
    run = train("moco", tmp_path / "few.npz", tmp_path / "run", "--preset", preset, "--epochs", 1)
    assert json.loads((run / "config.json").read_text())["batch"] <= len(weights(run)["queue"]) < 8
    assert 0 < last(run, "loss") < math.inf


def test_too_few_images_and_a_table_are_refused_before_a_folder_is_made(blobs, tmp_path):
    np.savez(tmp_path / "few.npz", train_x=images(7)[:, 0].numpy())
    for dataset, cause in ((tmp_path / "few.npz", "8 images or more"), (blobs, "table of embeddings")):
        with pytest.raises(SystemExit, match=cause):
            train("moco", dataset, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_logs_each_epoch_and_its_features_tell_the_classes_apart(run):
    table = rows(run / "metrics.csv")
    assert list(table[0]) == ["epoch", "seconds", "loss", "knn_acc", "lr", "images_per_second"]
    assert [row["epoch"] for row in table] == ["1", "2", "3"] and last(run, "knn_acc") > 0.8
    assert len(weights(run)["queue"]) < 150


@pytest.mark.parametrize("scrambled", [True, False], ids=["scrambled", "absent"])
def test_labels_and_test_images_leave_the_weights(scrambled, run, bars, tmp_path):
    labels = {"train_y": np.random.default_rng(0).integers(3, size=150)} if scrambled else {}
    np.savez(tmp_path / "other.npz", train_x=np.load(bars)["train_x"], **labels)
    other = train("moco", tmp_path / "other.npz", tmp_path / "run")
    assert_same_weights(run, other)
    assert bool(rows(other / "metrics.csv")[-1]["knn_acc"]) == scrambled


def test_the_monitor_scores_images_that_do_not_vote():
    y = torch.arange(60) % 3
    features = torch.eye(3)[y]
    assert monitors.knn_accuracy(features, y, 60) == 1
    y[50:55], y[55:57] = -1, 2 - y[55:57]  # five test images have no label, and one of the other five a wrong one
    assert monitors.knn_accuracy(features, y, 50) == pytest.approx(0.8)
    assert monitors.knn_accuracy(features, torch.full((60,), -1), 50) is None


def test_pec_cdc_starts_from_the_query_encoder(run, bars, tmp_path):
    more = "--moco-ckpt", run / "checkpoint.pt", "--freeze", "--epochs", 1
    found = checkpoints.read_checkpoint(train("pec_cdc", bars, tmp_path, *more))["encoder"]["weights"]
    found = {f"query.0.encoder.{name}": t for name, t in found.items()}
    expected = {name: t for name, t in weights(run).items() if name.startswith("query.0.")}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
