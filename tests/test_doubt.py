"""The defaults on frozen features: uneven classes, copies, wrong labels, strangers, and what a run says of them."""

import numpy as np
import pytest
import torch
from runs import rows
from sklearn.metrics import roc_auc_score

import promatch
from fewlabels.answers import held_out, novelty, picks
from fewlabels.features import copies, first_guess

WIDTH = 48


def groups(sizes, seed=0, noise=1.0):
    """Features of groups that have these sizes, in random order, and their classes. The groups' centres are fixed."""
    centres, rng = np.random.default_rng(99).normal(size=(12, WIDTH)), np.random.default_rng(seed)
    y = rng.permutation(np.repeat(range(len(sizes)), sizes))
    return (1 + centres[y] + noise * rng.normal(size=(len(y), WIDTH))).astype("f4"), y


def some_labels(y, per_class, classes=None):
    given = np.full(len(y), -1)
    for c in range(y.max() + 1) if classes is None else classes:
        given[np.flatnonzero(y == c)[:per_class]] = c
    return given


def classify(folder, x, given, *more):
    np.savez(folder / "table.npz", train_x=x, train_y=given)
    promatch.main(["--dataset", str(folder / "table.npz"), "--out", str(folder / "run"), "--steps", "30", *more])
    return columns(folder / "run")


def columns(run):
    table = rows(run / "predictions.csv")
    return {name: np.array([float(row[name] or -1) for row in table]) for name in list(table[0])[1:]}


@pytest.mark.parametrize("sizes", [[425, 25, 25, 25], [380, 20], [100] * 4, [4, 3]])
def test_no_class_swallows_another_whatever_their_sizes(sizes, tmp_path):
    x, y = groups(sizes)
    found = classify(tmp_path, x, some_labels(y, 2))
    assert min(np.mean(found["label"][y == c] == c) for c in range(len(sizes))) >= 0.95
    assert not found["suspect"].any() and found["novelty"].max() < 3


def test_a_kind_that_nobody_labelled_is_doubted_and_the_others_are_not(tmp_path):
    x, y = groups([100] * 4)
    confidence = classify(tmp_path, x, some_labels(y, 5, classes=range(3)))["confidence"]
    assert (confidence[y == 3] < 0.9).all() and np.mean(confidence[y < 3] > 0.9) > 0.8


def test_the_probabilities_sum_to_one_and_their_largest_is_the_answer(tmp_path):
    x, y = groups([60] * 5)
    found = classify(tmp_path, x, some_labels(y, 3, classes=range(4)))
    model = promatch.load_model(tmp_path / "run")
    strange = 5 * torch.randn(50, WIDTH, generator=torch.Generator().manual_seed(0))
    for table in (torch.from_numpy(x), strange):
        p = model.probabilities(table)
        torch.testing.assert_close(p.sum(1), torch.ones(len(p)))
        assert p.min() >= 0 and torch.equal(p.argmax(1), model.head(model.trunk.space(table)).argmax(1))
    np.testing.assert_allclose(model.probabilities(torch.from_numpy(x)).amax(1), found["confidence"], atol=1e-4)


@pytest.mark.parametrize("per_class", [10, 80])
def test_wrong_labels_are_suspect_and_not_learnt(per_class, tmp_path, capsys):
    x, y = groups([80] * 4)
    given = some_labels(y, per_class)
    wrong = np.flatnonzero(given >= 0)[::10]
    given[wrong] = (given[wrong] + 1) % 4
    found = classify(tmp_path, x, given)
    assert np.flatnonzero(found["suspect"]).tolist() == wrong.tolist()
    assert (found["label"] == y).all() and (found["given"] == given).all() and (found["runner_up"] != y).all()
    assert f"{len(wrong)} of the labels look wrong" in capsys.readouterr().out


def test_labels_that_the_features_do_not_show_are_all_kept():
    y = torch.tensor([0] * 10 + [1] * 10)
    suspect = torch.tensor([True] + [False] * 9 + [True] * 6 + [False] * 4)
    assert held_out.trusted(y, suspect).tolist() == [False] + [True] * 19


def test_a_few_suspects_are_still_learnt_from():
    y = torch.arange(200) % 2
    assert held_out.trusted(y, torch.arange(200) < 7).all() and not held_out.trusted(y, torch.arange(200) < 8)[:8].any()


