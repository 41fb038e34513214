"""A model as one file that works without this package: torch's .pt2, or ONNX."""

import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewlabels.answers.models import Classifier, Clusterer, Model
from fewlabels.csv_files import atomic
from fewlabels.messages import BadInput

ABOUT = "about.json"  # the name of the description inside the file
EXAMPLE_BATCH = 2  # torch would take a batch of 1 for a constant
OPSET = 18  # the first whose Resize can antialias


def check_path(path: Path) -> None:
    if path.suffix not in (".pt2", ".onnx"):
        raise BadInput(f"--out {path} must end in .pt2 or .onnx")
    if path.exists():
        raise BadInput(f"--out {path} exists: choose another name")
    if path.suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise BadInput("writing ONNX needs two more packages: pip install onnx onnxscript")


def describe(model: Model, example: Tensor, cluster_names: Mapping[str, str]) -> dict[str, Any]:
    """All that somebody needs to know to use the file."""
    about = {
        "input": "images" if model.trunk.encoder else "embeddings",
        "dtype": str(example.dtype).removeprefix("torch."),
        "shape": ["batch", *model.shape],
        "preparation": model.shape.preparation(),
        "outputs": list(model(example)),
    }
    if isinstance(model, Classifier):
        return about | {"classes": model.classes}
    assert isinstance(model, Clusterer)
    return about | {"clusters": [cluster_names.get(str(cluster), "") for cluster in range(model.n_clusters)]}


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters report on their own workings, about which the user can do nothing."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def as_pt2(program: torch.export.ExportedProgram, about: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={ABOUT: json.dumps(about)})
    return content.getvalue()


def as_onnx(program: torch.export.ExportedProgram, about: dict[str, Any]) -> bytes:
    names = {"input_names": [about["input"]], "output_names": about["outputs"]}
    converted = torch.onnx.export(program, dynamic_shapes=({0: "batch"},), opset_version=OPSET, verbose=False, **names)
    assert converted is not None
    converted.model.metadata_props[ABOUT] = json.dumps(about)
    return converted.model_proto.SerializeToString()


def write(model: Model, path: str | Path, cluster_names: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Write a model that is on the CPU, and return its description. From then on the model computes in fp32."""
    path, encoder = Path(path), model.trunk.encoder
    check_path(path)
    if encoder:
        encoder.dtype = torch.float32
    example = torch.zeros(EXAMPLE_BATCH, *model.shape, dtype=torch.uint8 if encoder else torch.float32)
    about = describe(model, example, cluster_names or {})
    with quietly():
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch", min=1)},))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names folders on this computer
        content = as_pt2(program, about) if path.suffix == ".pt2" else as_onnx(program, about)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(content)
    return about
