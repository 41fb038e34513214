"""The sections on search and metrics, each at a usual size and at ten times that."""

import importlib.metadata
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import eval_cluster
import pec_cdc
from bench import peers
from bench.clocks import peak
from bench.common import Call, Row, Times, options, run_script, settings, single, sizes
from bench.synthetic import CLUSTERS, blobs, write_embeddings, write_tables, written
from fewlabels import devices
from fewlabels.features import kmeans, neighbours
from fewlabels.features.trunk import Trunk

START_ROWS = 1000


def our_selection(device: torch.device, variant: str, n: int) -> Call:
    args = settings(f"pec_cdc --preset frozen --variant {variant} --n-clusters {CLUSTERS}")
    z, _, cluster, _ = (torch.from_numpy(array).to(device) for array in blobs(n, args.pca))
    model = devices.to_device(pec_cdc.PECCDC(args, Trunk(None, None, args.pca), n), device)
    pec_cdc.start(args, model, z[:START_ROWS], z[:START_ROWS], cluster[:START_ROWS])
    near = torch.randint(n, (n, args.neighbours), device=device)
    return partial(pec_cdc.choose_pseudo_labels, args, model, None, z, near)


def on_blobs(device: torch.device, name: str, n: int, width: int, ours: bool) -> Call:
    """The metric or the search of this name: ours, or scikit-learn's."""
    x, truth, clusters, confidence = blobs(n, width)
    if name == "neighbours":  # of unit vectors, the nearest by distance are the nearest by inner product
        x = F.normalize(torch.from_numpy(x)).numpy()
    if not ours:
        return peers.sklearn_call(name, x, truth, clusters, confidence)
    z, counts, test = torch.from_numpy(x).to(device), partial(eval_cluster.confusion, truth, clusters), n // 5
    calls: dict[str, Call] = {
        "acc": lambda: eval_cluster.accuracy(counts()),
        "nmi": lambda: eval_cluster.nmi(counts()),
        "ami": lambda: eval_cluster.ami(counts()),
        "ari": lambda: eval_cluster.ari(counts()),
        "ece": partial(eval_cluster.ece, confidence, truth == clusters),
        "silhouette": partial(eval_cluster.silhouette, x, clusters),
        "davies_bouldin": partial(eval_cluster.davies_bouldin, x, clusters),
        "linear probe": partial(eval_cluster.linear_probe, x[test:], clusters[test:], x[:test], clusters[:test]),
        "neighbours": partial(neighbours.nearest_others, z, 15),
        "k-means": partial(kmeans.kmeans, z, CLUSTERS),
    }
    return calls[name]


def sklearn_rows(name: str, usual: int, width: int, device: str = "cpu", tuned: bool = False) -> Iterator[Row]:
    if peers.installed("sklearn"):
        importlib.import_module("sklearn.cluster")  # once, and not in every fork
    for n in sizes(usual):
        ours = peak(device, tuned, on_blobs, name, n, width, True)
        other = peak("cpu", False, on_blobs, name, n, width, False)
        size = f"{n:,} × {width}" if width > 1 else f"{n:,}"
        yield Row(f"{name}, {size}", single(ours), "scikit-learn", other, "sklearn")


def growth_rows(case: str, measure: Callable[[int], Callable[[], Times]]) -> Iterator[Row]:
    """The usual size, then the larger one beside it."""
    usual, large = sizes(50_000)
    first = measure(usual)
    yield Row(case.format(usual), single(first))
    yield Row(case.format(large), single(measure(large)), f"ours on {usual:,}", first)


def search() -> Iterator[Row]:
    """With 100 clusters. Both neighbour searches find 15 among the same rows; k-means has at most 25 rounds."""
    for variant in ("pec-neighbours", "pec-cdc"):
        measure = partial(peak, options.device, True, our_selection, variant)
        yield from growth_rows(f"selection, {variant}, {{:,}} images", measure)
    for name in ("neighbours", "k-means"):
        yield from sklearn_rows(name, 5000, 128, options.device, tuned=True)

    def whole_run(n: int) -> Callable[[], Times]:
        brief = ["--epochs", 1] if options.quick else []
        flags = "--dataset", partial(written, write_embeddings, "embeddings.npz", n), *brief
        return peak(options.device, True, run_script, "pec_cdc", *flags)

    yield from growth_rows("whole pec_cdc.py run, {:,} × 384", whole_run)


def metrics() -> Iterator[Row]:
    """With 100 classes and clusters, on the CPU. `acc` is set beside SciPy's matching."""
    for name in ("acc", "nmi", "ami", "ari", "ece"):
        yield from sklearn_rows(name, 50_000, 1)
    for name, usual in (("silhouette", 2000), ("davies_bouldin", 50_000), ("linear probe", 5000)):
        yield from sklearn_rows(name, usual, 128)

    def score(n: int) -> Callable[[], Times]:
        answers, truth = (
            partial(lambda name: written(write_tables, "tables", n) / name, name)
            for name in ("assignments.csv", "truth.csv")
        )
        return peak("cpu", False, run_script, "eval_cluster", answers, "--labels", truth)

    yield from growth_rows("eval_cluster.py, a CSV of {:,} rows", score)
