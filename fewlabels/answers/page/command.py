"""The command that the page shows once its labels are saved."""

import os
import shlex
import subprocess
from pathlib import Path

from fewlabels.__main__ import CLASSIFIER
from fewlabels.csv_files import printable
from fewlabels.flags import Settings, spelt
from fewlabels.run_folder import PATHS, absolute

LABELS, CHECKED = "labels.csv", "checked.csv"  # what Save gives: on a run's page, and on an audit's
# Typed once, these hold for the next round too, which then finds the features in the cache.
CARRIED = ("data_dir", "image_size", "encoder", "weights", "stem", "stats", "encoder_size", "precision", "freeze")
SHARED_PRESETS = ("frozen", "fine-tune")


def command_line(*words: object) -> str:
    """These words as one line, quoted for this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return printable(join([str(word) for word in words]))


def flag(name: str, value: object) -> list[object]:
    if isinstance(value, bool):
        return [spelt(name if value else f"no_{name}")]
    value = absolute(name, value) if name in PATHS else value
    if isinstance(value, list):
        return [word for each in value for word in (spelt(name), each)]
    return [spelt(name), value]


def next_command(args: Settings, classifier: str | None = None) -> str:
    """Train on the data of `args` with the saved labels. `classifier` is the script, if these are a classifier's."""
    script = classifier or CLASSIFIER
    words: list[object] = [f"{script}.py"] if Path(f"{script}.py").is_file() else ["-m", script]
    words += [*flag("dataset", args.dataset), "--labels", LABELS]
    if "preset" in args.typed and (classifier or args.preset in SHARED_PRESETS):
        words += flag("preset", args.preset)
    for name in CARRIED:
        if name in args.typed:
            words += flag(name, vars(args)[name])
    return command_line("python", *words)
