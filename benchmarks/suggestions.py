"""Train on the images that `seglab suggest` picks, and on random ones, and compare the scores."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import seglab

DRAWS, POOL, FEW, MORE = 5, 150, 10, 15


@dataclass(frozen=True)
class Set:
    """A dataset below the folder of sample datasets. In its folders, {} stands for the split."""

    folder: str
    overrides: tuple[str, ...]
    images: str
    masks: str
    """Empty for classification."""
    val_images: int
    """How many evenly spaced val images are scored."""
    vit_scale: float = 1.0
    """Lower than the default for so few images, to keep the benchmark short."""

    def files(self, data: Path, split: str) -> list[Path]:
        return sorted((data / self.folder / self.images.format(split)).rglob("*.jpg"))

    def linked(self, data: Path, train: Sequence[Path], root: Path) -> list[str]:
        """Make a dataset of links to the `train` images and to val. Return its overrides."""
        original, val = data / self.folder, self.files(data, "val")
        val = val[:: len(val) // self.val_images][: self.val_images]
        for split, images in {"train": train, "val": val}.items():
            folder = original / self.masks.format(split)
            masks = [folder / f"{image.stem}.png" for image in images] if self.masks else []
            for file in (*images, *masks):
                (link := root / file.relative_to(original)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                link.symlink_to(file)
        return [*self.overrides, f"dataset.root={root}", "hardware=cpu"]


DISEASES = "dataset.classes=[cercospora,health,miner,phoma,rust]"
SETS = {
    "wounds": Set(
        "suite/wounds", ("dataset=folder", "dataset.classes=2"), "{}/images", "{}/masks", 30
    ),
    "camvid": Set("camvid", ("dataset=camvid",), "{}", "{}annot", 25, vit_scale=0.7),
    "leaf_diseases": Set(
        "suite/leaf_diseases", ("dataset=classification", DISEASES), "{}", "", 100
    ),
}
HEADER = ("Dataset", f"{FEW} random", f"{FEW} suggested", f"{MORE} random")


def rows(data: Path, names: Sequence[str], scratch: Path, steps: int) -> Iterator[Sequence[str]]:
    """Yield each dataset's scores: the mean and its standard error over the draws."""
    for name in names:
        with redirect_stdout(sys.stderr):
            scores = 100 * np.array(list(_draws(SETS[name], data, scratch / name, steps)))
        errors = scores.std(axis=0, ddof=1) / DRAWS**0.5
        yield name, *map("{:.1f} ± {:.1f}".format, scores.mean(axis=0), errors)


def _draws(dataset: Set, data: Path, scratch: Path, steps: int) -> Iterator[list[float]]:
    """For each random pool and seed, yield a score for each column of the table."""
    files = dataset.files(data, "train")
    # All runs get the same autotuned settings, so they differ only in their images.
    typical = dataset.linked(data, files[:: len(files) // MORE], scratch / "typical")
    choices = seglab.check(*typical, "minutes=1").choices
    settings = [
        "auto=false",
        *shlex.split(" ".join(word for c in choices for word in c.overrides())),
    ]
    settings += [f"steps={steps}", f"optimizer.warmup={steps // 5}", "logger=csv"]
    settings.append(f"model.vit_scale={dataset.vit_scale}")
    for draw in range(DRAWS):
        folder = scratch / f"draw{draw}"
        pool = [files[n] for n in np.random.default_rng(draw).permutation(len(files))[:POOL]]
        (folder / "pool").mkdir(parents=True)
        for number, file in enumerate(pool):
            (folder / f"pool/{number}.jpg").symlink_to(file)
        own = [f"output_dir={folder / 'outputs'}", f"seed={draw}"]
        suggested = seglab.suggest(f"input={folder / 'pool'}", f"count={FEW}", *own)
        picks = pool[:FEW], [pool[int(row.path.stem)] for row in suggested], pool[:MORE]
        roots = [dataset.linked(data, pick, folder / f"data{n}") for n, pick in enumerate(picks)]
        yield [float(seglab.train(*root, *settings, *own).score or 0) for root in roots]
