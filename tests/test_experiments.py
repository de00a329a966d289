"""The shipped recipes train, at a size that suits a test."""

import json

import pytest
import yaml

QUICK = ["steps=2", "batch_size=2", "model.pretrained=false", "hardware.num_workers=0", "name=run"]
SMALL_CROPS = "transforms.size=[64,64]"


@pytest.fixture(scope="module")
def cityscapes():
    """A few synthetic frames in the official layout."""
    from seglab.datasets.demo import Demo

    return Demo(train_samples=4, val_samples=1, size=(64, 128)).folder()


@pytest.fixture
def camvid(tmp_path):
    """A few frames of noise in the layout of SegNet's CamVid, with every class and void."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    for split, count in [("train", 4), ("val", 2), ("test", 3)]:
        for folder, limit, shape in [(split, 256, (72, 96, 3)), (f"{split}annot", 12, (72, 96))]:
            (tmp_path / "CamVid" / folder).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(limit, size=shape, dtype=np.uint8)
                Image.fromarray(pixels).save(tmp_path / "CamVid" / folder / f"{split}{number}.png")
    return tmp_path / "CamVid"


def read_scores(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_camvid_recipe_trains_and_scores_val(seglab_cli, camvid, tmp_path):
    done = seglab_cli(
        "train", "experiment=camvid_cpu", f"dataset.root={camvid}", SMALL_CROPS, *QUICK
    )

    assert done.status == 0, done.output
    scores = read_scores(tmp_path / "outputs/run")
    assert (scores["split"], scores["samples"], len(scores["per_class"])) == ("val", 2, 11)


@pytest.mark.parametrize("steps", [[], ["steps=7"]])
def test_camvid_recipe_scores_only_its_last_step(steps):
    import seglab
    from seglab.config.experiment import build_experiment

    settings = build_experiment(seglab.compose("experiment=camvid_cpu", *steps)).settings

    scored = [
        step for step in range(settings.steps + 1) if settings.validates(step, settings.steps)
    ]
    assert scored == [settings.steps]


@pytest.mark.parametrize(
    ("model", "windows"),
    [("deeplabv3plus", []), ("segformer", ["tiling.size=[64,64]", "tiling.stride=[48,48]"])],
)
def test_cityscapes_recipe_trains_and_scores_val(seglab_cli, cityscapes, tmp_path, model, windows):
    recipe = [f"experiment=cityscapes_{model}", f"dataset.root={cityscapes}", *windows]

    done = seglab_cli("train", *recipe, SMALL_CROPS, *QUICK)

    assert done.status == 0, done.output
    scores = read_scores(tmp_path / "outputs/run")
    assert (scores["split"], scores["samples"], len(scores["per_class"])) == ("val", 1, 19)
    config = yaml.safe_load((tmp_path / "outputs/run/config.yaml").read_text())
    assert config["model"]["architecture"] == model


def test_dinov2_recipe_trains_and_scores_val(seglab_cli, cityscapes, tmp_path):
    recipe = ["experiment=cityscapes_dinov2", f"dataset.root={cityscapes}"]

    done = seglab_cli("train", *recipe, "model.encoder=test_vit", SMALL_CROPS, *QUICK)

    assert done.status == 0, done.output
    assert len(read_scores(tmp_path / "outputs/run")["per_class"]) == 19
