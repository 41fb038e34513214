"""From settings to what a script trains: an encoder, a tensor x, and views of it.

A frozen encoder is a kind of data. Then x holds row numbers, the views give rows of its features, and the script's
encoder has no weights, so a script never needs to ask which kind it has.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import checkpoints, devices, label_split, old_formats, ranks
from fewlabels.answers import doubt
from fewlabels.answers.models import Classifier, Clusterer
from fewlabels.features import neighbours, partition, pretrained, table
from fewlabels.features.encoder import Encoder, MakeBackbone
from fewlabels.features.projection import Projection
from fewlabels.features.table import Views
from fewlabels.features.trunk import Trunk
from fewlabels.flags import Parser, Preset, Settings, count, number, switch, whole
from fewlabels.label_split import LabelSplit
from fewlabels.messages import BadInput, say
from fewlabels.reading import options, sources
from fewlabels.reading.sources import Data, Shape

Complete = Callable[[int, Settings], Settings]  # a script's settings, fitted to the number of images

MOST_CLUSTERS = 2000
ROWS_OF_METRICS, LONGEST_EVAL_INTERVAL = 10, 4096
PROJECTION_SAMPLE = 10_000  # images to which a trained encoder's projection is fitted
USUAL_LABELS = {"digits": 40, "cifar10": 4000, "svhn": 1000, "eurosat": 100, "cifar100": 10000, "cifar20": 10000}
USUAL_LABELS |= {"mini-imagenet": 4000, "imagenet100": 4000}


# ---------------------------------------------------------------- flags


def add_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    """The data's flags and the encoder's."""
    options.add_flags(parser)
    pretrained.add_flags(parser, encoder, *weights_aliases)
    add = parser.add_argument_group("views").add_argument
    add("--flip", action=switch, default=True, help="mirror images at random (not for digits, text or signs)")


def add_answering_flags(parser: Parser, title: str) -> Any:
    add = parser.add_argument_group(title).add_argument
    add("--predict", metavar="DIR", help="answer for --dataset (default: the run's own) with this run's model")
    add("--freeze", action=switch, default=False, help="embed each image once, and train no encoder")
    return add


def add_classifying_flags(parser: Parser, encoder: str) -> None:
    add_flags(parser, encoder)
    add = add_answering_flags(parser, "classifying")
    add("--n-labels", type=count, help="labels to train on, drawn equally from the classes (your own data: all)")
    add("--n-val", type=whole, help="labelled images to hold out for validation")
    add("--split", metavar="FILE", help="another run's split.csv: use the same labelled and validation images")
    add("--balanced", action=switch, default=False, help="draw labelled batches equally from uneven classes")
    add("--eval-every", type=count, help="steps between rows of metrics.csv (default: about a tenth of the run)")


def add_clustering_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    add_flags(parser, encoder, *weights_aliases)
    add = add_answering_flags(parser, "clustering")
    clusters = number(int, 2, MOST_CLUSTERS, f"2 to {MOST_CLUSTERS:,}")
    add("--n-clusters", type=clusters, help="C (default: the number of classes, if known)")
    add("--pca", type=whole, default=0, help="give the heads so many whitened principal directions; 0 for the features")
    add("--neighbours", type=count, default=15, help="k of the neighbour graph, at most")


def facts(typed: Preset) -> dict[str, Any]:
    """The settings that follow from the data set, whatever the preset."""
    dataset = typed.get("dataset", "digits")
    return {"flip": sources.may_flip(dataset)}


def benchmark(typed: Preset) -> str | None:
    """The name of the benchmark, if the data is one."""
    dataset = typed.get("dataset", "digits")
    return dataset if sources.is_benchmark(dataset) else None


def usual_preset(typed: Preset, papers: Preset, scratch: str) -> str:
    """The preset that suits the data: a benchmark's in `papers`, "digits", "frozen", "fine-tune" or `scratch`."""
    kind = sources.kind(typed.get("dataset", "digits"))
    if kind == "table":
        return "frozen"
    usual = papers.get(benchmark(typed) or "", "digits" if kind == "glyphs" else "frozen")
    if usual != "frozen" and not typed.get("freeze"):
        return usual
    if typed.get("weights") == "none":
        return scratch
    return "frozen" if typed.get("freeze", True) else "fine-tune"


# ---------------------------------------------------------------- what a script gets


