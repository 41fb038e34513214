"""What is fitted to a model when its training ends."""

from torch import Tensor

from fewlabels.answers.models import Model


def restore(model: Model, fitted: dict[str, dict[str, Tensor]]) -> None:
    assert not fitted
