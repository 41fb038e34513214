"""MoCo v2: train an encoder without labels, for pec_cdc.py's --moco-ckpt or promatch.py's --weights.

    python moco.py --out runs/moco                           # the digits, a minute or two on a laptop
    python pec_cdc.py --moco-ckpt runs/moco/checkpoint.pt
    python moco.py --dataset cifar10                         # the usual recipe: ResNet-18, 1,000 epochs
    torchrun --nproc-per-node 4 moco.py --dataset imagenet100

Equations are numbered as in "Momentum Contrast for Unsupervised Visual Representation Learning", whose Algorithm 1 is
`update` below; see docs/moco.md. Shapes: B images in a batch, E outputs of the projector, Q keys in the queue.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import randaugment
import wrn
from fewlabels import devices, monitors, optimisers, ranks, run_folder, tasks
from fewlabels.answers import reports
from fewlabels.flags import Parser, Preset, Settings, count, fraction, non_negative, positive, switch, whole
from fewlabels.messages import BadInput, command, say
from fewlabels.optimisers import Optimiser
from fewlabels.tasks import Trunk, Views

NARROWING = 8  # the projector has an eighth as many outputs as hidden units
LAST_KEY_RATE = 0.1  # 1 − m falls to this share of its first value
QUEUE_SHARE = 2 / 3  # a queue as long as the data would always hold the image's own key, as a negative
FEWEST_IMAGES = 8
MONITOR_TIMES = 5  # the nearest-neighbour accuracy is measured this often in a run

# fmt: off
SHORT = dict(optimiser="muon", lr=0.01, weight_decay=0.1, warmup_epochs=1, momentum=0.95, hidden=256, queue=2048,
             projector_norm=True)
PRESETS: dict[str, Preset] = {
    "cifar":    dict(),  # solo-learn's recipe, which the flags' defaults hold
    "imagenet": dict(epochs=400, queue=65536),
    "digits":   dict(SHORT, encoder="cnn-6-16", epochs=20, batch=128, view="strokes", min_area=0.5),
    "fast":     dict(SHORT, encoder="cnn-6-32", epochs=100, batch=128, min_area=0.2, image_size=64),
}
BENCHMARKS = {"cifar10": "cifar", "cifar100": "cifar", "cifar20": "cifar", "svhn": "cifar", "eurosat": "cifar",
              "mini-imagenet": "imagenet", "imagenet100": "imagenet"}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    tasks.add_flags(parser, encoder="resnet18")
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


def parse_args(argv: Sequence[str] | None) -> Settings:
    parser = make_parser()
    typed = parser.typed(argv)
    if config := run_folder.stored_config("moco", typed):
        return parser.restore(config)
    name = typed.get("preset") or tasks.usual_preset(typed, BENCHMARKS, scratch="fast")
    if name not in PRESETS:  # where another method would start from a pretrained encoder
        name = "fast"
    return parser.resolve(tasks.facts(typed), {"preset": name}, PRESETS[name], typed=typed)


def fitted_to(n_images: int, args: Settings) -> Settings:
    """The settings, with a batch and a queue that so many images can fill."""
    n_ranks = ranks.world_size()
    if n_images < FEWEST_IMAGES * n_ranks:
        raise BadInput(f"MoCo needs {FEWEST_IMAGES * n_ranks} images or more, and {args.dataset} has {n_images}")
    batch = min(args.batch, n_images // (2 * n_ranks) * n_ranks)
    ranks.check_batches(batch)
    return args.completed(batch=batch, queue=max(batch, min(args.queue, int(QUEUE_SHARE * n_images))))


# ---------------------------------------------------------------- the networks


def make_backbone(spec: wrn.Spec) -> nn.Module:
    """Normalised images (B, channels, H, W) -> features (B, D). To try your own network, return it here."""
    return wrn.backbone(spec)


def image_views(args: Settings) -> Views:
    """Queries and keys have the same augmentation."""
    view = randaugment.strokes if args.view == "strokes" else randaugment.moco
    view = partial(view, flip=args.flip, min_area=args.min_area)
    return Views(weak=view, strong=view)


class MoCo(nn.Module):
    """All that training changes: the query network, the key network that follows it, and the queue."""

    queue: Tensor  # (Q, E)
    oldest: Tensor  # the slot that the next key takes

    def __init__(self, args: Settings, encoder: Trunk) -> None:
        super().__init__()
        outputs = math.ceil(args.hidden / NARROWING)
        self.query = nn.Sequential(
            encoder,
            nn.Linear(encoder.dim, args.hidden),
            nn.BatchNorm1d(args.hidden) if args.projector_norm else nn.Identity(),
            nn.ReLU(),
            nn.Linear(args.hidden, outputs),
        )
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(args.queue, outputs)))
        self.register_buffer("oldest", torch.tensor(0))

    def enqueue(self, keys: Tensor) -> None:
        slots = (self.oldest + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue[slots] = keys
        self.oldest.add_(len(keys))


# ---------------------------------------------------------------- the equations


def info_nce(q: Tensor, k: Tensor, queue: Tensor, temperature: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """Eq. 1: each query must pick its own key from among the queue's. Unit vectors (B, E), (B, E), (Q, E) -> ()."""
    q = q / temperature
    own = (q * k).sum(1)
    with devices.autocast(q.device, dtype):  # this product is as large as a layer of the network
        others = q @ queue.T
    return (torch.logaddexp(own, others.float().logsumexp(1)) - own).mean()


