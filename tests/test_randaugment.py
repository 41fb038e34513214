import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image, ImageEnhance, ImageOps

import randaugment as ra

VIEWS = {
    "weak": ra.weak,
    "strong": ra.strong,
    "fixed": ra.fixed,
    "glimpse": partial(ra.glimpse, small=False),
    **{name: partial(getattr(ra, name), min_area=0.2) for name in ("crop", "cdc_strong", "moco", "strokes")},
}
COLOUR_OPERATIONS = (
    "autocontrast",
    "equalise",
    "brightness",
    "colour",
    "contrast",
    "sharpness",
    "posterise",
    "solarise",
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[(3, 32, 32), (1, 28, 28), (3, 25, 40), (1, 8, 8)], ids=str)
def images(request):
    """Six images: noise, dim noise, noise with one flat channel, flat grey, black and white."""
    x = noise(6, *request.param)
    x[1] = x[1] // 4 + 30
    x[2, 0], x[3], x[4], x[5] = 200, 77, 0, 255
    return x


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def by_pillow(operation, images, *settings):
    results = []
    for image, *values in zip(images, *(s.tolist() for s in settings), strict=True):
        result = operation(Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()), *values)
        results.append(torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1))
    return torch.stack(results)


def levels_apart(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours * 255 - theirs).abs()


def assert_frequency(happened, p):
    """Within 4.5 standard errors of p, in each column."""
    error = (happened.float().mean(0) - p).abs().max()
    assert error <= 4.5 * math.sqrt(p * (1 - p) / len(happened))


# ---------------------------------------------------------------- operations


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ra.brightness, ImageEnhance.Brightness),
        (ra.colour, ImageEnhance.Color),
        (ra.contrast, ImageEnhance.Contrast),
        (ra.sharpness, ImageEnhance.Sharpness),
    ],
)
def test_enhancements_match_pillow(images, ours, theirs):
    for turn in range(3):
        factors = torch.tensor([0.05, 0.5, 1.5, 0, 0.95, 1]).roll(2 * turn)
        expected = by_pillow(lambda image, factor: theirs(image).enhance(factor), images, factors)
        assert levels_apart(ours(images / 255, factors), expected).max() < 1.6  # Pillow rounds, then truncates


def test_autocontrast_matches_pillow(images):
    assert levels_apart(ra.autocontrast(images / 255), by_pillow(ImageOps.autocontrast, images)).max() < 1.001


def test_equalise_matches_pillow(images):
    assert levels_apart(ra.equalise(images / 255), by_pillow(ImageOps.equalize, images)).max() < 1e-3


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_posterise_matches_pillow(images, bits):
    settings = bits + torch.tensor([0, 0.99, -0.5, 0, 0.5, 0])
    expected = by_pillow(ImageOps.posterize, images, settings.long())
    assert levels_apart(ra.posterise(images / 255, settings), expected).max() < 1e-3


def test_solarise_matches_pillow(images):
    thresholds = torch.tensor([128, 60, 200, 78, 0, 255])
    expected = by_pillow(ImageOps.solarize, images, thresholds)
    assert levels_apart(ra.solarise(images / 255, thresholds / 255), expected).max() < 1e-3


def test_grey_matches_pillow(images):
    assert levels_apart(ra.grey(images / 255), by_pillow(ImageOps.grayscale, images)).max() < 0.51


def test_hue_matches_torchvision(images):
    x, turns = images / 255, [0.1, -0.1, 0.5, -0.3, 0.2, 0.0]
    expected = torch.stack([TF.adjust_hue(image, turn) for image, turn in zip(x, turns, strict=True)])
    torch.testing.assert_close(ra.hue(x, torch.tensor(turns)), expected)


@pytest.mark.parametrize("radius", [1, 3])
def test_blur_matches_torchvision(images, radius):
    x, sigmas = images / 255, [1.5, 0.01, 0.6, 2.0, 0.1, 1.0]
    expected = torch.stack([TF.gaussian_blur(i, 2 * radius + 1, sigma) for i, sigma in zip(x, sigmas, strict=True)])
    torch.testing.assert_close(ra.blur(x, torch.tensor(sigmas), radius), expected)


