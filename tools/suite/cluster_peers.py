"""Other libraries' clusterings of a cell, kept on disk because UMAP is slow."""

import warnings
from pathlib import Path

import numpy as np

from suite.cells import Cell

UMAP_NEIGHBOURS, UMAP_DIMENSIONS = 15, 5
SMALLEST_GROUP, SMALLEST_SHARE = 5, 0.01  # of HDBSCAN


def inputs(cell: Cell) -> dict[str, np.ndarray]:
    """The class token, and all the features, standardised to their emphasis. Rows have length 1."""
    emphasis = np.ones(cell.x.shape[1]) if cell.emphasis is None else cell.emphasis
    standardised = (cell.x - cell.x.mean(0)) / (cell.x.std(0) + 1e-6) * emphasis
    tables = {"token": cell.x[:, emphasis == emphasis.max()], "all": standardised.astype(np.float32)}
    return {name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in tables.items()}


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


def peers(cell: Cell, seed: int, cached: Path) -> dict[str, np.ndarray]:
    """Each peer's clusters (N,), on each of the inputs."""
    if not cached.exists():
        found = {}
        for name, x in inputs(cell).items():
            found[f"k-means {name}"] = k_means(x, cell.y.max() + 1, seed)
            found[f"UMAP {name}"] = umap_hdbscan(x, seed)
        cached.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cached, allow_pickle=False, **found)
    return dict(np.load(cached))
