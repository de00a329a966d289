"""Planning a sweep: its jobs, the combinations that cannot work, and a folder for each job."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig

from seglab.checkpoint.run_folder import RunFolder, make_folder
from seglab.config.build import build, plain
from seglab.config.compose import compose_in, without_hydra
from seglab.config.datasets import build_dataset
from seglab.config.experiment import validate_config
from seglab.config.layers import user_settings
from seglab.config.models import try_model
from seglab.core import slurm
from seglab.core.console import with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.data.sampling import Shard
from seglab.sources.base import DataSet
from seglab.sources.output_guard import keep_out_of_data
from seglab.sweeps.jobs import JobRecord
from seglab.training.settings import INCIDENTAL, result_settings

MOST_TRIED_IN_FULL = 24
MOST_WHOLE_NUMBERS = 6


def telling_jobs(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Rows of a value from each column: all of them, or in a large grid each pair of values."""
    if math.prod(map(len, columns)) > MOST_TRIED_IN_FULL:
        columns = [_telling_values(column) for column in columns]
    if math.prod(map(len, columns)) <= MOST_TRIED_IN_FULL:
        return list(itertools.product(*columns))
    return _pairwise(columns)


def _telling_values(values: Sequence[str]) -> list[str]:
    """Of fractions, or of many whole numbers: the ends, and a fraction, an odd and an even one."""
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        return list(dict.fromkeys(values))
    few = len(numbers) <= MOST_WHOLE_NUMBERS and all(n.is_integer() for n in numbers.values())
    if few or not all(map(math.isfinite, numbers.values())):
        return list(numbers)
    ends = [end(numbers, key=numbers.__getitem__) for end in (min, max)]
    kinds = {value: n % 2 if n.is_integer() else None for value, n in numbers.items()}
    others = {kind: value for value, kind in kinds.items() if kind not in map(kinds.get, ends)}
    return list(dict.fromkeys([*ends, *others.values()]))


def _pairwise(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Each row starts from a pair that is missing, and takes the values that add most others."""
    cells = [[(number, value) for value in column] for number, column in enumerate(columns)]
    pairs = (itertools.product(*two) for two in itertools.combinations_with_replacement(cells, 2))
    missing = dict.fromkeys(
        frozenset(pair) for pair in itertools.chain(*pairs) if len(dict(pair)) == len(set(pair))
    )
    rows = []
    while missing:
        row = dict(next(iter(missing)))
        for number, column in enumerate(cells):
            if number not in row:
                gains = {c: sum(frozenset((c, o)) in missing for o in row.items()) for c in column}
                row[number] = max(gains, key=gains.__getitem__)[1]
        for pair in itertools.combinations_with_replacement(row.items(), 2):
            missing.pop(frozenset(pair), None)
        rows.append(tuple(row[number] for number in range(len(columns))))
    return rows


MOST_JOBS = 10_000
LONGEST_LABEL = 56
FOLDER_KEYS = ("name", "output_dir")


def swept_overrides(hydra: Hydra, config: DictConfig) -> list[Override]:
    """The overrides that take several values, from the command line and the sweeper's config."""
    return [override for override in _task_overrides(hydra, config) if override.is_sweep_override()]


def check_sweep(hydra: Hydra, config_name: str, config: DictConfig) -> DataSet:
    """Refuse the sweep if one of its jobs could not be built. Returns one job's data set."""
    for override in swept_overrides(hydra, config):
        if override.key_or_group in FOLDER_KEYS:
            raise ConfigError(
                f"{override.key_or_group} cannot be swept: a sweep has one folder, "
                "with a sub-folder for each job."
            )
    overrides = _task_overrides(hydra, config)
    jobs = _sampled_jobs(overrides) if uses_optuna(config) else _grid_jobs(overrides)
    for job in with_progress(jobs, len(jobs), "Checking the jobs"):
        try:
            job_config = compose_in(hydra, config_name, job)
            _check_launcher(config.hydra.launcher, job_config.hardware)
            dataset = _validate_job(without_hydra(job_config), _on_slurm(config.hydra.launcher))
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nNo job was started. This one was: {' '.join(job)}"
            ) from None
    return dataset


def _validate_job(config: DictConfig, on_slurm: bool) -> DataSet:
    """Validate a job as its run will, without reading any data. Return its dataset."""
    hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
    size, user = validate_config(config, dataset, hardware), user_settings(config)
    if user.sets("model"):  # One trial build now is cheaper than many jobs that fail.
        try_model(json.dumps(plain(config.model)), dataset.task_kind, size)
    if user.sets("batch_size"):  # A chosen batch size always suits the devices.
        Shard(0, hardware.ranks).share(config.batch_size)
    if not on_slurm:  # A cluster's machines may have the GPUs and the data that this one lacks.
        hardware.check_present()
        with suppress(DataError):  # An unset root is refused here. A missing one fails its job.
            dataset.folder()
    return dataset


def uses_optuna(config: DictConfig) -> bool:
    """Whether Optuna picks the jobs, in place of the full grid."""
    return "optuna" in config.hydra.sweeper._target_


