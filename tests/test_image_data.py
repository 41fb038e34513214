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
from fewlabels.reading import arrays, listing
from fewlabels.reading.benchmarks import CIFAR20
from fewlabels.reading.sources import is_benchmark, kind, load, may_flip

IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
TABLE = np.random.default_rng(0).normal(size=(6, 5))


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def folder(names, root="photos", size=(8, 8)):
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
                assert np.array_equal(x.permute(1, 2, 0), image)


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
    with pytest.raises(BadInput, match="names none of the images"):
        load("photos", labels="labels.csv", shape=(3, 8, 8))


def test_a_folder_given_as_labels_too_keeps_its_own(capsys):
    folder("a/1.png b/1.png 3.png")
    Path("more.csv").write_text("3.png,a\n")
    assert load("photos", labels="more.csv").all.y.tolist() == [0, -1, -1]
    assert "2 images that had one have none" in capsys.readouterr().err
    assert load("photos", labels=["photos", "more.csv"]).all.y.tolist() == [0, 0, 1]
    assert load(npz(x=TABLE[:2], names=["b/1.png", "a/1.png"]), labels="photos").all.y.tolist() == [1, 0]


def test_chosen_columns_do_not_upset_our_own_label_file_beside_another():
    Path("theirs.csv").write_text("file,site,kind\n1.png,x,a\n")
    Path("to-label.csv").write_text("image,label\n2.png,b\n")
    data = load(folder("1.png 2.png"), labels=["theirs.csv", "to-label.csv"], label_column="kind")
    assert labels_of(data, data.all) == "a b"


def test_the_fingerprint_follows_the_content():
    first = load(folder("a/1.png b/2.png")).fingerprint
    assert load(shutil.copytree("photos", "copy", copy_function=shutil.copy)).fingerprint == first
    Path("labels.csv").write_text("1.png,b\n2.png,a\n")
    assert load("photos", labels="labels.csv").fingerprint != first
    Image.new("RGB", (8, 8)).save("photos/b/2.png")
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
        ({"train_y": [[0, 1], [0, 0], [1, 0]]}, ["0", "1"], [1, -1, 0]),
        ({"train_y": ["dog", "nan", "NA"]}, ["dog"], [0, -1, -1]),
        ({"train_y": ["EU", "nan", "NA"], "classes": ["NA", "EU"]}, ["NA", "EU"], [1, -1, 0]),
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
        ({"train_x": IMAGES.astype(complex)}, "complex128 of shape"),
        ({"train_x": IMAGES[..., :2]}, "1, 3 or 4 channels"),
        ({"train_x": IMAGES * np.nan}, "NaN or infinity in 6"),
        ({"test_x": IMAGES / 255}, "save them alike"),
        ({"y_train": [0] * 6, "labels": [1] * 6}, "has both y_train and labels"),
        ({"train_names": ["a"]}, "6 rows to name"),
        ({"train_names": list("abcdee")}, "two images named 'e'"),
        ({"train_y": ["cat"] * 6, "test_x": 255 - IMAGES, "test_y": ["cats"] * 6}, "only the held-out .* 'cats'"),
        ({"train_x": IMAGES[:0]}, "empty"),
        ({"train_x": np.where(np.arange(6)[:, None] == 4, np.nan, TABLE)}, "NaN or infinity in 1 .* row 4"),
        ({"test_x": IMAGES[:, :8]}, "test_x has"),
        ({"test_y": [0]}, "each of 0 rows"),
        ({"train_y": np.ones((6, 2))}, "must be one-hot"),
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
    load(npz(train_x=IMAGES, answers=[0] * 6))
    assert "ignoring 'answers'" in capsys.readouterr().err
    with pytest.raises(BadInput, match="no array named train_x; it holds 'stuff'"):
        load(npz(stuff=IMAGES))


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
    ],
)
def test_other_libraries_key_names(keys):
    data = load(npz(**dict(zip(keys.split(), [IMAGES[:4], [[0], [1], [0], [1]], IMAGES[4:], [1, 0]], strict=True))))
    assert np.array_equal(data.all.x.permute(0, 2, 3, 1), IMAGES)
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 1, 0, 1], [1, 0])


