"""How others would cluster the same features (N, D). None is a dependency, so each is imported where it is used."""

import warnings

import numpy as np

from suite import rivals
from suite.cells import Cell

UMAP_NEIGHBOURS, UMAP_DIMENSIONS = 15, 5
SMALLEST_GROUP, SMALLEST_SHARE = 5, 0.01  # of HDBSCAN


def k_means(x: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    return KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(x)


def umap_hdbscan(x: np.ndarray, seed: int) -> np.ndarray:
    """It chooses the count. A row that HDBSCAN calls noise joins the nearest row that has a group."""
    from sklearn.cluster import HDBSCAN
    from sklearn.neighbors import KNeighborsClassifier
    from umap import UMAP

    distances = (1 - x @ x.T).clip(min=0)
    np.fill_diagonal(distances, 0)
    with warnings.catch_warnings(action="ignore"):
        umap = UMAP(UMAP_NEIGHBOURS, UMAP_DIMENSIONS, metric="precomputed", min_dist=0, random_state=seed)
        points = umap.fit_transform(distances)
        group = HDBSCAN(max(SMALLEST_GROUP, round(SMALLEST_SHARE * len(x)))).fit_predict(points)
    if (group < 0).all():
        return np.zeros_like(group)
    return KNeighborsClassifier(1).fit(points[group >= 0], group[group >= 0]).predict(points)


def inputs(cell: Cell) -> list[np.ndarray]:
    return [rivals.unit(x) for x in rivals.feature_choices(cell.x, cell.emphasis).values()]


def clusterings(cell: Cell, seed: int) -> list[list[list[int]]]:
    """By rival, by choice of features: each image's cluster."""
    return [
        [k_means(x, cell.y.max() + 1, seed).tolist() for x in inputs(cell)],
        [umap_hdbscan(x, seed).tolist() for x in inputs(cell)],
    ]
