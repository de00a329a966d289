"""Where a model lies, and how tensors are laid out there."""

import itertools

import torch
from torch import nn


def with_shared_batch_norm(model: nn.Module) -> nn.Module:
    """The model with batch statistics taken over all GPUs.

    torch's own conversion, which Lightning uses, drops the activations that timm fuses into norms.
    """
    from timm.layers import convert_sync_batchnorm

    modes = {name: module.training for name, module in model.named_modules()}
    shared = convert_sync_batchnorm(model)
    for name, module in shared.named_modules():  # A frozen norm must stay in evaluation mode.
        module.training = modes.get(name, module.training)
    return shared


def device_of(model: nn.Module | None) -> torch.device:
    """Where a model's weights lie."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if model is not None else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is the quicker, but PyTorch's backend for Apple's GPUs has faults with it."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last
