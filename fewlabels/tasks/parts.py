"""What a script builds its networks on, from new settings or from a stored run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import checkpoints, devices, old_formats, ranks
from fewlabels.answers import doubt
from fewlabels.answers.models import Classifier, Clusterer
from fewlabels.features import pretrained
from fewlabels.features.encoder import Encoder, MakeBackbone
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Trunk, Views
from fewlabels.flags import Parser, Settings
from fewlabels.messages import BadInput
from fewlabels.reading import options
from fewlabels.reading.listing import Listing
from fewlabels.reading.sources import Data, Shape

Complete = Callable[[int, Settings], Settings]  # a script's settings, fitted to the number of images

NORM_SAMPLE, NORM_BATCH, NORM_SHARE = 2048, 256, 0.25  # measuring BatchNorm must not cost a small set a whole pass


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

    def linear_head(self) -> nn.Linear:
        """A classifier's last layer, as it starts. On a table, format 1's had no bias."""
        head = nn.Linear(self.encoder.dim, len(self.classes), bias=not (self.frozen and self.args.first_format == 1))
        if self.encoder.pretrained or self.frozen:
            nn.init.zeros_(head.weight)  # random first guesses would undo what the encoder knows
        return head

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
    distinct: Tensor | None = field(default=None, kw_only=True)  # a table's training rows that are no copies

    def learnt_from(self) -> Tensor:
        """The rows of x that may shape the model."""
        return torch.arange(len(self.x), device=self.x.device)

    def embed(self, encoder: Trunk, x: Tensor, weak: bool = False) -> Tensor:
        """z (N, D) of the plain or the weak views of x."""
        return encoder.embed(x, self.views.weak if weak else self.views.plain, self.device)

    def refresh_norms(self, network: nn.Module) -> None:
        """Measure the statistics of its BatchNorm layers anew, on plain views."""
        rows = self.learnt_from()
        size = min(NORM_SAMPLE, max(NORM_BATCH, int(NORM_SHARE * len(rows))))
        rows = rows[torch.randperm(len(rows), device=rows.device)[:size]]  # files often come class by class
        batches = self.x[rows].tensor_split(max(1, len(rows) // NORM_BATCH))
        torch.optim.swa_utils.update_bn((self.views.plain(batch.to(self.device)) for batch in batches), network)
        ranks.agree(network.eval())

    def describe_encoder(self) -> str:
        if self.frozen is None:
            return self.args.encoder
        return f"{self.args.encoder} (frozen)" if self.frozen.encoder else "a table of embeddings"


def read(
    args: Settings, make_backbone: MakeBackbone, device: torch.device, check: Callable[[Listing], None] | None = None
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
        data = options.read(args, encoder_for=encoder_for if vars(args).get("freeze") else None, check=check)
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


def to_pretrain(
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
