import json
import math
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eval_cluster as ev
from fewlabels.csv_files import read_table, write_csv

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


def make_run(folder, script, classes=("cat", "dog", "=owl"), n=60, n_test=15, labelled=True):
    """A finished run whose features separate the classes, and whose answers are wrong for every tenth image."""
    rng, k = np.random.default_rng(0), len(classes)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"script": script, "format": 1}))
    log = [[i, 2 * i, rng.random() / i, 1 - 1 / i if i % 2 else ""] for i in range(1, 6)]
    write_csv(folder / "metrics.csv", ["step" if script == "promatch" else "epoch", "seconds", "loss", "acc"], log)
    y, split = np.arange(n) % k, n - n_test
    x, known = (np.eye(k)[y] + 0.05 * rng.normal(size=(n, k))).astype(np.float16), y if labelled else np.full(n, -1)
    arrays = {"train_x": x[:split], "train_y": known[:split], "test_x": x[split:], "test_y": known[split:]}
    np.savez(folder / "features.npz", **arrays, classes=np.array(classes if labelled else [], dtype=str))
    names, guess = [f"photos/{i}.png" for i in range(n)], (y + (np.arange(n) % 10 == 0)) % k
    if script == "pec_cdc":
        rows = [[name, (g + 1) % k, 0.8, rng.exponential()] for name, g in zip(names, guess, strict=True)]
        write_csv(folder / "assignments.csv", ["image", "cluster", "confidence", "novelty"], rows)
    if script == "promatch":
        rows = [[name, classes[g], 0.8] for name, g in zip(names, guess, strict=True)]
        write_csv(folder / "predictions.csv", ["image", "label", "confidence"], rows)
        roles = ["labelled"] * 6 + ["val"] * 3 + ["unlabelled"] * (split - 9) + ["test"] * n_test
        write_csv(folder / "split.csv", ["image", "role"], list(zip(names, roles, strict=True)))
    return folder


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds truth.csv, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    Path("truth.csv").write_text("image,label\na.png,cat\nb.png,cat\nc.png,dog\nd.png,dog\n")

    def run(*argv):
        ev.main([str(arg) for arg in argv])
        return {name: float(value) for name, value in map(str.split, capsys.readouterr().out.splitlines())}

    return run


