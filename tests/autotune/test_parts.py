"""The transforms, the loss's stride and the cached features that the chosen settings rely on."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from seglab.config.models import build_model
from seglab.core.sample import Sample
from seglab.core.task_kinds import CLASSIFICATION, SEGMENTATION
from seglab.labels import LabelScheme
from seglab.models.adapters import training_outputs
from seglab.models.vit import PlainViT
from seglab.models.vit_branch import PointwiseLinear
from seglab.tasks.segmentation.task import SegmentationCriterion
from seglab.training.losses import CrossEntropy
from seglab.transforms.builtin.cropping import RandomCrop
from seglab.transforms.builtin.flipping import RandomHorizontalFlip, RandomVerticalFlip
from seglab.transforms.builtin.resizing import RandomScale
from seglab.transforms.pipeline import Pipeline


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_that_share_of_the_crops_holds_the_rare_class(share):
    mask = np.zeros((600, 900), np.uint8)
    mask[40:46, 700:706] = 1
    sample = Sample("dot", np.zeros((600, 900, 3), np.uint8), mask)
    transforms = RandomHorizontalFlip(), RandomVerticalFlip(), RandomScale((0.7, 1.4))
    transforms += (RandomCrop(32, foreground_share=share),)
    pipeline = Pipeline(tuple((type(each).__name__, each) for each in transforms), finalises=False)
    hits = [pipeline(sample, (seed,)).mask.any() for seed in range(120)]
    assert np.mean(hits) == pytest.approx(share, abs=0.12 if share == 0.5 else 0.02)


@pytest.mark.parametrize("output_stride", [1, 4])
def test_a_strided_loss_is_the_loss_of_those_pixels(output_stride):
    node = {"_target_": "seglab.parts.Pyramid", "encoder": "test_resnet", "pretrained": False}
    model = build_model({**node, "output_stride": output_stride}, SEGMENTATION, 3, 5, False).eval()
    images, mask = torch.randn(2, 3, 96, 96), torch.randint(5, (2, 96, 96))
    criterion = SegmentationCriterion(CrossEntropy(stride=3), LabelScheme("five", tuple("abcde")))
    found = criterion(training_outputs(model, images, None, 3).logits, {"mask": mask})
    expected = F.cross_entropy(model(images)[..., 1::3, 1::3], mask[:, 1::3, 1::3])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("task", [SEGMENTATION, CLASSIFICATION])
def test_a_frozen_encoder_sees_each_image_once_whatever_the_batch(task):
    node = {"_target_": "seglab.parts.PlainViT", "encoder": "test_vit", "pretrained": False}
    node |= {"freeze": "encoder", "remember": True}
    model = build_model(node, task, 3, 4, False)
    encoded, features = [], []
    model.net.encoder.patch_embed.register_forward_hook(lambda *call: encoded.append(len(call[2])))
    model.net.head.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    images = torch.randn(3, 3, 32, 48)
    for batch in ([0, 1], [2, 1, 0], [1, 2]):
        model.train()(images[batch])
    assert sum(encoded) == 3
    assert torch.equal(features[0], features[1][[2, 1]])
    model.eval()(images)
    torch.testing.assert_close(features[-1][:2], features[0], atol=5e-3, rtol=2e-3)


def test_a_classifiers_head_learns_from_a_batch_of_one():
    model = PlainViT("test_vit", False, 3, 2, segments=False).train()
    model(torch.rand(1, 3, 32, 32))[0, 0].backward()
    assert model.head[-1].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("bias", [True, False])
def test_a_pointwise_layer_is_a_linear_one(bias):
    layer, tokens = PointwiseLinear(24, 40, bias), torch.randn(3, 50, 24)
    with torch.no_grad():
        torch.testing.assert_close(layer(tokens), F.linear(tokens, layer.weight, layer.bias))
