"""Finding a folder's images, and the cache that spares decoding and embedding them again."""

import json
import os
import shutil
import sqlite3
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fewlabels import checkpoints
from fewlabels.features.encoder import Encoder
from fewlabels.flags import Parser, Settings
from fewlabels.messages import BadInput
from fewlabels.reading import cache, folders, listing, options, pixel_table, pixels
from fewlabels.reading.cache import cache_dir
from fewlabels.reading.sources import load

NOISE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
DECODE = pixels.decode


@pytest.fixture
def root(tmp_path):
    for i in range(4):
        save(tmp_path / "photos" / f"{i}.png", 10 * i)
    return tmp_path / "photos"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names = []
    monkeypatch.setattr(pixels, "decode", lambda path, shape: names.append(path.name) or DECODE(path, shape))
    return names


@pytest.fixture(params=["in memory", "mapped"])
def either_table(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(pixel_table, "MOST_IN_MEMORY", 0)


def save(path, grey=0, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, grey).save(path, "PNG")


def find_images(root):
    return folders.find_images(root)[0]


def greys(root):
    return load(str(root)).all.x[:, 0, 0, 0].tolist()


def encoder_for(shape):
    torch.manual_seed(0)
    return Encoder(shape, "cnn-6-2")


def cache_bytes():
    return sum(path.stat().st_size for path in cache_dir().iterdir())


def test_only_images_are_found(root):
    for name in ["x/猫.JPG", "x/no ending", ".hidden/a.png", "._0.png", "__MACOSX/a.png", "mine/a.png"]:
        save(root / name)
    for name in [".DS_Store", "notes.txt", "LICENSE", "Thumbs.db", "phone.HEIC"]:
        (root / name).write_text("text")
    (root / "mine/config.json").write_text('{"format": "png"}')
    (root / "mine/predictions.csv").touch()
    assert find_images(root)[4:] == ["mine/a.png", "phone.HEIC", "x/no ending", "x/猫.JPG"]


@pytest.mark.parametrize("sign", ["config.json", ".fewlabels"])
def test_our_own_output_is_not_data_unless_it_is_the_data_set(root, sign):
    save(root / "runs/out/cat/1.png")
    (root / "runs/out" / sign).write_text('{"format": 1, "script": "promatch"}')
    assert find_images(root) == ["0.png", "1.png", "2.png", "3.png"]
    assert find_images(root / "runs/out") == ["cat/1.png"]


@pytest.mark.parametrize("out", [".", "runs/out"])
@pytest.mark.parametrize("answers", ["predictions.csv", "assignments.csv"])
def test_sheets_are_not_data_beside_our_answers(root, out, answers):
    save(root / out / "sheets/0.png")
    assert len(find_images(root)) == 5
    (root / out / answers).touch()
    assert len(find_images(root)) == 4


def test_links_are_followed_once(root):
    save(root / "cats/a.png")
    save(root.parent / "elsewhere/b.png")
    save(root.parent / "private/c.png")
    for link, target in {"alias": "cats", "cats/loop": "..", "dogs": "../elsewhere", "up": "..", "me": "me"}.items():
        (root / link).symlink_to(target)
    assert find_images(root)[4:] == ["cats/a.png", "dogs/b.png"]


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        ([(50, 30)] * 3, 50),
        ([(30, 20)] * 39 + [(90, 90)], 30),
        ([(70, 9), (9, 75), (40, 40)], 96),
        ([(300, 9)] * 2, 224),
    ],
)
def test_the_side_is_the_usual_longer_one(tmp_path, sizes, side):
    for i, size in enumerate(sizes):
        save(tmp_path / f"{i}.png", i, size)
    assert load(str(tmp_path)).shape == (3, side, side)


