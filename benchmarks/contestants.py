"""Everything that is timed, each as a function from a workload to its batches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import seglab
from benchmarks import dali_peer, torch_peers
from benchmarks.workloads import CROP, WORKERS, Batches, Workload
from seglab.config.data import build_datamodule
from seglab.core.allocator import keep_freed_memory
from seglab.data.module import DataModule

RECIPES = {
    "resize": [
        "dataset=cityscapes",
        "transforms.train.random_scale=null",
        "transforms.train.random_crop=null",
        "transforms.train.color_jitter_with_prob=null",
        f"+transforms.train.resize={{size:[{CROP[0]},{CROP[1]}],_before_:random_horizontal_flip}}",
    ],
    "scale-crop": ["dataset=cityscapes"],
    "imagenet": ["dataset=classification"],
    "randaug": ["dataset=classification", "transforms=randaug"],
}


class Contestant(NamedTuple):
    """A row of the table."""

    name: str
    kind: Literal["baseline", "files", "arrays", "uncached", "cached"]
    start: Callable[[Workload], Batches]


def contestants(cache: Path) -> list[Contestant]:
    """The baseline, every peer that is installed, and seglab."""
    peers = {"torchvision v2": torch_peers.torchvision_v2}
    if find_spec("albumentations"):
        import albumentations  # Once, and not in every trial.

        peers[f"Albumentations {albumentations.__version__}"] = torch_peers.albumentations
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        peers[f"DALI {version('nvidia-dali-cuda120')} on CPU"] = dali_peer.dali
    rows = [Contestant("Baseline: Pillow and torchvision", "baseline", torch_peers.baseline)]
    for name, start in peers.items():
        tuned = partial(_with_tuned_allocator, start)
        rows.append(Contestant(f"{name}, files", "files", partial(tuned, arrays=False)))
        rows.append(Contestant(f"{name}, decoded arrays", "arrays", partial(tuned, arrays=True)))
    return [
        *rows,
        Contestant("**seglab**, `cache=off`", "uncached", partial(seglab_batches, cache=None)),
        Contestant("**seglab**, cached", "cached", partial(seglab_batches, cache=cache)),
    ]


def _with_tuned_allocator(start: Callable[..., Batches], work: Workload, arrays: bool) -> Batches:
    """A peer with the allocator setting that seglab's workers have. Its own inherit it."""
    keep_freed_memory(256 << 20)
    return start(work, arrays=arrays)


def data_module(work: Workload, cache: Path | None, *overrides: str) -> DataModule:
    """seglab as `seglab train` would build it for this workload."""
    config = seglab.compose(
        *RECIPES[work.name],
        f"dataset.root='{work.files.root}'",
        f"batch_size={work.batch_size}",
        f"hardware.num_workers={WORKERS}",
        f"cache.dir='{cache}'" if cache else "cache=off",
        *([] if work.segments else ["dataset.val_fraction=0"]),  # Else a part would be held out.
        *overrides,
    )
    return build_datamodule(config)


def seglab_batches(work: Workload, cache: Path | None) -> Batches:
    """The stream that training reads; if cached, from its second epoch, when that is in memory."""
    data = data_module(work, cache)
    return islice(stream(data), data.batches_per_epoch if cache else 0, None)


def stream(data: DataModule) -> Batches:
    """A data module's training batches, without end."""
    target = "mask" if data.task == "segmentation" else "label"
    for batch in data.stream(0, 10**9):
        yield batch["image"], batch[target]
