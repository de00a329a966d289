"""Write small runs with a released seglab: `python write_format_2.py FOLDER`.

`format2/` is the result under commit c868e5e. seglab itself is not patched, and it chooses the
networks and their settings automatically. Two things in its libraries are substituted, so that the
files are small and nothing is downloaded:

- timm builds a narrow encoder with random weights under the real name (`narrow_encoders`).
- Every new convolution starts with zeros beyond its first 8 channels (`sparse_convolutions`). The
  decoders keep their real shapes, but those channels stay zero, so the checkpoints compress well.
"""

import itertools
import lzma
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

NARROW = {
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    "vit_small_patch14_reg4_dinov2": {"embed_dim": 12, "depth": 4, "num_heads": 2},
}
LIVE_CHANNELS = 8
COMMON = ["hardware=cpu", "hardware.num_workers=0", "logger=csv"]
CELLS = ["dataset=folder", "dataset.root=cells", "dataset.classes=2"]
FIELDS = ["dataset=folder", "dataset.root=fields", "dataset.classes=6"]
PETS = ["dataset=classification", "dataset.root=pets"]
# The overrides of each run, and the number of optimizer steps after which it is stopped.
RUNS = {
    "pyramid": ([*CELLS, "steps=50"], 45),
    "dinov2": ([*FIELDS, "steps=50"], 45),
    "classifier": (PETS, 285),
    "sweep": ([*CELLS, "steps=4", "dataset.folds=3", "dataset.fold=0,1,2", "-m"], 6),
}
UNNEEDED = (
    *("**/*.log", "**/*.lock", "**/multirun.yaml", "**/predictions.png", "scored/*/*.png"),
    *("unbroken/sweep/*.png", "unbroken/sweep/*/disputes/*", "unbroken/sweep/*/checkpoints/*"),
)


def narrow_encoders():
    """A context in which timm builds narrow encoders, and downloads no weights."""
    create = timm.create_model

    def create_narrow(name, pretrained=False, **options):
        return create(name, False, **NARROW.get(name.partition(".")[0], {}), **options)

    return mock.patch.object(timm, "create_model", create_narrow)


def sparse_convolutions():
    """A context in which new convolutions have zeros beyond their first channels."""
    reset = torch.nn.Conv2d.reset_parameters

    @torch.no_grad()
    def reset_sparse(layer):
        reset(layer)
        layer.weight[:, LIVE_CHANNELS:] = 0
        for parameter in layer.parameters():
            parameter[LIVE_CHANNELS:] = 0

    return mock.patch.object(torch.nn.Conv2d, "reset_parameters", reset_sparse)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path)


def write_data():
    """Three datasets without a val split. In each, images 18 and 19 nearly duplicate 0 and 1."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:32, :40]
    colours = rng.integers(0, 150, (6, 3))
    for number in range(18):
        coarse = Image.fromarray(rng.integers(0, 128, (6, 8, 3), np.uint8))
        texture = np.asarray(coarse.resize((40, 32), Image.BICUBIC)).astype(int)
        y, x, radius = rng.integers((8, 8, 6), (24, 32, 12))
        disc = np.hypot(rows - y, columns - x) < radius
        stripes = (rows + x) // 8 % 6
        files = {
            "cells/images": texture + 70 * disc[..., None],
            "cells/masks": disc,
            "fields/images": texture + colours[stripes],
            "fields/masks": stripes,
            f"pets/{'ab'[number % 2]}": texture + np.array([25, 0, 0]) * (number % 2),
        }
        for folder, pixels in files.items():
            save(f"{folder}/{number}.png", pixels)
            if number < 2:
                save(f"{folder}/{18 + number}.png", pixels + 3 * (pixels.ndim == 3))


def seglab(*arguments, folder=".", stop_after=None):
    """Run a command in this process, and send it SIGTERM after `stop_after` optimizer steps."""
    from seglab.cli.main import main

    steps = itertools.count(1)

    def count_step(*_):
        # Steps before the run opens its curves.csv only measure the throughput.
        if any(Path(folder).glob("**/curves.csv")) and next(steps) == stop_after:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count_step), suppress(SystemExit):
        main(list(arguments))


def write_runs():
    for name, (overrides, stop_after) in RUNS.items():
        overrides, stopped = [*COMMON, f"name={name}", *overrides], f"stopped/{name}"
        seglab("train", "output_dir=unbroken", *overrides)
        seglab("train", "output_dir=stopped", *overrides, folder=stopped, stop_after=stop_after)
        if name != "sweep":
            seglab("evaluate", f"checkpoint=unbroken/{name}", f"output=scored/{name}")


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    torch.set_num_threads(1)
    write_data()
    with narrow_encoders(), sparse_convolutions():
        write_runs()
    for unneeded in UNNEEDED:
        for file in Path().glob(unneeded):
            file.unlink()
    for file in list(Path().glob("**/*.ckpt")):
        Path(f"{file}.xz").write_bytes(lzma.compress(file.read_bytes()))
        file.unlink()


if __name__ == "__main__":
    main(sys.argv[1])
