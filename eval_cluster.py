"""Score a clustering against the truth, by its geometry, and with a linear probe of its features."""

import math

import numpy as np

ECE_BINS = 15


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
    import torch  # here, so that scoring a CSV starts at once

    if not (train_y >= 0).any() or not (test_y >= 0).any():
        return {}
    classes, targets = np.unique(train_y[train_y >= 0], return_inverse=True)
    x, queries = (torch.from_numpy(f[y >= 0]).float() for f, y in ((train_x, train_y), (test_x, test_y)))
    std, mean = torch.std_mean(x, dim=0, correction=0)
    for table in (x, queries):
        table.sub_(mean).div_(std.where(std > 0, 1.0))
    weight, bias = (torch.zeros(*shape, len(classes), requires_grad=True) for shape in ([x.shape[1]], []))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(x @ weight + bias, torch.from_numpy(targets))
        loss = loss + weight.square().sum() / (2 * len(x))  # scikit-learn's C = 1: fixed, never tuned on the test
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    hits = classes[(queries @ weight + bias).topk(min(5, len(classes))).indices.numpy()] == test_y[test_y >= 0, None]
    return {"top1": float(hits[:, 0].mean()), "top5": float(hits.any(1).mean())}
