import argparse
import atexit
import functools
import hashlib
import http.client
import http.server
import json
import re
import threading
import urllib.error
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from fewlabels import checkpoints
from fewlabels.features import pretrained
from fewlabels.features.encoder import Encoder
from fewlabels.flags import Parser
from fewlabels.messages import BadInput

REAL_DINOV2 = Path(torch.hub.get_dir()) / "checkpoints" / "facebook--dinov2-small.safetensors"
DOWNLOAD = torch.hub.download_url_to_file
SHAPE = (3, 32, 32)


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *args, **kwargs: pytest.fail("downloaded"))


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "weights.pt"
    (tmp_path / "weights.pt").unlink(missing_ok=True)  # tens of megabytes each


def flags(*argv):
    parser = Parser(None, {})
    pretrained.add_flags(parser, "resnet18", "--moco-ckpt")
    return parser.resolve(typed=parser.typed([str(value) for value in argv]))


def load(path, content, *argv):
    torch.save(content, path)
    return pretrained.from_file(path, SHAPE, flags(*argv)).eval().requires_grad_(False)


def refusal(function, *args):
    with pytest.raises(BadInput) as caught:
        function(*args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def under(prefix, weights):
    return {prefix + name: t for name, t in weights.items()}


def hollow(weights):
    """Other values in the same shapes, taking no room in a file."""
    return {name: t.new_ones(()).expand(t.shape) for name, t in weights.items()}


# ---------------------------------------------------------------- other projects' ResNets


@functools.cache
def trained(name, stem):
    """A ResNet as another project builds it, in which no tensor still has its starting value."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        net = torchvision.models.get_model(name)
        if stem != "7x7":
            net.conv1 = nn.Conv2d(3, 64, 3, padding={"3x3": 1, "3x3-pad2": 2}[stem], bias=False)
            net.maxpool = nn.Identity()
        net.fc = nn.Identity()
        for t in net.state_dict().values():
            if t.ndim == 1:
                t.add_(0.2 * torch.rand_like(t) - 0.1)
    return net.eval().requires_grad_(False)


HEAD = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).state_dict()
LINEAR = nn.Linear(4, 2).state_dict()


def moco_v2(weights):
    weights = weights | under("fc.", HEAD)
    state = {"queue": torch.ones(2, 8)} | under("encoder_k.", hollow(weights)) | under("encoder_q.", weights)
    return {"epoch": 200, "arch": "resnet", "state_dict": under("module.", state), "optimizer": {"state": {}}}


def moco_v3(weights):
    weights = weights | under("fc.", HEAD)
    state = under("base_encoder.", weights) | under("momentum_encoder.", hollow(weights)) | under("predictor.", HEAD)
    return {"state_dict": under("module.", state)}


def moco_demo(weights):
    places = {"conv1": 0, "bn1": 1, "layer1": 3, "layer2": 4, "layer3": 5, "layer4": 6}
    net = {f"{places[name.split('.')[0]]}.{name.partition('.')[2]}": t for name, t in weights.items()}
    net |= under("9.", LINEAR)
    return {"state_dict": under("encoder_q.net.", net) | under("encoder_k.net.", hollow(net))}


def solo_learn(weights):
    state = under("backbone.", weights) | under("momentum_backbone.", hollow(weights))
    state |= under("projector.", HEAD) | under("momentum_projector.", HEAD) | under("classifier.", LINEAR)
    return {"state_dict": state, "args": argparse.Namespace(lr=0.3)}


def scan(weights):
    renamed = {name.replace("downsample", "shortcut"): t for name, t in weights.items()}
    return under("backbone.", renamed) | under("contrastive_head.", HEAD)


def without_counters(weights):
    return {name: t for name, t in weights.items() if not name.endswith("num_batches_tracked")}


LAYOUTS = {
    "MoCo v2": (moco_v2, "resnet50", "7x7"),
    "MoCo v3": (moco_v3, "resnet18", "7x7"),
    "MoCo's CIFAR demo": (moco_demo, "resnet18", "3x3"),
    "solo-learn, CIFAR": (solo_learn, "resnet18", "3x3-pad2"),
    "solo-learn, ImageNet": (solo_learn, "resnet18", "7x7"),
    "solo-learn, older": (lambda weights: {"state_dict": under("encoder.", weights)}, "resnet18", "3x3"),
    "CDC": (solo_learn, "resnet34", "3x3"),
    "SCAN": (scan, "resnet18", "3x3"),
    "SCAN, wrapped": (lambda weights: {"model": scan(weights), "epoch": 500}, "resnet18", "3x3"),
    "torchvision": (lambda weights: without_counters(weights) | under("fc.", LINEAR), "resnet18", "7x7"),
}


@pytest.mark.parametrize("source", LAYOUTS)
def test_every_layout_gives_the_original_networks_output(path, source):
    layout, name, stem = LAYOUTS[source]
    net, x = trained(name, stem), torch.randn(2, 3, 16, 16)
    encoder = load(path, layout(net.state_dict()), *(["--stem", stem] if stem == "3x3-pad2" else []))
    stats, side = ("imagenet", 224) if stem == "7x7" else ("cifar", 0)
    if source.startswith(("SCAN", "MoCo's CIFAR")):
        stats = "cifar-scan"
        assert encoder.std.flatten().tolist() == pytest.approx([0.2023, 0.1994, 0.2010])
    assert encoder.spec == {"name": name, "channels": 3, "stem": stem, "side": side, "stats": stats}
    torch.testing.assert_close(encoder.net(x), net(x))


def test_flags_override_what_the_stem_suggests(path):
    encoder = load(path, hollow(trained("resnet18", "7x7").state_dict()), "--stats", "cifar", "--encoder-size", 40)
    assert (encoder.spec["stats"], encoder.side) == ("cifar", 40)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("conv1.weight", None, "missing"),
        ("layer2.0.bn1.running_var", None, "missing"),
        ("layer4.0.downsample.0.weight", torch.ones(512, 128, 1, 1), "of another shape"),
        ("layer4.2.conv1.weight", torch.ones(2, 2, 3, 3), "left over"),
        ("bn1.bias", torch.full((64,), torch.nan), "not finite"),
    ],
)
def test_a_faulty_tensor_is_named_though_the_twin_is_whole(path, name, tensor, fault):
    content = moco_v2(hollow(trained("resnet18", "7x7").state_dict()))
    content["state_dict"][f"module.encoder_q.{name}"] = tensor
    content["state_dict"] = {key: t for key, t in content["state_dict"].items() if t is not None}
    message = refusal(load, path, content)
    assert str(path) in message and name in message and fault in message


def test_many_faults_are_counted_on_one_short_line(path):
    weights = {name: t for name, t in hollow(trained("resnet18", "3x3").state_dict()).items() if "layer4" not in name}
    assert re.search(r"missing \(25\): (layer4\S+, ){4}\.\.\.$", refusal(load, path, weights))


def test_a_stem_flag_that_contradicts_the_weights_is_refused(path):
    assert "conv1.weight" in refusal(load, path, hollow(trained("resnet18", "7x7").state_dict()), "--stem", "3x3")


# ---------------------------------------------------------------- .safetensors


def safetensors(tensors):
    kinds = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}
    header, body = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, t in tensors.items():
        header[name] = {"dtype": kinds[t.dtype], "shape": t.shape, "data_offsets": [len(body), len(body) + t.nbytes]}
        body += t.flatten().view(torch.uint8).numpy().tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def test_safetensors_come_back_in_their_shapes_and_types(tmp_path):
    x = torch.randn(2, 3)
    tensors = {"a": x, "half": x.half(), "brain": x.bfloat16(), "counter": torch.tensor(7), "none": torch.ones(0, 2)}
    (tmp_path / "a.safetensors").write_bytes(safetensors(tensors))
    torch.testing.assert_close(checkpoints.read_tensors(tmp_path / "a.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("kept", [0, 5, 30, -4])
def test_truncated_safetensors_get_one_line(kept, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(safetensors({"a": torch.ones(4, 4)})[:kept])
    assert "is cut short" in refusal(checkpoints.read_tensors, tmp_path / "a.safetensors")


# ---------------------------------------------------------------- files that hold no encoder


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_gets_one_line(path, share):
    torch.save({"conv1.weight": torch.ones(64, 3, 3, 3)}, path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"{path} is cut short" in refusal(pretrained.from_file, path, SHAPE, flags())


def test_a_web_page_gets_one_line(path):
    path.write_text("<!DOCTYPE html><title>Not found</title>")
    assert "not a PyTorch checkpoint" in refusal(pretrained.from_file, path, SHAPE, flags())


@pytest.mark.parametrize(
    "content",
    [{}, {"state_dict": HEAD}, {"model": "resnet18", 3: torch.ones(1)}, [torch.ones(1)], {"script": "train.py"}],
)
def test_a_foreign_checkpoint_gets_one_line(path, content):
    assert str(path) in refusal(load, path, content)


def test_pickled_code_is_not_run(path, tmp_path):
    marker = tmp_path / "marker"

    class TouchesAFile:
        def __reduce__(self):
            return Path.touch, (marker,)

    assert "pickled code" in refusal(load, path, {"state_dict": HEAD, "extra": TouchesAFile()})
    assert not marker.exists()


# ---------------------------------------------------------------- our own checkpoints, and the flags


def own_checkpoint(encoder):
    stored = encoder and {"spec": encoder.spec, "weights": encoder.state_dict()}
    return {
        "format": checkpoints.FORMAT,
        "script": "moco",
        "config": {},
        "shape": [1, 8, 8],
        "encoder": stored,
        "model": {},
        "optimisers": [],
    }


@pytest.mark.parametrize(("flag", "name"), [("--moco-ckpt", "checkpoint.pt"), ("--weights", "")])
def test_our_own_encoder_comes_back_as_it_was(tmp_path, flag, name):
    original, x = Encoder((1, 8, 8), "cnn-6-4", 1, side=12, stats="imagenet").eval(), torch.rand(2, 1, 8, 8)
    torch.save(own_checkpoint(original), tmp_path / "checkpoint.pt")
    args = flags(flag, tmp_path / name)
    encoder = pretrained.encoder_for(args, (1, 8, 8)).eval()
    assert torch.equal(encoder(x), original(x)) and encoder.spec == original.spec
    assert "grey images" in refusal(pretrained.encoder_for, args, SHAPE)


def test_our_own_checkpoints_without_a_usable_encoder_get_one_line(path):
    assert "no encoder" in refusal(load, path, own_checkpoint(None))
    assert "later fewlabels" in refusal(load, path, own_checkpoint(None) | {"format": checkpoints.FORMAT + 1})


@pytest.mark.parametrize(
    ("argv", "shape", "expected"),
    [
        ([], (3, 64, 64), {"stem": "3x3", "side": 0}),
        ([], (3, 40, 84), {"stem": "7x7", "side": 0}),
        (["--stem", "7x7", "--encoder-size", 48], SHAPE, {"stem": "7x7", "side": 48}),
        (["--encoder", "dinov2-small"], SHAPE, {"side": 224}),
        (["--encoder", "dinov2-small"], (3, 500, 500), {"side": 224}),
    ],
)
def test_a_fresh_encoder_suits_the_images(argv, shape, expected):
    with torch.device("meta"):
        assert pretrained.encoder_for(flags(*argv), shape).spec.items() >= expected.items()


# ---------------------------------------------------------------- downloads


@pytest.mark.parametrize(
    "error", [urllib.error.URLError("no network"), http.client.IncompleteRead(b""), RuntimeError("invalid hash value")]
)
@pytest.mark.parametrize(("name", "other"), [("resnet18", "dinov2-small"), ("dinov2-small", "resnet18")])
def test_a_failed_download_names_the_alternatives(monkeypatch, name, other, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)
    message = refusal(pretrained.encoder_for, flags("--encoder", name, "--weights", "hub"), SHAPE)
    for part in (pretrained.HUB[name][0], "--weights FILE", f"--encoder {other}", "--weights none"):
        assert part in message


def test_weights_are_downloaded_once(monkeypatch):
    urls, (repository, sha256) = [], pretrained.HUB["resnet18"]

    def fetch(url, destination, hash_prefix, progress):
        assert hash_prefix == sha256
        urls.append(url)
        Path(destination).write_text("weights")

    monkeypatch.setattr(torch.hub, "download_url_to_file", fetch)
    assert [pretrained.download("resnet18").read_text() for _ in range(2)] == ["weights"] * 2
    assert len(urls) == 1 and repository in urls[0]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder of a server on this machine, which HF_ENDPOINT names."""
    folder = tmp_path / "mirror"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(torch.hub, "download_url_to_file", DOWNLOAD)
        yield folder
        server.shutdown()


def test_hub_weights_come_from_hf_endpoint_and_must_have_their_hash(mirror, monkeypatch):
    repository, net, x = pretrained.HUB["resnet18"][0], trained("resnet18", "7x7"), torch.randn(2, 3, 16, 16)
    served, args = mirror / repository / "resolve/main/model.safetensors", flags("--weights", "hub")
    assert "404" in refusal(pretrained.encoder_for, args, SHAPE)
    served.parent.mkdir(parents=True)
    served.write_bytes(content := safetensors(net.state_dict()))
    assert "invalid hash" in refusal(pretrained.encoder_for, args, SHAPE)
    monkeypatch.setitem(pretrained.HUB, "resnet18", (repository, hashlib.sha256(content).hexdigest()[:16]))
    torch.testing.assert_close(pretrained.encoder_for(args, SHAPE).eval().net(x), net(x))


def test_where_the_cache_cannot_be_written_the_weights_last_for_one_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "hub").write_text("a file, so that no folder can be made here")
    at_exit = []
    monkeypatch.setattr(atexit, "register", lambda *args, **kwargs: at_exit.append(functools.partial(*args, **kwargs)))
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda url, to, *args, **kwargs: Path(to).write_text("weights")
    )
    path = pretrained.download("resnet18")
    (line,) = capsys.readouterr().out.splitlines()
    assert path.read_text() == "weights" and path.suffix == ".safetensors" and "TORCH_HOME" in line
    at_exit.pop()()
    assert not path.parent.exists()


