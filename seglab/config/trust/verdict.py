"""Judging a checkpoint by what is left of its config once the user's overrides apply."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from seglab.checkpoint.format import Checkpoint
from seglab.config.build import TARGET, targets_in
from seglab.config.trust.datasets import dataset_objections, label_objections
from seglab.config.trust.models import model_violations
from seglab.config.trust.objections import Violation
from seglab.config.trust.recipes import longest_sides, recipe_objections, tiling_objections
from seglab.config.trust.steps import step_objections

INSTALLED = ("seglab.", "torchvision.transforms.", "torch.nn.")


def vetted(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Refuse whatever in the composed sections needs trust and is the checkpoint's doing.

    Evaluation also reads the saved data set's options when the user has chosen another, so the
    checkpoint comes back without those that would have been refused.
    """
    for objection in label_objections(checkpoint):
        objection.refuse()
    saved = {section: _with_lists(checkpoint.config[section]) for section in config}
    own = list(_objections(saved, checkpoint))
    for objection in sorted(_objections(config, checkpoint), key=lambda found: found.joint):
        if _is_inherited(objection, config, saved, own):
            objection.refuse()
    unfit = {key[1] for key, _, _ in own if key[0] == "dataset"}
    dataset = {name: value for name, value in saved["dataset"].items() if name not in unfit}
    return dataclasses.replace(checkpoint, config={**checkpoint.config, "dataset": dataset})


def dispensable_steps(checkpoint: Checkpoint, trusted: bool) -> Iterator[str]:
    """The training steps that inference does without, rather than need trust or absent code."""
    if checkpoint.config["tiling"]["mode"] == "on":  # where they decide the rendered size
        return
    sides = longest_sides(checkpoint.task, checkpoint.input_channels)
    for name, step in _with_lists(checkpoint.config["transforms"]["train"]).items():
        if not all(path.startswith(INSTALLED) for path in targets_in(step)):
            yield name
        elif name == "normalize" and not (isinstance(step, dict) and TARGET in step):
            continue  # Evaluation takes its statistics.
        elif not trusted and any(step_objections(step, (name,), sides)):
            yield name


def _objections(config: Mapping[str, Any], checkpoint: Checkpoint) -> Iterator[Violation]:
    sides = longest_sides(checkpoint.task, checkpoint.input_channels)
    # What the user has made of a section is explained where it is built.
    parts = {name: node if isinstance(node, dict) else {} for name, node in config.items()}
    yield from dataset_objections(parts["dataset"], checkpoint.task, sides.built_in)
    yield from recipe_objections(parts["transforms"], sides)
    yield from tiling_objections(parts["tiling"], parts["transforms"], sides.built_in)
    yield from model_violations(parts["model"])


def _is_inherited(objection: Violation, used: Any, saved: Any, own: list[Violation]) -> bool:
    """Whether the fault is the checkpoint's, whose objections on its own are `own`."""
    if objection.joint:
        return objection in own
    for part in objection.key:
        used, saved = _by_key(used), _by_key(saved)
        if part not in used:  # It was given by position, or is missing.
            if "_args_" not in saved:
                return objection in own
            used, saved = used.get("_args_"), saved["_args_"]
            break
        if part not in saved:
            return False
        used, saved = used[part], saved[part]
    if isinstance(used, list) and objection.key not in {found.key for found in own}:
        return repr(used) == repr(saved)
    return _overlap(used, saved)


def _overlap(used: Any, saved: Any) -> bool:
    """Whether any of a value is as it was saved. An override may change one item of many."""
    ours, theirs = _by_key(used), _by_key(saved)
    if ours and theirs:
        return any(_overlap(ours[part], theirs[part]) for part in ours.keys() & theirs.keys())
    return repr(used) == repr(saved)  # NaN does not equal itself.


def _by_key(node: Any) -> dict[Any, Any]:
    if isinstance(node, list):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _with_lists(node: Any) -> Any:
    """A saved section as composition leaves it."""
    if isinstance(node, dict):
        return {name: _with_lists(value) for name, value in node.items()}
    return [_with_lists(item) for item in node] if isinstance(node, list | tuple) else node
