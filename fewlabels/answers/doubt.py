"""The parts of a model that are fitted when its training ends: its novelty and its confidence."""

import torch
from torch import Tensor

from fewlabels import devices
from fewlabels.answers import cluster_confidence, label_confidence, novelty
from fewlabels.answers.models import Classifier, Clusterer, Model
from fewlabels.features.to_classify import Survey
from fewlabels.features.to_cluster import Search


def restore(model: Model, fitted: dict[str, dict[str, Tensor]]) -> None:
    if "novelty" in fitted:
        model.novelty = novelty.Novelty(**fitted["novelty"])
    if "confidence" in fitted:
        kind = (
            label_confidence.LabelConfidence if isinstance(model, Classifier) else cluster_confidence.ClusterConfidence
        )
        model.confidence = kind(**fitted["confidence"])


def head_outputs(model: Model, features: Tensor) -> tuple[Tensor, Tensor]:
    """z (N, P), and the head's probabilities (N, C)."""
    z = devices.infer(model.trunk.space, features, model.device)
    return z, devices.infer(model.head, z, model.device).softmax(1)


@torch.no_grad()
def fit_label_confidence(model: Classifier, features: Tensor, survey: Survey) -> None:
    z, p = head_outputs(model, features[survey.rows.to(features.device)])
    fitted = label_confidence.fit(z.cpu(), p.cpu(), survey.graph, survey.labels[survey.rows])
    model.confidence = fitted.to(model.device)


@torch.no_grad()
def fit_cluster_confidence(model: Clusterer, search: Search) -> None:
    z, p = head_outputs(model, search.features)
    model.confidence = cluster_confidence.fit(z, p, search.x, search.counts)
