"""Linear layers that run as 1 x 1 convolutions on a CPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PointwiseLinear(nn.Linear):
    """An `nn.Linear` that runs as a 1 x 1 convolution for inference on a CPU.

    PyTorch runs matrix products with MKL and convolutions with oneDNN. On AMD processors oneDNN
    takes half the time for the same result.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        is_plain = tokens.is_cpu and tokens.dim() == 3 and not torch.jit.is_tracing()
        if torch.is_grad_enabled() or not (is_plain and torch.backends.mkldnn.is_available()):
            return super().forward(tokens)
        row = tokens[:, None].permute(0, 3, 1, 2)
        # The dilation has no effect on the result, but makes a single thread use oneDNN too.
        result = F.conv2d(row, self.weight[..., None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1)[:, 0]


def use_pointwise(network: nn.Module) -> None:
    """Convert each `nn.Linear` of the network to a `PointwiseLinear`, in place."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = PointwiseLinear
