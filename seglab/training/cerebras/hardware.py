"""The config options for training on Cerebras systems, selected with `hardware=cerebras`."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.metadata import distributions
from typing import Any, Literal

import torch
from torch import nn

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.training.hardware import Hardware

Mode = Literal["simulate", "validate", "cluster"]

# The runtime has no torch type for cbfloat16, so its images travel as float32.
IMAGE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "cbfloat16": torch.float32}


@dataclass(frozen=True, kw_only=True)
class CerebrasHardware(Hardware):
    """The `hardware=cerebras` options. `mode` selects where the model runs.

    `cluster` trains on CS-X systems, driven from this machine. `simulate` trains on this machine's
    CPU. `validate` only checks that the model converts to Cerebras' graph format.
    """

    accelerator: Literal["cpu"] = "cpu"
    mode: Mode | None = None
    half_dtype: Literal["bfloat16", "float16", "cbfloat16"] = "bfloat16"
    cluster: dict[str, Any] = field(default_factory=dict)
    """Arguments for Cerebras' `ClusterConfig`. A value of None selects Cerebras' default."""

    def __post_init__(self) -> None:
        if self.ranks > 1:
            raise ConfigError("One process drives all systems. Set hardware.cluster.num_csx.")
        if self.mixed_precision is False and self.chosen_mode != "simulate":
            raise ConfigError(
                "CS-X systems always compute in mixed precision. Leave mixed_precision at null, "
                "and choose the type with hardware.half_dtype."
            )
        for key in ("num_csx", "num_workers_per_csx"):
            count = self.cluster.get(key)
            if count is not None and (type(count) is not int or count < 1):
                raise ConfigError(f"cluster.{key} must be 1 or more, not {count!r}.")

    @property
    def chosen_mode(self) -> Mode:
        """The configured `mode`. It defaults to "cluster" given an address, else "simulate"."""
        return self.mode or ("cluster" if self.cluster.get("mgmt_address") else "simulate")

    @property
    def systems(self) -> int:
        return self.cluster.get("num_csx") or 1

    @property
    def description(self) -> str:
        if self.chosen_mode == "simulate":
            return "the Cerebras runtime's CPU backend"
        return f"{counted(self.systems, 'CS-X system')}, in {self.half_dtype}"

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype for simulating Cerebras on a CPU, where the only 16-bit type is bfloat16."""
        return torch.bfloat16 if self.image_dtype == torch.bfloat16 else torch.float32

    @property
    def image_dtype(self) -> torch.dtype:
        return IMAGE_DTYPES[self.half_dtype] if self.mixed_precision is True else torch.float32

    def prepare(self, model: nn.Module) -> nn.Module:
        """Convert the model to channels-last if simulating. A CS-X chooses its own layout."""
        return super().prepare(model) if self.chosen_mode == "simulate" else model

    def check_present(self) -> None:
        if not any(distributions(name="cerebras-pytorch")):
            raise ConfigError(
                "hardware=cerebras needs the cerebras-pytorch package (Linux, x86-64, Python "
                "3.11). It pins torch, so give it an environment of its own. In seglab's folder:\n"
                "  python3.11 -m venv .venv-cerebras\n"
                "  .venv-cerebras/bin/pip install '.[cerebras]'"
            )