def optuna_settings(config: DictConfig) -> list[str]:
    """Overrides of those defaults of the Optuna sweeper that would spoil a sweep."""
    typed = {override.partition("=")[0] for override in config.hydra.overrides.hydra}
    # Both monitored scores rise as a model improves, and a failed trial must not end the study.
    settings = {"hydra.sweeper.direction": "maximize", "hydra.sweeper.max_failure_rate": "1.0"}
    if config.hydra.sweeper.sampler.get("seed", 0) is None:
        # With a seed, a repeated sweep proposes the same trials and finds them finished.
        settings["hydra.sweeper.sampler.seed"] = "0"
    return [f"{key}={value}" for key, value in settings.items() if key not in typed]


def claim_name(output_dir: Path, config: DictConfig, dataset: DataSet) -> str:
    """Make the sweep's folder, and return its name: a new one, unless the user gave it."""
    request = list(config.hydra.overrides.task)
    name = slurm.folder_name(output_dir, request) if config.name is None else str(config.name)
    keep_out_of_data(output_dir / (name or "new"), dataset)
    folder = make_folder(output_dir, name)
    if folder.record.exists():
        raise ConfigError(f"{folder.path} holds a single run. Give the sweep another name.")
    written_by_hydra = folder.path / "multirun.yaml"
    if written_by_hydra.exists() and b"seglab" not in written_by_hydra.read_bytes():
        raise ConfigError(f"{folder.path} holds another program's sweep. Use another name.")
    return folder.name


def job_folder(
    sweep: Path, config: DictConfig, record: JobRecord, swept: Mapping[str, str]
) -> Path:
    """The job's folder: a label to read, then a digest of everything that decides its result.

    The digest finds a job again after other keys have joined the sweep and changed its label.
    Jobs that it cannot tell apart, such as those of two data roots, are known by their records.
    """
    for path in sorted(sweep.iterdir()):  # Format 1 had other defaults, and so other digests.
        if (
            path.is_dir()
            and JobRecord.read(path).asks_as(record)
            and RunFolder(path, path.name).began_in_format_1
        ):
            return path
    settings = result_settings(plain(config))
    unseen = {key: value for key, value in swept.items() if not _covers(settings, key)}
    digest = _digest(settings)
    records = {path: JobRecord.read(path) for path in sorted(sweep.glob(f"*-{digest}"))}
    same = [path for path, other in records.items() if other.shares(unseen) == len(unseen)]
    if same:
        return max(same, key=lambda path: records[path].shares(record.overrides))
    # Two values, such as two paths, can give one label.
    mark = f"-{_digest(unseen)[:4]}" if unseen else ""
    return sweep / f"{_label(swept)}{mark}-{digest}"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _covers(settings: Mapping[str, Any], key: str) -> bool:
    """Whether the settings hold all that the key can change."""
    if any(name.startswith(f"{key}.") for name in INCIDENTAL):
        return False
    return any(name == key or name.startswith(f"{key}.") for name in settings)


def _label(swept: Mapping[str, str]) -> str:
    words = [f"{key.rpartition('.')[2]}-{_tail(value)}" for key, value in swept.items()]
    safe = re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join(words))
    return safe[:LONGEST_LABEL].strip(".-_") or "job"


def _tail(value: str) -> str:
    """The telling part of a value: a path's last name, a long number's first digits."""
    name = value.strip("'\"[]").rstrip("/").rpartition("/")[2]
    return f"{float(name):.3g}" if re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", name) else name


def _task_overrides(hydra: Hydra, config: DictConfig) -> list[Override]:
    from_config = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(config_loader=hydra.config_loader)
    parsed = parser.parse_overrides([*from_config, *config.hydra.overrides.task])
    return list({override.get_key_element(): override for override in parsed}.values())


def _grid_jobs(overrides: Sequence[Override]) -> list[list[str]]:
    for override in overrides:
        if override.is_interval_sweep():
            raise ConfigError(f"{override.input_line} needs hydra/sweeper=optuna.")
    if math.prod(len(_values(override)) for override in overrides) > MOST_JOBS:
        raise ConfigError(
            f"A sweep has at most {MOST_JOBS:,} jobs. Give fewer values, or sample them with "
            "hydra/sweeper=optuna."
        )
    keys = [override.get_key_element() for override in overrides]
    rows = telling_jobs([_values(override) for override in overrides])
    return [[f"{key}={value}" for key, value in zip(keys, row, strict=True)] for row in rows]


def _sampled_jobs(overrides: Sequence[Override]) -> list[list[str]]:
    """Jobs that between them hold every choice and both ends of every range."""
    columns = []
    for override in overrides:
        values = _values(override)
        values = [values[0], values[-1]] if override.is_range_sweep() else values
        columns.append([f"{override.get_key_element()}={value}" for value in values])
    count = max(map(len, columns), default=1)
    return [[column[row % len(column)] for column in columns] for row in range(count)]


def _values(override: Override) -> list[str]:
    value = override.value()
    if isinstance(value, IntervalSweep):
        return [str(value.start), str(value.end)]
    if override.is_sweep_override():
        return list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
    return [override.get_value_element_as_str()]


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
