"""Judge what a person does with labels: picking images, finding wrong labels, and spotting a new class.

python tools/suite/labelling.py FEATURES_DIR [picks] [suspects] [novelty]
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import f1_score, roc_auc_score

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from fewlabels.answers import novelty, picks
from fewlabels.features import first_guess, to_classify
from suite import cells, rivals, runs

SETS = (*cells.TUNING_SETS, *cells.HELD_OUT_SETS)
BUDGETS = (1, 2, 4, 6, 12)  # labels, as multiples of the number of classes
FIRST_ROUND = 2
RARE_SHARE, RARE_PICKS, RARE_COMPANY = 0.03, 30, 9  # the rare kind stands among at most so many others
WRONG_SHARE, FEW_LABELS = 0.1, 10
MOST_NEW_CLASSES, MOST_KNOWN, MOST_NEW = 10, 2000, 1000


def tensor(array: np.ndarray | None) -> torch.Tensor | None:
    return None if array is None else torch.from_numpy(array)


def pick(cell: cells.Cell, labelled: np.ndarray, n: int, seed: int) -> np.ndarray:
    labels = np.where(np.isin(np.arange(len(cell.y)), labelled), cell.y, -1)
    return picks.choose(torch.from_numpy(cell.x), tensor(cell.emphasis), torch.from_numpy(labels), n, seed).numpy()


def judge_of(cell: cells.Cell) -> Callable[[np.ndarray], float]:
    """From labelled rows to the first guess's balanced accuracy on the other images."""
    x = torch.from_numpy(cell.x)
    u = to_classify.fit_space(x, tensor(cell.emphasis), torch.arange(len(x))).components(x)
    graph, n_classes = first_guess.Graph.of(u), int(cell.y.max()) + 1

    def accuracy(rows: np.ndarray) -> float:
        labels = torch.full((len(x),), -1)
        labels[rows] = torch.from_numpy(cell.y[rows])
        guess = first_guess.fit(u, graph, labels, n_classes).logits(u).argmax(1).numpy()
        return runs.accuracies(np.delete(cell.y, rows), np.delete(guess, rows))[1]

    return accuracy


def curves(cell: cells.Cell, seed: int) -> dict[str, list[float]]:
    sizes = [budget * (cell.y.max() + 1) for budget in BUDGETS]
    token, none = cell.x[:, : rivals.CLASS_TOKEN], np.zeros(0, int)
    at_once = pick(cell, none, sizes[-1], seed)
    in_rounds = at_once[: FIRST_ROUND * sizes[0]]
    for size in sizes:
        if size > len(in_rounds):
            in_rounds = np.r_[in_rounds, pick(cell, in_rounds, size - len(in_rounds), seed)]
    orders = {
        "random": np.random.default_rng(seed).permutation(len(cell.y)),
        "MaxHerding": rivals.max_herding(token, sizes[-1], seed),
        "pick, all at once": at_once,
        "pick, in rounds": in_rounds,
    }
    accuracy = judge_of(cell)
    found = {name: [accuracy(order[:size]) for size in sizes] for name, order in orders.items()}
    return {"TypiClust": [accuracy(rivals.typiclust(token, size, seed)) for size in sizes]} | found


def rare_kind_place(folder: Path, name: str, seed: int) -> int:
    """The place among the picks of the first image of a kind that is 3% of the folder."""
    cell = cells.make_cell(folder, name, "even", "no labels", seed)
    common = np.flatnonzero((cell.y > 0) & (cell.y <= RARE_COMPANY))
    rows = np.r_[common, np.flatnonzero(cell.y == 0)[: round(len(common) * RARE_SHARE / (1 - RARE_SHARE))]]
    picked = pick(cell._replace(x=cell.x[rows], y=cell.y[rows]), np.zeros(0, int), 10 * RARE_PICKS, seed)
    return 1 + int(np.argmax(np.r_[cell.y[rows][picked] == 0, True]))


def report_picks(folder: Path) -> None:
    for title, names in (("tuning sets", cells.TUNING_SETS), ("held-out sets", cells.HELD_OUT_SETS)):
        for shape in ("even", "10:1"):
            keys = itertools.product(names, cells.SEEDS)
            found = [curves(cells.make_cell(folder, name, shape, "no labels", seed), seed) for name, seed in keys]
            rows = [[way, *np.mean([each[way] for each in found], 0).round(1)] for way in found[0]]
            runs.print_table([f"{title}, {shape}: labels a class", *map(str, BUDGETS)], rows)
    places = [", ".join(str(rare_kind_place(folder, name, seed)) for seed in cells.SEEDS) for name in SETS]
    runs.print_table(["", *SETS], [["first pick of a 3% kind", *places]])