def test_validation_and_test_arrays_are_both_held_out():
    data = load(npz(train_images=IMAGES[:3], val_images=IMAGES[3:5], test_images=IMAGES[5:]))
    assert data.test.names == ["val/0", "val/1", "test/0"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: (x.transpose(0, 3, 1, 2) / 255).astype("f2"),
        lambda x: x.astype("f4"),
        lambda x: x.astype("i8"),
        lambda x: x / 127.5 - 1,
        lambda x: (x / 255 * 4095).round().astype(">u2"),
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], 3),
        np.asfortranarray,
    ],
)
def test_any_type_and_order_of_channels_gives_the_same_pixels(spell):
    np.save("a.npy", spell(IMAGES))
    data = load("a.npy")
    assert np.array_equal(data.all.x.permute(0, 2, 3, 1), IMAGES)
    np.save("one.npy", spell(IMAGES // 2 + 64)[:1])  # on its own it would get another scale
    assert np.array_equal(load("one.npy", shape=data.shape).all.x.permute(0, 2, 3, 1), IMAGES[:1] // 2 + 64)


def test_a_bare_array_takes_bare_labels():
    np.save("x.npy", TABLE)
    np.save("y.npy", [1, 0, -1, 1, 0, 0])
    assert load("x.npy", labels="y.npy").all.y.tolist() == [1, 0, -1, 1, 0, 0]


def test_the_kind_is_told_from_the_header():
    np.save("table.npy", TABLE)
    np.save("glyphs.npy", IMAGES[:, None, :, :, 0] / 255)
    found = [kind(name) for name in ("table.npy", ["glyphs.npy"] * 2, npz(x_train=IMAGES), folder("1.png"), "none")]
    assert found == ["table", "glyphs", "photos", "photos", "photos"]
    assert not may_flip(["glyphs.npy", "digits"]) and not is_benchmark(["digits", "svhn"])


def test_limits_are_met_before_an_array_is_unpacked(monkeypatch):
    npz(train_x=IMAGES)
    monkeypatch.setattr(np.lib.format, "read_array", lambda *args: pytest.fail("unpacked"))
    monkeypatch.setattr(listing, "MAX_IMAGES", 5)
    with pytest.raises(BadInput, match="more than 5 images"):
        load("a.npz")
    monkeypatch.setattr(arrays, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="unpacks to more than"):
        load("a.npz")


def test_features_with_names_take_their_folders_label_file():
    Path("labels.csv").write_text("image,label\nphotos/b/2.jpg,dog\n0.jpg,cat\n")
    data = load(
        npz(train_x=TABLE[:3], train_names=["a/0.jpg", "a/1.jpg", "b/2.jpg"], emphasis=[2] * 5), labels="labels.csv"
    )
    assert labels_of(data, data.all) == "cat ? dog" and data.emphasis.tolist() == [2] * 5


def test_labels_for_training_rows_leave_the_test_set_its_own():
    own = load("digits")
    rows = range(0, 4000, 39)
    Path("labels.csv").write_text("".join(f"train/{i},{own.train.y[i]}\n" for i in rows))
    data = load("digits", labels="labels.csv")
    assert (data.train.y >= 0).nonzero()[:, 0].tolist() == list(rows)
    assert torch.equal(data.test.y, own.test.y)
    Path("labels.csv").write_text("train/0,even\ntrain/1,odd\n")  # another question, which the test set's do not answer
    assert (load("digits", labels="labels.csv").test.y == -1).all()


def test_several_folders_are_one_data_set():
    folder("cat/1.png dog/1.png", "may/photos")
    folder("cat/2.png 3.png", "june/photos")
    folder("dog/4.png", "test")
    data = load(["may/photos", "test", "june/photos"])
    assert data.train.names == [
        "may/photos/cat/1.png",
        "may/photos/dog/1.png",
        "june/photos/3.png",
        "june/photos/cat/2.png",
    ]
    assert (labels_of(data, data.train), labels_of(data, data.test)) == ("cat dog ? cat", "dog")
    assert all(path.is_file() for path in data.paths)
    for datasets_, message in [(["may", "may/photos"], "already holds"), (["may", npz(x=IMAGES)], "give one kind")]:
        with pytest.raises(BadInput, match=message):
            load(datasets_)


def test_several_arrays_are_one_data_set():
    np.savez("train.npz", x=TABLE[:4], y=[0, 1, 0, 1])
    np.savez("test.npz", x=TABLE[4:], y=[1, 1])
    data = load(["test.npz", "train.npz"])
    assert torch.equal(data.all.x, torch.tensor(TABLE).float()) and data.test.y.tolist() == [1, 1]
    with pytest.raises(BadInput, match="rows of shape"):
        load(["train.npz", npz(x=TABLE[:, :2])])


def test_identical_images_get_one_clear_line():
    for name in ("a.png", "b.bmp"):
        Image.new("RGB", (8, 8), "white").save(Path(folder("a.png"), name))
    Image.new("RGB", (8, 8), "white").save("photos/a.png")
    for dataset in ("photos", npz(x=IMAGES[[0, 0]])):
        with pytest.raises(BadInput, match=r"all 2 images of .* are identical"):
            load(dataset)
        assert len(load(dataset, shape=(3, 8, 8)).all.x) == 2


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
    cifar, key = (datasets.CIFAR10, "labels") if name == "cifar10" else (datasets.CIFAR100, "fine_labels")
    root = Path("data", cifar.base_folder)
    root.mkdir(parents=True)
    for file, _ in cifar.train_list + cifar.test_list:
        (root / file).write_bytes(pickle.dumps({"data": IMAGES[:2].transpose(0, 3, 1, 2).reshape(2, -1), key: [1, 0]}))
    (root / cifar.meta["filename"]).write_bytes(pickle.dumps({cifar.meta["key"]: ["apple", "whale"]}))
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