def test_without_a_test_set_the_accuracy_is_estimated_and_every_label_is_used(tmp_path, capsys):
    x, y = groups([100] * 3, noise=2.5)
    found = classify(tmp_path, x, some_labels(y, 30))
    line = capsys.readouterr().out.splitlines()[-1]
    low, high = (float(word[:-1]) / 100 for word in line.split("interval ")[1].split(")")[0].split(" to "))
    assert "leaving 90 labels out in turn" in line and low < np.mean(found["label"] == y) < high < low + 0.2
    assert sum(row["role"] == "labelled" for row in rows(tmp_path / "run/split.csv")) == 90


def test_the_estimate_weighs_each_class_by_its_share_of_the_folder():
    y, guess = torch.tensor([0] * 10 + [1] * 10), torch.tensor([0] * 10 + [1] * 5 + [0] * 5)
    even, uneven = (held_out.estimate(guess, y, torch.tensor(shares)) for shares in ([50, 50], [90, 10]))
    assert (even.accuracy, uneven.accuracy) == pytest.approx((1 - 0.25 * 0.9, 1 - 0.05 * 0.9))  # 9 of 10 were used
    assert even.low == pytest.approx(held_out.wilson(15, 20)[0]) and even.high > held_out.wilson(15, 20)[1]
    assert uneven.low < held_out.wilson(19, 20)[0]


def test_a_left_out_label_cannot_sway_its_own_guess():
    x, y = groups([30] * 3, noise=2)
    u, labels = torch.from_numpy(x - x.mean(0)), torch.from_numpy(some_labels(y, 4))
    graph, fold = first_guess.Graph.of(u), first_guess.folds(labels)
    without = first_guess.fit(u, graph, labels.masked_fill(fold == 0, -1), 3).logits(u[fold == 0])
    torch.testing.assert_close(first_guess.leave_out(u, graph, labels, 3)[fold[labels >= 0] == 0], without)
    assert [labels[fold == number].sort().values.tolist() for number in range(5)] == [[0, 1, 2]] * 4 + [[]]
    assert first_guess.folds(torch.tensor([0, 1, 1, -1])).tolist()[::3] == [-1, -1]


def test_copies_are_found_when_exact_and_when_near():
    x = torch.from_numpy(groups([40, 40])[0])
    x[50], x[60], x[70] = x[3], x[3] + 0.01, x[9] * 1.001
    expected = torch.arange(80).index_copy(0, torch.tensor([50, 60, 70]), torch.tensor([3, 3, 9]))
    assert torch.equal(copies.originals(x, None), expected)
    assert copies.distinct(x[[0, 0, 1]], None).tolist() == [0, 2]


def test_copies_count_once_and_blanks_stand_out(tmp_path, capsys):
    x, y = groups([50] * 3)
    given = some_labels(y, 3)
    twins = np.flatnonzero(given >= 0)
    more = np.r_[x, x[twins], np.full((200, WIDTH), -2, "f4")]
    found = classify(tmp_path, more, np.r_[given, given[twins], [-1] * 200])
    assert (found["label"][:150] == y).all() and "leaving 9 labels out" in capsys.readouterr().out
    assert found["novelty"][159:].min() > found["novelty"][:159].max() and found["confidence"][159:].max() < 0.9


