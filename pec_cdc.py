"""PEC-CDC: cluster images without labels, selecting pseudo-labels by how well per-cluster students predict a teacher.

    python moco.py --out A && python pec_cdc.py --moco-ckpt A/checkpoint.pt   # the digits, on a laptop
    python pec_cdc.py --dataset photos/ --n-clusters 5                        # your own images, or embeddings.npz
    python pec_cdc.py --predict RUN --dataset new_photos/
    python pec_cdc.py --dataset cifar100 --moco-ckpt moco.pt                  # the paper's experiment

Equations and lines are numbered as in Li's "PEC-CDC" (PLoS One, 2026) and its Algorithm 1, whose two phases are
`choose_pseudo_labels` and `update` below; see docs/pec-cdc.md.
Shapes: N images in all, B in a batch, C clusters, D features, k neighbours.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import eval_cluster
import randaugment
import wrn
from fewlabels import devices, monitors, optimisers, ranks, run_folder, tasks
from fewlabels.answers import reports
from fewlabels.answers.models import Clusterer
from fewlabels.contrast import Contrast
from fewlabels.features import centre_start, kmeans, neighbours
from fewlabels.flags import Parser, Preset, Settings, count, fraction, positive, several, switch, whole
from fewlabels.messages import BadInput, Progress, command
from fewlabels.optimisers import Optimiser
from fewlabels.tasks import Trunk, Views

HEAD_WIDTH = 512
TYPICAL_GAP = 4.5  # α makes the median image's best student e^4.5 times as likely as its second
SCALE_SAMPLE = 5000  # images from which α and the teacher's scale are set
START_STEPS, START_BATCH, STUDENT_BATCH, START_LR, START_NOISE = 100, 256, 24, 3e-3, 1.0  # fitting the first partition
CALIBRATION_BATCH, CALIBRATION_STEPS, KMEANS_ROUNDS = 1000, 4, 5
SINKHORN_ROUNDS = 10
ANNEAL_SHARE = 1 / 3
TRUST = 0.5  # of the contrastive loss in the pseudo-labels, from 0 to 1
FROZEN_EPOCHS, MOST_IMAGES_SEEN = 4, 1_200_000  # a head needs so many updates, not so many passes

# fmt: off
VARIANTS = {  # who assigns the clusters, and who says how sure that is
    "pec-cdc":        ("head", "pec"),          # the paper
    "cdc":            ("head", "calibration"),  # its Table 8
    "pec-clu-cdc":    ("pec",  "calibration"),  # its Table 8
    "pec-neighbours": ("head", "neighbours"),   # ours
}
OURS = dict(variant="pec-neighbours", start="graph", pca=128, teacher_width=512, student_width=32, pec_outputs=64,
            lr=2e-3, epochs=12, anneal=True, refresh_norms=False)
SMALL = dict(OURS, batch=128, optimiser="muon", encoder_lr=3e-3, min_area=0.6)
PRESETS: dict[str, Preset] = {
    # The paper's settings, and CDC's where it is silent. The flags' defaults hold them.
    "cifar10":   dict(),
    "cifar100":  dict(encoder_lr=1e-5),
    "cifar20":   dict(encoder_lr=1e-5, mini_clusters=40),
    # Ours.
    "digits":    dict(SMALL, encoder="cnn-6-16"),
    "scratch":   dict(SMALL, encoder="cnn-6-32", image_size=32, epochs=50, pca=0, lr=4e-3, encoder_lr=0.012,
                      min_area=0.4, contrast=True, regroup=2, refresh_norms=True),
    "frozen":    dict(OURS, encoder="dinov2-small", weights="hub", freeze=True, epochs=None, min_steps=20),
    "fine-tune": dict(OURS, encoder="dinov2-small", weights="hub", batch=64, encoder_lr=5e-6, min_area=0.3),
}
BENCHMARKS = {"cifar10": "cifar10", "svhn": "cifar10", "eurosat": "cifar10", "cifar20": "cifar20",
              "cifar100": "cifar100", "mini-imagenet": "cifar100", "imagenet100": "cifar100"}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    tasks.add_clustering_flags(parser, "resnet18", "--moco-ckpt")
    add = parser.add_argument_group("PEC-CDC").add_argument
    add("--variant", choices=list(VARIANTS), default="pec-cdc", help="see VARIANTS in the script")
    add("--start", choices=["cdc", "graph", "kmeans"], default="cdc", help="where the first clusters come from")
    add("--alpha", type=positive, help="α of Eq. 6 (default: from the errors' scale, each epoch)")
    add("--teacher-width", type=count, default=8192, help="hidden units of the teacher")
    add("--student-width", type=count, default=512, help="hidden units of each student")
    add("--pec-outputs", type=count, default=256, help="outputs of the teacher and of each student")
    add("--min-area", type=fraction, default=0.08, help="the smallest crop, as a share of the image")
    add("--label-noise", type=fraction, default=0.0, help="share of the pseudo-labels to make wrong (Table 7)")
    add("--mini-clusters", type=count, default=500, help="CDC's calibration: k-means centres per 1,000 images")
    add("--balance", type=fraction, default=0.0, help="pec-neighbours: 0 keeps the start's sizes, 1 evens them")
    add("--contrast", action=switch, default=False, help="add a loss that needs no labels, and views to suit it")
    add("--regroup", type=whole, default=0, help="times to start again from a new partition, evenly spaced")
    add = parser.add_argument_group("optimisation").add_argument
    add("--epochs", type=whole, default=100, help="rounds of selecting and training; 0 ends at the start")
    add("--batch", type=several, default=256, help="images a step")
    add("--min-steps", type=whole, default=1, help="steps in an epoch, however few the images")
    add("--optimiser", choices=optimisers.NAMES, default="adamw", help="without weight decay")
    add("--lr", type=positive, default=1e-4, help="the heads' and the students' learning rate")
    add("--encoder-lr", type=positive, default=5e-5, help="the encoder's")
    add("--refresh-norms", action=switch, default=True, help="measure BatchNorm on plain images after each epoch")
    add("--anneal", action=switch, default=False, help="lower the rates over the last third of the run")
    return parser


def parse_args(argv: Sequence[str] | None) -> Settings:
    parser = make_parser()
    typed = parser.typed(argv)
    if config := run_folder.stored_config("pec_cdc", typed):
        return parser.restore(config)
    name = typed.get("preset") or tasks.usual_preset(typed, BENCHMARKS, scratch="scratch")
    if name == "digits" and not (tasks.benchmark(typed) or "preset" in typed) and typed.get("weights", "hub") == "hub":
        name = "frozen" if typed.get("freeze", True) else "fine-tune"  # small grey images, with no encoder of their own
    args = parser.resolve(tasks.facts(typed), {"preset": name}, PRESETS[name], typed=typed)
    if tasks.benchmark(typed) and args.weights == "none" and "weights" not in typed:
        data = f"--dataset {args.dataset}" + (f" --data-dir {args.data_dir}" if "data_dir" in typed else "")
        raise BadInput(
            f"the experiment starts from a MoCo encoder. Make one with `python moco.py {data} --out runs/moco`, "
            "then add `--moco-ckpt runs/moco/checkpoint.pt`"
        )
    for flag, part in (("alpha", "pec"), ("mini_clusters", "calibration"), ("balance", "neighbours")):
        if part not in VARIANTS[args.variant]:
            args.note_unused([flag], f"it is not for the variant {args.variant}")
    return args


def fitted_to(n_images: int, args: Settings) -> Settings:
    enough = min(FROZEN_EPOCHS, math.ceil(MOST_IMAGES_SEEN / n_images))
    return args.completed(epochs=enough if args.epochs is None else args.epochs)


# ---------------------------------------------------------------- the networks


def make_backbone(spec: wrn.Spec) -> nn.Module:
    """f: normalised images (B, channels, H, W) -> features (B, D). To try your own network, return it here."""
    return wrn.backbone(spec)


def image_views(args: Settings) -> Views:
    if args.contrast:
        glimpse = partial(randaugment.glimpse, flip=args.flip, min_area=args.min_area)
        return Views(partial(randaugment.weak, flip=args.flip), glimpse)
    weak = partial(randaugment.crop, flip=args.flip, min_area=args.min_area)
    strong = partial(randaugment.cdc_strong, flip=args.flip, min_area=args.min_area)
    return Views(weak, strong)


def make_head(dim: int, n_clusters: int) -> nn.Sequential:
    """z (B, D) -> logits (B, C)."""
    hidden = nn.Linear(dim, HEAD_WIDTH), nn.BatchNorm1d(HEAD_WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(HEAD_WIDTH, n_clusters))


class PEC(nn.Module):
    """A wide, frozen, random teacher h, and C narrow students g_c. Each is Linear, LayerNorm, GELU, Linear."""

    alpha: Tensor
    input_mean: Tensor
    input_std: Tensor
    output_mean: Tensor
    output_std: Tensor

    def __init__(self, dim: int, n_clusters: int, wide: int, narrow: int, outputs: int) -> None:
        super().__init__()
        layers = nn.Linear(dim, wide), nn.LayerNorm(wide), nn.GELU(), nn.Linear(wide, outputs)
        self.teacher = nn.Sequential(*layers).requires_grad_(False)
        # The students' weights are stacked, so that one batched product runs them all.
        self.w1 = nn.Parameter(torch.randn(n_clusters, dim, narrow) / dim**0.5)
        self.b1 = nn.Parameter(torch.zeros(n_clusters, 1, narrow))
        self.w2 = nn.Parameter(torch.zeros(n_clusters, narrow, outputs))
        self.b2 = nn.Parameter(torch.zeros(n_clusters, 1, outputs))
        self.register_buffer("alpha", torch.ones(()))
        for name, width in (("input", dim), ("output", outputs)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_std", torch.ones(()))

    def standardise(self, z: Tensor) -> None:
        """Give the teacher's inputs and outputs mean 0 and variance 1 on these features, so errors have a scale."""
        self.input_mean.copy_(z.mean(0))
        self.input_std.copy_((z - self.input_mean).std().clamp(min=1e-6))
        outputs = self.teacher((z - self.input_mean) / self.input_std)
        self.output_mean.copy_(outputs.mean(0))
        self.output_std.copy_((outputs - self.output_mean).std().clamp(min=1e-6))

    def squared_errors(self, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        """Eq. 5, ‖g(z) − h(z)‖², for S students with R rows each: (S or 1, R, D) -> (S, R)."""
        z = (z - self.input_mean) / self.input_std
        target = (self.teacher(z) - self.output_mean) / self.output_std
        hidden = F.gelu(F.layer_norm(torch.baddbmm(b1, z.expand(w1.shape[0], -1, -1), w1), w1.shape[2:]))
        return (torch.baddbmm(b2, hidden, w2) - target).square().sum(2)

    def errors(self, z: Tensor) -> Tensor:
        """Every student's error: (B, D) -> (B, C)."""
        return self.squared_errors(z[None], self.w1, self.b1, self.w2, self.b2).T

    def own_errors(self, z: Tensor, cluster: Tensor) -> Tensor:
        """The error of each row's own student: (B, D), (B,) -> (B,)."""
        n_clusters, dim, _ = self.w1.shape
        if n_clusters <= dim // 8:  # running a few students too many is cheaper than copying one for each row
            return self.errors(z).gather(1, cluster[:, None])[:, 0]
        own = [weights.index_select(0, cluster) for weights in (self.w1, self.b1, self.w2, self.b2)]
        return self.squared_errors(z[:, None], *own)[:, 0]

    def forward(self, z: Tensor) -> Tensor:
        """Eq. 6 and 7: the score is exp(−α·e), so P, its normalised form, is the softmax of these logits (B, C)."""
        return -self.alpha * self.errors(z)


class PECCDC(nn.Module):
    """All that training changes: the encoder, the variant's heads, the students, and the current pseudo-labels."""

    pseudo_label: Tensor  # (N,), -1 for an image that is not selected
    assigned: Tensor  # (N,), the last epoch's answer
    start_sizes: Tensor  # (C,)

    def __init__(self, args: Settings, encoder: Trunk, n_images: int) -> None:
        super().__init__()
        self.roles = VARIANTS[args.variant]
        self.encoder = encoder
        self.head = make_head(encoder.dim, args.n_clusters) if "head" in self.roles else None
        self.calibration = make_head(encoder.dim, args.n_clusters) if "calibration" in self.roles else None
        self.pec = PEC(encoder.dim, args.n_clusters, args.teacher_width, args.student_width, args.pec_outputs)
        self.contrast = Contrast(encoder.dim) if args.contrast else None
        self.register_buffer("pseudo_label", torch.full((n_images,), -1))
        self.register_buffer("assigned", torch.full((n_images,), -1))
        self.register_buffer("start_sizes", torch.ones(args.n_clusters))

    @property
    def assigner(self) -> nn.Module:
        """z -> the logits whose largest is the answer."""
        return self.head or self.pec

    @property
    def calibrator(self) -> nn.Module | None:
        """z -> the logits whose softmax is the confidence. Our variant asks the neighbours instead."""
        return self.pec if self.roles[1] == "pec" else self.calibration


# ---------------------------------------------------------------- the equations


def alpha_from(errors: Tensor) -> Tensor:
    """An α for Eq. 6 that suits the scale of the errors (B, C)."""
    best, second = errors.topk(2, largest=False).values.T
    return TYPICAL_GAP / (second - best).median().clamp(min=1e-8)


def select(cluster: Tensor, conf: Tensor, score: Tensor, n_clusters: int, capacity: int) -> Tensor:
    """Eq. 13 to 15: M(c) = ⌊Σ conf⌋ over each cluster's K = `capacity` most confident images; keep its M(c) images
    with the highest `score`, which in the paper is conf again. (N,) each -> mask (N,)."""
    candidate = neighbours.places(cluster, conf) < capacity
    quota = cluster.bincount(conf.double() * candidate, minlength=n_clusters).floor()
    return neighbours.places(cluster, score) < quota[cluster]


def clustering_loss(logits: Tensor, cluster: Tensor) -> Tensor:
    """Eq. 16: cross-entropy of the strong views' logits (B, C) against the pseudo-labels (B,)."""
    return F.cross_entropy(logits, cluster)


def pec_loss(errors: Tensor, cluster: Tensor) -> Tensor:
    """Eq. 17: the own students' errors (B,), averaged within each cluster of the batch, then over those clusters."""
    weights = 1 / (cluster[:, None] == cluster).sum(1)
    return (weights * errors).sum() / weights.sum()


def calibration_loss(logits: Tensor, p: Tensor, mini_cluster: Tensor) -> Tensor:
    """CDC's loss. The target is the mean of the clustering probabilities p (B, C) within each mini-cluster (B,);
    the second term is smallest when the clusters are even."""
    same = (mini_cluster[:, None] == mini_cluster).float()
    target = same @ p / same.sum(1, keepdim=True)
    mean = logits.softmax(1).mean(0)
    return F.cross_entropy(logits, target) + torch.xlogy(mean, mean + 1e-12).sum()


def neighbour_vote(p: Tensor, near: Tensor, sizes: Tensor) -> Tensor:
    """Ours: average p (N, C) over each image's neighbours (N, k), then rescale it toward these cluster sizes."""
    p = F.embedding_bag(near, p, mode="mean").clamp_(min=1e-12)
    for _ in range(SINKHORN_ROUNDS):
        p *= sizes / p.sum(0)
        p /= p.sum(1, keepdim=True)
    return p


def corrupt(cluster: Tensor, share: float, n_clusters: int) -> Tensor:
    """Table 7: give this share of the images a wrong cluster."""
    wrong = (cluster + torch.randint_like(cluster, 1, n_clusters)) % n_clusters
    return torch.where(torch.randperm(len(cluster), device=cluster.device) < share * len(cluster), wrong, cluster)


# ---------------------------------------------------------------- the start


def start_heads(args: Settings, model: PECCDC, z: Tensor, cluster: Tensor | None) -> Tensor:
    """Line 1. The heads learn the partition `cluster` (N,) or, with none, start from k-means centres as CDC's do."""
    heads = [head for head in (model.head, model.calibration) if head]
    if cluster is None:
        first_head = centre_start.fitted(make_head(z.shape[1], args.n_clusters), z)
        for head in heads:
            head.load_state_dict(first_head.state_dict())
        return devices.infer(first_head, z, z.device).argmax(1)
    optimiser = Optimiser("adamw", [(head.train(), START_LR) for head in heads])
    noise = START_NOISE * (z - z.mean(0)).std()
    for rows in torch.randint(len(z), (START_STEPS + 2 * args.n_clusters, START_BATCH), device=z.device):
        for head in heads:
            clustering_loss(head(z[rows] + noise * torch.randn_like(z[rows])), cluster[rows]).backward()
        optimiser.step()
    return cluster


def start_students(pec: PEC, z: Tensor, cluster: Tensor) -> None:
    """Lines 2 to 4, and one step more. From untrained students Algorithm 1 goes nowhere, so each first learns its own
    cluster (N,) of the features z (N, D)."""
    pec.standardise(neighbours.sample(z, SCALE_SAMPLE))
    optimiser, progress = Optimiser("adamw", [(pec, START_LR)]), Progress("start", 0, START_STEPS)
    members = neighbours.random_members(cluster, len(pec.w1), START_STEPS * STUDENT_BATCH)
    for step, rows in enumerate(members.split(STUDENT_BATCH, 1)):
        pec.squared_errors(z[rows], pec.w1, pec.b1, pec.w2, pec.b2).mean().backward()
        optimiser.step(1 - step / START_STEPS)
        progress.show(step + 1)


def start(args: Settings, model: PECCDC, z: Tensor, weak_z: Tensor, cluster: Tensor | None) -> None:
    """All parts begin from one partition, made without labels. Phase 1 shows the students weak views, so this does."""
    cluster = start_heads(args, model, z, cluster)
    start_students(model.pec, torch.cat([z, weak_z]), cluster.repeat(2))
    model.start_sizes.copy_(cluster.bincount(minlength=args.n_clusters).clamp(min=1))
    ranks.agree(model.eval())


def regroup(args: Settings, model: PECCDC, z: Tensor, cluster: Tensor) -> None:
    """Ours. Training confirms a partition's mistakes, even once the features (N, D) know better. So start again from a
    new one (N,), whose clusters take the numbers of the old ones that they overlap."""
    pairs = cluster * args.n_clusters + model.assigned
    overlap = pairs.bincount(minlength=args.n_clusters**2).view(args.n_clusters, -1)
    _, old_number = eval_cluster.hungarian(overlap.cpu().numpy())
    start(args, model, z, z, torch.from_numpy(old_number).to(z.device)[cluster])


# ---------------------------------------------------------------- Algorithm 1


def train_calibration(args: Settings, model: PECCDC, optimiser: Optimiser, z: Tensor) -> None:
    """CDC's calibration head, for the variants that have one: one pass over the features (N, D)."""
    assert model.calibration
    p = devices.infer(model.assigner, z, z.device).softmax(1)
    model.calibration.train()
    for rows in torch.randperm(len(z), device=z.device).tensor_split(math.ceil(len(z) / CALIBRATION_BATCH)):
        n_centres = math.ceil(args.mini_clusters * len(rows) / CALIBRATION_BATCH)
        mini_cluster = kmeans.kmeans(z[rows], n_centres, rounds=KMEANS_ROUNDS, careful=False)
        for _ in range(CALIBRATION_STEPS):
            calibration_loss(model.calibration(z[rows]), p[rows], mini_cluster).backward()
            optimiser.step()
    model.calibration.eval()


def calibrated(args: Settings, model: PECCDC, z: Tensor, near: Tensor) -> Tensor:
    """Lines 11 to 15: the calibrator's probabilities (N, C)."""
    if model.calibrator:
        return devices.infer(model.calibrator, z, z.device).softmax(1)
    p = devices.infer(model.assigner, z, z.device).softmax(1)
    return neighbour_vote(p, near, model.start_sizes ** (1 - args.balance))


def choose_pseudo_labels(args: Settings, model: PECCDC, optimiser: Optimiser | None, z: Tensor, near: Tensor) -> None:
    """Phase 1, lines 8 to 26, from every image's features (N, D). The `optimiser` is the calibration head's."""
    if "pec" in model.roles:
        errors = devices.infer(model.pec.errors, neighbours.sample(z, SCALE_SAMPLE), z.device)
        model.pec.alpha.fill_(args.alpha or alpha_from(errors))
    if optimiser:
        train_calibration(args, model, optimiser, z)
    conf, cluster = calibrated(args, model, z, near).max(1)  # line 16
    if model.calibrator:
        kept = select(cluster, conf, conf, args.n_clusters, capacity=len(z) // args.n_clusters)
    else:  # ours has no cap, which would starve large clusters, and ranks by the absolute error
        rows = torch.arange(len(z), device=z.device)
        error = devices.infer(lambda rows: model.pec.own_errors(z[rows], cluster[rows]), rows, z.device)
        kept = select(cluster, conf, -error, args.n_clusters, capacity=len(z))
    model.pseudo_label.fill_(-1)
    model.pseudo_label[kept] = corrupt(cluster[kept], args.label_noise, args.n_clusters)
    ranks.agree(model)


def update(
    model: PECCDC, optimiser: Optimiser, views: Views, x: Tensor, cluster: Tensor, lr_share: Tensor
) -> dict[str, Tensor]:
    """Phase 2 for one batch, and what to log of it. It takes and gives only tensors, so a GPU can replay it."""
    # Lines 30 to 32: the encoder and the clustering head learn the pseudo-labels, from strong views.
    model.train()
    strong_z = model.encoder(views.strong(x))
    logits = model.assigner(strong_z)
    losses = {"loss_clu": clustering_loss(logits, cluster)}

    # Lines 35 to 37: each image's own student learns to copy the teacher, on weak views, as Phase 1 will see them.
    model.train(model.contrast is not None)
    with torch.set_grad_enabled(model.training):
        z = model.encoder(views.weak(x))
    losses["loss_pec"] = pec_loss(model.pec.own_errors(z.detach(), cluster), cluster)

    # Lines 33 and 38. The losses train different weights, so one update does both. Each is a column of metrics.csv.
    loss = losses["loss_clu"] + losses["loss_pec"]
    if model.contrast:  # ours: it keeps a briefly pretrained encoder learning
        one_hot = torch.zeros_like(logits).scatter(1, cluster[:, None], 1)
        losses["loss_contrast"] = model.contrast(z, strong_z, one_hot, TRUST)
        loss = loss + losses["loss_contrast"]
    optimiser.scaled(loss).backward()
    optimiser.step(lr_share)
    return losses


def make_optimisers(args: Settings, model: PECCDC) -> tuple[Optimiser, Optimiser | None]:
    """Phase 2's, and the calibration head's if there is one."""
    rates = [(part, args.lr) for part in (model.head, model.pec, model.contrast) if part]
    optimiser = Optimiser(args.optimiser, [*rates, (model.encoder, args.encoder_lr)], dtype=model.encoder.dtype)
    return optimiser, Optimiser("adamw", [(model.calibration, args.lr)]) if model.calibration else None


# ---------------------------------------------------------------- evaluation, and the loop


def evaluate(args: Settings, model: PECCDC, z: Tensor, near: Tensor, truth: Tensor) -> monitors.Row:
    """How it is going, with labels or without. Labels are read here alone."""
    head_confidence, cluster = devices.infer(model.assigner, z, z.device).softmax(1).max(1)
    row = monitors.cluster_health(cluster, model.assigned, near, model.pseudo_label >= 0, model.start_sizes)
    model.assigned.copy_(cluster)
    if (truth >= 0).any():
        confidence = calibrated(args, model, z, near).gather(1, cluster[:, None])[:, 0]
        answers = truth.cpu().numpy(), cluster.cpu().numpy()
        row |= eval_cluster.scores(*answers, confidence.cpu().numpy())
        row["ece_head"] = eval_cluster.calibration_error(*answers, head_confidence.cpu().numpy())
    return row


def load_model(folder: str | Path, device: str | torch.device = "cpu") -> Clusterer:
    """A run's model: uint8 images in, answers out."""
    run = tasks.stored(folder, "pec_cdc", make_parser(), make_backbone, device)
    model = run.restored(PECCDC(run.args, run.encoder, run.args.n_images))
    return run.clusterer(model.assigner, model.calibrator, model.pec).requires_grad_(False)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    if args.predict:
        return reports.predict(load_model(args.predict, device), args)

    task = tasks.to_cluster(args, make_backbone, image_views(args), device, complete=fitted_to)
    args, x = task.args, task.x
    model = task.restored(PECCDC(args, task.encoder, len(x))).eval()
    optimiser, calibration_optimiser = make_optimisers(args, model)
    clusterer = task.clusterer(model.assigner, model.calibrator, model.pec)
    run = run_folder.Run("pec_cdc", task, model, [*filter(None, (optimiser, calibration_optimiser))], clusterer)
    run.announce(f"{args.variant}: {len(x):,} images into {args.n_clusters} clusters")

    def begin_epoch(epoch: int, z: Tensor) -> None:
        """Phase 1, and a row of metrics. Line 7 scores weak views; our neighbours vote on the plain images, z."""
        near = task.neighbours(z)
        scored = task.embed(model.encoder, x, weak=True) if model.calibrator else z
        choose_pseudo_labels(args, model, calibration_optimiser, scored, near)
        row = {"epoch": epoch, **run.means(), **evaluate(args, model, z, near, task.y)}
        run.log(row, shown=("selected", "neighbour_agreement", "changed", "acc", "ece"))

    def embed_all() -> Tensor:
        model.eval()
        if args.refresh_norms:  # training leaves BatchNorm with the statistics of augmented views
            task.refresh_norms(nn.Sequential(model.encoder, model.assigner))
        return task.embed(model.encoder, x)

    if not run.rows:
        z = embed_all()
        cluster = None if args.start == "cdc" else task.first_partition(z)
        start(args, model, z, task.embed(model.encoder, x, weak=True), cluster)
        begin_epoch(0, z)

    # Steps are counted as if every image were selected, so that a step's number says where the run stands.
    per_epoch = max(args.min_steps, math.ceil(len(x) / args.batch))
    train_step = devices.replayed(partial(update, model, optimiser, task.views), device, args.compile)
    regroup_epochs = {args.epochs * (i + 1) // (args.regroup + 1) for i in range(args.regroup)}
    batches = None
    for step in run.steps(args.epochs * per_epoch, quicker="Try --preset frozen, or fewer --epochs."):
        epoch, within = divmod(step, per_epoch)
        if within == 0 or batches is None:
            pseudo_label = model.pseudo_label.to(x.device)
            kept = (pseudo_label >= 0).nonzero()[:, 0]
            batches = devices.batches(kept, args.batch, (args.seed, epoch), within)
        if len(kept) and within < max(args.min_steps, len(kept) / args.batch):  # line 28: one pass over the selected
            rows = next(batches)
            lr_share = min(1, (1 - epoch / args.epochs) / ANNEAL_SHARE) if args.anneal else 1
            run.add(train_step(x[rows], pseudo_label[rows], lr_share))
        if within == per_epoch - 1:
            run.check_finite()  # the neighbour search cannot take NaN
            z = embed_all()
            if epoch + 1 in regroup_epochs:
                regroup(args, model, z, task.fresh_partition(model.contrast.space(z) if model.contrast else z))
            begin_epoch(epoch + 1, z)

    reports.finish(run)


if __name__ == "__main__":
    main()
