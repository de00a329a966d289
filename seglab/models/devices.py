"""Preparing a model for its devices: memory format and synchronised batch norm."""

import itertools

import torch
from torch import nn


def with_sync_batch_norm(model: nn.Module) -> nn.Module:
    """Convert batch norm layers to `SyncBatchNorm`, which shares statistics across GPUs."""
    from timm.layers import convert_sync_batchnorm

    modes = {name: module.training for name, module in model.named_modules()}
    # Not torch's converter, which Lightning uses: it drops activations that timm fuses into norms.
    shared = convert_sync_batchnorm(model)
    for name, module in shared.named_modules():  # Frozen layers must stay in eval mode.
        module.training = modes.get(name, module.training)
    return shared


def device_of(model: nn.Module | None) -> torch.device:
    """Return the device of a model's weights, or the CPU if it has none."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if model is not None else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def memory_format(device: torch.device) -> torch.memory_format:
    """Return the faster channels-last format, or contiguous on MPS, where the former is buggy."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last
