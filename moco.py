"""MoCo v2: train an encoder without labels, for pec_cdc.py's --moco-ckpt or promatch.py's --weights.

    python moco.py --out runs/moco                           # the digits, a minute or two on a laptop
    python pec_cdc.py --moco-ckpt runs/moco/checkpoint.pt
    python moco.py --dataset cifar10                         # the usual recipe: ResNet-18, 1,000 epochs
    torchrun --nproc-per-node 4 moco.py --dataset imagenet100

Equations are numbered as in "Momentum Contrast for Unsupervised Visual Representation Learning"; see docs/moco.md.
Shapes: B images in a batch, E outputs of the projector, Q keys in the queue.
"""

import argparse
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import image_data
import randaugment
import wrn
from fewlabels import devices, optimisers, run_folder
from fewlabels.answers import reports
from fewlabels.features import neighbours, pretrained
from fewlabels.flags import Parser, count, fraction, non_negative, positive, switch, whole
from fewlabels.messages import BadInput, command, say

# fmt: off
SHORT = dict(optimiser="muon", lr=0.01, weight_decay=0.1, warmup_epochs=1, momentum=0.95, hidden=256, queue=2048,
             projector_norm=True)
PRESETS: dict[str, dict[str, Any]] = {
    "cifar":    dict(),  # solo-learn's recipe, which the flags' defaults hold
    "imagenet": dict(epochs=400, queue=65536),
    "digits":   dict(SHORT, encoder="cnn-6-16", epochs=20, batch=128, view="strokes", min_area=0.5),
    "fast":     dict(SHORT, encoder="cnn-6-32", epochs=100, batch=128, min_area=0.2, image_size=64),
}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    pretrained.add_flags(parser, encoder="resnet18")
    add = parser.add_argument_group("MoCo").add_argument
    add("--temperature", type=positive, default=0.2, help="τ of Eq. 1")
    add("--momentum", type=fraction, default=0.99, help="m of Eq. 2 at the start; 1 - m falls tenfold over the run")
    add("--queue", type=count, default=32768, help="keys kept as negatives (at most two thirds of the images)")
    add("--hidden", type=count, default=2048, help="the projector's width; it has an eighth as many outputs")
    add("--projector-norm", action=switch, default=False, help="BatchNorm in the projector: short runs need it")
    add("--key-groups", type=count, default=4, help="groups in which BatchNorm sees the shuffled keys")
    add("--view", choices=["moco", "strokes"], default="moco", help="the augmentation: for photos or for handwriting")
    add("--min-area", type=fraction, default=0.08, help="the smallest crop, as a share of the image")
    add = parser.add_argument_group("optimisation").add_argument
    add("--epochs", type=count, default=1000, help="passes over the training images")
    add("--warmup-epochs", type=whole, default=10, help="the rate rises for these, then falls along a cosine")
    add("--batch", type=count, default=256, help="images a step")
    add("--optimiser", choices=optimisers.NAMES, default="sgd", help="SGD has momentum 0.9")
    add("--lr", type=positive, default=0.3, help="the highest learning rate")
    add("--weight-decay", type=non_negative, default=1e-4, help="not applied to biases and norms")
    return parser


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    given = parser.given(argv)
    if stored := run_folder.stored_settings("moco", given):
        return parser.resolve(stored)
    dataset = given.get("dataset", "digits")
    usual = {"glyphs": "digits", "benchmark": "imagenet" if "imagenet" in dataset else "cifar"}
    preset = given.get("preset") or usual.get(image_data.kind(dataset), "fast")
    return parser.resolve({"preset": preset, "flip": image_data.may_flip(dataset)}, PRESETS[preset], given)


