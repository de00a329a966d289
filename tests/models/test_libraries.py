"""The models of torchvision, timm, segmentation-models-pytorch and transformers by `_target_`."""

import shutil

import pytest
import torch
import torchvision
from PIL import Image

from seglab.core.errors import ConfigError
from seglab.core.task_kinds import CLASSIFICATION, SEGMENTATION
from seglab.models.adapters import training_outputs
from seglab.models.parameter_groups import head_parameters

IMAGES = torch.randn(2, 3, 40, 72)
SEGMENTERS = "torchvision.models.segmentation"


def custom(target, *options):
    return ["model=custom", f"model._target_={target}", *(f"+model.{x}" for x in options)]


@pytest.mark.parametrize(
    ("overrides", "shape", "heads"),
    [
        (custom(f"{SEGMENTERS}.deeplabv3_mobilenet_v3_large", "aux_loss=true"), (5, 40, 72), 1),
        (custom("segmentation_models_pytorch.FPN", "encoder_name=tu-test_resnet"), (5, 40, 72), 0),
        (custom("torchvision.models.resnet18", "weights=DEFAULT"), (5,), 0),
        (custom("timm.create_model", "model_name=test_resnet", "pretrained=true"), (5,), 0),
    ],
)
def test_classes_are_filled_in_and_nothing_is_downloaded(
    model_of, monkeypatch, overrides, shape, heads
):
    monkeypatch.delattr(torch.hub, "download_url_to_file")
    kind = SEGMENTATION if len(shape) > 1 else CLASSIFICATION
    model = model_of(*overrides, "model.freeze=encoder", kind=kind)
    outputs = training_outputs(model, IMAGES, None)
    assert [x.shape[1:] for x in (outputs.logits, *outputs.auxiliary)] == [shape] * (1 + heads)
    assert {parameter.requires_grad for parameter in model.parameters()} == {True, False}


def test_torchvision_weights_serve_other_classes(model_of, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.delattr(torch.hub, "download_url_to_file")
    name = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url.rpartition("/")[2]
    published = torchvision.models.shufflenet_v2_x0_5()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(published.state_dict(), tmp_path / "hub/checkpoints" / name)
    overrides = custom("torchvision.models.shufflenet_v2_x0_5", "weights=DEFAULT")
    model = model_of(*overrides, kind=CLASSIFICATION, download=True)
    assert torch.equal(model.net.conv5[0].weight, published.conv5[0].weight)
    assert {tuple(x.shape) for x in head_parameters(model)} == {(5, 1024), (5,)}


def test_a_factory_trains_and_predicts_but_needs_trust(command, seglab_cli):
    command("train", *custom(f"{SEGMENTERS}.lraspp_mobilenet_v3_large", "weights_backbone=null"))
    assert "trust=true" in seglab_cli("evaluate", "checkpoint=outputs/run").output
    Image.new("RGB", (40, 32)).save("a.png")
    command("predict", "trust=true", "input=a.png")


def test_a_transformers_segmenter_trains_and_exports(command):
    pytest.importorskip("transformers")
    config = "{_target_:transformers.SegformerConfig,depths:[1,1,1,1],decoder_hidden_size:8}"
    command("train", *custom("transformers.SegformerForSemanticSegmentation", f"config={config}"))
    command("export", "trust=true")


def test_a_pretrained_transformers_model_restores_without_its_source(command, model_of, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=9)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "hub")
    overrides = custom(
        "transformers.AutoModelForImageClassification.from_pretrained",
        f"pretrained_model_name_or_path={tmp_path / 'hub'}",
    )
    assert all(part.training for part in model_of(*overrides, kind=CLASSIFICATION).modules())
    command("train", "dataset=demo_classification", *overrides)
    shutil.rmtree(tmp_path / "hub")
    command("evaluate", "trust=true")


def test_the_auxiliary_head_of_a_transformers_model_is_trained(model_of):
    pytest.importorskip("transformers")
    config = (
        "{_target_:transformers.UperNetConfig,hidden_size:8,auxiliary_in_channels:8,"
        "backbone_config:{_target_:transformers.ResNetConfig,hidden_sizes:[8,8,8,8],"
        "depths:[1,1,1,1],out_features:[stage1,stage2,stage3,stage4]}}"
    )
    model = model_of(*custom("transformers.UperNetForSemanticSegmentation", f"config={config}"))
    outputs = training_outputs(model, IMAGES, {"mask": torch.full((2, 40, 72), 255)})
    assert [x.shape for x in outputs.auxiliary] == [(2, 5, 40, 72)]


def test_a_function_must_make_a_module(model_of):
    with pytest.raises(ConfigError, match=r"must give a torch\.nn\.Module"):
        model_of(*custom("platform.python_version"))
