"""SCAN (Van Gansbeke et al. 2020), as a control for pec_cdc.py: the same data, encoder and optimisers.

    python tools/scan.py --dataset cifar10 --moco-ckpt runs/moco/checkpoint.pt --out runs/scan
    python eval_cluster.py runs/scan

It first asks for the same answer on neighbouring images (the paper's Eq. 2), and then learns its own confident answers.
Shapes: N images in all, B in a batch, C clusters.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import eval_cluster
import randaugment
import wrn
from fewlabels import devices, optimisers, run_folder, schedules, tasks
from fewlabels.answers import reports
from fewlabels.features import neighbours
from fewlabels.flags import Parser, Settings, count, fraction, non_negative, positive, several
from fewlabels.messages import BadInput, command
from fewlabels.optimisers import Optimiser

ROWS_OF_METRICS = 4


def parse_args(argv: Sequence[str] | None) -> Settings:
    parser = Parser(__doc__, [])
    tasks.add_clustering_flags(parser, "resnet18", "--moco-ckpt")
    add = parser.add_argument_group("SCAN").add_argument
    add("--entropy-weight", type=non_negative, default=5.0, help="λ of Eq. 2")
    add("--threshold", type=fraction, default=0.99, help="confidence from which self-labelling uses an answer")
    add("--self-label-share", type=fraction, default=0.5, help="of the steps")
    add("--view", choices=["scan", "glimpse"], default="scan", help="its own strong view, or that of our short runs")
    add("--min-area", type=fraction, default=0.4, help="the smallest crop, as a share of the image")
    add = parser.add_argument_group("optimisation").add_argument
    add("--steps", type=count, default=4000, help="updates in all")
    add("--batch", type=several, default=128, help="images a step, each with a neighbour or a second view")
    add("--optimiser", choices=optimisers.NAMES, default="muon", help="without weight decay")
    add("--lr", type=positive, default=3e-3, help="the highest learning rate")
    typed = parser.typed(argv)
    if {"resume", "predict", "freeze"} & set(typed):
        raise BadInput("this control trains an encoder once, so it has no --resume, --predict or --freeze")
    run_folder.check_out(typed.get("out"))
    return parser.resolve(tasks.facts(typed), {"start": "random", "neighbours": 20}, typed=typed)


def image_views(args: Settings) -> tasks.Views:
    strong: Callable[..., Tensor] = randaugment.glimpse if args.view == "glimpse" else randaugment.cdc_strong
    return tasks.Views(randaugment.plain, partial(strong, flip=args.flip, min_area=args.min_area))


def scan_loss(logits: Tensor, neighbour_logits: Tensor, entropy_weight: float) -> Tensor:
    """Eq. 2: −log ⟨p, p'⟩, less λ times the entropy of the mean p. (B, C), (B, C) -> ()."""
    log_agreement = (logits.log_softmax(1) + neighbour_logits.log_softmax(1)).logsumexp(1)
    mean = logits.softmax(1).mean(0)
    return -log_agreement.mean() + entropy_weight * torch.xlogy(mean, mean + 1e-12).sum()


def self_label_loss(plain_logits: Tensor, strong_logits: Tensor, threshold: float) -> Tensor:
    """Cross-entropy against the confident answers, with each cluster weighing the same. (B, C), (B, C) -> ()."""
    confidence, cluster = plain_logits.softmax(1).max(1)
    counts = confidence > threshold
    weights = counts / ((cluster[:, None] == cluster) & counts).sum(1).clamp(min=1)
    return (weights * F.cross_entropy(strong_logits, cluster, reduction="none")).sum() / weights.sum().clamp(min=1)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    task = tasks.to_cluster(args, wrn.backbone, image_views(args), device, complete=lambda _, args: args)
    args, x, views = task.args, task.x, task.views
    head = nn.Linear(task.encoder.dim, args.n_clusters)
    net = task.restored(nn.Sequential(task.encoder, head))
    optimiser = Optimiser(args.optimiser, [(net, args.lr)], dtype=task.encoder.dtype)
    run = run_folder.Run("scan", task, net, [optimiser], task.clusterer(head, calibrator=head))
    run.announce(f"SCAN: {len(x):,} images into {args.n_clusters} clusters")

    z = task.embed(task.encoder, x)
    near = neighbours.nearest_others(F.normalize(z - z.mean(0)), args.neighbours, anchors=len(z)).to(x.device)
    neighbour_of = partial(neighbours.random_neighbour, x, near)
    batches = devices.batches(torch.arange(len(x), device=x.device), args.batch, (args.seed,))
    net.train()
    for step in run.steps(args.steps, quicker="Try fewer --steps."):
        rows = next(batches)
        if step < (1 - args.self_label_share) * args.steps:
            both = net(views.strong(torch.cat([x[rows], neighbour_of(rows)]).to(device)))
            loss = scan_loss(both[: len(rows)], both[len(rows) :], args.entropy_weight)
        else:
            with torch.no_grad():
                plain_logits = net(views.plain(x[rows].to(device)))
            loss = self_label_loss(plain_logits, net(views.strong(x[rows].to(device))), args.threshold)
        optimiser.scaled(loss).backward()
        optimiser.step(schedules.lr_share("linear", step / args.steps))
        run.add({"loss": loss})

        if (step + 1) * ROWS_OF_METRICS % args.steps < ROWS_OF_METRICS:
            task.refresh_norms(net)
            with torch.no_grad():
                confidence, cluster = head(task.embed(task.encoder, x)).softmax(1).max(1)
            row = {"step": step + 1, **run.means()}
            if (task.y >= 0).any():
                row |= eval_cluster.scores(task.y.cpu().numpy(), cluster.cpu().numpy(), confidence.cpu().numpy())
            run.log(row, shown=("loss", "acc", "ece"))
            net.train()

    reports.finish(run)


if __name__ == "__main__":
    main()
