"""`pick`: which images to label next."""

import argparse
from pathlib import Path

import wrn
from fewlabels import devices, tasks
from fewlabels.answers import folders, page, picks
from fewlabels.answers.page.command import flag
from fewlabels.csv_files import write_csv
from fewlabels.flags import Parser, Settings
from fewlabels.messages import BadInput, say

TO_LABEL = "to-label.csv"
# As the scripts' frozen presets have it, so that training finds the features in the cache.
FROZEN = {"encoder": "dinov2-small", "weights": "hub", "freeze": True}


def settings(args: argparse.Namespace) -> Settings:
    """The scripts' own flags check what was typed, and supply the rest."""
    parser = Parser(None, ())
    tasks.add_flags(parser, str(FROZEN["encoder"]))
    typed = {name: value for name, value in vars(args).items() if name not in ("command", "n")}
    words = [str(word) for name, value in typed.items() for word in flag(name, value)]
    return parser.resolve(FROZEN, typed=parser.typed(words))


def run(args: argparse.Namespace) -> None:
    out = Path(args.out)
    folders.check_unused(out)
    asked = settings(args)
    _, data, _, _ = tasks.read(asked, wrn.backbone, devices.start(asked.device))
    if (data.train.y >= 0).all():
        if asked.labels:
            raise BadInput("--labels covers every training image, so there is nothing to pick")
        say("Every training image has a label. Picking as if it had none.")
        data.all.y[: len(data.train.y)] = -1  # train.y is a slice of it
    n_unlabelled = int((data.train.y < 0).sum())
    rows = picks.choose(data.train.x, data.emphasis, data.train.y, min(args.n, n_unlabelled), asked.seed).tolist()
    if len(rows) < args.n:
        say(f"Only {len(rows):,} different images have no label.")

    folders.mark(out)
    write_csv(out / TO_LABEL, ["image", "label"], [(data.all.names[row], "") for row in rows])
    page.write(out, data, {}, classes=data.classes, next_command=page.next_command(asked), to_label=rows)
    say(f"Picked {len(rows):,} images. Label them in {out / page.NAME}, or in {out / TO_LABEL}.")
