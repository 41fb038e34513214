"""Encoders with weights: our own checkpoints, other projects' ResNets, and the two that we download."""

import atexit
import http.client
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wrn
from fewlabels import checkpoints
from fewlabels.features.encoder import STATISTICS, Encoder, MakeBackbone
from fewlabels.flags import Parser, Settings, side
from fewlabels.messages import BadInput, say

HUB = {  # the repository on huggingface.co, and how the SHA-256 of its model.safetensors starts
    "dinov2-small": ("facebook/dinov2-small", "ae1e99fcefd534ed"),
    "resnet18": ("timm/resnet18.a1_in1k", "80c49dee3da4822c"),
}
FLAGS = ("encoder", "weights", "stem", "stats", "encoder_size")
# Where projects keep the trained encoder. Its momentum twin lies under another prefix, and is passed over.
PREFIXES = ("encoder_q.net.", "encoder_q.", "base_encoder.", "backbone.", "encoder.", "")
DEMO_LAYERS = {"0": "conv1", "1": "bn1", "3": "layer1", "4": "layer2", "5": "layer3", "6": "layer4"}
PHOTO_SIDE = 224  # at which an encoder that was pretrained on photos sees every image, however small
CIFAR_SIDE, LARGEST_FOR_3X3 = 32, 64


def add_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    add = parser.add_argument_group("encoder").add_argument
    add("--encoder", default=encoder, help=wrn.NAMES)
    add("--weights", *weights_aliases, default="none", metavar="FILE|hub|none", help="where the encoder starts from")
    add("--stem", choices=wrn.STEMS, help="a ResNet's first layer (default: from the weights, or the images' size)")
    add("--stats", choices=list(STATISTICS), help="the weights' input statistics (default: from their layout)")
    add("--encoder-size", type=side, help="the side at which it sees the images")


def encoder_for(args: Settings, shape: Sequence[int], make_backbone: MakeBackbone = wrn.backbone) -> Encoder:
    """The encoder that the flags ask for, for images of this shape."""
    if args.weights == "none":
        return untrained(args, shape, make_backbone)
    path = download(args.encoder) if args.weights == "hub" else Path(args.weights)
    return from_file(path / "checkpoint.pt" if path.is_dir() else path, shape, args, make_backbone)


def untrained(args: Settings, shape: Sequence[int], make_backbone: MakeBackbone) -> Encoder:
    stem = args.stem or ("3x3" if max(shape[1:]) <= LARGEST_FOR_3X3 else "7x7")
    side = args.encoder_size or (PHOTO_SIDE if args.encoder == "dinov2-small" else 0)
    return Encoder(shape, args.encoder, shape[0], stem, side, args.stats or "cifar", make_backbone)


def writable(path: Path) -> Path:
    """`path` or, if its folder cannot be written, a temporary one that lasts as long as this process."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        cause = f"{path.parent} cannot be written ({error.strerror})"
        say(f"warning: downloading the weights for this run only: {cause}; TORCH_HOME sets another place")
        folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, path.name)
    return path


def download(name: str) -> Path:
    if name not in HUB:
        raise BadInput(f"only {' and '.join(HUB)} have weights to download; for {name}, add --weights FILE or none")
    repository, sha256 = HUB[name]
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = f"{hub.rstrip('/')}/{repository}/resolve/main/model.safetensors"
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"{repository.replace('/', '--')}.safetensors"
    if not path.exists():
        path = writable(path)
        try:
            # The hash pins the weights, and keeps a download that was cut off out of the cache.
            torch.hub.download_url_to_file(url, str(path), sha256, progress=sys.stderr.isatty())
        except (OSError, RuntimeError, ValueError, http.client.HTTPException) as error:
            raise BadInput(
                f"could not download {url} ({error}). Pass a copy as --weights FILE, try --encoder "
                f"{next(other for other in HUB if other != name)}, or train from scratch with --weights none"
            ) from None
    return path


def from_checkpoint(checkpoint: dict[str, Any], shape: Sequence[int], make_backbone: MakeBackbone) -> Encoder:
    """The encoder inside one of our own checkpoints."""
    if not checkpoint["encoder"]:
        raise BadInput("that run was trained on embeddings, so it has no encoder")
    spec = dict(checkpoint["encoder"]["spec"])
    if not spec["side"] and checkpoint["shape"][1:] != list(shape[1:]):  # show it images as large as it learnt from
        spec["side"] = max(checkpoint["shape"][1:])
    encoder = Encoder(shape, **spec, make_backbone=make_backbone)
    checkpoints.restore(encoder, checkpoint["encoder"]["weights"])
    return encoder


def from_file(path: Path, shape: Sequence[int], args: Settings, make_backbone: MakeBackbone = wrn.backbone) -> Encoder:
    """Load every tensor of the encoder in `path`, or stop and name those that do not fit."""
    content = checkpoints.read_tensors(path)
    if "script" in content:
        if args.stem or args.stats or args.encoder_size:
            raise BadInput(f"{path} says how its encoder is built, so leave out --stem, --stats and --encoder-size")
        return from_checkpoint(checkpoints.upgraded(content, path, None), shape, make_backbone)
    content = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    weights = {str(name).replace("module.", ""): t for name, t in content.items() if isinstance(t, Tensor)}
    if "embeddings.cls_token" in weights:
        side = args.encoder_size or PHOTO_SIDE
        encoder = Encoder(shape, "dinov2-small", side=side, stats=args.stats or "imagenet", make_backbone=make_backbone)
        weights = checked_dinov2_layout(weights, side, path)
    elif resnet := resnet_layout(weights):
        encoder = Encoder(shape, **resnet_spec(resnet, weights, shape, args), make_backbone=make_backbone)
        weights = resnet
    else:  # the state_dict of the backbone that the script builds
        encoder = untrained(args, shape, make_backbone)
    load_all(encoder, weights, path)
    return encoder


def load_all(encoder: Encoder, weights: dict[str, Tensor], path: Path) -> None:
    wanted = {name: t for name, t in encoder.net.state_dict().items() if t.is_floating_point()}
    faults = {
        "missing": [name for name in wanted if name not in weights],
        "of another shape": [name for name, t in wanted.items() if weights.get(name, t).shape != t.shape],
        "left over": [n for n, t in weights.items() if "layer" in n and t.is_floating_point() and n not in wanted],
        "not finite": [name for name, t in wanted.items() if not weights.get(name, t).float().sum().isfinite()],
    }
    for fault, names in faults.items():
        if names:
            listed = ", ".join([*names[:4], "..."] if len(names) > 4 else names)
            raise BadInput(f"{path} does not fit {encoder.spec['name']}; tensors {fault} ({len(names)}): {listed}")
    encoder.net.load_state_dict({name: weights[name] for name in wanted}, strict=False)  # only the counters are left


def resnet_layout(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A ResNet from MoCo v2 or v3, MoCo's CIFAR demo, solo-learn, CDC, SCAN or timm, under torchvision's names.
    Empty if there is none."""
    for prefix in PREFIXES:
        found = {}
        for name in filter(lambda name: name.startswith(prefix), weights):
            renamed = re.sub(r"^\d+", lambda m: DEMO_LAYERS.get(m[0], m[0]), name.removeprefix(prefix))
            found[renamed.replace("shortcut", "downsample")] = weights[name]
        if "conv1.weight" in found and "layer4.0.conv1.weight" in found:
            return found
    return {}


