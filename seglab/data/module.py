"""The one LightningDataModule, for every dataset, pipeline and device."""

from __future__ import annotations

import html
import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from seglab.core.errors import ConfigError
from seglab.core.sample import Array
from seglab.data.batch_maker import BatchMaker, SampleReader
from seglab.data.batching import BatchFormat
from seglab.data.cache import CachedMasks, CachedSamples
from seglab.data.coverage import Coverage, has_large_images
from seglab.data.loader import EpochCounter, EpochLoader, LargeLoader, Loader, SplitBatches
from seglab.data.options import LoaderOptions
from seglab.data.sampling import EvaluationPlan, Shard, TrainingPlan
from seglab.data.worker_cache import readable_dataset
from seglab.data.workers import Workers
from seglab.index.labels import balanced_chances
from seglab.io.cache import Cache
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.splits.record import DataRecord
from seglab.splits.splits import Splits
from seglab.transforms.pipeline import Pipelines

log = logging.getLogger(__name__)

HIGH_WAITING_SHARE = 0.2


class DataModule(LightningDataModule):
    """Serves a dataset as transformed batches. It reads no file until it is used.

    `splits` are the dataset's splits, if the caller has listed and indexed them already.
    """

    def __init__(
        self,
        dataset: DataSet,
        pipelines: Pipelines,
        *,
        batch_size: int,
        seed: int,
        options: LoaderOptions,
        batch_format: BatchFormat,
        workers: Workers,
        splits: Splits | None = None,
        labels: LabelScheme | None = None,
    ) -> None:
        super().__init__()
        self.dataset, self.pipelines, self.task = dataset, pipelines, dataset.task
        self.batch_size, self.seed = batch_size, seed
        self.options, self.batch_format, self.workers = options, batch_format, workers
        self.cache = dataset.disk_cache if dataset.disk_cache.enabled else None
        self._splits, self._given_labels = splits, labels
        self._pinned: DataRecord | None = None
        self._epochs = EpochCounter()
        self._sources: dict[str, Source] = {}
        self._feeds: dict[tuple[str, bool], SplitBatches] = {}
        self._logged: set[str] = set()
        self._chances: Array | None = None
        self._coverage: tuple[Source, Coverage | None] | None = None

    @cached_property
    def labels(self) -> LabelScheme:
        """The label scheme that was given, or else the dataset's own."""
        return self._given_labels or (self._splits or self).dataset.labels()

    @property
    def splits(self) -> Splits:
        """The dataset's splits, with a held-out val split if the files provide none."""
        if self._splits is None:
            self._splits = Splits(
                readable_dataset(self.dataset, self.options), self.labels, self._pinned
            )
        return self._splits

    def pin(self, record: DataRecord) -> None:
        """Use the train/val split that a run has recorded."""
        self._pinned, self._chances = record, None
        self._sources.clear()
        if self._splits is not None:
            self._splits = self._splits.with_record(record)

    def source(self, split: str) -> Source:
        """Return the untransformed samples of a split."""
        if split not in self._sources:
            source = self._sources[split] = self.splits.open(split)
            copy = self.splits.dataset.root if self.options.use_worker_cache else None
            if copy and not all(file.is_relative_to(copy) for file in source.files(0)):
                log.warning("The worker cache cannot serve %s: its paths are absolute.", split)
        return self._sources[split]

    def serve(self, split: str, source: Source) -> None:
        """Load these samples in place of the split's own."""
        self._sources[split], self._chances = source, None

    @property
    def validates(self) -> bool:
        """False if `dataset.val_fraction=0` asks to train on all the data."""
        return self.splits.validates

    def setup(self, stage: str | None = None) -> None:
        """List the files now, so that faults show before anything else starts."""
        splits = {"validate": ["val"], "test": [self._test_split], "predict": []}
        for split in splits.get(stage or "fit", ["train", "val"] if self.validates else ["train"]):
            self.source(split)
        self._check_batch_format()

    def train_dataloader(self) -> Loader:
        """Return a loader whose every iteration is one epoch, with new order and augmentation."""
        if getattr(self.trainer, "overfit_batches", 0):
            return self.stream(0, self.batches_per_epoch)
        plan = self.training_plan(Shard.current())
        feed = self._feed("train", training=True)
        return EpochLoader(feed, plan, self._epochs, self.options.use_fast_dataloader)

    def val_dataloader(self) -> Loader:
        """Return a loader of this rank's shard of the val split."""
        return self._evaluation_loader("val", Shard.current(), never_empty=True)

    def test_dataloader(self) -> Loader:
        """Return a loader of this rank's shard of the test split, or of val if there is none."""
        return self._evaluation_loader(self._test_split, Shard.current(), never_empty=True)

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in one pass over the training samples."""
        return self.training_plan(Shard.current()).batches_per_epoch

    def stream(self, start: int, stop: int, shard: Shard | None = None) -> Loader:
        """Return a loader of the run's training batches `start` to `stop - 1`, across epochs."""
        plan = self.training_plan(shard or Shard.current())
        return Loader(self._feed("train", training=True), plan.batch_indices, range(start, stop))

    def eval_loader(self, split: str, shard: Shard | None = None, fill: bool = False) -> Loader:
        """Return a loader of one shard of a split. `fill` pads short batches with ignored rows."""
        return self._evaluation_loader(split, shard or Shard.current(), fill=fill)

    def training_plan(self, shard: Shard) -> TrainingPlan:
        """Return the plan of which samples are in each training batch of a rank."""
        options, samples = self.options, len(self.source("train"))
        chances, visits = self._balanced_chances() if options.balance_classes else None, None
        if self.coverage and options.sampler is None:
            visits = self.coverage.visits
            samples = int(visits.sum())
            if chances is not None:
                chances = chances.repeat(visits) / (chances @ visits)
            self._log_once(f"The images are large, so an epoch takes {samples:,} crops of them.")
        if self.pipelines.batch and shard.share(self.batch_size) < 2:
            raise ConfigError(
                "transforms.batch mixes the samples of one device, so each needs two. "
                f"Use batch_size={2 * shard.count} or more."
            )
        too_few = samples < self.batch_size and options.sampler is None
        if too_few:
            remedy = "samples are repeated to fill it"
            if shard.count > 1:
                remedy = "every rank reads them all (duplicate_act_worker_data)"
            self._log_once(
                f"There are {samples} training samples for a batch of {self.batch_size}, "
                f"so {remedy}."
            )
        return TrainingPlan(
            samples=samples,
            batch_size=self.batch_size,
            shard=shard,
            seed=self.seed if options.shuffle_seed is None else options.shuffle_seed,
            shuffle=options.shuffle is not False,
            drop_last=options.drops_last,
            duplicate=options.duplicate_act_worker_data or too_few,
            sampler=options.sampler,
            chances=chances,
            visits=visits,
        )

    @property
    def coverage(self) -> Coverage | None:
        """How an epoch covers large training images with windows. None if no image is large."""
        source = self.source("train")
        if self._coverage is None or self._coverage[0] is not source:
            index, above = self.splits.index(source), self._window_above
            self._coverage = source, Coverage.of(source, self.pipelines.train, above, index)
        return self._coverage[1]

    @property
    def _window_above(self) -> int | None:
        return self.dataset.window_above if self.dataset.task_kind.target == "mask" else None

    @property
    def skipped(self) -> int:
        """The number of unreadable samples that this process has skipped."""
        skips = self._feeds.items()
        return len({(split, index) for (split, _), feed in skips for index in feed.skipped})

    def fingerprint(self) -> str:
        """Return a hash of the samples' names, content and labels, but not of their location."""
        return self.splits.fingerprint("train", "val")

    def waiting_report(self, seconds_waiting: float, seconds_in_all: float) -> str:
        """Describe the share of time spent waiting for data, with advice if it is high."""
        share = seconds_waiting / max(seconds_in_all, 1e-9)
        report = f"{share:.0%} of the time went on waiting for data."
        if share < HIGH_WAITING_SHARE:
            return report
        count = self.workers.count
        advice = [f"hardware.num_workers={max(2 * count, 2)} (now {count}) if cores are idle"]
        if self.cache is None:
            advice.insert(0, "cache=auto")
        else:
            advice.append("cache.dir on a fast local disk")
        if not self.options.use_worker_cache:
            advice.append("loader.use_worker_cache=true if the data is on a network disk")
        return f"{report} Try {'; '.join(advice)}."

    def close(self) -> None:
        """Stop the workers. The module can still be used, and then starts new ones."""
        for feed in self._feeds.values():
            feed.close()

    def teardown(self, stage: str) -> None:
        """Stop the workers when Lightning ends a stage."""
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to this process or machine: the workers and the local copy."""
        state: dict[str, Any] = self.__dict__ | {"_feeds": {}, "_splits": None}
        if self.options.use_worker_cache:
            state["_sources"], state["_coverage"] = {}, None
        return state

    def __str__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self._summary().items())

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; white-space: pre-wrap">'
        rows = (
            f"<tr><th>{name}</th>{cell}{html.escape(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, str]:
        counts = [f"{len(source):,} {split}" for split, source in self._sources.items()]
        return {
            "Data": f"{self.task}, {self.dataset.root or type(self.dataset).__name__}",
            "Samples": ", ".join(counts) or "not listed yet",
            "Classes": ", ".join(self.labels.names),
            "Batch size": str(self.batch_size),
            "Training": str(self.pipelines.train),
            **({"Batch transforms": str(self.pipelines.batch)} if self.pipelines.batch else {}),
            "Evaluation": str(self.pipelines.eval),
        }

    @property
    def _test_split(self) -> str:
        return "test" if "test" in self.splits.names else "val"

    def _check_batch_format(self) -> None:
        if self.dataset.task_kind.target == "mask":
            self.batch_format.check(self.labels)

    def _balanced_chances(self) -> Array:
        if self._chances is None:
            source = self.source("train")
            self._chances = balanced_chances(self.splits.index(source), source.positions)
        return self._chances

    def _evaluation_loader(self, split: str, shard: Shard, **filling: bool) -> Loader:
        source, fixed_size = self.source(split), self.pipelines.eval.output_size is not None
        plan = EvaluationPlan(
            samples=len(source),
            batch_size=max(self.batch_size // shard.count, 1) if fixed_size else 1,
            shard=shard,
            **filling,
        )
        numbers = range(plan.batches_per_epoch)
        if fixed_size or not has_large_images(
            source, self._window_above, self.splits.index(source)
        ):
            return Loader(self._feed(split, training=False), plan.batch_indices, numbers)
        if (split, False) not in self._feeds:
            maker = self.batch_maker(split, training=False, lazily=True)
            self._feeds[split, False] = SplitBatches(maker, self.workers)
        return LargeLoader(
            self._feeds[split, False], plan.batch_indices, numbers, self.pipelines.eval
        )

    def _feed(self, split: str, *, training: bool) -> SplitBatches:
        if (split, training) not in self._feeds:
            maker = self.batch_maker(split, training, self.cache)
            self._feeds[split, training] = SplitBatches(maker, self.workers)
        return self._feeds[split, training]

    def batch_maker(
        self, split: str, training: bool, cache: Cache | None = None, lazily: bool = False
    ) -> BatchMaker:
        """Return the object that loads and transforms a split's samples into batches."""
        self._check_batch_format()
        source, cached = self.source(split), None
        pipeline = self.pipelines.train if training else self.pipelines.eval
        coverage = self.coverage if training else None
        whole = np.flatnonzero(~coverage.by_window) if coverage else np.arange(len(source))
        masks = self._cached_masks(split, cache, coverage) if cache and coverage else None
        if cache is not None and len(whole):
            head, pipeline = pipeline.split_fixed()
            stored = self.splits.stored_name(split)
            cached = CachedSamples(self.splits.dataset, stored, source, head, cache)
            cached.reserve(split, self.splits.index(source).sizes[source.positions[whole]])
        return BatchMaker(
            SampleReader(source, cached, self.dataset, self.options, coverage, lazily, masks),
            pipeline,
            labels=self.labels,
            batch_format=self.batch_format,
            seed=self.seed if training else 0,
            training=training,
            skip_unreadable=self.dataset.skip_unreadable,
            mixer=self.pipelines.batch if training else None,
        )

    def _cached_masks(self, split: str, cache: Cache, coverage: Coverage) -> CachedMasks | None:
        if not len(among := np.flatnonzero(coverage.whole_masks)):
            return None
        title, source = f"{self.splits.stored_name(split)} masks", self.source(split)
        untransformed = replace(self.pipelines.train, transforms=())
        masks = CachedMasks(self.splits.dataset, title, source, untransformed, cache)
        masks.reserve(f"{split} masks", self.splits.index(source).sizes[source.positions[among]])
        return masks

    def _log_once(self, message: str) -> None:
        if message not in self._logged and Shard.current().rank == 0:
            self._logged.add(message)
            log.info("%s", message)
