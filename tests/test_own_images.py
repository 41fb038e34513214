"""From a folder of images to labels or groups. A small frozen encoder stands in for the one that we download."""

import shutil
from pathlib import Path

import numpy as np
import plot_run
import pytest
import torch
from PIL import Image
from runs import SCRIPTS, last, rows
from sklearn.metrics import adjusted_rand_score

import eval_cluster
import image_data
import pec_cdc
import promatch
from fewlabels.features.encoder import Encoder

COLOURS = {"blue": (30, 40, 210), "green": (40, 200, 50), "red": (220, 40, 30)}
ANSWERS = {"promatch": "predictions.csv", "pec_cdc": "assignments.csv"}
SHORT = {"promatch": "--steps 60", "pec_cdc": "--epochs 1 --n-clusters 3"}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.hub, "download_url_to_file", lambda *args, **kwargs: pytest.fail("downloaded"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # for the runs that the tests share
        yield


def paint(folder, each, seed=0):
    """Noisy pictures of mixed sizes, `each` of every colour, which a file's name gives away."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for colour, value in COLOURS.items():
        for i in range(each):
            pixels = rng.normal(value, 20, (16, rng.integers(16, 24), 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{colour}-{seed}{i}.png")
    return folder


def colour_of(name):
    return Path(name).name.partition("-")[0]


def sort_into_classes(folder, **counts):
    for colour, count in counts.items():
        (folder / colour).mkdir()
        for path in sorted(folder.glob(f"unlabeled/{colour}-*"))[:count]:
            path.rename(folder / colour / path.name)


def train(script, folder, out, *more):
    flags = f"--preset frozen --encoder cnn-6-8 --weights none --device cpu {SHORT[script]}".split()
    SCRIPTS[script].main([*flags, "--dataset", str(folder), "--out", str(out), *map(str, more)])
    return out


def predict(script, run, dataset, out):
    SCRIPTS[script].main(["--predict", str(run), "--dataset", str(dataset), "--out", str(out), "--device", "cpu"])
    return rows(out / ANSWERS[script])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_named_by_colour(answers):
    assert [row["label"] for row in answers] == [colour_of(row["image"]) for row in answers]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = paint(tmp_path_factory.mktemp("photos") / "unlabeled", 15).parent
    sort_into_classes(folder, blue=6, green=3, red=1)
    (folder / "unlabeled/broken.jpg").write_bytes(b"\xff\xd8\xff and no more")
    return folder


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    """A run of each script on a copy of the photos, which is then deleted."""
    copy = shutil.copytree(photos, tmp_path_factory.mktemp("copy") / "photos")
    before = contents(copy)
    found = {script: train(script, copy, tmp_path_factory.mktemp(script)) for script in ANSWERS}
    found["untouched"] = contents(copy) == before
    shutil.rmtree(copy)
    return found


def test_class_folders_label_every_image_even_from_one_example(runs):
    answers = rows(runs["promatch"] / "predictions.csv")
    assert len(answers) == 45 and ",".join(answers[0]) == "image,label,confidence,novelty,runner_up,given,suspect"
    assert_named_by_colour(answers)


def test_the_clusters_are_the_colours(runs):
    answers = rows(runs["pec_cdc"] / "assignments.csv")
    assert adjusted_rand_score([colour_of(row["image"]) for row in answers], [row["cluster"] for row in answers]) == 1


def test_nothing_is_written_in_the_users_folder(runs):
    assert runs["untouched"]


@pytest.mark.parametrize("script", ANSWERS)
def test_a_broken_image_is_listed_with_its_reason(script, runs):
    (skipped,) = rows(runs[script] / "skipped.csv")
    assert skipped["image"] == "unlabeled/broken.jpg" and skipped["reason"]


def test_each_contact_sheet_shows_its_own_group(runs):
    def shown(path):
        pixels = np.asarray(Image.open(path)).reshape(-1, 3)
        return {int(channel) for channel in pixels[np.ptp(pixels, axis=1) > 100].argmax(1)}

    classes, clusters = ({p.stem: shown(p) for p in (runs[script] / "sheets").iterdir()} for script in ANSWERS)
    assert classes.pop("most-novel") == clusters.pop("most-novel") == {0, 1, 2}
    assert classes == {"0-blue": {2}, "1-green": {1}, "2-red": {0}}
    assert set(clusters) == set("012") and sorted(map(list, clusters.values())) == [[0], [1], [2]]


def test_a_label_file_with_too_few_labels_to_tell_the_accuracy(tmp_path, capsys):
    labels = "\ufeffimage;label\r\nred-00.png; red\r\nblue-01.png;blue\r\nblue-02.png;\r\ngreen-03.png;green\r\n"
    (tmp_path / "labels.csv").write_bytes(labels.encode())
    run = train("promatch", paint(tmp_path / "flat", 10), tmp_path / "run", "--labels", tmp_path / "labels.csv")
    said = capsys.readouterr().out
    assert "3 labelled and 27 unlabelled" in said and "accuracy cannot be known" in said
    assert not (run / "classes.csv").exists()
    assert_named_by_colour(rows(run / "predictions.csv"))


@pytest.mark.parametrize("first_guess", [False, True])
def test_with_enough_labels_the_accuracy_is_told(first_guess, tmp_path, capsys):
    folder = paint(tmp_path / "photos/unlabeled", 22).parent
    sort_into_classes(folder, blue=20, green=20, red=20)
    run = train("promatch", folder, tmp_path / "run", "--first-guess" if first_guess else "--no-first-guess")
    said, roles = capsys.readouterr().out, [row["role"] for row in rows(run / "split.csv")]
    if first_guess:
        assert "Accuracy about 100%" in said and "leaving 60 labels out in turn" in said and "val" not in roles
    else:
        assert "Accuracy 100.0% on 12 labelled images that were held out (95% interval 75." in said
        assert last(run, "val_acc") == 1 and [row["support"] for row in rows(run / "classes.csv")] == ["4"] * 3


def test_a_folder_without_labels_is_pointed_to_clustering(tmp_path):
    with pytest.raises(SystemExit, match=r"--labels FILE\.csv, or cluster them"):
        train("promatch", paint(tmp_path / "flat", 2), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_new_images_are_embedded_unless_the_encoder_changes(photos, tmp_path, monkeypatch):
    folder, forward, embedded = shutil.copytree(photos, tmp_path / "photos"), Encoder.forward, []

    def counting(encoder, x):
        embedded.append(int(x.flatten(1).any(1).sum()))  # a new encoder measures itself on a black image
        return forward(encoder, x)

    monkeypatch.setattr(Encoder, "forward", counting)

    def count(name, *more):
        embedded.clear()
        train("promatch", folder, tmp_path / name, "--steps", 1, *more)
        return sum(embedded)

    assert (count("first"), count("second")) == (45, 0)
    assert rows(tmp_path / "first/predictions.csv") == rows(tmp_path / "second/predictions.csv")
    paint(folder / "unlabeled", 1, seed=1)
    assert count("grown") == 3
    assert count("same weights", "--weights", tmp_path / "first/checkpoint.pt", "--seed", 1) == 0
    assert count("other weights", "--seed", 1) == 48


@pytest.mark.parametrize("script", ANSWERS)
def test_predict_repeats_the_runs_answers_after_its_folder_is_gone(script, runs, photos, tmp_path):
    assert predict(script, runs[script], photos, tmp_path) == rows(runs[script] / ANSWERS[script])


@pytest.mark.parametrize("script", ANSWERS)
def test_predict_repeats_the_answers_of_a_fine_tuned_encoder(script, photos, tmp_path):
    more = "--no-freeze", "--batch", 16, *("--steps", 3, "--unlabelled-batch", 8) * (script == "promatch")
    run = train(script, photos, tmp_path / "run", *more)
    assert predict(script, run, photos, tmp_path / "again") == rows(run / ANSWERS[script])


def test_predict_takes_new_images_and_a_single_file(runs, tmp_path):
    answers = predict("promatch", runs["promatch"], paint(tmp_path / "new", 2, seed=1), tmp_path / "all")
    (one,) = predict("promatch", runs["promatch"], tmp_path / "new/red-11.png", tmp_path / "one")
    assert (len(answers), one["image"]) == (6, "red-11.png")
    assert_named_by_colour([*answers, one])


def test_load_model_gives_the_runs_answers_in_python(runs, photos):
    classifier, clusterer = promatch.load_model(runs["promatch"]), pec_cdc.load_model(runs["pec_cdc"])
    images = image_data.load(str(photos), shape=classifier.shape).all.x
    confidence, label = classifier.probabilities(images).max(1)
    predictions = rows(runs["promatch"] / "predictions.csv")
    assert [classifier.classes[i] for i in label] == [row["label"] for row in predictions]
    assert confidence.tolist() == pytest.approx([float(row["confidence"]) for row in predictions], abs=1e-4)
    assignments = rows(runs["pec_cdc"] / "assignments.csv")
    for name, values in clusterer.answers(clusterer.features(images)).items():
        assert values.tolist() == pytest.approx([float(row[name]) for row in assignments], abs=1e-4)


def test_eval_cluster_scores_a_run_as_the_run_did(runs, capsys):
    eval_cluster.main([str(runs["pec_cdc"])])
    found = {name: float(value) for name, value in map(str.split, capsys.readouterr().out.splitlines())}
    for name in ("acc", "nmi", "ari"):
        assert found[name] == pytest.approx(last(runs["pec_cdc"], name), abs=1e-4)
    labelled = [row for row in rows(runs["pec_cdc"] / "assignments.csv") if not row["image"].startswith("unlabeled")]
    assert found["ece"] == pytest.approx(1 - np.mean([float(row["confidence"]) for row in labelled]), abs=1e-4)
    assert found["silhouette"] > 0.5 and found["probe_top1"] == 1


def test_plot_run_draws_both_kinds_of_run(runs, photos, tmp_path):
    run = train("promatch", photos, tmp_path / "run", "--n-val", 3)
    plot_run.main([str(run), str(runs["pec_cdc"])])
    figures = ("confusion", "class_scores", "tsne", "reliability")
    expected = {f"{folder.name}_{figure}" for folder in (run, runs["pec_cdc"]) for figure in figures}
    assert {path.stem for path in (run / "plots").iterdir()} >= expected | {
        "curves",
        f"{runs['pec_cdc'].name}_cluster_errors",
    }