@pytest.mark.parametrize(
    "text",
    [
        "image,cluster,confidence\na.png,0,1\nb.png,0,1\nc.png,1,1\nd.png,0,0.5\n",
        "d.png,-1,0.5\nc.png,x,1\nb.png,-1,1\na.png,-1,1\nunlabelled.png,x,1\n",
        "a.png,group,1\nb.png,group,1\nc.png,other,1\nd.png,group,0.5\n",
        ",Prob,label,Cluster ID,path\n0,1,u,01,a.png\n1,1,v,01,b.png\n2,1,w,1,c.png\n3,.5,w,01,d.png\n",
        "\ufeffMine;;\r\n\r\nfile;cluster;confidence\r\na.png; 0;1\r\nb.png;0;1\r\nc.png;1;1\r\nd.png;0;0,5\r\n",
    ],
)
def test_anybodys_csv_is_scored(score, text):
    Path("mine.csv").write_bytes(text.encode())
    expected = reference_scores([0, 0, 1, 1], [0, 0, 1, 0]) | {"ece": 0.5 / 4}
    assert score("mine.csv", "--labels", "truth.csv") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs rows of"),
        ("image,cluster\n", "needs rows of"),
        ("image,colour\na.png,red\n", "needs rows of"),
        ("a.png,0\na.png,1\n", "'a.png' 2 times"),
        ("a.png,0\nb.png,\n", "'b.png'.* lacks"),
        ("a.png,\nb.png,0\nc.png,0\nd.png,1\n", "a.png"),
        ("image,cluster\na,1.png,0\n", "more cells"),
        ("a.png,0,93\n", "confidence '93'"),
        ("a.png,0,nan\n", "confidence 'nan'"),
        ("a.png,0,0.5\nb.png,0,\n", "confidence ''"),
        ("a.png,0\nb.png,0\nc.png,1\n", "d.png"),
    ],
)
def test_a_doubtful_csv_is_refused(score, text, message):
    Path("mine.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        score("mine.csv", "--labels", "truth.csv")


def test_confusion_file_has_matched_pairs_on_its_diagonal(score):
    Path("mine.csv").write_text("a.png,z\nb.png,z\nc.png,y\nd.png,z\n")
    assert "ece" not in score("mine.csv", "--labels", "truth.csv", "--confusion", "c.csv")
    assert read_table(Path("c.csv")) == [["class", "z", "y"], ["cat", "2", "0"], ["dog", "1", "1"]]
    with pytest.raises(SystemExit, match="exists already"):
        score("mine.csv", "--labels", "truth.csv", "--confusion", "truth.csv")
    with pytest.raises(SystemExit, match="--labels"):
        score("mine.csv")


def test_class_names_are_also_scored_by_name(score):
    Path("swapped.csv").write_text("image,label,confidence\na.png,dog,1\nb.png,dog,1\nc.png,cat,1\nd.png,dog,1\n")
    found = score("swapped.csv", "--labels", "truth.csv")
    assert (found["acc"], found["accuracy_by_name"]) == (0.75, 0.25)
    Path("digits.csv").write_text("a.png,0\nb.png,0\nc.png,1\nd.png,1\n")
    Path("clusters.csv").write_text("image,cluster\na.png,1\nb.png,1\nc.png,0\nd.png,0\n")
    assert "accuracy_by_name" not in score("clusters.csv", "--labels", "digits.csv")


def test_any_method_is_scored_and_names_in_its_features_serve_labels_and_sorted_answers(score):
    run = make_run(Path("run"), "pec_cdc")
    expected = score(run)
    (run / "config.json").write_text('{"script": "a_new_method", "format": 2}')
    names = [f"photos/{i}.png" for i in range(60)]
    np.savez(run / "features.npz", **dict(np.load(run / "features.npz")), train_names=names[:45], test_names=names[45:])
    header, *rows = read_table(run / "assignments.csv")
    write_csv(run / "assignments.csv", header, sorted(rows, key=lambda row: row[3]))
    assert score(run) == expected

    (run / "assignments.csv").unlink()
    for file, part in (("a.csv", range(30)), ("b.csv", range(30, 60))):
        write_csv(Path(file), ["image", "label"], [[names[i], i % 3] for i in part])
    assert score(run, "--labels", "a.csv", "--labels", "b.csv") == {"probe_top1": 1, "probe_top5": 1}


def test_scoring_a_csv_does_not_import_torch(score):
    code = "import sys, eval_cluster; eval_cluster.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    truth = Path("truth.csv").resolve()
    command = [sys.executable, "-c", code, truth, "--labels", truth]
    assert subprocess.check_output(command, cwd=Path(ev.__file__).parent, text=True).startswith("acc 1.0")


@pytest.mark.parametrize("n_test", [0, 15])
def test_runs_are_scored(score, n_test):
    found = score(make_run(Path("a"), "pec_cdc", n_test=n_test))
    x, guess = ev.read_run(Path("a")).features.astype(float), (np.arange(60) + (np.arange(60) % 10 == 0)) % 3
    probe = {"probe_top1": 1, "probe_top5": 1}
    geometry = {
        "silhouette": metrics.silhouette_score(x, guess),
        "davies_bouldin": metrics.davies_bouldin_score(x, guess),
    }
    expected = reference_scores(np.arange(60) % 3, guess) | {"ece": 0.1} | geometry | probe
    assert found == pytest.approx(expected, abs=2e-6)
    assert score(make_run(Path("b"), "moco", n_test=n_test)) == probe
    assert score(make_run(Path("c"), "promatch", n_test=n_test)) == probe
    assert score(make_run(Path("d"), "pec_cdc", n_test=n_test, labelled=False)) == pytest.approx(geometry, abs=2e-6)
    write_csv(Path("late.csv"), ["image", "label"], [[f"photos/{i}.png", i % 3] for i in range(60)])
    assert score("d", "--labels", "late.csv") == found


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{", "not a run's folder"),
        ("config.json", '{"script": "pec_cdc", "format": 3}', "not a run's folder"),
        ("features.npz", None, "let the run finish"),
        ("features.npz", "PK\x03\x04 cut short", "features.npz"),
        ("assignments.csv", "image,cluster\na.png,0\n", "has 1 images"),
    ],
)
def test_a_damaged_run_is_refused(score, name, text, message):
    path = make_run(Path("run"), "pec_cdc") / name
    path.write_text(text) if text else path.unlink()
    with pytest.raises(SystemExit, match=message):
        score("run")


def test_labels_come_from_class_folders_or_arrays(score, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    for name in ("cat/a", "cat/b", "dog/c", "dog/d"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(f"photos/{name}.png")
    np.savez("rows.npz", train_x=np.eye(3), train_y=[0, 0, 1], test_x=np.eye(3)[:1], test_y=[1])
    Path("files.csv").write_text("photos/dog/d.png,0\ndog/c.png,1\ncat/b.png,0\na.png,0\n")
    Path("rows.csv").write_text("test/0,0\ntrain/2,1\ntrain/1,0\ntrain/0,0\n")
    expected = pytest.approx(reference_scores([0, 0, 1, 1], [0, 0, 1, 0]), abs=1e-6)
    assert score("files.csv", "--labels", "photos/") == expected
    assert score("rows.csv", "--labels", "rows.npz") == expected
    for labels, message in (("rows.npz", "d.png.* matches 0"), ("typo.csv", "typo.csv is no file")):
        with pytest.raises(SystemExit, match=message):
            score("files.csv", "--labels", labels)
