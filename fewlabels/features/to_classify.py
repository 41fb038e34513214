"""Features as data to classify: the space that a method sees them in, the head that it starts from, and their views.

A view takes row numbers. Another view of an image is one of its nearest neighbours, which costs nothing to embed.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabels.answers import held_out
from fewlabels.features import first_guess, neighbours
from fewlabels.features.first_guess import Graph
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views

DIRECTIONS = 256
UNLABELLED_SAMPLE, LABELLED_SAMPLE, SAMPLE_A_CLASS = 4000, 8000, 10  # the first guess learns from so many images
SUSPECT_CHANCES = (0.2, 0.5)  # wrong labels blur the classes, so a first, eager look clears the view for the verdict
WEAK_NEIGHBOURS, IMAGES_A_NEIGHBOUR, STRONG_DROPOUT = 5, 15, 0.2


class Survey(NamedTuple):
    """What the labels and the features say before any training. It is on the CPU, and about the training images."""

    head: dict[str, Tensor]  # the first guess, as a linear layer on z
    rows: Tensor  # (M,) the distinct images that it learnt from
    graph: Graph  # of those
    labels: Tensor  # (N,) the labels that are trusted, or -1
    held_out: Tensor  # (N,) each label's guess by a fit that did not see it or a copy of it, or -1
    suspect: Tensor  # (N,) labels that are probably wrong


def fit_space(features: Tensor, emphasis: Tensor | None, distinct: Tensor) -> Projection:
    """The principal directions of the distinct images."""
    space = Projection(features.shape[1], DIRECTIONS)
    space.fit(features[neighbours.sample(distinct)], emphasis)
    return space


def sample_to_learn_from(labels: Tensor, original: Tensor) -> tuple[Tensor, Tensor]:
    """One of each set of copies, a labelled one if there is one (N,); and a bounded sample of those, as rows."""
    is_first = (neighbours.places(original + 1, (labels >= 0).float()) == 0) & (original >= 0)
    known, unknown = ((is_first & wanted).nonzero()[:, 0] for wanted in (labels >= 0, labels < 0))
    n_classes = len(labels[known].unique())
    chance = torch.rand(len(known), generator=torch.Generator().manual_seed(0))
    in_turn = neighbours.places(labels[known], chance).argsort(stable=True)  # so that small classes keep all theirs
    known = known[in_turn[: max(LABELLED_SAMPLE, SAMPLE_A_CLASS * n_classes)]]
    unknown = neighbours.sample(unknown, max(UNLABELLED_SAMPLE, SAMPLE_A_CLASS * n_classes))
    return is_first, torch.cat([known, unknown]).sort().values


def survey(space: Projection, features: Tensor, labels: Tensor, original: Tensor, n_classes: int) -> Survey:
    """Leave the labels out in turn to find the wrong ones, fit the first guess to the others, and centre `space` as
    that guess needs it. `original` (N,) says which images are copies, and is -1 for those that must not be used."""
    is_first, rows = sample_to_learn_from(labels, original)
    if len(labels[rows].unique()) < len(labels.unique()):  # a class of nothing but copies of other classes' images
        rows = torch.cat([rows, (labels >= 0).nonzero()[:, 0]]).unique()
    u = space.components(features[rows])
    graph = Graph.of(u)

    known = (labels >= 0).nonzero()[:, 0]
    known_u, y = space.components(features[known]), labels[known]

    def fit_and_judge(trusted: Tensor) -> tuple[first_guess.Guess, Tensor]:
        """The guess from these labels, and each given label's logits (L, C) from a fit that did not see it."""
        guess = first_guess.fit(u, graph, trusted[rows], n_classes)
        logits = guess.logits(known_u)  # held out already, for a label that this fit did not use
        was_used = torch.isin(known, rows) & (trusted[known] >= 0)
        logits[was_used] = first_guess.leave_out(u, graph, trusted[rows], n_classes)
        return guess, logits

    suspect, trusted, used = torch.zeros_like(is_first), labels, labels
    guess, logits = fit_and_judge(used)
    for least_chance in SUSPECT_CHANCES:
        if not torch.equal(used, trusted):
            used = trusted
            guess, logits = fit_and_judge(used)
        judged = ~logits[:, 0].isnan()
        # People label rare classes more often than they occur, so a label of one is no surprise.
        shares = guess.logits(u).softmax(1).mean(0) + 1 / len(u)
        among_labelled = logits + (y.bincount(minlength=n_classes).clamp(min=1) / shares).log()
        suspect[known[judged]] = held_out.suspects(among_labelled[judged], y[judged], least_chance)
        trusted = labels.index_fill(0, known[~held_out.trusted(y, suspect[known])], -1)
    if not torch.equal(used, trusted):
        guess = first_guess.fit(u, graph, trusted[rows], n_classes)

    held, counted = torch.full_like(labels, -1), judged & is_first[known]
    held[known[counted]] = logits[counted].argmax(1)
    space.mean.copy_(first_guess.middle(features[rows], trusted[rows]))
    return Survey({"weight": guess.weight / space.dim**0.5, "bias": guess.bias}, rows, graph, trusted, held, suspect)


def view_neighbours(n_images: int, n_classes: int) -> int:
    """How many neighbours serve as an image's views. In a small folder, further ones are often of another class."""
    return min(WEAK_NEIGHBOURS, n_images // (n_classes * IMAGES_A_NEIGHBOUR))


def views(space: Projection, features: Tensor, z: Tensor, rows: Tensor, k: int) -> Views:
    """Views of z (N, P), each image's being itself and its k nearest among `rows`."""
    u = torch.cat([space.components(part.to(z.device)) for part in features[rows].split(4096)])
    rows = rows.to(z.device)
    near = torch.arange(len(z), device=z.device)[:, None].repeat(1, 1 + min(k, len(rows) - 1))
    near[rows, 1:] = rows[neighbours.nearest_others(first_guess.for_neighbours(u), k)]
    weak = partial(neighbours.random_neighbour, z, near)

    def plain(rows: Tensor) -> Tensor:
        return z[rows]

    return Views(weak, lambda rows: F.dropout(weak(rows), STRONG_DROPOUT), plain, plain)
