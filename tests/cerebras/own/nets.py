"""A user's own models."""

import os
import signal
import time

import torch
from torch import nn


def _stop_the_command():
    """Signal the command's own process, and wait until it has passed the signal on to this one."""
    heard = []
    handler = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: heard.append(handler(*arguments)))
    os.kill(os.getppid(), signal.SIGTERM)
    deadline = time.monotonic() + 60
    while not heard and time.monotonic() < deadline:
        time.sleep(0.01)


class Stoppable(nn.Module):
    """Uses dropout. If STOP_AT is set, it has its command stopped in that step of the attempt."""

    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.Dropout(0.2),
            nn.Conv2d(8, num_classes, 1),
        )
        self.steps = 0

    def forward(self, images):
        self.steps += self.training
        if self.training and self.steps == int(os.environ.get("STOP_AT", 0)):
            _stop_the_command()
        return self.layers(images)


class Unlowerable(nn.Conv2d):
    """It can be traced, so only the lowering program objects to it."""

    def __init__(self, in_channels, num_classes):
        super().__init__(in_channels, num_classes, 1)

    def forward(self, images):
        logits = super().forward(images)
        return torch.lerp(logits, 2 * logits, logits.sigmoid())
