"""Score what `seglab train` makes of a dataset and a number of minutes, with nothing tuned."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Trial:
    """One row of the table. `folder` lies below the folder of sample datasets."""

    folder: str
    minutes: float
    overrides: tuple[str, ...]


def _pairs(name: str, classes: int) -> Trial:
    return Trial(f"suite/{name}", 3, ("dataset=folder", f"dataset.classes={classes}"))


TRIALS = {
    "cracks": _pairs("cracks", 2),
    "wounds": _pairs("wounds", 2),
    "leaves": _pairs("leaves", 3),
    "nuclei": _pairs("nuclei", 2),
    "clothing": _pairs("clothing", 20),
    "leaf_diseases": Trial("suite/leaf_diseases", 3, ("dataset=classification",)),
    "camvid-2": Trial("camvid", 2, ("dataset=camvid",)),
    "camvid-15": Trial("camvid", 15, ("dataset=camvid",)),
}
HEADER = ("Run", "Score", "95% interval", "Seconds", "Of", "Steps", "Model")


def rows(data: Path, names: Sequence[str], scratch: Path) -> Iterator[Sequence[str]]:
    """Each trial as a command of its own, with an empty cache, timed from start to exit."""
    for name in names:
        trial, run = TRIALS[name], scratch / name
        words = [
            *trial.overrides,
            f"dataset.root={data / trial.folder}",
            f"minutes={trial.minutes}",
        ]
        command = [sys.executable, "-m", "seglab", "train", *words, "hardware=cpu"]
        began = time.monotonic()
        subprocess.run(
            [*command, f"output_dir={scratch}", f"name={name}"],
            env={**os.environ, "SEGLAB_CACHE_DIR": str(scratch / f"cache-{name}")},
            stdout=sys.stderr,
            check=True,
        )
        seconds = time.monotonic() - began
        metrics = json.loads((run / "metrics.json").read_bytes())
        model = yaml.safe_load((run / "config.yaml").read_bytes())["model"]
        low, high = metrics["interval"]
        yield (
            name,
            f"{100 * metrics[metrics['metric']]:.1f}",
            f"{100 * low:.1f} to {100 * high:.1f}",
            f"{seconds:.0f}",
            f"{60 * trial.minutes:.0f}",
            f"{metrics['step']:,}",
            model.get("encoder") or model["name"],
        )
