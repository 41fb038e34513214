"""Embed the suite's sets once, as a user's first run would.

    python tools/suite/embed.py DATA_DIR FEATURES_DIR [--encoder-size 168] [--precision fp32] [--most 1500]

DATA_DIR holds the class folders flowers/, eurosat/, dogs/ and steel/, and cifar10.npz and cifar100.npz.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import image_data
import promatch
from fewlabels import devices
from fewlabels.features import neighbours, pretrained
from fewlabels.flags import PlainParser, count
from suite import cells

CIFAR10_IMAGES = 4000  # its first test images. The cells can use no more


def main() -> None:
    parser = PlainParser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("--sets", nargs="+", default=[*cells.TUNING_SETS, *cells.HELD_OUT_SETS])
    parser.add_argument("--most", type=count, default=10_000, help="embed a random sample of at most so many images")
    args, flags = parser.parse_known_args()
    settings = promatch.parse_args(["--preset", "frozen", *flags])
    device = devices.start(settings.device)
    args.features.mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        folder = args.data / name
        data = image_data.load(str(folder if folder.is_dir() else folder.with_suffix(".npz")))
        rows = torch.arange(len(data.all.y))
        if name == "cifar10":
            rows = rows[len(data.train.y) :][:CIFAR10_IMAGES]
        rows = neighbours.sample(rows, args.most)
        encoder = pretrained.encoder_for(settings, data.shape).run_on(device, settings.precision)
        arrays = {"train_x": encoder.embed(data.all.x[rows]), "train_y": data.all.y[rows], "emphasis": encoder.emphasis}
        present: dict[str, Any] = {key: t.cpu().numpy() for key, t in arrays.items() if t is not None}
        np.savez(args.features / name, **present)


if __name__ == "__main__":
    main()