def resnet_spec(resnet: dict[str, Tensor], file: dict[str, Tensor], shape: Sequence[int], args: Settings) -> Any:
    """How to build a ResNet, from its tensors and from their names in the `file`."""
    if "layer1.0.conv3.weight" in resnet:
        name = "resnet50"
    else:
        name = "resnet34" if "layer3.2.conv1.weight" in resnet else "resnet18"
    if resnet["conv1.weight"].shape[-1] == 7:
        stem, side, stats = "7x7", PHOTO_SIDE, "imagenet"
    else:
        from_scan_or_demo = any("shortcut" in key or key.startswith("encoder_q.net.") for key in file)
        side = CIFAR_SIDE if max(shape[1:]) > LARGEST_FOR_3X3 else 0
        stem, stats = "3x3", "cifar-scan" if from_scan_or_demo else "cifar"
    return {"name": name, "stem": args.stem or stem, "side": args.encoder_size or side, "stats": args.stats or stats}


def checked_dinov2_layout(weights: dict[str, Tensor], side: int, path: Path) -> dict[str, Tensor]:
    widths = wrn.Dinov2.PATCH, wrn.Dinov2.WIDTH, 4 * wrn.Dinov2.WIDTH
    for name, t in weights.items():
        too_deep = name.startswith(f"encoder.layer.{wrn.Dinov2.DEPTH}.")
        if ("register" in name or too_deep or t.shape[-1] not in widths) and not name.startswith("classifier"):
            raise BadInput(f"{path} does not fit dinov2-small, which has no {name} of shape {tuple(t.shape)}")
    try:
        return dinov2_layout(weights, side)
    except (KeyError, RuntimeError) as error:
        raise BadInput(f"{path} is not a whole dinov2-small: it lacks or misshapes {error}") from None


def dinov2_layout(weights: dict[str, Tensor], side: int) -> dict[str, Tensor]:
    """Rewrite Hugging Face's DINOv2 as `wrn.Dinov2`."""
    positions = weights["embeddings.position_embeddings"].float()
    grid = positions[:, 1:].unflatten(1, (math.isqrt(positions.shape[1] - 1), -1)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size=side // wrn.Dinov2.PATCH, mode="bicubic").flatten(2).transpose(1, 2)
    new = {"encoder.pos_embedding": torch.cat([positions[:, :1], grid], 1)}
    new["class_token"] = weights["embeddings.cls_token"]
    for part in ("weight", "bias"):
        new[f"conv_proj.{part}"] = weights[f"embeddings.patch_embeddings.projection.{part}"]
        new[f"encoder.ln.{part}"] = weights[f"layernorm.{part}"]
        for layer in range(wrn.Dinov2.DEPTH):
            old, block = f"encoder.layer.{layer}.", f"encoder.layers.encoder_layer_{layer}."
            heads = [weights[f"{old}attention.attention.{name}.{part}"] for name in ("query", "key", "value")]
            new[f"{block}self_attention.in_proj_{part}"] = torch.cat(heads)
            for ours, theirs in (("ln_1", "norm1"), ("ln_2", "norm2"), ("mlp.0", "mlp.fc1")):
                new[f"{block}{ours}.{part}"] = weights[f"{old}{theirs}.{part}"]
            # LayerScale scales each output, so it folds into the projection before it.
            for n, ours, theirs in ((1, "self_attention.out_proj", "attention.output.dense"), (2, "mlp.3", "mlp.fc2")):
                scale = weights[f"{old}layer_scale{n}.lambda1"]
                scale = scale[:, None] if part == "weight" else scale
                new[f"{block}{ours}.{part}"] = weights[f"{old}{theirs}.{part}"] * scale
    return new
