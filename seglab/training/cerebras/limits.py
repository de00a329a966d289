"""What cannot run on Cerebras. A simulation would accept it all, so every mode checks first."""

from __future__ import annotations

from seglab.core.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import Experiment
from seglab.training.losses.custom import CustomLoss
from seglab.training.losses.lovasz import Lovasz


def check_settings(experiment: Experiment) -> None:
    """Refuse settings that the runtime cannot follow. No data is read."""
    data = experiment.data
    assert isinstance(experiment.hardware, CerebrasHardware)
    if experiment.callbacks or any(experiment.trainer_arguments.values()):
        raise ConfigError(
            "The trainer and callbacks groups are for Lightning's Trainer, which cannot drive the "
            "Cerebras runtime. Leave them out, or use hardware=cpu or hardware=gpu."
        )
    if isinstance(experiment.loss, CustomLoss | Lovasz):
        raise ConfigError(
            "loss: Cerebras cannot compile a loss that picks pixels by their value, as lovasz and "
            "custom do. Use another option, or a subclass of Loss that multiplies by a mask."
        )
    if experiment.settings.minutes is not None:
        raise ConfigError("minutes: Cerebras compiles for a number of steps. Give steps or epochs.")
    if experiment.settings.accumulate > 1:
        raise ConfigError(
            "accumulate: Cerebras' compiler cuts a batch into parts by itself. Use accumulate=1 "
            f"batch_size={data.batch_size * experiment.settings.accumulate}."
        )
    if not data.options.drops_last:
        raise ConfigError(
            "loader.drop_last: Cerebras compiles for one size of batch, so it cannot train on a "
            "short one. Leave drop_last at true."
        )
    if data.batch_size < experiment.hardware.systems:
        raise ConfigError(
            f"batch_size is the total over all systems, so {data.batch_size} is too few for "
            f"hardware.cluster.num_csx={experiment.hardware.systems}."
        )


def why_host_validates(experiment: Experiment) -> str | None:
    """A sentence on why validation cannot run on the systems, or None if it can."""
    if experiment.windows is not None:
        return "Validation runs on this machine's CPU, because tiling=windows varies its batches."
    if experiment.data.pipelines.eval.output_size is None:
        return (
            "Validation runs on this machine's CPU, because this recipe scores whole images of "
            "any size. With tiling=on or transforms=cerebras it runs on the systems."
        )
    return None
