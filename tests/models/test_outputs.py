"""Whatever a network returns, the built model gives logits, and training gets the rest."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from seglab.core.errors import ConfigError
from seglab.models.adapters import ClassifierAdapter, SegmenterAdapter, training_outputs

IMAGES = torch.randn(2, 3, 20, 36)


class Returning(nn.Conv2d):
    def __init__(self, form):
        super().__init__(3, 4, 1)
        self.form = form

    def forward(self, images):
        return self.form(super().forward(images))


class OwnLoss(Returning):
    def forward(self, images, labels=None):
        logits = nn.Conv2d.forward(self, images)
        return logits if labels is None else self.form(F.cross_entropy(logits, labels), logits)


@pytest.mark.parametrize(
    ("form", "heads"),
    [
        (lambda x: x, 0),
        (lambda x: {"aux": -x, "out": x}, 1),
        (lambda x: {"logits": x, "features": x, "aux_logits": [-x, -x]}, 2),
        (lambda x: {"masks": x}, 0),
        (lambda x: (x, -x, None), 1),
        (lambda x: [x, x.mean((2, 3)), x[:, :2]], 0),
    ],
)
def test_logits_and_auxiliary_heads_are_found(form, heads):
    net = Returning(form)
    model, expected = copy.deepcopy(SegmenterAdapter(net)), F.conv2d(IMAGES, net.weight, net.bias)
    outputs = training_outputs(model, IMAGES, {"mask": torch.zeros(2, 20, 36)})
    torch.testing.assert_close([model(IMAGES), outputs.logits], [expected] * 2)
    torch.testing.assert_close(outputs.auxiliary, (-expected,) * heads)
    assert outputs.loss is None


@pytest.mark.parametrize(
    "form", [lambda loss, x: {"loss": loss, "logits": x}, lambda *both: both, lambda loss, x: loss]
)
def test_a_model_gives_its_own_loss_only_when_asked(form):
    model, mask = SegmenterAdapter(OwnLoss(form)), torch.randint(4, (2, 20, 36), dtype=torch.int32)
    loss = training_outputs(model, IMAGES, {"mask": mask}).loss
    torch.testing.assert_close(loss, F.cross_entropy(model(IMAGES), mask.long()))
    assert training_outputs(model, IMAGES, None).loss is None


def test_a_result_without_logits_is_explained():
    with pytest.raises(ConfigError, match=r"\['a', 'b'\].*'logits' or 'out'"):
        SegmenterAdapter(Returning(lambda x: {"a": x, "b": x}))(IMAGES)


def test_a_classifier_keeps_the_names_of_its_weights():
    first, second = (
        nn.ModuleDict({"model": ClassifierAdapter(Returning(lambda x: {"out": x.mean((2, 3))}))})
        for _ in range(2)
    )
    assert list(first.state_dict()) == ["model.weight", "model.bias"]
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.model(IMAGES), first.model(IMAGES))


def test_a_compiled_model_keeps_its_auxiliary_heads():
    model = SegmenterAdapter(Returning(lambda x: {"out": x, "aux": -x}))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    outputs = training_outputs(compiled, IMAGES, None)
    torch.testing.assert_close(outputs.auxiliary, (-model(IMAGES),))
