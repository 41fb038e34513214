"""What others would do with the same features and labels. None is a dependency, so each is imported where it is used.

Each takes features (N, D) and the given labels (N,), with -1 for none.
"""

import warnings

import numpy as np

CLASS_TOKEN = 384  # DINOv2's usual features lead ours
POISSON_NEIGHBOURS = 10
FOLDS = 5
TYPICAL_NEIGHBOURS = 20


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def feature_choices(x: np.ndarray, emphasis: np.ndarray | None) -> dict[str, np.ndarray]:
    """A rival gets the better of these, in each cell."""
    standardised = (x - x.mean(0)) / (x.std(0) + 1e-6)
    return {"token": x[:, :CLASS_TOKEN], "all": standardised * (1 if emphasis is None else emphasis)}


def probe(x: np.ndarray, given: np.ndarray) -> np.ndarray:
    """A logistic regression's probabilities (N, C)."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(max_iter=300).fit(x[given >= 0], given[given >= 0]).predict_proba(x)


def poisson(x: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Poisson learning's scores (N, C), on graphlearning's usual graph (Calder et al. 2020)."""
    import graphlearning

    distances = np.sqrt((2 - 2 * unit(x) @ unit(x).T).clip(0))
    near = distances.argsort(1)[:, : POISSON_NEIGHBOURS + 1]
    search = near, np.take_along_axis(distances, near, 1)
    with warnings.catch_warnings(action="ignore"):
        graph = graphlearning.weightmatrix.knn(None, POISSON_NEIGHBOURS, knn_data=search)
        rows = np.flatnonzero(given >= 0)
        return graphlearning.ssl.poisson(graph, solver="gradient_descent").fit(rows, given[rows])


def cleanlab_suspects(x: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Whether cleanlab doubts each of the given labels (L,), from a probe's cross-validated probabilities."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    x, y = x[given >= 0], given[given >= 0]
    folds = min(FOLDS, np.bincount(y).min())
    p = cross_val_predict(LogisticRegression(max_iter=300), x, y, cv=folds, method="predict_proba")
    return find_label_issues(y, p, n_jobs=1)


def typiclust(x: np.ndarray, n: int, seed: int) -> np.ndarray:
    """The most typical image of each of n k-means clusters (Hacohen et al. 2022)."""
    from sklearn.cluster import KMeans

    x, picked = unit(x), []
    cluster = KMeans(n, n_init=1, random_state=seed).fit_predict(x)
    for c in np.unique(cluster):
        members = np.flatnonzero(cluster == c)
        distances = np.sort(np.sqrt((2 - 2 * x[members] @ x[members].T).clip(0)), 1)
        picked.append(members[distances[:, : 1 + min(TYPICAL_NEIGHBOURS, len(members) // 2)].mean(1).argmin()])
    return np.array(picked)


def max_herding(x: np.ndarray, n: int, seed: int) -> np.ndarray:
    """Greedy coverage under a Gaussian kernel of length 1 (Bae et al. 2024)."""
    kernel = np.exp(2 * unit(x) @ unit(x).T - 2)
    covered, picked = np.zeros(len(x), kernel.dtype), []
    for _ in range(n):
        picked.append(np.maximum(kernel, covered).sum(1).argmax())
        covered = np.maximum(covered, kernel[picked[-1]])
    return np.array(picked)
