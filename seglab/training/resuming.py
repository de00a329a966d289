"""Where a run starts: afresh, or from its own last checkpoint, with the split that it had."""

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
from seglab.core.files import whole_file
from seglab.core.formatting import counted
from seglab.data.module import DataModule
from seglab.models.initial_weights import is_seglab_checkpoint
from seglab.splits import format1
from seglab.splits.holdout import TABLE
from seglab.splits.record import DataRecord
from seglab.training.experiment import Experiment
from seglab.training.settings import INCIDENTAL, differences, result_settings

log = logging.getLogger(__name__)

SKIPPING = "dataset.skip_unreadable"


@dataclass(frozen=True)
class Start:
    """What the run's folder says is left to do."""

    last: Checkpoint | None = None
    finished: bool = False
    record: DataRecord | None = None


def as_begun(
    folder: RunFolder, config: dict[str, Any], typed: Mapping[str, str]
) -> dict[str, Any] | None:
    """The config that a run of format 1 began with, if it is asked for again in the same words.

    Defaults have changed since, and the run must outlive that.
    """
    if not (folder.has_begun and folder.began_in_format_1):
        return None
    then, now = (
        {k: v for k, v in words.items() if not _may_change(k)}
        for words in (folder.first_overrides(), typed)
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


def examine(folder: RunFolder, experiment: Experiment) -> Start:
    """Refuse a folder whose run had other settings or data; else record this attempt in it."""
    config, data = {**experiment.config, "name": folder.name}, experiment.data
    settings = _as_recorded(config)
    if not folder.has_begun:
        folder.write_config(config)
        _start_afresh(folder, experiment, data)
        identity = _identity(data, settings, experiment.settings.select)
        identity["choices"] = [asdict(choice) for choice in experiment.choices]
        folder.record_attempt(experiment.context.words, 0, [], identity)
        return Start(record=data.splits.record)
    recorded = folder.read_record()
    before = recorded.get("settings", {})
    if "format_version" not in recorded:
        before = _as_recorded({**config, **folder.read_config()})
    mends = [f"{SKIPPING}=true"] if settings.get(SKIPPING) and not before.get(SKIPPING) else []
    _refuse(
        folder,
        "other settings",
        differences(before | {SKIPPING: True} if mends else before, settings),
    )
    if folder.metrics.exists():
        _check_finished(folder, recorded, config, data)
        return Start(finished=True)
    last = load_checkpoint(folder.last)
    mends += _continue_split(folder, last, recorded, data)
    for mend in mends:
        log.info("Changed since the run stopped: %s.", mend)
    folder.write_config(config)
    folder.record_attempt(
        experiment.context.words, last.step, mends, _identity(data, settings, folder.select)
    )
    return Start(last, record=data.splits.record)


def note_faulty_files(folder: RunFolder, data: DataModule) -> None:
    """Record which samples cannot be read now, so that the run accepts their mending."""
    splits, names = data.splits.afresh(), set(folder.read_record().get("faulty", ()))
    for split in {splits.stored_name(name) for name in ("train", "val") if name in splits.names}:
        contents = splits.contents(splits.stored(split)[0])
        names.update(contents.names[contents.faulty].tolist())
    folder.write_json(folder.record, {**folder.read_record(), "faulty": sorted(names)})


def _as_recorded(config: dict[str, Any]) -> dict[str, Any]:
    """As run.json gives the settings back. JSON has no infinity, so that becomes text."""
    return dict(json.loads(json.dumps(result_settings(config), default=str), parse_constant=str))


def _start_afresh(folder: RunFolder, experiment: Experiment, data: DataModule) -> None:
    if (source := experiment.settings.init_from) is not None and is_seglab_checkpoint(source):
        earlier = load_checkpoint(source)
        record = earlier.record or format1.recover_nearby(
            data.splits, earlier.config["dataset"], earlier.data, earlier.labels
        )
        data.pin(None, record.trained if record else None)
    data.setup()
    (folder.path / TABLE).unlink(missing_ok=True)
    if data.splits.division is not None:
        with whole_file(folder.path / TABLE) as file:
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
    """Give the data the run's own split. Returns how it differs, in ways that are allowed."""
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
    """What a later start must match, and what tells runs on other data apart."""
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