def shuffled_keys(network: nn.Module, views: Tensor, groups: int) -> Tensor:
    """Section 3.3: encode in shuffled groups, so that BatchNorm's statistics do not give the matching key away."""
    order = torch.rand(len(views), device=views.device).argsort()
    keys = torch.cat([network(views[group]) for group in order.tensor_split(groups)])
    return keys[order.argsort()]


def schedules(step: int, steps: int, warmup: int, momentum: float) -> tuple[float, float]:
    """The share of --lr, and the key network's momentum m."""
    rising = (step + 1) / (warmup + 1)
    falling = 0.5 + 0.5 * math.cos(math.pi * max(0, step - warmup) / (steps - warmup))
    key_rate = (1 - momentum) * (LAST_KEY_RATE + (1 - LAST_KEY_RATE) * falling)
    return min(rising, falling), 1 - key_rate


# ---------------------------------------------------------------- Algorithm 1


def update(
    args: Settings, model: MoCo, optimiser: Optimiser, views: Views, x: Tensor, lr_share: Tensor, momentum: Tensor
) -> dict[str, Tensor]:
    """One step, and what to log of it. It takes and gives only tensors, so a GPU can replay it as a graph."""
    both = views.strong(torch.cat([x, x]))  # two views of each image
    with torch.no_grad():
        k = F.normalize(shuffled_keys(model.key, both, min(args.key_groups, len(x))))
        k = k.roll(len(x), 0)  # each view's key is the other view
    q = F.normalize(model.query(both))
    loss = info_nce(q, k, model.queue, args.temperature, optimiser.dtype)

    optimiser.scaled(loss).backward()
    optimiser.step(lr_share)

    optimisers.follow(model.key, model.query, momentum)  # Eq. 2
    model.enqueue(ranks.gather(k[: len(x)]))
    return {"loss": loss}


def make_optimiser(args: Settings, model: MoCo, dtype: torch.dtype) -> Optimiser:
    return Optimiser(args.optimiser, [(model.query, args.lr)], args.weight_decay, nesterov=False, dtype=dtype)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    task = tasks.to_pretrain(args, make_backbone, image_views(args), device, complete=fitted_to)
    args, x, n = task.args, task.x, len(task.data.train.y)
    model = task.restored(MoCo(args, task.encoder))
    optimiser = make_optimiser(args, model, task.encoder.dtype)
    run = run_folder.Run("moco", task, model, [optimiser])
    run.announce(f"MoCo v2: {n:,} images")

    per_epoch = n // args.batch
    steps = args.epochs * per_epoch
    warmup = min(args.warmup_epochs, args.epochs // 2) * per_epoch
    train_step = devices.replayed(partial(update, args, model, optimiser, task.views), device, args.compile)
    batches = devices.batches(torch.arange(n, device=x.device), args.batch, (args.seed,), run.step)
    for step in run.steps(steps, quicker="Try --preset fast, or fewer --epochs."):
        lr_share, momentum = schedules(step, steps, warmup, args.momentum)
        run.add(train_step(x[next(batches)], lr_share, momentum))

        epoch, within = divmod(step + 1, per_epoch)
        if within == 0:
            row = {"epoch": epoch, **run.means(), "knn_acc": None, "lr": lr_share * args.lr}
            row["images_per_second"] = run.steps_per_second() * args.batch
            if task.classes and (epoch == args.epochs or epoch % math.ceil(args.epochs / MONITOR_TIMES) == 0):
                row["knn_acc"] = monitors.knn_accuracy(task.embed(task.encoder, x), task.data.all.y, n)
            run.log(row, shown=("loss", "knn_acc"))

    reports.finish(run)
    say(f"Done. Cluster with: pec_cdc.py --dataset {args.dataset} --moco-ckpt {run.path / 'checkpoint.pt'}")


if __name__ == "__main__":
    main()
