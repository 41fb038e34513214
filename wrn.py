"""The backbones: Wide ResNets, a small CNN, torchvision's ResNets and DINOv2's ViT, all without a classifier.

Each takes normalised images (B, channels, H, W) and gives features (B, D).
"""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = "wrn-DEPTH-WIDTH, cnn-DEPTH-WIDTH, resnet18, resnet34, resnet50 or dinov2-small"
RESNETS = ("resnet18", "resnet34", "resnet50")
STEMS = ("3x3", "3x3-pad2", "7x7")
LEAK = 0.1


class Spec(NamedTuple):
    """Which backbone to build."""

    name: str
    channels: int = 3  # of its input. The ResNets and the ViT always take 3
    stem: str = "3x3"  # a ResNet's first layer
    side: int = 0  # of the images that it will see, or 0 for any. Only the ViT needs to know


def backbone(spec: Spec) -> nn.Module:
    if match := re.fullmatch(r"(wrn|cnn)-(\d+)-([1-9]\d*)", spec.name):
        build = wide_resnet if match[1] == "wrn" else small_cnn
        return build(int(match[2]), int(match[3]), spec.channels)
    if spec.name in RESNETS:
        return resnet(spec.name, spec.stem)
    if spec.name == "dinov2-small":
        return Dinov2(spec.side)
    raise ValueError(f"choose {NAMES}")


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def norm_act(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(LEAK, inplace=True))


class WideBlock(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = norm_act(inputs)
        self.residual = nn.Sequential(conv(inputs, outputs, 3, stride), norm_act(outputs), conv(outputs, outputs))
        self.shortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated).add_(x if self.shortcut is None else self.shortcut(activated))


def wide_resnet(depth: int, width: int, channels: int) -> nn.Sequential:
    """Zagoruyko and Komodakis's WRN-depth-width, without its classifier: 64·width features."""
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"a Wide ResNet's depth is 10, 16, 22, 28, ..., not {depth}")
    net, inputs = nn.Sequential(conv(channels, 16)), 16
    for stage in range(3):
        for block in range((depth - 4) // 6):
            net.append(WideBlock(inputs, 16 * width << stage, stride=2 if stage > 0 and block == 0 else 1))
            inputs = 16 * width << stage
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=LEAK, mode="fan_out")
    return net.extend([norm_act(inputs), nn.AdaptiveAvgPool2d(1), nn.Flatten()])


class Stage(nn.Module):
    """Convolve and halve the image, then refine it with a residual branch of `depth` - 1 convolutions."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.shrink = nn.Sequential(conv(inputs, outputs), nn.MaxPool2d(2), norm_act(outputs))
        self.residual = nn.Sequential()
        for _ in range(depth - 1):
            self.residual.extend([conv(outputs, outputs), norm_act(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.shrink(x)
        return x + self.residual(x)


def small_cnn(depth: int, width: int, channels: int) -> nn.Sequential:
    """Three stages that pool early: the most accuracy for the time, in short runs. 4·width features."""
    if depth < 6 or depth % 3:
        raise ValueError(f"a cnn's depth is 6, 9, 12, ..., not {depth}")
    widths = [channels, width, 2 * width, 4 * width]
    stages = [Stage(widths[i], widths[i + 1], depth // 3) for i in range(3)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet(name: str, stem: str) -> nn.Module:
    """torchvision's ResNet without its classifier. Small images want the 3×3 stem, which keeps their resolution."""
    import torchvision  # here, since the import takes as long as torch's own

    net = torchvision.models.get_model(name)
    if stem != "7x7":
        net.conv1 = nn.Conv2d(3, 64, 3, padding=2 if stem == "3x3-pad2" else 1, bias=False)
        net.maxpool = nn.Identity()
    net.fc = nn.Identity()
    return net


class TransformerBlock(nn.Module):
    """A pre-norm block, with the names that torchvision gives its weights."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width, eps=1e-6)
        self.self_attention = nn.MultiheadAttention(width, heads)
        self.ln_2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Identity(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, wanted: int | None = None) -> Tensor:
        """(B, T, width) -> the first `wanted` tokens, or all."""
        attention = self.self_attention
        projected = F.linear(self.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q[:, :, :wanted], k, v).transpose(1, 2).flatten(2)
        tokens = tokens[:, :wanted] + attention.out_proj(attended)
        return tokens + self.mlp(self.ln_2(tokens))


class Transformer(nn.Module):
    """The class token after the last block, and the mean patch token after each of `taps`."""

    def __init__(self, n_tokens: int, width: int, heads: int, depth: int, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.taps = taps
        self.pos_embedding = nn.Parameter(0.02 * torch.randn(1, n_tokens, width))
        self.layers = nn.ModuleDict({f"encoder_layer_{i}": TransformerBlock(width, heads) for i in range(depth)})
        self.ln = nn.LayerNorm(width, eps=1e-6)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.pos_embedding
        *blocks, last = self.layers.values()
        textures = []
        for number, block in enumerate(blocks, 1):
            tokens = block(tokens)
            if number in self.taps:
                textures.append(self.ln(tokens[:, 1:]).mean(1))
        class_token = self.ln(last(tokens, wanted=1)[:, 0])
        return torch.cat([class_token, *textures], 1)


class Dinov2(nn.Module):
    """DINOv2-small. Its features are the class token and the mean patch token of three middle blocks. Those describe
    texture, which the class token has dropped, and much improve on images that show no object."""

    PATCH, WIDTH, HEADS, DEPTH, TAPS = 14, 384, 6, 12, (3, 6, 9)
    TEXTURE_EMPHASIS = 0.3

    emphasis: Tensor  # (D,) how much each feature should count in a distance

    def __init__(self, side: int) -> None:
        super().__init__()
        if side % self.PATCH:
            raise ValueError(f"DINOv2 takes images whose side is a multiple of {self.PATCH}, not {side}")
        n_tokens = 1 + (side // self.PATCH) ** 2
        self.conv_proj = nn.Conv2d(3, self.WIDTH, self.PATCH, self.PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, self.WIDTH))
        self.encoder = Transformer(n_tokens, self.WIDTH, self.HEADS, self.DEPTH, self.TAPS)
        is_texture = torch.arange(self.WIDTH * (1 + len(self.TAPS))) >= self.WIDTH
        self.register_buffer("emphasis", torch.where(is_texture, self.TEXTURE_EMPHASIS, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.conv_proj(x).flatten(2).transpose(1, 2)
        return self.encoder(torch.cat([self.class_token.expand(x.shape[0], -1, -1), patches], 1))
