"""ProMatch: classify images from a few labels, by consistency with pseudo-labels and with class prototypes.

    python promatch.py                                         # 40 labelled digits, under a minute on a laptop
    python promatch.py --dataset photos/ --labels labels.csv   # your own images
    python promatch.py --predict RUN --dataset new_photos/
    python promatch.py --dataset cifar10 --n-labels 4000       # the paper's experiment
    torchrun --nproc-per-node 4 promatch.py --dataset cifar100

Equations and lines are numbered as in "ProMatch: Semi-Supervised Learning with Prototype Consistency" and its
Algorithm 1, which is `update` below; see docs/promatch.md.
Shapes: B images in a batch, C classes, D features, K weak views, L slots in a queue.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import randaugment
import wrn
from fewlabels import devices, monitors, optimisers, ranks, run_folder, schedules, tasks
from fewlabels.answers import reports
from fewlabels.answers.models import Classifier
from fewlabels.contrast import Contrast
from fewlabels.flags import Parser, Preset, Settings, count, fraction, non_negative, positive, several, switch
from fewlabels.messages import command
from fewlabels.optimisers import Optimiser
from fewlabels.tasks import Trunk, Views

CLIP = 5  # the gradient's largest norm
PRIOR_DECAY = 0.99  # of the running mean of the guesses, for --debias
FIXMATCH_RATIO = 7  # its unlabelled images for each labelled one
SCARCE_LABELS = 100  # a class, below which the preset `fast` changes its recipe
GUESSERS = ("ema", "model", "learner")  # the last is the model too, in the very pass that learns the labels

# fmt: off
ADAMW = dict(optimiser="adamw", schedule="constant", lr=0.002)
SHORT = dict(optimiser="muon", schedule="linear", lr=0.01, weight_decay=0.1, weak_views=1)
FAST = dict(SHORT, ema=0.95, balanced=True, debias=0.25, ramp=True)
SCARCE = dict(guesser="learner", augment="glimpse", contrast=0.25, warm_up=0.8, lambda_u=3, tau=0.95, lr=0.005,
              encoder_lr=0.02, weight_decay=0.1, steps=5600, batch=16, unlabelled_batch=96)  # see `fitted_to`
DINO = dict(encoder="dinov2-small", weights="hub", first_guess=True, balanced=True, schedule="linear", ema=0.9,
            tau=0.7, lambda_u=0.5, lambda_pc=0.5, ramp=True)
PRESETS: dict[str, Preset] = {
    # The paper's Table 1. The flags' defaults are its first column.
    "cifar10":        dict(image_size=32),
    "svhn":           dict(image_size=32),
    "cifar100":       dict(image_size=32, encoder="wrn-28-8", weight_decay=1e-3, weak_views=4),
    "cifar100-small": dict(ADAMW, image_size=32, weight_decay=0.04, weak_views=2),
    "mini-imagenet":  dict(ADAMW, image_size=84, encoder="resnet18", stem="7x7", weight_decay=0.02, batch=16,
                           unlabelled_batch=16),
    # Ours, from scratch.
    "digits":         dict(SHORT, encoder="cnn-6-16", steps=1200, batch=24),
    "fast":           dict(FAST, image_size=32, encoder="cnn-6-32", steps=4500, batch=48, unlabelled_batch=128,
                           lambda_u=2, warm_up=0.2, tau=0.85, weight_decay=0.15),
    "fast-gpu":       dict(FAST, image_size=64, encoder="cnn-9-128", steps=28000, batch=128, unlabelled_batch=512),
    # Ours, from a pretrained encoder.
    "frozen":         dict(DINO, freeze=True, steps=100, lr=0.008, weight_decay=0.0128, unlabelled_batch=128,
                           weak_views=4),
    "fine-tune":      dict(DINO, optimiser="adamw", steps=1000, lr=1e-4, encoder_lr=5e-6, batch=16, unlabelled_batch=32,
                           weak_views=1),
}
CONTROLS: dict[str, Preset] = {  # they change the data set's own preset
    "supervised":     dict(lambda_u=0, lambda_pc=0, first_guess=False),
    "fixmatch":       dict(lambda_u=1, lambda_pc=0, guesser="model", weak_views=1, temperature=0, tau=0.95, debias=0,
                           labelled_view="weak", warm_up=0),
}
BENCHMARKS = {"cifar10": "cifar10", "svhn": "svhn", "cifar100": "cifar100", "cifar20": "cifar100",
              "mini-imagenet": "mini-imagenet", "imagenet100": "mini-imagenet"}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS | CONTROLS)
    tasks.add_classifying_flags(parser, encoder="wrn-28-2")
    add = parser.add_argument_group("ProMatch").add_argument
    add("--lambda-u", type=non_negative, default=1.0, help="weight of the pseudo-label loss in Eq. 5")
    add("--lambda-pc", type=non_negative, default=1.0, help="weight of the prototype consistency loss in Eq. 5")
    add("--tau", type=fraction, default=0.95, help="confidence from which a pseudo-label counts")
    add("--temperature", type=non_negative, default=0.5, help="T of the sharpening; 0 gives FixMatch's hard labels")
    add("--queue-length", type=count, default=4, help="L, the labelled images behind each prototype")
    add("--weak-views", type=count, default=7, help="K, the weak views that a guess averages")
    add("--strong-views", type=count, default=1, help="strong views of each unlabelled image")
    add("--augment", choices=["randaugment", "fixed", "glimpse"], default="randaugment", help="the strong view")
    add = parser.add_argument_group("beyond the paper").add_argument
    add("--labelled-view", choices=["weak", "strong"], default="weak", help="what the labelled loss sees")
    add("--guesser", choices=GUESSERS, default="ema", help="the network that guesses pseudo-labels")
    add("--contrast", type=non_negative, default=0.0, help="weight, within L_u, of a loss that needs no labels")
    add("--warm-up", type=fraction, default=0.0, help="trust the pseudo-labels gradually, over this share of the run")
    add("--ramp", action=switch, default=False, help="raise the prototype loss's weight from 0 over the run")
    add("--debias", type=fraction, default=0.0, help="how far to counter classes that win too many guesses")
    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=count, default=2**20, help="updates in all")
    add("--batch", type=several, default=64, help="labelled images a step")
    add("--unlabelled-batch", type=count, default=64, help="unlabelled images a step (fixmatch: 7 times --batch)")
    add("--optimiser", choices=optimisers.NAMES, default="sgd", help="SGD has Nesterov momentum 0.9")
    add("--lr", type=positive, default=0.03, help="the highest learning rate")
    add("--encoder-lr", type=positive, help="the encoder's (default: --lr)")
    add("--schedule", choices=schedules.NAMES, default="cosine", help="how the rate falls")
    add("--weight-decay", type=non_negative, default=5e-4, help="not applied to biases and norms")
    add("--ema", type=fraction, default=0.999, help="the EMA's decay, reached gradually")
    return parser


def parse_args(argv: Sequence[str] | None) -> Settings:
    parser = make_parser()
    typed = parser.typed(argv)
    if config := run_folder.stored_config("promatch", typed):
        return parser.restore(config)
    asked = typed.get("preset")
    name = asked if asked in PRESETS else tasks.usual_preset(typed, BENCHMARKS, scratch="fast")
    if name == "fast" and devices.is_gpu(typed.get("device", "auto")):
        name = "fast-gpu"
    presets = [tasks.facts(typed), {"preset": name}, PRESETS[name], CONTROLS.get(asked or "", {})]
    if asked == "fixmatch":
        presets.append({"unlabelled_batch": FIXMATCH_RATIO * parser.resolve(*presets, typed=typed).batch})
    return parser.resolve(*presets, typed=typed)


def fitted_to(labels_a_class: float, args: Settings) -> Settings:
    """With few labels most early guesses are wrong, so `fast` leans on a loss that needs none."""
    if args.preset != "fast" or not args.lambda_u or labels_a_class >= SCARCE_LABELS:
        return args
    return args.completed(**{name: value for name, value in SCARCE.items() if name not in args.typed})


# ---------------------------------------------------------------- the networks


def make_backbone(spec: wrn.Spec) -> nn.Module:
    """f^s: normalised images (B, channels, H, W) -> features (B, D). To try your own network, return it here."""
    return wrn.backbone(spec)


def image_views(args: Settings) -> Views:
    """The weak augmentation ω, and the strong one Ω."""
    weak = partial(randaugment.weak, flip=args.flip)
    strong = partial(randaugment.fixed if args.augment == "fixed" else randaugment.strong, flip=args.flip)
    if args.augment == "glimpse":  # a small one needs a pass of its own
        strong = partial(randaugment.glimpse, flip=args.flip, small=args.guesser == "learner")
    return Views(weak, strong, labelled=weak)


class Network(nn.Module):
    """f = f^p ∘ f^s: a view -> features (B, D) and logits (B, C)."""

    def __init__(self, encoder: Trunk, head: nn.Linear, contrast: bool = False) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.contrast = Contrast(encoder.dim) if contrast else None

    def forward(self, view: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(view)
        return features, self.head(features)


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


class ProMatch(nn.Module):
    """All that training changes: the network, its moving average, and the queues."""

    prior: Tensor  # (C,) the running mean of the guesses

    def __init__(self, args: Settings, encoder: Trunk, head: nn.Linear) -> None:
        super().__init__()
        n_classes = head.out_features
        self.net = Network(encoder, head, args.contrast > 0 and args.lambda_u > 0)
        self.ema = copy.deepcopy(self.net).requires_grad_(False).eval()
        self.queues = PrototypeQueues(n_classes, args.queue_length, encoder.dim)
        self.register_buffer("prior", torch.full((n_classes,), 1 / n_classes))


# ---------------------------------------------------------------- the equations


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


def masked_cross_entropy(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Eq. 4 and L_u: the mean of 1(mask)·H(target, q) over the whole batch. Logits (views, B, C) -> ()."""
    return -(mask * (target * logits.log_softmax(-1)).sum(-1)).mean()


