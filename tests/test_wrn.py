import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wrn
from fewlabels.features.encoder import STATISTICS, Encoder
from fewlabels.messages import BadInput

SHAPE = (3, 8, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [("wrn-28-2", 10, 1_467_610), ("wrn-28-8", 100, 23_401_012), ("resnet18", 10, 11_173_962)],
)
def test_parameter_counts_are_the_published_ones(name, classes, parameters):
    encoder = Encoder(SHAPE, name)
    assert sum(p.numel() for p in encoder.parameters()) + (encoder.dim + 1) * classes == parameters


@pytest.mark.parametrize(
    ("name", "stem", "dim"),
    [
        ("wrn-10-1", "3x3", 64),
        ("wrn-16-2", "3x3", 128),
        ("cnn-6-8", "3x3", 32),
        ("cnn-9-4", "3x3", 16),
        ("resnet18", "3x3", 512),
        ("resnet34", "7x7", 512),
        ("resnet50", "7x7", 2048),
    ],
)
def test_any_image_size_gives_dim_features(name, stem, dim):
    encoder = Encoder(SHAPE, name, stem=stem).eval().requires_grad_(False)
    assert encoder.dim == dim
    for shape in [(1, 3, 8, 8), (2, 3, 9, 35), (1, 1, 28, 28)]:
        features = encoder(torch.rand(shape))
        assert features.shape == (shape[0], dim) and features.dtype == torch.float32 and features.isfinite().all()


@pytest.mark.parametrize(("stem", "side"), [("3x3", 32), ("3x3-pad2", 34), ("7x7", 8)])
def test_the_stem_decides_the_resolution(stem, side):
    with torch.device("meta"):
        net = wrn.resnet("resnet18", stem)
        assert net.maxpool(net.conv1(torch.empty(1, 3, 32, 32))).shape == (1, 64, side, side)


@pytest.mark.parametrize(("outputs", "stride"), [(4, 1), (8, 2)])
def test_a_wide_block_is_pre_activation_with_slope_a_tenth(outputs, stride):
    block, x = wrn.WideBlock(4, outputs, stride), torch.randn(3, 4, 7, 7)
    first, second, *shortcut = (layer.weight for layer in block.modules() if isinstance(layer, nn.Conv2d))

    def activate(x):
        return F.leaky_relu(F.batch_norm(x, None, None, training=True), 0.1)

    expected = F.conv2d(activate(F.conv2d(activate(x), first, stride=stride, padding=1)), second, padding=1)
    expected = expected + (F.conv2d(activate(x), shortcut[0], stride=stride) if shortcut else x)
    torch.testing.assert_close(block(x), expected)


def test_a_wide_resnet_halves_the_image_twice():
    assert wrn.wide_resnet(16, 1, 3)[:-2](torch.rand(2, 3, 32, 24)).shape == (2, 64, 8, 6)


@pytest.mark.parametrize("name", ["wrn-16-1", "cnn-9-4"])
def test_every_weight_gets_a_gradient(name):
    encoder = Encoder((1, 12, 8), name, channels=1)
    encoder(torch.rand(4, 1, 12, 8)).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in encoder.parameters())


@pytest.mark.parametrize("stats", STATISTICS)
def test_input_is_normalised_and_grey_is_repeated(stats):
    encoder, x = Encoder(SHAPE, "cnn-6-4", stats=stats).eval(), torch.rand(2, 1, 8, 8)
    channels = [(x - mean) / std for mean, std in zip(*STATISTICS[stats], strict=True)]
    torch.testing.assert_close(encoder(x), encoder.net(torch.cat(channels, 1)))


@pytest.mark.parametrize("size", [(8, 8), (16, 16), (16, 9), (40, 23)])
def test_images_are_resized_to_the_encoders_side(size):
    encoder, seen = Encoder(SHAPE, "cnn-6-4", side=16).eval(), []
    encoder.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    encoder(encoder.mean.expand(2, 3, *size))
    torch.testing.assert_close(seen[0], torch.zeros(2, 3, 16, 16))


def test_the_spec_builds_the_same_network():
    encoder, x = Encoder((1, 8, 8), "wrn-10-1", 1, side=12, stats="imagenet").eval(), torch.rand(2, 1, 8, 8)
    again = Encoder((1, 8, 8), **encoder.spec).eval()
    again.load_state_dict(encoder.state_dict())
    assert torch.equal(again(x), encoder(x))


def test_the_digest_follows_the_weights_and_the_layers():
    encoder = Encoder(SHAPE, "cnn-6-4")
    digests = [encoder.digest(), encoder.digest()]
    encoder.net[0].shrink[1] = nn.AvgPool2d(2)
    digests.append(encoder.digest())
    next(encoder.parameters()).data += 1
    assert digests[0] == digests[1] and len({*digests, encoder.digest()}) == 3


@pytest.mark.parametrize("training", [True, False])
def test_embed_uses_eval_mode_and_changes_nothing(training):
    encoder, images = Encoder(SHAPE, "cnn-6-4").train(training), torch.randint(256, (5, 3, 8, 8), dtype=torch.uint8)
    before = {name: t.clone() for name, t in encoder.state_dict().items()}
    features, negatives = encoder.embed(images), encoder.embed(images, lambda x: 1 - x / 255)
    assert all(module.training == training for module in encoder.modules()) and not features.requires_grad
    torch.testing.assert_close(dict(encoder.state_dict()), before, rtol=0, atol=0)
    torch.testing.assert_close(features, encoder.eval()(images / 255))
    torch.testing.assert_close(negatives, encoder(1 - images / 255))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vgg16", "--encoder vgg16: choose wrn-DEPTH-WIDTH"),
        ("wrn-28-0", "--encoder wrn-28-0: choose"),
        ("wrn-27-2", "not 27"),
        ("wrn-4-2", "not 4"),
        ("cnn-7-8", "not 7"),
        ("dinov2-small", "multiple of 14, not 32"),
    ],
)
def test_impossible_encoders_are_refused(name, message):
    with pytest.raises(BadInput, match=message):
        Encoder(SHAPE, name, side=32)


@pytest.mark.parametrize(("shape", "message"), [((1, 7, 20), "20×7 pixels"), ((3, 8, 8), "grey images")])
def test_images_that_do_not_fit_are_refused(shape, message):
    with pytest.raises(BadInput, match=message):
        Encoder(shape, "cnn-6-4", channels=1)


@pytest.mark.parametrize(("side", "dtype"), [(16, torch.float32), (32, torch.bfloat16)])
def test_a_network_that_strides_on_one_pixel_stays_in_fp32_on_a_cpu(side, dtype):
    assert Encoder((3, side, side), "resnet18", stem="7x7").run_on(torch.device("cpu"), "bf16").dtype == dtype
