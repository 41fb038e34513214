"""Images to group without labels."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fewlabels import devices, ranks
from fewlabels.answers.cluster_confidence import bank_size
from fewlabels.features import copies, kmeans, neighbours, partition
from fewlabels.features.count import close_counts
from fewlabels.features.encoder import Encoder, MakeBackbone
from fewlabels.features.projection import Projection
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
        return self.found_by(self.search, z)

    def fresh_partition(self, z: Tensor) -> Tensor:
        """Likewise, from a new search among the features z (N, D) of an encoder that has learnt since."""
        if self.args.start == "kmeans":
            return self.first_partition(z)
        features = neighbours.sample(z)
        space = fit_to_cluster(features, None, SEARCH_DIM, self.device)
        return self.found_by(Search(features, space, self.args.n_clusters, self.args.neighbours, self.args.seed), z)

    def found_by(self, search: Search, z: Tensor) -> Tensor:
        found = search.partition.clamp(max=self.args.n_clusters - 1)  # another rank may have chosen the count
        return found if len(found) == len(z) else partition.extended(found, self.neighbours(z))

    def last_search(self, features: Tensor, emphasis: Tensor | None) -> Search:
        """A search to judge the answers by, among the images as the encoder now sees them: all their `features`."""
        size = bank_size(self.args.n_clusters)
        if self.frozen and self.search:
            if self.args.count_chosen or len(self.search.features) <= size:
                return self.search
            features = self.search.features
        features = neighbours.sample(features, size)
        return new_search(self.args, features, fit_to_cluster(features, emphasis, SEARCH_DIM, self.device))


def new_search(args: Settings, features: Tensor, space: Projection) -> Search:
    return Search(features, space, None if args.count_chosen else args.n_clusters, args.neighbours, args.seed)


def with_asked_count(args: Settings, data: Data) -> Settings:
    """The settings with the number of clusters that the flags or the classes give, if any."""
    n, n_clusters = len(data.all.y), args.n_clusters or len(data.classes)
    if n_clusters > MOST_CLUSTERS:
        raise BadInput(f"say how many groups to look for, from 2 to {MOST_CLUSTERS:,}, with --n-clusters N")
    if n < 2:
        raise BadInput("clustering takes at least 2 images")
    if n_clusters > n:
        raise BadInput(f"--n-clusters {n_clusters} is more than the {n} images")
    if n_clusters < 2:
        return args.completed(count_chosen=True)
    return args.completed(n_clusters=n_clusters, count_chosen=vars(args).get("count_chosen", False))


def choose_count(search: Search) -> int:
    best, close = search.counts[0], close_counts(search.counts)
    if best.n_clusters < 2:
        raise BadInput("the images are all alike, so there are no groups to find")
    others = f"Also close: {', '.join(map(str, close))}" if close else "No other number was close"
    say(f"Chose {best.n_clusters} clusters. {others}. Set your own with --n-clusters N.")
    return best.n_clusters


def prepare_untrained(encoder: Encoder, x: Tensor, views: Views, batch: int, device: torch.device) -> None:
    say("The encoder is untrained. Clusters come out far better after pretraining, or with --weights hub.")
    torch.optim.swa_utils.update_bn([views.strong(neighbours.sample(x, batch).to(device))], encoder)
    ranks.agree(encoder)


def fixed_graph(args: Settings, z: Tensor, search: Search) -> Tensor:
    near = partition.neighbour_graph(z, args.n_clusters, args.neighbours)
    if args.start != "graph" or args.first_format == 1:
        return near
    return partition.shielded(near, partition.extended(search.partition, near))


def to_cluster(
    args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device, complete: Complete
) -> Clustering:
    """All the images, for grouping. `views` are for pixels: a table has its own, and there copies count once."""
    ranks.check_batches(args.batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    args, space = with_asked_count(args, data), stored_space(checkpoint, device)

    rows, distinct, features = torch.arange(len(data.all.y)), None, None
    if args.freeze:
        distinct = copies.distinct(data.all.x, data.emphasis) if args.first_format > 1 else rows
        rows = distinct if len(distinct) >= (args.n_clusters or 2) else rows
        x = torch.arange(len(rows), device=device)
        features, emphasis = data.all.x[neighbours.sample(rows)], data.emphasis
    else:
        assert encoder is not None
        x, emphasis = devices.place(data.all.x, device), encoder.emphasis
        if not checkpoint and args.weights == "none":
            prepare_untrained(encoder, x, views, args.batch, device)
        has_started = checkpoint and checkpoint["step"]
        if not has_started and (args.pca or args.start == "graph" or args.count_chosen):
            features = ranks.shared(encoder.embed, neighbours.sample(x))

    search = graph = None
    if features is not None:
        if space is None and (args.freeze or args.pca):
            space = fit_to_cluster(features, emphasis, args.pca or features.shape[1], device)
            ranks.agree(space)
        search = new_search(args, features, space or fit_to_cluster(features, emphasis, SEARCH_DIM, device))
        if not args.n_clusters:
            args = args.completed(n_clusters=ranks.from_rank_zero(partial(choose_count, search)))
    args = complete(len(x), args.completed(n_images=len(x)))

    if args.freeze:
        assert space and search
        z = devices.infer(space, data.all.x, device)[rows]
        graph = fixed_graph(args, z, search)
        views = views_to_cluster(z, graph)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Clustering(*parts, data, x, data.all.y[rows].to(x.device), views, graph, search, distinct=distinct)
