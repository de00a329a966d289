"""Checkpoints with untrained weights, made in a moment from the real configs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import seglab
from seglab.checkpoint.format import Checkpoint, save_checkpoint
from seglab.config.build import plain
from seglab.config.datasets import build_dataset
from seglab.config.models import build_model

TINY_DATA = ("dataset.train_samples=8", "dataset.val_samples=4", "dataset.size=[32,64]")


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Save a checkpoint for some training overrides. With no `model`, it is one convolution."""

    def make(*overrides, weights=None, edit=None):
        chosen = {override.partition("=")[0]: override for override in overrides}
        tiny = TINY_DATA if "demo" in chosen.get("dataset", "demo") else ()
        composed = seglab.compose(*tiny, *overrides)
        config, dataset = plain(composed), build_dataset(composed)
        labels, channels = dataset.labels(), dataset.input_channels
        outputs = 1 if config["loss"]["mask_format"] == "bce" else labels.num_classes
        if dataset.task == "segmentation" and "model" not in chosen:
            config["model"] = {"_target_": "torch.nn.Conv2d", "kernel_size": 1}
        torch.manual_seed(0)
        state = build_model(
            config["model"], dataset.task_kind, channels, outputs, False
        ).state_dict()
        if edit:
            edit(config)
        path = tmp_path_factory.mktemp("run") / "best.ckpt"
        checkpoint = Checkpoint(
            config=config,
            labels=labels,
            task=dataset.task,
            input_channels=channels,
            weights=weights or state,
            step=0,
        )
        save_checkpoint(path, checkpoint)
        return path

    return make


@pytest.fixture(scope="session")
def segmenter_checkpoint(make_checkpoint):
    return make_checkpoint()


@pytest.fixture(scope="session")
def classifier_checkpoint(make_checkpoint):
    return make_checkpoint("dataset=demo_classification", "model.name=test_resnet")


@pytest.fixture(scope="session")
def brightest_channel(make_checkpoint, tmp_path_factory):
    """A model that predicts any mask of three classes exactly, given `image_of(mask)`."""

    def image_of(mask):
        return np.eye(3, dtype=np.uint8)[mask] * 150 + 40

    def folder(masks):
        root = tmp_path_factory.mktemp("project")
        for name, mask in masks.items():
            (root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image_of(mask)).save(root / "in" / name)
        return root

    weights = {"net.weight": torch.eye(3).view(3, 3, 1, 1), "net.bias": torch.zeros(3)}
    data = "dataset=folder", "dataset.channels=3", "dataset.classes=[background,leaf,spot]"
    checkpoint = make_checkpoint(*data, weights=weights)
    return SimpleNamespace(checkpoint=checkpoint, image_of=image_of, folder=folder)
