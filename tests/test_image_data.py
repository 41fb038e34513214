import pickle
import shutil
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from fewlabels.messages import BadInput
from fewlabels.reading.sources import CIFAR20, is_benchmark, load

IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
TABLE = np.random.default_rng(0).normal(size=(6, 5))


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def folder(names, root="photos", size=(12, 8)):
    for name in names.split() if isinstance(names, str) else names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)
    return root


def npz(**arrays):
    np.savez("a.npz", **arrays)
    return "a.npz"


def labels_of(data, split):
    return " ".join(data.classes[y] if y >= 0 else "?" for y in split.y.tolist())


def test_digits():
    data = load("digits")
    assert data.train.x.shape == (4000, 1, 28, 28)
    assert data.train.x.dtype == torch.uint8
    assert data.train.y.bincount().tolist() == [400] * 10
    assert data.test.y.bincount().tolist() == [100] * 10
    assert data.test.names[3] == "test/3"
    means = torch.stack([data.train.x[data.train.y == c].float().mean(0).flatten() for c in range(10)])
    assert (torch.cdist(data.test.x.flatten(1).float(), means).argmin(1) == data.test.y).float().mean() > 0.75


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("1.png 2.png", "? ?", ""),
        ("1.png Unlabelled/x/1.png cat/1.png cat/deep/2.png dog/1.png", "? ? cat cat dog", ""),
        ("test/a/1.png train/1.png train/a/1.png train/unlabeled/1.png unlabeled/1.png val/a/1.png", "? a ? ?", "a a"),
        ("Test/1.png Train/a/1.png Train/b/1.png", "a b", "?"),
        ("a/1.png b/1.png test/b/1.png", "a b", "b"),
        ("bus/1.png car/1.png train/1.png", "bus car train", ""),
        ("train/bus/1.png train/train/1.png val/train/1.png", "bus train", "train"),
        ("unzipped/cat/1.png unzipped/dog/1.png", "cat dog", ""),
        ("test/cat/1.png test/dog/1.png", "cat dog", ""),
    ],
)
def test_layouts(names, train, test):
    data = load(folder(names))
    assert (labels_of(data, data.train), labels_of(data, data.test)) == (train, test)
    assert data.train.x.shape[1:] == data.test.x.shape[1:] == (3, 8, 8)
    assert sorted(data.train.names + data.test.names) == names.split()
    for split in data.train, data.test:
        for name, x in zip(split.names, split.x, strict=True):
            with Image.open(Path("photos", name)) as image:
                assert np.array_equal(x.permute(1, 2, 0), np.asarray(image)[:, 2:10])


@pytest.mark.parametrize(
    ("names", "message"),
    [("train/a/1.png extra/1.png", "'extra' beside train/"), ("train/cat/1.png val/cats/1.png", "class 'cats'")],
)
def test_unclear_layouts_are_refused_except_for_prediction(names, message):
    with pytest.raises(BadInput, match=message):
        load(folder(names))
    data = load("photos", shape=(3, 8, 8))
    assert len(data.train.x) + len(data.test.x) == 2


def test_a_label_file_replaces_the_folders_labels(capsys):
    folder("a/1.png a/2.png b/3.png")
    Path("photos/a/0.png").write_text("broken")
    Path("labels.csv").write_text("a/0.png,lost\nphotos/a/1.png,10\n3.png,9\n")
    data = load("photos", labels="labels.csv")
    assert (data.classes, data.train.y.tolist()) == (["9", "10"], [1, -1, 0])
    assert data.skipped == [("a/0.png", "not an image, or damaged")]
    assert "skipped 1 unreadable: 'a/0.png'" in capsys.readouterr().err

    Path("labels.csv").write_text("other.png,9\n")
    assert load("photos", labels="labels.csv", shape=(3, 8, 8)).classes == []
    assert "without labels" in capsys.readouterr().err


def test_the_fingerprint_follows_the_content():
    first = load(folder("a/1.png b/2.png")).fingerprint
    assert load(shutil.copytree("photos", "copy", copy_function=shutil.copy)).fingerprint == first
    Path("labels.csv").write_text("1.png,b\n2.png,a\n")
    assert load("photos", labels="labels.csv").fingerprint != first
    shutil.copy("photos/a/1.png", "photos/b/2.png")
    assert load("photos").fingerprint != first
    assert load(npz(train_x=IMAGES)).fingerprint != load(npz(train_x=IMAGES[::-1])).fingerprint


