"""From settings to what a script trains: an encoder, a tensor x, and views of it.

A frozen encoder is a kind of data. Then x holds row numbers, the views give rows of its features, and the script's
encoder has no weights, so a script never needs to ask which kind it has.
"""

from fewlabels.features.trunk import Trunk, Views
from fewlabels.tasks.classification import Classification, add_classifying_flags, to_classify
from fewlabels.tasks.clustering import Clustering, add_clustering_flags, to_cluster
from fewlabels.tasks.parts import Task, read, stored, to_pretrain
from fewlabels.tasks.settings import add_flags, benchmark, facts, usual_preset

__all__ = [
    "Classification",
    "Clustering",
    "Task",
    "Trunk",
    "Views",
    "add_classifying_flags",
    "add_clustering_flags",
    "add_flags",
    "benchmark",
    "facts",
    "read",
    "stored",
    "to_classify",
    "to_cluster",
    "to_pretrain",
    "usual_preset",
]
