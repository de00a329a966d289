"""What cannot run on Cerebras. A simulation would accept it all, so every mode checks first."""

from __future__ import annotations

from seglab.data.module import DataModule
from seglab.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import Experiment


def check_settings(plan: Experiment, data: DataModule) -> None:
    """Refuse settings that the runtime cannot follow. No data is read."""
    assert isinstance(plan.hardware, CerebrasHardware)
    if plan.settings.accumulate > 1:
        raise ConfigError(
            "accumulate: Cerebras' compiler cuts a batch into parts by itself. Use accumulate=1 "
            f"batch_size={data.batch_size * plan.settings.accumulate}."
        )
    if not data.options.drops_last:
        raise ConfigError(
            "loader.drop_last: Cerebras compiles for one size of batch, so it cannot train on a "
            "short one. Leave drop_last at true."
        )
    if data.batch_size < plan.hardware.systems:
        raise ConfigError(
            f"batch_size is the total over all systems, so {data.batch_size} is too few for "
            f"hardware.cluster.num_csx={plan.hardware.systems}."
        )


def why_host_validates(plan: Experiment, data: DataModule) -> str | None:
    """A sentence on why validation cannot run on the systems, or None if it can."""
    if plan.windows is not None:
        return "Validation runs on this machine's CPU, because tiling=windows varies its batches."
    if data.recipe.eval.output_size is None:
        return (
            "Validation runs on this machine's CPU, because this recipe scores whole images of "
            "any size. With tiling=on or transforms=cerebras it runs on the systems."
        )
    return None