def test_train_and_test_are_slices_of_all():
    data = load(folder("train/a/1.png train/b/2.png test/b/3.png"))
    assert data.all.names == data.train.names + data.test.names == ["train/a/1.png", "train/b/2.png", "test/b/3.png"]
    assert data.all.y.tolist() == data.train.y.tolist() + data.test.y.tolist() == [0, 1, 1]
    assert (data.train.x.data_ptr(), data.test.x.data_ptr()) == (data.all.x.data_ptr(), data.all.x[2].data_ptr())


def test_prediction_sees_the_pixels_that_training_saw():
    folder("a/1.jpg b/2.png", size=(150, 101))
    folder("b/3.jpg", size=(20, 30))
    trained = load("photos", max_side=24).train.x
    assert trained.shape == (3, 3, 24, 24)
    assert trained.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(load(shutil.copytree("photos", "copy"), shape=(3, 24, 24)).train.x, trained)
    single = load("photos/a/1.jpg", shape=(3, 24, 24)).train
    assert single.names == ["1.jpg"]
    assert torch.equal(single.x, trained[:1])
    assert load("photos", shape=(1, 10, 14)).train.x.shape == (3, 1, 10, 14)


def test_arrays_keep_their_size_up_to_max_side():
    grey = IMAGES[:, :16, :, 0]
    assert np.array_equal(load(npz(train_x=grey)).train.x[:, 0], grey)
    small = load("a.npz", max_side=8)
    assert (small.train.x.shape, small.test.x.shape, small.classes) == ((6, 1, 4, 8), (0, 1, 4, 8), [])
    assert torch.equal(load("a.npz", shape=(3, 4, 8)).train.x, small.train.x.expand(-1, 3, -1, -1))


def test_embeddings_and_kinds():
    data = load(npz(train_x=TABLE), shape=(5,))
    assert torch.equal(data.train.x, torch.tensor(TABLE).float())
    assert data.test.x.shape == (0, 5)
    for dataset, shape in [("a.npz", (4,)), ("a.npz", (3, 8, 8)), ("digits", (5,)), (folder("1.png"), (5,))]:
        with pytest.raises(BadInput, match="the model takes"):
            load(dataset, shape=shape)


@pytest.mark.parametrize(
    ("arrays", "classes", "y"),
    [
        ({"train_y": [10, -1, 2]}, ["2", "10"], [1, -1, 0]),
        ({"train_y": np.array([[255], [7], [7]], np.uint8)}, ["7", "255"], [1, 0, 0]),
        ({"train_y": [1.0, np.nan, 0.0]}, ["0", "1"], [1, -1, 0]),
        ({"train_y": [True, False, True]}, ["0", "1"], [1, 0, 1]),
        ({"train_y": ["dog", "", "cat"]}, ["cat", "dog"], [1, -1, 0]),
        ({"train_y": [b"dog", b"-1", b"cat"], "classes": ["dog", "cat"]}, ["dog", "cat"], [0, -1, 1]),
        ({"train_y": [2, -1, 0], "classes": ["z", "y", "x"]}, ["z", "y", "x"], [2, -1, 0]),
        ({"train_y": [-1, -1, -1], "classes": ["z"]}, [], [-1, -1, -1]),
    ],
)
def test_npz_labels(arrays, classes, y):
    data = load(npz(train_x=IMAGES[:3], **arrays))
    assert (data.classes, data.train.y.tolist()) == (classes, y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_x": IMAGES / 255}, "float64 of shape"),
        ({"train_x": IMAGES.transpose(0, 3, 1, 2)}, "N×H×W×3"),
        ({"train_x": IMAGES[:0]}, "empty"),
        ({"train_x": np.where(np.arange(6)[:, None] == 4, np.nan, TABLE)}, "NaN or infinity in 1 .* row 4"),
        ({"test_x": IMAGES[:, :8]}, "test_x has"),
        ({"test_y": [0]}, "each of 0 rows"),
        ({"train_y": np.eye(6)}, "each of 6 rows"),
        ({"train_y": [0.5] * 6}, "whole numbers"),
        ({"train_y": [-2] * 6}, "whole numbers"),
        ({"train_y": [2] * 6, "classes": ["a", "b"]}, "only 0 to 1"),
        ({"train_y": ["c"] * 6, "classes": ["a", "b"]}, "'c', which classes does not list"),
        ({"classes": ["a", "a"]}, "repeated"),
        ({"train_y": np.array([None] * 6)}, "train_y holds pickled objects"),
    ],
)
def test_bad_arrays(arrays, message):
    with pytest.raises(BadInput, match=message):
        load(npz(**{"train_x": IMAGES, **arrays}))


