"""FreeMatch: FixMatch with a confidence threshold that follows the model's progress, class by class.

    python freematch.py                                          # 40 labelled digits
    python freematch.py --dataset cifar10 --n-labels 250         # the paper's experiment
    python freematch.py --dataset cifar10 --threshold flexmatch  # FlexMatch
    python freematch.py --predict RUN --dataset new_photos/

Equations are numbered as in "FreeMatch: Self-adaptive Thresholding for Semi-supervised Learning" (Wang et al. 2023),
whose Algorithm 1 is `update` below; see docs/freematch.md. Shapes: B images in a batch, C classes, N images in all.
"""

import copy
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
from fewlabels.flags import Parser, Preset, Settings, count, fraction, non_negative, positive, several
from fewlabels.messages import command
from fewlabels.optimisers import Optimiser
from fewlabels.tasks import Trunk, Views

# fmt: off
SHORT = dict(optimiser="muon", schedule="linear", lr=0.01, weight_decay=0.1, decay=0.99)
DINO = dict(encoder="dinov2-small", weights="hub", first_guess=True, balanced=True, schedule="linear", ema=0.9,
            decay=0.9, lambda_u=0.5)
PRESETS: dict[str, Preset] = {
    # The paper's, as in USB. The flags' defaults hold them.
    "cifar10":   dict(image_size=32),
    "svhn":      dict(image_size=32, highest_threshold=0.95),
    "cifar100":  dict(image_size=32, encoder="wrn-28-8", weight_decay=1e-3),
    # Ours.
    "digits":    dict(SHORT, encoder="cnn-6-16", steps=1200, batch=24, unlabelled_batch=64),
    "fast":      dict(SHORT, image_size=32, encoder="cnn-6-32", steps=2800, unlabelled_batch=128, ema=0.95),
    "frozen":    dict(DINO, freeze=True, steps=100, lr=0.008, weight_decay=0.0128, unlabelled_batch=128),
    "fine-tune": dict(DINO, optimiser="adamw", steps=1000, lr=1e-4, encoder_lr=5e-6, batch=16, unlabelled_batch=32),
}
BENCHMARKS = {"cifar10": "cifar10", "svhn": "svhn", "cifar100": "cifar100", "cifar20": "cifar100"}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    tasks.add_classifying_flags(parser, encoder="wrn-28-2")
    add = parser.add_argument_group("FreeMatch").add_argument
    add("--threshold", choices=["freematch", "flexmatch"], default="freematch", help="whose rule says what counts")
    add("--lambda-u", type=non_negative, default=1.0, help="w_u, the weight of the pseudo-label loss")
    add("--lambda-f", type=non_negative, default=0.001, help="w_f, the weight of FreeMatch's fairness term")
    add("--decay", type=fraction, default=0.999, help="λ of FreeMatch's running means")
    add("--highest-threshold", type=fraction, default=1.0, help="a cap on FreeMatch's τ")
    add("--tau", type=fraction, default=0.95, help="FlexMatch's fixed threshold")
    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=count, default=2**20, help="updates in all")
    add("--batch", type=several, default=64, help="labelled images a step")
    add("--unlabelled-batch", type=count, default=448, help="unlabelled images a step")
    add("--optimiser", choices=optimisers.NAMES, default="sgd", help="SGD has Nesterov momentum 0.9")
    add("--lr", type=positive, default=0.03, help="the highest learning rate")
    add("--encoder-lr", type=positive, help="the encoder's (default: --lr)")
    add("--schedule", choices=schedules.NAMES, default="cosine", help="how the rate falls")
    add("--weight-decay", type=non_negative, default=5e-4, help="not applied to biases and norms")
    add("--ema", type=fraction, default=0.999, help="the decay of the average that answers, reached gradually")
    return parser


def parse_args(argv: Sequence[str] | None) -> Settings:
    parser = make_parser()
    typed = parser.typed(argv)
    if config := run_folder.stored_config("freematch", typed):
        return parser.restore(config)
    name = typed.get("preset") or tasks.usual_preset(typed, BENCHMARKS, scratch="fast")
    args = parser.resolve(tasks.facts(typed), {"preset": name}, PRESETS[name], typed=typed)
    others = ["tau"] if args.threshold == "freematch" else ["lambda_f", "decay", "highest_threshold"]
    args.note_unused(others, f"it is not for --threshold {args.threshold}")
    return args


