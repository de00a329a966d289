"""Batches for the Cerebras runtime: fixed in shape, and sharded over its input workers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cerebras.pytorch.distributed as cluster
import torch
from cerebras.pytorch.utils.data import DataLoader
from torch import Tensor

from seglab.core.errors import ConfigError, SeglabError
from seglab.core.sample import Batch
from seglab.data.loader import Loader
from seglab.data.module import DataModule
from seglab.data.sampling import Shard
from seglab.transforms.builtin.mixing import SECOND, TARGETS


class InputWorker:
    """The part of the data that this process loads, which outside a cluster is all of it.

    The rows of each batch are divided among the CS-X systems, and this process provides the `rows`
    of one `system`. A system's input workers take `turns` at that, and this one is number `turn`.
    """

    def __init__(self, data: DataModule, first: int = 0) -> None:
        self.data, self.system, self.rows = data, Shard(), range(data.batch_size)
        self.first, self.turn, self.turns = first, 0, 1
        self.loader: Loader | None = None
        if not cluster.is_streamer():
            return
        spec = cluster.service_resolver().cluster_spec
        system, self.turn = spec.task().wse_id, spec.task().local_rank
        # The cluster's compiler decides the shares, which need not be equal.
        share_of = partial(cluster.get_streaming_batch_size, data.batch_size)
        shares = {task.wse_id: share_of(task.rank) for task in spec.tasks}
        start = sum(share for other, share in shares.items() if other < system)
        self.system, self.rows = Shard(system, len(shares)), range(start, start + shares[system])
        self.turns, data.cache = spec.num_workers_per_csx, None
        data.options = replace(
            data.options,
            worker_cache_root=data.options.worker_cache_root or Path(cluster.WORKER_CACHE_ROOT),
            worker_cache_limit=min(data.options.worker_cache_limit, cluster.SSD_LIMIT),
        )

    def part_of(self, loader: Loader, rows: range, *keys: str) -> Iterator[Batch]:
        """Yield these `rows` and `keys` of this worker's batches, endlessly, as Cerebras reads on.

        Cerebras compiles for one shape, but its CPU simulation would not notice a change.
        """
        self.loader = loader.part(range(self.first + self.turn, sys.maxsize, self.turns), rows)
        shape = None
        for batch in self.loader:
            shape = shape or tuple(batch["image"].shape)
            if batch["image"].shape != shape:
                raise ConfigError(
                    f"Cerebras compiles for one shape of batch, but the transforms gave {shape} "
                    f"and then {tuple(batch['image'].shape)}. Add a transform that fixes the size, "
                    "such as '+transforms.train.resize.size=[H,W]'."
                )
            sent = {key: tensor for key, tensor in batch.items() if key in keys}
            yield {key: x.int() if x.dtype == torch.int64 else x for key, x in sent.items()}


class TrainingBatches(InputWorker):
    """The training batches. Each follows from its number, so resuming needs no loader state."""

    def __iter__(self) -> Iterator[Batch]:
        data, shard, rows = self.data, Shard(), self.rows
        if data.options.duplicate_act_worker_data and self.system.count > 1:
            shard, rows = self.system, range(len(rows))
            data.batch_size = len(rows) * shard.count  # Only this worker's copy changes.
        targets = (*TARGETS, *(SECOND + name for name in TARGETS))
        return self.part_of(data.stream(0, 1, shard), rows, "image", "share", *targets)


class ValidationBatches(InputWorker):
    """The validation batches, padded to one size. Masks stay on the host for scoring."""

    def __iter__(self) -> Iterator[Batch]:
        loader = self.data.eval_loader("val", Shard(), fill=True)
        return self.part_of(loader, self.rows, "image", "index", "label")


def cerebras_loader(batches: type[InputWorker], data: DataModule, first: int = 0) -> DataLoader:
    """Return a DataLoader that starts at batch `first`. Cerebras pickles it for its workers."""
    # DataLoader deep-copies its arguments, and a copy of `data` would lack its loader workers.
    return DataLoader(partial(batches, data, first))


def logits_by_row(outputs: Batch, batch: Batch) -> Tensor:
    """Return the logits in Cerebras' `outputs` in the order of `batch`, whose padding is last."""
    key = "index" if "index" in batch else "label"
    rows = (outputs[key].reshape(len(outputs[key]), -1)[:, 0] < 0).argsort(stable=True)
    if outputs[key][rows].tolist() != batch[key].tolist():
        raise SeglabError(
            "The input workers and this machine read different validation images. "
            "Check that both see the same files at dataset.root."
        )
    return outputs["logits"][rows]