def test_a_misnamed_array_is_pointed_out(capsys):
    load(npz(train_x=IMAGES, y_train=[0] * 6))
    assert "ignoring 'y_train'" in capsys.readouterr().err
    with pytest.raises(BadInput, match="no array named train_x; it holds 'x_train'"):
        load(npz(x_train=IMAGES))


def test_bad_paths():
    Path("cut.npz").write_bytes(Path(npz(train_x=IMAGES)).read_bytes()[:500])
    Path("pickle.npz").write_bytes(pickle.dumps({"train_x": IMAGES}))
    Path("empty").mkdir()
    Path("phone").mkdir()
    Path("phone/a.heic").touch()
    expected = {"cut.npz": "damaged", "pickle.npz": "not an .npz", "empty": "no images", "phone": "a.heic", "": "not a"}
    for dataset, message in {**expected, "cifar-10": "one of digits, cifar10"}.items():
        with pytest.raises(BadInput, match=message):
            load(dataset)
    with pytest.raises(BadInput, match="from 1 to 1024"):
        load("digits", max_side=5000)
    with pytest.raises(BadInput, match="no label file"):
        load("digits", labels="missing.csv")


@pytest.mark.parametrize("name", ["cifar10", "cifar20", "svhn", "eurosat", "mini-imagenet", "imagenet100"])
def test_a_failed_download_says_where_the_files_go(name):
    folder("1.png", name)
    with pytest.raises(BadInput, match=r"put .* in data.*\.npz") as error:
        load(name)
    assert f"write ./{name}" in str(error.value)
    assert is_benchmark(name)
    assert load(f"./{name}").train.names == load(f"{name}/").train.names == ["1.png"]


@pytest.mark.parametrize("name", ["cifar10", "cifar20"])
def test_cifar_through_torchvision(name, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)  # tiny files have other checksums
    kind, key = (datasets.CIFAR10, "labels") if name == "cifar10" else (datasets.CIFAR100, "fine_labels")
    root = Path("data", kind.base_folder)
    root.mkdir(parents=True)
    for file, _ in kind.train_list + kind.test_list:
        (root / file).write_bytes(pickle.dumps({"data": IMAGES[:2].transpose(0, 3, 1, 2).reshape(2, -1), key: [1, 0]}))
    (root / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["apple", "whale"]}))
    data = load(name)
    assert np.array_equal(data.test.x.permute(0, 2, 3, 1), IMAGES[:2])
    assert labels_of(data, data.test) == (
        "whale apple" if name == "cifar10" else "aquatic_mammals fruit_and_vegetables"
    )
    shutil.rmtree(root)
    assert load(name).fingerprint == data.fingerprint


def test_cifar20_groups_a_hundred_classes_by_five():
    assert [len(members.split()) for members in CIFAR20.values()] == [5] * 20
    assert len(set(" ".join(CIFAR20.values()).split())) == 100


def test_svhn_through_torchvision(monkeypatch):
    scipy_io = pytest.importorskip("scipy.io", reason="SVHN comes as MATLAB files")
    for module in datasets.svhn, datasets.utils:
        monkeypatch.setattr(module, "check_integrity", lambda *args: True)
    Path("data").mkdir()
    for split in "train", "test":
        scipy_io.savemat(f"data/{split}_32x32.mat", {"X": IMAGES[:2].transpose(1, 2, 3, 0), "y": [[10], [3]]})
    data = load("svhn")
    assert np.array_equal(data.train.x.permute(0, 2, 3, 1), IMAGES[:2])
    assert data.train.y.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("name", "pattern", "each", "side"),
    [
        ("eurosat", "2750/{c}/{c}_{i}.jpg", 5, 64),
        ("mini-imagenet", "images/{c}0000000{i}.jpg", 6, 84),
        ("mini-imagenet", "{by_class}/{c}/{c}0000000{i}.jpg", 6, 84),
        ("imagenet100", "{by_image}/{c}/{i}.JPEG", 3, 224),
        ("imagenet100", "{by_image}.X1/{c}/{i}.JPEG", 3, 224),
    ],
)
def test_benchmarks_that_are_folders(name, pattern, each, side, capsys):
    names = [
        pattern.format(c=c, i=i, by_class=by_class, by_image="val" if i == each - 1 else "train")
        for c, by_class in [("n01532829", "train"), ("n01558993", "test")]
        for i in range(each)
    ]
    folder(names, f"data/{name}")
    data = load(name)
    assert data.classes == ["n01532829", "n01558993"]
    assert data.train.x.shape == (2 * each - 2, 3, side, side)
    assert dict(zip(data.test.names, data.test.y.tolist(), strict=True)) == {names[each - 1]: 0, names[-1]: 1}
    assert "the copy in" in capsys.readouterr().err
