"""Planning a sweep: listing its settings and its baseline, and validating them before any runs."""

from __future__ import annotations

import itertools
import json
import math
import os
import random
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from seglab.api.previews import training_data
from seglab.config.build import build, construct, plain
from seglab.config.compose import compose_in, without_hydra
from seglab.config.datasets import build_dataset
from seglab.config.experiment import validate_config
from seglab.config.models import try_model
from seglab.config.precedence import user_settings
from seglab.core import slurm
from seglab.core.command import key_of, typed_values
from seglab.core.console import quiet, with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.data.sampling import Shard
from seglab.sweeps.ablation import ablations
from seglab.sweeps.jobs import FOLD, REPEATS
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.settings import Duration, result_settings

MOST_JOBS, MOST_TRIED_IN_FULL, MOST_WHOLE_NUMBERS = 10_000, 24, 6
AUGMENTATION = ("transforms.train.", "transforms.batch.")


@dataclass(frozen=True)
class SweepOptions:
    minutes: Duration | None = None
    ablate: bool = False


class Plan:
    """A sweep's jobs. Creating it raises ConfigError if one is invalid or the sweep cannot work.

    A job's overrides are those of one of the `settings` and of one of the `repeats`, which give the
    seed and the fold. The baseline, if any, is the first setting. A sweeper such as Optuna proposes
    its own jobs, so both lists are then empty.
    """

    def __init__(self, hydra: Hydra, config_name: str, config: DictConfig) -> None:
        self.hydra, self.config_name, self.config = hydra, config_name, config
        self.is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        options = construct(SweepOptions, config.get("sweep", {}), "sweep")
        self.minutes, needs_baseline = options.minutes or 0, options.minutes or options.ablate
        if needs_baseline and not self.is_grid:
            raise ConfigError(
                "sweep.minutes and sweep.ablate must know all jobs in advance, and this sweeper "
                "proposes them one after another. Remove hydra/sweeper, and list the values."
            )
        self._read_overrides()
        self._compose = cache(self._validated)
        rows = covering_rows(list(self.columns.values()))
        for row in with_progress(rows, len(rows), "Checking the jobs"):
            self.job_config = self._compose(*row)

        settings = self._grid(set(map(key_of, self.columns)) - set(REPEATS))
        self.repeats, self.folds = self._grid(REPEATS), self._grid([FOLD])
        compared = [key for key in self.swept_keys if key not in REPEATS]
        baseline = next((words for words in settings if _is_default(words, compared)), None)
        if baseline is None and needs_baseline:
            baseline = self._unswept(settings, compared)
        self.ablations: list[str] = []
        for words in list(settings) if options.ablate else ():
            self.ablations += (found := ablations(self._compose(*words, *self.repeats[0])))
            settings += [[*words, override] for override in found]
        if baseline is not None:
            settings = [baseline, *(words for words in settings if words != baseline)]
        self.settings, self.baseline = settings, baseline if settings[1:] else None
        self.parallel = min(_parallel(config.hydra.launcher), len(settings) * len(self.repeats))
        if self.minutes:
            self._check_budget(compared)

    def _read_overrides(self) -> None:
        """List the overrides that each key can take, from the command and `sweeper.params`."""
        node, parser = self.config.hydra, OverridesParser.create(self.hydra.config_loader)
        from_config = [f"{key}={value}" for key, value in (node.sweeper.params or {}).items()]
        parsed = parser.parse_overrides([*from_config, *node.overrides.task])
        overrides = {override.get_key_element(): override for override in parsed}
        self.swept_keys = [x.key_or_group for x in overrides.values() if x.is_sweep_override()]
        for key in self.swept_keys:
            if key.partition(".")[0] in ("name", "output_dir", "sweep"):
                raise ConfigError(f"{key} cannot be swept: it is a setting of the whole sweep.")
        self.columns = {
            key: [f"{key}={value}" for value in _values(override, self.is_grid)]
            for key, override in overrides.items()
            if not key_of(key).startswith("sweep.")
        }
        if self.is_grid and math.prod(map(len, self.columns.values())) > MOST_JOBS:
            raise ConfigError(
                f"A sweep has at most {MOST_JOBS:,} jobs. Give fewer values, or sample them with "
                "hydra/sweeper=optuna."
            )

    def _grid(self, keys: Collection[str]) -> list[list[str]]:
        columns = [words for key, words in self.columns.items() if key_of(key) in keys]
        return list(map(list, itertools.product(*columns))) if self.is_grid else []

    def _validated(self, *job: str) -> DictConfig:
        """Compose a job's config, and check it as training would, but without reading data."""
        launcher = self.config.hydra.launcher
        on_slurm = launcher._target_.endswith("SlurmLauncher")
        try:
            config = without_hydra(compose_in(self.hydra, self.config_name, job))
            _check_launcher(launcher, config.hardware, on_slurm)
            hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
            size, user = validate_config(config, dataset, hardware), user_settings(config)
            if user.owns("model"):  # One trial build now is cheaper than many jobs that fail.
                try_model(json.dumps(plain(config.model)), dataset.task_kind, size)
            if user.sets("batch_size"):  # An automatic batch size always suits the devices.
                Shard(0, hardware.ranks).share(config.batch_size)
            if not on_slurm:  # A cluster may have the GPUs and the data that this machine lacks.
                hardware.check_present()
                with suppress(DataError):  # An unset root is refused. A missing one fails its job.
                    dataset.folder()
        except ConfigError as error:
            message = f"{error}\nNo job was started. The invalid job is: {' '.join(job)}"
            raise ConfigError(message) from None
        return config

    def _unswept(self, settings: list[list[str]], swept: list[str]) -> list[str]:
        """Return the overrides of the run with none of the swept ones, or of an equal setting.

        If the sweep varies a pipeline, or the options of one that it names, this run has the
        default pipeline, with those of the sweep's fixed options that this pipeline takes.
        """
        words = [word for word in settings[0] if key_of(word) not in swept]
        varies = "transforms" in swept or any(key.startswith(AUGMENTATION) for key in swept)
        if varies and "transforms" in typed_values(settings[0]):
            options = [word for word in words if key_of(word).startswith(AUGMENTATION)]
            words = [word for word in words if word not in options and key_of(word) != "transforms"]
            words.append("transforms=default")
            for option in options:
                with suppress(ConfigError):
                    self._compose(*words, option, *self.repeats[0])
                    words.append(option)
        unswept = self._compose(*words, *self.repeats[0])
        for setting in settings:
            if _is_same_run(self._compose(*setting, *self.repeats[0]), unswept):
                return setting
        return words

    def _check_budget(self, swept: list[str]) -> None:
        if len(self.settings) < 2:
            raise ConfigError(
                "sweep.minutes needs settings to compare, such as transforms=none,randaug or "
                "sweep.ablate=true. For the time of a single run, use minutes."
            )
        for key in swept:
            if key.partition(".")[0] in ("dataset", "steps", "epochs", "minutes"):
                raise ConfigError(
                    f"sweep.minutes compares jobs of one length on one dataset, so {key} cannot be "
                    "swept. Give it one value, or remove sweep.minutes."
                )
        hardware = build(self.job_config.hardware, "hardware")
        if not self.parallel or isinstance(hardware, CerebrasHardware):
            raise ConfigError(
                "sweep.minutes cannot plan for jobs that wait in a queue and start anew for each "
                "round, as with submitit or Cerebras. Run it inside one allocation, with no "
                "launcher or with hydra/launcher=joblib, or limit each job with minutes instead."
            )


