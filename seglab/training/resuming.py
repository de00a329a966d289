"""Deciding whether a run starts anew, resumes from its last checkpoint, or is finished."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seglab.checkpoint.format import Checkpoint, load_checkpoint
from seglab.checkpoint.migration import FORMAT_VERSION
from seglab.checkpoint.run_folder import RunFolder
from seglab.core.errors import ConfigError
from seglab.core.files import atomic_write
from seglab.core.formatting import counted
from seglab.data.module import DataModule
from seglab.splits import format1
from seglab.splits.holdout import TABLE
from seglab.splits.record import DataRecord
from seglab.training.experiment import Experiment
from seglab.training.settings import INCIDENTAL, differences, result_settings

log = logging.getLogger(__name__)

SKIPPING = "dataset.skip_unreadable"


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run resumes from, if any, and the record of its split."""

    last: Checkpoint | None = None
    finished: bool = False
    record: DataRecord | None = None


def format_1_config(
    folder: RunFolder, config: dict[str, Any], overrides: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the saved config of a format 1 run, if the command has its original overrides.

    Format 1 had other defaults, so composing those overrides again would give other settings.
    """
    if not folder.began_in_format_1:
        return None
    then, now = (
        {k: v for k, v in words.items() if not _may_change(k)}
        for words in (folder.first_overrides(), overrides)
    )
    if then != now:
        return None
    earlier = {**config, **folder.read_config()}
    for key in {*INCIDENTAL, SKIPPING}:
        section, _, name = key.rpartition(".")
        new, old = (each[section] if section else each for each in (config, earlier))
        if name in new:
            old[name] = new[name]
    return earlier


def _may_change(key: str) -> bool:
    return key == SKIPPING or not INCIDENTAL.isdisjoint({key, key.partition(".")[0]})


def begin_attempt(folder: RunFolder, experiment: Experiment) -> Start:
    """Record this attempt in the run's folder. Raise if the run had other settings or data."""
    config, data = {**experiment.config, "name": folder.name}, experiment.data
    settings = _as_recorded(config)
    if not folder.has_begun:
        folder.write_config(config)
        _write_split_table(folder, data)
        identity = _identity(data, settings, experiment.settings.select)
        identity["choices"] = [asdict(choice) for choice in experiment.choices]
        folder.record_attempt(experiment.context.words, 0, [], identity)
        if experiment.context.sweep and data.splits.division:
            data.splits.division.check_folds_of_sweep(folder.path)
        return Start(record=data.splits.record)
    recorded = folder.read_record()
    before = recorded.get("settings", {})
    if "format_version" not in recorded:
        before = _as_recorded({**config, **folder.read_config()})
    changes = [f"{SKIPPING}=true"] if settings.get(SKIPPING) and not before.get(SKIPPING) else []
    _refuse(
        folder,
        "other settings",
        differences(before | {SKIPPING: True} if changes else before, settings),
    )
    if folder.metrics.exists():
        _check_finished(folder, recorded, config, data)
        return Start(finished=True)
    last = load_checkpoint(folder.last)
    changes += _continue_split(folder, last, recorded, data)
    for change in changes:
        log.info("Changed since the run stopped: %s.", change)
    folder.write_config(config)
    folder.record_attempt(
        experiment.context.words, last.step, changes, _identity(data, settings, folder.select)
    )
    return Start(last, record=data.splits.record)


def note_faulty_files(folder: RunFolder, data: DataModule) -> None:
    """Record which samples cannot be read now, so that a resumed run accepts their repair."""
    splits, names = data.splits, set(folder.read_record().get("faulty", ()))
    for split in {splits.stored_name(name) for name in ("train", "val") if name in splits.names}:
        index = splits.index(splits.stored(split)[0]).refreshed()
        names.update(index.names[index.faulty].tolist())
    folder.write_json(folder.record, {**folder.read_record(), "faulty": sorted(names)})


def _as_recorded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as they would be read back from run.json, with infinity as text."""
    return dict(json.loads(json.dumps(result_settings(config), default=str), parse_constant=str))


def _write_split_table(folder: RunFolder, data: DataModule) -> None:
    data.setup()
    (folder.path / TABLE).unlink(missing_ok=True)
    if data.splits.division is not None:
        with atomic_write(folder.path / TABLE) as file:
            file.write(data.splits.division.table())


def _check_finished(
    folder: RunFolder, recorded: dict[str, Any], config: dict[str, Any], data: DataModule
) -> None:
    before = recorded.get("data", {})
    if "format_version" in recorded:
        same = data.fingerprint() == before.get("fingerprint")
    else:
        same = format1.recover(data.splits, config["dataset"], before) is not None
    if not same:
        _refuse(folder, "other data", _data_differences(before, data))


def _continue_split(
    folder: RunFolder, last: Checkpoint, recorded: dict[str, Any], data: DataModule
) -> list[str]:
    """Pin the run's own split. Return the allowed changes to the data, and raise for others."""
    before = last.record or format1.recover(data.splits, last.config["dataset"], last.data)
    now, then = ({**labels.to_dict(), "colours": None} for labels in (data.labels, last.labels))
    if before is None or now != then:
        _refuse(folder, "other data", _data_differences(last.data, data))
    assert before is not None
    data.pin(before)
    data.setup()
    if last.record is None or data.fingerprint() == last.data["fingerprint"]:
        return []
    old, new = (np.concatenate([each.train, each.val]) for each in (before, data.splits.record))
    faulty = {*old["name"][old["faulty"]].tolist(), *recorded.get("faulty", ())}
    old_rows, new_rows = (
        [row for row in rows[["name", "file", "labels"]].tolist() if row[0] not in faulty]
        for rows in (old, new)
    )
    if old_rows != new_rows:
        _refuse(folder, "other data", _data_differences(last.data, data))
    removed = len(old) - len(new)
    return [
        f"{counted(removed, 'faulty sample')} removed"
        if removed
        else "faulty files replaced or skipped"
    ]


def _identity(data: DataModule, settings: dict[str, Any], select: str) -> dict[str, Any]:
    """Return the entries of run.json that a later attempt at the run must match."""
    scored = data.splits.fingerprint("val")
    return {
        "format_version": FORMAT_VERSION,
        "select": select,
        "data": {**_counts(data), "fingerprint": data.fingerprint(), "val fingerprint": scored},
        "settings": settings,
    }


def _counts(data: DataModule) -> dict[str, int]:
    return {
        "training images": len(data.source("train")),
        "validation images": len(data.source("val")) if data.validates else 0,
        "classes": data.labels.num_classes,
    }


def _data_differences(before: dict[str, Any], data: DataModule) -> list[str]:
    now = _counts(data)
    changed = differences({key: before.get(key) for key in now}, now)
    return [*changed, "  The names, the images or the labels have changed."]


def _refuse(folder: RunFolder, what: str, changed: list[str]) -> None:
    if changed:
        lines = [f"{folder.path} holds a run with {what}:", *changed]
        lines.append(
            "Undo the change to continue it, or use another name. "
            f"To build on its weights, add init_from={folder.last}"
        )
        raise ConfigError("\n".join(lines))
