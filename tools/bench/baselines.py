"""The conventional recipe, for benchmark.py: per-image Pillow transforms, NCHW, eager, `.item()` at every step.

The networks, losses and k-means are the scripts' own, so only the recipe differs. Where a preset has Muon, these use
AdamW, which costs less.
"""

import copy
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import datasets
from torchvision import transforms as T

import moco
import pec_cdc
import promatch
from fewlabels.features import kmeans, pretrained
from fewlabels.features.encoder import STATISTICS
from fewlabels.features.trunk import Trunk
from fewlabels.flags import Settings

Transform = Callable[[Image.Image], Any]
CLASSES = 10


class Recipe(NamedTuple):
    draw: Callable[[], list[Tensor]]  # one batch, made in a DataLoader's worker
    train: Callable[[list[Tensor], Callable[[], torch.autocast]], object]  # one step on it, on the device


class Endless(Dataset):
    def __init__(self, draw: Callable[[], list[Tensor]]) -> None:
        self.draw = draw

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.draw()


def loader(recipe: Recipe, workers: int, device: torch.device) -> DataLoader:
    return DataLoader(
        Endless(recipe.draw),
        batch_size=None,
        sampler=range(2**31),
        num_workers=workers,
        pin_memory=device.type == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )


# ---------------------------------------------------------------- views, an image at a time