def wrong_label_scores(cell: cells.Cell, per_class: int, seed: int) -> list[float]:
    """F1 with a tenth of the labels wrong, then the share of clean labels doubted: ours and cleanlab's two. Last, our
    accuracy with the clean and with the wrong labels."""
    rng, n_classes = np.random.default_rng(seed), cell.y.max() + 1
    known = np.sort(np.concatenate([np.flatnonzero(cell.y == c)[:per_class] for c in range(n_classes)]))
    clean = np.where(np.isin(np.arange(len(cell.y)), known), cell.y, -1)
    wrong, noisy = rng.choice(known, round(WRONG_SHARE * len(known)), replace=False), clean.copy()
    noisy[wrong] = (noisy[wrong] + rng.integers(1, n_classes, len(wrong))) % n_classes
    flagged, accuracies = [], []
    for given in (noisy, clean):
        outcome = runs.classify(cell._replace(given=given))
        theirs = [rivals.cleanlab_suspects(x, given) for x in rivals.feature_choices(cell.x, cell.emphasis).values()]
        flagged.append([outcome.suspect[known], *theirs])
        accuracies.append(100 * np.mean(outcome.label == cell.y))
    f1 = [f1_score(np.isin(known, wrong), flags) for flags in flagged[0]]
    return [*f1, *(100 * flags.mean() for flags in flagged[1]), *accuracies[::-1]]


def report_suspects(folder: Path) -> None:
    rows = []
    for name, per_class in itertools.product(SETS, (FEW_LABELS, sys.maxsize)):
        even = [cells.make_cell(folder, name, "even", "no labels", seed) for seed in cells.SEEDS]
        means = np.mean([wrong_label_scores(cell, per_class, seed) for seed, cell in enumerate(even)], 0)
        f1, alarms, accuracies = means[:3], means[3:6], means[6:]
        scores = [f"{f1[0]:.2f}", f"{f1[1:].max():.2f}", f"{alarms[0]:.1f}%", f"{alarms[1:].min():.1f}%"]
        rows.append([name, "all" if per_class > FEW_LABELS else per_class, *scores, *accuracies.round(1)])
    header = ["set", "labels a class", "F1", "cleanlab's", "false alarms", "cleanlab's", "accuracy, clean", "10% wrong"]
    runs.print_table(header, rows)


def novelty_scores(folder: Path, name: str, new_class: int) -> list[float]:
    """AUROC of the new class among new images: ours, and the distance to 3 neighbours. Then a known kind's median."""
    x, y, emphasis = cells.table(folder, name)
    old, new = np.array_split(np.random.default_rng(new_class).permutation(len(y)), 2)
    old, new = old[y[old] != new_class][:MOST_KNOWN], np.union1d(new[:MOST_NEW], new[y[new] == new_class])
    ours = novelty.fit(torch.from_numpy(x[old]), tensor(emphasis), torch.device("cpu"))(
        torch.from_numpy(x[new])
    ).numpy()
    token = rivals.unit(x[:, : rivals.CLASS_TOKEN])
    theirs = np.sort(1 - token[new] @ token[old].T, 1)[:, :3].mean(1)
    is_new = y[new] == new_class
    return [roc_auc_score(is_new, ours), roc_auc_score(is_new, theirs), float(np.median(ours[~is_new]))]


def report_novelty(folder: Path) -> None:
    columns = []
    for name in SETS:
        classes = range(min(MOST_NEW_CLASSES, cells.table(folder, name)[1].max() + 1))
        columns.append(np.mean([novelty_scores(folder, name, c) for c in classes], 0))
    titles = ("AUROC of `novelty`", "of the distance to 3 neighbours", "median `novelty` of a known kind")
    runs.print_table(["", *SETS], [[title, *(f"{c[i]:.3f}" for c in columns)] for i, title in enumerate(titles)])


def main() -> None:
    reports = {"picks": report_picks, "suspects": report_suspects, "novelty": report_novelty}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="the folder that tools/suite/embed.py filled")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(reports)} (default: all)")
    args = parser.parse_args()
    for name in args.sections or reports:
        reports[name](args.features)


if __name__ == "__main__":
    main()
