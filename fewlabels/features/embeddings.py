"""A frozen encoder's features: computed once for each picture, and cached on the disk."""

import numpy as np
import torch
from torch import Tensor

import randaugment
from fewlabels import devices
from fewlabels.features.encoder import Encoder
from fewlabels.reading.cache import Store
from fewlabels.reading.image_files import Stream
from fewlabels.reading.shape import Shape


@torch.no_grad()
def cached(encoder: Encoder, shape: Shape, stream: Stream, most: int) -> Tensor:
    """The features (N, D), on the host, of a stream of at `most` so many pictures. Only one batch of pixels is held.

    A picture is known by its pixels and the encoder's weights, so adding ten photos to a folder embeds ten.
    """
    features = np.empty((most, encoder.dim), np.float32)
    size = devices.chunk_rows(encoder.footprint, encoder.device)
    first_row: dict[bytes, int] = {}
    origins: list[int] = []  # for each row, the first with the same picture
    batch: dict[bytes, np.ndarray] = {}

    def embed_batch() -> None:
        images = torch.from_numpy(np.stack(list(batch.values()))).permute(0, 3, 1, 2).to(encoder.device)
        for key, vector in zip(batch, encoder.eval()(randaugment.plain(images)).cpu().numpy(), strict=True):
            features[first_row[key]] = vector
            store.put(key, vector.tobytes())
        batch.clear()

    with Store("features", encoder.digest(), tuple(shape)) as store:
        for row, picture in enumerate(stream(store)):
            origins.append(first_row.setdefault(picture.key, row))
            if origins[row] != row:
                continue
            if stored := store.get(picture.key):
                features[row] = np.frombuffer(stored, np.float32)
            else:
                batch[picture.key] = picture.pixels()
            if len(batch) == size:
                embed_batch()
        if batch:
            embed_batch()
    # Copies are not embedded again: in another batch, rounding could give them slightly other features.
    copies = [row for row, origin in enumerate(origins) if origin != row]
    features[copies] = features[[origins[row] for row in copies]]
    return torch.from_numpy(features[: len(origins)])