def rand_augment(image: Image.Image, rounds: int, p: float, reach: float) -> Image.Image:
    """The 14 operations of `randaugment.rand_augment`, as often and as strong, then Cutout."""
    side = image.width

    def enhance(kind: Any) -> Transform:
        return lambda image: kind(image).enhance(random.uniform(0.05, 0.95))

    def move(entry: int, most: float) -> Transform:
        def operation(image: Image.Image) -> Image.Image:
            matrix = [1.0, 0, 0, 0, 1, 0]
            matrix[entry] = random.uniform(-most, most)
            return image.transform(image.size, Image.Transform.AFFINE, matrix)

        return operation

    operations: list[Transform] = [
        lambda image: image,
        ImageOps.autocontrast,
        ImageOps.equalize,
        *map(enhance, (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)),
        lambda image: ImageOps.posterize(image, random.randint(4, 8)),
        lambda image: ImageOps.solarize(image, random.randint(0, 255)),
        lambda image: image.rotate(random.uniform(-30, 30)),
        *map(move, (1, 3, 2, 5), (reach, reach, reach * side, reach * side)),
    ]
    for operation in random.choices(operations, k=rounds):
        image = operation(image) if random.random() < p else image
    left, top = (random.randrange(side) - side // 4 for _ in range(2))
    image.paste("grey", (left, top, left + side // 2, top + side // 2))
    return image


def blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def view(name: str, images: np.ndarray, flip: bool = True, min_area: float = 0.08) -> Transform:
    """The counterpart of the view of this name in randaugment.py, with the usual normalisation."""
    side, channels = images.shape[2:]
    mirror = [T.RandomHorizontalFlip()] * flip
    weak = [T.RandomCrop(side, side // 8, padding_mode="reflect"), *mirror]
    crop = [T.RandomResizedCrop(side, (min_area, 1)), *mirror]
    jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    stages = {
        "plain": [],
        "weak": weak,
        "strong": [*weak, partial(rand_augment, rounds=2, p=0.5, reach=0.3)],
        "crop": crop,
        "cdc_strong": [*crop, partial(rand_augment, rounds=4, p=1, reach=0.1)],
        "moco": [*crop, jitter, T.RandomGrayscale(0.2), T.RandomApply([blur], 0.5)],
        "strokes": [*crop, T.RandomAffine(20, (0.1, 0.1), (0.65, 1.1), 22, T.InterpolationMode.BILINEAR), blur],
    }
    mean, std = (values[:channels] for values in STATISTICS["cifar"])
    return T.Compose([*stages[name], T.ToTensor(), T.Normalize(mean, std)])


def sample(images: np.ndarray, n: int, views: Sequence[Transform]) -> list[Tensor]:
    """One batch for each view, of the same n random images."""
    chosen = (Image.fromarray(images[i].squeeze()) for i in random.choices(range(len(images)), k=n))
    return default_collate([[transform(image) for transform in views] for image in chosen])


def augmentation(device: torch.device, images: np.ndarray, name: str, n: int) -> Recipe:
    return Recipe(partial(sample, images, n, [view(name, images)]), lambda batch, amp: None)


def read_folder(device: torch.device, root: Path, side: int, workers: int) -> Callable[[], object]:
    def read() -> Tensor:
        folder = datasets.ImageFolder(root, T.Compose([T.Resize((side, side)), T.PILToTensor()]))
        batches = DataLoader(folder, batch_size=4, num_workers=workers, multiprocessing_context="fork")
        return torch.cat([x for x, _ in batches])

    return read


# ---------------------------------------------------------------- steps


def backbone(args: Settings, images: np.ndarray, device: torch.device) -> tuple[nn.Module, int]:
    """The script's network without its channels-last and autocast wrapper, and the number of its features."""
    encoder = pretrained.encoder_for(args, (images.shape[3], *images.shape[1:3]))
    return encoder.net.to(device), encoder.dim


def bare(net: nn.Module, dim: int) -> Trunk:
    """A backbone alone, where the scripts' networks take a trunk."""
    return Trunk(None, net, dim, pretrained=False)


def updater(args: Settings, *modules: nn.Module) -> Callable[[Tensor], float]:
    kind = partial(torch.optim.SGD, momentum=0.9) if args.optimiser == "sgd" else torch.optim.AdamW
    optimiser = kind(
        nn.ModuleList(modules).parameters(), lr=args.lr / 10, weight_decay=vars(args).get("weight_decay", 0)
    )

    def update(loss: Tensor) -> float:
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return update


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module) -> None:
    for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
        mine.lerp_(theirs, 0.01)


def promatch_recipe(device: torch.device, images: np.ndarray, args: Settings) -> Recipe:
    """Where the model guesses for itself, all views share one pass, as in the published FixMatch codes."""
    encoder, dim = backbone(args, images, device)
    net = promatch.Network(bare(encoder, dim), nn.Linear(dim, CLASSES)).to(device)
    ema, update = copy.deepcopy(net).requires_grad_(False).eval(), updater(args, net)
    queues = promatch.PrototypeQueues(CLASSES, args.queue_length, dim).to(device)
    weak, strong, labelled = (view(name, images, args.flip) for name in ("weak", "strong", args.labelled_view))

    def draw() -> list[Tensor]:
        unlabelled = sample(images, args.unlabelled_batch, [strong, *[weak] * args.weak_views])
        return [*sample(images, args.batch, [labelled]), torch.randint(CLASSES, (args.batch,)), *unlabelled]

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        x, y, u, *weak_u = batch
        with amp():
            if args.guesser == "model":
                features, guessed = net(torch.cat([x, *weak_u, u]))
                logits_x, logits_u = guessed[: len(x)], guessed[-len(u) :]
            else:
                features, guessed = ema(torch.cat([x, *weak_u]))
                logits_x, logits_u = net(torch.cat([x, u]))[1].split([len(x), len(u)])
        features, p = features.detach().float(), guessed.detach().float().softmax(1)
        z_s, mean_p = (t[len(x) :][: len(weak_u) * len(u)].unflatten(0, (-1, len(u))).mean(0) for t in (features, p))
        guesses = [promatch.confident_targets(mean_p, args.tau, args.temperature)]
        if args.lambda_pc:
            queues.push(features[: len(x)], p[: len(x)], y)
            guesses.append(promatch.prototype_targets(z_s, guesses[0][0], *queues.prototypes()))
        losses = (promatch.masked_cross_entropy(logits_u.float(), *guess) for guess in guesses)
        update(sum(losses, F.cross_entropy(logits_x.float(), y)))
        follow(ema, net)

    return Recipe(draw, train)


def moco_recipe(device: torch.device, images: np.ndarray, args: Settings) -> Recipe:
    """Symmetric, as ours is. It is spared the shuffled groups of keys."""
    model = moco.MoCo(args, bare(*backbone(args, images, device)))
    update = updater(args, model.to(device).query)

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        with amp():
            q, k = F.normalize(model.query(torch.cat(batch))), F.normalize(model.key(torch.cat(batch[::-1])))
            logits = torch.cat([(q * k).sum(1, keepdim=True), q @ model.queue.T], 1) / args.temperature
            loss = F.cross_entropy(logits, torch.zeros(len(q), dtype=torch.long, device=device))
        update(loss)
        follow(model.key, model.query)
        model.enqueue(k[: args.batch].float())

    return Recipe(partial(sample, images, args.batch, [view(args.view, images, args.flip, args.min_area)] * 2), train)


def pec_cdc_recipe(device: torch.device, images: np.ndarray, args: Settings) -> Recipe:
    encoder, dim = backbone(args, images, device)
    head = pec_cdc.make_head(dim, CLASSES).to(device)
    pec = pec_cdc.PEC(dim, CLASSES, args.teacher_width, args.student_width, args.pec_outputs).to(device)
    update = updater(args, encoder, head, pec)
    views = [view(name, images, args.flip, args.min_area) for name in ("crop", "cdc_strong")]

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        weak, strong, cluster = batch
        with amp():
            loss = F.cross_entropy(head(encoder.train()(strong)), cluster)
            with torch.no_grad():
                z = encoder.eval()(weak).float()
        update(loss + pec_cdc.pec_loss(pec.errors(z).gather(1, cluster[:, None])[:, 0], cluster))

    return Recipe(lambda: [*sample(images, args.batch, views), torch.randint(CLASSES, (args.batch,))], train)


def cdc_recipe(device: torch.device, images: np.ndarray, args: Settings, size: int, share: float) -> Recipe:
    """CDC's pattern. Each batch of `size` gets three views and a k-means, and its most confident `share` is learnt."""
    encoder, dim = backbone(args, images, device)
    head, calibration = (pec_cdc.make_head(dim, CLASSES).to(device) for _ in range(2))
    update = updater(args, encoder, head, calibration)

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        plain, weak, strong = batch
        with torch.no_grad(), amp():
            z, weak_z = (torch.cat([encoder.eval()(part) for part in x.split(args.batch)]) for x in (plain, weak))
            p, (confidence, cluster) = head(z).float().softmax(1), calibration(weak_z).softmax(1).max(1)
        mini_cluster = kmeans.kmeans(z.float(), args.mini_clusters * size // 1000, rounds=5, careful=False)
        for rows in confidence.topk(max(2, round(share * size))).indices.tensor_split(
            max(1, round(share * size / args.batch))
        ):
            with amp():
                loss = F.cross_entropy(head(encoder.train()(strong[rows])), cluster[rows])
            update(loss + pec_cdc.calibration_loss(calibration(z[rows].float()), p[rows], mini_cluster[rows]))

    return Recipe(
        partial(sample, images, size, [view(name, images) for name in ("plain", "crop", "cdc_strong")]), train
    )
