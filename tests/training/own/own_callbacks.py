"""A user's own Lightning callbacks."""

import json
import warnings
from pathlib import Path

import pytorch_lightning as pl


class Witness(pl.Callback):
    """Notes what it sees, in a state that a resumed run must bring back."""

    def __init__(self, file):
        self.file, self.seen = Path(file), {"steps": [], "scores": []}

    def on_train_batch_end(self, trainer, *_):
        self.seen["steps"].append(trainer.global_step)

    def on_validation_end(self, trainer, _):
        self.seen["scores"].append(
            [trainer.global_step, float(trainer.callback_metrics["val/miou"])]
        )
        self.file.write_text(json.dumps({**self.seen, "names": sorted(trainer.callback_metrics)}))

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


class Images(pl.Callback):
    def on_train_batch_start(self, trainer, task, batch, _):
        with Path("sums").open("a") as file:
            print(float(batch["image"].sum()), file=file)
        warnings.warn("a warning of one's own", stacklevel=1)
