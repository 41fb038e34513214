"""The data of a format-1 run that is resumed, with the splits, the labels and the fingerprint that it had."""

import hashlib
import itertools
import json
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fewlabels.flags import Settings
from fewlabels.messages import BadInput
from fewlabels.reading import arrays, checks, datasets, format_1, label_files
from fewlabels.reading.contents import EncoderFor, read_contents
from fewlabels.reading.folders import find_images
from fewlabels.reading.image_names import Finder
from fewlabels.reading.label_columns import Columns
from fewlabels.reading.listing import Listing
from fewlabels.reading.shape import Shape
from fewlabels.reading.sources import Data, as_data

MOST_COLUMNS = 8


def list_dataset(dataset: str, data_dir: Path) -> Listing:
    path = Path(dataset).expanduser()
    if datasets.is_benchmark(dataset) or not path.exists():
        return datasets.list_datasets(dataset, data_dir, format_1.layout)
    if path.is_dir():
        names, _ = find_images(path, drawn={})
        return Listing(names, *format_1.layout(dataset, names), [path / name for name in names])
    listing = arrays.list_arrays(path, frozenset({"-1"}))
    return listing.take([row for row, name in enumerate(listing.names) if not name.startswith("val/")])


def labellings(path: Path, find: Finder) -> Iterator[dict[int, str]]:
    """Every way to read a label file with all its labels as plain text. The fingerprint tells which the run took."""
    numbered = itertools.permutations(map(str, range(1, MOST_COLUMNS + 1)), 2)
    for columns in [Columns(), *itertools.starmap(Columns, numbered)]:
        with suppress(BadInput):
            pairs = label_files.names_and_labels(label_files.table_in(path, find, columns), find, columns)
            found = ((find(name).rows, label) for name, label in pairs if label)
            yield {rows[0]: unicodedata.normalize("NFC", label) for rows, label in found if rows}


def read(args: Settings, shape: Shape, encoder_for: EncoderFor | None) -> Data:
    dataset, *more = datasets.listed(args.dataset)
    label_paths = datasets.label_paths(args.labels)
    if more or label_paths[1:]:
        raise BadInput(f"the run in {args.resume} had one --dataset, and no more than one --labels")
    whole = list_dataset(dataset, Path(args.data_dir).expanduser()).training_first()
    checks.check_kind(whole, shape, dataset)
    contents = read_contents(whole, args.image_size, shape, None)
    own = contents.listing.training_first()
    pixels = contents.x.permute(0, 2, 3, 1) if contents.x.ndim == 4 else contents.x
    about = zlib.crc32(pixels.numpy().data), [own.held_out.count(False), *shape], own.names

    def fingerprint(listing: Listing) -> str:
        return hashlib.sha256(json.dumps([*about, listing.ordered_classes(), listing.labels]).encode()).hexdigest()[:16]

    listing = own
    for path in label_paths:
        for given in labellings(path, Finder(whole.names, datasets.folder_name(dataset))):
            by_name = {whole.names[row]: label for row, label in given.items()}
            listing = replace(own, labels=[by_name.get(name, "") for name in own.names], classes=[])
            if fingerprint(listing) == args.fingerprint:
                break
    if encoder_for and fingerprint(listing) == args.fingerprint:
        contents = replace(read_contents(own, args.image_size, shape, encoder_for), skipped=contents.skipped)
    data = as_data(replace(contents, listing=listing), listing.ordered_classes(), fingerprint(listing))
    return replace(data, summary=checks.summary(listing, data.classes, shape, {"unreadable files": len(data.skipped)}))