def _is_default(setting: list[str], swept: list[str]) -> bool:
    return all(typed_values(setting)[key] in ("default", "auto") for key in swept)


def _is_same_run(first: DictConfig, second: DictConfig) -> bool:
    # A default that was typed is not autotuned, so equal configs may still give different runs.
    if first.auto and result_settings(plain(first)) == result_settings(plain(second)):
        with quiet("seglab"):
            first, second = training_data(first)[0], training_data(second)[0]
    return result_settings(plain(first)) == result_settings(plain(second))


def _parallel(launcher: DictConfig) -> int:
    """Return how many jobs a launcher runs at a time, or 0 if it has no limit."""
    if launcher._target_.endswith(".JoblibLauncher"):
        from joblib import effective_n_jobs

        return int(effective_n_jobs(launcher.n_jobs))
    return int(launcher._target_.endswith(".BasicLauncher"))


def covering_rows(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Choose which jobs of a sweep to validate. Each column lists the overrides of one config key.

    A small grid is returned in full. In a large grid, long lists of numbers are cut to a few, and
    the jobs returned cover every pair of the remaining values (pairwise testing).
    """
    if math.prod(map(len, columns)) > MOST_TRIED_IN_FULL:
        columns = [_representative_values(column) for column in columns]
    if math.prod(map(len, columns)) <= MOST_TRIED_IN_FULL or len(columns) == 1:
        return list(itertools.product(*columns))
    # Each missing pair gets a new row, whose other values are random and so cover more pairs.
    rng, rows = random.Random(0), list[list[str]]()
    longest_first = sorted(range(len(columns)), key=lambda number: -len(columns[number]))
    for a, b in itertools.combinations(longest_first, 2):
        covered = {(row[a], row[b]) for row in rows}
        for pair in itertools.product(columns[a], columns[b]):
            if pair not in covered:
                rows.append([rng.choice(column) for column in columns])
                rows[-1][a], rows[-1][b] = pair
    return list(map(tuple, rows))


def _representative_values(values: Sequence[str]) -> list[str]:
    """Pick a few of a config key's swept numbers that are enough to validate the sweep.

    They are the extremes, an odd, an even and a non-integer one. Non-numeric lists are kept whole.
    """
    try:
        numbers = {value: float(value.rpartition("=")[2]) for value in values}
    except ValueError:
        return list(dict.fromkeys(values))
    few = len(numbers) <= MOST_WHOLE_NUMBERS and all(n.is_integer() for n in numbers.values())
    if few or not all(map(math.isfinite, numbers.values())):
        return list(numbers)
    ends = [end(numbers, key=numbers.__getitem__) for end in (min, max)]
    kinds = {value: n % 2 if n.is_integer() else None for value, n in numbers.items()}
    others = {kind: value for value, kind in kinds.items() if kind not in map(kinds.get, ends)}
    return list(dict.fromkeys([*ends, *others.values()]))


def _values(override: Override, is_grid: bool) -> list[str]:
    """Return the values that an override sweeps over. For an interval, return its two ends."""
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not isinstance(interval := override.value(), IntervalSweep):
        return list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
    if is_grid:
        raise ConfigError(f"{override.input_line} needs hydra/sweeper=optuna.")
    return [str(interval.start), str(interval.end)]


def _check_launcher(launcher: DictConfig, hardware: DictConfig, on_slurm: bool) -> None:
    if int(os.environ.get("WORLD_SIZE", slurm.tasks_started())) > 1:
        raise ConfigError(
            "A sweep cannot run under torchrun or srun, where every process would run all of it. "
            "Start it once: it starts hardware.devices processes for each job."
        )
    nodes, devices = hardware.get("nodes", 1), hardware.get("devices", 1)
    tasks = launcher.get("tasks_per_node", 1)
    spread = nodes > 1 or tasks > 1 or launcher.get("nodes", 1) > 1
    if spread and not on_slurm:
        raise ConfigError(
            "hardware.nodes or hydra.launcher.tasks_per_node above 1 needs "
            "hydra/launcher=submitit_slurm. On one machine, set hardware.devices alone."
        )
    if spread and (launcher.nodes, tasks) != (nodes, devices):
        raise ConfigError(
            "SLURM must start one task for each device. Set "
            f"hydra.launcher.nodes={nodes} hydra.launcher.tasks_per_node={devices}."
        )
