import random

import pytest

from fewlabels.messages import BadInput
from fewlabels.reading.layout import layout

# Each folder holds one image. After the colon is its class, with ! before it if it is held out.
LAYOUTS = [
    "seg_train/seg_train/a:a seg_train/seg_train/b:b seg_test/seg_test/a:!a seg_pred/seg_pred:",
    "a/train:a a/test:!a b/train:b b/val:!b c/train:c",
    "a:a a/test:!a b:b",
    "labeled/a:a labeled/b:b unlabeled_images:",
    "Labelled data/a:a Labelled data/b:b Un-labelled/x:",
    "flowers/a:a flowers/b:b unlabeled:",
    "valid:valid invalid:invalid unclear:unclear",
    "valid/2023:valid invalid/2023:invalid",
    "control:control test:test",
    "bullet_train:bullet_train test_tube:test_tube",
    "train:train freight_train:freight_train test_tube:test_tube car:car",
    "bus:bus train:train test/bus:!bus test/train:!train",
    "bus/train:bus bus/test:!bus train/train:train train/test:!train",
    "train/valid:valid train/invalid:invalid test/valid:!valid",
    "train/test:test train/control:control test/test:!test valid/control:!control",
    "TrainingSet/a:a TrainingSet/b:b Test Set/b:!b",
    "training_set/training_set/a:a training_set/training_set/b:b test_set/test_set/b/2024:!b",
    "train2017/a:a train2017/b:b val2017/a:!a",
    "Training/a:a Training/b:b PublicTest/a:!a PrivateTest/b:!b",
    "archive/data/train/images/a:a archive/data/train/images/b:b archive/data/eval/images/a:!a",
    "train/images: valid/images:! test/images:!",
    "train/train: test1/test1:!",
    "train/a:a train/b:b test/test:! prediction:",
    "train/labeled/a:a train/labeled/b:b train/unlabeled: holdout/a:!a",
    "train/train/a:a train/train/b:b train/val/a:!a test/b:!b",
    "cats_train:cats dogs_train:dogs cats_test:!cats dogs_test:!dogs",
    "flowers/a:a flowers/b:b flowers_test/a:!a",
    "photos:photos drawings:drawings",
    "images: test:!",
    "a:a b:b test_images:! to_label: not labelled:",
    "a:a b:b test/unlabeled:!",
    "a/train/film1:a a/train/film2:a a/test/film3:!a b/train/film1:b",
    "a/2023:a a/2024:a b/2024:b a/unlabeled:",
]


@pytest.mark.parametrize("case", LAYOUTS)
@pytest.mark.parametrize("around", ["", "unzipped/"])
def test_splits_as_people_name_and_nest_them(case, around):
    expected, start = {}, []
    for word in case.split():
        folder, colon, answer = word.partition(":")
        start.append(folder)
        if colon:
            expected[f"{around}{' '.join(start)}/1.jpg"], start = (answer.startswith("!"), answer.lstrip("!")), []
    assert dict(zip(expected, zip(*layout("photos", list(expected), True), strict=True), strict=True)) == expected


@pytest.mark.parametrize("folders", ["train/a extra", "bus car train test", "labeled/a labeled/b more"])
def test_a_layout_that_could_mean_two_things_is_refused(folders):
    with pytest.raises(BadInput, match="beside"):
        layout("photos", [f"{folder}/1.jpg" for folder in folders.split()], True)


def test_classes_both_above_and_below_the_splits_are_refused():
    names = [f"{site}/{split}/{c}/1.jpg" for site in ("north", "south") for split in ("train", "test") for c in "ab"]
    with pytest.raises(BadInput, match="photos/north could be a class, and so could 'a', 'b'"):
        layout("photos", names, True)


def test_a_class_with_a_test_sets_name_is_pointed_out(capsys):
    layout("photos", ["cat/1.jpg", "dog/1.jpg", "test/1.jpg"], True)
    assert "test/ is read as a class" in capsys.readouterr().err


def test_any_tree_reads_back_the_same():
    rng = random.Random(0)
    for _ in range(300):
        classes = [*rng.sample(["cat", "dog", "7", "été"], 2), rng.choice(["valid", "train", "test_tube", "photos"])]
        train, test = rng.choice(
            [("train", "test"), ("Training", "Validation"), ("x_train", "x_val"), ("train", "dev")]
        )
        pattern = rng.choice(["", "zip/", "a/b/"]) + rng.choice(["{0}/{1}", "{0}/{0}/{1}", "{1}/{0}", "{0}/images/{1}"])
        truth = {f"{pattern.format(split, c)}/1.jpg": (split == test, c) for split in (train, test) for c in classes}
        assert list(zip(*layout("photos", list(truth), True), strict=True)) == list(truth.values()), truth