def info_nce(q: Tensor, k: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Eq. 1: each query must pick its own key from among the queue's. Unit vectors (B, E), (B, E), (Q, E) -> ()."""
    q = q / temperature
    own = (q * k).sum(1)
    with devices.autocast(q.device):
        others = (q @ queue.T).logsumexp(1)
    return (torch.logaddexp(own, others) - own).mean()


def shuffled_keys(network: nn.Module, views: Tensor, groups: int) -> Tensor:
    """Section 3.3: encode in shuffled groups, so that BatchNorm's statistics do not give the matching key away."""
    order = torch.rand(len(views), device=views.device).argsort()
    keys = torch.cat([network(views[group]) for group in order.tensor_split(groups)])
    return keys[order.argsort()]


def schedules(step: int, steps: int, warmup: int, momentum: float) -> tuple[float, float]:
    """The share of --lr, and the key network's momentum."""
    falling = 0.5 + 0.5 * math.cos(math.pi * max(0, step - warmup) / (steps - warmup))
    return min((step + 1) / (warmup + 1), falling), 1 - (1 - momentum) * (0.1 + 0.9 * falling)


class MoCo(nn.Module):
    """The query network, the key network that follows it, and the queue. Calling it gives one batch's loss."""

    queue: Tensor  # (Q, E)
    oldest: Tensor  # the slot that the next key takes

    def __init__(self, args: argparse.Namespace, encoder: wrn.Encoder) -> None:
        super().__init__()
        self.args, outputs = args, math.ceil(args.hidden / 8)
        norm = nn.BatchNorm1d(args.hidden) if args.projector_norm else nn.Identity()
        projector = nn.Linear(encoder.dim, args.hidden), norm, nn.ReLU(), nn.Linear(args.hidden, outputs)
        self.query = nn.Sequential(encoder, *projector)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(args.queue, outputs)))
        self.register_buffer("oldest", torch.tensor(0))
        self.view = functools.partial(getattr(randaugment, args.view), flip=args.flip, min_area=args.min_area)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and keys (B, E) for the queue. Each of an image's two views is the other's key."""
        views = self.view(torch.cat([x, x]))
        with torch.no_grad():
            k = F.normalize(shuffled_keys(self.key, views, min(self.args.key_groups, len(x)))).roll(len(x), 0)
        return info_nce(F.normalize(self.query(views)), k, self.queue, self.args.temperature), k[: len(x)]

    def enqueue(self, keys: Tensor) -> None:
        self.queue[(self.oldest + torch.arange(len(keys), device=keys.device)) % len(self.queue)] = keys
        self.oldest += len(keys)


def make_step(model: MoCo, device: torch.device) -> tuple[devices.Step, optimisers.Optimiser]:
    """One update as a function of tensors, which a GPU can replay as a graph."""
    args = model.args
    optimiser = optimisers.Optimiser(args.optimiser, [(model.query, args.lr)], args.weight_decay, nesterov=False)
    forward = devices.compiled(model.forward, args.compile)

    def step(x: Tensor, rate: Tensor, momentum: Tensor) -> dict[str, Tensor]:
        loss, keys = forward(x)
        optimiser(loss, rate)
        optimisers.follow(model.key, model.query, momentum)  # Eq. 2
        model.enqueue(devices.gather(keys))
        return {"loss": loss.detach()}

    return devices.replayed(step, device), optimiser


def knn_accuracy(features: Tensor, y: Tensor, n_train: int) -> float | None:
    """The monitor: a weighted vote of the 20 nearest labelled training images, scored on the test images. Without
    labelled test images, every fifth labelled image is one."""
    rows = (y >= 0).nonzero()[:, 0]
    is_test = rows >= n_train if (rows >= n_train).any() else torch.arange(len(rows)) % 5 == 4
    if is_test.all() or not is_test.any():
        return None
    z, voters, asked = F.normalize(features), rows[~is_test], rows[is_test]
    similarity, index = (t.cpu() for t in neighbours.nearest(z[asked], z[voters], min(20, len(voters))))
    votes = torch.zeros(len(asked), int(y.max()) + 1).scatter_add(1, y[voters][index], (similarity / 0.1).exp())
    return (votes.argmax(1) == y[asked]).float().mean().item()


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    data = image_data.load(args.dataset, args.data_dir, args.labels, args.image_size)
    n, ranks = len(data.train.y), devices.world_size()
    if n < 8 * ranks:
        raise BadInput(f"MoCo needs {8 * ranks} images or more, and {args.dataset} has {n}")
    # A queue as long as the data would always hold the image's own key, as a negative.
    args.batch = min(args.batch, n // (2 * ranks) * ranks)
    args.queue = max(args.batch, min(args.queue, 2 * n // 3))
    devices.check_batches(args.batch)
    per_epoch = n // args.batch
    steps, warmup = args.epochs * per_epoch, min(args.warmup_epochs, args.epochs // 2) * per_epoch

    devices.seed(device, args.seed)
    encoder = pretrained.encoder_for(args, data.train.x.shape[1:])
    model = devices.to_device(MoCo(args, encoder), device)
    step, optimiser = make_step(model, device)
    run = run_folder.Run("moco", args, data, encoder, model, [optimiser])
    run.announce(f"MoCo v2: {n:,} images")

    x = devices.place(data.train.x, device)
    batches = devices.batches(torch.arange(n, device=x.device), args.batch, (args.seed,), run.step)
    for s in run.steps(steps, quicker="Try --preset fast, or fewer --epochs."):
        rate, momentum = schedules(s, steps, warmup, args.momentum)
        run.add(step(x[next(batches)], rate, momentum))
        epoch, within = divmod(s + 1, per_epoch)
        if within == 0:
            row = {"epoch": epoch, **run.means(), "knn_acc": None, "lr": rate * args.lr}
            row["images_per_second"] = run.steps_per_second() * args.batch
            if data.classes and (epoch == args.epochs or epoch % math.ceil(args.epochs / 5) == 0):
                row["knn_acc"] = knn_accuracy(encoder.embed(data.all.x), data.all.y, n)
            run.log(row, shown=("loss", "knn_acc"))

    reports.write_features(run.path, data, encoder.embed(data.all.x))
    say(f"Done. Cluster with: pec_cdc.py --dataset {args.dataset} --moco-ckpt {run.path / 'checkpoint.pt'}")


if __name__ == "__main__":
    main()
