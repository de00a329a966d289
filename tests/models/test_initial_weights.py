"""`init_from` with the files of other programs."""

import argparse
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import seglab
from seglab.checkpoint.format import Checkpoint, save_checkpoint
from seglab.config.build import plain
from seglab.core.errors import ConfigError
from seglab.core.task_kinds import CLASSIFICATION
from seglab.labels import LabelScheme
from seglab.models.initial_weights import is_seglab_checkpoint, transfer_weights


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


def lightning(weights, path):
    objects = [argparse.Namespace(a={1}), Path(), np.ones(2), MakesFolder(path.parent / "ran")]
    state = prefixed(weights, "model._orig_mod.") | {"loss.weight": torch.ones(5)}
    torch.save({"epoch": 1, "state_dict": state, "hyper_parameters": {"x": objects}}, path)


WRITERS = {
    "plain.pt": torch.save,
    "old.pth": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    "parallel.pth": lambda x, path: torch.save({"model": prefixed(x, "module.")}, path),
    "model.safetensors": safetensors.torch.save_file,
    "lightning.ckpt": lightning,
}


@pytest.mark.parametrize("name", WRITERS)
def test_weights_load_under_any_prefix_and_no_code_runs(model_of, tmp_path, name):
    theirs = timm.create_model("test_resnet", num_classes=5).eval()
    WRITERS[name](theirs.state_dict(), tmp_path / name)
    model = model_of("model=timm", "model.name=test_resnet", kind=CLASSIFICATION).eval()
    transfer_weights(tmp_path / name, model)
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(model(images), theirs(images))
    assert not is_seglab_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_classifier_becomes_an_encoder(model_of, tmp_path):
    theirs = timm.create_model("test_convnext")
    torch.save(theirs.state_dict(), tmp_path / "a.pt")
    model = model_of("model=fpn", "model.encoder=test_convnext")
    transfer_weights(tmp_path / "a.pt", model)
    stage = model.net.net.encoder.model.stages_2
    torch.testing.assert_close(stage.state_dict(), theirs.stages[2].state_dict())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("weights"), "cannot read"),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "holds no state dict"),
        (lambda path: torch.save({"other": torch.ones(7)}, path), r"only 0 .*'other' \[7\]"),
    ],
)
def test_other_files_are_explained(tmp_path, write, message):
    write(tmp_path / "a.pt")
    with pytest.raises(ConfigError, match=message):
        transfer_weights(tmp_path / "a.pt", torch.nn.Linear(2, 2))


def test_a_run_starts_from_a_plain_state_dict(command, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "a.pt")
    command("train", "model.encoder=test_resnet", "init_from=a.pt")
    assert is_seglab_checkpoint(tmp_path / "outputs/run")


def test_a_tar_file_with_a_link_is_refused(tmp_path):
    link = tarfile.TarInfo("storages")
    link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.addfile(link)
    with pytest.raises(ConfigError, match="contains links"):
        transfer_weights(tmp_path / "old.pth", torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        (("background", "leaf", "spot"), [0, 2, 1]),
        (("class 0", "leaf", "spot"), [0, 2, 1]),
        (("background", "hole", "leaf", "spot"), [0, None, 2, 1]),
    ],
)
def test_the_heads_classes_are_matched_by_name(tmp_path, classes, rows):
    def build(outputs):
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, outputs))

    theirs, model = build(3), build(len(classes))
    labels = LabelScheme("custom", ("background", "spot", "leaf"))
    config = plain(seglab.compose())
    saved = {"config": config, "labels": labels, "task": "segmentation", "input_channels": 2}
    save_checkpoint(tmp_path / "a.ckpt", Checkpoint(**saved, weights=theirs.state_dict(), step=0))
    transfer_weights(tmp_path / "a.ckpt", model, None, classes, build)
    inputs, kept = torch.randn(5, 2), [at for at, row in enumerate(rows) if row is not None]
    torch.testing.assert_close(model(inputs)[:, kept], theirs(inputs)[:, [rows[at] for at in kept]])
