"""Encoders with weights: our own checkpoints, other projects' ResNets, and the two that we download."""

import argparse
import http.client
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wrn
from fewlabels import run_folder
from fewlabels.flags import Parser, number
from fewlabels.messages import BadInput

HUB = {  # the repository on huggingface.co, and how its file's SHA-256 starts
    "dinov2-small": ("facebook/dinov2-small", "1051e25b2ed69dda"),
    "resnet18": ("timm/resnet18.a1_in1k", "1d92fca7bc193135"),
}
# Where projects keep the trained encoder. Its momentum twin lies under another prefix, and is passed over.
PREFIXES = ("encoder_q.net.", "encoder_q.", "base_encoder.", "backbone.", "")
DEMO_LAYERS = {"0": "conv1", "1": "bn1", "3": "layer1", "4": "layer2", "5": "layer3", "6": "layer4"}


def add_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    add = parser.add_argument_group("encoder").add_argument
    add("--encoder", default=encoder, help=wrn.NAMES)
    add("--weights", *weights_aliases, default="none", metavar="FILE|hub|none", help="where the encoder starts from")
    add("--stem", choices=wrn.STEMS, help="a ResNet's first layer (default: from the weights, or the images' size)")
    add("--stats", choices=list(wrn.STATISTICS), help="the weights' input statistics (default: imagenet with 7x7)")
    add("--encoder-size", type=number(int, 8, 1024, "8 to 1024"), help="the side at which it sees the images")


def encoder_for(args: argparse.Namespace, shape: Sequence[int]) -> wrn.Encoder:
    """The encoder that the flags ask for, for images of this shape. Its name is written back into `args`."""
    if len(shape) == 1:
        raise BadInput(f"{args.dataset} is a table of embeddings, and training an encoder takes images")
    if args.resume and (Path(args.resume) / "checkpoint.pt").exists():
        encoder = from_checkpoint(run_folder.read_checkpoint(args.resume, None))
    elif args.weights == "none":
        stem = args.stem or ("3x3" if max(shape[1:]) <= 64 else "7x7")
        side = args.encoder_size or (input_side(shape) if args.encoder == "dinov2-small" else 0)
        encoder = wrn.Encoder(args.encoder, shape[0], stem, side, args.stats or "cifar")
    else:
        path = download(args.encoder) if args.weights == "hub" else Path(args.weights)
        encoder = from_file(path / "checkpoint.pt" if path.is_dir() else path, shape, args)
    encoder.check(shape)
    args.encoder = encoder.spec["name"]
    return encoder


def input_side(shape: Sequence[int]) -> int:
    """The side at which an encoder that was pretrained on photos sees images of this shape."""
    return min(224, max(84, 14 * round(1.3 * max(shape[1:]) / 14)))  # a little enlarged, in whole DINOv2 patches


def download(name: str) -> Path:
    if name not in HUB:
        raise BadInput(f"only {' and '.join(HUB)} have weights to download; for {name}, add --weights FILE or none")
    repository, sha256 = HUB[name]
    url = f"https://huggingface.co/{repository}/resolve/main/pytorch_model.bin"
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"{repository.replace('/', '--')}.bin"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # The hash pins the weights, and keeps a download that was cut off out of the cache.
            torch.hub.download_url_to_file(url, str(path), sha256, progress=sys.stderr.isatty())
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise BadInput(
                f"could not download {url} ({error}). Pass a copy as --weights FILE, try --encoder "
                f"{next(other for other in HUB if other != name)}, or train from scratch with --weights none"
            ) from None
    return path


def from_checkpoint(checkpoint: dict[str, Any]) -> wrn.Encoder:
    """The encoder inside one of our own checkpoints."""
    if not checkpoint.get("encoder"):
        raise BadInput("that run was trained on embeddings, so it has no encoder")
    encoder = wrn.Encoder(**checkpoint["encoder"]["spec"])
    run_folder.restore(encoder, checkpoint["encoder"]["weights"])
    return encoder


