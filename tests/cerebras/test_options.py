"""The parts of `hardware=cerebras` that need no Cerebras package."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import seglab
from seglab.config.build import build
from seglab.config.datasets import build_dataset
from seglab.config.experiment import build_experiment, validate_config
from seglab.core.errors import ConfigError
from seglab.models.cerebras_unet import CerebrasUNet
from seglab.training.cerebras.upsampling import RepeatedPixels, repeat_pixels
from seglab.training.settings import result_settings

ADDRESS = "hardware.cluster.mgmt_address=cluster.invalid:443"


def hardware(*overrides):
    return build(seglab.compose("hardware=cerebras", *overrides).hardware, "hardware")


@pytest.mark.skipif(find_spec("cerebras") is not None, reason="the package is installed")
def test_without_the_package_the_install_line_is_given(seglab_cli, tmp_path):
    outcome = seglab_cli("train", "hardware=cerebras")
    assert outcome.status == 1
    assert "pip install '.[cerebras]'" in outcome.output
    assert "Traceback" not in outcome.output
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        ([], "simulate"),
        ([ADDRESS], "cluster"),
        ([ADDRESS, "hardware.mode=validate"], "validate"),
        ([ADDRESS, "hardware.mode=simulate"], "simulate"),
    ],
)
def test_the_mode_follows_the_address_unless_it_is_given(overrides, mode):
    assert hardware(*overrides).chosen_mode == mode
    experiment = build_experiment(seglab.compose("hardware=cerebras", *overrides))
    assert result_settings(experiment.config)["hardware.mode"] == mode


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["accumulate=2", "batch_size=4"], "accumulate=1 batch_size=8"),
        (["loader.drop_last=false"], "drop_last"),
        (["batch_size=2", "hardware.cluster.num_csx=3"], "too few"),
        (["hardware.cluster.num_csx=0"], "num_csx must be 1 or more"),
        (["+hardware.devices=2"], "hardware.cluster.num_csx"),
        (["hardware.mode=compile"], "'simulate', 'validate' or 'cluster'"),
        (["hardware.half_dtype=float8"], "cbfloat16"),
        (["hardware.mode=validate", "hardware.mixed_precision=false"], "always compute"),
    ],
)
def test_settings_that_cannot_work_are_refused_in_planning(tiny, overrides, words):
    config = seglab.compose(*tiny, *overrides)
    with pytest.raises(ConfigError, match=words):
        validate_config(config, build_dataset(config), build(config.hardware, "hardware"))


def test_repeating_pixels_is_nearest_upsampling():
    rng = np.random.default_rng(0)
    for _ in range(20):
        images = torch.from_numpy(rng.normal(size=rng.integers(1, 6, 4)))
        factors = tuple(rng.integers(1, 5, 2).tolist())
        for mode in ("nearest", "nearest-exact"):
            expected = F.interpolate(images, scale_factor=factors, mode=mode)
            assert torch.equal(repeat_pixels(images, *factors), expected)


@pytest.mark.parametrize("options", [{"size": (6, 16)}, {"size": 12}, {"scale_factor": 2.0}])
def test_traced_nearest_upsampling_keeps_its_size(options):
    images = torch.empty(1, 2, 3, 4, device="meta")
    with RepeatedPixels():
        enlarged = F.interpolate(images, **options)
    assert enlarged.shape == F.interpolate(images, **options).shape


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (torch.nn.UpsamplingBilinear2d(scale_factor=2), "bilinear upsampling.*model=unet"),
        (torch.nn.Upsample(size=(5, 5)), "not whole"),
    ],
)
def test_other_upsampling_is_refused_with_a_model_that_works(layer, words):
    with pytest.raises(ConfigError, match=words), RepeatedPixels():
        layer(torch.zeros(1, 1, 4, 4))


def test_the_unet_has_the_model_zoo_layers():
    def block(before, width):
        return 9 * width * (before + width) + 2 * width + 4 * width

    down = block(3, 32) + sum(block(width, 2 * width) for width in (32, 64, 128, 256))
    up = sum(8 * width**2 + width + block(2 * width, width) for width in (256, 128, 64, 32))
    model = CerebrasUNet(in_channels=3, num_classes=20)
    assert sum(weight.numel() for weight in model.parameters()) == down + up + 33 * 20
    assert model(torch.zeros(1, 3, 16, 32)).shape == (1, 20, 16, 32)
    assert not model.head.bias.any()
    assert model.head.weight.abs().max().item() == pytest.approx((6 / (32 + 20)) ** 0.5, rel=0.05)


def test_the_model_zoo_recipe_drops_its_learning_rate_at_step_10000():
    experiment = build_experiment(seglab.compose("experiment=cerebras_unet"))
    optimizer, steps = experiment.optimizer, experiment.settings.steps
    rates = [optimizer.lr * optimizer.lr_factor(step, steps) for step in (0, 9999, 10000, 14999)]
    assert rates == pytest.approx([5e-4, 5e-4, 1e-5, 1e-5])
    assert (steps, experiment.hardware.image_dtype) == (15000, torch.bfloat16)