def assert_same_pixels(ours, theirs):
    """A source point that lies halfway between two pixels may go to either."""
    assert (levels_apart(ours, theirs) > 1e-3).float().mean((1, 2, 3)).max() <= 0.005


def test_rotation_matches_pillow(images):
    degrees = torch.tensor([29.0, -17, 5, 23, 0, -28])
    expected = by_pillow(lambda image, angle: image.rotate(angle), images, degrees)
    assert_same_pixels(ra.affine(images / 255, degrees), expected)


@pytest.mark.parametrize(
    ("name", "axis", "matrix"),
    [
        ("shear", 0, lambda v, w, h: (1, v, -v * h / 2, 0, 1, 0)),
        ("shear", 1, lambda v, w, h: (1, 0, 0, v, 1, -v * w / 2)),
        ("shift", 0, lambda v, w, h: (1, 0, v * w, 0, 1, 0)),
        ("shift", 1, lambda v, w, h: (1, 0, 0, 0, 1, v * h)),
    ],
)
def test_shear_and_shift_match_pillow(images, name, axis, matrix):
    amounts = torch.tensor([0.2913, -0.1731, 0.0517, 0.2309, 0, -0.2871])
    expected = by_pillow(lambda i, v: i.transform(i.size, Image.Transform.AFFINE, matrix(v, *i.size)), images, amounts)
    assert_same_pixels(ra.affine(images / 255, **{name: (0, amounts) if axis else (amounts, 0)}), expected)


@pytest.mark.parametrize("degrees", [20, None])
def test_zoom_matches_torchvision(images, degrees):
    x, zooms = images / 255, [0.8, 1.2, 0.65, 1.0, 1.1, 1.5]
    ours = ra.affine(x, degrees and torch.full((6,), float(degrees)), zoom=torch.tensor(zooms), mode="bilinear")
    for image, zoom, result in zip(x, zooms, ours, strict=True):
        expected = TF.affine(image, -(degrees or 0), [0, 0], zoom, [0, 0], TF.InterpolationMode.BILINEAR)
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


def test_operations_leave_their_input_alone(images):
    x, half = images / 255, torch.full((6,), 0.5)
    for name in (*COLOUR_OPERATIONS, "hue", "affine"):
        getattr(ra, name)(*((x,) if name in ("autocontrast", "equalise") else (x, half)))
    ra.blur(x, half, 1)
    ra.erase(x, 8 * half, 8 * half, 0.5)
    ra.rand_augment(x, 3, False, 0.3)
    assert torch.equal(x, images / 255)


# ---------------------------------------------------------------- the draws


@pytest.mark.parametrize(("n", "hands"), [(1, 14), (5, 28), (28, 14), (30, 28)])
def test_deal_places_every_image_once_and_in_any_hand_alike(n, hands):
    deals = torch.stack([ra.deal(n, hands, torch.device("cpu")) for _ in range(2000)])
    assert deals.shape[1:] == (hands, math.ceil(n / hands))
    ordered = deals.flatten(1).sort().values
    assert (ordered[:, :n] == torch.arange(n)).all() and (ordered[:, n:] == n).all()
    assert_frequency((deals[..., None] == torch.arange(n)).any(2), 1 / hands)


@pytest.fixture
def receipts(monkeypatch):
    """Makes each of the 13 operations write its setting into its own pixel, in place of changing the image."""

    def stamp(pixel, x, setting=1):
        x = x.clone()
        x[:, 0, 0, pixel] += setting
        return x

    def affine(x, degrees, shear, shift):
        for pixel, setting in enumerate((degrees, *shear, *shift), 8):
            x = stamp(pixel, x, setting)
        return x

    for pixel, name in enumerate(COLOUR_OPERATIONS):
        monkeypatch.setattr(ra, name, partial(stamp, pixel))
    monkeypatch.setattr(ra, "affine", affine)
    return lambda n, *settings: ra.rand_augment(torch.zeros(n, 1, 1, 13), *settings).flatten(1)


