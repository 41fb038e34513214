import os
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from fewlabels.messages import BadInput
from fewlabels.reading import image_folder
from fewlabels.reading.image_folder import cache_dir, decode, find_images, read_images, usual_side

SHAPE = (3, 8, 8)
NOISE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for i in range(4):
        save(tmp_path / "photos" / f"{i}.png", 10 * i)
    return tmp_path / "photos"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names = []
    monkeypatch.setattr(image_folder, "decode", lambda path, shape: names.append(path.name) or decode(path, shape))
    return names


def save(path, grey=0, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, grey).save(path, "PNG")


def read(root, shape=SHAPE):
    return read_images(root, find_images(root), shape)


def cache_files():
    return sorted((cache_dir() / "images").iterdir())


def test_only_images_are_found(root):
    for name in ["x/猫.JPG", "x/no ending", ".hidden/a.png", "._0.png", "__MACOSX/a.png", "run/a.png", "mine/a.png"]:
        save(root / name)
    for name in [".DS_Store", "notes.txt", "LICENSE", "Thumbs.db", "phone.HEIC"]:
        (root / name).write_text("text")
    (root / "run/config.json").write_text('{"format": 1, "script": "promatch"}')
    (root / "mine/config.json").write_text('{"format": "png"}')
    assert find_images(root)[4:] == ["mine/a.png", "phone.HEIC", "x/no ending", "x/猫.JPG"]


def test_links_are_followed_once(root):
    save(root / "cats/a.png")
    save(root.parent / "elsewhere/b.png")
    save(root.parent / "private/c.png")
    for link, target in {"alias": "cats", "cats/loop": "..", "dogs": "../elsewhere", "up": "..", "me": "me"}.items():
        (root / link).symlink_to(target)
    assert find_images(root)[4:] == ["cats/a.png", "dogs/b.png"]


@pytest.mark.parametrize(
    ("mode", "colour", "ending", "expected"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 100, "png", (100, 100, 100)),
        ("P", (200, 10, 30), "gif", (200, 10, 30)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("I;16B", 257 * 100, "tif", (100, 100, 100)),
        ("I;16", 257 * 100, "pgm", (100, 100, 100)),
        ("F", 0.4, "tif", (102, 102, 102)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, mode, colour, ending, expected):
    Image.new(mode, (20, 12), colour).save(tmp_path / f"a.{ending}")
    assert np.abs(decode(tmp_path / f"a.{ending}", SHAPE).astype(int) - expected).max() <= 1


def test_measurements_with_no_fixed_range_are_stretched(tmp_path):
    Image.fromarray(np.array([[-50, 0], [200, np.nan]], np.float32)).save(tmp_path / "a.tif")
    assert decode(tmp_path / "a.tif", (1, 2, 2)).ravel().tolist() == [0, 51, 255, 0]


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, ending):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / f"a.{ending}", exif=exif)
    with Image.open(tmp_path / f"a.{ending}") as image:
        assert np.array_equal(decode(tmp_path / f"a.{ending}", SHAPE), ImageOps.exif_transpose(image))


def test_a_large_jpeg_is_close_to_a_full_decode_and_centre_crop(tmp_path):
    Image.fromarray(NOISE).resize((900, 600), Image.Resampling.BICUBIC).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(ImageOps.fit(image, (64, 64)), dtype=int)
    assert np.abs(decode(tmp_path / "a.jpg", (3, 64, 64)) - expected).mean() < 2


def test_usual_side(root):
    for i, size in enumerate([(90, 30), (40, 90), (50, 50)]):
        save(root / f"{i}.png", size=size)
    assert usual_side(root, ["0.png", "1.png", "2.png", "missing.png"]) == 50
    assert usual_side(root, ["0.png"] * 39 + ["2.png"]) == 30  # one large image does not enlarge the rest


