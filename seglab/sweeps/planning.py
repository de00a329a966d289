"""Planning a sweep: listing its settings and its baseline, and validating them before any runs."""

from __future__ import annotations

import itertools
import json
import math
import os
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from seglab.api.previews import training_data
from seglab.checkpoint.run_folder import make_folder
from seglab.config.build import build, convert, plain
from seglab.config.compose import compose_in, without_hydra
from seglab.config.datasets import build_dataset
from seglab.config.experiment import validate_config
from seglab.config.models import try_model
from seglab.config.precedence import sets_length, user_settings
from seglab.core import slurm
from seglab.core.command import key_of, typed_values
from seglab.core.console import quiet, with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.data.sampling import Shard
from seglab.sources.base import DataSet
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.sweeps.ablation import ablations
from seglab.sweeps.jobs import FOLD, REPEATS, SEED
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.settings import Duration, result_settings

MOST_JOBS = 10_000
MOST_TRIED_IN_FULL = 24
MOST_WHOLE_NUMBERS = 6
AUGMENTATION = ("transforms.train.", "transforms.batch.")


@dataclass(frozen=True)
class SweepOptions:
    """The `sweep.*` keys of train.yaml."""

    minutes: Duration | None = None
    ablate: bool = False


@dataclass(frozen=True)
class Plan:
    """A sweep's jobs. A job's overrides are those of one setting and of one repeat."""

    settings: list[list[str]]
    repeats: list[list[str]]
    """The overrides for each combination of seed and fold."""
    folds: list[list[str]]
    swept_keys: list[str]
    ablations: list[str]
    """The overrides that each drop one augmentation."""
    baseline: list[str] | None
    """The setting that the others are compared with. If there is one, it is the first."""
    dataset: DataSet
    minutes: float
    """The time budget, or 0 if there is none."""
    parallel: int
    """How many jobs the launcher runs at a time, or 0 if it has no limit."""
    has_length: bool
    last_seed: int


def plan_sweep(hydra: Hydra, config_name: str, config: DictConfig) -> Plan:
    """List a sweep's jobs, and raise ConfigError if one is invalid or the sweep cannot work."""

    @cache
    def check(*job: str) -> tuple[DictConfig, DataSet]:
        try:
            own = without_hydra(compose_in(hydra, config_name, job))
            _check_launcher(config.hydra.launcher, own.hardware)
            return own, _validate_job(own, _on_slurm(config.hydra.launcher))
        except ConfigError as error:
            message = f"{error}\nNo job was started. The invalid job is: {' '.join(job)}"
            raise ConfigError(message) from None

    columns, swept = _columns(hydra, config)
    options = convert(plain(config.get("sweep", {})), SweepOptions, "sweep")
    is_compared = bool(options.minutes or options.ablate)
    if is_compared and not is_grid(config):
        raise ConfigError(
            "sweep.minutes and sweep.ablate must know all jobs in advance, and this sweeper "
            "proposes them one after another. Remove hydra/sweeper, and list the values."
        )
    rows = covering_rows(list(columns.values()))
    for row in with_progress(rows, len(rows), "Checking the jobs"):
        job_config, dataset = check(*row)

    def grid(keys: Collection[str]) -> list[list[str]]:
        lists = [words for key, words in columns.items() if key_of(key) in keys]
        return list(map(list, itertools.product(*lists))) if is_grid(config) else []

    settings, repeats = grid(set(map(key_of, columns)) - set(REPEATS)), grid(REPEATS)
    compared = [key for key in swept if key not in REPEATS]
    baseline = next((words for words in settings if _is_default(words, compared)), None)
    if baseline is None and is_compared:
        baseline = _baseline(settings, compared, lambda words: check(*words, *repeats[0])[0])
    dropped: list[str] = []
    for words in list(settings) if options.ablate else ():
        dropped += (found := ablations(check(*words, *repeats[0])[0]))
        settings += [[*words, override] for override in found]
    if baseline is not None:
        settings = [baseline, *(words for words in settings if words != baseline)]
    parallel = min(_parallel(config.hydra.launcher), len(settings) * len(repeats))
    if options.minutes:
        _check_budget(job_config, compared, len(settings), parallel)
    seeds = [int(word.partition("=")[2]) for word in columns.get(SEED, ()) if options.minutes]
    return Plan(
        settings=settings,
        repeats=repeats,
        folds=grid([FOLD]),
        swept_keys=swept,
        ablations=dropped,
        baseline=baseline if len(settings) > 1 else None,
        dataset=dataset,
        minutes=options.minutes or 0,
        parallel=parallel,
        has_length=sets_length(job_config),
        last_seed=max([*seeds, job_config.seed]),
    )


