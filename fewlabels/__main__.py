"""The steps around training: what to label, how good the answers are, and taking them away.

    fewlabels pick photos/ -n 30 --out picks      # label them in picks/review.html, and train with the command it shows
    fewlabels audit RUN                           # a random sample to check
    fewlabels audit RUN --labels checked.csv      # what can be promised
    fewlabels sort RUN --out sorted
    fewlabels export RUN --out model.onnx
    fewlabels summary runs/*

See docs/commands.md.
"""

import argparse
import importlib
from collections.abc import Sequence

from fewlabels.flags import PRECISIONS, PlainParser, count, fraction, number, side, whole
from fewlabels.messages import command

CLASSIFIER = "promatch"  # what trains on a page's labels, unless the page is from another classifier's run
ANSWERS = "the folder of a finished run, or of --predict"
MOVED = "where the images are now (default: where the run read them)"


def add_pick_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", nargs="+", help="a folder of images, an .npz or .npy file, or a benchmark's name")
    add("-n", type=count, default=30, help="how many (default: 30)")
    add("--out", metavar="DIR", required=True, help="a new folder for to-label.csv and review.html")
    # The scripts define these, and their defaults. They are named again here, where torch is not imported.
    add = parser.add_argument_group("as for training", argument_default=argparse.SUPPRESS).add_argument
    add("--labels", action="append", metavar="FILE.csv", help="the labels that you have so far")
    add("--image-column", metavar="HEADING|N", help="the label file's column of images, if two could be")
    add("--label-column", metavar="HEADING|N", help="likewise, its column of labels")
    add("--data-dir", metavar="DIR", help="where benchmarks are kept")
    add("--image-size", type=side, help="shrink larger images to this")
    add("--encoder", help="dinov2-small, resnet18, or any other that the scripts take")
    add("--weights", metavar="FILE|hub|none", help="the encoder's (default: hub)")
    add("--stem", help="a ResNet's first layer")
    add("--stats", help="the weights' input statistics")
    add("--encoder-size", type=side, help="the side at which the encoder sees the images")
    add("--precision", choices=PRECISIONS, help="the encoder's")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--seed", type=whole, help="decides every random draw")


def add_audit_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    accuracy = number(float, 0.01, 0.9999, "a number from 0.01 to 0.9999")
    add("run", metavar="RUN", help=ANSWERS)
    add("-n", type=count, default=200, help="the size of the sample (default: 200)")
    add("--seed", type=whole, default=0, help="decides the sample")
    add("--labels", metavar="checked.csv", help="your labels for the sample: say what they show")
    add("--accuracy", type=accuracy, default=0.95, help="the accuracy to promise (default: 0.95)")
    add("--out", metavar="DIR", help="the sample's folder (default: RUN/audit)")
    add("--dataset", action="append", metavar="PATH", help=MOVED)


def add_sort_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=ANSWERS)
    add("--out", metavar="DIR", required=True, help="a new folder")
    add("--min-confidence", type=fraction, default=0.8, help="answers below this go under unsure/ (default: 0.8)")
    add("--link", action="store_true", help="make symbolic links, not copies")
    add("--dataset", action="append", metavar="PATH", help=MOVED)


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", metavar="FILE", required=True, help="a new file that ends in .pt2 or .onnx")


def add_summary_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the runs' folders")


COMMANDS = {  # each is the `run` of a module in fewlabels.commands
    "pick": (add_pick_flags, "choose which images to label next"),
    "audit": (add_audit_flags, "draw a random sample to check; with your labels for it, say what can be promised"),
    "sort": (add_sort_flags, "copy the images into a folder for each class or cluster"),
    "export": (add_export_flags, "write the model as one file that works without fewlabels"),
    "summary": (add_summary_flags, "the mean and deviation of the last metrics, over seeds"),
}


def make_parser() -> PlainParser:
    parser = PlainParser(__doc__, prog="fewlabels")
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, (add_flags, purpose) in COMMANDS.items():
        add_flags(commands.add_parser(name, help=purpose, description=purpose))
    return parser


@command
def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.error(f"name a command: {', '.join(COMMANDS)}. --help says more")
    importlib.import_module(f"fewlabels.commands.{args.command}").run(args)  # only now, since torch takes a second


if __name__ == "__main__":
    main()
