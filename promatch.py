"""ProMatch: classify images from a few labels, by consistency with pseudo-labels and with class prototypes.

    python promatch.py                                         # 40 labelled digits, under a minute on a laptop
    python promatch.py --dataset photos/ --labels labels.csv   # your own images
    python promatch.py --predict RUN --dataset new_photos/
    python promatch.py --dataset cifar10 --n-labels 4000       # the paper's experiment
    torchrun --nproc-per-node 4 promatch.py --dataset cifar100

Equations and lines are numbered as in "ProMatch: Semi-Supervised Learning with Prototype Consistency" and its
Algorithm 1; see docs/promatch.md. Shapes: B images in a batch, C classes, D features, L slots in a queue.
"""

import copy
import math
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import image_data
import randaugment
import wrn
from fewlabels import devices, label_split, optimisers, run_folder
from fewlabels.answers import reports
from fewlabels.features import embeddings, neighbours, pretrained
from fewlabels.flags import Parser, Row, count, fraction, non_negative, number, positive, switch, whole
from fewlabels.messages import command

# fmt: off
ADAMW = dict(optimiser="adamw", schedule="constant", lr=0.002)
SHORT = dict(optimiser="muon", schedule="linear", lr=0.01, weight_decay=0.1, weak_views=1)
FAST = dict(SHORT, ema=0.95, balanced=True, debias=0.25, ramp=True)
DINO = dict(encoder="dinov2-small", weights="hub", balanced=True, debias=0.25)
PRESETS: dict[str, Row] = {
    # The paper's Table 1. The flags' defaults are its first column.
    "cifar10":        dict(image_size=32),
    "svhn":           dict(image_size=32),
    "cifar100":       dict(image_size=32, encoder="wrn-28-8", weight_decay=1e-3, weak_views=4),
    "cifar100-small": dict(ADAMW, image_size=32, weight_decay=0.04, weak_views=2),
    "mini-imagenet":  dict(ADAMW, image_size=84, encoder="resnet18", stem="7x7", weight_decay=0.02, batch=16,
                           unlabelled_batch=16),
    # Ours, from scratch.
    "digits":         dict(SHORT, encoder="cnn-6-16", steps=1200, batch=24),
    "fast":           dict(FAST, image_size=32, encoder="cnn-6-32", steps=2800, unlabelled_batch=128),
    "fast-gpu":       dict(FAST, image_size=64, encoder="cnn-9-128", steps=28000, batch=128, unlabelled_batch=512),
    # Ours, from a pretrained encoder.
    "frozen":         dict(DINO, freeze=True, steps=1000, lr=0.016, weight_decay=0.0128, unlabelled_batch=128,
                           weak_views=4, tau=0.7, lambda_u=2, ramp=True),
    "fine-tune":      dict(DINO, optimiser="adamw", schedule="linear", steps=1000, lr=1e-3, encoder_lr=5e-6, batch=16,
                           unlabelled_batch=32, weak_views=1, ema=0.95),
    # Controls. They change the data set's own row.
    "supervised":     dict(lambda_u=0, lambda_pc=0),
    "fixmatch":       dict(lambda_u=1, lambda_pc=0, guesser="model", weak_views=1, temperature=0, tau=0.95, debias=0,
                           labelled_view="weak"),
}
BENCHMARKS = {  # the default preset and number of labels
    "digits": ("digits", 40), "cifar10": ("cifar10", 4000), "svhn": ("svhn", 1000), "eurosat": ("frozen", 100),
    "cifar100": ("cifar100", 10000), "cifar20": ("cifar100", 10000),
    "mini-imagenet": ("mini-imagenet", 4000), "imagenet100": ("mini-imagenet", 4000),
}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    pretrained.add_flags(parser, encoder="wrn-28-2")
    add = parser.add_argument_group("ProMatch").add_argument
    add("--predict", metavar="DIR", help="label --dataset (default: the run's own) with this run's model")
    add("--n-labels", type=count, help="labels to train on, drawn equally from the classes (your own data: all)")
    add("--n-val", type=whole, help="labelled images to hold out for validation")
    add("--lambda-u", type=non_negative, default=1.0, help="weight of the pseudo-label loss in Eq. 5")
    add("--lambda-pc", type=non_negative, default=1.0, help="weight of the prototype consistency loss in Eq. 5")
    add("--ramp", action=switch, default=False, help="raise the prototype loss's weight from 0 over the run")
    add("--tau", type=fraction, default=0.95, help="confidence from which a pseudo-label counts")
    add("--temperature", type=non_negative, default=0.5, help="T of the sharpening; 0 gives FixMatch's hard labels")
    add("--queue-length", type=count, default=4, help="labelled images behind each prototype")
    add("--weak-views", type=count, default=7, help="K, the weak views that a guess averages")
    add("--strong-views", type=count, default=1, help="strong views of each unlabelled image")
    add("--augment", choices=["randaugment", "fixed"], default="randaugment", help="the strong view")
    add("--labelled-view", choices=["weak", "strong"], default="weak", help="what the labelled loss sees")
    add("--guesser", choices=["ema", "model"], default="ema", help="the network that guesses pseudo-labels")
    add("--debias", type=fraction, default=0.0, help="how far to counter classes that win too many guesses")
    add("--balanced", action=switch, default=False, help="draw labelled batches equally from uneven classes")
    add = parser.add_argument_group("optimisation").add_argument
    add("--freeze", action=switch, default=False, help="embed each image once, and train the head alone")
    add("--steps", type=count, default=2**20, help="updates in all")
    add("--batch", type=number(int, 2, 2**20, "2 or more"), default=64, help="labelled images a step")
    add("--unlabelled-batch", type=count, default=64, help="unlabelled images a step (fixmatch: 7 times --batch)")
    add("--optimiser", choices=optimisers.NAMES, default="sgd", help="SGD has Nesterov momentum 0.9")
    add("--lr", type=positive, default=0.03, help="the highest learning rate")
    add("--encoder-lr", type=positive, help="the encoder's (default: --lr)")
    add("--schedule", choices=["cosine", "constant", "linear"], default="cosine", help="how the rate falls")
    add("--weight-decay", type=non_negative, default=5e-4, help="not applied to biases and norms")
    add("--ema", type=fraction, default=0.999, help="the EMA's decay, reached gradually")
    add("--eval-every", type=count, help="steps between rows of metrics.csv (default: a tenth, at most 4,096)")
    return parser


