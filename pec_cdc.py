"""PEC-CDC: cluster images without labels, selecting pseudo-labels by how well per-cluster students predict a teacher.

    python moco.py --out A && python pec_cdc.py --moco-ckpt A/checkpoint.pt   # the digits, on a laptop
    python pec_cdc.py --dataset photos/ --n-clusters 5                        # your own images, or embeddings.npz
    python pec_cdc.py --predict RUN --dataset new_photos/
    python pec_cdc.py --dataset cifar100 --moco-ckpt moco.pt                  # the paper's experiment

Equations and lines are numbered as in Li's "PEC-CDC" (PLoS One, 2026) and its Algorithm 1; see docs/pec-cdc.md.
Shapes: N images in all, B in a batch, C clusters, D features, k neighbours.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import eval_cluster
import image_data
import randaugment
import wrn
from fewlabels import devices, optimisers, run_folder
from fewlabels.answers import reports
from fewlabels.features import embeddings, neighbours, pretrained
from fewlabels.flags import Parser, Row, count, fraction, number, positive, switch
from fewlabels.messages import BadInput, command, say

# fmt: off
VARIANTS = {  # who assigns the clusters, and whose confidence selects the pseudo-labels
    "pec-cdc":        ("head",     "students"),     # the paper
    "cdc":            ("head",     "calibration"),  # its Table 8
    "pec-clu-cdc":    ("students", "calibration"),  # its Table 8
    "pec-neighbours": ("head",     "neighbours"),   # ours
}
OURS = dict(variant="pec-neighbours", lr=2e-3, epochs=12, anneal=True)
SMALL = dict(OURS, batch=128, optimiser="muon", encoder_lr=3e-3, min_area=0.6)
PRESETS: dict[str, Row] = {
    # The paper's settings, and CDC's where it is silent. The flags' defaults hold them.
    "cifar10":   dict(),
    "cifar100":  dict(encoder_lr=1e-5),
    "cifar20":   dict(encoder_lr=1e-5, mini_clusters=40),
    # Ours.
    "digits":    dict(SMALL, encoder="cnn-6-16"),
    "scratch":   dict(SMALL, encoder="cnn-6-32", image_size=32, epochs=50),
    "frozen":    dict(OURS, encoder="dinov2-small", weights="hub", freeze=True),
    "fine-tune": dict(OURS, encoder="dinov2-small", weights="hub", batch=64, encoder_lr=5e-6, min_area=0.3),
}
# fmt: on


def make_parser() -> Parser:
    parser = Parser(__doc__, PRESETS)
    pretrained.add_flags(parser, "resnet18", "--moco-ckpt")
    add = parser.add_argument_group("PEC-CDC").add_argument
    add("--predict", metavar="DIR", help="assign --dataset (default: the run's own) to this run's clusters")
    add("--n-clusters", type=number(int, 2, 2000, "2 to 2,000"), help="C (default: the number of classes, if known)")
    add("--variant", choices=list(VARIANTS), default="pec-cdc", help="see VARIANTS in the script")
    add("--start", choices=["graph", "kmeans"], default="graph", help="the first partition: ours, or CDC's kind")
    add("--alpha", type=positive, help="α of Eq. 6 (default: from the errors' scale, each epoch)")
    add("--label-noise", type=fraction, default=0.0, help="share of the pseudo-labels to make wrong (Table 7)")
    add("--neighbours", type=count, default=15, help="k, at most: for the warm start and for pec-neighbours")
    add("--balance", type=fraction, default=0.0, help="pec-neighbours: 0 keeps the start's sizes, 1 evens them")
    add("--mini-clusters", type=count, default=500, help="CDC's calibration: k-means centres per 1,000 images")
    add("--min-area", type=fraction, default=0.08, help="the smallest crop, as a share of the image")
    add = parser.add_argument_group("optimisation").add_argument
    add("--freeze", action=switch, default=False, help="embed each image once, and train the heads alone")
    add("--epochs", type=count, default=100, help="rounds of selecting and training")
    add("--batch", type=number(int, 2, 2**20, "2 or more"), default=256, help="images a step")
    add("--optimiser", choices=optimisers.NAMES, default="adamw", help="without weight decay")
    add("--lr", type=positive, default=1e-4, help="the heads' and the students' learning rate")
    add("--encoder-lr", type=positive, default=5e-5, help="the encoder's")
    add("--anneal", action=switch, default=False, help="lower the rates over the last third of the run")
    return parser


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    given = parser.given(argv)
    if stored := run_folder.stored_settings("pec_cdc", given):
        return parser.resolve(stored)
    dataset = given.get("dataset", "digits")
    kind = image_data.kind(dataset)
    if kind == "benchmark" or dataset == "digits":
        if "weights" not in given and "predict" not in given:
            folder = f" --data-dir {given['data_dir']}" if "data_dir" in given else ""
            raise BadInput(
                f"the experiment starts from a MoCo encoder. Make one with `python moco.py --dataset {dataset}{folder} "
                "--out runs/moco`, then add `--moco-ckpt runs/moco/checkpoint.pt`"
            )
        usual = dataset if dataset in PRESETS else "cifar100" if "imagenet" in dataset else "cifar10"
    elif kind == "glyphs" and given.get("weights", "hub") != "hub":
        usual = "digits"
    elif kind == "photos" and given.get("weights") == "none":
        usual = "scratch"
    else:
        usual = "frozen" if given.get("freeze", True) else "fine-tune"
    preset = given.get("preset", usual)
    facts = {"preset": preset, "flip": image_data.may_flip(dataset)}
    return parser.resolve(facts, PRESETS[preset], {"freeze": True} if kind == "table" else {}, given)


# ---------------------------------------------------------------- the networks


def make_head(dim: int, n_clusters: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, n_clusters))


class PEC(nn.Module):
    """A wide, frozen, random teacher h, and C narrow students g_c. Each is Linear, LayerNorm, GELU, Linear."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dim: int, n_clusters: int, wide: int = 512, narrow: int = 32, outputs: int = 64) -> None:
        super().__init__()
        layers = nn.Linear(dim, wide), nn.LayerNorm(wide), nn.GELU(), nn.Linear(wide, outputs)
        self.teacher = nn.Sequential(*layers).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(outputs))
        self.register_buffer("scale", torch.ones(()))
        # The students' weights are stacked, so that one batched product runs them all.
        self.w1 = nn.Parameter(torch.randn(n_clusters, dim, narrow) / dim**0.5)
        self.b1 = nn.Parameter(torch.zeros(n_clusters, 1, narrow))
        self.w2 = nn.Parameter(torch.zeros(n_clusters, narrow, outputs))
        self.b2 = nn.Parameter(torch.zeros(n_clusters, 1, outputs))

    def standardise(self, z: Tensor) -> None:
        """Give the teacher's outputs mean 0 and variance 1 on these features."""
        outputs = self.teacher(z)
        self.centre.copy_(outputs.mean(0))
        self.scale.copy_((outputs - self.centre).square().mean().sqrt().clamp(min=1e-6))

    def errors(self, z: Tensor, cluster: Tensor | None = None) -> Tensor:
        """Eq. 5, e_c = ‖g_c(z) − h(z)‖². (B, D) -> (B, C); or (B,), for each row's own `cluster` alone."""
        students: list[Tensor] = [self.w1, self.b1, self.w2, self.b2]
        target = (self.teacher(z) - self.centre) / self.scale
        if cluster is None:
            z = z.expand(len(self.w1), -1, -1)  # C students of B rows each
        else:
            students = [weights.index_select(0, cluster) for weights in students]
            z, target = z[:, None], target[:, None]  # B students of one row each
        w1, b1, w2, b2 = students
        hidden = F.gelu(F.layer_norm(torch.baddbmm(b1, z, w1), w1.shape[2:]))
        errors = (torch.baddbmm(b2, hidden, w2) - target).square().sum(2)
        return errors.T if cluster is None else errors[:, 0]


