"""Augmentation of whole batches on the training device, with its own random draws for every image.

A view takes uint8 images (N, C, H, W) and returns floats in [0, 1]. An operation takes and returns such floats, with
one setting per image, of shape (N,). Every shape is static and nothing is read back to the host, so a view can be
compiled whole and replayed inside a CUDA graph.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

View = Callable[[Tensor], Tensor]

LEAST_SIDE = 16  # pixels, below which a view is not shrunk


# ---------------------------------------------------------------- draws


def uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number in [low, high) for each image of x."""
    return torch.rand(len(x), device=x.device) * (high - low) + low


def each(values: Tensor) -> Tensor:
    """(N,) -> (N, 1, 1, 1), to broadcast over images."""
    return values.view(-1, 1, 1, 1)


def sometimes(x: Tensor, p: float, values: Tensor, otherwise: float) -> Tensor:
    """Each image keeps its entry of `values` with probability p, and else gets the setting that changes nothing."""
    return torch.where(uniform(x, 0, 1) < p, values, otherwise)


def deal(n: int, hands: int, device: torch.device) -> Tensor:
    """Shuffle images 0..n-1 into equal hands: (hands, ceil(n / hands)). The number n fills the spare places.

    Every image is equally likely to land in every hand, also when there are more hands than images.
    """
    return torch.rand(hands * math.ceil(n / hands), device=device).argsort().clamp(max=n).view(hands, -1)


# ---------------------------------------------------------------- colour operations, as Pillow defines them


def plain(x: Tensor) -> Tensor:
    """The view that changes nothing."""
    return x / 255


def grey(x: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def blend(base: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    """Factor 0 gives base, 1 gives x, and more goes beyond x."""
    return torch.lerp(base, x, each(factor)).clamp_(0, 1)


def brightness(x: Tensor, factor: Tensor) -> Tensor:
    return (x * each(factor)).clamp_(0, 1)


def colour(x: Tensor, factor: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else blend(grey(x), x, factor)


def contrast(x: Tensor, factor: Tensor) -> Tensor:
    return blend(grey(x).mean((2, 3), keepdim=True), x, factor)


def sharpness(x: Tensor, factor: Tensor) -> Tensor:
    rows = x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]
    smooth = x.clone()  # the border stays as it is
    smooth[:, :, 1:-1, 1:-1] = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * x[:, :, 1:-1, 1:-1]) / 13
    return blend(smooth, x, factor)


def autocontrast(x: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return torch.where(high - low > 0.5 / 255, (x - low) / (high - low), x)


def equalise(x: Tensor) -> Tensor:
    levels = (x * 255).round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255) / 255
    return torch.where(step[..., None] > 0, table.gather(2, levels).view_as(x), x)


def posterise(x: Tensor, bits: Tensor) -> Tensor:
    step = each(torch.exp2(8 - bits.floor()))
    return ((x * 255 + 0.5) / step).floor() * (step / 255)


def solarise(x: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(x >= each(threshold), 1 - x, x)


def hue(x: Tensor, turn: Tensor) -> Tensor:
    """Turn the HSV hue by a fraction of the colour circle."""
    if x.shape[1] == 1:
        return x
    r, g, b = x.split(1, 1)
    value = torch.maximum(torch.maximum(r, g), b)
    chroma = value - torch.minimum(torch.minimum(r, g), b)
    sector = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    k = (sector / chroma.clamp(min=1e-8) + 6 * each(turn) + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) / 6
    return value - chroma * (2 - (6 * (k - k.floor()) - 2).abs()).clamp_(0, 1)


def jitter(x: Tensor, strength: float, p_grey: float) -> Tensor:
    """SimCLR's colour distortion: with p 0.8 a random brightness, contrast, colour and hue, and sometimes grey."""
    reach = strength * (uniform(x, 0, 1) < 0.8)
    for operation in (brightness, contrast, colour):
        x = operation(x, 1 + reach * uniform(x, -0.4, 0.4))
    x = hue(x, reach * uniform(x, -0.1, 0.1))
    return colour(x, (uniform(x, 0, 1) >= p_grey).float())


def blur(x: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """A Gaussian of 2·radius + 1 taps, along the rows and then the columns."""
    taps = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma[:, None]) ** 2, 1)
    padded = F.pad(x, [radius] * 4, mode="reflect")
    for dim in (2, 3):
        total = padded.narrow(dim, 0, x.shape[dim]) * each(taps[:, 0])
        for i in range(1, 2 * radius + 1):
            total.addcmul_(padded.narrow(dim, i, x.shape[dim]), each(taps[:, i]))
        padded = total
    return padded


# ---------------------------------------------------------------- geometric operations

Setting = Tensor | float
Coefficients = tuple[Setting, Setting, Setting]


def warp(x: Tensor, rows: Coefficients, columns: Coefficients, mode: str, fill: str, scale: float = 1) -> Tensor:
    """Resample. With u across and v down, both -1..1, pixel (u, v) is read from u' = a·u + b·v + c, where
    `columns` = (a, b, c), and from v', made from `rows` likewise. The result's sides are `scale` times x's."""
    height, width = (max(int(scale * side), min(side, LEAST_SIDE)) for side in x.shape[2:])
    u = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=x.device).expand(len(x), 1, width)
    v = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=x.device).view(1, height, 1)
    source = []
    for settings in (columns, rows):
        a, b, c = (s.view(-1, 1, 1) if isinstance(s, Tensor) else s for s in settings)
        source.append((a * u + c) + b * v)
    grid = torch.stack(source, 1).permute(0, 2, 3, 1)  # stacking along the last dimension takes 20 times as long
    return F.grid_sample(x, grid, mode=mode, padding_mode=fill, align_corners=False)