def test_what_cannot_be_read_is_named_with_a_reason(root, either_table):
    Image.fromarray(NOISE).save(root / "cut.png")
    (root / "cut.png").write_bytes((root / "cut.png").read_bytes()[:100])
    (root / "empty.jpg").touch()
    (root / "gone.jpg").symlink_to("nowhere")
    Image.fromarray(NOISE).save(root / "camera.NEF", "TIFF")
    png = (root / "0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    (root / "huge.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    save(root / "last.png", 40)
    expected = {"camera.NEF": "convert", "cut.png": "truncated", "empty.jpg": "damaged", "gone.jpg": "No such"}
    for data in load(str(root)), load(str(root)), load(str(root), encoder_for=encoder_for):
        skipped = dict(data.skipped)
        assert data.pictures[[0, 1, 2, 3, 4]][:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40]
        assert len(data.all.x) == 5 and [path.name for path in data.paths] == data.all.names
        assert list(skipped) == [*expected, "huge.png"]
        assert all(word in skipped[name] for name, word in expected.items())
        assert "250,000,000 pixels" in skipped["huge.png"]


def test_each_file_is_decoded_once_and_changes_are_noticed(root, decoded):
    first = load(str(root))
    assert greys(root) == [0, 10, 20, 30]
    assert sorted(decoded) == ["0.png", "1.png", "2.png", "3.png"]

    before = (root / "1.png").stat()
    save(root / "1.png", 99)
    os.utime(root / "1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    save(root / "4.png", 40)
    (root / "0.png").rename(root / "5.png")
    assert greys(root) == [99, 20, 30, 40, 0]
    assert sorted(decoded[4:]) == ["1.png", "4.png"]
    assert first.all.x[:, 0, 0, 0].tolist() == [0, 10, 20, 30]  # a run in progress keeps its images
    assert cache_dir().stat().st_mode & 0o077 == 0


def test_streamed_features_are_those_of_the_pixels_and_no_pixels_are_kept(tmp_path, decoded):
    rng = np.random.default_rng(0)
    for i in range(20):
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((224, 224)).save(
            tmp_path / f"{i:02}.bmp"
        )
    with Image.open(tmp_path / "00.bmp") as image:
        image.save(tmp_path / "same.png")
    data = load(str(tmp_path), encoder_for=encoder_for)
    assert cache_bytes() < 20 * 3 * 224**2 / 4
    assert torch.equal(data.all.x[0], data.all.x[-1])
    assert torch.equal(load(str(tmp_path), encoder_for=encoder_for).all.x, data.all.x) and len(decoded) == 21

    whole = load(str(tmp_path))
    assert whole.fingerprint == data.fingerprint
    torch.testing.assert_close(data.all.x, encoder_for(whole.shape).embed(whole.all.x))
    assert data.pictures.shape == (21, 3, 96, 96)
    expected = torch.nn.functional.interpolate(whole.all.x[[5, 2]].float(), 96, mode="area")
    assert (data.pictures[[5, 2]] - expected).abs().mean() < 3
    assert torch.equal(data.pictures[torch.tensor([5])][0], data.pictures[5]) and len(data.pictures[:0]) == 0


def test_the_fingerprint_does_not_depend_on_decoding(root, monkeypatch):
    first = load(str(root)).fingerprint
    monkeypatch.setattr(pixels, "VERSION", "later")
    monkeypatch.setattr(pixels, "decode", lambda path, shape: DECODE(path, shape) + 1)
    assert greys(root) == [1, 11, 21, 31] and load(str(root)).fingerprint == first


def test_a_passing_failure_is_not_remembered(root, monkeypatch, either_table):
    def fail_once(path, shape):
        if path.name == "1.png":
            raise pixels.Unreadable("Input/output error")
        return DECODE(path, shape)

    with monkeypatch.context() as patch:
        patch.setattr(pixels, "decode", fail_once)
        assert greys(root) == [0, 20, 30]
    assert greys(root) == [0, 10, 20, 30]


def test_writing_to_the_pixels_leaves_the_cache_alone(root, either_table, decoded):
    load(str(root)).all.x[:] = 255
    assert greys(root) == [0, 10, 20, 30] and len(decoded) == 4


def test_a_mapped_table_is_never_replaced_and_old_ones_do_not_pile_up(root, monkeypatch):
    monkeypatch.setattr(pixel_table, "MOST_IN_MEMORY", 0)
    first, (old,) = load(str(root)), list(cache_dir().glob("table-*"))
    save(root / "new.png", 40)
    assert greys(root) == [0, 10, 20, 30, 40] and first.all.x[3, 0, 0, 0] == 30
    (new,) = cache_dir().glob("table-*")
    assert new != old


def test_what_has_lain_unused_is_removed(root):
    unused, left_by_kill, in_progress = (cache_dir() / name for name in ("old.sqlite", ".a.tmp", ".b.tmp"))
    for path in (unused, left_by_kill, in_progress):
        path.touch()
    os.utime(unused, (0, 0))
    os.utime(left_by_kill, (0, 0))
    greys(root)
    assert [path.exists() for path in (unused, left_by_kill, in_progress)] == [False, False, True]


@pytest.mark.parametrize("fault", ["no folder", "locked", "damaged"])
def test_an_unusable_cache_means_an_uncached_run_and_one_line(root, monkeypatch, capsys, fault, either_table):
    expected = load(str(root), encoder_for=encoder_for).all.x
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0)
    others = [sqlite3.connect(path) for path in cache_dir().iterdir()]
    if fault == "no folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(root / "0.png"))
    for path, other in zip(sorted(cache_dir().iterdir()) if fault != "no folder" else [], others, strict=False):
        other.execute("BEGIN EXCLUSIVE") if fault == "locked" else path.write_text("not a database, " * 20)
    assert torch.equal(load(str(root), encoder_for=encoder_for).all.x, expected)
    assert greys(root) == [0, 10, 20, 30]
    (line,) = capsys.readouterr().err.splitlines()
    assert "running uncached" in line
    for other in others:
        other.close()


def test_two_writers_at_once(root, monkeypatch, either_table, capsys):
    both_writing = threading.Barrier(2, timeout=10)

    def meet_then_decode(path, shape):
        if path.name == "0.png":
            both_writing.wait()
        return DECODE(path, shape)

    monkeypatch.setattr(pixels, "decode", meet_then_decode)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(greys, [root] * 2)) == [[0, 10, 20, 30]] * 2
    assert not capsys.readouterr().err