# ---------------------------------------------------------------- the networks


def make_backbone(spec: wrn.Spec) -> nn.Module:
    """Normalised images (B, channels, H, W) -> features (B, D). To try your own network, return it here."""
    return wrn.backbone(spec)


def image_views(args: Settings) -> Views:
    """The weak augmentation ω, and the strong one Ω."""
    weak = partial(randaugment.weak, flip=args.flip)
    return Views(weak, partial(randaugment.strong, flip=args.flip), labelled=weak)


class FreeMatch(nn.Module):
    """All that training changes: the network, its moving average, and what the thresholds remember."""

    tau: Tensor  # the running mean of the confidence
    p_mean: Tensor  # p̃ (C,), of the probabilities
    histogram: Tensor  # h̃ (C,), of the one-hot guesses
    remembered: Tensor  # FlexMatch's (N,): each image's latest confident guess, or -1

    def __init__(self, encoder: Trunk, head: nn.Linear, n_images: int) -> None:
        super().__init__()
        n_classes = head.out_features
        self.net = nn.Sequential(encoder, head)
        self.ema = copy.deepcopy(self.net).requires_grad_(False).eval()
        self.register_buffer("tau", torch.tensor(1 / n_classes))
        self.register_buffer("p_mean", torch.full((n_classes,), 1 / n_classes))
        self.register_buffer("histogram", torch.full((n_classes,), 1 / n_classes))
        self.register_buffer("remembered", torch.full((n_images,), -1))


# ---------------------------------------------------------------- the equations


def one_hot_guesses(p: Tensor) -> Tensor:
    """(B, C) -> (B, C)."""
    return torch.zeros_like(p).scatter(1, p.argmax(1, keepdim=True), 1)


def follow_progress(model: FreeMatch, p: Tensor, decay: float, highest: float) -> None:
    """Eq. 5, 6 and 10: move the three running means toward this batch's, from the weak views' p (B, C)."""
    model.tau.lerp_(p.amax(1).mean(), 1 - decay).clamp_(max=highest)
    model.p_mean.lerp_(p.mean(0), 1 - decay)
    model.histogram.lerp_(one_hot_guesses(p).mean(0), 1 - decay)


def adaptive_thresholds(tau: Tensor, p_mean: Tensor) -> Tensor:
    """Eq. 7: τ(c) = τ · p̃(c) / max p̃. (C,) -> (C,)."""
    return tau * p_mean / p_mean.max()


def curriculum_thresholds(remembered: Tensor, n_unlabelled: int, n_classes: int, tau: float) -> Tensor:
    """FlexMatch (Zhang et al. 2021): τ · β / (2 − β), where β (C,) is how far each class has been learnt."""
    counts = remembered.new_zeros(n_classes + 1).scatter_add(0, remembered + 1, torch.ones_like(remembered))[1:]
    beta = counts / torch.maximum(counts.max(), n_unlabelled - counts.sum())
    return tau * beta / (2 - beta)


def pseudo_label_loss(logits: Tensor, guess: Tensor, mask: Tensor) -> Tensor:
    """Eq. 8: the mean of 1(mask)·H(guess, Q) over the whole batch. (B, C), (B,), (B,) -> ()."""
    return (mask * F.cross_entropy(logits, guess, reduction="none")).mean()


def fairness_loss(logits: Tensor, mask: Tensor, p_mean: Tensor, histogram: Tensor) -> Tensor:
    """Eq. 9 and 11: −H(SumNorm(p̃/h̃), SumNorm(p̄/h̄)), over the strong views (B, C) that count. It is 0 if none does."""

    def normalised_ratio(p: Tensor, h: Tensor) -> Tensor:
        return F.normalize(p * (h > 0) / h.clamp(min=1e-12), p=1, dim=0)

    q, counted = logits.softmax(1), mask.float()
    batch = normalised_ratio(counted @ q, counted @ one_hot_guesses(q))
    return (normalised_ratio(p_mean, histogram) * (batch + 1e-12).log()).sum() * mask.any()


# ---------------------------------------------------------------- Algorithm 1