def test_an_encoder_without_published_weights_says_so():
    assert "for wrn-28-2, add --weights FILE" in refusal(pretrained.download, "wrn-28-2")


# ---------------------------------------------------------------- DINOv2


@pytest.fixture(scope="module")
def dinov2():
    """Random weights in Hugging Face's layout. All are windows on one buffer, which keeps the file small."""
    shapes = {
        "embeddings.cls_token": (1, 1, 384),
        "embeddings.mask_token": (1, 384),
        "embeddings.position_embeddings": (1, 1 + 37 * 37, 384),
    }
    layers = {"embeddings.patch_embeddings.projection": (384, 3, 14, 14), "layernorm": (384,)}
    for i in range(12):
        block = {f"attention.attention.{name}": (384, 384) for name in ("query", "key", "value")}
        block |= {"attention.output.dense": (384, 384), "mlp.fc1": (1536, 384), "mlp.fc2": (384, 1536)}
        layers |= under(f"encoder.layer.{i}.", block | {"norm1": (384,), "norm2": (384,)})
        shapes |= {f"encoder.layer.{i}.layer_scale{n}.lambda1": (384,) for n in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    small = 0.05 * torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    near_one = 1 + 4 * small
    return {
        name: (near_one if re.search(r"norm\d?\.weight|lambda", name) else small)
        .narrow(0, 1009 * i, torch.Size(shape).numel())
        .view(shape)
        for i, (name, shape) in enumerate(shapes.items())
    }


def plain_dinov2(weights, images):
    """The class token and three blocks' mean patch tokens, computed straight from Hugging Face's layout."""

    def pair(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, (384,), *pair(name), eps=1e-6)

    patches = F.conv2d(images, *pair("embeddings.patch_embeddings.projection"), stride=14)
    positions = weights["embeddings.position_embeddings"][0]
    patches = patches + F.interpolate(positions[1:].T.reshape(1, 384, 37, 37), patches.shape[2:], mode="bicubic")
    token = (weights["embeddings.cls_token"] + positions[0]).expand(len(images), 1, 384)
    x, patch_means = torch.cat([token, patches.flatten(2).mT], 1), []
    for layer in (f"encoder.layer.{i}" for i in range(12)):
        y = norm(x, f"{layer}.norm1")
        q, k, v = (
            F.linear(y, *pair(f"{layer}.attention.attention.{name}")).unflatten(2, (6, 64)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        y = ((q @ k.mT / 8).softmax(3) @ v).transpose(1, 2).flatten(2)
        x = x + F.linear(y, *pair(f"{layer}.attention.output.dense")) * weights[f"{layer}.layer_scale1.lambda1"]
        y = F.gelu(F.linear(norm(x, f"{layer}.norm2"), *pair(f"{layer}.mlp.fc1")))
        x = x + F.linear(y, *pair(f"{layer}.mlp.fc2")) * weights[f"{layer}.layer_scale2.lambda1"]
        patch_means.append(norm(x, "layernorm")[:, 1:].mean(1))
    return torch.cat([norm(x, "layernorm")[:, 0], patch_means[2], patch_means[5], patch_means[8]], 1)


def test_converted_dinov2_equals_a_plain_forward_pass(path, dinov2):
    encoder, x = load(path, dinov2, "--encoder-size", 42), torch.randn(2, 3, 42, 42)
    assert encoder.spec.items() >= {"name": "dinov2-small", "side": 42, "stats": "imagenet"}.items()
    torch.testing.assert_close(encoder.net(x), plain_dinov2(dinov2, x), atol=1e-3, rtol=0)


@pytest.mark.skipif(not REAL_DINOV2.exists(), reason="DINOv2's published weights have not been downloaded")
def test_the_published_dinov2_equals_a_plain_forward_pass():
    net = pretrained.from_file(REAL_DINOV2, SHAPE, flags("--encoder-size", 56)).net.eval().requires_grad_(False)
    x = torch.randn(1, 3, 56, 56)
    torch.testing.assert_close(net(x), plain_dinov2(checkpoints.read_tensors(REAL_DINOV2), x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("encoder.layer.7.layer_scale2.lambda1", None),
        ("encoder.layer.3.attention.attention.key.weight", torch.ones(384, 192)),
        ("embeddings.register_tokens", torch.ones(1, 4, 384)),  # DINOv2 with registers is another network
    ],
    ids=["missing", "misshapen", "left over"],
)
def test_a_faulty_dinov2_tensor_is_named(path, dinov2, name, tensor):
    weights = {key: t for key, t in (dinov2 | {name: tensor}).items() if t is not None}
    assert name in refusal(load, path, weights)