def test_limits_and_label_files_are_checked_before_any_decoding(root, monkeypatch, decoded):
    (root / "labels.csv").write_text("0.png,a\n9.png,b\n")
    with pytest.raises(BadInput, match="no image is named"):
        load(str(root), labels=root / "labels.csv")
    usage = shutil.disk_usage(root)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(pixel_table, "MOST_IN_MEMORY", 0)
    with pytest.raises(BadInput, match="XDG_CACHE_HOME"):
        load(str(root))
    monkeypatch.setattr(listing, "MAX_IMAGES", 3)
    with pytest.raises(BadInput, match="more than 3 images"):
        load(str(root))
    assert not decoded


def settings(*flags):
    parser = Parser("", [])
    options.add_flags(parser)
    return parser.resolve(typed=parser.typed([*map(str, flags)]))


def test_a_flag_is_a_list_only_when_it_is_repeated():
    assert (settings().dataset, settings("--dataset", "a").dataset, settings().labels) == ("digits", "a", None)
    twice = settings("--dataset", "digits", "--labels", "x", "--dataset", "b", "--labels", "y")
    assert json.dumps([twice.dataset, twice.labels]) == '[["digits", "b"], ["x", "y"]]'


def test_a_run_says_what_it_understood(tmp_path, capsys):
    for grey, name in enumerate(["train/cat/1", "train/cat/2", "train/dog/1", "train/3", "test/dog/1"]):
        save(tmp_path / f"{name}.png", 20 * grey)
    (tmp_path / "train/broken.jpg").touch()
    (tmp_path / "train/film.mp4").touch()
    options.read(settings("--dataset", tmp_path, "--label-column", "kind"))
    assert capsys.readouterr().out.splitlines() == [
        "warning: ignoring --label-column: there is no --labels file",
        "Read 4 training images (3 labelled) and 1 test image (1 labelled), at 8×8.",
        "2 classes (training + test): cat 2 + 0, dog 1 + 1.",
        "Left out: unreadable files (1), files that are not images (1).",
    ]


def test_a_format_1_run_resumes_with_the_columns_that_it_took_then(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "stored"))
    args = Settings(**checkpoints.read_checkpoint("pec_cdc-photos")["config"] | {"resume": "pec_cdc-photos"})
    _, *rows = Path("photos.csv").read_text().splitlines()
    Path("photos.csv").write_text("\n".join(["image,old,label", *(f"{row},other" for row in rows)]))
    data = options.read(args)
    assert data.fingerprint == args.fingerprint and data.classes == ["NA", "bar", "disc"]
    Path("photos.csv").write_text("\n".join(rows[1:]))
    assert options.read(args).fingerprint != args.fingerprint
