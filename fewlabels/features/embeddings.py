"""A frozen encoder's features: computed once for each image, cached on the disk, and whitened."""

import contextlib
import hashlib
import json
import sqlite3

import torch
from torch import Tensor, nn

import randaugment
import wrn
from fewlabels import devices
from fewlabels.features import neighbours
from fewlabels.messages import BadInput, Progress
from fewlabels.reading.image_folder import cache_dir


def cached(encoder: wrn.Encoder | None, x: Tensor) -> Tensor:
    """The features (N, D) of uint8 images, on the host. Without an encoder, x is a table of features already."""
    if encoder is None:
        return x
    path = cache_dir() / "features.sqlite"

    def read_or_compute() -> Tensor:
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=600)) as cache:
                return fill(cache, encoder.eval(), x)
        except sqlite3.Error as error:
            raise BadInput(f"the cache {path} cannot be used ({error}); it is safe to delete") from None

    return devices.from_rank_zero(read_or_compute)


@torch.no_grad()
def fill(cache: sqlite3.Connection, encoder: wrn.Encoder, x: Tensor) -> Tensor:
    """An image is known by its pixels and the encoder's weights, so adding ten photos to a folder embeds ten."""
    device = encoder.mean.device
    made_by = hashlib.sha256(json.dumps([encoder.spec, encoder.dim, device.type, x.shape[1:]]).encode())
    for tensor in encoder.state_dict().values():
        made_by.update(tensor.cpu().contiguous().numpy().data)
    keys = [hashlib.sha256(made_by.digest() + image.permute(1, 2, 0).numpy().tobytes()).digest() for image in x]
    cache.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
    features, missing = torch.empty(len(x), encoder.dim), []
    for row, key in enumerate(keys):
        if found := cache.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone():
            features[row] = torch.frombuffer(bytearray(found[0]), dtype=torch.float32)
        else:
            missing.append(row)
    size = 256 if device.type == "cuda" else 16
    progress = Progress("embedding", 0, len(missing), "Try --encoder-size 112, or --encoder resnet18.")
    for start in range(0, len(missing), size):
        rows = missing[start : start + size]
        features[rows] = encoder(randaugment.plain(x[rows].to(device))).cpu()
        with cache:
            values = [(keys[row], features[row].numpy().tobytes()) for row in rows]
            cache.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", values)
        progress.show(start + len(rows))
    return features


class Frozen(nn.Module):
    """uint8 images, or the rows of a table, to whitened features on the device."""

    def __init__(self, encoder: wrn.Encoder | None, inputs: int) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False) if encoder else None
        self.whiten = neighbours.Whitener(inputs)
        self.dim = self.whiten.dim

    def forward(self, x: Tensor, fit_rows: int = 0) -> Tensor:
        """With `fit_rows`, the whitening is first fitted to that many of the first rows."""
        features = cached(self.encoder, x)
        if fit_rows:
            self.whiten.fit(features[:fit_rows], self.encoder.emphasis if self.encoder else 1)
            devices.agree(self.whiten)
        return devices.infer(self.whiten, features, self.whiten.mean.device)