def parse_args(argv: Sequence[str] | None) -> Namespace:
    parser = make_parser()
    given = parser.given(argv)
    if stored := run_folder.stored_settings("promatch", given):
        return parser.resolve(stored)
    dataset, preset = given.get("dataset", "digits"), given.get("preset")
    usual, n_labels = BENCHMARKS.get(dataset, ("digits" if image_data.kind(dataset) == "glyphs" else "frozen", None))
    if given.get("freeze") or (usual == "frozen" and "freeze" in given):
        usual = "frozen" if given["freeze"] else "fine-tune"
    if usual in ("frozen", "fine-tune") and given.get("weights") == "none":
        usual = "fast"
    base = usual if preset in (None, "supervised", "fixmatch") else preset
    base = "fast-gpu" if base == "fast" and devices.is_gpu(given.get("device", "auto")) else base
    control = preset if preset in ("supervised", "fixmatch") else base
    facts = dict(n_labels=n_labels, flip=image_data.may_flip(dataset))
    args = parser.resolve(facts, PRESETS[base], PRESETS[control], dict(given, preset=preset or base))
    if preset == "fixmatch" and "unlabelled_batch" not in given:
        args.unlabelled_batch = 7 * args.batch
    args.eval_every = args.eval_every or min(4096, math.ceil(args.steps / 10))
    return args


# ---------------------------------------------------------------- the paper's equations