def update(
    args: Settings,
    model: FreeMatch,
    optimiser: Optimiser,
    views: Views,
    x: Tensor,  # labelled images
    y: Tensor,
    u: Tensor,  # unlabelled images
    u_rows: Tensor,  # which of the N they are
    hidden_y: Tensor,  # their labels, or -1. Only the log reads them
    step: Tensor,
    lr_share: Tensor,
) -> dict[str, Tensor]:
    """One step, and what to log of it. It takes and gives only tensors, so a GPU can replay it as a graph."""
    with torch.no_grad():
        p = model.net(views.weak(u)).softmax(1)
        confidence, guess = p.max(1)
        if args.threshold == "freematch":
            follow_progress(model, ranks.gather(p), args.decay, args.highest_threshold)
            thresholds = adaptive_thresholds(model.tau, model.p_mean)
        else:
            thresholds = curriculum_thresholds(model.remembered, args.n_unlabelled, p.shape[1], args.tau)
            latest = torch.where(confidence >= args.tau, guess, model.remembered[u_rows])
            model.remembered[ranks.gather(u_rows)] = ranks.gather(latest)
        mask = confidence >= thresholds[guess]

    # One pass, so that BatchNorm sees both kinds together.
    logits = model.net(torch.cat([views.labelled(x), views.strong(u)]))
    labelled_logits, strong_logits = logits.split([len(x), len(u)])

    # Eq. 3, 8, 11 and their sum, Eq. 12. Each entry of `losses` becomes a column of metrics.csv.
    losses = {"loss_x": F.cross_entropy(labelled_logits, y), "loss_u": pseudo_label_loss(strong_logits, guess, mask)}
    loss = losses["loss_x"] + args.lambda_u * losses["loss_u"]
    if args.threshold == "freematch":
        losses["loss_f"] = fairness_loss(strong_logits, mask, model.p_mean, model.histogram)
        loss = loss + args.lambda_f * losses["loss_f"]

    optimiser.scaled(loss).backward()
    optimiser.step(lr_share)
    optimisers.follow(model.ema, model.net, schedules.ema_decay(step, args.ema))

    guesses = monitors.count_guesses("u", guess, mask, hidden_y)
    return {"loss": loss, **losses, "threshold": thresholds.mean(), **guesses}


def load_model(folder: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """A run's model: uint8 images in, answers out."""
    run = tasks.stored(folder, "freematch", make_parser(), make_backbone, device)
    model = run.restored(FreeMatch(run.encoder, run.linear_head(), run.args.n_images))
    return run.classifier(*model.ema).requires_grad_(False)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    if args.predict:
        return reports.predict(load_model(args.predict, device), args)

    task = tasks.to_classify(args, make_backbone, image_views(args), device)
    args, x, y = task.args, task.x, task.y
    head = task.linear_head()
    model = task.restored(FreeMatch(task.encoder, head, args.n_images))
    rates = [(task.encoder, args.encoder_lr or args.lr), (head, args.lr)]
    optimiser = Optimiser(args.optimiser, rates, args.weight_decay, dtype=task.encoder.dtype)
    classifier = task.classifier(*model.ema)  # the answers are the EMA's
    run = run_folder.Run("freematch", task, model, [optimiser], classifier)
    run.announce(f"{args.threshold}: {task.split}")

    train_step = devices.replayed(partial(update, args, model, optimiser, task.views), device, args.compile)
    batches = task.batches(start=run.step)
    for step in run.steps(args.steps, quicker="Try --preset fast, or fewer --steps."):
        labelled, unlabelled = next(batches)
        lr_share = schedules.lr_share(args.schedule, step / args.steps)
        run.add(train_step(x[labelled], y[labelled], x[unlabelled], unlabelled, y[unlabelled], step, lr_share))

        if (step + 1) % args.eval_every == 0 or step + 1 == args.steps:
            row = {"step": step + 1, **monitors.with_error_rates(run.means(), ["u"])}
            row |= task.accuracies(*model.ema)
            row["lr"] = lr_share * args.lr
            row["images_per_second"] = run.steps_per_second() * (args.batch + args.unlabelled_batch)
            run.log(row, shown=("loss", "threshold", "mask_u", "val_acc", "test_acc"))

    reports.finish(run)


if __name__ == "__main__":
    main()