def sharpen(p: Tensor, temperature: float) -> Tensor:
    """Algorithm 1, line 11: p^(1/T), normalised. (B, C) -> (B, C)."""
    return torch.softmax(p.log() / temperature, 1)


def confident_targets(p: Tensor, tau: float, temperature: float) -> tuple[Tensor, Tensor]:
    """L_u's target z^p (B, C), and its mask max z^p ≥ τ (B,). At T = 0 they are FixMatch's, with τ applied to p."""
    if temperature == 0:
        return torch.zeros_like(p).scatter(1, p.argmax(1, keepdim=True), 1), p.amax(1) >= tau
    z_p = sharpen(p, temperature)
    return z_p, z_p.amax(1) >= tau


# ---------------------------------------------------------------- Algorithm 1


def update(
    args: Settings,
    model: ProMatch,
    optimiser: Optimiser,
    views: Views,
    x: Tensor,  # labelled images
    y: Tensor,
    u: Tensor,  # unlabelled images
    hidden_y: Tensor,  # their labels, or -1. Only the log reads them
    step: Tensor,
    lr_share: Tensor,
) -> dict[str, Tensor]:
    """One step, and what to log of it. It takes and gives only tensors, so a GPU can replay it as a graph."""
    weak_x = views.labelled(x)
    # --debias (Wang et al. 2022): a class that wins many guesses wins fewer, and learns less from those it wins.
    bias = args.debias * model.prior.clamp(min=1e-6).log()

    targets = {}  # each unlabelled loss's target (B, C) and mask (B,)
    is_learner = args.guesser == "learner"
    if args.lambda_u or args.lambda_pc:
        # Lines 7 and 9 to 11: guess from K weak views. The same pass encodes the labelled images for the queues.
        with torch.set_grad_enabled(is_learner):
            n = len(x) if args.lambda_pc or is_learner else 0
            guesser = model.ema if args.guesser == "ema" else model.net
            weak_u = views.weak(torch.cat([u] * args.weak_views))
            weak_features, weak_logits = guesser(torch.cat([weak_x[:n], weak_u]))
            z_s = weak_features[n:].unflatten(0, (args.weak_views, -1)).mean(0)
        with torch.no_grad():
            p = (weak_logits[n:] - bias).softmax(1).unflatten(0, (args.weak_views, -1)).mean(0)
            z_p, confident = confident_targets(p, args.tau, args.temperature)
            targets["u"] = z_p, confident
            model.prior.lerp_(ranks.gather(z_p).mean(0), 1 - PRIOR_DECAY)
            if args.lambda_pc:
                # Lines 3 and 4: the prototypes. Lines 13 to 17: each unlabelled image's nearest.
                x_s, x_p = weak_features[:n], weak_logits[:n].softmax(1)
                model.queues.push(ranks.gather(x_s), ranks.gather(x_p), ranks.gather(y))
                targets["pc"] = prototype_targets(z_s, z_p, *model.queues.prototypes())

    # Lines 8 and 12: predict on the labelled images and the strong views. The paper's case is the last.
    n_strong = args.strong_views if targets else 0
    if args.labelled_view == "strong":
        features, logits = model.net(views.strong(torch.cat([x] + [u] * n_strong)))
    elif not n_strong:  # labels only
        features, logits = model.net(weak_x)
    elif is_learner:  # which has seen the labelled images already
        features, logits = model.net(views.strong(torch.cat([u] * n_strong)))
        logits = torch.cat([weak_logits[: len(x)], logits])
    else:  # one pass, so that BatchNorm sees both kinds together
        features, logits = model.net(torch.cat([weak_x, views.strong(torch.cat([u] * n_strong))]))
    q = logits[len(x) :].unflatten(0, (n_strong, len(u))) + bias

    # Lines 19 to 22, and Eq. 5. Each entry of `losses` becomes a column of metrics.csv.
    losses = {"loss_x": F.cross_entropy(logits[: len(x)], y)}
    losses["loss_u"] = masked_cross_entropy(q, *targets["u"]) if "u" in targets else q.new_zeros(())
    losses["loss_pc"] = masked_cross_entropy(q, *targets["pc"]) if "pc" in targets else q.new_zeros(())
    trust = (step / (args.warm_up * args.steps)).clamp(max=1) if args.warm_up else 1  # 1 in the paper
    lambda_u = trust * args.lambda_u
    lambda_pc = args.lambda_pc * step / args.steps if args.ramp else args.lambda_pc
    loss = losses["loss_x"] + lambda_u * losses["loss_u"] + lambda_pc * losses["loss_pc"]

    if model.net.contrast:  # ours, for short runs
        losses["loss_contrast"] = model.net.contrast(z_s, features[-len(u) :], z_p, trust)
        loss = loss + args.lambda_u * args.contrast * losses["loss_contrast"]

    optimiser.scaled(loss).backward()
    optimiser.step(lr_share)
    optimisers.follow(model.ema, model.net, schedules.ema_decay(step, args.ema))

    statistics = {"loss": loss, **losses}
    for name, (target, mask) in targets.items():
        statistics |= monitors.count_guesses(name, target.argmax(1), mask, hidden_y)  # for Table 4
    return statistics


