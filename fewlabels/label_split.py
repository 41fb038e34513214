"""Which labels a semi-supervised run may see. The split follows from the seed alone, so all ranks have the same."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fewlabels.csv_files import printable, read_table, write_csv
from fewlabels.features import neighbours
from fewlabels.messages import BadInput, some
from fewlabels.reading.sources import Data

MOST_CLASSES = 2000  # the prediction queues grow with the square of this


@dataclass
class LabelSplit:
    """Rows of `Data.all`."""

    labelled: Tensor
    unlabelled: Tensor
    val: Tensor
    test: Tensor  # the labelled test images; without any, the training images whose labels are hidden

    def __str__(self) -> str:
        return f"{len(self.labelled):,} labelled and {len(self.unlabelled):,} unlabelled images"

    def write(self, path: Path, data: Data) -> None:
        roles = dict.fromkeys(range(len(data.train.y)), "unlabelled")
        roles |= dict.fromkeys(self.labelled.tolist(), "labelled") | dict.fromkeys(self.val.tolist(), "val")
        write_csv(path, ["image", "role"], [(name, roles.get(i, "test")) for i, name in enumerate(data.all.names)])


def check_classes(n_labelled_classes: int, n_classes: int) -> None:
    if n_labelled_classes < 2:
        advice = "sort some images into class folders, pass --labels FILE.csv, or cluster them"
        raise BadInput(f"training needs labels of two classes or more, and there are {n_labelled_classes}: {advice}")
    if n_classes > MOST_CLASSES:
        raise BadInput(f"there are {n_classes:,} classes; the most is {MOST_CLASSES:,}")


def unseen(data: Data, rows: Tensor, labelled: Tensor) -> Tensor:
    """Those of `rows` that can be scored: a copy of a labelled image would flatter the model."""
    if data.originals is None:
        return rows
    return rows[~torch.isin(data.originals[rows], data.originals[labelled])]


def around(data: Data, labelled: Tensor, val: Tensor) -> LabelSplit:
    """The split with these labelled and validation images."""
    n_train = len(data.train.y)
    free = torch.ones(n_train, dtype=torch.bool).index_fill(0, val, False)
    hidden = (free & (data.train.y >= 0)).index_fill(0, labelled, False).nonzero()[:, 0]
    if free.sum() >= 2 * len(labelled):  # else the few unlabelled would fill every batch, so the labelled join them
        free[labelled] = False
    test = n_train + (data.test.y >= 0).nonzero()[:, 0]
    return LabelSplit(labelled, free.nonzero()[:, 0], val, test if len(test) else unseen(data, hidden, labelled))


def read(path: Path, data: Data) -> LabelSplit:
    """The split that another run wrote. `path` is its split.csv, or its folder."""
    path = path / "split.csv" if path.is_dir() else path
    header, *table = read_table(path) or [[]]
    if [cell.lower() for cell in header[:2]] != ["image", "role"]:
        raise BadInput(f"{path} is not a split.csv: its columns must be image,role")
    roles = {row[0]: row[1].lower() if len(row) > 1 else "" for row in table}
    if unknown := sorted(set(roles.values()) - {"labelled", "unlabelled", "val", "test"}):
        raise BadInput(f"{path} has the role {some(unknown)}; the roles are labelled, unlabelled, val and test")
    known = (data.train.y >= 0).tolist()
    row_of = {printable(name): row for row, name in enumerate(data.train.names) if known[row]}
    if missing := [name for name, role in roles.items() if role in ("labelled", "val") and name not in row_of]:
        raise BadInput(f"{path} names {some(missing)}, which this data does not have as labelled training images")
    labelled, val = (
        torch.tensor([row_of[name] for name, role in roles.items() if role == wanted], dtype=torch.long)
        for wanted in ("labelled", "val")
    )
    check_classes(len(data.all.y[labelled].unique()), len(data.classes))
    return around(data, labelled, val)


def draw(data: Data, n_labels: int | None, n_val: int | None, seed: int) -> LabelSplit:
    """Hold out `n_val` labels, then draw `n_labels` (default: all the rest) as equally from the classes as they allow.

    By default a fifth is held out when nothing else could measure the accuracy and a class has 20 labels on average.
    """
    y, n_train = data.all.y, len(data.train.y)
    rows = torch.randperm(n_train, generator=torch.Generator().manual_seed(seed))
    rows = rows[y[rows] >= 0]
    sizes, test = y[rows].bincount(), n_train + (data.test.y >= 0).nonzero()[:, 0]
    n_classes = int((sizes > 0).sum())
    check_classes(n_classes, len(data.classes))
    if n_val is None:
        n_val = len(rows) // 5 if n_labels is None and not len(test) and len(rows) >= 20 * n_classes else 0
    n_labels = n_labels or max(len(rows) - n_val, n_classes)
    if n_labels < n_classes:
        raise BadInput(f"--n-labels {n_labels} is fewer than the {n_classes} classes")
    if n_labels + n_val > len(rows):
        wanted = f"--n-labels {n_labels}" + f" with --n-val {n_val}" * (n_val > 0)
        raise BadInput(f"{wanted} is more than the {len(rows):,} labelled training images")

    rows = rows[y[rows].argsort(stable=True)]
    turn = neighbours.places(y[rows], torch.zeros(len(rows)))  # 0 for a class's first image, 1 for its next
    # Validation takes the same share of every class, from its end, and never its first image.
    from_end = torch.where(turn > 0, (turn + 0.5) / sizes[y[rows]], 0).argsort(descending=True, stable=True)
    val, rest = rows[from_end[:n_val]], from_end[n_val:].sort().values
    rest = rows[rest[turn[rest].argsort(stable=True)]]
    return around(data, rest[:n_labels], val)


def even_out(rows: Tensor, y: Tensor) -> Tensor:
    """Repeat the rows of the smaller classes until all classes have about as many."""
    sizes = y[rows].bincount()
    return rows.repeat_interleave((sizes.max() / sizes[y[rows]]).round().long())
