"""`export`: a run's model as one file."""

import argparse
import importlib.util
from pathlib import Path
from types import ModuleType

import fewlabels
from fewlabels import checkpoints
from fewlabels.answers import export
from fewlabels.commands import answered
from fewlabels.messages import BadInput, say


def import_script(name: object, folder: Path) -> ModuleType:
    """A run may come from a stranger, so its config can name only a method that lies beside this package."""
    path = Path(fewlabels.__file__).parent.parent / f"{name}.py"
    if not (str(name).isidentifier() and path.is_file()):
        raise BadInput(f"{folder} is from {name}.py, which is not in {path.parent}; see docs/commands.md")
    if b"\ndef load_model(" not in path.read_bytes():
        raise BadInput(f"{folder} is from {name}.py, whose runs give no answers: it has no load_model")
    spec = importlib.util.spec_from_file_location(str(name), path)
    assert spec and spec.loader
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def run(args: argparse.Namespace) -> None:
    folder, out = Path(args.run), Path(args.out)
    export.check_path(out)
    model = import_script(checkpoints.read_config(folder)["script"], folder).load_model(folder)
    if not (folder / "features.npz").exists():
        say(f"warning: {folder} has not finished; this is the model of its last checkpoint")
    about = export.write(model, out, answered.read_cluster_names(folder))
    takes = f"{about['dtype']} {about['input']}, {' × '.join(map(str, about['shape']))}"
    say(f"Wrote {out}. It takes {takes}, and gives {', '.join(about['outputs'])}.")
    say(about["preparation"])
