import copy
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import assert_same_weights, first_step, last, rows, train, weights
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import eval_cluster
import image_data
import pec_cdc
from fewlabels import devices
from fewlabels.features import centre_start
from fewlabels.features.encoder import Encoder
from fewlabels.features.trunk import Trunk, Views


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cluster_table(folder, x, *more):
    np.savez(folder / "table.npz", train_x=np.float32(x))
    return train("pec_cdc", folder / "table.npz", folder / "run", "--epochs", 1, *more)


def column(run, name):
    return np.array([float(row[name]) for row in rows(run / "assignments.csv")])


def assert_near(tensor, expected):
    np.testing.assert_allclose(tensor.detach(), expected, rtol=1e-4, atol=1e-6)


# ---------------------------------------------------------------- the equations


def plain_error(pec, z, c):
    """Eq. 5 for one image and one student."""
    z = (z - pec.input_mean) / pec.input_std
    hidden = F.gelu(F.layer_norm(z @ pec.w1[c] + pec.b1[c, 0], pec.b1.shape[2:]))
    return (hidden @ pec.w2[c] + pec.b2[c, 0] - (pec.teacher(z) - pec.output_mean) / pec.output_std).norm() ** 2


@pytest.mark.parametrize("dim", [6, 32])  # each has its own way to the own students' errors
@torch.no_grad()
def test_the_batched_students_equal_one_network_for_each_cluster(dim):
    pec, z, cluster = pec_cdc.PEC(dim, 3, wide=20, narrow=5, outputs=4), 3 * torch.randn(9, dim), torch.arange(9) % 3
    for tensor in (pec.b1, pec.w2, pec.b2):
        tensor.normal_()
    pec.standardise(z + 1)
    inputs = (z + 1 - pec.input_mean) / pec.input_std
    for standard in (inputs, (pec.teacher(inputs) - pec.output_mean) / pec.output_std):
        assert standard.mean(0).abs().max() < 1e-5 and standard.std() == pytest.approx(1)
    expected = torch.tensor([[plain_error(pec, row, c) for c in range(3)] for row in z])
    assert_near(pec.errors(z), expected)
    assert_near(pec.own_errors(z, cluster), expected[range(9), cluster])


def test_eq_6_and_7_normalise_the_scores():
    pec, errors = pec_cdc.PEC(2, 4, 2, 2, 2), 5 * torch.rand(6, 4)
    pec.errors = lambda z: errors
    pec.alpha.fill_(0.7)
    scores = [[math.exp(-0.7 * error) for error in row] for row in errors.tolist()]
    expected = [[score / sum(row) for score in row] for row in scores]
    assert_near(pec(None).softmax(1), expected)


def test_alpha_makes_the_confidence_independent_of_the_errors_scale():
    errors = torch.rand(51, 4)
    small, large = (e * pec_cdc.alpha_from(e) for e in (errors, 1000 * errors))
    assert_near(small, large)
    assert pec_cdc.alpha_from(torch.ones(5, 3)).isfinite()


@pytest.mark.parametrize("own_score", [False, True])
@pytest.mark.parametrize("capacity", [1, 12, 60])
def test_eq_13_to_15_keep_each_clusters_quota(capacity, own_score):
    cluster = torch.tensor([0] * 35 + [1] * 18 + [3] * 6 + [4])[torch.randperm(60)]  # 2 and 5 are empty
    conf = torch.randint(2, 9, (60,)) / 8  # with ties
    score, expected = torch.randn(60) if own_score else conf, []
    for c in range(6):
        members = [i for i in range(60) if cluster[i] == c]
        quota = math.floor(sum(sorted(conf[members].tolist(), reverse=True)[:capacity]))
        expected += sorted(members, key=lambda i: -score[i])[:quota]
    assert pec_cdc.select(cluster, conf, score, 6, capacity).nonzero()[:, 0].tolist() == sorted(expected) != []


def test_eq_16_is_the_mean_cross_entropy():
    logits, cluster = torch.randn(7, 3), torch.randint(3, (7,))
    terms = [math.log(sum(map(math.exp, row))) - row[c] for row, c in zip(logits.tolist(), cluster, strict=True)]
    assert_near(pec_cdc.clustering_loss(logits, cluster), sum(terms) / 7)