def test_what_cannot_be_read_is_named_with_a_reason(root):
    Image.fromarray(NOISE).save(root / "cut.png")
    (root / "cut.png").write_bytes((root / "cut.png").read_bytes()[:100])
    (root / "empty.jpg").touch()
    (root / "gone.jpg").symlink_to("nowhere")
    Image.fromarray(NOISE).save(root / "camera.NEF", "TIFF")
    png = (root / "0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    (root / "huge.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    expected = {"camera.NEF": "convert", "cut.png": "truncated", "empty.jpg": "damaged", "gone.jpg": "No such"}
    for images in read(root), read(root):
        assert images.pixels[:, 0, 0, 0].tolist() == [0, 10, 20, 30]
        assert list(images.skipped) == [*expected, "huge.png"]
        assert all(word in images.skipped[name] for name, word in expected.items())
        assert "250,000,000 pixels" in images.skipped["huge.png"]


def test_each_file_is_decoded_once_and_changes_are_noticed(root, decoded):
    first = read(root)
    assert read(root).checksum == first.checksum
    assert sorted(decoded) == ["0.png", "1.png", "2.png", "3.png"]

    before = (root / "1.png").stat()
    save(root / "1.png", 99)
    os.utime(root / "1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    save(root / "4.png", 40)
    (root / "0.png").unlink()
    assert read(root).pixels[:, 0, 0, 0].tolist() == [99, 20, 30, 40]
    assert sorted(decoded[4:]) == ["1.png", "4.png"]
    assert first.pixels[:, 0, 0, 0].tolist() == [0, 10, 20, 30]  # a run in progress keeps its images
    assert sorted(os.listdir(root)) == ["1.png", "2.png", "3.png", "4.png"]
    assert cache_dir().stat().st_mode & 0o077 == 0


def test_a_passing_failure_is_not_remembered(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(image_folder, "decode", lambda path, shape: "Input/output error")
        assert len(read(root).skipped) == 4
    assert not read(root).skipped


def test_one_image_leaves_its_folders_cache_alone(root, decoded):
    read(root)
    assert read_images(root, ["2.png"], SHAPE).pixels[0, 0, 0, 0] == 20
    read(root)
    assert len(decoded) == 5


def test_writing_to_the_pixels_leaves_the_cache_alone(root):
    read(root).pixels[:] = 255
    assert read(root).pixels.max() == 30


def test_stale_copies_do_not_pile_up(root):
    read(root)
    read(root, (3, 4, 4))
    assert len(cache_files()) == 2
    save(root / "new.png")
    left_by_kill, in_progress = cache_dir() / "images/.a.tmp", cache_dir() / "images/.b.tmp"
    left_by_kill.touch()
    in_progress.touch()
    os.utime(left_by_kill, (0, 0))
    read(root)
    read(root.rename(root.with_name("moved")))
    assert len(cache_files()) == 2
    assert in_progress.exists()


@pytest.mark.parametrize("length", [0, 100, -3])
def test_a_damaged_cache_is_rebuilt(root, length):
    checksum = read(root).checksum
    cache_files()[0].write_bytes(cache_files()[0].read_bytes()[:length])
    assert read(root).checksum == checksum


def test_two_writers_at_once(root, monkeypatch):
    both_writing = threading.Barrier(2, timeout=10)

    def meet_then_decode(path, shape):
        if path.name == "0.png":
            both_writing.wait()
        return decode(path, shape)

    monkeypatch.setattr(image_folder, "decode", meet_then_decode)
    with ThreadPoolExecutor(2) as pool:
        assert [images.pixels[:, 0, 0, 0].tolist() for images in pool.map(read, [root] * 2)] == [[0, 10, 20, 30]] * 2
    assert len(cache_files()) == 1


def test_limits_are_met_before_any_decoding(root, monkeypatch, decoded):
    usage = shutil.disk_usage(root)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(BadInput, match="XDG_CACHE_HOME"):
        read(root)
    monkeypatch.setattr(image_folder, "MAX_IMAGES", 3)
    with pytest.raises(BadInput, match="more than 3 images"):
        read(root)
    assert not decoded
