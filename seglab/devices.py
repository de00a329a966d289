"""Where a model lies, and how tensors are laid out there."""

import itertools

import torch
from torch import nn


def device_of(model: nn.Module | None) -> torch.device:
    """Where a model's weights lie."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if model is not None else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is the quicker, but PyTorch's backend for Apple's GPUs has faults with it."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last
