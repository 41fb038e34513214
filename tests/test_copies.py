import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fewlabels.reading.sources import load


def photo(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((160, 120), Image.Resampling.BICUBIC)


@pytest.fixture
def root(tmp_path):
    for split in ("train", "test"):
        for label in "ab":
            (tmp_path / split / label).mkdir(parents=True)
    return tmp_path


def scored(root):
    test = load(str(root)).test
    return [name for name, y in zip(test.names, test.y, strict=True) if y >= 0]


def test_copies_lose_their_test_label_even_if_resized_or_saved_again(root, capsys):
    for seed in range(12):
        photo(seed).save(root / f"train/{'ab'[seed % 2]}/{seed}.png")
    shutil.copy(root / "train/a/0.png", root / "test/b/copied.png")
    photo(2).save(root / "test/a/saved.jpg", quality=75)
    photo(4).resize((80, 60)).save(root / "test/a/smaller.jpg", quality=90)
    photo(50).save(root / "test/a/new.png")
    assert scored(root) == ["test/a/new.png"]
    assert "3 test images are copies of training images" in capsys.readouterr().err


def test_photos_of_one_part_are_not_copies_of_each_other(root):
    rng = np.random.default_rng(0)
    for i in range(16):
        noisy = rng.normal(np.asarray(photo(0)), 4).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(root / f"{'train' if i < 12 else 'test'}/{'ab'[i % 2]}/{i}.png")
    assert len(scored(root)) == 4


def test_a_small_flaw_makes_another_picture(root):
    flawed = photo(0)
    ImageDraw.Draw(flawed).ellipse((70, 50, 78, 58), fill="black")
    photo(0).save(root / "train/a/0.png")
    flawed.save(root / "test/a/0.png")
    assert scored(root) == ["test/a/0.png"]


@pytest.mark.parametrize("row_shape", [(5,), (8, 8)])
def test_arrays_and_tables_are_checked_too(tmp_path, row_shape):
    x = np.random.default_rng(0).random((5, *row_shape))
    np.savez(tmp_path / "a.npz", train_x=x[:4], train_y=[0, 1, 0, 1], test_x=x[3:], test_y=[1, 0])
    data = load(str(tmp_path / "a.npz"))
    assert data.test.y.tolist() == [-1, 0] and "copies of training images (1)" in data.summary
    assert data.originals.tolist() == [0, 1, 2, 3, 3, 5]
