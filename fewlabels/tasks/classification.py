"""Images of which a few have labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fewlabels import devices, label_split, ranks
from fewlabels.features import table
from fewlabels.features.encoder import MakeBackbone
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views
from fewlabels.flags import Parser, Settings, count, switch, whole
from fewlabels.label_split import LabelSplit
from fewlabels.tasks.parts import Task, read, stored_space, trunks
from fewlabels.tasks.settings import add_answering_flags, add_flags, benchmark

ROWS_OF_METRICS, LONGEST_EVAL_INTERVAL = 10, 4096
USUAL_LABELS = {"digits": 40, "cifar10": 4000, "svhn": 1000, "eurosat": 100, "cifar100": 10000, "cifar20": 10000}
USUAL_LABELS |= {"mini-imagenet": 4000, "imagenet100": 4000}


def add_classifying_flags(parser: Parser, encoder: str) -> None:
    add_flags(parser, encoder)
    add = add_answering_flags(parser, "classifying")
    add("--n-labels", type=count, help="labels to train on, drawn equally from the classes (your own data: all)")
    add("--n-val", type=whole, help="labelled images to hold out for validation")
    add("--split", metavar="FILE", help="another run's split.csv: use the same labelled and validation images")
    add("--balanced", action=switch, default=False, help="draw labelled batches equally from uneven classes")
    add("--eval-every", type=count, help="steps between rows of metrics.csv (default: about a tenth of the run)")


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


def to_classify(args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device) -> Classification:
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