def affine(
    x: Tensor,
    degrees: Tensor | None = None,
    shear: tuple[Setting, Setting] = (0, 0),
    shift: tuple[Setting, Setting] = (0, 0),
    zoom: Setting = 1,
    mode: str = "nearest",
) -> Tensor:
    """Turn, shear and zoom about the centre, and shift by a share of the side. Black fills the gaps."""
    cos, sin = (1 / zoom, 0) if degrees is None else (degrees.deg2rad().cos() / zoom, degrees.deg2rad().sin() / zoom)
    aspect = x.shape[2] / x.shape[3]
    rows = ((shear[1] + sin) / aspect, cos, 2 * shift[1])
    return warp(x, rows, (cos, (shear[0] - sin) * aspect, 2 * shift[0]), mode, "zeros")


def erase(x: Tensor, height: Tensor, width: Tensor, fill: float) -> Tensor:
    """Paint a box of this many pixels around a random centre. It may hang over the edge."""
    inside = []
    for side, extent in zip(x.shape[2:], (height, width), strict=True):
        offset = torch.arange(side, device=x.device) - (uniform(x, 0, side) - extent / 2).floor()[:, None]
        inside.append(((offset >= 0) & (offset < extent.floor()[:, None])).to(x.dtype))
    box = inside[0][:, None, :, None] * inside[1][:, None, None, :]  # as numbers: a CPU is slow with masks
    return torch.lerp(x, x.new_full((), fill), box)


def rand_augment(x: Tensor, rounds: int, p_half: bool, reach: float) -> Tensor:
    """RandAugment. In each round, every image gets one of 14 operations at a random magnitude; with `p_half`, only
    half the time. `reach` bounds shear and translation.

    Each operation takes a fixed-size hand of the shuffled batch, so none runs on an image that does not use it.
    """
    operations: list[View] = [  # the fourteenth is the identity
        autocontrast,
        equalise,
        lambda x: brightness(x, uniform(x, 0.05, 0.95)),
        lambda x: colour(x, uniform(x, 0.05, 0.95)),
        lambda x: contrast(x, uniform(x, 0.05, 0.95)),
        lambda x: sharpness(x, uniform(x, 0.05, 0.95)),
        lambda x: posterise(x, uniform(x, 4, 9)),
        lambda x: solarise(x, uniform(x, 0, 1)),
    ]
    n = len(x)
    x = torch.cat([x, x[:1]])  # row n is scrap: it fills the spare places of the hands
    for _ in range(rounds):
        hands = deal(n, 28 if p_half else 14, x.device)[:13]
        dealt = x.index_select(0, hands.flatten()).unflatten(0, hands.shape)
        done = [operation(hand) for operation, hand in zip(operations, dealt, strict=False)]
        # Five more hands share one resampling. Each has one setting that is not zero: rotate, shear x, y, shift x, y.
        amounts = 2 * torch.rand(hands[8:].shape, device=x.device) - 1
        turn, *moves = (torch.eye(5, device=x.device)[:, :, None] * amounts).flatten(1)
        shear_x, shear_y, shift_x, shift_y = (reach * move for move in moves)
        done.append(affine(dealt[8:].flatten(0, 1), 30 * turn, (shear_x, shear_y), (shift_x, shift_y)))
        # Each row reads its result. Written to the rows instead, the results get lost in torch 2.11's compiler.
        rows = torch.arange(len(x) + hands.numel(), device=x.device)
        source = rows[: len(x)].scatter(0, hands.flatten(), rows[len(x) :])
        x = torch.cat([x, *done]).index_select(0, source)
    return x[:n]


# ---------------------------------------------------------------- views


