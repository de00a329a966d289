"""Checkpoints with untrained weights, made in a moment from the real configs."""

import pytest
import torch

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