@pytest.mark.parametrize("cluster", [[0, 0, 5, 0, 2, 0, 5], [3] * 7, list(range(7))])
def test_eq_17_weighs_the_clusters_equally(cluster):
    errors = torch.rand(7)
    means = [np.mean([errors[i] for i in range(7) if cluster[i] == c]) for c in set(cluster)]
    assert_near(pec_cdc.pec_loss(errors, torch.tensor(cluster)), np.mean(means))


def test_cdcs_loss_is_a_soft_cross_entropy_less_the_means_entropy():
    logits, p, mini = torch.randn(8, 3), torch.randn(8, 3).softmax(1), [0, 4, 0, 2, 4, 4, 0, 0]
    q, expected = logits.softmax(1).tolist(), 0
    for c in range(3):
        for i in range(8):
            expected -= np.mean([p[j, c] for j in range(8) if mini[j] == mini[i]]) * math.log(q[i][c]) / 8
        mean = np.mean([row[c] for row in q])
        expected += mean * math.log(mean)
    assert_near(pec_cdc.calibration_loss(logits, p, torch.tensor(mini)), expected)


def test_the_neighbours_vote_is_their_mean_rescaled_to_the_sizes():
    p, near, sizes = torch.randn(20, 3).softmax(1), torch.randint(20, (20, 4)), [12.0, 6.0, 2.0]
    votes = [[np.mean([p[j, c] for j in row]) for c in range(3)] for row in near]
    for _ in range(10):
        totals = [sum(row[c] for row in votes) for c in range(3)]
        votes = [[row[c] * sizes[c] / totals[c] for c in range(3)] for row in votes]
        votes = [[vote / sum(row) for vote in row] for row in votes]
    found = pec_cdc.neighbour_vote(p, near, torch.tensor(sizes))
    assert_near(found, votes)
    np.testing.assert_allclose(found.sum(0), sizes, atol=0.01)
    assert pec_cdc.neighbour_vote(torch.eye(3)[[0] * 20], near, torch.ones(3)).isfinite().all()


@pytest.mark.parametrize("n_clusters", [2, 5])
@pytest.mark.parametrize(("n", "share"), [(1000, 0), (1000, 0.4), (1000, 1), (0, 0.4)])
def test_label_noise_makes_exactly_its_share_wrong(n, share, n_clusters):
    cluster = torch.arange(n) % n_clusters
    noisy = pec_cdc.corrupt(cluster, share, n_clusters)
    shifts = Counter(((noisy - cluster) % n_clusters).tolist())
    assert n - shifts[0] == share * n and set(noisy.tolist()) <= set(range(n_clusters))
    assert all(shifts[s] == pytest.approx(share * n / (n_clusters - 1), rel=0.3) for s in range(1, n_clusters))


@pytest.mark.parametrize(("loss", "trained"), [("loss_pec", {"pec"}), ("loss_clu", {"encoder", "head"})])
def test_only_the_clustering_loss_reaches_the_encoder(loss, trained, bars, tmp_path):
    update, inputs = first_step("pec_cdc", bars, tmp_path, "--variant", "pec-cdc")
    model, optimiser, _ = update.args
    optimiser.scaled = lambda _: torch.zeros((), requires_grad=True)  # so that the losses keep their graphs
    optimiser.step = lambda _: None
    update(*inputs)[loss].backward()
    reached = [name for name, p in model.named_parameters() if p.grad is not None]
    assert {name.split(".")[0] for name in reached} == trained and not any("teacher" in name for name in reached)


