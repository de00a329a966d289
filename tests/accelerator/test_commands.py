"""seglab's commands on a simulated accelerator, which refuses mixed devices and lists waits."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from seglab.checkpoint.format import load_checkpoint

QUICK = ("steps=3", "batch_size=2", "logger=csv", "hardware.num_workers=0", "name=run")
CARELESS = ("auto=false", "model=custom", "model._target_=careless.Careless")
RUN = Path("outputs/run")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pairs(album):
    return album.pairs([*(f"train/{n}" for n in range(4)), "val/a", "val/b"])


def scores(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_the_default_segmenter_never_waits_and_predicts_as_on_the_cpu(
    on_device, seglab_cli, pairs, album
):
    assert on_device("train", *pairs[:-1], *QUICK, "model.pretrained=false").waits == []
    on_device("evaluate", f"checkpoint={RUN}", "output=scores")
    assert scores("scores")["miou"] == scores(RUN)["miou"]
    predict = ["predict", f"checkpoint={RUN}", f"input={album.root}/images/val/a.png"]
    predict += ["tiling=windows", "tiling.size=32", "tta.scales=[0.75]", "probabilities=true"]
    on_device(*predict, "output=device")
    assert seglab_cli(*predict, "output=host", "hardware=cpu").status == 0
    device, host = (np.asarray(Image.open(f"{each}/masks/a.png")) for each in ("device", "host"))
    assert (device == host).mean() > 0.99


def test_the_default_classifier_never_waits(on_device, album):
    for name in (f"{s}/{c}/{n}.png" for s in ("train", "val") for c in "ab" for n in range(2)):
        album.save(name)
    assert on_device("train", *album.as_classes(), *QUICK, "model.pretrained=false").waits == []
    on_device("evaluate", f"checkpoint={RUN}", "output=scores")
    assert scores("scores")["accuracy"] == scores(RUN)["accuracy"]
    on_device("predict", f"checkpoint={RUN}", f"input={album.root}/val/a", "output=classes")
    assert len(Path("classes/predictions.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    "options",
    [
        "loss=focal optimizer=sgd optimizer.ema_decay=0.9 optimizer.clip_norm=1 accumulate=2",
        "loss.dice_weight=1 loss.frequency_power=-0.5 +transforms.batch.mixup.alpha=1",
        "loss.pairwise_weight=2 loss.background_weight=0.3",
    ],
)
def test_other_losses_and_options_never_wait(on_device, pairs, options):
    assert on_device("train", *pairs, *QUICK, *CARELESS, *options.split()).waits == []


@pytest.mark.parametrize("thawed", [(), ("model.vit_lr_factor=0.3", "+trainer.deterministic=true")])
@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_vit_branch_never_waits_once_its_features_are_cached(on_device, album, task, thawed):
    if task == "segmentation":
        data = [*album.pairs(["train/a", "train/b", "val/a"]), "model=pyramid"]
        data += ["model.encoder=test_convnext"]
    else:
        for name in ("train/a/0.png", "train/b/0.png", "val/a/0.png"):
            album.save(name)
        data = [*album.as_classes(), "model=timm", "model.name=test_resnet"]
    vit = ("auto=false", "model.vit=test_vit", "model.pretrained=false", *thawed)
    assert on_device("train", *data, *QUICK, *vit).waits == []


def test_a_pixel_travels_as_four_bytes_and_gives_the_weights_of_the_cpu(
    on_device, seglab_cli, pairs
):
    training = ("train", *pairs, *QUICK, *CARELESS, "optimizer=sgd")
    large = [upload for upload in on_device(*training).uploads if upload[1][-2:] == (32, 32)]
    assert large == [(torch.uint8, (2, 3, 32, 32)), (torch.uint8, (2, 32, 32))]
    on_host = ("hardware=cpu", "output_dir=host")
    assert seglab_cli(*training, *on_host).status == 0
    ours, theirs = (load_checkpoint(x / "checkpoints/last.ckpt") for x in (RUN, Path("host/run")))
    torch.testing.assert_close(ours.weights, theirs.weights)


def test_a_tensor_left_on_the_host_fails(on_device, pairs):
    with pytest.raises(RuntimeError, match="on the same device"):
        on_device("train", *pairs, *QUICK, *CARELESS, "+model.mistake=host_tensor")


def test_each_kind_of_wait_in_a_step_is_found(on_device, pairs):
    waits = on_device("train", *pairs, *QUICK, *CARELESS, "+model.mistake=waiting").waits
    assert len({wait.rpartition(" at ")[2] for wait in waits if "careless.py" in wait}) == 4


def test_an_operation_that_cannot_be_deterministic_is_explained(on_device, pairs):
    options = ("+model.mistake=pooling", "+trainer.deterministic=true")
    with pytest.raises(RuntimeError, match=r"Use \+\+trainer.deterministic=warn"):
        on_device("train", *pairs, *QUICK, *CARELESS, *options)
