"""A finished run as a plain module, from uint8 images to answers. --predict, load_model and export all use it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import randaugment
from fewlabels import devices
from fewlabels.features.trunk import Trunk
from fewlabels.messages import BadInput
from fewlabels.reading.sources import Shape

Answers = dict[str, Tensor]


class Fitted(nn.Module):
    """A part of a model that is fitted after training. It is nothing but its tensors: `Kind(**part.tensors())`."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


class Model(nn.Module):
    """Calling it on one batch of uint8 images (B, *shape) gives a tensor (B,) for each column of the answers.

    `novelty` and `confidence` are fitted when training ends. A model without them has no novelty, and its confidence
    is the method's own probability.
    """

    def __init__(self, trunk: Trunk, head: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.trunk, self.head, self.shape = trunk, head, shape
        self.novelty: nn.Module | None = None  # features (B, D) -> (B,)
        self.confidence: nn.Module | None = None  # z, the method's probabilities (B, C), novelty -> probabilities

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    def fitted(self) -> dict[str, dict[str, Tensor]]:
        parts = {"novelty": self.novelty, "confidence": self.confidence}
        return {name: dict(part.named_buffers(recurse=False)) for name, part in parts.items() if part is not None}

    def check(self, images: Tensor) -> None:
        """A float image could lie in [0, 1] or in [0, 255], or be normalised, and only its owner knows which."""
        if self.trunk.encoder is None:
            wanted, fits = "float", images.is_floating_point()
        else:
            wanted, fits = "uint8", images.dtype == torch.uint8
        if not fits or tuple(images.shape[1:]) != tuple(self.shape):
            sides = " × ".join(map(str, self.shape))
            raise BadInput(f"the model takes {wanted} of shape N × {sides}, not {images.dtype} of {[*images.shape]}")

    def forward(self, images: Tensor) -> Answers:
        self.check(images)
        encoder = self.trunk.encoder
        return self.answer(images.float() if encoder is None else encoder(randaugment.plain(images)))

    def answer(self, features: Tensor) -> Answers:
        raise NotImplementedError

    def doubted(self, features: Tensor, z: Tensor, p: Tensor) -> tuple[Tensor, Answers]:
        """The probabilities to report, in place of the method's own p; and the novelty, if there is one."""
        if self.novelty is None:
            return p, {}
        novelty = self.novelty(features)
        return p if self.confidence is None else self.confidence(z, p, novelty), {"novelty": novelty}

    def features(self, images: Tensor) -> Tensor:
        """The encoder's features (N, D) of any number of images."""
        self.check(images)
        return images.float() if self.trunk.encoder is None else self.trunk.encoder.embed(images)

    def chunks(self, features: Tensor) -> Sequence[Tensor]:
        return features.split(devices.chunk_rows(devices.HEAD_FOOTPRINT, self.device))

    @torch.no_grad()
    def answers(self, features: Tensor) -> Answers:
        """The answers, on the CPU, for any number of images' `features`."""
        parts = [self.answer(chunk.to(self.device)) for chunk in self.chunks(features)]
        return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


class Classifier(Model):
    """Its answers are `label` and `runner_up`, as positions in `classes`; `confidence`; and `novelty`."""

    def __init__(self, trunk: Trunk, head: nn.Module, shape: Shape, classes: list[str]) -> None:
        super().__init__(trunk, head, shape)
        self.classes = classes

    def assess(self, features: Tensor) -> tuple[Tensor, Answers]:
        z = self.trunk.space(features)
        return self.doubted(features, z, self.head(z).softmax(1))

    def answer(self, features: Tensor) -> Answers:
        p, novelty = self.assess(features)
        best, classes = p.topk(2)
        return {"label": classes[:, 0], "confidence": best[:, 0], **novelty, "runner_up": classes[:, 1]}

    def probabilities(self, images: Tensor) -> Tensor:
        """(N, C), in the order of `classes`."""
        return devices.infer(lambda features: self.assess(features)[0], self.features(images), self.device)


class Clusterer(Model):
    """Its answers are `cluster`, `confidence` and `novelty`. The head picks the cluster, and the calibrator, if there
    is one, says how likely that is."""

    def __init__(
        self, trunk: Trunk, head: nn.Module, shape: Shape, n_clusters: int, calibrator: nn.Module | None
    ) -> None:
        super().__init__(trunk, head, shape)
        self.n_clusters, self.calibrator = n_clusters, calibrator

    def answer(self, features: Tensor) -> Answers:
        z = self.trunk.space(features)
        logits = self.head(z)
        cluster = logits.argmax(1)
        p = (logits if self.calibrator is None else self.calibrator(z)).softmax(1)
        p, novelty = self.doubted(features, z, p)
        return {"cluster": cluster, "confidence": p.gather(1, cluster[:, None])[:, 0], **novelty}
