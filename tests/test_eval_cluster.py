import math
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eval_cluster as ev

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The number of unique classes")


def noisy_clustering(rng, n, n_classes, n_clusters):
    truth = rng.choice(n_classes, n, p=rng.dirichlet(np.ones(n_classes)))
    guess = rng.permutation(max(n_classes, n_clusters))[truth] % n_clusters
    return truth, np.where(rng.random(n) < rng.random(), guess, rng.integers(n_clusters, size=n))


def reference_scores(truth, clusters):
    counts = metrics.cluster.contingency_matrix(truth, clusters)
    return {
        "acc": counts[linear_sum_assignment(counts, maximize=True)].sum() / len(truth),
        "nmi": metrics.normalized_mutual_info_score(truth, clusters),
        "ami": metrics.adjusted_mutual_info_score(truth, clusters),
        "ari": metrics.adjusted_rand_score(truth, clusters),
    }


def blobs(rng, n, n_clusters, width=8, spread=1.0):
    ids = rng.choice(n_clusters, n, p=rng.dirichlet(np.ones(n_clusters) * 2))
    return rng.normal(size=(n_clusters, width))[ids] + spread * rng.normal(size=(n, width)), ids


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2), (10, 10), (10, 3), (3, 10), (40, 60)])
def test_scores_equal_scikit_learn(shape):
    rng = np.random.default_rng(shape)
    for n in (1, 2, 3, 7, 50, 400, 3000):
        truth, clusters = noisy_clustering(rng, n, *shape)
        counts, expected = ev.confusion(truth, clusters), reference_scores(truth, clusters)
        assert np.array_equal(counts, metrics.cluster.contingency_matrix(truth, clusters))
        assert ev.scores(truth, clusters) == pytest.approx(expected, abs=1e-6)
        assert ev.accuracy(counts) == pytest.approx(expected["acc"])


def test_scores_of_many_rows_do_not_overflow():
    truth, clusters = noisy_clustering(np.random.default_rng(0), 300_000, 3, 4)
    assert ev.scores(truth, clusters) == pytest.approx(reference_scores(truth, clusters), abs=1e-6)


def test_cluster_ids_are_only_names_and_unlabelled_rows_are_left_out():
    truth, clusters = noisy_clustering(np.random.default_rng(1), 200, 4, 5)
    expected = pytest.approx(reference_scores(truth[50:], clusters[50:]))
    truth[:50] = -1
    for renamed in (clusters * 3, clusters - 2, clusters * 10**12, clusters.astype(str), clusters.astype(np.uint8)):
        assert ev.scores(truth, renamed) == expected
    assert ev.scores(np.full(200, -1), clusters) == {}


def test_empty_rows_and_columns_change_no_score():
    counts = np.array([[5, 1, 0], [2, 7, 3]])
    for metric in (ev.accuracy, ev.nmi, ev.ami, ev.ari):
        assert metric(np.pad(counts, 1)) == pytest.approx(metric(counts))


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (8, 8), (7, 20), (20, 7), (150, 150)])
def test_hungarian_equals_scipy(shape):
    rng = np.random.default_rng(shape)
    product = np.outer(rng.integers(9, size=shape[0]), rng.integers(9, size=shape[1]))
    for matrix in (rng.normal(size=shape), rng.integers(3, size=shape), rng.poisson(50, shape), product, 0 * product):
        rows, columns = ev.hungarian(matrix)
        assert len(set(rows)) == len(set(columns)) == min(shape) and list(rows) == sorted(rows)
        assert matrix[rows, columns].sum() == pytest.approx(matrix[linear_sum_assignment(matrix, True)].sum())


def test_ece_equals_a_plain_loop():
    rng = np.random.default_rng(2)
    confidence = np.r_[rng.random(500), 1.0, 1.0, 0.2]
    correct = rng.random(503) < confidence**2
    bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
    expected = sum(b.mean() * abs(confidence[b].mean() - correct[b].mean()) for b in bins)
    assert ev.ece(confidence, correct) == pytest.approx(expected)


def test_ece_is_measured_after_matching():
    truth, clusters = np.array([0, 0, 1, 1, 1, -1]), np.array([7, 7, 3, 3, 5, 3])
    assert ev.scores(truth, clusters, np.array([1, 1, 1, 1, 0.5, 0.1]))["ece"] == pytest.approx(0.5 / 5)


@pytest.mark.parametrize(("n", "n_clusters"), [(5, 2), (30, 25), (300, 7), (1500, 2), (1200, 40)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_geometry_equals_scikit_learn(n, n_clusters, dtype):
    x, ids = blobs(np.random.default_rng(n), n, n_clusters)
    x[1], ids[:2] = x[0], (0, 1)  # the same image in two clusters
    x = (x + 30).astype(dtype)
    exact = x.astype(np.float64)
    assert ev.silhouette(x, ids * 2) == pytest.approx(metrics.silhouette_score(exact, ids), abs=1e-6)
    assert ev.davies_bouldin(x, ids * 2) == pytest.approx(metrics.davies_bouldin_score(exact, ids), abs=1e-6)


@pytest.mark.parametrize("metric", [ev.silhouette, ev.davies_bouldin])
def test_geometry_of_degenerate_clusterings(metric):
    x = np.random.default_rng(3).normal(size=(6, 2))
    assert math.isnan(metric(x, np.zeros(6, int))) and math.isnan(metric(x, np.arange(6)))
    assert metric(np.ones((6, 2)), np.arange(6) % 2) == 0


def test_silhouette_never_holds_all_distances():
    x, ids = blobs(np.random.default_rng(4), 5000, 2)
    tracemalloc.start()
    ev.silhouette(x, ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 5000 * 8 / 10


def test_linear_probe_equals_logistic_regression():
    x, y = blobs(np.random.default_rng(5), 900, 12, spread=1.5)
    x[:, 0] = 3  # a dead unit
    model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=500)).fit(x[100:600], y[100:600])
    top5 = metrics.top_k_accuracy_score(y[600:], model.predict_proba(x[600:]), k=5, labels=model.classes_)
    expected, before = {"top1": model.score(x[600:], y[600:]), "top5": top5}, x.copy()
    y[:100] = -1
    assert ev.linear_probe(x[:600], y[:600], x[600:], y[600:]) == pytest.approx(expected, abs=0.004)
    assert np.array_equal(x, before)


def test_linear_probe_misses_a_class_it_never_saw():
    x, y = np.eye(3), np.array([4, 9, 2])
    assert ev.linear_probe(x[:2], y[:2], x, y) == pytest.approx({"top1": 2 / 3, "top5": 2 / 3})
    assert ev.linear_probe(x, y, x[:0], y[:0]) == {}
