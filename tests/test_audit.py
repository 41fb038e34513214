import csv
import json
import re

import numpy as np
import pytest
from runs import rows, train
from scipy import stats

from fewlabels.__main__ import main
from fewlabels.answers import audit

ERROR_RATES = {  # of an answer, by its place from the surest (0) to the least sure (1)
    "good": lambda place: 0.002 + 0.4 * place**12,
    "fair": lambda place: 0.005 + 0.5 * place**5,
    "at the edge": lambda place: 0.051 + 0 * place,
    "overconfident": lambda place: np.where(place < 0.1, 0.3, 0.02 + 0.1 * place**8),
}


def simulate(kind, trials, n=200, accuracy=0.95, size=5000):
    """How often the promise holds and the interval holds the truth, the mean share covered, and the best share."""
    rng, place = np.random.default_rng(0), np.linspace(0, 1, size)
    confidence, errors = (1 - place / 2).round(4), np.floor(ERROR_RATES[kind](place).cumsum() + 0.99)
    right = np.diff(errors, prepend=0) == 0
    outcomes = []
    for _ in range(trials):
        sample = rng.choice(size, n, replace=False)
        threshold = audit.promise(confidence, confidence[sample], right[sample], accuracy)
        covered = confidence >= (2 if threshold is None else threshold)
        low, high = audit.interval(right[sample])
        holds = right[covered].sum() >= accuracy * covered.sum()
        outcomes.append((holds, low <= right.mean() <= high, covered.mean()))
    best = place[errors <= (1 - accuracy) * np.arange(1, size + 1)].max(initial=0)
    return *np.mean(outcomes, 0), best


@pytest.mark.parametrize("kind", ERROR_RATES)
def test_promises_and_intervals_hold_as_often_as_they_say(kind):
    promise_held, interval_held, covered, _ = simulate(kind, trials=300)
    assert promise_held >= 0.95 and interval_held >= 0.93
    assert covered > {"good": 0.8, "fair": 0.3}.get(kind, -1)


@pytest.mark.parametrize(("hits", "n"), [(0, 5), (5, 5), (181, 200), (9000, 10_000)])
def test_the_interval_is_clopper_and_pearsons(hits, n):
    assert audit.interval(np.arange(n) < hits) == pytest.approx(
        tuple(stats.binomtest(hits, n).proportion_ci()), abs=1e-6
    )


def test_too_few_checks_promise_nothing():
    n = audit.fewest_checks(0.95)
    assert audit.promise(np.ones(500), np.ones(n), np.ones(n, bool), 0.95) == 1
    assert audit.promise(np.ones(500), np.ones(n - 1), np.ones(n - 1, bool), 0.95) is None


def write_rows(path, header, table):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *table])
    return str(path)


@pytest.fixture
def answered(tmp_path):
    """Answers for 1,000 rows. Those from 800 on are unsure, and every other one of them is wrong."""
    np.savez(tmp_path / "x.npz", train_x=np.random.default_rng(0).integers(0, 256, (1000, 8, 8), dtype=np.uint8))
    (tmp_path / "run").mkdir()
    table = [(f"train/{i}", "a", 1 - i / 2000, "a" if i < 10 else "") for i in range(1000)]
    write_rows(tmp_path / "run" / "predictions.csv", ["image", "label", "confidence", "given"], table)
    main(["audit", str(tmp_path / "run"), "--dataset", str(tmp_path / "x.npz")])
    return tmp_path / "run"


def sample_of(folder):
    return [int(row["image"].removeprefix("train/")) for row in rows(folder / "to-check.csv")]


def check(run, images, capsys, *flags):
    table = [(f"train/{i}", "b" if i >= 800 and i % 2 else "a") for i in images]
    capsys.readouterr()
    main(["audit", str(run), "--labels", write_rows(run.parent / "checked.csv", ["image", "label"], table), *flags])
    return capsys.readouterr().out


def test_the_sample_is_blind_reproducible_and_without_labelled_images(answered, tmp_path):
    sample = sample_of(answered / "audit")
    assert len(set(sample)) == 200 and min(sample) >= 10 and 400 < np.mean(sample) < 600
    table = json.loads(re.search('id="table">(.*?)</', (answered / "audit" / "review.html").read_text("utf-8"))[1])
    assert not {"label", "confidence"} & set(table) and set(table["old"]) == {-1}
    for name, flags in (("more", ["-n", "300"]), ("other", ["--seed", "1"])):
        main(["audit", str(answered), "--dataset", str(tmp_path / "x.npz"), "--out", str(tmp_path / name), *flags])
    assert sample_of(tmp_path / "more")[:200] == sample != sample_of(tmp_path / "other")


def test_drawing_again_keeps_the_users_work(answered):
    (answered / "audit" / "to-check.csv").write_text("mine")
    main(["audit", str(answered)])
    with pytest.raises(SystemExit, match="choose a new one"):
        main(["audit", str(answered), "-n", "50"])
    assert (answered / "audit" / "to-check.csv").read_text() == "mine"


def test_the_promise_is_true_and_only_the_sample_counts(answered, capsys):
    sample = sample_of(answered / "audit")
    said = check(answered, range(1000), capsys)
    assert f"Accuracy {np.mean([i < 800 or i % 2 == 0 for i in sample]):.1%} on 200" in said
    assert "Leaving out 800 labels" in said
    threshold = float(re.search(r"confidence of ([\d.]+) or more are at least 95%", said)[1])
    covered = [i for i in range(10, 1000) if 1 - i / 2000 >= threshold]
    assert f"{len(covered)} of 990" in said and 700 < len(covered) < 870


def test_stopping_early_is_fair_but_skipping_counts_as_wrong(answered, capsys):
    sample = sample_of(answered / "audit")
    said = check(answered, sample[:30], capsys)
    assert "on 30 checked" in said and "cannot promise 95%" in said
    said = check(answered, [i for i in sample if i < 800], capsys)
    assert "passed over" in said and "Accuracy 100" not in said


def test_a_clustering_is_audited_by_its_names(blobs, tmp_path, capsys):
    run = train("pec_cdc", blobs, tmp_path / "run", "--n-clusters", 4)
    with pytest.raises(SystemExit, match=r"cluster-names\.csv"):
        main(["audit", str(run)])
    first = [row["cluster"] for row in rows(run / "assignments.csv")[:4]]
    write_rows(run / "cluster-names.csv", ["cluster", "label"], zip(first, ["x", "x", "y", ""], strict=True))
    main(["audit", str(run)])
    table = [(f"train/{i}", "xxyz"[i % 4]) for i in sample_of(run / "audit")]
    main(["audit", str(run), "--labels", write_rows(tmp_path / "checked.csv", ["image", "label"], table)])
    said = capsys.readouterr().out
    assert "Accuracy 100.0%" in said and "60 images in clusters with no name" in said and "180 of 240" in said


if __name__ == "__main__":  # the table in docs/commands.md
    for name in ERROR_RATES:
        print(name, *(f"{share:.1%}" for share in simulate(name, trials=5000)), sep=" | ")
