"""Images of which a few have labels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fewlabels import devices, label_split, monitors, ranks
from fewlabels.features import copies, first_guess, pretrained
from fewlabels.features import to_classify as table
from fewlabels.features.encoder import MakeBackbone
from fewlabels.features.projection import Projection
from fewlabels.features.to_classify import Survey
from fewlabels.features.trunk import Trunk, Views
from fewlabels.flags import Parser, Settings, count, switch, whole
from fewlabels.label_split import LabelSplit
from fewlabels.messages import say
from fewlabels.reading.listing import Listing
from fewlabels.reading.sources import Data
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
    add("--first-guess", action=switch, default=False, help="start the head from a fit to the pretrained features")
    add("--eval-every", type=count, help="steps between rows of metrics.csv (default: about a tenth of the run)")


@dataclass
class Classification(Task):
    split: LabelSplit
    survey: Survey | None  # with --first-guess
    drawn_from: LabelSplit  # the split, less the labels that are not trusted and the copies of unlabelled images

    def linear_head(self) -> torch.nn.Linear:
        head = super().linear_head()
        if self.survey:
            head.load_state_dict(self.survey.head)
        return head

    def learnt_from(self) -> Tensor:
        return torch.cat([self.split.labelled, self.split.unlabelled]).to(self.x.device)

    def accuracies(self, encoder: Trunk, head: torch.nn.Module) -> monitors.Row:
        """Top-1 and top-5, on the test and the validation images."""
        row = {}
        for name, rows in (("test", self.split.test), ("val", self.split.val)):
            logits = head(self.embed(encoder, self.x[rows]))
            row[f"{name}_acc"] = monitors.accuracy(logits, self.y[rows])
            row[f"{name}_top5"] = monitors.accuracy(logits, self.y[rows], top=5)
        return row

    def batches(self, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless pairs of a labelled and an unlabelled batch, as rows of x and y, from step `start` on."""
        args, labelled, unlabelled = self.args, self.drawn_from.labelled, self.drawn_from.unlabelled
        if args.balanced:
            labelled = label_split.even_out(labelled, self.data.all.y)
        return zip(
            devices.batches(labelled.to(self.x.device), args.batch, (args.seed, 0), start),
            devices.batches(unlabelled.to(self.x.device), args.unlabelled_batch, (args.seed, 1), start),
            strict=True,
        )


def check_classes(listing: Listing) -> None:
    """Refuse what cannot be trained on, before hours go into reading it."""
    label_split.check_classes(len(listing.classes_in(held_out=False)), len(listing.ordered_classes()))


def split_for(args: Settings, data: Data) -> LabelSplit:
    if args.split:
        args.note_unused(("n_labels", "n_val"), "--split names the images")
        own = Path(args.resume or "") / "split.csv"  # the other run may be gone by now
        return label_split.read(own if args.resume and own.exists() else Path(args.split), data)
    usual = None if args.labels else USUAL_LABELS.get(benchmark(vars(args)) or "")
    n_val = args.n_val
    if n_val is None and args.first_guess:
        n_val = 0  # its accuracy is estimated by leaving labels out in turn, so none need be set aside
    return label_split.draw(data, args.n_labels or usual, n_val, args.seed)


def eval_interval(args: Settings, split: LabelSplit) -> int:
    """A short trial must not spend its time on scoring: between two rows, at least as many images are trained on."""
    usual = min(LONGEST_EVAL_INTERVAL, math.ceil(args.steps / ROWS_OF_METRICS))
    return max(usual, (len(split.test) + len(split.val)) // (args.batch + args.unlabelled_batch))


def study(
    args: Settings, features: Tensor, emphasis: Tensor | None, data: Data, split: LabelSplit
) -> tuple[Projection, Survey | None, Tensor]:
    """From the training images' features: their space, the survey if one is wanted, and the distinct rows."""
    labels = torch.full_like(data.train.y, -1)
    labels[split.labelled] = data.train.y[split.labelled]
    usable = torch.ones_like(labels, dtype=torch.bool).index_fill(0, split.val, False).nonzero()[:, 0]
    original = torch.full_like(labels, -1)
    original[usable] = usable[copies.originals(features[usable] if len(split.val) else features, emphasis)]
    distinct = original[usable].unique()
    space = table.fit_space(features, emphasis, distinct)
    if args.first_guess:
        return space, table.survey(space, features, labels, original, len(data.classes)), distinct
    space.mean.copy_(first_guess.middle(features, labels))
    return space, None, distinct


def to_classify(
    args: Settings,
    make_backbone: MakeBackbone,
    views: Views | Callable[[Settings], Views],
    device: torch.device,
    complete: Callable[[float, Settings], Settings] | None = None,
) -> Classification:
    """Images with a few labels. `complete` fits a new run's settings to the mean number of labels a class. `views`, or
    a function of those settings that makes them, are for pixels: a table has its own."""
    ranks.check_batches(args.batch, args.unlabelled_batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device, check=check_classes)
    split = drawn_from = split_for(args, data)
    if complete and not args.resume:
        args = complete(len(split.labelled) / len(data.classes), args)
        ranks.check_batches(args.batch, args.unlabelled_batch)
    views = views if isinstance(views, Views) else views(args)
    eval_every = args.eval_every or eval_interval(args, split)
    sizes = {"n_labels": len(split.labelled), "n_val": len(split.val), "n_unlabelled": len(split.unlabelled)}
    args = args.completed(**sizes, n_images=len(data.all.y), eval_every=eval_every)

    space, survey, distinct = stored_space(checkpoint, device), None, torch.arange(len(data.train.y))
    if (args.freeze or args.first_guess) and not (space and args.first_format == 1):
        if args.freeze:
            features, emphasis = data.train.x, data.emphasis
        else:
            first = encoder
            if checkpoint:  # the stored encoder has learnt the labels, wrong ones too
                devices.seed(device, args.seed)
                first = pretrained.encoder_for(args, data.shape, make_backbone).run_on(device, args.precision)
            assert first is not None
            features, emphasis = ranks.shared(first.embed, data.train.x).cpu(), first.emphasis
        fitted, survey, distinct = ranks.from_rank_zero(lambda: study(args, features, emphasis, data, split))
        space = space or fitted.to(device)
        unlabelled = split.unlabelled[torch.isin(split.unlabelled, distinct)]
        drawn_from = replace(split, unlabelled=unlabelled if len(unlabelled) else split.unlabelled)
    if survey:
        drawn_from = replace(drawn_from, labelled=split.labelled[survey.labels[split.labelled] >= 0])
        if survey.suspect.any():
            dropped = len(split.labelled) - len(drawn_from.labelled)
            found = f"{int(survey.suspect.sum()):,} of the labels look wrong, and {dropped:,} are not learnt from"
            say(f"{found}: see `suspect` in predictions.csv.")

    if args.freeze:
        assert space is not None
        k = table.WEAK_NEIGHBOURS if args.first_format == 1 else table.view_neighbours(len(distinct), len(data.classes))
        views = table.views(space, data.all.x, devices.infer(space, data.all.x, device), distinct, k)
        x = torch.arange(len(data.all.y), device=device)
    else:
        x = devices.place(data.all.x, device)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Classification(
        *parts,
        data,
        x,
        data.all.y.to(x.device),
        views,
        split,
        survey,
        drawn_from,
        distinct=distinct if args.freeze else None,
    )
