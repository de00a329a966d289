"""Deciding whether a run starts anew, resumes from its last checkpoint, or is finished."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seglab.checkpoint.format import Checkpoint, load_checkpoint
from seglab.checkpoint.run_folder import RunFolder
from seglab.core.errors import ConfigError
from seglab.core.files import atomic_write
from seglab.core.formatting import counted
from seglab.data.module import DataModule
from seglab.splits import format1
from seglab.splits.holdout import TABLE
from seglab.splits.record import DataRecord
from seglab.splits.splits import LEFT_OUT_TABLE
from seglab.training.experiment import Experiment
from seglab.training.settings import INCIDENTAL, result_settings

log = logging.getLogger(__name__)

SKIP_UNREADABLE = "dataset.skip_unreadable"
"""The one setting that affects the result, but may be turned on when a run resumes."""
UNHASHED = ("transparent", "scale_offset", "reader_version", "keep_copies")
"""Dataset options that older runs lack, which change the samples but not their fingerprint."""
LEFT_OUT = "copies left out"


@dataclass(frozen=True)
class Start:
    """What a run starts from: its train/val split, and the checkpoint to resume from, if any."""

    record: DataRecord
    last: Checkpoint | None = None
    reads_windows: bool = True


def format_1_config(
    folder: RunFolder, config: dict[str, Any], overrides: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the saved config of a run of format 1, if `overrides` are those that started it.

    Releases that wrote format 1 had other defaults, so the same command would now differ.
    """
    if folder.first_format != 1 or _binding(folder.first_overrides()) != _binding(overrides):
        return None
    earlier = {**config, **folder.read_config()}
    for key in {*INCIDENTAL, SKIP_UNREADABLE}:
        section, _, name = key.rpartition(".")
        new, old = (each[section] if section else each for each in (config, earlier))
        if name in new:
            old[name] = new[name]
    return earlier


def _binding(overrides: Mapping[str, str]) -> dict[str, str]:
    free = {*INCIDENTAL, SKIP_UNREADABLE}
    return {key: x for key, x in overrides.items() if free.isdisjoint({key, key.split(".")[0]})}


def begin_attempt(folder: RunFolder, experiment: Experiment) -> Start | None:
    """Start or resume the run in `folder`, and note that in its run.json.

    Returns None if the run has finished. Raises `ConfigError` if it has other settings or data.
    """
    config, data, recorded = experiment.config, experiment.data, folder.read_record()
    last, changes, reads_windows = None, [], True
    if not folder.has_begun:
        _write_split(folder, experiment)
        choices = [asdict(choice) for choice in experiment.choices]
        kept: dict[str, Any] = {"select": experiment.settings.select, "choices": choices}
    else:
        changes = _check_settings(folder, experiment)
        if folder.metrics.exists():
            _check_finished_data(folder, experiment)
            return None
        last, kept = load_checkpoint(folder.last), {"select": folder.select}
        if last.resume is None:
            raise ConfigError(
                f"{folder.last} holds no optimiser state, so the run cannot continue. To build on "
                f"its weights, use another name and add init_from={folder.last}"
            )
        changes += _continue_split(folder, last, data)
        reads_windows = recorded.get("reads_windows", _has_sampled_large_image(data))
    for change in changes:
        log.info("Changed since the run stopped: %s.", change)
    hashes = {"fingerprint": data.fingerprint(), "val fingerprint": data.splits.fingerprint("val")}
    kept |= {"data": _counts(data) | hashes, "settings": _as_recorded(config)}
    kept["reads_windows"] = reads_windows
    folder.write_config(config)
    folder.record_attempt(experiment.context.words, last.step if last else 0, changes, kept)
    if not last and experiment.context.sweep and data.splits.holdout:
        data.splits.holdout.check_folds_of_sweep(folder.path)
    return Start(data.splits.record, last, reads_windows)


def note_faulty_files(folder: RunFolder, data: DataModule) -> None:
    """List the unreadable samples in run.json, so the run can resume after they are repaired."""
    splits, names = data.splits, set(folder.read_record().get("faulty", ()))
    for split in {splits.stored_name(name) for name in ("train", "val") if name in splits.names}:
        index = splits.index(splits.stored(split)[0]).refreshed()
        names.update(index.names[index.faulty].tolist())
    folder.write_json(folder.record, {**folder.read_record(), "faulty": sorted(names)})


def _write_split(folder: RunFolder, experiment: Experiment) -> None:
    folder.write_config(experiment.config)  # A sweep's report lists a job that fails here, too.
    experiment.data.setup()
    splits = experiment.data.splits
    left_out = splits.left_out_table() if splits.left_out.any() else None
    tables = {TABLE: splits.holdout and splits.holdout.table(), LEFT_OUT_TABLE: left_out}
    for name, content in tables.items():
        (folder.path / name).unlink(missing_ok=True)
        if content:
            with atomic_write(folder.path / name) as file:
                file.write(content)
    if left_out:
        log.info("%s lists the images that are left out.", folder.path / LEFT_OUT_TABLE)