def _columns(hydra: Hydra, config: DictConfig) -> tuple[dict[str, list[str]], list[str]]:
    """Return the overrides that each key can take, and the keys that are swept.

    They are those of `hydra.sweeper.params`, updated by the command line's.
    """
    from_config = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(config_loader=hydra.config_loader)
    parsed = parser.parse_overrides([*from_config, *config.hydra.overrides.task])
    overrides = {override.get_key_element(): override for override in parsed}
    columns = {
        key: [f"{key}={value}" for value in _values(override, is_grid(config))]
        for key, override in overrides.items()
    }
    if is_grid(config) and math.prod(map(len, columns.values())) > MOST_JOBS:
        raise ConfigError(
            f"A sweep has at most {MOST_JOBS:,} jobs. Give fewer values, or sample them with "
            "hydra/sweeper=optuna."
        )
    swept = [each.key_or_group for each in overrides.values() if each.is_sweep_override()]
    return {k: x for k, x in columns.items() if not key_of(k).startswith("sweep.")}, swept


def _is_default(setting: list[str], swept: list[str]) -> bool:
    return all(typed_values(setting)[key] in ("default", "auto") for key in swept)


def _baseline(
    settings: list[list[str]], swept: list[str], compose: Callable[[list[str]], DictConfig]
) -> list[str]:
    """Return the overrides of the run with none of the swept ones, or of a setting that equals it.

    If the sweep varies a pipeline, or the options of one that it names, the baseline has the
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
                compose([*words, option])
                words.append(option)

    def is_same(setting: list[str]) -> bool:
        configs = [compose(setting), compose(words)]
        if configs[0].auto and _are_equal(configs):  # A typed default is not autotuned.
            with quiet("seglab"):
                configs = [training_data(config)[0] for config in configs]
        return _are_equal(configs)

    return next(filter(is_same, settings), words)


def _are_equal(configs: list[DictConfig]) -> bool:
    first, second = (result_settings(plain(config)) for config in configs)
    return first == second


def _check_budget(config: DictConfig, swept: list[str], settings: int, parallel: int) -> None:
    """Raise ConfigError if `sweep.minutes` cannot compare these settings, or cannot time them."""
    if settings < 2:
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
    if not parallel or isinstance(build(config.hardware, "hardware"), CerebrasHardware):
        raise ConfigError(
            "sweep.minutes cannot plan for jobs that wait in a queue and start anew for each "
            "round, as with submitit or Cerebras. Run it inside one allocation, with no launcher "
            "or with hydra/launcher=joblib, or limit each job with minutes instead."
        )


def _parallel(launcher: DictConfig) -> int:
    if launcher._target_.endswith(".JoblibLauncher"):
        from joblib import effective_n_jobs

        return int(effective_n_jobs(launcher.n_jobs))
    return int(launcher._target_.endswith(".BasicLauncher"))


def _validate_job(config: DictConfig, on_slurm: bool) -> DataSet:
    """Check one job's config as training would, but without reading data. Return its dataset."""
    hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
    size, user = validate_config(config, dataset, hardware), user_settings(config)
    if user.owns("model"):  # One trial build now is cheaper than many jobs that fail.
        try_model(json.dumps(plain(config.model)), dataset.task_kind, size)
    if user.sets("batch_size"):  # An automatic batch size always suits the devices.
        Shard(0, hardware.ranks).share(config.batch_size)
    if not on_slurm:  # A cluster's machines may have the GPUs and the data that this one lacks.
        hardware.check_present()
        with suppress(DataError):  # An unset root is refused here. A missing one fails its job.
            dataset.folder()
    return dataset


