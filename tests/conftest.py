import os

# Set before torch starts. The tests' tensors are tiny, and the processes that they start inherit it.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest

from fewlabels.features import centre_start


@pytest.fixture(scope="session", autouse=True)
def quick_start():
    """CDC's start takes 2,000 steps, whatever the data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(centre_start, "STEPS", 5)
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """An .npz of 12×12 grey images in three easy classes: a bar across, a bar down, and a square."""
    rng = np.random.default_rng(0)
    y = np.arange(180) % 3
    x = rng.integers(0, 60, (180, 12, 12), dtype=np.uint8)
    for image, label, at in zip(x, y, rng.integers(3, 7, 180), strict=True):
        image[(np.s_[at : at + 2, :], np.s_[:, at : at + 2], np.s_[at - 1 : at + 4, at - 1 : at + 4])[label]] = 255
    path = tmp_path_factory.mktemp("bars") / "bars.npz"
    np.savez(path, train_x=x[:150], train_y=y[:150], test_x=x[150:], test_y=y[150:], classes=["-", "|", "=box"])
    return path


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """An .npz of embeddings: four groups of 60."""
    rng = np.random.default_rng(0)
    y = np.arange(240) % 4
    path = tmp_path_factory.mktemp("blobs") / "blobs.npz"
    np.savez(path, train_x=(2 * rng.normal(size=(4, 24))[y] + rng.normal(size=(240, 24))).astype("f4"), train_y=y)
    return path
