"""Reading what is stored: a run's config and checkpoint, in any format that we ever wrote, and files of weights."""

import argparse
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewlabels import old_formats
from fewlabels.messages import BadInput

FORMAT = 2
SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is the length of a JSON header in 8 bytes, the header, and the tensors' bytes."""
    size = path.stat().st_size
    tensors = {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, size)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            file.seek(8 + length + begin)
            content = bytearray(file.read(min(end - begin, size)))
            dtype = SAFETENSORS_DTYPES[entry["dtype"]]
            flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            tensors[name] = flat.view(entry["shape"])
    return tensors


def read_tensors(path: Path) -> dict[str, Any]:
    """Open a torch or safetensors file without running any code in it."""
    try:
        if path.suffix == ".safetensors":
            return read_safetensors(path)
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception:  # torch raises a dozen kinds, depending on where the file breaks
        content = None
    if not isinstance(content, dict):
        raise BadInput(f"{path} is cut short, is not a PyTorch checkpoint, or holds pickled code, which we never run")
    return content


def check_origin(stored: Any, path: Path, script: str | None) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int) or "script" not in stored:
        raise BadInput(f"{path} was not written by fewlabels")
    if stored["format"] > FORMAT:
        raise BadInput(f"{path} has format {stored['format']}, from a later fewlabels; this one reads {FORMAT}")
    if script and stored["script"] != script:
        raise BadInput(f"{path} is from {stored['script']}.py, not {script}.py")


def read_config(folder: str | Path, script: str | None = None) -> dict[str, Any]:
    """A run's config.json, as this release would have written it."""
    path = Path(folder) / "config.json"
    if not path.is_file():
        raise BadInput(f"{folder} holds no run: it has no config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}") from None
    check_origin(config, path, script)
    for name, kind in (("dataset", str | list), ("device", str), ("fingerprint", str), ("typed", dict)):
        if not isinstance(config.get(name), kind):
            raise BadInput(f"{path} is damaged: it has no {name}")
    return old_formats.upgrade_config(config)


def upgraded(checkpoint: dict[str, Any], path: Path, script: str | None) -> dict[str, Any]:
    """A checkpoint as this release would have written it."""
    check_origin(checkpoint, path, script)
    if missing := {"config", "encoder", "model", "optimisers"} - set(checkpoint):
        raise BadInput(f"{path} is damaged: it has no {min(missing)}")
    return old_formats.upgrade_checkpoint(checkpoint)


def read_checkpoint(folder: str | Path, script: str | None = None) -> dict[str, Any]:
    path = Path(folder) / "checkpoint.pt"
    if not path.is_file():
        raise BadInput(f"{folder} is not a run's folder with a checkpoint.pt")
    return upgraded(read_tensors(path), path, script)


def restore(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise BadInput(f"the checkpoint does not fit its settings: {' '.join(str(error).split())[:300]}") from None