class PrototypeQueues(nn.Module):
    """Section 3.2: each class's L newest labelled features and predictions. Slot 0 is the newest."""

    features: Tensor  # Q^s: (C, L, D)
    predictions: Tensor  # Q^p: (C, L, C)
    filled: Tensor  # (C,) slots in use; the others hold zeros

    def __init__(self, n_classes: int, length: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(n_classes, length, dim))
        self.register_buffer("predictions", torch.zeros(n_classes, length, n_classes))
        self.register_buffer("filled", torch.zeros(n_classes, dtype=torch.long))

    def push(self, features: Tensor, predictions: Tensor, y: Tensor) -> None:
        """Add a batch, (B, D), (B, C) and (B,), whose last row is its newest."""
        n_classes, length = self.features.shape[:2]
        slots = torch.arange(length, device=y.device)
        member = y == torch.arange(n_classes, device=y.device)[:, None]  # (C, B)
        arrivals = member.sum(1, keepdim=True)
        age = arrivals - member.cumsum(1)  # rows of the class that come after this one
        # Each slot reads its source. Writing to the slots would race when more than L images of a class arrive.
        source = (member[:, None] & (age[:, None] == slots[:, None])).int().argmax(2)  # (C, L) rows of the batch
        for queue, batch in ((self.features, features), (self.predictions, predictions)):
            older = queue.take_along_dim((slots - arrivals).clamp(min=0)[..., None], 1)
            queue.copy_(torch.where((slots < arrivals)[..., None], batch[source], older))
        self.filled.copy_((self.filled + arrivals[:, 0]).clamp(max=length))

    def prototypes(self) -> tuple[Tensor, Tensor, Tensor]:
        """c^s (C, D), c^p (C, C), and which classes have a prototype yet (C,)."""
        n = self.filled.clamp(min=1)[:, None]
        return self.features.sum(1) / n, self.predictions.sum(1) / n, self.filled > 0


def sharpen(p: Tensor, temperature: float) -> Tensor:
    """Algorithm 1, line 11: p^(1/T), normalised. (B, C) -> (B, C)."""
    return torch.softmax(p.log() / temperature, 1)


def semantic_similarity(z_s: Tensor, c_s: Tensor) -> Tensor:
    """Eq. 2, the cosine: (B, D), (C, D) -> (B, C)."""
    return F.normalize(z_s, dim=1) @ F.normalize(c_s, dim=1).T


def prediction_similarity(z_p: Tensor, c_p: Tensor) -> Tensor:
    """Eq. 3, the Bhattacharyya coefficient: (B, C), (C, C) -> (B, C)."""
    return z_p.sqrt() @ c_p.sqrt().T


