"""Schedules, parameter groups and the weight average."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from seglab.models.networks import EncoderDecoder, Padded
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
    model = Padded(EncoderDecoder("fpn", "test_resnet", False, 3, 2))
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
