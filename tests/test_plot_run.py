import importlib
import sys

import numpy as np
import plot_run
import pytest
import torch
from PIL import Image
from runs import rows, train
from test_eval_cluster import make_run

import pec_cdc


def pictures(folder):
    return {path.stem for path in folder.glob("*.png")}


def test_a_clustering_run_gets_every_figure_and_dollars_stay_text(tmp_path):
    run = make_run(tmp_path / "_$a^$", "pec_cdc", classes=[r"$\notmath$", "b", "c"])
    plot_run.main([str(run)])
    assert pictures(run / "plots") == {"curves", "confusion", "class_scores", "tsne", "reliability"}
    for path in (run / "plots").iterdir():
        assert np.asarray(Image.open(path).convert("L")).std() > 10


def test_figure_4_shows_the_errors_of_each_clusters_own_student(blobs, tmp_path):
    run = train("pec_cdc", blobs, tmp_path, "--variant", "pec-cdc", "--epochs", 1)
    model = pec_cdc.load_model(run)
    errors = model.calibrator.errors(model.trunk(torch.from_numpy(np.load(blobs)["train_x"]))).numpy()
    cluster = np.array([int(row["cluster"]) for row in rows(run / "assignments.csv")])
    lines = plot_run.cluster_errors(plot_run.read_run(run)).axes[0].lines
    medians = [line.get_ydata()[0] for line in lines if line.get_color() == "C1"]
    assert medians == pytest.approx([np.median(errors[cluster == c, c]) for c in range(4)], rel=0.01)


def test_the_pec_modules_answers_are_its_least_errors(blobs, tmp_path):
    run = train("pec_cdc", blobs, tmp_path, "--variant", "pec-clu-cdc", "--epochs", 1)  # where they are the run's too
    result = plot_run.read_run(run)
    assert plot_run.by_students(result).answers.tolist() == result.answers.tolist()
    plot_run.main([str(run)])
    assert {"students_confusion", "students_tsne"} <= pictures(run / "plots")


def test_what_a_run_lacks_is_skipped_with_a_line(tmp_path, capsys):
    bare, unfinished = make_run(tmp_path / "a/run", "pec_cdc", labelled=False), make_run(tmp_path / "b/run", "moco")
    (unfinished / "features.npz").unlink()
    plot_run.main([str(bare), str(unfinished), "--out", str(tmp_path / "out")])
    assert pictures(tmp_path / "out") == {"curves", "1-run_tsne"}
    said = capsys.readouterr().out
    assert said.count("skipped") == 7 and "has not finished" in said


def test_curves_overlay_runs_and_leave_out_blanks(tmp_path):
    (tmp_path / "a.csv").write_text("step,seconds,loss,acc,never\n1,5,0.5,,\n2,9,0.25,0.75,\n")
    (tmp_path / "b.csv").write_text("step,seconds,acc\n4,1,0.5\n")
    (tmp_path / "c.csv").write_text("step,seconds,acc\n")
    figure = plot_run.curves({name: plot_run.read_metrics(tmp_path / f"{name}.csv") for name in "abcd"})
    drawn = {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}
    assert drawn == {"loss": [[[1, 0.5], [2, 0.25]]], "acc": [[[2, 0.75]], [[4, 0.5]]]}


@pytest.mark.parametrize(("n_test", "scored"), [(15, range(45, 60)), (0, range(6, 60))])
def test_a_classifier_is_scored_only_on_labels_it_did_not_train_on(tmp_path, n_test, scored):
    run = make_run(tmp_path, "promatch", n_test=n_test)
    assert list(np.flatnonzero(plot_run.held_out(plot_run.read_run(run)).truth >= 0)) == list(scored)


@pytest.mark.parametrize(
    ("script", "answers", "bars"),
    [
        ("promatch", "bbaa", [0, 0, 0, 0, 0, 0]),  # a classifier gets no credit for swapped names
        ("pec_cdc", "bbaa", [1, 1, 1, 1, 1, 1]),
        ("promatch", "aaab", [2 / 3, 1, 1, 1 / 2, 4 / 5, 2 / 3]),
        ("pec_cdc", "7777", [1 / 2, 0, 1, 0, 2 / 3, 0]),
    ],
)
def test_scores_by_class_and_reliability(script, answers, bars):
    result = plot_run.Result(
        classifies=script == "promatch",
        answers=np.array(list(answers)),
        confidence=np.ones(4),
        truth=np.array([0, 0, 1, 1]),
        classes=["a", "b"],
    )
    assert [bar.get_height() for bar in plot_run.class_scores(result).axes[0].patches] == pytest.approx(bars)
    accuracy = plot_run.reliability(result).axes[0].lines[-1].get_ydata()
    assert list(accuracy) == pytest.approx([np.mean(bars[2:4])])


def test_bad_input_gets_one_line(tmp_path):
    with pytest.raises(SystemExit, match="is not a run's folder"):
        plot_run.main([str(tmp_path)])
    assert not list(tmp_path.iterdir())
    (make_run(tmp_path, "moco") / "metrics.csv").write_text("epoch,loss\n1,low\n")
    with pytest.raises(SystemExit, match="rows of numbers"):
        plot_run.main([str(tmp_path)])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "plot_run")
    with pytest.raises(SystemExit, match="pip install matplotlib scikit-learn"):
        importlib.import_module("plot_run")
