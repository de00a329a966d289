"""Batches for the Cerebras runtime: fixed in shape, sharded over input workers, and resumable."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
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

Position = dict[str, int]


@dataclass(frozen=True)
class InputWorker:
    """Which batches, and which rows of them, one Cerebras data loading process must provide.

    Each batch is divided among the CS-X systems: `shares` is the number of rows for each, and
    `system` is the one that this process feeds. A system has `turns` such processes, which take
    turns to provide a batch, and this one is number `turn`.
    """

    shares: tuple[int, ...]
    system: int = 0
    turn: int = 0
    turns: int = 1

    @classmethod
    def current(cls, batch_size: int) -> InputWorker:
        """Return this process's part of the data. Outside a cluster worker, it is all of it."""
        if not cluster.is_streamer():
            return cls((batch_size,))
        spec = cluster.service_resolver().cluster_spec
        # The cluster's compiler decides the shares, which need not be equal.
        shares = {
            task.wse_id: cluster.get_streaming_batch_size(batch_size, task.rank)
            for task in spec.tasks
        }
        in_order = tuple(share for _, share in sorted(shares.items()))
        return cls(in_order, spec.task().wse_id, spec.task().local_rank, spec.num_workers_per_csx)

    @property
    def rows(self) -> range:
        """The rows of each batch that go to the CS-X system that this worker feeds."""
        first = sum(self.shares[: self.system])
        return range(first, first + self.shares[self.system])

    def numbers(self, first: int) -> range:
        """Return the numbers of the batches that this worker loads, counting from `first`.

        The range is endless, because the Cerebras runtime reads ahead of the last step.
        """
        return range(first + self.turn, sys.maxsize, self.turns)


class TrainingBatches:
    """An iterable of training batches, with the methods that Cerebras needs to resume it."""

    def __init__(self, data: DataModule) -> None:
        self._data, self._worker = _with_worker_cache(data), InputWorker.current(data.batch_size)
        self._first = 0
        self._loader: Loader | None = None

    @property
    def seconds_waiting(self) -> float:
        return self._loader.seconds_waiting if self._loader else 0.0

    def __iter__(self) -> Iterator[Batch]:
        data, worker = self._data, self._worker
        shard, rows = Shard(), worker.rows
        if data.options.duplicate_act_worker_data and len(worker.shares) > 1:
            shard, rows = Shard(worker.system, len(worker.shares)), range(len(rows))
            data.batch_size = len(rows) * shard.count  # Only this worker's copy changes.
        self._loader = data.stream(0, 1, shard).part(worker.numbers(self._first), rows)
        return _uniform(self._loader, ("image", "share", *TARGETS, *(SECOND + t for t in TARGETS)))

    def state_dict(self) -> Position:
        """Return the number of the batch to resume from. Prefetched batches do not count."""
        return {"batch": self._first + cluster.get_worker_state().appliance_step}

    def load_state_dict(self, state_dict: Position, strict: bool = True) -> None:
        """Resume from the saved batch number, even if the number of workers has changed."""
        self._first = state_dict["batch"]

    def aggregate_state_dict(self, worker_states: list[Position]) -> Position:
        """Merge the workers' loader states by returning the first, since all are equal."""
        return worker_states[0]

    def deaggregate_state_dict(self, aggregated: Position, strict: bool = True) -> Position:
        """Return one worker's loader state, which is the same as the merged state."""
        return aggregated


class ValidationBatches:
    """Validation batches for Cerebras, padded to one size. Masks stay on the host for scoring."""

    def __init__(self, data: DataModule) -> None:
        self._data, self._worker = _with_worker_cache(data), InputWorker.current(data.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        loader = self._data.eval_loader("val", Shard(), fill=True)
        part = loader.part(self._worker.numbers(0), self._worker.rows)
        return _uniform(part, ("image", "index", "label"))


def cerebras_loader(
    batches: type[TrainingBatches | ValidationBatches], data: DataModule
) -> DataLoader:
    """Create a Cerebras DataLoader, which pickles `batches` and `data` for its input workers."""
    # DataLoader deep-copies its arguments, and a copy of `data` would lack its loader workers.
    return DataLoader(partial(batches, data))


def logits_by_row(outputs: Batch, batch: Batch) -> Tensor:
    """Return the logits in Cerebras' `outputs`, reordered to match the samples in `batch`.

    `batch` is the same batch as loaded on the host machine, with its padding samples last.
    """
    key = "index" if "index" in batch else "label"
    rows = (outputs[key].reshape(len(outputs[key]), -1)[:, 0] < 0).argsort(stable=True)
    if outputs[key][rows].tolist() != batch[key].tolist():
        raise SeglabError(
            "The input workers and this machine read different validation images. "
            "Check that both see the same files at dataset.root."
        )
    return outputs["logits"][rows]


def _with_worker_cache(data: DataModule) -> DataModule:
    """Adapt `data` to a Cerebras input worker: no sample cache, and a dataset copy on its SSD.

    The copy is made only with `use_worker_cache`. In other processes, `data` is unchanged.
    """
    if cluster.is_streamer():
        data.cache = None
        data.options = replace(
            data.options,
            worker_cache_root=data.options.worker_cache_root or Path(cluster.WORKER_CACHE_ROOT),
            worker_cache_limit=min(data.options.worker_cache_limit, cluster.SSD_LIMIT),
        )
    return data


def _uniform(loader: Loader, keys: tuple[str, ...]) -> Iterator[Batch]:
    """Yield batches with only these `keys`, and raise ConfigError if the image shape changes.

    Cerebras compiles for one shape, but its CPU simulation would not notice a change.
    """
    shape = None
    for batch in loader:
        shape = shape or batch["image"].shape
        if batch["image"].shape != shape:
            raise ConfigError(
                f"Cerebras compiles for one shape of batch, but the transforms gave {tuple(shape)} "
                f"and then {tuple(batch['image'].shape)}. Add a transform that fixes the size, "
                "such as '+transforms.train.resize.size=[H,W]'."
            )
        yield {
            key: tensor.int() if tensor.dtype == torch.int64 else tensor
            for key, tensor in batch.items()
            if key in keys
        }
