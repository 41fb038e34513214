import copy
import json
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from fewlabels.reading import pixels
from fewlabels.reading.pixels import Unreadable, decode
from fewlabels.reading.sources import Shape, load

SHAPE = Shape((3, 8, 8))
NOISE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def pixels_in(folder, shape=None):
    return load(str(folder), shape=shape).all.x.permute(0, 2, 3, 1).numpy().astype(int)


def write_deep_colour_png(path, values):
    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


@pytest.mark.parametrize(
    ("mode", "colour", "ending", "expected"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 100, "png", (100, 100, 100)),
        ("P", (200, 10, 30), "gif", (200, 10, 30)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("RGB", (200, 10, 30), "webp", (200, 10, 30)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("I;16B", 257 * 100, "tif", (100, 100, 100)),
        ("I", 257 * 100, "pgm", (100, 100, 100)),
        ("F", 0.4, "tif", (102, 102, 102)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, mode, colour, ending, expected):
    Image.new(mode, (20, 12), colour).save(tmp_path / f"a.{ending}", lossless=True)
    assert np.abs(pixels_in(tmp_path) - expected).max() <= 1


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("kind", ["png", "tif", "colour"])
def test_a_folder_of_deep_images_has_one_scale_which_is_kept(tmp_path, bits, kind):
    bright = NOISE if kind == "colour" else NOISE[..., :1].repeat(3, 2)
    for folder, name, image in (("all", "a", bright), ("all", "b", bright // 8), ("new", "b", bright // 8)):
        (tmp_path / folder).mkdir(exist_ok=True)
        values = (image / 255 * (2**bits - 1)).round().astype(np.uint16)
        if kind == "colour":
            write_deep_colour_png(tmp_path / folder / f"{name}.png", values)
        else:
            Image.fromarray(values[..., 0]).save(tmp_path / folder / f"{name}.{kind}")
    assert np.array_equal(pixels_in(tmp_path / "all"), [bright, bright // 8])
    shape = load(str(tmp_path / "all")).shape
    stored = Shape.restore(list(shape), json.loads(json.dumps(shape.reading())))
    assert np.array_equal(pixels_in(tmp_path / "new", copy.deepcopy(stored)), [bright // 8])
    assert f"0..{2**bits - 1} to 0..255" in stored.preparation()


def test_values_beyond_a_models_scale_are_reported(tmp_path, capsys):
    Image.new("I;16", (8, 8), 4000).save(tmp_path / "a.png")
    assert pixels_in(tmp_path, Shape(SHAPE, (0, 1023))).min() == 255
    assert "clipped to the model's 0 to 1023" in capsys.readouterr().err


def test_measurements_with_no_fixed_range_share_the_folders(tmp_path):
    Image.fromarray(np.array([[-50, 0], [200, np.nan]], np.float32)).save(tmp_path / "a.tif")
    Image.new("F", (2, 2), 0).save(tmp_path / "b.tif")
    assert pixels_in(tmp_path, (1, 2, 2)).ravel().tolist() == [0, 51, 255, 0, 51, 51, 51, 51]


@pytest.mark.parametrize("colour", ["white", "#f4f4f4", "grey", "black", "yellow"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_picture_that_lives_in_its_transparency_stays_visible(tmp_path, colour, mode):
    icon = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(icon).ellipse((8, 8, 56, 56), fill=colour)
    icon.convert(mode).save(tmp_path / "a.png")
    grey = decode(tmp_path / "a.png", Shape((1, 16, 16))).astype(int)
    assert abs(grey[8, 8, 0] - grey[0, 0, 0]) > 100


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, ending):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE if ending == "tif" else NOISE[:6]).save(tmp_path / f"a.{ending}", exif=exif)
    with Image.open(tmp_path / f"a.{ending}") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert np.array_equal(decode(tmp_path / f"a.{ending}", Shape((3, *expected.shape[:2]))), expected)


@pytest.mark.parametrize(("mode", "ending"), [("RGB", "jpg"), ("RGB", "bmp"), ("RGBA", "tif"), ("P", "bmp")])
def test_the_whole_picture_counts(tmp_path, mode, ending):
    image = Image.fromarray(NOISE).resize((2101, 403), Image.Resampling.BICUBIC).convert(mode)
    image.save(tmp_path / f"a.{ending}")
    expected = np.asarray(image.convert("RGB").resize((48, 48), Image.Resampling.BICUBIC), dtype=int)
    assert np.abs(decode(tmp_path / f"a.{ending}", Shape((3, 48, 48))) - expected).mean() < 2


def test_format_1_sees_the_middle_and_sixteen_bits(tmp_path):
    values = np.full((8, 24), 65535, np.uint16)
    values[:, 8:16] = 1023
    Image.fromarray(values).save(tmp_path / "a.png")
    old = Shape.restore(SHAPE, None)
    assert (pixels_in(tmp_path, old) == 4).all()
    assert old.reading() is None and "middle" in old.preparation()


def test_dropped_pages_are_reported(tmp_path, capsys):
    first, second = Image.fromarray(NOISE), Image.fromarray(255 - NOISE)
    for name in ("a.tif", "b.gif", "phone.mpo.jpg"):
        first.save(tmp_path / name, "MPO" if "mpo" in name else None, save_all=True, append_images=[second])
    second.save(tmp_path / "single.tif")
    for _ in range(2):
        assert np.array_equal(pixels_in(tmp_path)[0], NOISE)
        assert "only the first page or frame of 2 files" in capsys.readouterr().err


def test_a_file_that_would_take_too_much_memory_is_not_decoded(tmp_path, monkeypatch):
    Image.new("RGB", (300, 300)).save(tmp_path / "a.jpg", progressive=True)
    monkeypatch.setattr(pixels, "MEMORY", 200_000)
    with pytest.raises(Unreadable, match="decoding it would take"):
        decode(tmp_path / "a.jpg", SHAPE)


def test_threads_together_stay_within_the_budget():
    budget, held, both = pixels.Budget(100), [], threading.Barrier(2, timeout=10)

    def work(amount):
        with budget.borrow(amount):
            held.append(100 - budget.free)
            both.wait()  # two fit at once, and so do not wait for each other

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [40] * 16))
    assert (max(held), budget.free) == (80, 100)
