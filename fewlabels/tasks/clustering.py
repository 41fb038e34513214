"""Images to group without labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabels import devices, ranks
from fewlabels.features import copies, kmeans, neighbours, partition
from fewlabels.features.count import close_counts
from fewlabels.features.encoder import MakeBackbone
from fewlabels.features.to_cluster import SEARCH_DIM, Search, fit_to_cluster, views_to_cluster
from fewlabels.features.trunk import Views
from fewlabels.flags import Parser, Settings, count, number, whole
from fewlabels.messages import BadInput, say
from fewlabels.reading.sources import Data
from fewlabels.tasks.parts import Complete, Task, read, stored_space, trunks
from fewlabels.tasks.settings import add_answering_flags, add_flags

MOST_CLUSTERS = 2000
KMEANS_RESTARTS = 5


def add_clustering_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    add_flags(parser, encoder, *weights_aliases)
    add = add_answering_flags(parser, "clustering")
    clusters = number(int, 2, MOST_CLUSTERS, f"2 to {MOST_CLUSTERS:,}")
    add("--n-clusters", type=clusters, help="C (default: the number of classes if known, else it is chosen)")
    add("--pca", type=whole, default=0, help="give the heads so many whitened principal directions; 0 for the features")
    add("--neighbours", type=count, default=15, help="k of the neighbour graph, at most")


@dataclass
class Clustering(Task):
    fixed_graph: Tensor | None  # a table's neighbours never change
    search: Search | None  # among a sample of x, as the encoder saw it at the start

    def neighbours(self, z: Tensor) -> Tensor:
        """Each image's nearest others (N, k), as rows of x. They lie within the search's sample."""
        if self.fixed_graph is not None:
            return self.fixed_graph
        return partition.neighbour_graph(z, self.args.n_clusters, self.args.neighbours)

    def first_partition(self, z: Tensor) -> Tensor:
        """A cluster for each image (N,), as --start says."""
        if self.args.start == "kmeans":
            return kmeans.kmeans(z, self.args.n_clusters, restarts=KMEANS_RESTARTS)
        assert self.search is not None
        found = self.search.best(self.args.n_clusters, self.args.count_chosen)
        return found if len(found) == len(z) else partition.extended(found, self.neighbours(z))

    def last_search(self, features: Tensor, emphasis: Tensor | None) -> Search:
        """A search among the images as the encoder now sees them, given all their `features`."""
        if self.frozen and self.search:
            return self.search
        features = neighbours.sample(features)
        space = fit_to_cluster(features, emphasis, SEARCH_DIM, self.device)
        return Search(features, space, self.args.neighbours, self.args.seed)


def asked_count(args: Settings, data: Data) -> int | None:
    """The number of clusters that the flags or the classes give, if any."""
    n, n_clusters = len(data.all.y), args.n_clusters or len(data.classes)
    if n_clusters > MOST_CLUSTERS:
        raise BadInput(f"say how many groups to look for, from 2 to {MOST_CLUSTERS:,}, with --n-clusters N")
    if n < 2:
        raise BadInput("clustering takes at least 2 images")
    if n_clusters > n:
        raise BadInput(f"--n-clusters {n_clusters} is more than the {n} images")
    return n_clusters if n_clusters > 1 else None


def choose_count(search: Search) -> int:
    best, close = search.counts[0], close_counts(search.counts)
    if best.n_clusters < 2:
        raise BadInput("the images are all alike, so there are no groups to find")
    others = f"Also close: {', '.join(map(str, close))}" if close else "No other number was close"
    say(f"Chose {best.n_clusters} clusters. {others}. Set your own with --n-clusters N.")
    return best.n_clusters


def to_cluster(
    args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device, complete: Complete
) -> Clustering:
    """All the images, for grouping. `views` are for pixels: a table has its own, and there copies count once."""
    ranks.check_batches(args.batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    n_clusters, space = asked_count(args, data), stored_space(checkpoint, device)
    args = args.completed(count_chosen=vars(args).get("count_chosen", n_clusters is None))
    rows, features, emphasis = torch.arange(len(data.all.y)), None, data.emphasis
    distinct = None
    if args.freeze:
        distinct = copies.distinct(data.all.x, emphasis) if args.first_format > 1 else rows
        rows = distinct if len(distinct) >= (n_clusters or 2) else rows
        x, features = torch.arange(len(rows), device=device), data.all.x[neighbours.sample(rows)]
    else:
        assert encoder is not None
        x, emphasis = devices.place(data.all.x, device), encoder.emphasis
        if not checkpoint and args.weights == "none":
            say("The encoder is untrained. Clusters come out far better after pretraining, or with --weights hub.")
            torch.optim.swa_utils.update_bn([views.strong(neighbours.sample(x, args.batch).to(device))], encoder)
            ranks.agree(encoder)
        if not (checkpoint and checkpoint["step"]) and (args.pca or args.start == "graph" or not n_clusters):
            features = ranks.shared(encoder.embed, neighbours.sample(x))

    search = None
    if features is not None:
        if space is None and (args.freeze or args.pca):
            space = fit_to_cluster(features, emphasis, args.pca or features.shape[1], device)
            ranks.agree(space)
        searched = space or fit_to_cluster(features, emphasis, SEARCH_DIM, device)
        search = Search(features, searched, args.neighbours, args.seed)
        if n_clusters is None:
            n_clusters = ranks.from_rank_zero(lambda: choose_count(search))
    args = complete(len(x), args.completed(n_clusters=n_clusters, n_images=len(x)))

    graph = None
    if args.freeze:
        assert space is not None
        z = devices.infer(space, data.all.x, device)[rows]
        graph = partition.neighbour_graph(z, args.n_clusters, args.neighbours)
        if args.start == "graph" and args.first_format > 1:
            assert search is not None
            found = search.best(args.n_clusters, args.count_chosen)
            graph = partition.shielded(graph, partition.extended(found, graph))
        views = views_to_cluster(z, graph)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Clustering(*parts, data, x, data.all.y[rows].to(x.device), views, graph, search, distinct=distinct)