def prototype_targets(z_s: Tensor, z_p: Tensor, c_s: Tensor, c_p: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 4's target c^p_j (B, C), and its mask i = j = argmax c^p_j (B,)."""
    i = semantic_similarity(z_s, c_s).masked_fill(~known, -math.inf).argmax(1)
    j = prediction_similarity(z_p, c_p).masked_fill(~known, -math.inf).argmax(1)
    return c_p[j], (i == j) & (j == c_p[j].argmax(1)) & known[j]


def confident_targets(p: Tensor, tau: float, temperature: float) -> tuple[Tensor, Tensor]:
    """L_u's target z^p (B, C), and its mask max z^p ≥ τ (B,). At T = 0 they are FixMatch's, with τ applied to p."""
    if temperature == 0:
        return torch.zeros_like(p).scatter(1, p.argmax(1, keepdim=True), 1), p.amax(1) >= tau
    z_p = sharpen(p, temperature)
    return z_p, z_p.amax(1) >= tau


def masked_cross_entropy(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Eq. 4 and L_u: the mean of 1(mask)·H(target, q) over the whole batch. Logits (views, B, C) -> ()."""
    return -(mask * (target * logits.log_softmax(-1)).sum(-1)).mean()


def total_loss(loss_x: Tensor, loss_u: Tensor, loss_pc: Tensor, lambda_u: float, lambda_pc: Tensor | float) -> Tensor:
    """Eq. 5."""
    return loss_x + lambda_u * loss_u + lambda_pc * loss_pc


def learning_rate(schedule: str, progress: float) -> float:
    """The share of --lr at s/S = `progress`. The paper's cosine; or up for 5% of the run, then straight down to 0."""
    if schedule == "linear":
        return min(0.1 + 18 * progress, (1 - progress) / 0.95)
    return math.cos(7 * math.pi * progress / 16) if schedule == "cosine" else 1.0


# ---------------------------------------------------------------- Algorithm 1

Guesses = dict[str, tuple[Tensor, Tensor]]  # the target and mask of the losses "u" and "pc"


class Views(NamedTuple):
    plain: randaugment.View
    labelled: randaugment.View
    weak: randaugment.View  # ω
    strong: randaugment.View  # Ω


def image_views(args: Namespace) -> Views:
    weak = partial(randaugment.weak, flip=args.flip)
    strong = partial(randaugment.fixed if args.augment == "fixed" else randaugment.strong, flip=args.flip)
    return Views(randaugment.plain, weak, weak, strong)


def feature_views(z: Tensor, n_train: int, k: int = 5) -> Views:
    """Views for a frozen encoder, which take rows of its features z. Another view of an image is one of its k nearest
    neighbours, which costs nothing to embed."""
    near = torch.cat([torch.arange(n_train, device=z.device)[:, None], neighbours.nearest_others(z[:n_train], k)], 1)
    weak = partial(neighbours.random_neighbour, z, near)
    return Views(lambda rows: z[rows], lambda rows: z[rows], weak, lambda rows: F.dropout(weak(rows), 0.2))


class Classifier(nn.Module):
    """f = f^p ∘ f^s: a view -> features (B, D) and logits (B, C)."""

    def __init__(self, encoder: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(x)
        return features, self.head(features)


class ProMatch(nn.Module):
    """The trained network, its moving average and the queues. Calling it gives one batch's losses."""

    prior: Tensor  # (C,) the running mean of the guesses

    def __init__(self, args: Namespace, encoder: wrn.Encoder | None, classes: list[str], shape: Sequence[int]) -> None:
        super().__init__()
        self.args, self.classes, self.shape, self.views = args, classes, tuple(shape), image_views(args)
        dim = encoder.dim if encoder else shape[0]
        self.frozen = embeddings.Frozen(encoder, dim) if args.freeze else None
        head = nn.Linear(self.frozen.dim if self.frozen else dim, len(classes), bias=not args.freeze)
        if args.freeze or args.weights != "none":
            nn.init.zeros_(head.weight)  # random first guesses would undo what the encoder knows
        self.net = Classifier(encoder if encoder and not args.freeze else nn.Identity(), head)
        self.ema = copy.deepcopy(self.net).requires_grad_(False).eval()
        self.queues = PrototypeQueues(len(classes), args.queue_length, head.in_features)
        self.register_buffer("prior", torch.full((len(classes),), 1 / len(classes)))

    @torch.no_grad()
    def guess(self, weak_x: Tensor, y: Tensor, u: Tensor, bias: Tensor) -> Guesses:
        """Lines 2 to 17. `bias` (C,) is taken off the guesses' logits."""
        args, n = self.args, len(y) if self.args.lambda_pc else 0
        guesser = self.ema if args.guesser == "ema" else self.net
        features, logits = guesser(torch.cat([weak_x[:n], self.views.weak(torch.cat([u] * args.weak_views))]))
        z_s = features[n:].unflatten(0, (args.weak_views, -1)).mean(0)
        p = (logits[n:] - bias).softmax(1).unflatten(0, (args.weak_views, -1)).mean(0)
        z_p, confident = confident_targets(p, args.tau, args.temperature)
        self.prior.lerp_(devices.gather(z_p).mean(0), 0.01)
        if not args.lambda_pc:
            return {"u": (z_p, confident)}
        self.queues.push(*map(devices.gather, (features[:n], logits[:n].softmax(1), y)))
        return {"u": (z_p, confident), "pc": prototype_targets(z_s, z_p, *self.queues.prototypes())}

    def forward(self, x: Tensor, y: Tensor, u: Tensor, progress: Tensor) -> tuple[dict[str, Tensor], Guesses]:
        """Lines 19 to 22: the losses, and the guesses behind them, for labelled images x and unlabelled ones u."""
        args, weak_x = self.args, self.views.labelled(x)
        # Debiasing (Wang et al. 2022): a class that wins many guesses wins fewer, and learns less from those it wins.
        bias = args.debias * self.prior.clamp(min=1e-6).log()
        guesses = self.guess(weak_x, y, u, bias) if args.lambda_u or args.lambda_pc else {}
        copies = [u] * args.strong_views if guesses else []
        if args.labelled_view == "strong":
            views = self.views.strong(torch.cat([x, *copies]))
        else:
            views = torch.cat([weak_x, self.views.strong(torch.cat(copies))]) if copies else weak_x
        _, logits = self.net(views)  # one pass, so that BatchNorm sees both kinds together
        q = logits[len(x) :].unflatten(0, (len(copies), len(u))) + bias
        losses = {"loss_x": F.cross_entropy(logits[: len(x)], y)}
        for name in ("u", "pc"):
            losses[f"loss_{name}"] = masked_cross_entropy(q, *guesses[name]) if name in guesses else q.new_zeros(())
        lambda_pc = args.lambda_pc * progress if args.ramp else args.lambda_pc
        loss = total_loss(**losses, lambda_u=args.lambda_u, lambda_pc=lambda_pc)
        return {"loss": loss, **losses}, guesses

    @property
    def encoder(self) -> wrn.Encoder | None:
        """The one that gives the answers. A table of embeddings has none."""
        return self.frozen.encoder if self.frozen else cast(wrn.Encoder, self.ema.encoder)

    def features(self, images: Tensor) -> Tensor:
        """(N, D), from uint8 images of this model's `shape`."""
        return self.frozen(images) if self.frozen else cast(wrn.Encoder, self.encoder).embed(images)

    def probabilities(self, images: Tensor) -> Tensor:
        """(N, C), in the order of `classes`."""
        return self.ema.head(self.features(images)).softmax(1)


def make_step(model: ProMatch, device: torch.device) -> tuple[devices.Step, optimisers.Optimiser]:
    """One update as a function of tensors, which a GPU can replay as a graph."""
    args = model.args
    rates = [(model.net.encoder, args.encoder_lr or args.lr), (model.net.head, args.lr)]
    optimiser = optimisers.Optimiser(args.optimiser, rates, args.weight_decay, clip=5)
    forward = devices.compiled(model.forward, args.compile)

    def step(x: Tensor, y: Tensor, u: Tensor, hidden_y: Tensor, rate: Tensor, done: Tensor) -> dict[str, Tensor]:
        losses, guesses = forward(x, y, u, done / args.steps)
        optimiser(losses["loss"], rate)
        # The decay starts low: at 0.999 throughout, the EMA of a short run would remain mostly random weights.
        optimisers.follow(model.ema, model.net, ((1 + done) / (10 + done)).clamp(max=args.ema))
        statistics = {name: loss.detach() for name, loss in losses.items()}
        for name, (target, mask) in guesses.items():  # Table 4. Hidden labels are read here alone, after the update
            checked = mask & (hidden_y >= 0)
            flags = {"mask": mask, "checked": checked, "wrong": checked & (target.argmax(1) != hidden_y)}
            statistics |= {f"{key}_{name}": flag.float().mean() for key, flag in flags.items()}
        return statistics

    return devices.replayed(step, device), optimiser


# ---------------------------------------------------------------- evaluation, and the loop


def evaluate(model: ProMatch, x: Tensor, y: Tensor, name: str) -> dict[str, float | None]:
    """The EMA network's top-1 and top-5 accuracy."""
    if not len(y):
        return {f"{name}_acc": None, f"{name}_top5": None}
    logits = devices.infer(lambda x: model.ema(model.views.plain(x))[1], x, model.prior.device)
    hits = (logits.topk(min(5, logits.shape[1])).indices == y[:, None].to(logits.device)).float()
    return {f"{name}_acc": hits[:, 0].mean().item(), f"{name}_top5": hits.sum(1).mean().item()}


def write_predictions(model: ProMatch, features: Tensor, data: image_data.Data, folder: Path) -> Tensor:
    confidence, label = model.ema.head(features).softmax(1).cpu().max(1)
    names = [model.classes[i] for i in label.tolist()]
    reports.write_answers(folder / "predictions.csv", data, {"label": names, "confidence": confidence})
    reports.write_sheets(folder, data, label, model.classes, confidence)
    return label


def load_model(folder: str | Path, device: str | torch.device = "cpu") -> ProMatch:
    """The model of a run, ready for `probabilities`."""
    saved = run_folder.read_checkpoint(folder, "promatch")
    encoder = pretrained.from_checkpoint(saved) if saved["encoder"] else None
    model = ProMatch(make_parser().resolve(saved["config"]), encoder, saved["classes"], saved["shape"])
    run_folder.restore(model, saved["model"])
    return devices.to_device(model, torch.device(device)).eval().requires_grad_(False)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    if args.predict:
        model = load_model(args.predict, device)
        data = image_data.load(args.typed.get("dataset", model.args.dataset), args.data_dir, shape=model.shape)
        write_predictions(model, model.features(data.all.x), data, run_folder.make_out(args.out, "predictions"))
        return

    data = image_data.load(args.dataset, args.data_dir, args.labels, args.image_size)
    split = label_split.draw(data, args.n_labels, args.n_val, args.seed)
    args.n_labels, args.n_val = len(split.labelled), len(split.val)
    devices.check_batches(args.batch, args.unlabelled_batch)
    devices.seed(device, args.seed)
    shape = data.all.x.shape[1:]
    encoder = None if args.freeze and len(shape) == 1 else pretrained.encoder_for(args, shape)
    model = devices.to_device(ProMatch(args, encoder, data.classes, shape), device)
    step, optimiser = make_step(model, device)
    run = run_folder.Run("promatch", args, data, model.encoder, model, [optimiser])
    run.announce(f"ProMatch: {split}")
    split.write(run.path / "split.csv", data)

    if model.frozen:
        z = model.frozen(data.all.x, fit_rows=len(data.train.y) * (run.step == 0))
        model.views, x = feature_views(z, len(data.train.y)), torch.arange(len(z), device=device)
    else:
        x = devices.place(data.all.x, device)
    y = data.all.y.to(x.device)
    labelled = label_split.even_out(split.labelled, data.all.y) if args.balanced else split.labelled
    x_batches = devices.batches(labelled.to(x.device), args.batch, (args.seed, 0), run.step)
    u_batches = devices.batches(split.unlabelled.to(x.device), args.unlabelled_batch, (args.seed, 1), run.step)

    for s in run.steps(args.steps, quicker="Try --preset fast, or fewer --steps."):
        i, j, rate = next(x_batches), next(u_batches), learning_rate(args.schedule, s / args.steps)
        run.add(step(x[i], y[i], x[j], y[j], rate, s))
        if (s + 1) % args.eval_every == 0 or s + 1 == args.steps:
            means = run.means()
            row = {"step": s + 1} | {name: means.get(name) for name in ("loss", "loss_x", "loss_u", "loss_pc")}
            for name in ("u", "pc"):
                checked = means.get(f"checked_{name}")
                row[f"mask_{name}"] = means.get(f"mask_{name}")
                row[f"pseudo_error_{name}"] = means[f"wrong_{name}"] / checked if checked else None
            for name, rows in (("test", split.test), ("val", split.val)):
                row |= evaluate(model, x[rows], y[rows], name)
            images = args.batch + args.unlabelled_batch * ("mask_u" in means)
            row |= {"lr": rate * args.lr, "images_per_second": run.steps_per_second() * images}
            run.log(row, shown=("loss", "mask_u", "val_acc", "test_acc"))

    features = z if model.frozen else model.features(x)
    label = write_predictions(model, features, data, run.path)
    reports.write_scores(run.path, data, split, label)
    reports.write_features(run.path, data, features)


if __name__ == "__main__":
    main()