def _as_recorded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings after a JSON round trip, to compare with those saved in run.json."""
    return dict(json.loads(json.dumps(result_settings(config), default=str), parse_constant=str))


def _check_settings(folder: RunFolder, experiment: Experiment) -> list[str]:
    """Refuse settings other than the run's. Return the changes that are allowed."""
    recorded, now = folder.read_record(), _as_recorded(experiment.config)
    before = recorded.get("settings", {})
    if "format_version" not in recorded:  # Format 1's settings need migrating, as its config does.
        before = _as_recorded({**experiment.config, **folder.read_config()})
    # A dataset option that is newer than the run has a default that keeps the run's meaning. It
    # may be given too, since the data's fingerprint is checked as well.
    checked = {f"dataset.{name}" for name in UNHASHED}.intersection(experiment.context.overrides)
    before = {k: now[k] for k in now if k.startswith("dataset.") and k not in checked} | before
    if skips := now.get(SKIP_UNREADABLE) and not before.get(SKIP_UNREADABLE):
        before[SKIP_UNREADABLE] = True
    if changed := _differences(before, now):
        raise _refusal(folder, "settings", changed)
    return [f"{SKIP_UNREADABLE}=true"] if skips else []


def _has_sampled_large_image(data: DataModule) -> bool:
    """Whether any of 64 evenly spaced training images has over `dataset.window_above` pixels.

    By this test, a run whose run.json lacks `reads_windows` chose to read images crop by crop.
    """
    source = data.source("train")
    sampled = source.positions[np.linspace(0, len(source) - 1, 64).round().astype(int)]
    largest = data.splits.index(source).sizes[sampled].prod(axis=1).max()
    return bool(largest > (data.dataset.window_above or np.inf))


def _check_finished_data(folder: RunFolder, experiment: Experiment) -> None:
    data, before = experiment.data, (recorded := folder.read_record()).get("data", {})
    if "format_version" in recorded:
        same = data.fingerprint() == before.get("fingerprint")
    else:
        same = format1.recover(data.splits, experiment.config["dataset"], before) is not None
    if not same:
        raise _other_data(folder, before, data)


def _continue_split(folder: RunFolder, last: Checkpoint, data: DataModule) -> list[str]:
    """Restore a resumed run's train/val split, and refuse data that has changed.

    Only faulty files may have been repaired or removed, and the returned messages say so.
    """
    before = last.record or format1.recover(data.splits, last.config["dataset"], last.data)
    now, then = ({**labels.to_dict(), "colours": None} for labels in (data.labels, last.labels))
    if before is None or now != then:
        raise _other_data(folder, last.data, data)
    data.pin(before)
    data.setup()
    if last.record is None or data.fingerprint() == last.data["fingerprint"]:
        return []
    old, new = (np.concatenate([each.train, each.val]) for each in (before, data.splits.record))
    faulty = {*old["name"][old["faulty"]].tolist(), *folder.read_record().get("faulty", ())}
    old_rows, new_rows = (
        [row for row in rows[["name", "file", "labels"]].tolist() if row[0] not in faulty]
        for rows in (old, new)
    )
    if old_rows != new_rows or _counts(data)[LEFT_OUT] > last.data.get(LEFT_OUT, 0):
        raise _other_data(folder, last.data, data)
    if removed := len(old) - len(new):
        return [f"{counted(removed, 'faulty sample')} removed"]
    return ["faulty files replaced or skipped"]


def _counts(data: DataModule) -> dict[str, Any]:
    left_out = int(data.splits.left_out.sum())
    return {
        "training images": len(data.splits.left_out) - left_out,
        "validation images": len(data.source("val")) if data.validates else 0,
        "classes": data.labels.num_classes,
        LEFT_OUT: left_out,
    }


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return [f"{key}: was {before.get(key)}, now {now.get(key)}" for key in changed]


def _other_data(folder: RunFolder, before: dict[str, Any], data: DataModule) -> ConfigError:
    now = _counts(data)
    changed = _differences({key: before.get(key, 0) for key in now}, now)
    return _refusal(folder, "data", [*changed, "The names, images or labels have changed."])


def _refusal(folder: RunFolder, subject: str, changed: list[str]) -> ConfigError:
    lines = "".join(f"  {line}\n" for line in changed)
    return ConfigError(
        f"{folder.path} holds a run with other {subject}:\n{lines}Undo the change to continue "
        f"it, or use another name. To build on its weights, add init_from={folder.last}"
    )
