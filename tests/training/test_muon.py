"""Muon orthogonalises the updates of small hidden layers, and is AdamW for all other weights."""

import copy

import pytest
import torch
from torch import nn

from seglab.training.optimizers import AdamW, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(32, 200), (160, 40), (48, 96)])
def test_an_update_keeps_its_singular_vectors_and_gets_singular_values_near_one(shape):
    matrix = 37 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    in_basis = left.T @ orthogonalised(matrix) @ right.T
    assert in_basis.diag().min() > 0.6 and in_basis.diag().max() < 1.25
    torch.testing.assert_close(in_basis, in_basis.diag().diag(), atol=1e-3, rtol=0)


def test_only_the_small_hidden_layer_is_updated_differently_from_adamw():
    torch.manual_seed(0)
    sizes = (3, 32), (32, 200), (200, 200), (200, 5)
    initial = nn.Sequential(*(nn.Conv2d(*size, 1) for size in sizes))
    images, stepped = torch.randn(4, 3, 8, 8), []
    for kind in (AdamW, Muon):
        optimizer = kind(lr=0.01, weight_decay=0.1).create(model := copy.deepcopy(initial))
        model(images).square().mean().backward()
        optimizer.step()
        stepped.append(model.state_dict())
    adamw, muon = stepped
    assert [name for name in adamw if not torch.equal(adamw[name], muon[name])] == ["1.weight"]
    change = (initial[1].weight * (1 - 0.03 * 0.1) - muon["1.weight"]).flatten(1)
    expected = orthogonalised(model[1].weight.grad.flatten(1)) * 0.03 * 0.2 * 200**0.5
    torch.testing.assert_close(change, expected, atol=1e-4, rtol=0)