def make_optimiser(args: Settings, net: Network) -> Optimiser:
    heads = [(head, args.lr) for head in (net.head, net.contrast) if head]
    rates = [(net.encoder, args.encoder_lr or args.lr), *heads]
    return Optimiser(args.optimiser, rates, args.weight_decay, CLIP, dtype=net.encoder.dtype)


def load_model(folder: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """A run's model: uint8 images in, answers out."""
    run = tasks.stored(folder, "promatch", make_parser(), make_backbone, device)
    model = run.restored(ProMatch(run.args, run.encoder, run.linear_head()))
    return run.classifier(model.ema.encoder, model.ema.head).requires_grad_(False)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    if args.predict:
        return reports.predict(load_model(args.predict, device), args)

    task = tasks.to_classify(args, make_backbone, image_views, device, complete=fitted_to)
    args, x, y = task.args, task.x, task.y
    model = task.restored(ProMatch(args, task.encoder, task.linear_head()))
    optimiser = make_optimiser(args, model.net)
    classifier = task.classifier(model.ema.encoder, model.ema.head)  # the answers are the EMA's
    run = run_folder.Run("promatch", task, model, [optimiser], classifier)
    run.announce(f"ProMatch: {task.split}")

    train_step = devices.replayed(partial(update, args, model, optimiser, task.views), device, args.compile)
    batches = task.batches(start=run.step)
    for step in run.steps(args.steps, quicker="Try --preset fast, or fewer --steps."):
        labelled, unlabelled = next(batches)
        lr_share = schedules.lr_share(args.schedule, step / args.steps)
        run.add(train_step(x[labelled], y[labelled], x[unlabelled], y[unlabelled], step, lr_share))

        if (step + 1) % args.eval_every == 0 or step + 1 == args.steps:
            if args.guesser == "learner":  # half of BatchNorm's statistics are of strong views alone
                task.refresh_norms(model.ema.encoder)
            row = {"step": step + 1, **monitors.with_error_rates(run.means(), ("u", "pc"))}
            row |= task.accuracies(model.ema.encoder, model.ema.head)
            images = args.batch + (args.unlabelled_batch if args.lambda_u or args.lambda_pc else 0)
            row |= {"lr": lr_share * args.lr, "images_per_second": run.steps_per_second() * images}
            run.log(row, shown=("loss", "mask_u", "val_acc", "test_acc"))

    reports.finish(run)


if __name__ == "__main__":
    main()
