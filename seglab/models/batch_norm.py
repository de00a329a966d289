"""Batch norm on several GPUs."""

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