@dataclass
class Parts:
    """What a script builds its networks on, in a new run and in a stored one."""

    args: Settings  # complete, with the settings that follow from the data
    device: torch.device
    encoder: Trunk  # for the script to train
    frozen: Trunk | None  # what made the table, if the script trains on one
    shape: Shape
    classes: list[str]
    checkpoint: dict[str, Any] | None

    def restored(self, method: devices.Module) -> devices.Module:
        """The script's networks on the device, with the stored weights if there are any."""
        if self.checkpoint:
            checkpoints.restore(method, self.checkpoint["model"])
        return devices.to_device(method, self.device)

    def fitted(self) -> dict[str, dict[str, Tensor]]:
        parts = self.checkpoint["fitted"] if self.checkpoint else {}
        return {part: {name: t.to(self.device) for name, t in tensors.items()} for part, tensors in parts.items()}

    def classifier(self, encoder: Trunk, head: nn.Module) -> Classifier:
        """The model that answers with this encoder and head. It shares their weights, so it learns as they do."""
        model = Classifier(self.frozen or encoder, head, self.shape, self.classes)
        doubt.restore(model, self.fitted())
        return model.eval()

    def clusterer(self, head: nn.Module, calibrator: nn.Module | None, students: nn.Module | None = None) -> Clusterer:
        """Likewise. Only a run of format 1 needs the `students`."""
        model = Clusterer(self.frozen or self.encoder, head, self.shape, self.args.n_clusters, calibrator)
        if self.args.first_format == 1:
            typical = self.fitted().get("novelty", {"typical": torch.ones((), device=self.device)})["typical"]
            model.calibrator, model.novelty = None, old_formats.ErrorNovelty(model.trunk.space, students, typical)
        else:
            doubt.restore(model, self.fitted())
        return model.eval()


@dataclass
class Task(Parts):
    data: Data
    x: Tensor  # on the device, if it fits there
    y: Tensor  # beside x. -1 for no label
    views: Views

    def embed(self, encoder: Trunk, x: Tensor, weak: bool = False) -> Tensor:
        """z (N, D) of the plain or the weak views of x."""
        return encoder.embed(x, self.views.weak if weak else self.views.plain, self.device)

    def describe_encoder(self) -> str:
        if self.frozen is None:
            return self.args.encoder
        return f"{self.args.encoder} (frozen)" if self.frozen.encoder else "a table of embeddings"


