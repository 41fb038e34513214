"""Score a clustering against the truth, by its geometry, and with a linear probe of its features.

python eval_cluster.py RUN                                  # a finished run of any of the scripts
python eval_cluster.py assignments.csv --labels truth.csv   # anybody's image,cluster[,confidence]
"""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fewlabels.csv_files import read_table, write_csv
from fewlabels.features import logistic
from fewlabels.messages import BadInput, command
from fewlabels.reading import arrays, datasets
from fewlabels.reading.folders import ANSWER_FILES
from fewlabels.reading.image_names import Finder, is_file_name
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.listing import Listing

ECE_BINS = 15
MAX_GROUPS = 10_000  # clusters or classes: the confusion matrix is dense
SILHOUETTE_IMAGES = 20_000  # the command samples beyond this, since the work grows with the square
NEWEST_FORMAT = 2  # of a run's folder
HEADINGS = {  # the earliest name in each list wins
    "image": ["image", "image_path", "image_name", "filename", "file_name", "file", "path", "image_id", "name", "id"],
    "cluster": ["cluster", "cluster_id", "assignment", "prediction", "predicted", "pred", "group", "label", "class"],
    "confidence": ["confidence", "conf", "probability", "prob"],
    "novelty": ["novelty"],
}


def codes(values: np.ndarray) -> np.ndarray:
    """Number the distinct values 0, 1, ... in sorted order."""
    values = np.asarray(values)
    if values.dtype.kind == "i" and values.size and values.min() >= 0 and values.max() < values.size:
        return (np.cumsum(np.bincount(values) > 0) - 1)[values]  # counting is much quicker than sorting
    return np.unique(values, return_inverse=True)[1]