def from_file(path: Path, shape: Sequence[int], args: argparse.Namespace) -> wrn.Encoder:
    """Load every tensor of the encoder in `path`, or stop and name those that do not fit."""
    content = run_folder.read_tensors(path)
    if "script" in content:
        run_folder.check_origin(content, path, None)
        if args.stem or args.stats or args.encoder_size:
            raise BadInput(f"{path} says how its encoder is built, so leave out --stem, --stats and --encoder-size")
        encoder = from_checkpoint(content)
        if not encoder.side and content["shape"][1:] != list(shape[1:]):  # show it images as large as it learnt from
            encoder.side = encoder.spec["side"] = max(content["shape"][1:])
        return encoder
    content = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    weights = {str(name).replace("module.", ""): t for name, t in content.items() if isinstance(t, Tensor)}
    if "embeddings.cls_token" in weights:
        side = args.encoder_size or input_side(shape)
        encoder = wrn.Encoder("dinov2-small", side=side, stats=args.stats or "imagenet")
        for name, t in weights.items():
            foreign = "register" in name or name.startswith("encoder.layer.12.") or t.shape[-1] not in (14, 384, 1536)
            if foreign and not name.startswith("classifier"):
                raise BadInput(f"{path} does not fit dinov2-small, which has no {name} of shape {tuple(t.shape)}")
        try:
            weights = dinov2_layout(weights, side)
        except (KeyError, RuntimeError) as error:
            raise BadInput(f"{path} is not a whole dinov2-small: it lacks or misshapes {error}") from None
    else:
        weights = resnet_layout(weights, path)
        name = "resnet50" if "layer1.0.conv3.weight" in weights else "resnet18"
        name = "resnet34" if name == "resnet18" and "layer3.2.conv1.weight" in weights else name
        large = weights["conv1.weight"].shape[-1] == 7
        stem, stats = args.stem or ("7x7" if large else "3x3"), args.stats or ("imagenet" if large else "cifar")
        side = input_side(shape) if large else 32 * (max(shape[1:]) > 64)  # 3×3 stems were trained on CIFAR's size
        encoder = wrn.Encoder(name, 3, stem, args.encoder_size or side, stats)
    wanted = {name: t for name, t in encoder.net.state_dict().items() if t.is_floating_point()}
    faults = {
        "missing": [name for name in wanted if name not in weights],
        "of another shape": [name for name, t in wanted.items() if weights.get(name, t).shape != t.shape],
        "left over": [n for n, t in weights.items() if "layer" in n and t.is_floating_point() and n not in wanted],
        "not finite": [name for name, t in wanted.items() if not weights.get(name, t).isfinite().all()],
    }
    for fault, names in faults.items():
        if names:
            listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
            raise BadInput(f"{path} does not fit {encoder.spec['name']}; tensors {fault} ({len(names)}): {listed}")
    encoder.net.load_state_dict({name: weights[name] for name in wanted}, strict=False)  # only the counters are left
    return encoder


def resnet_layout(weights: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Rename a ResNet from MoCo v2 or v3, MoCo's CIFAR demo, solo-learn, CDC, SCAN or timm to torchvision's names."""
    for prefix in PREFIXES:
        found = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        found = {
            re.sub(r"^\d+", lambda m: DEMO_LAYERS.get(m[0], m[0]), name).replace("shortcut", "downsample"): t
            for name, t in found.items()
        }
        if "conv1.weight" in found:
            return found
    raise BadInput(f"{path} holds no ResNet or DINOv2 that we know: conv1.weight is missing")


def dinov2_layout(weights: dict[str, Tensor], side: int) -> dict[str, Tensor]:
    """Rewrite Hugging Face's DINOv2 as torchvision's VisionTransformer."""
    positions = weights["embeddings.position_embeddings"].float()
    grid = positions[:, 1:].unflatten(1, (math.isqrt(positions.shape[1] - 1), -1)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=side // 14, mode="bicubic").flatten(2).transpose(1, 2)
    new = {"encoder.pos_embedding": torch.cat([positions[:, :1], grid], 1)}
    new["class_token"] = weights["embeddings.cls_token"]
    for part in ("weight", "bias"):
        new[f"conv_proj.{part}"] = weights[f"embeddings.patch_embeddings.projection.{part}"]
        new[f"encoder.ln.{part}"] = weights[f"layernorm.{part}"]
        for layer in range(12):
            old, block = f"encoder.layer.{layer}.", f"encoder.layers.encoder_layer_{layer}."
            heads = [weights[f"{old}attention.attention.{name}.{part}"] for name in ("query", "key", "value")]
            new[f"{block}self_attention.in_proj_{part}"] = torch.cat(heads)
            for ours, theirs in (("ln_1", "norm1"), ("ln_2", "norm2"), ("mlp.0", "mlp.fc1")):
                new[f"{block}{ours}.{part}"] = weights[f"{old}{theirs}.{part}"]
            # torchvision has no LayerScale. It scales each output, so it folds into the projection before it.
            for n, ours, theirs in ((1, "self_attention.out_proj", "attention.output.dense"), (2, "mlp.3", "mlp.fc2")):
                scale = weights[f"{old}layer_scale{n}.lambda1"]
                scale = scale[:, None] if part == "weight" else scale
                new[f"{block}{ours}.{part}"] = weights[f"{old}{theirs}.{part}"] * scale
    return new
