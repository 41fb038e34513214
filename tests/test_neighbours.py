import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from fewlabels.features import kmeans, neighbours
from fewlabels.features.projection import Projection


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blobs(sizes, spread):
    """Points around well-separated centres, and their labels."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.eye(12)[labels] + spread * torch.randn(len(labels), 12), labels


def means(x, clusters):
    return torch.stack([x[clusters == c].mean(0) for c in range(clusters.max() + 1)])


@pytest.mark.parametrize(("queries", "references", "k"), [(150, 40, 5), (1, 1, 1), (3, 7, 7), (0, 4, 2)])
def test_nearest_equals_a_full_sort_across_chunks(monkeypatch, queries, references, k):
    monkeypatch.setattr(neighbours, "CHUNK", 1)
    a, b = torch.randn(queries, 6), torch.randn(references, 6)
    values, rows = neighbours.nearest(a, b, k)
    expected = (a @ b.T).sort(descending=True)
    torch.testing.assert_close(values, expected.values[:, :k])
    assert torch.equal(rows, expected.indices[:, :k])


@pytest.mark.parametrize(
    ("n", "k", "stride"), [(100, 5, 1), (100, 5, 4), (11, 10, 1), (4, 10, 1), (2, 1, 1), (1, 3, 1)]
)
def test_nearest_others_equals_a_plain_search_among_the_anchors(n, k, stride):
    z = F.normalize(torch.randn(n, 8))
    similarity = (z @ z.T).tolist()
    anchors = set(neighbours.sample_rows(n, n // stride, z.device).tolist())
    expected = [sorted(anchors - {i}, key=lambda j: -similarity[i][j])[:k] for i in range(n)]
    assert neighbours.nearest_others(z, k, n // stride).tolist() == expected


@pytest.mark.parametrize("k", [2, 7])
def test_a_duplicate_finds_its_copies_and_never_itself(k):
    z = F.normalize(torch.randn(5, 8)).repeat(8, 1)
    for i, near in enumerate(neighbours.nearest_others(z, k, len(z)).tolist()):
        assert len(set(near)) == k and i not in near and {j % 5 for j in near} == {i % 5}


def test_a_sample_follows_no_stride():
    rows = neighbours.sample_rows(4000, 1000, torch.device("cpu"))
    assert len(rows.unique()) == 1000 and (rows % 4).bincount().min() > 200


def test_most_alike_finds_other_rows_of_the_same_group():
    x, labels = blobs([60, 30, 10], 0.1)
    near = neighbours.most_alike(F.normalize(x), 5, 3)
    assert near.shape == (100, 5) and (near != torch.arange(100)[:, None]).all()
    assert (labels[near] == labels[:, None]).all()


def test_a_random_neighbour_is_any_of_the_rows_own():
    z, near = 10 * torch.arange(4), torch.tensor([[1, 2], [0, 3], [0, 1], [1, 2]])
    assert set(neighbours.random_neighbour(z, near, torch.ones(50, dtype=torch.long)).tolist()) == {0, 30}


def test_kmeans_finds_uneven_blobs():
    x, labels = blobs([200, 100, 40, 20, 5, 5], 0.02)
    before = x.clone()
    assert adjusted_rand_score(labels, kmeans.kmeans(x, 6)) == 1
    assert torch.equal(x, before)


@pytest.mark.parametrize("careful", [True, False])
def test_kmeans_converges_to_an_error_as_low_as_scikit_learns(careful):
    x = torch.randn(300, 3) + 5
    clusters = kmeans.kmeans(x, 8, rounds=50, restarts=10, careful=careful)
    centres = means(x, clusters)
    assert torch.equal(torch.cdist(x, centres).argmin(1), clusters)
    assert (x - centres[clusters]).square().sum() < 1.02 * KMeans(8, n_init=10, random_state=0).fit(x).inertia_


def test_kmeans_keeps_its_best_restart():
    x = torch.randn(200, 2)
    torch.manual_seed(1)
    singles, reported = kmeans.kmeans_restarts(x, 8, restarts=5, rounds=50)
    errors = torch.stack([(x - means(x, clusters)[clusters]).square().sum() for clusters in singles])
    assert len(set(errors.tolist())) > 1
    torch.testing.assert_close(reported + x.square().sum(), errors, atol=1e-3, rtol=0)
    torch.manual_seed(1)
    assert torch.equal(kmeans.kmeans(x, 8, rounds=50, restarts=5), singles[errors.argmin()])


@pytest.mark.parametrize("distinct", [1, 3])
def test_kmeans_with_fewer_distinct_rows_than_clusters(distinct):
    labels = torch.arange(distinct).repeat(10)
    assert adjusted_rand_score(labels, kmeans.kmeans(torch.eye(4)[labels], 5)) == 1


@pytest.mark.parametrize("careful", [True, False])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (4, 4), (3, 5)])
def test_kmeans_gives_each_row_a_cluster_when_there_are_enough(n, k, careful):
    assert sorted(kmeans.kmeans(torch.randn(n, 4), k, careful=careful).tolist()) == list(range(n))


@pytest.mark.parametrize(("n", "inputs", "dim"), [(200, 16, 4), (200, 6, 128), (3, 16, 8)])
def test_whitened_rows_have_one_length_and_the_fit_is_saved(n, inputs, dim):
    x = torch.randn(n, inputs) + 3
    whiten, restored = Projection(inputs, dim), Projection(inputs, dim)
    whiten.fit(x, whitening=0.5)
    restored.load_state_dict(whiten.state_dict())
    z = whiten(x)
    assert z.shape == (n, min(inputs, dim)) and torch.equal(restored(x), z)
    torch.testing.assert_close(z.square().mean(1), torch.ones(n))


def test_whitening_ignores_a_feature_without_emphasis():
    whiten, x = Projection(5), torch.randn(50, 5)
    whiten.fit(x, emphasis=torch.tensor([1, 1, 0, 1, 0.3]), whitening=0.4)
    torch.testing.assert_close(whiten(x + 9 * torch.eye(5)[2]), whiten(x))
    assert not torch.allclose(whiten(x + 9 * torch.eye(5)[4]), whiten(x), atol=0.1)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_whitening_identical_rows_stays_finite(value):
    whiten, x = Projection(6, 4), torch.full((10, 6), value)
    whiten.fit(x, whitening=1)
    assert whiten(torch.cat([x, torch.randn(2, 6)])).isfinite().all()