@dataclass
class Classification(Task):
    split: LabelSplit

    def batches(self, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless pairs of a labelled and an unlabelled batch, as rows of x and y, from step `start` on."""
        args, labelled = self.args, self.split.labelled
        if args.balanced:
            labelled = label_split.even_out(labelled, self.data.all.y)
        return zip(
            devices.batches(labelled.to(self.x.device), args.batch, (args.seed, 0), start),
            devices.batches(self.split.unlabelled.to(self.x.device), args.unlabelled_batch, (args.seed, 1), start),
            strict=True,
        )


@dataclass
class Clustering(Task):
    fixed_graph: Tensor | None  # a table's neighbours never change

    def neighbours(self, z: Tensor) -> Tensor:
        """Each image's nearest others (N, k), as rows of x."""
        if self.fixed_graph is not None:
            return self.fixed_graph
        return partition.neighbour_graph(z, self.args.n_clusters, self.args.neighbours)

    def first_partition(self, z: Tensor) -> Tensor:
        """A cluster for each image (N,), as --start says."""
        return partition.first_partition(z, self.args.n_clusters, self.args.start, self.args.neighbours)


# ---------------------------------------------------------------- making it


def read(
    args: Settings, make_backbone: MakeBackbone, device: torch.device
) -> tuple[Settings, Data, Encoder | None, dict[str, Any] | None]:
    """The settings with what the data adds, the data, its encoder, and the checkpoint of a resumed run."""
    has_checkpoint = args.resume and (Path(args.resume) / "checkpoint.pt").exists()  # if not, it starts again
    checkpoint = checkpoints.read_checkpoint(args.resume, args.script) if has_checkpoint else None

    @functools.cache
    def encoder_for(shape: Shape) -> Encoder:
        devices.seed(device, args.seed)
        if checkpoint:
            return pretrained.from_checkpoint(checkpoint, shape, make_backbone).run_on(device, args.precision)
        return pretrained.encoder_for(args, shape, make_backbone).run_on(device, args.precision)

    def read_once() -> tuple[Data, Encoder | None]:
        data = options.read(args, encoder_for=encoder_for if vars(args).get("freeze") else None)
        return data, encoder_for(data.shape) if len(data.shape) > 1 else None

    devices.seed(device, args.seed)
    data, encoder = ranks.first_one_then_all(read_once)
    if args.resume and args.fingerprint != data.fingerprint:
        raise BadInput(f"--dataset {args.dataset} has other images or labels than the run in {args.resume} had")
    args = args.completed(first_format=vars(args).get("first_format", checkpoints.FORMAT))
    if encoder is None:
        args.note_unused((*pretrained.FLAGS, "image_size", "freeze"), "a table of embeddings has no encoder")
        args = args.completed(freeze=True)
    else:
        args = args.completed(encoder=encoder.spec["name"])
    if vars(args).get("freeze"):
        args.note_unused(("flip", "encoder_lr", "augment", "min_area"), "frozen features are computed once")
    return args, data, encoder, checkpoint


def stored_space(checkpoint: dict[str, Any] | None, device: torch.device) -> Projection | None:
    if not checkpoint or not checkpoint["space"]:
        return None
    space = Projection(*checkpoint["space"]["directions"].shape)
    checkpoints.restore(space, checkpoint["space"])
    return space.to(device)


def trunks(args: Settings, encoder: Encoder | None, space: Projection | None) -> tuple[Trunk, Trunk | None]:
    """The encoder for the script to train, and the frozen one if there is one."""
    sized = space or encoder
    assert sized is not None
    whole = Trunk(encoder, space, sized.dim, pretrained=args.weights != "none")
    if vars(args).get("freeze"):
        return Trunk(None, None, whole.dim), whole.requires_grad_(False).eval()
    return whole, None


def stored(
    folder: str | Path, script: str, parser: Parser, make_backbone: MakeBackbone, device: str | torch.device
) -> Parts:
    """The parts of a stored run, from its checkpoint alone."""
    checkpoint, device = checkpoints.read_checkpoint(folder, script), torch.device(device)
    args = parser.restore(checkpoint["config"])
    shape = Shape.restore(checkpoint["shape"], checkpoint["reading"])
    encoder = None
    if checkpoint["encoder"]:
        encoder = pretrained.from_checkpoint(checkpoint, shape, make_backbone).run_on(device, args.precision)
    trained, frozen = trunks(args, encoder, stored_space(checkpoint, device))
    return Parts(args, device, trained, frozen, shape, checkpoint["classes"], checkpoint)


def pretraining(
    args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device, complete: Complete
) -> Task:
    """Images to learn from without labels: the training ones, which lead x."""
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    if encoder is None:
        raise BadInput(f"{args.dataset} is a table of embeddings, and training an encoder takes images")
    args = complete(len(data.train.y), args)
    x = devices.place(data.all.x, device)
    parts = args, device, *trunks(args, encoder, None), data.shape, data.classes, checkpoint
    return Task(*parts, data, x, data.all.y.to(x.device), views)


def classification(args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device) -> Classification:
    """Images with a few labels. `views` are for pixels: a table has its own."""
    ranks.check_batches(args.batch, args.unlabelled_batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    if args.split:
        args.note_unused(("n_labels", "n_val"), "--split names the images")
        split = label_split.read(Path(args.split), data)
    else:
        usual = None if args.labels else USUAL_LABELS.get(benchmark(vars(args)) or "")
        split = label_split.draw(data, args.n_labels or usual, args.n_val, args.seed)
    # A short trial must not spend its time on scoring: between two rows, at least as many images are trained on.
    interval = min(LONGEST_EVAL_INTERVAL, math.ceil(args.steps / ROWS_OF_METRICS))
    interval = max(interval, (len(split.test) + len(split.val)) // (args.batch + args.unlabelled_batch))
    args = args.completed(n_labels=len(split.labelled), n_val=len(split.val), eval_every=args.eval_every or interval)

    space = stored_space(checkpoint, device)
    if args.freeze:
        features, n_train = data.all.x, len(data.train.y)
        if space is None:
            space = Projection(features.shape[1]).to(device)
            table.fit_to_classify(space, features[:n_train], data.emphasis, split.labelled, data.all.y[split.labelled])
            ranks.agree(space)
        views = table.views_to_classify(devices.infer(space, features, device), n_train)
        x = torch.arange(len(features), device=device)
    else:
        x = devices.place(data.all.x, device)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Classification(*parts, data, x, data.all.y.to(x.device), views, split)


def clustering(
    args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device, complete: Complete
) -> Clustering:
    """All the images, for grouping. `views` are for pixels: a table has its own."""
    ranks.check_batches(args.batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    n, n_clusters = len(data.all.y), args.n_clusters or len(data.classes)
    if not 2 <= n_clusters <= MOST_CLUSTERS:
        raise BadInput(f"say how many groups to look for, from 2 to {MOST_CLUSTERS:,}, with --n-clusters N")
    if n_clusters > n:
        raise BadInput(f"--n-clusters {n_clusters} is more than the {n} images")
    args = complete(n, args.completed(n_clusters=n_clusters, n_images=n))

    space, graph = stored_space(checkpoint, device), None
    if args.freeze:
        features = data.all.x
        if space is None:
            space = Projection(features.shape[1], args.pca or features.shape[1]).to(device)
            table.fit_to_cluster(space, features, data.emphasis)
            ranks.agree(space)
        z = devices.infer(space, features, device)
        graph = partition.neighbour_graph(z, n_clusters, args.neighbours)
        views, x = table.views_to_cluster(z, graph), torch.arange(n, device=device)
    else:
        assert encoder is not None
        x = devices.place(data.all.x, device)
        if not checkpoint and args.weights == "none":
            say("The encoder is untrained. Clusters come out far better after pretraining, or with --weights hub.")
            torch.optim.swa_utils.update_bn([views.strong(neighbours.sample(x, args.batch).to(device))], encoder)
            ranks.agree(encoder)
        if args.pca and space is None:
            space = Projection(encoder.dim, args.pca).to(device)
            features = ranks.shared(encoder.embed, neighbours.sample(x, PROJECTION_SAMPLE))
            table.fit_to_cluster(space, features, encoder.emphasis)
            ranks.agree(space)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Clustering(*parts, data, x, data.all.y.to(x.device), views, graph)
