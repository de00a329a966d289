"""Write small runs with a released seglab: `python write_format_1.py FOLDER`.

`format1/` is the result under commit 5d14717, with that commit first on PYTHONPATH.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

OWN = Path(__file__).resolve().parents[1] / "training" / "own"
SHORT = ["steps=8", "validate_every=2", "batch_size=2", "logger=csv", "hardware.num_workers=0"]
CELLS = ["dataset=folder", "dataset.root=cells", "dataset.classes=2", "dataset.val_fraction=0.4"]
CELLS += ["transforms.size=[16,24]"]
PETS = ["dataset=classification", "dataset.root=pets", "transforms.size=16"]
TINY_NET = ["model=custom", "model._target_=tiny_nets.TinyNet"]
ONE_LAYER = ["model=custom", "model._target_=torch.nn.Conv2d", "+model.kernel_size=1"]
RUNS = {
    "finished": [*CELLS, *ONE_LAYER, *SHORT, "optimizer.lr=3", "optimizer.schedule=constant"],
    "classifier": [*PETS, *TINY_NET, "+model.pooled=true", *SHORT],
    "unbroken": [*CELLS, *TINY_NET, *SHORT, "optimizer.lr=0.02"],
    "sweep": [*CELLS, *ONE_LAYER, *SHORT, "seed=0,1", "-m"],
}
UNNEEDED = ("**/*.log", "**/.lock", "**/multirun.yaml", "**/predictions.png", "scored/*/*.png")


def write_data():
    rng = np.random.default_rng(0)
    for number in range(16):
        mask = np.zeros((16, 24), np.uint8)
        mask[:, rng.integers(6, 18) :] = 1
        image = (mask[..., None] * 90 + rng.integers(0, 160, (16, 24, 3))).astype(np.uint8)
        pet = rng.integers(0, 200, (16, 16, 3), np.uint8) + np.uint8(40 * (number % 2))
        files = {"cells/images": image, "cells/masks": mask, f"pets/{'ab'[number % 2]}": pet}
        for folder, pixels in files.items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{number}.png")


def seglab(*arguments, **variables):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(OWN)])
    variables = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
    subprocess.run([sys.executable, "-m", "seglab", *arguments], env=variables, check=False)


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    write_data()
    for name, overrides in RUNS.items():
        seglab("train", *overrides, "output_dir=runs", f"name={name}")
    stopped = ["train", *RUNS["unbroken"], "output_dir=runs", "name=stopped"]
    seglab(*stopped, TINY_ACCIDENT="0:train:3:SIGTERM")
    for name in ("finished", "classifier"):
        seglab("evaluate", f"checkpoint=runs/{name}", f"output=scored/{name}", "trust=true")
    for unneeded in UNNEEDED:
        for file in Path().glob(unneeded):
            file.unlink()
    for job in Path("runs/sweep").glob("*/checkpoints"):
        shutil.rmtree(job)


if __name__ == "__main__":
    main(sys.argv[1])