def is_grid(config: DictConfig) -> bool:
    """Return whether the sweep runs every combination, and not a sweeper such as Optuna."""
    return bool(config.hydra.sweeper._target_.endswith(".BasicSweeper"))


def optuna_settings(config: DictConfig) -> list[str]:
    """Return overrides for Optuna, such as to maximise the score. Skip keys that the user typed."""
    if "optuna" not in config.hydra.sweeper._target_:
        return []
    typed = {override.partition("=")[0] for override in config.hydra.overrides.hydra}
    # Every monitored score rises as a model improves, and a failed trial must not end the study.
    settings = {"hydra.sweeper.direction": "maximize", "hydra.sweeper.max_failure_rate": "1.0"}
    if config.hydra.sweeper.sampler.get("seed", 0) is None:
        # With a seed, a repeated sweep proposes the same trials and finds them finished.
        settings["hydra.sweeper.sampler.seed"] = "0"
    return [f"{key}={value}" for key, value in settings.items() if key not in typed]


def claim_name(output_dir: Path, config: DictConfig, dataset: DataSet) -> str:
    """Create the sweep's output folder and return its name: `config.name`, or a generated one."""
    request = list(config.hydra.overrides.task)
    name = slurm.folder_name(output_dir, request) if config.name is None else str(config.name)
    refuse_output_in_dataset(output_dir / (name or "new"), dataset)
    folder = make_folder(output_dir, name)
    if folder.record.exists():
        raise ConfigError(f"{folder.path} holds a single run. Give the sweep another name.")
    written_by_hydra = folder.path / "multirun.yaml"
    if written_by_hydra.exists() and b"seglab" not in written_by_hydra.read_bytes():
        raise ConfigError(f"{folder.path} holds another program's sweep. Use another name.")
    return folder.name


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
    if (key := override.key_or_group).partition(".")[0] in ("name", "output_dir", "sweep"):
        raise ConfigError(f"{key} cannot be swept: it is a setting of the whole sweep.")
    if not isinstance(interval := override.value(), IntervalSweep):
        return list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
    if is_grid:
        raise ConfigError(f"{override.input_line} needs hydra/sweeper=optuna.")
    return [str(interval.start), str(interval.end)]


def _on_slurm(launcher: DictConfig) -> bool:
    return launcher._target_.endswith("SlurmLauncher")


def _check_launcher(launcher: DictConfig, hardware: DictConfig) -> None:
    if int(os.environ.get("WORLD_SIZE", slurm.tasks_started())) > 1:
        raise ConfigError(
            "A sweep cannot run under torchrun or srun, where every process would run all of it. "
            "Start it once: it starts hardware.devices processes for each job."
        )
    nodes, devices = hardware.get("nodes", 1), hardware.get("devices", 1)
    tasks = launcher.get("tasks_per_node", 1)
    spread = nodes > 1 or tasks > 1 or launcher.get("nodes", 1) > 1
    if spread and not _on_slurm(launcher):
        raise ConfigError(
            "hardware.nodes or hydra.launcher.tasks_per_node above 1 needs "
            "hydra/launcher=submitit_slurm. On one machine, set hardware.devices alone."
        )
    if spread and (launcher.nodes, tasks) != (nodes, devices):
        raise ConfigError(
            "SLURM must start one task for each device. Set "
            f"hydra.launcher.nodes={nodes} hydra.launcher.tasks_per_node={devices}."
        )
