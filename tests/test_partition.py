"""The searches for a partition and for a count, and the confidence that follows from them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import rows
from sklearn.metrics import adjusted_rand_score, silhouette_samples

import eval_cluster
import pec_cdc
from fewlabels.answers import cluster_confidence
from fewlabels.features import count, kmeans, mixture, neighbours, partition, to_cluster
from fewlabels.features.graph import NeighbourGraph

UNEVEN = {"10:1": [150, 80, 40, 15], "85%": [300, 14, 13, 13, 13], "95:5": [380, 20]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def groups(sizes, apart=7.0):
    """Groups that all vary much along three directions, so that k-means would rather halve a large one."""
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x = torch.randn(len(y), 40) + apart * torch.eye(40)[y]
    x[:, -3:] *= 2.5
    return x @ torch.linalg.qr(torch.randn(40, 40))[0], y


def search(x, n_clusters=None):
    return to_cluster.Search(x, to_cluster.fit_to_cluster(x, None, 128, x.device), n_clusters, 15, seed=0)


def run_on(x, folder, *flags):
    """Each row's cluster and confidence."""
    np.savez(folder / "table.npz", train_x=x.numpy())
    pec_cdc.main(["--dataset", str(folder / "table.npz"), "--out", str(folder / "run"), "--device", "cpu", *flags])
    answers = rows(folder / "run" / "assignments.csv")
    return np.array([int(row["cluster"]) for row in answers]), np.array([float(row["confidence"]) for row in answers])


def test_the_graphs_sums_equal_a_dense_matrixs():
    z, cluster = F.normalize(torch.randn(30, 5)), torch.arange(30) % 3
    graph, members = NeighbourGraph(z, 4), F.one_hot(cluster).float()
    dense = graph.sums(torch.eye(30))
    torch.testing.assert_close(dense, dense.T)
    assert float(dense.sum()) == pytest.approx(1) and not dense.diag().any()
    assert dense.gather(1, neighbours.nearest_others(z, 4)).all()
    torch.testing.assert_close(graph.between(cluster, 3), members.T @ dense @ members)
    assert graph.cut(cluster) == pytest.approx(1 - float(graph.between(cluster, 3).trace()), abs=1e-6)
    torch.testing.assert_close(graph.add_votes(torch.zeros(30, 3), cluster, 2), 2 * F.normalize(dense, 1) @ members)


def test_a_merges_gain_is_the_change_in_fit():
    x, y = groups([30, 20, 10, 5])
    model = mixture.Mixture(x, NeighbourGraph(F.normalize(x), 3))
    gains = model.gains(mixture.shares(y), kmeans.means(model.white, y), size_weight=1)
    for a, b in ((0, 1), (1, 3), (2, 3)):
        merged = kmeans.renumbered(torch.where(y == b, a, y))
        assert gains[a, b] == pytest.approx(model.fit(merged) - model.fit(y), abs=1e-4)


def test_only_pairs_that_prefer_each_other_merge_and_the_best_first():
    worth = torch.zeros(5, 5)
    worth[0, 1], worth[1, 2], worth[3, 4] = 5, 4, 1
    assert mixture.merge_best(worth, 1).tolist() == [0, 0, 1, 2, 3]
    assert mixture.merge_best(worth, 3).tolist() == [0, 0, 1, 2, 2]


def test_silhouettes_equal_scikit_learns():
    x, y = groups([12, 7, 1])
    expected = silhouette_samples(x.numpy(), y.numpy(), metric="sqeuclidean")
    np.testing.assert_allclose(count.silhouettes(x, y), expected, atol=1e-4)


@pytest.mark.parametrize("sizes", [[80] * 5, [12] * 5, *UNEVEN.values()], ids=["even", "60", *UNEVEN])
def test_groups_of_any_size_are_found_with_their_count_or_without(sizes):
    x, y = groups(sizes, apart=10)
    assert adjusted_rand_score(y, search(x, len(sizes)).partition) > 0.95
    assert adjusted_rand_score(y, search(x).partition) > 0.95


def test_a_small_group_is_found_where_k_means_halves_the_large_one():
    x, y = groups(UNEVEN["95:5"], apart=6)
    assert adjusted_rand_score(y, kmeans.kmeans(x, 2, restarts=10)) < 0.2
    assert adjusted_rand_score(y, search(x, 2).partition) > 0.85


