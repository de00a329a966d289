"""Pretrained weights get their images as they were trained and evaluated."""

import json
import subprocess
import sys

import numpy as np
import pytest
import timm
from PIL import Image

import seglab
from seglab.config.build import plain
from seglab.config.data import build_datamodule
from seglab.core.sample import Sample

CLASSIFY = ["dataset=demo_classification", "model.pretrained=true"]
CLIP = ["model=dinov2", "model.encoder=vit_base_patch16_clip_224.openai", "model.pretrained=true"]


@pytest.mark.parametrize("name", ["test_vit", "resnet18", "convnext_tiny.fb_in22k_ft_in1k_384"])
def test_a_classifier_is_evaluated_as_timm_does(name):
    settings = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    size = settings["input_size"][1]
    config = seglab.compose(*CLASSIFY, f"model.name={name}", f"transforms.size={size}")
    pixels = np.random.default_rng(0).integers(64, 192, (450, 611, 3), dtype=np.uint8)
    ours = build_datamodule(config).pipelines.eval(Sample("a", pixels, label=0)).image
    theirs = timm.data.create_transform(**settings)(Image.fromarray(pixels))
    np.testing.assert_allclose(ours, theirs.permute(1, 2, 0), atol=0.04)


@pytest.mark.parametrize(
    ("overrides", "mean"),
    [
        (CLIP, [0.48145466, 0.4578275, 0.40821073]),
        ([*CLIP, "dataset.channels=1"], [0.44916430]),
        ([*CLIP, "transforms=randaug", "transforms.train.normalize.mean=0.1"], 0.1),
        ([*CLIP, "model.pretrained=false"], "imagenet"),
        (["model.pretrained=true"], "imagenet"),
        ([*CLASSIFY, "model.name=inception_v3", "transforms=randaug"], 0.5),
        ([*CLASSIFY, "model.name=inception_v3", "transforms=imagenet"], "imagenet"),
    ],
)
def test_the_stored_statistics_are_the_weights_own_unless_set(overrides, mean):
    stored = plain(seglab.compose(*overrides))["transforms"]["train"]["normalize"]
    assert stored["mean"] == pytest.approx(mean)


def test_a_transformers_model_gets_its_processors_statistics(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_std": [0.5] * 3}))
    config = seglab.compose(
        "model=custom",
        "model._target_=transformers.AutoModelForImageClassification.from_pretrained",
        f"+model.pretrained_model_name_or_path={tmp_path}",
    )
    assert config.transforms.train.normalize.std == 0.5


def test_check_does_not_load_timm():
    overrides = [*CLASSIFY, "dataset.train_samples=8", "dataset.val_samples=4"]
    script = f"import seglab, sys; seglab.check(*{overrides}); assert 'timm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