def weak(x: Tensor, flip: bool) -> Tensor:
    """FixMatch's weak view: reflect-pad by an eighth, crop, flip. It is a choice of rows and columns."""
    for dim in (2, 3):
        side = x.shape[dim]
        index = torch.arange(side, device=x.device).expand(len(x), side)
        if flip and dim == 3:
            index = torch.where(uniform(x, 0, 1)[:, None] < 0.5, side - 1 - index, index)
        index = index + torch.randint(-(side // 8), side // 8 + 1, (len(x), 1), device=x.device)
        index = index.maximum(-index).minimum(2 * (side - 1) - index)  # reflect; torch 2.11 cannot compile abs here
        x = x.gather(dim, (index[:, None, :, None] if dim == 2 else index[:, None, None, :]).expand_as(x))
    return plain(x)


def strong(x: Tensor, flip: bool) -> Tensor:
    """FixMatch's strong view: the weak one, two rounds of RandAugment, and a grey Cutout of half the side."""
    side = torch.full((len(x),), min(x.shape[2:]) / 2, device=x.device)
    return erase(rand_augment(weak(x, flip), rounds=2, p_half=True, reach=0.3), side, side, 0.5)


def crop(x: Tensor, flip: bool, min_area: float, scale: float = 1) -> Tensor:
    """CDC's weak view: a random box of the image, stretched to `scale` times its size, and a flip."""
    area = uniform(x, min_area, 1)
    # The aspect ratio is drawn from those in 3/4..4/3 that fit, where torchvision draws again until one does.
    ratio = (uniform(x, -1, 1) * (-area.log()).clamp(max=math.log(4 / 3))).exp()
    width, height = (area * ratio).sqrt(), (area / ratio).sqrt()
    across = torch.where(uniform(x, 0, 1) < 0.5, -width, width) if flip else width
    rows, columns = (0, height, uniform(x, -1, 1) * (1 - height)), (across, 0, uniform(x, -1, 1) * (1 - width))
    return warp(plain(x.contiguous()), rows, columns, "bilinear", "border", scale)


def cdc_strong(x: Tensor, flip: bool, min_area: float) -> Tensor:
    """CDC's strong view: its weak one, four rounds of RandAugment, and a Cutout of up to half the side."""
    side = uniform(x, 1, min(x.shape[2:]) // 2 + 1)
    return erase(rand_augment(crop(x, flip, min_area), rounds=4, p_half=False, reach=0.1), side, side, 0.5)


def fixed(x: Tensor, flip: bool) -> Tensor:
    """The "fixed" augmentation of ProMatch's Table 5: crop, blur, contrast, erasing and an affine map."""
    x = crop(x, flip, min_area=0.8)
    x = blur(x, sometimes(x, 0.5, uniform(x, 1.5, 1.5), 0.01), radius=1)
    x = contrast(x, uniform(x, 0.75, 1.5))
    area = sometimes(x, 0.1, uniform(x, 0.02, 0.33), 0) * x.shape[2] * x.shape[3]
    ratio = uniform(x, math.log(0.3), math.log(3.3)).exp()
    x = erase(x, (area * ratio).sqrt(), (area / ratio).sqrt(), 0)
    shear, shift = uniform(x, -8, 8).deg2rad().tan(), (uniform(x, -0.2, 0.2), uniform(x, -0.2, 0.2))
    return affine(x, uniform(x, -25, 25), (shear, 0), shift, uniform(x, 0.8, 1.2), "bilinear")


def moco(x: Tensor, flip: bool, min_area: float) -> Tensor:
    """MoCo v2's view: crop and flip, colour jitter (p 0.8), grey (p 0.2) and blur (p 0.5)."""
    x = jitter(crop(x, flip, min_area), strength=1, p_grey=0.2)
    return blur(x, sometimes(x, 0.5, uniform(x, 0.1, 2), 0.01), radius=max(1, min(x.shape[2:]) // 20))


def glimpse(x: Tensor, flip: bool, min_area: float = 0.4, small: bool = True) -> Tensor:
    """A strong view for short runs on photos: a crop in other colours, then RandAugment. A `small` one has 56% of the
    pixels, and so of the cost."""
    x = jitter(crop(x, flip, min_area, scale=0.75 if small else 1), strength=1.4, p_grey=0.3)
    return rand_augment(x, rounds=2, p_half=True, reach=0.3)


def strokes(x: Tensor, flip: bool, min_area: float) -> Tensor:
    """A view for handwriting, which varies in slant, size and pen, not in colour."""
    x = crop(x, flip, min_area)
    shear, shift = (uniform(x, -0.4, 0.4), 0), (uniform(x, -0.1, 0.1), uniform(x, -0.1, 0.1))
    x = affine(x, uniform(x, -20, 20), shear, shift, uniform(x, 0.65, 1.1), "bilinear")
    # Blurring, then cutting at a random level, makes a stroke thicker or thinner.
    return ((blur(x, uniform(x, 0.3, 1.2), radius=1) - each(uniform(x, 0, 0.4))) * each(uniform(x, 1, 4))).clamp_(0, 1)
