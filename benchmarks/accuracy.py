"""Score what `seglab train` makes of a dataset and a number of minutes, with nothing tuned."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import yaml
from PIL import Image

from benchmarks import strokes


@dataclass(frozen=True)
class Trial:
    """One row of the table. `folder` lies below the folder of sample datasets."""

    folder: str
    minutes: float
    overrides: tuple[str, ...]
    images: int | None = None
    """How many evenly spaced training images to keep. None keeps all."""
    labels: Literal["whole", "skeletons", "strokes"] = "whole"
    """What to keep of the training masks. The val masks always stay whole."""


CLASSES = {"cracks": 2, "wounds": 2, "leaves": 3, "nuclei": 2, "clothing": 20}
CAMVID, DISEASES = ("dataset=camvid",), ("dataset=classification",)
TRIALS = {
    **{
        f"{name}-{minutes}": Trial(
            f"suite/{name}", minutes, ("dataset=folder", f"dataset.classes={classes}")
        )
        for minutes in (1, 1.5, 3)
        for name, classes in CLASSES.items()
    },
    "camvid-1": Trial("camvid", 1, CAMVID),
    "camvid-15": Trial("camvid", 15, CAMVID),
    "camvid_20_images-1": Trial("camvid", 1, CAMVID, images=20),
    "leaf_diseases-3": Trial("suite/leaf_diseases", 3, DISEASES),
    "leaf_diseases_randaug-3": Trial("suite/leaf_diseases", 3, (*DISEASES, "transforms=randaug")),
}
STROKED = {"wounds": 2, "leaves": 3, "camvid": 11, "nuclei": 2, "cracks": 2}
for name in STROKED:
    TRIALS[f"{name}_skeletons-1"] = replace(TRIALS[f"{name}-1"], labels="skeletons")
    TRIALS[f"{name}_strokes-1"] = replace(TRIALS[f"{name}-1"], labels="strokes", images=10)
HEADER = ("Run", "seglab", "Score", "95% interval", "Seconds", "Of", "Steps", "Model")


def rows(
    data: Path, names: Sequence[str], scratch: Path, baseline: Path | None = None
) -> Iterator[Sequence[str]]:
    """Run each trial, and then run it again with the Python `baseline`, if that is given."""
    pythons = {"this": Path(sys.executable), **({"baseline": baseline} if baseline else {})}
    for name in names:
        trial = TRIALS[name]
        root = data / trial.folder
        if trial.images or trial.labels != "whole":
            root = fewer_labels(root, trial, scratch / f"data-{name}")
        if trial.labels == "strokes":
            train, val = ([tuple(map(_read, x)) for x in _pairs(root, s)] for s in ("train", "val"))
            score = strokes.nearest_mean_colour(train, val, STROKED[Path(trial.folder).name])
            yield name, "", f"{100 * score:.1f}", "", "", "", "", "the nearest mean colour"
        for version, python in pythons.items():
            yield name, version, *_train(python, trial, root, scratch / version / name)


def _train(python: Path, trial: Trial, root: Path, run: Path) -> Sequence[str]:
    """Train as a command of its own, with an empty cache, timed from start to exit."""
    words = [*trial.overrides, f"dataset.root={root.absolute()}", f"minutes={trial.minutes}"]
    words += ["hardware=cpu", "output_dir=.", f"name={run.name}"]
    run.parent.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    subprocess.run(
        [python.absolute(), "-m", "seglab", "train", *words],
        cwd=run.parent,
        env={**os.environ, "SEGLAB_CACHE_DIR": f"cache-{run.name}"},
        stdout=sys.stderr,
        check=True,
    )
    seconds = time.monotonic() - began
    metrics = json.loads((run / "metrics.json").read_bytes())
    model = yaml.safe_load((run / "config.yaml").read_bytes())["model"]
    encoders = filter(None, map(model.get, ("encoder", "name", "vit")))
    low, high = metrics["interval"]
    return (
        f"{100 * metrics[metrics['metric']]:.1f}",
        f"{100 * low:.1f} to {100 * high:.1f}",
        f"{seconds:.0f}",
        f"{60 * trial.minutes:.0f}",
        f"{metrics['step']:,}",
        " and ".join(name.partition(".")[0] for name in encoders),
    )


def fewer_labels(root: Path, trial: Trial, copy: Path) -> Path:
    """Copy a dataset, with only the training images and the labels that the trial keeps."""
    train = _pairs(root, "train")
    if trial.images:
        train = train[:: len(train) // trial.images][: trial.images]
    for pair in (*train, *_pairs(root, "val")):
        for file in pair:
            (copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy / file.relative_to(root))
    if trial.labels != "whole":
        classes, masks = STROKED[root.name], (_read(mask) for _, mask in train)
        if trial.labels == "strokes":
            kept = strokes.short_strokes(masks, classes)
        else:
            kept = (strokes.skeletons(mask, classes) for mask in masks)
        void = classes if root.name == "camvid" else strokes.UNLABELLED
        for (_, file), mask in zip(train, kept, strict=True):
            mask[mask == strokes.UNLABELLED] = void
            Image.fromarray(mask).save(copy / file.relative_to(root))
    return copy


def _pairs(root: Path, split: str) -> list[tuple[Path, Path]]:
    """List a split's images and masks, in CamVid's layout or in that of the other datasets."""
    folders = root / split / "images", root / split / "masks"
    if (root / "trainannot").exists():
        folders = root / split, root / f"{split}annot"
    return list(zip(*(sorted(folder.iterdir()) for folder in folders), strict=True))


def _read(file: Path) -> strokes.Array:
    return np.array(Image.open(file))
