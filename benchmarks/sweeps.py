"""Compare `sweep.minutes` with the full grid of the same augmentation settings."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from scipy.stats import rankdata, spearmanr

from benchmarks.reporting import machine, table

# DINOv2 has the resolution of a run of one minute, and the classifier small images, to save time.
DATASETS = {
    "cracks": ("suite/cracks", "dataset=folder", "dataset.classes=2", "model.vit_scale=0.4"),
    "camvid": ("camvid", "dataset=camvid", "model.vit_scale=0.35"),
    "leaf_diseases": (
        "suite/leaf_diseases",
        "dataset=classification",
        "transforms.size=96",
        "model.vit_scale=1.0",
    ),
}
RANDAUG = ((1, 3), (1, 9), (2, 5), (2, 9), (2, 15), (2, 22), (3, 22), (4, 30))
"""The number of operations and the magnitude of each RandAugment setting."""
NAMES = [f"randaug_{operations}x{magnitude}" for operations, magnitude in RANDAUG]
SETTINGS = ["none", "default", *NAMES[:4], "autoaug", "trivialaug", *NAMES[4:]]
"""The values of `transforms`, from the weakest augmentation to the strongest."""


def report(
    data: Path, scratch: Path, names: Sequence[str], steps: int, parallel: int
) -> Iterator[str]:
    """For each dataset, run the grid on two seeds, and then a sweep in a third of its time."""
    (options := scratch / "configs" / "transforms").mkdir(parents=True, exist_ok=True)
    for name, (operations, magnitude) in zip(NAMES, RANDAUG, strict=True):
        policy = {"randaug": {"num_ops": operations, "magnitude": magnitude}}
        option = {"defaults": ["randaug", "_self_"], "train": policy}
        (options / f"{name}.yaml").write_text(yaml.safe_dump(option))
    yield machine()
    for name in names:
        folder, *words = DATASETS[name]
        words += [f"dataset.root={data / folder}", f"output_dir={scratch / name}", "hardware=cpu"]
        # Neither sweep should pay for the caches, which last from one command to the next.
        _seconds(*words, "name=caches", "epochs=1")
        words += ["-m", "-cd", str(options.parent), f"transforms={','.join(SETTINGS)}"]
        if parallel > 1:
            words += ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={parallel}"]
        grid = _seconds(*words, "name=grid", f"steps={steps}", "seed=0,1")
        timed = _seconds(*words, "name=timed", f"sweep.minutes={grid / 180:.2f}")
        yield f"{name}: the grid of {steps} steps took {grid:.0f} s, and the sweep {timed:.0f} s."
        yield from compare(scratch / name)


def _seconds(*words: str) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "seglab", "train", *words], stdout=sys.stderr, check=True)
    return time.monotonic() - began


def compare(folder: Path) -> Iterator[str]:
    """Judge the sweep's pick, and its ranking at the first cut, by the scores of the grid."""
    from seglab.sweeps.jobs import find_jobs

    by_seed = defaultdict(list)
    for job in find_jobs(folder / "grid"):
        by_seed[job.record.overrides["transforms"]].append(100 * job.score)
    grid = {name: statistics.fmean(by_seed[name]) for name in SETTINGS}
    noise = statistics.fmean(map(statistics.variance, by_seed.values())) ** 0.5
    searched = [job for job in find_jobs(folder / "timed") if not job.record.confirmation]
    jobs = {job.record.overrides["transforms"]: job for job in searched}
    final = {name: 100 * job.score for name, job in jobs.items() if job.score is not None}
    pick, best = max(final, key=final.get), max(grid, key=grid.get)
    yield (
        f"With jobs of {jobs[pick].metrics['step']} steps, the sweep picked {pick}, which scores "
        f"{grid[pick]:.2f} in the grid. The grid's best is {best}, with {grid[best]:.2f}. "
        f"The standard deviation between seeds is {noise:.2f}."
    )
    early = [100 * jobs[name].record.pauses[0][1] for name in SETTINGS]
    at_cut, at_end = (rankdata([-score for score in scores]) for scores in (early, grid.values()))
    rows = [
        [name, f"{score:.2f}", f"{final[name]:.2f}" if name in final else "", f"{grid[name]:.2f}"]
        for name, score in zip(SETTINGS, early, strict=True)
    ]
    yield table(("Setting", "First cut", "Sweep's end", "Grid"), rows)
    thirds = {"weakest": slice(len(SETTINGS) // 3), "strongest": slice(-len(SETTINGS) // 3, None)}
    yield " ".join(
        f"The {kind} third has a mean rank of {at_cut[part].mean():.1f} at the first cut, and "
        f"{at_end[part].mean():.1f} in the grid."
        for kind, part in thirds.items()
    )
    yield f"The two rankings have a correlation of {spearmanr(at_cut, at_end)[0]:.2f}."
