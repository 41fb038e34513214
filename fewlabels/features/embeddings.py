"""A frozen encoder's features: computed once for each image, and cached on the disk."""

import contextlib
import hashlib
import json
import sqlite3

import torch
from torch import Tensor

import randaugment
from fewlabels import devices
from fewlabels.features.encoder import Encoder
from fewlabels.messages import BadInput, Progress
from fewlabels.reading.image_folder import cache_dir


def cached(encoder: Encoder, x: Tensor) -> Tensor:
    """The features (N, D) of uint8 images, on the host."""
    path = cache_dir() / "features.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as cache:
            return fill(cache, encoder.eval(), x)
    except sqlite3.Error as error:
        raise BadInput(f"the cache {path} cannot be used ({error}); it is safe to delete") from None


@torch.no_grad()
def fill(cache: sqlite3.Connection, encoder: Encoder, x: Tensor) -> Tensor:
    """An image is known by its pixels and the encoder's weights, so adding ten photos to a folder embeds ten."""
    device = encoder.device
    made_by = hashlib.sha256(encoder.digest() + json.dumps(x.shape[1:]).encode())
    keys = [hashlib.sha256(made_by.digest() + image.permute(1, 2, 0).numpy().tobytes()).digest() for image in x]
    cache.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
    features, missing = torch.empty(len(x), encoder.dim), []
    for row, key in enumerate(keys):
        if found := cache.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone():
            features[row] = torch.frombuffer(bytearray(found[0]), dtype=torch.float32)
        else:
            missing.append(row)
    size = devices.chunk_rows(encoder.footprint, device)
    progress = Progress("embedding", 0, len(missing), "Try --encoder-size 112, or --encoder resnet18.")
    for start in range(0, len(missing), size):
        rows = missing[start : start + size]
        features[rows] = encoder(randaugment.plain(x[rows].to(device))).cpu()
        with cache:
            values = [(keys[row], features[row].numpy().tobytes()) for row in rows]
            cache.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", values)
        progress.show(start + len(rows))
    return features
