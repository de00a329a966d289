"""Where a run starts: afresh, from another run's weights, or from its own last checkpoint."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seglab.data.module import DataModule
from seglab.errors import ConfigError
from seglab.training.checkpoint import Checkpoint, load_checkpoint
from seglab.training.folder import RunFolder
from seglab.training.plan import Plan
from seglab.training.settings import differences, result_settings

log = logging.getLogger(__name__)

LEAST_SHARE_TRANSFERRED = 0.5


@dataclass(frozen=True)
class Start:
    """What the run's folder says is left to do."""

    last: Checkpoint | None = None
    finished: bool = False


def examine(folder: RunFolder, plan: Plan, data: DataModule) -> Start:
    """Refuse a folder whose run had other settings or data; else record this attempt in it."""
    config = {**plan.config, "name": folder.name}
    begun = folder.has_begun
    recorded = folder.read_record()
    # As run.json gives them back. JSON has no infinity, so that becomes text.
    settings = json.loads(json.dumps(result_settings(config)), parse_constant=str)
    if begun:
        _refuse_changes(folder, "other settings", recorded.get("settings", {}), settings)
    else:
        folder.write_config(config)
    data.setup()
    identity = _identity(data)
    if begun:
        _refuse_changes(folder, "other data", recorded.get("data", {}), identity)
    if folder.metrics.exists():
        return Start(finished=True)
    last = load_checkpoint(folder.last) if begun else None
    folder.record_attempt(
        plan.command, last.step if last else 0, {"data": identity, "settings": settings}
    )
    return Start(last)


def _identity(data: DataModule) -> dict[str, Any]:
    return {
        "training images": len(data.source("train")),
        "validation images": len(data.source("val")),
        "classes": data.labels.num_classes,
        "fingerprint": data.fingerprint(),
    }


def _refuse_changes(
    folder: RunFolder, what: str, before: dict[str, Any], now: dict[str, Any]
) -> None:
    changed = differences(before, now)
    if changed:
        lines = [f"{folder.path} holds a run with {what}:", *changed]
        lines.append(
            "Undo the change to continue it, or use another name. "
            f"To build on its weights, add init_from={folder.last}"
        )
        raise ConfigError("\n".join(lines))


def starting_model(plan: Plan, data: DataModule, fetch: bool) -> nn.Module:
    """The seeded model. With `fetch` false the caller supplies the weights, so none are read."""
    torch.manual_seed(plan.settings.seed)
    source = plan.settings.init_from
    outputs = plan.loss.outputs(data.labels)
    model = plan.make_model(data.dataset.input_channels, outputs, fetch and source is None)
    if fetch and source is not None:
        transfer_weights(source, model)
    return model


def transfer_weights(path: Path, model: nn.Module) -> None:
    """Copy every tensor of a checkpoint that fits the model; a head for other classes does not."""
    offered, own = load_checkpoint(path).weights, model.state_dict()
    shared = own.keys() & offered.keys()
    fitting = {name: offered[name] for name in shared if offered[name].shape == own[name].shape}
    if _size(fitting) < LEAST_SHARE_TRANSFERRED * min(_size(own), _size(offered)):
        raise ConfigError(
            f"init_from: only {len(fitting)} of this model's {len(own)} tensors are in {path}. "
            "Use the model settings of that run; its config.yaml lists them."
        )
    model.load_state_dict(fitting, strict=False)
    fresh = list(dict.fromkeys(name.rpartition(".")[0] for name in own if name not in fitting))
    listed = ", ".join(fresh[:3]) + (f" and {len(fresh) - 3} more" if len(fresh) > 3 else "")
    log.info("Starting from %s%s.", path, f", except for {listed}" if fresh else "")


def _size(weights: dict[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in weights.values())