# ---------------------------------------------------------------- the paper's equations


def pec_logits(errors: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 6 and 7: the score is exp(−α·e), and P, its normalised form, is the softmax of these. (B, C) -> (B, C)."""
    return -alpha * errors


def alpha_from(errors: Tensor) -> Tensor:
    """An α that suits the errors' scale: the median image's best student is e^4.5 times as likely as its second."""
    best, second = errors.topk(2, largest=False).values.T
    return 4.5 / (second - best).median().clamp(min=1e-8)


def places(cluster: Tensor, score: Tensor, n_clusters: int) -> Tensor:
    """Each image's place within its cluster (N,), from 0 for the highest score."""
    order = score.argsort(descending=True, stable=True)
    order = order[cluster[order].argsort(stable=True)]
    sizes = cluster.bincount(minlength=n_clusters)
    return order.argsort() - (sizes.cumsum(0) - sizes)[cluster]


def select(cluster: Tensor, conf: Tensor, score: Tensor, n_clusters: int, capacity: int) -> Tensor:
    """Eq. 13 to 15: M(c) = ⌊Σ conf⌋ over each cluster's K = `capacity` most confident images; keep its M(c) images
    with the highest `score`, which in the paper is conf again. (N,) each -> mask (N,)."""
    candidate = places(cluster, conf, n_clusters) < capacity
    quota = cluster.bincount(conf.double() * candidate, minlength=n_clusters).floor()
    return places(cluster, score, n_clusters) < quota[cluster]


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
    mean = logits.softmax(1).mean(0)
    return F.cross_entropy(logits, same @ p / same.sum(1, keepdim=True)) + torch.xlogy(mean, mean + 1e-12).sum()


# ---------------------------------------------------------------- our additions


def agreement(cluster: Tensor, near: Tensor) -> tuple[float, float]:
    """How often an image shares its cluster (N,) with a neighbour (N, k), and how often it would by chance."""
    chance = (cluster.bincount() / len(cluster)).square().sum()
    return (cluster[near] == cluster[:, None]).float().mean().item(), chance.item()


def first_partition(near: Tensor, n_clusters: int) -> Tensor:
    """Spectral clustering of the neighbour graph: (N, k) -> (N,). Few eigenvectors suit uneven clusters and more suit
    even ones, so we make candidates from several numbers of them, and take the consensus of the best."""
    candidates: list[Tensor] = []
    restarts = min(50, math.ceil(500_000 / (len(near) * n_clusters)))
    for graph in (near, near[:, : math.ceil(0.4 * near.shape[1])]):
        values, vectors = neighbours.spectrum(graph, min(5 * n_clusters, n_clusters + 60))
        for times, power in ((1, 0), (2, 4), (3, 8), (5, 8)):
            points = F.normalize((vectors * values.clamp(min=0) ** power)[:, -times * n_clusters :])
            candidates.extend(neighbours.kmeans_restarts(points, n_clusters, restarts, rounds=12)[0])
    used = [len(cluster.unique()) for cluster in candidates]  # leaving clusters empty would cut the fewest edges
    candidates = [cluster for cluster, n in zip(candidates, used, strict=True) if n == max(used)]
    shared, chance = torch.tensor([agreement(cluster, near) for cluster in candidates]).T
    # Modularity, shared − chance, would halve a large cluster to even the sizes. The cut, relative to chance, would
    # merge two that are alike. We weigh both, among the candidates that cut about as few edges as the cleanest.
    cut = (1 - shared) / (1 - chance).clamp(min=1e-6)
    clean = (cut <= 1.3 * cut.min()).nonzero()[:, 0]
    best = clean[(shared - chance - cut)[clean].argsort(descending=True)[:8]]
    votes = torch.cat([F.one_hot(candidates[i], n_clusters) for i in best], 1).float()
    return neighbours.kmeans(votes, n_clusters, rounds=8, restarts=3)


def neighbour_vote(p: Tensor, near: Tensor, sizes: Tensor) -> Tensor:
    """Average p (N, C) over each image's neighbours (N, k), then rescale it toward these cluster sizes (Sinkhorn)."""
    p = F.embedding_bag(near, p, mode="mean").clamp_(min=1e-12)
    for _ in range(10):
        p.mul_(sizes / p.sum(0)).div_(p.sum(1, keepdim=True))
    return p


def corrupt(cluster: Tensor, share: float, n_clusters: int) -> Tensor:
    """Table 7: give this share of the images a wrong cluster."""
    wrong = (cluster + torch.randint_like(cluster, 1, n_clusters)) % n_clusters
    return torch.where(torch.randperm(len(cluster), device=cluster.device) < share * len(cluster), wrong, cluster)


# ---------------------------------------------------------------- Algorithm 1


class PECCDC(nn.Module):
    """The encoder, the heads, and the current pseudo-labels."""

    alpha: Tensor
    typical_error: Tensor  # the median image's absolute error: the unit of novelty
    start_sizes: Tensor  # (C,)
    pseudo_label: Tensor  # (N,), -1 for an image that is not selected
    assigned: Tensor  # (N,), the last epoch's answer

    def __init__(self, args: argparse.Namespace, encoder: wrn.Encoder | None, n: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.args, self.shape, (self.assigner, self.selector) = args, tuple(shape), VARIANTS[args.variant]
        self.encoder, self.whiten = encoder, neighbours.Whitener(encoder.dim if encoder else shape[0])
        self.head, self.calibration = (make_head(self.whiten.dim, args.n_clusters) for _ in range(2))
        self.pec = PEC(self.whiten.dim, args.n_clusters)
        self.register_buffer("alpha", torch.tensor(args.alpha or 1.0))
        self.register_buffer("typical_error", torch.tensor(1.0))
        self.register_buffer("start_sizes", torch.ones(args.n_clusters))
        self.register_buffer("pseudo_label", torch.full((n,), -1))
        self.register_buffer("assigned", torch.full((n,), -1))
        crop = {"flip": args.flip, "min_area": args.min_area}
        self.weak: randaugment.View = partial(randaugment.crop, **crop)
        self.strong: randaugment.View = partial(randaugment.cdc_strong, **crop)

    def view_features(self, z: Tensor, near: Tensor) -> None:
        """With a frozen encoder a view takes rows of z. The strong one is a random neighbour, with noise."""
        self.weak = lambda rows: z[rows]
        self.strong = lambda rows: torch.normal(neighbours.random_neighbour(z, near, rows), 1.5)

    def encode(self, view: Tensor) -> Tensor:
        """z = f(view), whitened."""
        return self.whiten(self.encoder(view)) if self.encoder and not self.args.freeze else view

    def logits(self, z: Tensor) -> Tensor:
        return self.head(z) if self.assigner == "head" else pec_logits(self.pec.errors(z), self.alpha)

    def semantic_stream(self, x: Tensor, cluster: Tensor) -> Tensor:
        """Lines 30 to 32."""
        return clustering_loss(self.logits(self.encode(self.strong(x))), cluster)

    def calibration_stream(self, x: Tensor, cluster: Tensor) -> Tensor:
        """Lines 35 to 37: no gradient reaches the encoder."""
        with torch.no_grad():
            z = self.encode(self.weak(x))
        return pec_loss(self.pec.errors(z, cluster), cluster)

    def each(self, function: randaugment.View, x: Tensor, width: int = 1) -> Tensor:
        """function(x) in chunks, so that memory does not grow as N × C × the students' width."""
        return devices.infer(function, x, self.alpha.device, width)

    def features(self, images: Tensor, view: randaugment.View = randaugment.plain) -> Tensor:
        """f(x), before whitening, from uint8 images of this model's `shape`."""
        if self.encoder and not self.args.freeze:
            return self.encoder.embed(images, view)
        return embeddings.cached(self.encoder, images)

    def neighbours_of(self, z: Tensor) -> Tensor:
        """(N, k). Small clusters get fewer neighbours, which would else lie mostly outside them."""
        size = min(len(z), neighbours.ANCHORS) // self.args.n_clusters
        return neighbours.most_alike(z, min(self.args.neighbours, max(3, size // 4)), self.args.n_clusters)

    def absolute_error(self, features: Tensor) -> Tensor:
        """min_c e_c, plus what the whitening drops and so no student can predict; each as a share of its variance."""
        return self.pec.errors(self.whiten(features)).amin(1) / len(self.pec.centre) + self.whiten.dropped(features)

    def answers(self, features: Tensor) -> dict[str, Tensor]:
        """Each image's cluster, the confidence in it, and its novelty: its absolute error over the median image's."""
        n_clusters = self.args.n_clusters
        confidence, cluster = self.each(lambda f: self.logits(self.whiten(f)), features, n_clusters).softmax(1).max(1)
        novelty = self.each(self.absolute_error, features, n_clusters) / self.typical_error
        return {"cluster": cluster.cpu(), "confidence": confidence.cpu(), "novelty": novelty.cpu()}


def make_step(model: PECCDC, device: torch.device) -> tuple[devices.Step, optimisers.Optimiser]:
    """Phase 2 for one batch, as a function of tensors, which a GPU can replay as a graph."""
    args = model.args
    rates: list[tuple[nn.Module, float]] = [(model.head, args.lr), (model.pec, args.lr)]
    if model.encoder and not args.freeze:
        rates.append((model.encoder, args.encoder_lr))
    optimiser = optimisers.Optimiser(args.optimiser, rates, decay=0)
    semantic_stream = devices.compiled(model.semantic_stream, args.compile)
    calibration_stream = devices.compiled(model.calibration_stream, args.compile)

    def step(x: Tensor, cluster: Tensor, rate: Tensor) -> dict[str, Tensor]:
        model.train()
        loss_clu = semantic_stream(x, cluster)
        model.eval()  # the students see the features as Phase 1 will
        loss_pec = calibration_stream(x, cluster)
        optimiser(loss_clu + loss_pec, rate)  # the two losses train different weights, so one update does both
        return {"loss_clu": loss_clu.detach(), "loss_pec": loss_pec.detach()}

    return devices.replayed(step, device), optimiser


def warm_start(model: PECCDC, features: Tensor) -> None:
    """Fit the heads and the students to one label-free partition. From untrained students, Algorithm 1 goes nowhere."""
    features = neighbours.sample(features).to(model.alpha.device)
    few = len(features) < 200  # then whitening mostly lifts noise, and the neighbour graph is too coarse
    model.whiten.fit(features, model.encoder.emphasis if model.encoder else 1, power=0 if few else 0.4)
    z = model.whiten(features)
    model.pec.standardise(z)
    if few or model.args.start == "kmeans":
        cluster = neighbours.kmeans(z, model.args.n_clusters, restarts=50 if few else 5)
    else:
        cluster = first_partition(model.neighbours_of(z), model.args.n_clusters)
    model.start_sizes.copy_(cluster.bincount(minlength=model.args.n_clusters).clamp(min=1))
    optimiser = torch.optim.Adam(nn.ModuleList([model.head, model.calibration, model.pec]).train().parameters(), 3e-3)
    for rows in torch.randint(len(z), (100 + 2 * model.args.n_clusters, 256), device=z.device):
        loss = pec_loss(model.pec.errors(z[rows], cluster[rows]), cluster[rows])
        for head in (model.head, model.calibration):
            loss += clustering_loss(head(torch.normal(z[rows], 1)), cluster[rows])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    devices.agree(model.eval())


def calibrate(model: PECCDC, optimiser: optimisers.Optimiser, z: Tensor, p: Tensor) -> Tensor:
    """Train CDC's calibration head for one pass, in batches of about 1,000, and give its probabilities (N, C)."""
    model.calibration.train()
    for rows in torch.randperm(len(z), device=z.device).tensor_split(math.ceil(len(z) / 1000)):
        centres = math.ceil(model.args.mini_clusters * len(rows) / 1000)
        mini_cluster = neighbours.kmeans(z[rows], centres, rounds=5, careful=False)
        for _ in range(4):
            optimiser(calibration_loss(model.calibration(z[rows]), p[rows], mini_cluster))
    return model.each(model.calibration.eval(), z).softmax(1)


def choose_pseudo_labels(model: PECCDC, calibrator: optimisers.Optimiser, z: Tensor, near: Tensor) -> None:
    """Phase 1, lines 7 to 26."""
    args, n_clusters = model.args, model.args.n_clusters
    if model.selector == "students" or model.assigner == "students":
        model.alpha.copy_(
            args.alpha or alpha_from(model.each(model.pec.errors, neighbours.sample(z, 5000), n_clusters))
        )
    if model.selector == "students":
        p = pec_logits(model.each(model.pec.errors, z, n_clusters), model.alpha).softmax(1)
    elif model.selector == "calibration":
        p = calibrate(model, calibrator, z, model.each(model.logits, z, n_clusters).softmax(1))
    else:
        p = neighbour_vote(model.each(model.head, z).softmax(1), near, model.start_sizes ** (1 - args.balance))
    conf, cluster = p.max(1)
    if model.selector == "neighbours":  # no cap, which would starve large clusters; the absolute error ranks
        rows = torch.arange(len(z), device=z.device)
        error = model.each(lambda rows: model.pec.errors(z[rows], cluster[rows]), rows, width=16)
        kept = select(cluster, conf, -error, n_clusters, capacity=len(z))
    else:
        kept = select(cluster, conf, conf, n_clusters, capacity=len(z) // n_clusters)
    model.pseudo_label.fill_(-1)[kept] = corrupt(cluster[kept], args.label_noise, n_clusters)
    devices.agree(model)


# ---------------------------------------------------------------- evaluation, and the loop


def evaluate(model: PECCDC, z: Tensor, near: Tensor, truth: Tensor, epoch: int) -> dict[str, float | None]:
    """How it is going, with labels or without. Labels are read here alone."""
    n_clusters = model.args.n_clusters
    confidence, cluster = model.each(model.logits, z, n_clusters).softmax(1).max(1)
    sizes, selected = cluster.bincount(minlength=n_clusters), (model.pseudo_label >= 0).float().mean().item()
    cause = "the encoder hardly tells the images apart"
    if epoch and model.start_sizes.max() <= 0.95 * model.start_sizes.sum():  # the start was sound
        cause = "the rates may be too high (--lr, --encoder-lr)"
    if sizes.max() > 0.95 * len(z):
        say(f"warning: collapse: one cluster holds {sizes.max() / len(z):.0%} of the images; {cause}")
    elif empty := (sizes == 0).nonzero()[:, 0].tolist():
        say(f"warning: clusters {empty} are empty; there may be fewer groups than --n-clusters, or {cause}")
    if not selected:
        say("warning: no image is confident enough to be selected; try fewer --n-clusters, or a larger --alpha")
    row = {
        "selected": selected,
        "smallest_cluster": int(sizes.min()),
        "largest_cluster": int(sizes.max()),
        "neighbour_agreement": agreement(cluster, near)[0],
        "changed": (cluster != model.assigned).float().mean().item() if epoch else None,
    }
    model.assigned.copy_(cluster)
    return row | eval_cluster.scores(truth.numpy(), cluster.cpu().numpy(), confidence.cpu().numpy())


def write_assignments(model: PECCDC, features: Tensor, data: image_data.Data, folder: Path) -> None:
    answers = model.answers(features)
    reports.write_answers(folder / "assignments.csv", data, answers)
    names = [str(c) for c in range(model.args.n_clusters)]
    reports.write_sheets(folder, data, answers["cluster"], names, answers["confidence"])
    reports.write_extremes(folder, "most-novel", data, answers["novelty"])


def load_model(folder: str | Path, device: str | torch.device = "cpu") -> PECCDC:
    """The model of a run, ready for `answers(features(images))`."""
    saved = run_folder.read_checkpoint(folder, "pec_cdc")
    encoder = pretrained.from_checkpoint(saved) if saved["encoder"] else None
    model = PECCDC(make_parser().resolve(saved["config"]), encoder, len(saved["model"]["assigned"]), saved["shape"])
    run_folder.restore(model, saved["model"])
    return devices.to_device(model, torch.device(device)).eval().requires_grad_(False)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device = devices.start(args.device)
    if args.predict:
        model = load_model(args.predict, device)
        data = image_data.load(args.typed.get("dataset", model.args.dataset), args.data_dir, shape=model.shape)
        write_assignments(model, model.features(data.all.x), data, run_folder.make_out(args.out, "assignments"))
        return

    data = image_data.load(args.dataset, args.data_dir, args.labels, args.image_size)
    n, shape = len(data.all.y), data.all.x.shape[1:]
    args.n_clusters = args.n_clusters or len(data.classes)
    if not 2 <= args.n_clusters <= 2000:
        raise BadInput("say how many groups to look for, from 2 to 2,000, with --n-clusters N")
    if args.n_clusters > n:
        raise BadInput(f"--n-clusters {args.n_clusters} is more than the {n} images")
    if args.preset == "frozen" and "epochs" not in args.typed:  # a head needs so many updates, not so many passes
        args.epochs = min(args.epochs, math.ceil(1_200_000 / n))
    devices.check_batches(args.batch)
    devices.seed(device, args.seed)
    encoder = None if args.freeze and len(shape) == 1 else pretrained.encoder_for(args, shape)
    model = devices.to_device(PECCDC(args, encoder, n, shape), device).eval()
    least = 20 if args.freeze else 1  # steps an epoch: one pass over a small folder would teach the heads little
    per_epoch = max(least, math.ceil(n / args.batch))
    step, optimiser = make_step(model, device)
    calibrator = optimisers.Optimiser("adamw", [(model.calibration, args.lr)], decay=0)
    run = run_folder.Run("pec_cdc", args, data, encoder, model, [optimiser, calibrator])
    run.announce(f"{args.variant}: {n:,} images into {args.n_clusters} clusters")

    x = data.all.x if args.freeze else devices.place(data.all.x, device)
    if run.step == 0 and encoder and args.weights == "none" and not args.freeze:
        say("The encoder is untrained. Clusters come out far better after moco.py, or with --weights hub.")
        torch.optim.swa_utils.update_bn([model.strong(neighbours.sample(x, args.batch).to(device))], encoder)
        devices.agree(model)
    features = model.features(x)
    if run.step == 0:
        warm_start(model, features)
    z = model.each(model.whiten, features)
    near = model.neighbours_of(z)
    if args.freeze:
        model.view_features(z, near)
        x = torch.arange(n, device=device)

    def select_and_log(epoch: int) -> None:
        """Phase 1, and a row of metrics. Line 7 scores weak views; our neighbours vote on the plain images."""
        plain = args.freeze or model.selector == "neighbours"
        scored = z if plain else model.each(model.whiten, model.features(x, model.weak))
        choose_pseudo_labels(model, calibrator, scored, near)
        errors = model.each(model.absolute_error, neighbours.sample(features, 5000), args.n_clusters)
        model.typical_error.copy_(errors.median().clamp(min=1e-12))
        row = {"epoch": epoch, **run.means(), **evaluate(model, z, near, data.all.y, epoch)}
        run.log(row, shown=("selected", "neighbour_agreement", "changed", "acc", "ece"))

    if run.step == 0:
        select_and_log(0)
    batches = None
    for s in run.steps(args.epochs * per_epoch, quicker="Try --preset frozen, or fewer --epochs."):
        epoch, within = divmod(s, per_epoch)
        if within == 0 or batches is None:
            pseudo_label = model.pseudo_label.to(x.device)
            kept = (pseudo_label >= 0).nonzero()[:, 0]
            batches = devices.batches(kept, args.batch, (args.seed, epoch), within)
        if len(kept) and (within * args.batch < len(kept) or within < least):  # Phase 2: one pass over the selected
            rows, rate = next(batches), min(1, 3 * (1 - epoch / args.epochs)) if args.anneal else 1
            run.add(step(x[rows], pseudo_label[rows], rate))
        if within == per_epoch - 1:
            run.check_finite()  # the neighbour search cannot take NaN
            if not args.freeze:
                features = model.features(x)
                z = model.each(model.whiten, features)
                near = model.neighbours_of(z)
            select_and_log(epoch + 1)

    write_assignments(model, features, data, run.path)
    reports.write_features(run.path, data, features)


if __name__ == "__main__":
    main()