def test_a_whole_epoch_equals_algorithm_1_in_plain_loops(bars, tmp_path, monkeypatch):
    """The script's own loop, from its start to the end of its first epoch. The views are fixed, so both see them."""
    views = Views(weak=lambda x: x.roll(1, 3) / 255, strong=lambda x: 0.8 * x.flip(2) / 255)
    start, batches, seen = pec_cdc.start, devices.batches, {"batches": []}

    def watched_start(args, model, *features):
        start(args, model, *features)
        seen["model"] = copy.deepcopy(model)

    def watched_batches(*args):
        for batch in batches(*args):
            seen["batches"].append(batch.tolist())
            yield batch

    monkeypatch.setattr(pec_cdc, "image_views", lambda args: views)
    monkeypatch.setattr(pec_cdc, "start", watched_start)
    monkeypatch.setattr(devices, "batches", watched_batches)
    more = "--preset cifar10 --teacher-width 32 --student-width 8 --pec-outputs 4 --alpha 0.5 --precision fp32"
    run = train("pec_cdc", bars, tmp_path, *more.split(), "--epochs", 1, "--batch", 32)
    model, x = seen["model"], image_data.load(str(bars)).all.x

    @torch.no_grad()
    def phase_1():
        members, selected = {c: [] for c in range(3)}, {}
        for i, z in enumerate(model.encoder.eval()(views.weak(x))):
            scores = [math.exp(-0.5 * plain_error(model.pec, z, c)) for c in range(3)]
            members[int(np.argmax(scores))].append((max(scores) / sum(scores), i))
        for c in range(3):
            candidates = sorted(members[c], reverse=True)[: 180 // 3]
            selected |= {i: c for _, i in candidates[: math.floor(sum(conf for conf, _ in candidates))]}
        return selected

    selected, drawn = phase_1(), [i for batch in seen["batches"] for i in batch]
    assert 32 < len(selected) < 180 and set(drawn) == set(selected) and len(drawn) < len(selected) + 32
    groups = [{"params": model.encoder.parameters(), "lr": 5e-5}, {"params": model.head.parameters()}]
    clustering, students = torch.optim.Adam(groups, 1e-4), torch.optim.Adam(model.pec.parameters(), 1e-4)
    before, losses = copy.deepcopy(model.state_dict()), []
    for batch in seen["batches"]:
        p = model.head.train()(model.encoder.train()(views.strong(x[batch]))).softmax(1)
        loss_clu = -sum(p[b, selected[i]].log() for b, i in enumerate(batch)) / len(batch)
        errors = {}
        for i, z in zip(batch, model.encoder.eval()(views.weak(x[batch])).detach(), strict=True):
            errors.setdefault(selected[i], []).append(plain_error(model.pec, z, selected[i]))
        loss_pec = sum(sum(own) / len(own) for own in errors.values()) / len(errors)
        for loss, optimiser in ((loss_clu, clustering), (loss_pec, students)):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        losses.append([loss_clu.item(), loss_pec.item()])

    assert [last(run, "loss_clu"), last(run, "loss_pec")] == pytest.approx(np.mean(losses, 0), rel=1e-3)
    saved = weights(run)
    torch.optim.swa_utils.update_bn([x / 255], torch.nn.Sequential(model.encoder, model.head))
    # BatchNorm cancels the bias before it, so that one's gradient is rounding noise, which Adam magnifies.
    for name in {name for name, p in model.named_parameters() if p.requires_grad} - {"head.0.bias"}:
        moved = model.state_dict()[name] - before[name]
        assert (saved[name] - before[name] - moved).norm() < 0.02 * moved.norm(), name
    assert {i: c for i, c in enumerate(saved["pseudo_label"].tolist()) if c >= 0} == phase_1()
    assert saved["assigned"].tolist() == model.head.eval()(model.encoder(x / 255)).argmax(1).tolist()


# ---------------------------------------------------------------- the paper's preset, and the variants


def test_the_papers_preset_has_the_papers_size():
    args = pec_cdc.parse_args(["--dataset", "cifar10", "--moco-ckpt", "moco.pt", "--n-clusters", "10"])
    encoder = Encoder((3, 32, 32), args.encoder)
    model = pec_cdc.PECCDC(args, Trunk(encoder, None, encoder.dim), 10)
    assert sum(p.numel() for p in model.pec.parameters()) == pytest.approx(10.4e6, rel=0.02)
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(21.81e6, rel=0.01)


def test_the_papers_preset_starts_as_cdc_does_and_projects_nothing(bars, tmp_path, monkeypatch):
    spread_apart, layers = centre_start.spread_apart, []
    monkeypatch.setattr(
        centre_start, "spread_apart", lambda centres: layers.append(spread_apart(centres)) or layers[-1]
    )
    more = "--preset cifar10 --variant cdc --lr 1e-30 --teacher-width 8 --student-width 8"
    model = first_step("pec_cdc", bars, tmp_path, *more.split())[0].args[0]
    assert not model.encoder.space.state_dict() and [layer.shape for layer in layers] == [(512, 16), (3, 512)]
    for head in (model.head, model.calibration):
        torch.testing.assert_close([head[0].weight, head[3].weight], layers)
        assert head[0].bias.abs().max() < 1e-9 and head[3].bias.abs().max() < 1e-9


def test_cdcs_centres_are_pushed_apart_by_plain_sgd(monkeypatch):
    monkeypatch.setattr(centre_start, "STEPS", 30)
    centres = F.normalize(torch.randn(4, 6))
    z, w = (centres.clone().requires_grad_() for _ in range(2))
    sgd = torch.optim.SGD([z, w], 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 30)
    for _ in range(30):
        sgd.zero_grad()
        logits = 5 * F.cosine_similarity(z.relu()[:, None], w[None], dim=2)
        F.cross_entropy(logits, torch.arange(4)).backward()
        sgd.step()
        schedule.step()
    torch.testing.assert_close(centre_start.spread_apart(centres), w.detach())


@pytest.mark.parametrize(
    ("variant", "assigner", "calibrator"),
    [("pec-cdc", "head", "pec"), ("cdc", "head", "calibration"), ("pec-clu-cdc", "pec", "calibration")],
)
def test_a_variant_builds_what_it_uses_and_reports_its_calibrator(variant, assigner, calibrator, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(120) % 3
    x = np.float32(1.5 * np.eye(8)[y] + rng.normal(size=(120, 8)))  # they overlap, so the confidences differ
    np.savez(tmp_path / "table.npz", train_x=x, train_y=y)
    run = train("pec_cdc", tmp_path / "table.npz", tmp_path / "run", "--variant", variant, "--epochs", 1)
    assert {name.split(".")[0] for name in weights(run) if "." in name} == {"pec", assigner, calibrator}
    model = pec_cdc.PECCDC(pec_cdc.parse_args(["--resume", str(run)]), Trunk(None, None, 8), 120).eval()
    model.load_state_dict(weights(run))
    z = pec_cdc.load_model(run).trunk(torch.from_numpy(x))
    head_confidence, cluster = getattr(model.requires_grad_(False), assigner)(z).softmax(1).max(1)
    confidence = getattr(model, calibrator)(z).softmax(1)[range(120), cluster]
    assert column(run, "cluster").tolist() == cluster.tolist()
    np.testing.assert_allclose(column(run, "confidence"), confidence, atol=2e-4)
    correct = eval_cluster.matched(y, cluster.numpy())
    expected = [eval_cluster.ece(each.numpy(), correct) for each in (confidence, head_confidence)]
    assert [last(run, "ece"), last(run, "ece_head")] == pytest.approx(expected, abs=1e-4)
    assert expected[0] != pytest.approx(expected[1], abs=1e-3)


def test_our_variant_builds_no_calibration_head(blobs, tmp_path):
    run = train("pec_cdc", blobs, tmp_path, "--variant", "pec-neighbours", "--epochs", 1)
    assert {name.split(".")[0] for name in weights(run) if "." in name} == {"head", "pec"}


# ---------------------------------------------------------------- whole runs


@pytest.mark.parametrize("variant", pec_cdc.VARIANTS)
def test_every_variant_clusters_the_blobs(variant, blobs, tmp_path, capsys):
    pec_cdc.main(["--dataset", str(blobs), "--out", str(tmp_path), *f"--variant {variant} --epochs 1".split()])
    run, said, table = tmp_path, capsys.readouterr().out, rows(tmp_path / "metrics.csv")
    assert f"\n{variant}: 240 images into 4 clusters" in said and "warning" not in said
    assert [row["epoch"] for row in table] == ["0", "1"] and last(run, "selected") > 0.5
    assert last(run, "ari") == pytest.approx(adjusted_rand_score(np.arange(240) % 4, column(run, "cluster")), abs=1e-5)
    assert last(run, "acc") > 0.98 and list(rows(run / "assignments.csv")[0])[:3] == ["image", "cluster", "confidence"]


def test_uneven_clusters_stay_uneven_and_the_metrics_need_no_labels(tmp_path):
    rng, y = np.random.default_rng(0), np.repeat(range(4), [200, 90, 45, 20])
    run = cluster_table(tmp_path, 2 * rng.normal(size=(4, 24))[y] + rng.normal(size=(355, 24)), "--n-clusters", 4)
    assert adjusted_rand_score(y, column(run, "cluster")) > 0.95
    sizes = Counter(column(run, "cluster")).values()
    assert (last(run, "smallest_cluster"), last(run, "largest_cluster")) == (min(sizes), max(sizes))
    assert last(run, "neighbour_agreement") > 0.9 and last(run, "changed") < 0.05
    assert not rows(run / "metrics.csv")[-1].get("acc")


def test_labels_only_ever_score(bars, tmp_path):
    arrays, more = dict(np.load(bars)), ("--n-clusters", 3, "--epochs", 1, "--batch", 90)
    np.savez(tmp_path / "scrambled.npz", **arrays | {"train_y": np.random.default_rng(0).integers(3, size=150)})
    np.savez(tmp_path / "absent.npz", train_x=arrays["train_x"], test_x=arrays["test_x"])
    run = train("pec_cdc", bars, tmp_path / "true", *more)
    for name in ("scrambled", "absent"):
        assert_same_weights(run, train("pec_cdc", tmp_path / f"{name}.npz", tmp_path / name, *more))
    assert last(run, "acc") > last(tmp_path / "scrambled", "acc")


def test_label_noise_reaches_the_pseudo_labels(blobs, tmp_path):
    more = "--variant pec-cdc --start kmeans --label-noise 0.4 --epochs 1 --lr 1e-5"
    saved = weights(train("pec_cdc", blobs, tmp_path, *more.split()))
    wrong = (saved["pseudo_label"] != saved["assigned"])[saved["pseudo_label"] >= 0]
    assert wrong.float().mean().item() == pytest.approx(0.4, abs=0.02)


def test_novelty_ranks_strangers_above_new_members(blobs, tmp_path):
    x = np.load(blobs)["train_x"]
    run = cluster_table(tmp_path, x[:200], "--n-clusters", 4)
    np.savez(tmp_path / "new.npz", train_x=np.r_[x[200:], 2 * np.random.default_rng(1).normal(size=(40, 24))])
    pec_cdc.main(["--predict", str(run), "--dataset", str(tmp_path / "new.npz"), "--out", str(tmp_path / "new")])
    assert roc_auc_score(np.arange(80) >= 40, column(tmp_path / "new", "novelty")) > 0.9


# ---------------------------------------------------------------- when it goes badly


def test_an_empty_selection_is_reported_and_the_run_ends(tmp_path, capsys):
    run = cluster_table(tmp_path, np.eye(6), "--n-clusters", 6, "--variant", "pec-cdc", "--alpha", 1e-6)
    assert "no image is confident enough" in capsys.readouterr().out
    assert last(run, "selected") == 0 and len(column(run, "cluster")) == 6


def test_rows_that_are_nearly_all_identical_are_reported_as_a_collapse(tmp_path, capsys):
    run = cluster_table(tmp_path, np.eye(5)[[0] * 49 + [1]], "--n-clusters", 3)
    assert re.search(r"collapse: one cluster holds (98|100)% of .* hardly tells", capsys.readouterr().out)
    assert np.isfinite([column(run, "confidence"), column(run, "novelty")]).all()


def test_dead_clusters_are_named(tmp_path, capsys):
    run = cluster_table(tmp_path, np.eye(5)[np.arange(30) % 2], "--n-clusters", 4)
    dead = sorted(set(range(4)) - set(column(run, "cluster")))
    assert len(dead) == 2 and f"clusters {dead} are empty" in capsys.readouterr().out


@pytest.mark.parametrize(("n", "variant"), [(2, "cdc"), (5, "pec-neighbours")])
def test_as_many_clusters_as_images(n, variant, tmp_path):
    run = cluster_table(tmp_path, np.eye(n), "--n-clusters", n, "--variant", variant)
    assert sorted(column(run, "cluster")) == list(range(n))


def test_an_impossible_number_of_clusters_gets_one_line_and_no_folder(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .*more than the 6 images$"):
        cluster_table(tmp_path, np.eye(6), "--n-clusters", 7)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dataset", ["digits", "cifar100"])
def test_a_benchmark_without_an_encoder_prints_the_moco_command(dataset, tmp_path):
    with pytest.raises(SystemExit) as stop:
        pec_cdc.main(["--dataset", dataset, "--data-dir", str(tmp_path), "--out", str(tmp_path / "run")])
    assert f"python moco.py --dataset {dataset} --data-dir {tmp_path} --out runs/moco" in stop.value.code
    assert "--moco-ckpt runs/moco/checkpoint.pt" in stop.value.code and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("dataset", "rate"), [("cifar10", 5e-5), ("cifar20", 1e-5), ("cifar100", 1e-5)])
def test_a_benchmark_gets_the_papers_method_and_settings(dataset, rate):
    args = pec_cdc.parse_args(["--dataset", dataset, "--moco-ckpt", "moco.pt"])
    assert (args.variant, args.epochs, args.batch, args.lr, args.encoder_lr) == ("pec-cdc", 100, 256, 1e-4, rate)
    assert (args.freeze, args.start, args.pca) == (False, "cdc", 0)