@pytest.mark.parametrize("n", [7, 40, 400])
def test_novelty_is_about_one_for_old_and_new_members_and_more_for_strangers(n):
    x, _ = groups([n // 2, n - n // 2])
    new, kind = groups([50] * 3, seed=1)
    model = novelty.fit(torch.from_numpy(x), None, torch.device("cpu"))
    scores = model(torch.from_numpy(new)).numpy()
    assert model(torch.from_numpy(x)).median() == pytest.approx(1, abs=0.01)
    assert np.median(scores[kind < 2]) == pytest.approx(1, abs=0.15) and roc_auc_score(kind == 2, scores) > 0.97


def test_predict_scores_by_the_classes_names_and_says_where_it_wrote(tmp_path, capsys):
    x, y = groups([30] * 3)
    classify(tmp_path, x, some_labels(y, 3))
    new, kind = groups([0, 10, 10, 5], seed=1)  # it lacks one of the model's classes, and has one more
    np.savez(tmp_path / "new.npz", train_x=new, train_y=kind)
    promatch.main(f"--predict {tmp_path}/run --dataset {tmp_path}/new.npz --out {tmp_path}/new --lr 1".split())
    said = capsys.readouterr().out
    assert "Accuracy 80.0% on 25 labelled images" in said and f"Wrote {tmp_path / 'new/predictions.csv'}" in said
    assert "warning: ignoring --lr" in said


def test_resuming_a_finished_run_keeps_the_users_edits_and_restores_what_is_missing(tmp_path):
    x, y = groups([20] * 2)
    classify(tmp_path, x, some_labels(y, 3))
    run = tmp_path / "run"
    answers = (run / "predictions.csv").read_bytes()
    for name in ("predictions.csv", "metrics.csv", "split.csv"):
        (run / name).write_bytes((run / name).read_bytes() + b"mine,,,\n")
    edited = {path: path.read_bytes() for path in run.iterdir()}
    promatch.main(["--resume", str(run)])
    assert {path: path.read_bytes() for path in run.iterdir()} == edited
    (run / "predictions.csv").unlink()
    promatch.main(["--resume", str(run)])
    assert (run / "predictions.csv").read_bytes() == answers


def test_the_control_with_labels_only_makes_no_first_guess():
    assert not promatch.parse_args(["--dataset", "eurosat", "--preset", "supervised"]).first_guess


# ---------------------------------------------------------------- what to label


def choose(x, given, n):
    return picks.choose(torch.from_numpy(x), None, torch.from_numpy(given), n).numpy()


def test_the_first_picks_show_every_kind_however_rare():
    x, y = groups([600, 200, 100, 30, 12])
    assert set(y[choose(x, np.full(len(y), -1), 6)]) == set(range(5))


def test_picks_go_first_where_the_labels_are_not():
    x, y = groups([100] * 4)
    assert y[choose(x, some_labels(y, 3, classes=range(3)), 1)].tolist() == [3]


def test_no_pick_is_a_copy_of_another_or_of_a_labelled_image():
    x, y = groups([10, 10])
    given = np.r_[[-1] * 40, some_labels(y, 2)]
    picked = choose(np.r_[x, x + 1e-3, x], given, 50) % 20
    assert sorted(picked) == np.flatnonzero(given[40:] < 0).tolist()


def test_covering_equals_its_plain_greedy_loop():
    generator = torch.Generator().manual_seed(0)
    points, weights = torch.randn(40, 3, generator=generator), torch.rand(40, generator=generator)
    likeness, chosen = (-torch.cdist(points, points)).exp(), [0, 1]
    for _ in range(10):
        chosen.append(max(range(40), key=lambda row: weights @ likeness[[*chosen, row]].amax(0)))
    assert picks.cover(likeness, weights, torch.arange(40) < 2, 10).tolist() == chosen[2:]


@pytest.mark.parametrize("more", ["--n-labels 20", "--n-val 20"])
def test_copies_of_labelled_images_are_not_scored(more, tmp_path, capsys):
    x, y = groups([20, 20])
    classify(tmp_path, np.r_[x, x], np.r_[y, y], *more.split())
    roles = np.array([row["role"] for row in rows(tmp_path / "run/split.csv")])
    scored = (roles == ("val" if "val" in more else "unlabelled")) & (np.roll(roles, 40) != "labelled")
    assert f"Accuracy 100.0% on {scored.sum()} " in capsys.readouterr().out


def test_a_run_on_another_runs_split_resumes_without_that_file(tmp_path):
    x, y = groups([20, 20])
    classify(tmp_path, x, y, "--n-labels", "6")
    borrowed = (tmp_path / "run/split.csv").rename(tmp_path / "borrowed.csv")
    promatch.main(f"--dataset {tmp_path}/table.npz --split {borrowed} --steps 2 --out {tmp_path}/second".split())
    answers = (tmp_path / "second/predictions.csv").rename(tmp_path / "answers.csv")
    borrowed.unlink()
    promatch.main(["--resume", str(tmp_path / "second")])
    assert rows(tmp_path / "second/predictions.csv") == rows(answers)
