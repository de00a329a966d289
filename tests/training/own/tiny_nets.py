"""A user's own models, small enough to train in a blink, with accidents on cue."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


class TinyNet(nn.Sequential):
    """Has dropout and batch norm, which an inexact resume would give away."""

    def __init__(self, in_channels, num_classes, width=8, pooled=False, frozen=False):
        super().__init__(
            nn.Conv2d(in_channels, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Conv2d(width, num_classes, 1),
            *([nn.AdaptiveAvgPool2d(1), nn.Flatten()] if pooled else []),
        )
        self[0].requires_grad_(not frozen)
        self.calls = {"train": 0, "val": 0}

    def forward(self, images):
        stage = "train" if self.training else "val"
        self.calls[stage] += 1
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if "TINY_TRACE" in os.environ and self.training:
            with Path(os.environ["TINY_TRACE"], f"rank{rank}").open("a") as trace:
                trace.writelines(f"{self.calls[stage]} {x.double().sum():.6f}\n" for x in images)
        *cue, accident = os.environ.get("TINY_ACCIDENT", "").split(":")
        if cue == [str(rank), stage, str(self.calls[stage])]:
            _happen(accident)
        return super().forward(images)


def _happen(accident):
    if accident == "error":
        raise ArithmeticError("the model gave up")
    if accident == "wait":
        Path("waiting").touch()
        deadline = time.monotonic() + 300
        while Path("waiting").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    else:
        os.kill(os.getpid(), signal.Signals[accident])