def test_an_outlier_takes_no_cluster():
    x, y = groups([60, 60, 60])
    found = search(torch.cat([x, 15 * torch.randn(1, 40)]), 3).partition
    assert adjusted_rand_score(y, found[:-1]) > 0.95


@pytest.mark.parametrize("n", [2, 3, 5, 7, 11])
def test_any_few_rows_get_any_count(n):
    x = torch.randn(n, 6)
    assert [len(search(x, c).partition.unique()) for c in range(2, n + 1)] == list(range(2, n + 1))
    assert 2 <= search(x).counts[0].n_clusters <= n


def test_the_close_counts_are_those_that_score_nearly_as_well():
    ranked = [count.Option(n, score, torch.zeros(1)) for n, score in ((5, 1), (7, 0.99), (4, 0.95), (6, 0.5))]
    assert count.close_counts(ranked) == [4, 7]


def test_rows_beyond_the_sample_take_their_neighbours_cluster(monkeypatch):
    monkeypatch.setattr(neighbours, "ANCHORS", 40)
    y = torch.arange(200) % 4
    near = neighbours.nearest_others(F.normalize(torch.eye(4)[y] + 0.05 * torch.randn(200, 4)), 3, anchors=40)
    assert torch.equal(partition.extended(neighbours.sample(y, 40), near), y)


def test_only_a_small_clusters_border_is_shielded(monkeypatch):
    monkeypatch.setattr(partition, "SMALL_CLUSTER", 3)
    cluster, near = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2]), torch.tensor([[3], [6], [0], [0], [5], [4], [7], [0]])
    assert partition.shielded(near, cluster)[:, 0].tolist() == [3, 1, 0, 0, 5, 4, 7, 7]


def test_the_epochs_keep_small_clusters(tmp_path):
    x, y = groups([300, 8, 8, 8], apart=8)
    cluster, _ = run_on(x, tmp_path, "--n-clusters", "4")
    assert eval_cluster.matched(y.numpy(), cluster)[y > 0].mean() > 0.9


def test_many_copies_of_one_row_take_no_cluster(tmp_path):
    x, y = groups([40, 40, 40])
    cluster, _ = run_on(torch.cat([x, 3 * torch.randn(1, 40).repeat(30, 1)]), tmp_path, "--n-clusters", "3")
    assert len(cluster) == 150 and adjusted_rand_score(y, cluster[:120]) > 0.95


def test_a_run_without_a_count_says_what_it_chose_and_keeps_it(tmp_path, capsys):
    x, y = groups([60, 40, 20], apart=10)
    cluster, _ = run_on(x, tmp_path)
    assert "Chose 3 clusters." in capsys.readouterr().out and adjusted_rand_score(y, cluster) == 1
    pec_cdc.main(["--resume", str(tmp_path / "run")])
    assert "Chose" not in capsys.readouterr().out and pec_cdc.load_model(tmp_path / "run").n_clusters == 3


@pytest.mark.parametrize(("n_clusters", "low", "high"), [(6, 0.9, 1), (2, 0, 0.55)])
def test_too_few_clusters_are_doubted(n_clusters, low, high, tmp_path):
    x, _ = groups([40] * 6, apart=10)
    assert low < run_on(x, tmp_path, "--n-clusters", str(n_clusters))[1].mean() < high


def test_a_tie_shares_the_chance_of_a_match():
    cluster, other = torch.tensor([0, 0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 2, 2])
    assert cluster_confidence.matched(cluster, other).tolist() == [0.5, 0.5, 0.5, 0.5, 1, 1]


def test_the_confidence_is_bounded_in_size_and_falls_with_novelty(monkeypatch):
    monkeypatch.setattr(cluster_confidence, "BANK", 50)
    x, y = groups([60, 60])
    found, p = search(x), (5.0 * F.one_hot(y)).softmax(1)
    fitted = cluster_confidence.fit(x, p, found.x, found.counts)
    restored = cluster_confidence.ClusterConfidence(**dict(fitted.named_buffers()))
    usual, strange = (restored(x, p, torch.full((120,), novelty)) for novelty in (1.0, 5.0))
    assert len(fitted.bank) == 50 and torch.equal(usual.argmax(1), y) and (usual.sum(1) <= 1 + 1e-6).all()
    assert (strange.amax(1) < usual.amax(1)).all()