@pytest.mark.parametrize(("n", "p_half"), [(1, False), (5, True), (17, False)])
def test_each_operation_is_equally_likely_for_every_image(receipts, n, p_half):
    used = torch.stack([receipts(n, 1, p_half, 0.3) for _ in range(700)]) != 0
    p = 1 / 28 if p_half else 1 / 14
    assert used.any(0).all() and used.sum(2).max() == 1
    assert_frequency(used, p)
    assert_frequency(~used.any(2), 1 - 13 * p)


def test_magnitudes_are_uniform_over_the_published_ranges(receipts):
    ranges = [(0.05, 0.95)] * 4 + [(4, 9), (0, 1), (-30, 30)] + [(-0.3, 0.3)] * 4
    for column, (low, high) in zip(receipts(14 * 2000, 1, False, 0.3).T[2:], ranges, strict=True):
        shares = ((column[column != 0] - low) / (high - low)).sort().values
        assert shares[0] >= 0 and shares[-1] <= 1
        assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 0.05


def test_rounds_are_independent(receipts):
    autocontrasts = receipts(20_000, 4, False, 0.1)[:, 0]
    for times in range(3):
        assert_frequency(autocontrasts == times, math.comb(4, times) * 13 ** (4 - times) / 14**4)


def test_rand_augment_keeps_each_image_in_its_row():
    x = torch.zeros(45, 1, 8, 8)
    x[1::2] = 0.5
    for _ in range(20):  # no operation lights a black image, or blackens the middle of a grey one
        assert torch.equal(ra.rand_augment(x, 1, False, 0.1)[:, 0, 4, 4] > 0, x[:, 0, 4, 4] > 0)


@pytest.mark.parametrize("flip", [True, False])
def test_weak_is_reflect_pad_crop_and_flip_with_even_odds(flip):
    image = noise(1, 3, 8, 16)
    padded = F.pad(image / 255, (2, 2, 1, 1), mode="reflect")
    options = torch.cat([padded[..., top : top + 8, left : left + 16] for top in range(3) for left in range(5)])
    options = torch.cat([options, options.flip(3)]) if flip else options
    results = ra.weak(image.expand(3000, -1, -1, -1), flip)
    matches = torch.stack([(results == option).flatten(1).all(1) for option in options], 1)
    assert (matches.sum(1) == 1).all()
    assert_frequency(matches, 1 / len(options))


def crop_boxes(flip, min_area):
    """The centres and signed sizes of 2,000 crops, as shares of (width, height), read from cropped ramps."""
    ramp = (torch.arange(32, dtype=torch.uint8) * 8 + 4).expand(32, 32)
    out = ra.crop(torch.stack([ramp, ramp.T, ramp]).expand(2000, -1, -1, -1), flip, min_area) * 255 / 256
    lines = torch.stack([out[:, 0, 16], out[:, 1, :, 16]])
    return (lines[..., 8] + lines[..., 23]) / 2, (lines[..., 23] - lines[..., 8]) * 32 / 15


@pytest.mark.parametrize("min_area", [0.08, 0.8])
def test_crop_draws_area_aspect_and_place(min_area):
    centres, sizes = crop_boxes(False, min_area)
    assert (sizes > 0).all()
    assert (centres - sizes / 2).min() > -1e-4 and (centres + sizes / 2).max() < 1 + 1e-4
    areas, aspects = sizes.prod(0).sort().values, (sizes[0] / sizes[1]).log()
    assert areas[0] > min_area - 1e-4
    assert (areas - torch.linspace(min_area, 1, 2000)).abs().max() < 0.05 * (1 - min_area)
    widest = min(math.log(4 / 3), -math.log(min_area))
    assert 0.9 * widest < aspects.abs().max() < widest + 1e-4
    assert_frequency(aspects > 0, 0.5)
    for centre, size in zip(centres, sizes, strict=True):
        assert_frequency(((centre - size / 2) / (1 - size))[size < 0.99] < 0.25, 0.25)


def test_crop_flips_half_of_the_images_and_only_sideways():
    _, (widths, heights) = crop_boxes(True, 0.2)
    assert_frequency(widths < 0, 0.5)
    assert (heights > 0).all()


def test_a_crop_of_the_whole_area_is_the_image(images):
    assert levels_apart(ra.crop(images, False, 1), images).max() < 0.01


