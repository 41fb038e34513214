"""The backbones: Wide ResNets, a small CNN, and torchvision's ResNets and ViT. `pretrained.py` loads their weights."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import randaugment
from fewlabels import devices
from fewlabels.messages import BadInput

NAMES = "wrn-DEPTH-WIDTH, cnn-DEPTH-WIDTH, resnet18, resnet34, resnet50 or dinov2-small"
STEMS = ("3x3", "3x3-pad2", "7x7")
STATISTICS = {  # the mean and standard deviation by which an encoder's input is normalised
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
}
MIN_SIDE = 8


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def norm_act(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True))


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
        raise BadInput(f"a Wide ResNet's depth is 10, 16, 22, 28, ..., not {depth}")
    net, inputs = nn.Sequential(conv(channels, 16)), 16
    for stage in range(3):
        for block in range((depth - 4) // 6):
            net.append(WideBlock(inputs, 16 * width << stage, stride=2 if stage > 0 and block == 0 else 1))
            inputs = 16 * width << stage
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=0.1, mode="fan_out")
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
        raise BadInput(f"a cnn's depth is 6, 9, 12, ..., not {depth}")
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


class Dinov2(nn.Module):
    """DINOv2-small on torchvision's ViT. Its features are the class token and the mean patch token of blocks 3, 6 and
    9. Those describe texture, which the class token has dropped, and much improve on images that show no object."""

    def __init__(self, side: int) -> None:
        import torchvision

        super().__init__()
        if side % 14:
            raise BadInput(f"DINOv2 takes images whose side is a multiple of 14, not {side}")
        vit = torchvision.models.VisionTransformer(side, 14, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
        self.conv_proj, self.class_token, self.encoder = vit.conv_proj, vit.class_token, vit.encoder

    def forward(self, x: Tensor) -> Tensor:
        patches = self.conv_proj(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(x), -1, -1), patches], 1) + self.encoder.pos_embedding
        textures = []
        for number, block in enumerate(self.encoder.layers, 1):
            tokens = block(tokens)
            if number in (3, 6, 9):
                textures.append(self.encoder.ln(tokens[:, 1:]).mean(1))
        return torch.cat([self.encoder.ln(tokens[:, 0]), *textures], 1)


class Encoder(nn.Module):
    """Images in [0, 1], (N, C, H, W), to fp32 features (N, dim), computed in mixed precision on a GPU.

    With a `side`, images are first resized to it. `Encoder(**encoder.spec)` builds the same network again.
    """

    mean: Tensor
    std: Tensor
    emphasis: Tensor  # (dim,) how much each feature should count in a distance

    def __init__(self, name: str, channels: int = 3, stem: str = "3x3", side: int = 0, stats: str = "cifar") -> None:
        super().__init__()
        self.spec = {"name": name, "channels": channels, "stem": stem, "side": side, "stats": stats}
        self.side = side
        self.net: nn.Module
        if match := re.fullmatch(r"(wrn|cnn)-(\d+)-([1-9]\d*)", name):
            depth, width = int(match[2]), int(match[3])
            self.net = (wide_resnet if match[1] == "wrn" else small_cnn)(depth, width, channels)
            self.dim = width * (64 if match[1] == "wrn" else 4)
        elif name in ("resnet18", "resnet34", "resnet50"):
            self.net, self.dim, channels = resnet(name, stem), 2048 if name == "resnet50" else 512, 3
        elif name == "dinov2-small":
            self.net, self.dim, channels = Dinov2(side), 4 * 384, 3
        else:
            raise BadInput(f"unknown --encoder {name}: choose {NAMES}")
        for buffer, values in zip(("mean", "std"), STATISTICS[stats], strict=True):
            self.register_buffer(buffer, torch.tensor(values[:channels]).view(-1, 1, 1))
        texture = (torch.arange(self.dim) >= 384) & (name == "dinov2-small")
        self.register_buffer("emphasis", torch.where(texture, 0.3, 1), persistent=False)

    def check(self, shape: Sequence[int]) -> None:
        """Refuse images of a shape (C, H, W) that this encoder cannot take."""
        if min(shape[1:]) < MIN_SIDE:
            raise BadInput(f"the images are {shape[2]}×{shape[1]} pixels; the least is {MIN_SIDE}×{MIN_SIDE}")
        if shape[0] > len(self.mean):
            raise BadInput("this encoder was trained on grey images, and these are in colour")

    def forward(self, x: Tensor) -> Tensor:
        if self.side and x.shape[2:] != (self.side, self.side):
            x = F.interpolate(x, (self.side, self.side), mode="bicubic", antialias=max(x.shape[2:]) > self.side)
        x = (x - self.mean) / self.std  # this also repeats a grey image for a network that takes three channels
        with devices.autocast(x.device):
            return self.net(x.to(memory_format=torch.channels_last)).float()

    def embed(self, images: Tensor, view: randaugment.View = randaugment.plain) -> Tensor:
        """The features of uint8 images, however many, in eval mode and without gradients."""
        training = self.training
        self.eval()
        features = devices.infer(lambda x: self(view(x)), images, self.mean.device)
        self.train(training)
        return features
