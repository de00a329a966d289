"""seglab's LightningDataModule. The same class serves every dataset format and device."""

from __future__ import annotations

import html
import logging
import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pytorch_lightning import LightningDataModule

from seglab.checkpoint.format import TRAINED_SIDES
from seglab.core.errors import ConfigError
from seglab.core.sample import Array
from seglab.data.batch_maker import BatchMaker, LazyBatchMaker
from seglab.data.collate import BatchFormat
from seglab.data.coverage import Coverage
from seglab.data.loader import EpochCounter, EpochLoader, Loader, SplitBatches
from seglab.data.options import LoaderOptions
from seglab.data.reader import SampleReader
from seglab.data.sampling import EvaluationPlan, Shard, TrainingPlan
from seglab.data.worker_cache import readable_dataset
from seglab.data.workers import Workers
from seglab.index.labels import balanced_chances
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.splits.record import DataRecord
from seglab.splits.splits import Splits
from seglab.transforms.builtin.resizing import Resize
from seglab.transforms.pipeline import Pipelines

log = logging.getLogger(__name__)

HIGH_WAITING_SHARE = 0.2


class DataModule(LightningDataModule):
    """Provides the data loaders of a dataset. Constructing it reads no files.

    Pass `splits` if the dataset's files are already listed and indexed, to avoid doing that again.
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
        self.reads_windows = True
        """Whether large training images are read crop by crop. A resumed run may turn this off."""
        self.with_affine = False
        """Whether training batches have `index` and `affine`, to look up cached features with."""
        self._splits, self._given_labels = splits, labels
        self._pinned: DataRecord | None = None
        self._epochs = EpochCounter()
        self._sources: dict[str, Source] = {}
        self._feeds: dict[tuple[str, bool, bool], SplitBatches] = {}
        self._logged: set[str] = set()

    @cached_property
    def labels(self) -> LabelScheme:
        """The classes and label mapping passed to the constructor, or else the dataset's own."""
        return self._given_labels or (self._splits or self).dataset.labels()

    @property
    def splits(self) -> Splits:
        """The dataset's splits, with a held-out val split if the files provide none."""
        if self._splits is None:
            dataset = readable_dataset(self.dataset, self.options)
            self._splits = Splits(dataset, self.labels, self._pinned)
        return self._splits

    def pin(self, record: DataRecord) -> None:
        """Reuse the train/val split that an earlier run saved, instead of making a new one."""
        self._pinned, self._sources = record, {}
        vars(self).pop("_coverage", None)
        vars(self).pop("_balanced_chances", None)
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
        """Replace a split's samples with `source` for evaluation. Call before `eval_loader`."""
        self._sources[split] = source

    @property
    def validates(self) -> bool:
        """Whether there is a val split. `dataset.val_fraction=0` trains on all data instead."""
        return self.splits.validates

    def setup(self, stage: str | None = None) -> None:
        """List the files now, so that dataset errors are raised before training starts."""
        splits = {"validate": ["val"], "test": [self._test_split], "predict": []}
        for split in splits.get(stage or "fit", ["train", "val"] if self.validates else ["train"]):
            self.source(split)
        self._check_batch_format()

    def train_dataloader(self) -> Loader:
        """Return a loader whose every iteration is one epoch, with new order and augmentation."""
        if getattr(self.trainer, "overfit_batches", 0):
            return self.stream(0, self.batches_per_epoch)
        plan, feed = self.training_plan(Shard.current()), self._feed("train", training=True)
        return EpochLoader(feed, plan, self._epochs, self.options.use_fast_dataloader)

    def val_dataloader(self, stride: int = 1) -> Loader:
        """Return a loader of this rank's shard of the val split, or of every `stride`-th image."""
        return self._evaluation_loader("val", Shard.current(), stride, never_empty=True)

    def test_dataloader(self) -> Loader:
        """Return a loader of this rank's shard of the test split, or of val if there is none."""
        return self._evaluation_loader(self._test_split, Shard.current(), never_empty=True)

    @property
    def batches_per_epoch(self) -> int:
        return self.training_plan(Shard.current()).batches_per_epoch

    @property
    def first_pass_batches(self) -> int:
        """The number of batches until every sample has been read, and so is cached."""
        return self.batches_per_epoch * (self.options.echo or 1)

    def stream(self, start: int, stop: int, shard: Shard | None = None) -> Loader:
        """Return a loader of batches `start` to `stop - 1`, counted from the start of training."""
        plan = self.training_plan(shard or Shard.current())
        return Loader(self._feed("train", training=True), plan.batch_indices, range(start, stop))

    def eval_loader(self, split: str, shard: Shard | None = None, fill: bool = False) -> Loader:
        """Return a loader of a rank's part of a split. `fill` pads batches with ignored samples."""
        return self._evaluation_loader(split, shard or Shard.current(), fill=fill)

    def training_plan(self, shard: Shard) -> TrainingPlan:
        options, samples = self.options, len(self.source("train"))
        chances, visits = self._balanced_chances if options.balance_classes else None, None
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
        if samples < self.batch_size and options.sampler is None:
            options = replace(options, duplicate_act_worker_data=True)
            remedy = "samples are repeated to fill it"
            if shard.count > 1:
                remedy = "every rank reads them all (duplicate_act_worker_data)"
            self._log_once(
                f"There are {samples} training samples for a batch of {self.batch_size}, "
                f"so {remedy}."
            )
        seed = self.seed if options.shuffle_seed is None else options.shuffle_seed
        return TrainingPlan(samples, self.batch_size, shard, seed, options, chances, visits)

    @property
    def coverage(self) -> Coverage | None:
        """The plan that spreads an epoch's crops over large images. None if it is not needed."""
        return self._coverage if self.reads_windows else None

    @cached_property
    def _coverage(self) -> Coverage | None:
        above = self.dataset.window_above
        if above is None or not self._has_large_images("train"):
            return None
        return Coverage.of(self.source("train"), self.pipelines.train, self._sizes("train"), above)

    @property
    def skipped(self) -> int:
        """The number of unreadable samples that this process has skipped."""
        return len({(key[0], index) for key, feed in self._feeds.items() for index in feed.skipped})

    def fingerprint(self) -> str:
        """Return a hash of the samples' names, content and labels, but not of their location."""
        return self.splits.fingerprint("train", "val")

    def trained_sides(self) -> dict[str, int]:
        """Return the least and the greatest shorter side of the training images, for a checkpoint.

        The result is empty if evaluation resizes images to a fixed size, as any size then suits.
        """
        evaluation = self.pipelines.eval
        if evaluation.output_size or any(isinstance(t, Resize) for _, t in evaluation.transforms):
            return {}
        sides = self._sizes("train").min(axis=1)
        least = sides[sides > 0].min(initial=sides.max())  # An unreadable image has size 0.
        return dict(zip(TRAINED_SIDES, (int(least), int(sides.max())), strict=True))

    def waiting_report(self, seconds_waiting: float, seconds_in_all: float) -> str:
        """Describe the share of time spent waiting for data, with advice if it is high."""
        share = seconds_waiting / max(seconds_in_all, 1e-9)
        report = f"{share:.0%} of the time went on waiting for data."
        if share < HIGH_WAITING_SHARE:
            return report
        count = self._fitted_workers("train", training=True).count
        advice = ["cache.dir on a fast local disk" if self.cache else "cache=auto"]
        advice.append(f"hardware.num_workers={max(2 * count, 2)} (now {count}) if cores are idle")
        if not self.options.use_worker_cache:
            advice.append("loader.use_worker_cache=true if the data is on a network disk")
        return f"{report} Try {'; '.join(advice)}."

    def close(self) -> None:
        """Stop the loader workers. Using a loader again starts new ones."""
        for feed in self._feeds.values():
            feed.close()

    def teardown(self, stage: str) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the worker processes, and without paths valid only on this machine."""
        state: dict[str, Any] = self.__dict__ | {"_feeds": {}, "_splits": None}
        if self.options.use_worker_cache:
            state["_sources"] = {}
        return state

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in self._summary().items())

    __str__ = __repr__  # Lightning's would build every loader.

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; white-space: pre-wrap">'
        rows = (
            f"<tr><th>{name}</th>{cell}{html.escape(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, str]:
        counts = [f"{len(source):,} {split}" for split, source in self._sources.items()]
        summary = {
            "Data": f"{self.task}, {self.dataset.root or type(self.dataset).__name__}",
            "Samples": ", ".join(counts) or "not listed yet",
            "Classes": ", ".join(self.labels.names),
            "Batch size": self.batch_size,
            "Training": self.pipelines.train,
            "Batch transforms": self.pipelines.batch,
            "Evaluation": self.pipelines.eval,
        }
        return {name: str(value) for name, value in summary.items() if value}

    @property
    def _test_split(self) -> str:
        return "test" if "test" in self.splits.names else "val"

    def _check_batch_format(self) -> None:
        if self.dataset.task_kind.target == "mask":
            self.batch_format.check(self.labels)

    @cached_property
    def _balanced_chances(self) -> Array:
        source = self.source("train")
        return balanced_chances(self.splits.index(source), source.positions)

    def _sizes(self, split: str) -> Array:
        source = self.source(split)
        return self.splits.index(source).sizes[source.positions]

    def _largest_image(self, split: str) -> int:
        """Return the pixels of a split's largest image, or 0 if large images are not looked for."""
        if self.dataset.window_above is None or self.dataset.task_kind.target != "mask":
            return 0
        return self.dataset.largest_image or int(self._sizes(split).prod(axis=1).max(initial=0))

    def _has_large_images(self, split: str) -> bool:
        return self._largest_image(split) > (self.dataset.window_above or 0)

    def _fitted_workers(self, split: str, training: bool) -> Workers:
        """Fit the workers to a rank's largest batch, with float32 images and int64 masks."""
        pipeline = self.pipelines.train if training else self.pipelines.eval
        rows, size = self.batch_size // Shard.current().count, pipeline.output_size
        if size is None:
            side = math.isqrt(self._largest_image(split))
            largest = replace(pipeline.spec, size=(side, side) if side else None)
            size = replace(pipeline, spec=largest).output_size
            rows = rows if training else 1
        pixels = rows * math.prod(size or ())
        return self.workers.fitted(pixels * (4 * self.dataset.input_channels + 8))

    def _evaluation_loader(
        self, split: str, shard: Shard, stride: int = 1, **filling: bool
    ) -> Loader:
        fixed_size = self.pipelines.eval.output_size is not None
        rows = max(self.batch_size // shard.count, 1) if fixed_size else 1
        shard = Shard(shard.rank * stride, shard.count * stride)
        plan = EvaluationPlan(len(self.source(split)), rows, shard, **filling)
        is_large = not fixed_size and self._has_large_images(split)
        feed = self._feed(split, cached=not is_large)
        lazy = self._feed(split, cached=False, lazily=True) if is_large else None
        return Loader(feed, plan.batch_indices, range(plan.batches_per_epoch), lazy)

    def _feed(
        self, split: str, training: bool = False, cached: bool = True, lazily: bool = False
    ) -> SplitBatches:
        if (key := (split, training, lazily)) not in self._feeds:
            maker = self.batch_maker(split, training, cached, lazily)
            workers = Workers(count=0) if lazily else self._fitted_workers(split, training)
            self._feeds[key] = SplitBatches(maker, workers)
        return self._feeds[key]

    def batch_maker(
        self, split: str, training: bool, cached: bool = False, lazily: bool = False
    ) -> BatchMaker:
        self._check_batch_format()
        pipeline = self.pipelines.train if training else self.pipelines.eval
        options = replace(self.options, force_worker_cache=False)
        restore = partial(readable_dataset, self.dataset, options)
        coverage = self.coverage if training else None
        samples = SampleReader(self.source(split), restore, coverage, lazily)
        if cached and self.cache:
            root, limit = self.cache.root, self.cache.max_gb
            self._log_once(f"Decoded samples are cached in {root} (limit {limit:g} GB in all).")
            stored = self.splits.stored_name(split)
            pipeline = samples.use_cache(self.cache, self.splits.dataset, stored, pipeline)
        seed, mixer = (self.seed, self.pipelines.batch) if training else (0, None)
        batch_format = replace(self.batch_format, with_affine=training and self.with_affine)
        skips = self.dataset.skip_unreadable
        maker = LazyBatchMaker if lazily else BatchMaker
        return maker(samples, pipeline, self.labels, batch_format, skips, seed, training, mixer)

    def _log_once(self, message: str) -> None:
        if message not in self._logged and Shard.current().rank == 0:
            self._logged.add(message)
            log.info("%s", message)
