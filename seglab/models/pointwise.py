"""Linear layers that run as 1 x 1 convolutions on a CPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PointwiseLinear(nn.Linear):
    """The same weights and result. On AMD's processors it takes half the time.

    PyTorch gives matrix products to MKL, which holds back there, and convolutions to oneDNN.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        is_plain = tokens.is_cpu and tokens.dim() == 3 and not torch.jit.is_tracing()
        if torch.is_grad_enabled() or not (is_plain and torch.backends.mkldnn.is_available()):
            return super().forward(tokens)
        row = tokens[:, None].permute(0, 3, 1, 2)
        # The dilation changes nothing, but without it a lone thread would not use oneDNN.
        result = F.conv2d(row, self.weight[..., None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1)[:, 0]


def use_pointwise(network: nn.Module) -> None:
    """Make each plain linear layer of the network a `PointwiseLinear`."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = PointwiseLinear
