"""Schedules, parameter groups and the weight average."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import seglab
from seglab.config.build import plain
from seglab.config.experiment import build_optimizer
from seglab.config.models import build_model
from seglab.core.errors import ConfigError
from seglab.core.task_kinds import TASK_KINDS
from seglab.models.adapters import SegmenterAdapter
from seglab.models.encoder_decoder import EncoderDecoder
from seglab.tasks.base import update_average
from seglab.training.optimizers import SGD, AdamW


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"schedule": "polynomial"}, lambda o: lr_scheduler.PolynomialLR(o, 20, power=0.9)),
        ({"schedule": "cosine"}, lambda o: lr_scheduler.CosineAnnealingLR(o, 20)),
        (
            {"schedule": "step", "milestones": (5, 0.75)},
            lambda o: lr_scheduler.MultiStepLR(o, [5, 15]),
        ),
        ({"schedule": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1.0)),
    ],
)
def test_schedules_are_those_of_torch(options, reference):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = reference(optimizer)
    for step in range(20):
        assert SGD(lr=1, **options).lr_factor(step, 20) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("warmup", [4, 0.2])
def test_warm_up_rises_to_the_peak_and_no_step_is_wasted(warmup):
    factors = [AdamW(lr=1, warmup=warmup).lr_factor(step, 20) for step in range(20)]
    assert factors[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])
    assert factors[4:] == sorted(factors[4:], reverse=True)
    assert factors[-1] > 0


def test_the_head_learns_faster_and_only_weights_decay():
    model = SegmenterAdapter(EncoderDecoder("fpn", "test_resnet", False, 3, 2))
    groups = AdamW(lr=0.01, head_lr_factor=10, weight_decay=0.5).create(model).param_groups
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert group_of[parameter]["lr"] == (0.01 if ".encoder." in name else 0.1)
        assert group_of[parameter]["weight_decay"] == (0.5 if parameter.dim() > 1 else 0)


def test_the_average_forgets_its_start_and_then_decays_as_asked():
    model = nn.BatchNorm1d(1)
    average = copy.deepcopy(model)
    model.weight.data.fill_(5)
    update_average(average, model, 0.9, step=0)
    assert average.weight.item() == 5
    model.weight.data.fill_(15)
    model.running_mean.fill_(1)
    update_average(average, model, 0.9, step=1000)
    assert (average.weight.item(), average.running_mean.item()) == pytest.approx((6, 0.1))


def rates_of(*overrides):
    """By parameter name, for a model that is one child among others."""
    config = seglab.compose(*overrides)
    model = build_model(plain(config.model), TASK_KINDS[config.dataset.task], 3, 2, download=False)
    holder = nn.ModuleDict({"loss": nn.Linear(1, 1), "model": model})
    groups = build_optimizer(plain(config.optimizer)).create(holder).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    return {name.replace("net.", ""): rates.get(x) for name, x in holder.named_parameters()}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            ["model=dinov2", "model.encoder=test_vit"],  # Of six blocks.
            {"pos_embed": 2**-7, "blocks.0.": 2**-6, "blocks.5.": 0.5, "model.head.": 1},
        ),
        (
            ["model=fpn", "model.encoder=test_resnet"],
            {"model.conv1": 2**-5, ".layer1.": 2**-4, ".layer4.": 0.5, ".decoder.": 1, "loss.": 1},
        ),
        (
            ["model=fpn", "model.encoder=test_convnext"],
            {"stem_": 2**-5, "stages_0.": 2**-4, "stages_3.": 0.5},
        ),
    ],
)
def test_layer_decay_lowers_the_rate_by_block_or_stage(model, expected):
    rates = rates_of(*model, "optimizer.lr=1", "optimizer.layer_decay=0.5")
    for part, rate in expected.items():
        assert {found for name, found in rates.items() if part in name} == {rate}, part


@pytest.mark.parametrize("dataset", ["demo", "demo_classification"])
def test_a_pretrained_vit_learns_slowly_by_default_and_its_head_does_not(dataset):
    vit = [f"dataset={dataset}", "model=dinov2", "model.encoder=test_vit", "model.pretrained=true"]
    rates = rates_of(*vit)
    head = min(rate for name, rate in rates.items() if name.startswith("model.head."))
    assert rates["model.encoder.pos_embed"] <= 1e-4 < 1e-3 <= head
    frozen = rates_of(*vit, "model.freeze=encoder", "optimizer.lr=0.5")
    assert set(frozen.values()) == {None, 0.5}


def custom(*overrides):
    return build_optimizer(plain(seglab.compose("optimizer=custom", *overrides).optimizer))


def test_any_torch_optimiser_takes_its_own_options():
    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    options = custom("optimizer._target_=torch.optim.RMSprop", "+optimizer.alpha=0.5")
    reference = torch.optim.RMSprop(theirs.parameters(), lr=1e-3, alpha=0.5)
    for model, optimizer in ((ours, options.create(ours)), (theirs, reference)):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("target", "more", "message"),
    [
        ("optim.RMSprop", ["+optimizer.alpah=0.5"], "Did you mean 'alpha'"),
        ("optim.Rprop", ["optimizer.weight_decay=0.1"], "Rprop has none"),
        ("nn.Linear", [], "subclass of torch.optim.Optimizer"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_at_once(target, more, message):
    with pytest.raises(ConfigError, match=message):
        custom(f"optimizer._target_=torch.{target}", *more)
