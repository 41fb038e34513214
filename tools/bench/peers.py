"""Other projects' code, set up for benchmark.py to time. None is a dependency, so each is imported where it is used."""

import argparse
import contextlib
import copy
import importlib.util
import io
import random
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from bench import baselines
from bench.baselines import CLASSES, Recipe
from fewlabels.flags import Settings

# semilearn imports these for text, audio, ViTs and logging. FixMatch on a Wide ResNet calls none of them.
UNUSED = """aim wandb torchaudio ruamel ruamel.yaml progress progress.bar skimage skimage.util timm timm.models
timm.models.layers transformers transformers.data transformers.file_utils transformers.tokenization_utils_base
torch.utils.tensorboard"""


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def semilearn_recipe(device: torch.device, images: np.ndarray, args: Settings) -> Recipe:
    """semilearn's FixMatch as set for classic CIFAR-10: its transforms, WRN, `train_step`, update hook and EMA hook."""
    sys.modules.update({name: mock.MagicMock() for name in UNUSED.split()})
    from semilearn.algorithms.fixmatch import FixMatch
    from semilearn.nets.wrn import wrn_28_2

    # fmt: off
    settings = argparse.Namespace(
        algorithm="fixmatch", dataset="cifar10", data_dir="", num_classes=CLASSES, num_labels=4 * CLASSES, img_size=32,
        crop_ratio=0.875, include_lb_to_ulb=True, ulb_num_labels=None, lb_imb_ratio=1, ulb_imb_ratio=1, seed=0,
        epoch=1024, num_train_iter=2**20, num_warmup_iter=0, num_eval_iter=2**20, num_log_iter=2**20, optim="SGD",
        lr=0.03, momentum=0.9, weight_decay=5e-4, layer_decay=1.0, clip_grad=0, ema_m=0.999, ulb_loss_ratio=1.0, T=0.5,
        p_cutoff=0.95, hard_label=True, use_cat=True, amp=False, use_pretrain=False, pretrain_path="", resume=False,
        save_name="", save_dir="", gpu=None, rank=0, distributed=False, world_size=1, use_wandb=False, use_aim=False,
    )
    # fmt: on
    labels = np.arange(len(images)) % CLASSES
    split = images[: 4 * CLASSES], labels[: 4 * CLASSES], images, labels
    with (
        mock.patch("torchvision.datasets.CIFAR10", return_value=SimpleNamespace(data=images, targets=labels)),
        mock.patch("semilearn.datasets.cv_datasets.cifar.split_ssl_data", return_value=split),  # it would write files
        mock.patch.object(FixMatch, "set_data_loader"),  # every recipe is fed by the same DataLoader
        contextlib.redirect_stdout(io.StringIO()),
    ):
        algorithm = FixMatch(settings, wrn_28_2)
    algorithm.model.to(device)
    algorithm.call_hook("before_run", "EMAHook")

    def draw() -> list[Tensor]:
        x, u = (
            default_collate(random.choices(algorithm.dataset_dict[name], k=n))
            for name, n in (("train_lb", args.batch), ("train_ulb", args.unlabelled_batch))
        )
        return [x["x_lb"], x["y_lb"], u["x_ulb_w"], u["x_ulb_s"]]

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        with amp():
            algorithm.out_dict, algorithm.log_dict = algorithm.train_step(*batch)
        for hook in ("ParamUpdateHook", "EMAHook"):
            algorithm.call_hook("after_train_step", hook)

    return Recipe(draw, train)


def lightly_recipe(device: torch.device, images: np.ndarray, args: Settings) -> Recipe:
    """lightly's transform, head, loss and momentum update, on our ResNet. The loss is symmetric, as ours is."""
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import update_momentum
    from lightly.transforms import MoCoV2Transform

    encoder, dim = baselines.backbone(args, images, device)
    query = nn.Sequential(encoder, MoCoProjectionHead(dim, args.hidden, args.hidden // 8)).to(device)
    key, update = copy.deepcopy(query).requires_grad_(False), baselines.updater(args, query)
    criterion = NTXentLoss(args.temperature, memory_bank_size=(args.queue, args.hidden // 8)).to(device)
    transform = MoCoV2Transform(input_size=images.shape[1], min_scale=args.min_area)

    def train(batch: list[Tensor], amp: Callable[[], torch.autocast]) -> None:
        update_momentum(query, key, args.momentum)
        with amp():
            q, k = query(torch.cat(batch)), key(torch.cat(batch[::-1]))
        update(criterion(q.float(), k.float()))

    return Recipe(lambda: baselines.sample(images, args.batch, [transform])[0], train)  # type: ignore[arg-type,return-value]


def kornia_view(device: torch.device, images: np.ndarray, name: str, n: int) -> Callable[[], object]:
    """kornia's nearest to the view of this name. Its RandAugment picks operations for a batch, not for each image."""
    import kornia.augmentation as K

    size = images.shape[1:3]
    if name == "strong":
        stages = [K.RandomCrop(size, padding=size[0] // 8, padding_mode="reflect"), K.auto.RandAugment(2, 10)]
    elif name == "cdc_strong":
        stages = [K.RandomResizedCrop(size, cropping_mode="resample"), K.auto.RandAugment(4, 10)]
    else:
        stages = [K.RandomResizedCrop(size, cropping_mode="resample"), K.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8)]
        stages += [K.RandomGrayscale(p=0.2), K.RandomGaussianBlur(3, (0.1, 2), p=0.5)]
    cutout = [K.RandomErasing((0.25, 0.25), (1, 1), value=0.5, p=1)] * (name != "moco")
    pipeline = nn.Sequential(stages[0], K.RandomHorizontalFlip(), *stages[1:], *cutout)
    x = torch.from_numpy(images[:n]).permute(0, 3, 1, 2).contiguous().to(device)
    return torch.no_grad()(lambda: pipeline(x / 255))


def sklearn_call(
    name: str, x: np.ndarray, truth: np.ndarray, clusters: np.ndarray, conf: np.ndarray
) -> Callable[[], object]:
    """What scikit-learn, with SciPy, offers for the metric or the search of this name."""
    from scipy.optimize import linear_sum_assignment
    from sklearn import calibration, cluster, linear_model, metrics, neighbors, pipeline, preprocessing

    from fewlabels.features import neighbours

    def accuracy() -> float:
        counts = metrics.cluster.contingency_matrix(truth, clusters)
        return counts[linear_sum_assignment(counts, maximize=True)].sum() / len(truth)

    probe = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=200))
    anchors, test = x[:: -(-len(x) // neighbours.ANCHORS)], len(x) // 5
    calls: dict[str, Callable[[], object]] = {
        "acc": accuracy,
        "nmi": partial(metrics.normalized_mutual_info_score, truth, clusters),
        "ami": partial(metrics.adjusted_mutual_info_score, truth, clusters),
        "ari": partial(metrics.adjusted_rand_score, truth, clusters),
        "ece": partial(calibration.calibration_curve, truth == clusters, conf, n_bins=15),
        "silhouette": partial(metrics.silhouette_score, x, clusters),
        "davies_bouldin": partial(metrics.davies_bouldin_score, x, clusters),
        "linear probe": lambda: probe.fit(x[test:], clusters[test:]).score(x[:test], clusters[:test]),
        "neighbours": lambda: neighbors.NearestNeighbors(n_neighbors=16).fit(anchors).kneighbors(x),
        "k-means": lambda: cluster.KMeans(truth.max() + 1, n_init=1, max_iter=25, tol=0).fit(x),
    }
    return calls[name]
