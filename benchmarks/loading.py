"""seglab's data module beside other input pipelines."""

from __future__ import annotations

import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import torch_peers, workloads
from benchmarks.contestants import Contestant, contestants, data_module, stream
from benchmarks.reporting import machine, progress, table
from benchmarks.timing import Stopwatch, Trial, isolated
from benchmarks.workloads import Workload
from seglab.io.cache import DECODED, Cache

LINES = 1_000_000
TIMES = 10


@dataclass(frozen=True)
class Benchmark:
    """The measurements. `steady` fills the cache that `scaling` then reads."""

    works: list[Workload]
    scratch: Path
    watch: Stopwatch
    rounds: int

    @property
    def cache(self) -> Path:
        return self.scratch / "cache"

    def first_epoch(self) -> str:
        """The epoch that fills an empty cache, and what it leaves on disk."""
        rows = []
        for work in self.works:
            progress(f"First epoch: {work.name}")
            empty = self.scratch / "empty"
            baseline = self._one_pass(work, partial(torch_peers.baseline, work))
            ours = self._fill(work, empty)
            stored = sum(
                entry.size() for entry in Cache(dir=empty).entries() if entry.kind == DECODED
            )
            shutil.rmtree(empty)
            files = sum(file.stat().st_size for file in work.files.images + work.files.masks)
            costs = (f"{size / len(work.files.images) / 1e6:.2f} MB" for size in (files, stored))
            rows.append(
                [work.name, _rate(baseline), _rate(ours), f"{ours / baseline:.1f}x", *costs]
            )
        header = ["First epoch, samples a second", "Baseline", "seglab, filling its cache", "Ratio"]
        return table([*header, "Files, a sample", "Cache, a sample"], rows)

    def steady(self) -> str:
        """Every contestant in turn, several times over, so that noise falls on all alike."""
        field = contestants(self.cache)
        for work in self.works:
            self._fill(work, self.cache)
        os.sync()  # So that writing the cache out does not compete with the trials.
        trials: dict[tuple[str, str], list[float]] = defaultdict(list)
        for number in range(self.rounds):
            for work in self.works:
                progress(f"Round {number + 1} of {self.rounds}: {work.name}")
                for each in field:
                    trials[each.name, work.name].append(self._trial(work, each.start).rate)
        rates = {key: statistics.median(values) for key, values in trials.items()}
        rows = [[c.name, *(_rate(rates[c.name, w.name]) for w in self.works)] for c in field]
        rated = table(["Samples a second", *(work.name for work in self.works)], rows)
        return f"{rated}\n\n{self._leads(field, rates)}"

    def scaling(self) -> str:
        """The cached stream on a dataset, and on one that is ten times as large."""
        ours = contestants(self.cache)[-1].start
        rows = []
        for small in (work for work in self.works if work.name in ("scale-crop", "imagenet")):
            progress(f"Ten times the images: {small.name}")
            large = replace(small, files=workloads.multiplied(small.files, TIMES))
            self._fill(large, self.cache)
            os.sync()
            pairs = [[self._trial(w, ours) for w in (small, large)] for _ in range(self.rounds)]
            for work, trials in zip((small, large), zip(*pairs, strict=True), strict=True):
                milliseconds = 1000 / statistics.median(trial.rate for trial in trials)
                megabytes = statistics.median(trial.worker_bytes for trial in trials) / 1e6
                count = f"{len(work.files.images):,}"
                rows.append([work.name, count, f"{milliseconds:.3f} ms", f"{megabytes:.1f} MB"])
        return table(["Cached", "Images", "Time a sample", "Private memory a worker"], rows)

    def long_list(self) -> str:
        """Reading a list file, checking that each of its images exists, and indexing them."""
        progress("A million-line list")
        work = next((work for work in self.works if not work.segments), None)
        if work is None:
            return ""
        listed = replace(work, files=workloads.listed(work.files, LINES))
        began = time.process_time() if self.watch.cpu_time else time.perf_counter()
        data = data_module(listed, None, "dataset.train=list.txt", "dataset.val=list.txt")
        count = len(data.source("train"))
        ended = time.process_time() if self.watch.cpu_time else time.perf_counter()
        return f"Indexing a list of {count:,} lines takes {ended - began:.1f} s."

    def _fill(self, work: Workload, cache: Path) -> float:
        return self._one_pass(work, partial(stream, data_module(work, cache)))

    def _one_pass(self, work: Workload, start: Callable[[], workloads.Batches]) -> float:
        work.files.warm()
        return isolated(lambda: self.watch.first_epoch(work, start))

    def _trial(self, work: Workload, start: Callable[[Workload], workloads.Batches]) -> Trial:
        work.files.warm()
        return isolated(lambda: self.watch.steady(work, start(work)))

    def _leads(self, field: list[Contestant], rates: dict[tuple[str, str], float]) -> str:
        comparisons = {
            "Cached, over the baseline": ("cached", "baseline"),
            "Cached, over the best peer on decoded arrays": ("cached", "arrays"),
            "`cache=off`, over the best peer on files": ("uncached", "files"),
        }

        def best(kind: str, work: Workload) -> float:
            return max(rates[each.name, work.name] for each in field if each.kind == kind)

        rows = [
            [title]
            + [f"{best(ours, w) / best(theirs, w):.2f}x ({w.targets[n]}x)" for w in self.works]
            for n, (title, (ours, theirs)) in enumerate(comparisons.items())
        ]
        return table(
            ["seglab's speed-up (and its target)", *(work.name for work in self.works)], rows
        )


def report(
    data: Path, scratch: Path, names: Sequence[str], watch: Stopwatch, rounds: int
) -> Iterator[str]:
    """Each table, as it is measured."""
    torch.set_num_threads(1)
    progress("Writing the files")
    chosen = [work for work in workloads.prepare(data, scratch) if work.name in names]
    benchmark = Benchmark(chosen, scratch, watch, rounds)
    yield f"{machine()}; median of {rounds} rounds, by {'CPU' if watch.cpu_time else 'wall'} time."
    yield benchmark.steady()
    yield benchmark.first_epoch()
    yield benchmark.scaling()
    yield benchmark.long_list()


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
