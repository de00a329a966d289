"""Plain ViTs, encoders that were made for one size, and frozen ones."""

import copy
import json

import pytest
import torch

import seglab
from seglab.config.build import plain
from seglab.config.models import build_model, try_model, validate_model
from seglab.core.errors import ConfigError
from seglab.core.task_kinds import CLASSIFICATION, SEGMENTATION
from seglab.models.devices import with_sync_batch_norm

VIT = ["model=dinov2", "model.encoder=test_vit"]


def kind_of(overrides):
    return CLASSIFICATION if "model=timm" in overrides else SEGMENTATION


@pytest.mark.parametrize("dataset", ["demo", "demo_classification"])
def test_a_vit_trains_and_exports_without_trust(command, dataset):
    command("train", f"dataset={dataset}", *VIT, "model.freeze=encoder")
    command("export")


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=dinov2"],
        ["model=fpn", "model.encoder=swinv2_tiny_window8_256"],
        ["model=fpn", "model.encoder=maxvit_pico_rw_256"],
    ],
)
def test_transformers_take_any_size(model_of, overrides):
    with torch.no_grad():
        assert model_of(*overrides).eval()(torch.randn(1, 3, 45, 71)).shape == (1, 5, 45, 71)


@pytest.mark.parametrize(
    ("overrides", "size", "advice"),
    [
        (["model=timm", "model.name=vit_tiny_patch16_224"], (64, 64), r"size=\[224,224\]"),
        (["model=fpn", "model.encoder=test_vit"], None, "model=dinov2"),
        (["model=dinov2", "model.encoder=test_resnet"], None, "must be a plain ViT"),
        (["model=fpn", "model.encoder=test_resnet", "model.freeze=encodr"], None, "'encoder'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, size, advice):
    node = json.dumps(plain(seglab.compose(*overrides).model))
    with pytest.raises(ConfigError, match=advice):
        try_model(node, kind_of(overrides), size)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=pyramid", "model.encoder=convnext_ato"], "Did you mean.*convnext_atto"),
        (["model=unet", "model.encoder=mit_b9"], "no encoder 'mit_b9'"),
        (["model=pyramid", "+model.decoder_chanels=8"], "decoder_chanels is not an option"),
        (["model=fpn", "+model.decoder_dropuot=0"], "Did you mean 'decoder_dropout'"),
        (["model=timm"], "not for segmentation"),
    ],
)
def test_names_are_validated_without_building_a_network(overrides, message):
    with pytest.raises(ConfigError, match=message):
        validate_model(plain(seglab.compose(*overrides).model), SEGMENTATION)


def test_trying_the_input_size_leaves_a_model_ready_to_train():
    node = {"_target_": "seglab.parts.TimmClassifier", "name": "test_vit", "pretrained": False}
    model = build_model(node, CLASSIFICATION, 4, 2, download=False, size=(160, 160))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("overrides", "encoder"),
    [
        (["model=unet", "model.encoder=test_resnet"], "encoder."),
        (["model=timm", "model.name=test_resnet"], ("conv1.", "bn1.", "layer")),
        (["model=cerebras_unet", "model.widths=[16,16]"], "encoder."),
        (VIT, "encoder."),
    ],
)
def test_a_step_changes_all_but_a_frozen_encoder(model_of, overrides, encoder):
    model = model_of(*overrides, "model.freeze=encoder", kind=kind_of(overrides))
    model = copy.deepcopy(model).eval().train()
    before = copy.deepcopy(model.state_dict())
    model(torch.randn(2, 3, 64, 64)).square().sum().backward()
    torch.optim.Adam(model.parameters()).step()
    for name, value in model.state_dict().items():
        assert torch.equal(value, before[name]) == name.replace("net.", "").startswith(encoder)


def test_shared_batch_norm_stays_frozen(model_of):
    model = with_sync_batch_norm(model_of("model.encoder=test_resnet", "model.freeze=encoder"))
    assert not any(part.training for part in model.net.net.encoder.modules())