def confusion(truth: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Counts, with a row for each class that occurs and a column for each cluster that occurs, both sorted."""
    rows, columns = codes(truth), codes(clusters)
    height, width = rows.max() + 1, columns.max() + 1
    return np.bincount(rows * width + columns, minlength=height * width).reshape(height, width)


def hungarian(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows (ascending) and columns of the one-to-one matching with the LARGEST sum.

    Each row in turn takes the cheapest chain of swaps that ends at a free column. The dual prices keep all
    costs non-negative, so Dijkstra's algorithm finds that chain (Jonker and Volgenant's method).
    """
    if matrix.shape[0] > matrix.shape[1]:
        columns, rows = hungarian(matrix.T)
        return np.sort(rows), columns[np.argsort(rows)]
    cost = -np.ascontiguousarray(matrix, dtype=np.float64)
    height, width = cost.shape
    price, owner, choice = np.zeros(width), np.full(width, -1), np.full(height, -1)
    for new in range(height):
        distance, via = cost[new] - price, np.full(width, new)
        free, open_price, settled = np.flatnonzero(owner < 0), price.copy(), {}
        while True:
            column, exit_column = distance.argmin(), free[distance[free].argmin()]
            reach = distance[column]
            if distance[exit_column] <= reach:  # counts tie often, and a free column ends the search
                break
            row, settled[column] = owner[column], reach
            distance[column], open_price[column] = np.inf, -np.inf  # never visit it again
            onward = cost[row] - open_price + (reach - cost[row, column] + price[column])
            via[onward < distance] = row
            np.minimum(distance, onward, out=distance)
        price[list(settled)] += np.array(list(settled.values())) - reach
        while exit_column >= 0:
            row = owner[exit_column] = via[exit_column]
            choice[row], exit_column = exit_column, choice[row]
    return np.arange(height), choice


def accuracy(counts: np.ndarray) -> float:
    """The share of images that are right when each cluster stands for a different class."""
    return float(counts[hungarian(counts)].sum() / counts.sum())


def entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def information_ratio(counts: np.ndarray, chance: float) -> float:
    """(mutual information - chance) / (mean entropy - chance)."""
    if np.count_nonzero(counts) == np.count_nonzero(counts.sum(0)) == np.count_nonzero(counts.sum(1)):
        return 1.0  # the same partition; the formula is 0/0 for one group, or for one group an image
    both = entropy(counts.sum(0)) + entropy(counts.sum(1))
    return (max(both - entropy(counts), 0.0) - chance) / (both / 2 - chance)


def expected_information(counts: np.ndarray) -> float:
    """The mean mutual information of random partitions with these class and cluster sizes."""
    n, total = int(counts.sum()), 0.0
    log_factorial = np.log(np.arange(n + 1).clip(1)).cumsum()
    classes, clusters = counts.sum(1), counts.sum(0)
    sizes, repeats = np.unique(clusters[clusters > 0], return_counts=True)
    b = sizes[:, None]
    for a, times in zip(*np.unique(classes[classes > 0], return_counts=True), strict=True):
        # The overlap k of a class of size a with a cluster of size b is hypergeometric. By Bernstein's
        # inequality, less than 1e-12 of its mass lies further than `spread` from the mean: skip that.
        mean = a * b / n
        spread = 8 * np.sqrt(mean) + 20
        low = np.maximum(mean - spread, (a + b - n).clip(0)).astype(int)
        high = np.minimum(mean + spread, np.minimum(a, b)).astype(int)
        grid = low + np.arange((high - low).max() + 1)
        k = np.minimum(grid, high)
        log_p = -(log_factorial[k] + log_factorial[a - k] + log_factorial[b - k] + log_factorial[n - a - b + k])
        p = np.exp(log_p - log_p.max(1, keepdims=True)) * (grid <= high)
        total += times * repeats @ ((p * k * np.log(k.clip(1) / mean)).sum(1) / p.sum(1))
    return float(total / n)


def nmi(counts: np.ndarray) -> float:
    """Normalised mutual information."""
    return information_ratio(counts, 0.0)


def ami(counts: np.ndarray) -> float:
    """Adjusted mutual information: like NMI, but 0 for a random clustering."""
    return information_ratio(counts, expected_information(counts))


def ari(counts: np.ndarray) -> float:
    """Adjusted Rand index. Pairs are counted in Python's integers, since their products overflow 64 bits."""
    both, a, b, pairs = (int(np.sum(c * (c - 1) // 2)) for c in (counts, counts.sum(0), counts.sum(1), counts.sum()))
    return 1.0 if both == a == b else 2 * (both * pairs - a * b) / ((a + b) * pairs - 2 * a * b)


def matched(truth: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each image, whether the Hungarian matching pairs its cluster with its class."""
    counts = confusion(truth, clusters)
    paired = np.zeros(counts.shape, dtype=bool)
    paired[hungarian(counts)] = True
    return paired[codes(truth), codes(clusters)]


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each confidence bin (low, high]: its images, their summed confidence, and how many are right."""
    bins = (np.ceil(np.asarray(confidence, dtype=np.float64) * ECE_BINS).astype(int) - 1).clip(0, ECE_BINS - 1)
    size, claimed, right = (np.bincount(bins, weights, ECE_BINS) for weights in (None, confidence, correct))
    return size, claimed, right


def ece(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Expected calibration error: the gap between confidence and accuracy in each bin, weighted by its size."""
    size, claimed, right = reliability(confidence, correct)
    return float(np.abs(claimed - right).sum() / size.sum())


def calibration_error(truth: np.ndarray, clusters: np.ndarray, confidence: np.ndarray) -> float:
    """The ECE of a clustering's confidence, after matching, over the rows with truth >= 0."""
    known = truth >= 0
    return ece(confidence[known], matched(truth[known], clusters[known]))


def scores(truth: np.ndarray, clusters: np.ndarray, confidence: np.ndarray | None = None) -> dict[str, float]:
    """acc, nmi, ami, ari and, given confidences, ece, over the rows with truth >= 0. Empty if there are none."""
    known = truth >= 0
    if not known.any():
        return {}
    truth, clusters = truth[known], clusters[known]
    counts, correct = confusion(truth, clusters), matched(truth, clusters)
    result = {"acc": float(correct.mean()), "nmi": nmi(counts), "ami": ami(counts), "ari": ari(counts)}
    return result if confidence is None else result | {"ece": ece(confidence[known], correct)}


def chunks(start: int, stop: int, size: int = 512) -> list[slice]:
    return [slice(i, min(i + size, stop)) for i in range(start, stop, size)]


def silhouette(features: np.ndarray, clusters: np.ndarray) -> float:
    """The mean of (b - a) / max(a, b), with a and b the mean distance to an image's own and nearest other cluster."""
    ids = np.sort(codes(clusters))
    n, sizes = len(ids), np.bincount(ids)
    if not 1 < len(sizes) < n:
        return math.nan
    x = np.ones((n, features.shape[1] + 2))  # rows (x, |x|², 1), which meet (-2y, 1, |y|²) to give |x - y|²
    np.subtract(features[np.argsort(clusters)], features.mean(0, dtype=np.float64), out=x[:, :-2])
    x[:, -2] = np.einsum("ij,ij->i", x[:, :-2], x[:, :-2])
    own, other = np.zeros(n), np.full(n, np.inf)
    # One cluster at a time, against itself and the later ones: each distance serves both of its images.
    for cluster, stop in enumerate(sizes.cumsum()):
        to_cluster = np.zeros(n)
        for rows in chunks(stop - sizes[cluster], stop, 256):
            y = np.c_[-2 * x[rows, :-2], x[rows, -1], x[rows, -2]]
            sums = np.zeros((len(y), len(sizes)))
            for columns in chunks(rows.start, n):
                block = y @ x[columns].T
                np.sqrt(np.abs(block, out=block), out=block)  # rounding can leave a zero just below zero
                if columns.start == rows.start:
                    block[:, : len(y)] *= ~np.tri(len(y), dtype=bool)  # these rows meet each other twice
                to_cluster[columns] += block.sum(0)
                firsts = np.flatnonzero(np.diff(ids[columns], prepend=-1))
                sums[:, ids[columns][firsts]] += np.add.reduceat(block, firsts, axis=1)
            own[rows] = (sums[:, cluster] + to_cluster[rows]) / max(sizes[cluster] - 1, 1)
            other[rows] = np.minimum(other[rows], (sums / sizes)[:, cluster + 1 :].min(1, initial=np.inf))
        other[stop:] = np.minimum(other[stop:], to_cluster[stop:] / sizes[cluster])
    return float(np.mean((other - own) / np.maximum(own, other).clip(1e-300) * (sizes[ids] > 1)))


def davies_bouldin(features: np.ndarray, clusters: np.ndarray) -> float:
    """The mean over clusters of the worst (radius + another's radius) / distance between their centres."""
    ids = codes(clusters)
    sizes = np.bincount(ids)
    if not 1 < len(sizes) < len(ids):
        return math.nan
    order = np.argsort(ids.astype(np.min_scalar_type(len(sizes))), kind="stable")  # small types sort by radix
    centres, lengths = np.zeros((len(sizes), features.shape[1])), np.zeros(len(ids))
    for centre, size, stop in zip(centres, sizes, sizes.cumsum(), strict=True):
        for part in chunks(stop - size, stop):
            centre += features.take(order[part], 0).sum(0, dtype=np.float64) / size
    rounded = centres.astype(np.promote_types(features.dtype, np.float32))
    for part in chunks(0, len(ids)):
        offsets = features[part] - rounded.take(ids[part], 0)
        lengths[part] = np.einsum("ij,ij->i", offsets, offsets)
    radii = np.bincount(ids, np.sqrt(lengths)) / sizes
    gaps = (np.linalg.norm(centres - centre, axis=1) for centre in centres)
    worst = [((radius + radii) / np.where(gap > 0, gap, np.inf)).max() for radius, gap in zip(radii, gaps, strict=True)]
    return float(np.mean(worst))


def linear_probe(train_x: np.ndarray, train_y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray) -> dict[str, float]:
    """Test top-1 and top-5 of a logistic regression on standardised features. Rows labelled -1 are left out."""
    if not (train_y >= 0).any() or not (test_y >= 0).any():
        return {}
    classes, targets = np.unique(train_y[train_y >= 0], return_inverse=True)
    x, queries = (np.ones(((y >= 0).sum(), train_x.shape[1] + 1), np.float32) for y in (train_y, test_y))
    x[:, :-1], queries[:, :-1] = train_x[train_y >= 0], test_x[test_y >= 0]  # the last column is for the biases
    mean = x[:, :-1].mean(0, dtype=np.float64).astype(np.float32)
    for table in (x, queries):
        table[:, :-1] -= mean
    std = np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
    for table in (x, queries):
        table /= np.where(std > 0, std, 1)
    logits = queries @ logistic.fit(x, targets, len(classes)).T  # scikit-learn's C = 1, never tuned on the test set
    hits = classes[np.argsort(-logits)[:, :5]] == test_y[test_y >= 0, None]
    return {"top1": float(hits[:, 0].mean()), "top5": float(hits.any(1).mean())}


@dataclass
class Result:
    """What a run, or somebody's CSV, says about each image. A field is None where the source has no such thing."""

    names: list[str] | None = None
    answers: np.ndarray | None = None  # the cluster or predicted class, as text
    named: bool = False  # the answers are meant as the names of classes
    confidence: np.ndarray | None = None
    novelty: np.ndarray | None = None
    features: np.ndarray | None = None
    n_train: int = 0  # the rows after these are the test split
    truth: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # an index into `classes`, or -1
    classes: list[str] = field(default_factory=list)


def numbers(cells: list[str], what: str, low: float, high: float, path: Path) -> np.ndarray:
    values = np.zeros(len(cells))
    for row, cell in enumerate(cells):
        try:
            values[row] = value = float(cell.replace(",", "."))  # some spreadsheets save a decimal comma
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise BadInput(f"{path}: the {what} {cell!r} is not a number from {low} to {high}")
    return values


def read_answers(path: Path) -> Result:
    """Read image, cluster and perhaps confidence and novelty: by their headings, or else in that order."""
    rows = read_table(path)
    while rows and sum(map(bool, rows[0])) < 2 and not is_file_name(rows[0][0]):
        del rows[0]  # a title
    header = [cell.lower().replace(" ", "_") for cell in rows[0]] if rows else []
    place = {what: header.index(n) for what, known in HEADINGS.items() for n in reversed(known) if n in header}
    if len(place) > 1 or (place and not any(map(is_file_name, header))):
        del rows[0]
    else:
        place = dict(zip(HEADINGS, range(len(header)), strict=False))
    if not rows or not {"image", "cluster"} <= place.keys():
        raise BadInput(f"{path} needs rows of image,cluster[,confidence], in that order or under those headings")
    cells = {what: [row[i] if i < len(row) else "" for row in rows] for what, i in place.items()}
    for row in rows:
        if any(row[len(header) :]):
            raise BadInput(f"{path}: the row of {row[0]!r} has more cells than the first row")
    for name, cluster in zip(cells["image"], cells["cluster"], strict=True):
        if not name or not cluster:
            raise BadInput(f"{path}: the row {name!r},{cluster!r} lacks an image or a cluster")
    [(name, times)] = Counter(cells["image"]).most_common(1)
    if times > 1:
        raise BadInput(f"{path} lists {name!r} {times} times")
    result = Result(names=cells["image"], answers=np.array(cells["cluster"]), truth=np.full(len(rows), -1))
    # Under any other heading, numbers are taken for clusters, which match the classes 0 to 9 only by chance.
    is_headed = header[place["cluster"]] in ("label", "class", "prediction", "predicted", "pred")
    result.named = is_headed or not all(cell.lstrip("-").isdigit() for cell in cells["cluster"])
    if any(cells.get("confidence", [])):
        result.confidence = numbers(cells["confidence"], "confidence", 0, 1, path)
    if any(cells.get("novelty", [])):
        result.novelty = numbers(cells["novelty"], "novelty", -math.inf, math.inf, path)
    return result


def check_run(run: Path) -> None:
    try:
        config = json.loads((run / "config.json").read_bytes())
        if config["format"] <= NEWEST_FORMAT and config["script"]:
            return
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        pass
    raise BadInput(f"{run} is not a run's folder: it has no config.json that this version can read")


def with_truth(result: Result, labels: list[str], classes: list[str]) -> Result:
    number = {label: i for i, label in enumerate(classes)} | {"": -1}
    return replace(result, truth=np.array([number[label] for label in labels]), classes=classes)


def read_run(run: Path) -> Result:
    """Its kind is told by its answers: predictions.csv, assignments.csv, or none if it only trained an encoder."""
    check_run(run)
    if not (run / "features.npz").exists():
        raise BadInput(f"{run} has no features.npz: let the run finish, or carry it on with --resume")
    table = arrays.list_arrays(run / "features.npz", frozenset())
    result = Result(names=table.names)
    if path := next((run / name for name in ANSWER_FILES if (run / name).exists()), None):
        result = replace(read_answers(path), named=path.name == "predictions.csv")
        assert result.names is not None
        if len(result.names) != len(table.names):
            raise BadInput(f"{run}: {path.name} has {len(result.names)} images, features.npz {len(table.names)}")
        if set(result.names) == set(table.names):  # somebody may have sorted the file; format 1 has no names to tell
            row_of = {name: row for row, name in enumerate(result.names)}
            order = [row_of[name] for name in table.names]
            columns: dict[str, Any] = {k: v[order] for k, v in vars(result).items() if isinstance(v, np.ndarray)}
            result = replace(result, names=table.names, **columns)
    result = replace(result, features=table.rows, n_train=table.held_out.count(False))
    return with_truth(result, table.labels, table.ordered_classes())


def dataset_labels(dataset: str, data_dir: Path, names: list[str]) -> list[str]:
    """Each image's label, or "", in a folder of classes, an .npz file or a benchmark."""
    if not (datasets.is_benchmark(dataset) or Path(dataset).exists()):
        raise BadInput(f"--labels {dataset} is no file, folder or benchmark")
    truth = datasets.list_datasets(dataset, data_dir)
    find = Finder(truth.names, datasets.folder_name(dataset))
    rows: dict[int, int] = {}
    for i, name in enumerate(names):
        if len(found := find(name).rows) != 1 or rows.setdefault(found[0], i) != i:
            raise BadInput(f"{name!r} must be one image of {dataset}, named once; it matches {len(found)}")
    if len(rows) < len(truth.names):
        print(f"note: {len(truth.names) - len(rows):,} images of {dataset} have no cluster", file=sys.stderr)
    return [truth.labels[row] for row in rows]


def with_labels(result: Result, sources: list[str], data_dir: Path, columns: Columns) -> Result:
    """The same result, with the truth taken from label files or from a data set."""
    assert result.names is not None
    files = [Path(source) for source in sources if Path(source).is_file() and not source.lower().endswith(".npz")]
    if len(files) == len(sources):
        blank = Listing(result.names, [False] * len(result.names), [""] * len(result.names), rows=result.features)
        listing = datasets.relabelled(blank, files, "", columns)
        if listing.labels_are_answers:
            print(
                "note: these labels are a model's answers, so the scores are agreement, not accuracy", file=sys.stderr
            )
        labels = listing.labels
    elif len(sources) > 1 or any(columns):
        raise BadInput("--labels can be repeated, and its columns chosen, only for label files that exist")
    else:
        labels = dataset_labels(sources[0], data_dir, result.names)
    if not any(labels):
        raise BadInput(f"{' with '.join(sources)} labels none of the images")
    return with_truth(result, labels, sorted(set(labels) - {""}))


def aligned_confusion(truth: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, ...]:
    """The confusion matrix with the matched pairs first, on its diagonal; and its rows' and columns' values."""
    counts = confusion(truth, clusters)
    rows, columns = (np.r_[i, np.setdiff1d(range(n), i)] for i, n in zip(hungarian(counts), counts.shape, strict=True))
    return counts[rows][:, columns], np.unique(truth)[rows], np.unique(clusters)[columns]


def compactness(x: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    sample = np.random.default_rng(0).permutation(len(x))[:SILHOUETTE_IMAGES]
    if len(sample) < len(x):
        print(f"note: silhouette is that of {len(sample):,} random images", file=sys.stderr)
    return {"silhouette": silhouette(x[sample], clusters[sample]), "davies_bouldin": davies_bouldin(x, clusters)}


def feature_scores(result: Result, x: np.ndarray) -> dict[str, float]:
    found = compactness(x, result.answers) if result.answers is not None and not result.named else {}
    y, shuffled = result.truth, np.random.default_rng(0).permutation(len(x))
    test = np.arange(len(x)) >= result.n_train
    if not ((y[test] >= 0).any() and (y[~test] >= 0).any()):
        test[:] = False
        for label in np.unique(y[y >= 0]):
            test[shuffled[y[shuffled] == label][1::5]] = True  # a fifth of each class, never its only image
    return found | {f"probe_{k}": v for k, v in linear_probe(x[~test], y[~test], x[test], y[test]).items()}


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a run's folder, or a CSV of image,cluster[,confidence]")
    parser.add_argument("--labels", action="append", help="the truth: CSVs of image,label, or a data set")
    parser.add_argument(
        "--image-column", metavar="HEADING|N", help="the label file's column of images, if two could be"
    )
    parser.add_argument("--label-column", metavar="HEADING|N", help="likewise, its column of labels")
    parser.add_argument("--data-dir", type=Path, default="data", help="where a benchmark named by --labels is kept")
    parser.add_argument("--confusion", type=Path, metavar="FILE.csv", help="write the confusion matrix to a new file")
    args = parser.parse_args(argv)
    if args.confusion and args.confusion.exists():
        raise BadInput(f"{args.confusion} exists already: give --confusion a new file")
    result = read_run(args.source) if args.source.is_dir() else read_answers(args.source)
    columns = Columns(args.image_column, args.label_column)
    if args.labels:
        result = with_labels(result, args.labels, args.data_dir, columns)
    elif any(columns):
        raise BadInput("--image-column and --label-column choose among the columns of --labels, which is not given")
    found, known = {}, result.truth >= 0
    is_classifier_run = result.named and args.source.is_dir()  # it trained on some of these labels
    if result.answers is not None and known.any() and not is_classifier_run:
        if max(len(set(result.answers.tolist())), len(result.classes)) > MAX_GROUPS:
            raise BadInput(f"there are more than {MAX_GROUPS:,} clusters or classes: are the columns the right ones?")
        if not known.all():
            print(f"note: scoring the {known.sum():,} of {len(known):,} images that have a label", file=sys.stderr)
        found = scores(result.truth, codes(result.answers), result.confidence)
        if result.named and set(result.answers.tolist()) & set(result.classes):
            by_name = np.mean(np.array(result.classes)[result.truth[known]] == result.answers[known])
            found = {"acc": found["acc"], "accuracy_by_name": float(by_name)} | found
        if args.confusion:
            counts, classes, clusters = aligned_confusion(result.truth[known], result.answers[known])
            rows = [[result.classes[i], *row] for i, row in zip(classes, counts.tolist(), strict=True)]
            write_csv(args.confusion, ["class", *clusters.tolist()], rows)
    elif args.confusion:
        raise BadInput("--confusion needs clusters and true labels")
    if result.features is not None:
        found |= feature_scores(result, result.features)
    if not found:
        raise BadInput(f"{args.source} has too few true labels to score: give them with --labels")
    for name, value in found.items():
        print(f"{name} {value:.6f}")


if __name__ == "__main__":
    main()
