"""An image that turns out to be damaged in mid-run costs none of the work before it."""

import os

import pytest

import seglab
from seglab.data.sampling import Shard

SAMPLES, STOP = 32, 5
DAMAGE = """
import os

from pytorch_lightning import Callback


class Damage(Callback):
    def on_train_start(self, trainer, task):
        if file := os.environ.get("FILE_TO_DAMAGE"):
            os.truncate(file, 100)
"""


@pytest.fixture
def stopped(train, album, monkeypatch, tmp_path):
    """Stop a run on an image that is damaged after the checks before training have passed."""
    (tmp_path / "damage.py").write_text(DAMAGE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def stop(*overrides, names=(*(f"train/{n}" for n in range(SAMPLES)), "val/0", "val/1")):
        data = album.pairs(names)
        settings = [*data, "batch_size=4", "steps=8", "validate_every=8", "name=a", *overrides]
        settings.append("+callbacks.damage._target_=damage.Damage")
        module = seglab.datamodule(*data, "batch_size=4", "auto=false")
        late = module.training_plan(Shard()).batch_indices(STOP).indices[0]
        image = module.source("train").files(late)[0]
        with monkeypatch.context() as patch:
            patch.setenv("FILE_TO_DAMAGE", str(image))
            output = train(*settings, status=1)
        assert f"{image.name}: cannot be read" in output and "The run is saved" in output
        return settings, image

    return stop


@pytest.mark.parametrize("fix", ["skip", "replace", "remove"])
def test_the_run_saves_and_continues_after_each_fix(stopped, train, album, left, fix):
    settings, image = stopped()
    assert left("a").checkpoint().step == STOP
    if fix == "skip":
        settings.append("dataset.skip_unreadable=true")
    elif fix == "replace":
        album.image().save(image)
    else:
        image.unlink()
        (album.root / "masks/train" / image.name).unlink()
    assert f"Continuing from step {STOP}" in train(*settings)
    changes = left("a").json("run")["attempts"][1]["changes"]
    assert fix in changes[0] and len(changes) == 1 + (fix == "skip")  # The damage is a change too.
    assert "already finished" in train(*settings)


def test_an_intact_file_may_not_change_with_the_damaged_one(stopped, train, album):
    settings, image = stopped()
    for file in (image, album.root / "images/val/0.png"):
        album.image().save(file)
    assert "other data" in train(*settings, status=1)


@pytest.mark.slow
def test_two_ranks_save_whichever_meets_the_file(stopped, left):
    stopped("hardware.devices=2")
    assert left("a").checkpoint().step == STOP


def test_removing_the_damaged_file_keeps_the_held_out_images(stopped, train, album, left):
    settings, image = stopped(names=range(SAMPLES))
    before = left("a").checkpoint().record.val["name"]
    image.unlink()
    (album.root / "masks" / image.name).unlink()
    assert "1 faulty sample removed" in train(*settings)
    assert left("a").checkpoint().record.val["name"].tolist() == before.tolist()


def test_zeroed_bytes_in_the_weights_are_reported(train, left, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", "0:train:3:SIGTERM")
        train("name=a", status=130)
    file = left("a").folder / "checkpoints/last.ckpt"
    weights = left("a").checkpoint().weights["net.0.weight"].permute(0, 2, 3, 1).numpy().tobytes()
    content = file.read_bytes()
    assert weights in content
    file.write_bytes(content.replace(weights[:200], bytes(200)))
    assert "last.ckpt is damaged" in train("name=a", status=1)
