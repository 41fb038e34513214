"""Images to group without labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabels import devices, ranks
from fewlabels.features import neighbours, partition, table
from fewlabels.features.encoder import MakeBackbone
from fewlabels.features.projection import Projection
from fewlabels.features.trunk import Views
from fewlabels.flags import Parser, Settings, count, number, whole
from fewlabels.messages import BadInput, say
from fewlabels.tasks.parts import Complete, Task, read, stored_space, trunks
from fewlabels.tasks.settings import add_answering_flags, add_flags

MOST_CLUSTERS = 2000
PROJECTION_SAMPLE = 10_000  # images to which a trained encoder's projection is fitted


def add_clustering_flags(parser: Parser, encoder: str, *weights_aliases: str) -> None:
    add_flags(parser, encoder, *weights_aliases)
    add = add_answering_flags(parser, "clustering")
    clusters = number(int, 2, MOST_CLUSTERS, f"2 to {MOST_CLUSTERS:,}")
    add("--n-clusters", type=clusters, help="C (default: the number of classes, if known)")
    add("--pca", type=whole, default=0, help="give the heads so many whitened principal directions; 0 for the features")
    add("--neighbours", type=count, default=15, help="k of the neighbour graph, at most")


@dataclass
class Clustering(Task):
    fixed_graph: Tensor | None  # a table's neighbours never change

    def neighbours(self, z: Tensor) -> Tensor:
        """Each image's nearest others (N, k), as rows of x."""
        if self.fixed_graph is not None:
            return self.fixed_graph
        return partition.neighbour_graph(z, self.args.n_clusters, self.args.neighbours)

    def first_partition(self, z: Tensor) -> Tensor:
        """A cluster for each image (N,), as --start says."""
        return partition.first_partition(z, self.args.n_clusters, self.args.start, self.args.neighbours)


def to_cluster(
    args: Settings, make_backbone: MakeBackbone, views: Views, device: torch.device, complete: Complete
) -> Clustering:
    """All the images, for grouping. `views` are for pixels: a table has its own."""
    ranks.check_batches(args.batch)
    args, data, encoder, checkpoint = read(args, make_backbone, device)
    n, n_clusters = len(data.all.y), args.n_clusters or len(data.classes)
    if not 2 <= n_clusters <= MOST_CLUSTERS:
        raise BadInput(f"say how many groups to look for, from 2 to {MOST_CLUSTERS:,}, with --n-clusters N")
    if n_clusters > n:
        raise BadInput(f"--n-clusters {n_clusters} is more than the {n} images")
    args = complete(n, args.completed(n_clusters=n_clusters, n_images=n))

    space, graph = stored_space(checkpoint, device), None
    if args.freeze:
        features = data.all.x
        if space is None:
            space = Projection(features.shape[1], args.pca or features.shape[1]).to(device)
            table.fit_to_cluster(space, features, data.emphasis)
            ranks.agree(space)
        z = devices.infer(space, features, device)
        graph = partition.neighbour_graph(z, n_clusters, args.neighbours)
        views, x = table.views_to_cluster(z, graph), torch.arange(n, device=device)
    else:
        assert encoder is not None
        x = devices.place(data.all.x, device)
        if not checkpoint and args.weights == "none":
            say("The encoder is untrained. Clusters come out far better after pretraining, or with --weights hub.")
            torch.optim.swa_utils.update_bn([views.strong(neighbours.sample(x, args.batch).to(device))], encoder)
            ranks.agree(encoder)
        if args.pca and space is None:
            space = Projection(encoder.dim, args.pca).to(device)
            features = ranks.shared(encoder.embed, neighbours.sample(x, PROJECTION_SAMPLE))
            table.fit_to_cluster(space, features, encoder.emphasis)
            ranks.agree(space)
    parts = args, device, *trunks(args, encoder, space), data.shape, data.classes, checkpoint
    return Clustering(*parts, data, x, data.all.y.to(x.device), views, graph)