def grey_boxes(monkeypatch, view, height, width):
    """The heights and widths of the Cutout boxes in 2,000 black images, and where they lie."""
    monkeypatch.setattr(ra, "rand_augment", lambda x, **_: x)
    painted = view(torch.zeros(2000, 3, height, width, dtype=torch.uint8), False) == 0.5
    rows, columns = painted[:, 0].any(2), painted[:, 0].any(1)
    assert torch.equal(painted, (rows[:, None, :, None] & columns[:, None, None, :]).expand_as(painted))
    return rows, columns


def test_cutout_is_half_the_shorter_side_and_may_hang_over_any_edge(monkeypatch):
    for covered in grey_boxes(monkeypatch, ra.strong, 12, 20):
        at_edge = covered[:, 0] | covered[:, -1]
        assert (covered[~at_edge].sum(1) == 6).all()
        assert set(covered[at_edge].sum(1).tolist()) == {3, 4, 5, 6}
        assert_frequency(covered[:, 3:-3], 6 / covered.shape[1])


def test_cdc_cutout_takes_every_side_up_to_half(monkeypatch):
    rows, columns = grey_boxes(monkeypatch, VIEWS["cdc_strong"], 16, 16)
    whole = rows.any(1) & ~(rows[:, 0] | rows[:, -1] | columns[:, 0] | columns[:, -1])
    assert torch.equal(rows[whole].sum(1), columns[whole].sum(1))
    assert set(rows[whole].sum(1).tolist()) == set(range(1, 9))


def test_moco_jitters_and_greys_at_the_published_rates():
    pixel = torch.tensor([180, 90, 40], dtype=torch.uint8)
    out = ra.moco(pixel.view(1, 3, 1, 1).expand(3000, 3, 8, 8), True, 0.2)[:, :, 4, 4]
    is_grey = out.std(1) < 1e-5
    assert_frequency(is_grey, 0.2)
    assert_frequency((out[~is_grey] - pixel / 255).abs().amax(1) > 1e-4, 0.8)


# ---------------------------------------------------------------- every view


@pytest.mark.parametrize(
    "shape", [(1, 3, 8, 8), (1, 1, 9, 30), (60, 1, 8, 8), (60, 3, 21, 13), (4, 3, 64, 48)], ids=str
)
@pytest.mark.parametrize("name", VIEWS)
def test_views_give_floats_in_range_and_leave_their_input_alone(name, shape):
    x = noise(*shape)
    x[1::4], x[2::4] = 0, 255
    for images in (x.clone(), x.clone(memory_format=torch.channels_last)):
        out = VIEWS[name](images, True)
        assert out.shape == shape and out.dtype == torch.float32
        assert out.min() >= -1e-6 and out.max() <= 1 + 1e-6  # NaN fails both
        assert torch.equal(images, x)


@pytest.mark.parametrize(("sides", "small"), [((32, 32), (24, 24)), ((40, 20), (30, 16)), ((8, 9), (8, 9))])
def test_a_small_glimpse_has_three_quarters_of_each_side_but_is_not_shrunk_below_16_pixels(sides, small):
    assert ra.glimpse(noise(5, 3, *sides), True).shape == (5, 3, *small)


@pytest.mark.parametrize("name", VIEWS)
def test_copies_of_an_image_get_their_own_draws_and_a_seed_repeats_them(name):
    x, results = noise(1, 3, 32, 32).repeat(32, 1, 1, 1), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(VIEWS[name](x, True))
    assert len({image.numpy().tobytes() for image in results[0]}) >= (26 if name == "weak" else 32)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize("name", VIEWS)
def test_views_mirror_only_when_asked(name):
    x = torch.zeros(600, 1, 16, 16, dtype=torch.uint8)
    x[..., :8] = 255

    def share_mirrored(flip):
        left, right = (half.mean((1, 2, 3)) for half in VIEWS[name](x, flip).chunk(2, 3))
        return (right > left + 0.3).sum() / ((right - left).abs() > 0.3).sum()

    assert share_mirrored(False) < 0.03  # a grey Cutout on a darkened image can look like a flip
    assert 0.4 < share_mirrored(True) < 0.6
