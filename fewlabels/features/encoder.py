"""A backbone with what it needs around it: resizing, normalisation, mixed precision and inference in chunks."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import randaugment
import wrn
from fewlabels import devices
from fewlabels.messages import BadInput

MakeBackbone = Callable[[wrn.Spec], nn.Module]

STATISTICS = {  # the mean and standard deviation by which an encoder's input is normalised
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar-scan": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
}
MIN_SIDE = 8


class Encoder(nn.Module):
    """Images in [0, 1], (N, C, H, W), to fp32 features (N, dim).

    With a `side`, images are first resized to it. `Encoder(shape, **encoder.spec)` builds the same network again.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        name: str,
        channels: int = 3,
        stem: str = "3x3",
        side: int = 0,
        stats: str = "cifar",
        make_backbone: MakeBackbone = wrn.backbone,
    ) -> None:
        super().__init__()
        if name in (*wrn.RESNETS, "dinov2-small"):
            channels = 3
        if min(shape[1:]) < MIN_SIDE:
            raise BadInput(f"the images are {shape[2]}×{shape[1]} pixels; the least is {MIN_SIDE}×{MIN_SIDE}")
        if shape[0] > channels:
            raise BadInput("this encoder was trained on grey images, and these are in colour")
        self.spec: dict[str, Any] = {"name": name, "channels": channels, "stem": stem, "side": side, "stats": stats}
        self.side = side
        self.dtype = torch.float32  # of the backbone's arithmetic
        try:
            self.net = make_backbone(wrn.Spec(name, channels, stem, side))
        except ValueError as error:
            raise BadInput(f"cannot build --encoder {name}: {error}") from None
        for buffer, values in zip(("mean", "std"), STATISTICS[stats], strict=True):
            self.register_buffer(buffer, torch.tensor(values[:channels]).view(-1, 1, 1))
        self.dim, self.footprint, self.strides_on_a_pixel = self.measure(shape)

    @torch.no_grad()
    def measure(self, shape: Sequence[int]) -> tuple[int, int, bool]:
        """For one image: the number of features, that of numbers in the largest activation, and whether a strided
        convolution meets a map that is one pixel wide."""
        sizes = [shape[0] * shape[1] * shape[2]]
        strided_sides: list[int] = []

        def record(module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
            if isinstance(module, nn.Conv2d) and max(module.stride) > 1:
                strided_sides.extend(inputs[0].shape[2:])
            if isinstance(output, Tensor):
                sizes.append(output.numel())

        hooks = [module.register_forward_hook(record) for module in self.net.modules()]
        features = self.eval()(torch.zeros(1, *shape))
        self.train()
        for hook in hooks:
            hook.remove()
        if features.ndim != 2:
            raise BadInput(f"a backbone must give features (B, D), and this one gives {tuple(features.shape)}")
        return features.shape[1], max(sizes), 1 in strided_sides

    @property
    def emphasis(self) -> Tensor | None:
        """(dim,) how much each feature should count in a distance, if the backbone says so."""
        return getattr(self.net, "emphasis", None)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def run_on(self, device: torch.device, precision: str) -> "Encoder":
        self.dtype = devices.dtype_for(precision, device)
        if device.type == "cpu" and self.strides_on_a_pixel:
            self.dtype = torch.float32  # in bf16, torch's CPU kernel leaves part of that layer's gradient unwritten
        return devices.to_device(self, device)

    def forward(self, x: Tensor) -> Tensor:
        if self.side and x.shape[2:] != (self.side, self.side):
            x = F.interpolate(x, (self.side, self.side), mode="bicubic", antialias=max(x.shape[2:]) > self.side)
        x = (x - self.mean) / self.std  # this also repeats a grey image for a network that takes three channels
        if self.dtype == torch.float32:
            return self.net(x.to(memory_format=torch.channels_last))
        with devices.autocast(x.device, self.dtype):
            return self.net(x.to(memory_format=torch.channels_last)).float()

    def embed(self, images: Tensor, view: randaugment.View = randaugment.plain) -> Tensor:
        """The features of uint8 images, however many, in eval mode and without gradients."""
        training = self.training
        self.eval()
        features = devices.infer(lambda x: self(view(x)), images, self.device, self.footprint)
        self.train(training)
        return features

    def digest(self) -> bytes:
        """Encoders with the same digest give the same features."""
        layers = [type(module).__name__ for module in self.net.modules()]  # a copied script may build other ones
        digest = hashlib.sha256(json.dumps([self.spec, layers, self.dim, self.device.type, str(self.dtype)]).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.digest()
