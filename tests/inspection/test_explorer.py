"""The explorer's controls, and the previews of one class or of a model's predictions."""

import csv
import html
import io
import re
import shlex
import sys

import ipywidgets
import numpy as np
import pytest
import torch
from PIL import Image

import seglab
from seglab.api import explorer as explorers
from seglab.checkpoint.format import Checkpoint, save_checkpoint
from seglab.config.build import plain
from seglab.core.errors import ConfigError, DataError
from seglab.drawing import overlay_ground_truth
from seglab.labels import LabelScheme

NAMES = ("道路", "<b>car", "bus")
RED, GREEN, BLUE = np.uint8(np.eye(3) * 255)


@pytest.fixture
def streets(folder):
    """Images whose colours are their classes. Every third one has a small bus in a corner."""
    for split in ("train", "val"):
        for number in range(6):
            mask = folder.bands(0, 1)
            mask[:6, :6] = 2 if number % 3 == 1 else 0
            image = np.uint8([RED, GREEN, BLUE])[mask]
            if split == "val":  # Ever more of the car looks like a bus, and less like a road.
                image[:number, -8:], image[-6 + number :, -2:] = BLUE, RED
            folder.add(f"{split}/{number}", mask, image // 2 + folder.image() // 3)
    classes = "dataset.classes=['道路','<b>car',bus]"
    return folder.overrides(classes, "transforms.size=[24,24]", "auto=false")


@pytest.fixture
def checkpoint(streets, tmp_path):
    """A model that predicts each pixel's brightest channel."""
    same = ["transforms.train.normalize.mean=0", "transforms.train.normalize.std=1"]
    config = plain(seglab.compose(*streets, *same))
    config["model"] = {"_target_": "torch.nn.Conv2d", "kernel_size": 1}
    weights = {"net.weight": torch.eye(3)[..., None, None], "net.bias": torch.zeros(3)}
    labels = LabelScheme("custom", NAMES)
    saved = Checkpoint(
        config=config, labels=labels, task="segmentation", input_channels=3, weights=weights, step=0
    )
    save_checkpoint(tmp_path / "best.ckpt", saved)
    return tmp_path / "best.ckpt"


def shown(explorer):
    """The numbers of the files on the page."""
    titles = (title.split("\n")[0] for row in explorer.grid.captions for title in row)
    return [int(found[1]) for title in titles if (found := re.search(r"(\d+)(\.png)?$", title))]


def test_the_controls_page_through_a_split_and_filter_by_class(streets):
    explorer = seglab.explore(*streets)
    assert shown(explorer) == [0, 1, 2, 3]
    explorer.next.click()
    explorer.next.click()
    assert (shown(explorer), explorer.status.value) == ([4, 5], "5 to 6 of 6 samples")
    explorer.with_class.label = "bus"
    assert shown(explorer) == [1, 4]

    explorer.split.value = "val"
    overlaid = explorer.grid.rows[0][0]
    explorer.overlay.value = False
    plain_image = explorer.data.source("val")[1].image
    assert np.array_equal(explorer.grid.rows[0][0], plain_image)
    assert not np.array_equal(overlaid, plain_image)


def test_a_slider_redraws_with_overrides_that_training_accepts(streets):
    explorer = seglab.explore(*streets, "view=draws")
    flip = explorer.sliders["transforms.train.random_horizontal_flip.p"]
    for chance in (0, 1):
        flip.value = chance
        assert ["flip" in title for title in explorer.grid.captions[0]] == [bool(chance)] * 4
    explorer.sliders["transforms.train.random_scale.scale"].value = (1, 1.5)
    explorer.sliders["transforms.size"].value = (48, 48)
    printed = re.search("<code.*?>(.*)</code>", explorer.to_copy.value)[1]
    assert shlex.split(html.unescape(printed)) == explorer.overrides
    preview = seglab.preview(
        *streets, *explorer.overrides, "view=draws", "sample=0", "layers=overlay"
    )
    assert np.array_equal(
        explorer.grid.rows[0], [a.images[0].get_array() for a in preview.figure.axes]
    )
    assert explorer.grid.rows[0][0].shape == (48, 48, 3)

    before = explorer.grid.rows[0][0]
    explorer.redraw.click()
    assert not np.array_equal(before, explorer.grid.rows[0][0])


def test_sliders_start_from_the_automatic_settings_and_each_changes_one(streets):
    automatic = [word for word in streets if not word.startswith(("auto", "transforms"))]
    explorer = seglab.explore(*automatic)
    assert explorer.data.pipelines == seglab.datamodule(*automatic).pipelines
    before = {key: slider.value for key, slider in explorer.sliders.items()}
    explorer.sliders["transforms.size"].index -= 1
    after = seglab.explore(*automatic, *explorer.overrides).sliders
    assert [key for key in before if after[key].value != before[key]] == ["transforms.size"]


def test_an_option_that_a_transform_inherits_has_one_slider(streets):
    explorer = seglab.explore(*streets, "transforms=garden", "count=1")
    explorer.sliders["transforms.aug_scale_max"].value = 2
    assert explorer.overrides == ["transforms.aug_scale_max=2.0"]


def test_the_page_is_an_ordinary_output_with_names_as_text(streets, monkeypatch):
    outputs = []
    monkeypatch.setattr(explorers, "display", lambda bundle, **how: outputs.append((bundle, how)))
    explorer = seglab.explore(*streets, "split=val")
    assert isinstance(explorer, ipywidgets.Widget)
    explorer._ipython_display_()
    explorer.next.click()
    _, (first, shown_as), (second, updated_as) = outputs
    assert updated_as == shown_as | {"update": True}
    assert "image/jpeg" in first and second["text/html"].count("<img") == 2
    assert "道路" in second["text/html"] and "&lt;b&gt;car" in second["text/html"]


def test_an_unreadable_file_is_reported_in_the_widget(streets, folder):
    explorer = seglab.explore(*streets)
    (folder.root / "images/train/5.png").write_bytes(b"")
    explorer.next.click()
    assert "5.png" in explorer.status.value and not explorer.grid.rows
    explorer.previous.click()
    assert shown(explorer) == [0, 1, 2, 3]


def test_without_ipywidgets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ConfigError, match=r"\[notebook\]"):
        seglab.explore()


@pytest.mark.filterwarnings("ignore:Glyph")  # The confusion matrix, where no font has 道路.
def test_predictions_come_worst_first_and_filter_by_mistake(checkpoint, tmp_path):
    explorer = seglab.explore("count=6", checkpoint=checkpoint)
    seglab.evaluate(checkpoint, f"output={tmp_path / 'scores'}")
    rows = csv.DictReader((tmp_path / "scores/images.csv").read_text().splitlines())
    assert shown(explorer) == [int(row["image"][-1]) for row in rows] == [5, 4, 3, 2, 1, 0]
    assert explorer.confused.options[1:] == (
        ("<b>car taken for bus (120)", (1, 2)),
        ("<b>car taken for 道路 (42)", (1, 0)),
    )
    explorer.confused.value = (1, 0)
    assert shown(explorer) == [0, 1, 2, 3, 4, 5]
    explorer.confused.value = (1, 2)
    assert shown(explorer) == [5, 4, 3, 2, 1]
    explorer.with_class.label = "bus"
    assert shown(explorer) == [4, 1]
    explorer.split.value = "train"
    assert "No such mistake" in explorer.status.value
    explorer.confused.value = None
    assert shown(explorer) == [1, 4]


def test_the_preview_command_draws_a_checkpoints_predictions(checkpoint, seglab_cli, tmp_path):
    preview = seglab.preview(f"checkpoint={checkpoint}", "class=BUS", "confused=[1,0]")
    assert [sample.id[-1] for sample in preview.samples[""]] == ["1", "4"]
    assert seglab_cli("preview", f"checkpoint={checkpoint}", "class=道路", "count=1").status == 0
    assert [file.name for file in tmp_path.rglob("*") if "preview" in file.name] == ["preview.png"]
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("view", ["batch", "draws"])
def test_every_crop_in_the_preview_of_a_class_shows_it(streets, view):
    (samples,) = seglab.preview(*streets, "class=bus", f"view={view}").samples.values()
    assert len(samples) >= 2 and all(2 in sample.mask for sample in samples)


def test_a_class_that_cannot_be_shown_is_refused_by_name(streets):
    with pytest.raises(ConfigError, match=r"no class 'buss'\. Did you mean 'bus'"):
        seglab.preview(*streets, "class=buss")
    with pytest.raises(DataError, match="train split has the class 'tram'"):
        seglab.preview(*streets, "dataset.classes=[road,car,bus,tram]", "class=tram")


def test_a_sample_shows_its_image_beside_its_mask(streets):
    data = seglab.datamodule(*streets)
    sample = data.source("val")[1]
    image, mask = np.hsplit(np.asarray(Image.open(io.BytesIO(sample._repr_png_()))), 2)
    assert np.array_equal(image, sample.image)
    assert np.array_equal(mask, data.labels.colourise(sample.mask))
    assert "array" not in repr(sample)
    assert Image.open(io.BytesIO(data.pipelines.train(sample)._repr_png_())).size == (48, 24)


@pytest.mark.parametrize("seed", range(5))
def test_a_stroke_one_pixel_wide_stays_visible_in_a_thumbnail(seed):
    labels = LabelScheme("custom", ("background", "crack"))
    mask = np.full((1000, 1000), 255, np.uint8)
    row, column = np.random.default_rng(seed).integers(100, 400, 2)
    mask[row, 500:900], mask[500:900, column] = 1, 0
    drawn = overlay_ground_truth(np.zeros((100, 100, 3), np.uint8), mask, labels)
    assert tuple(drawn[row // 10, 70]) == labels.colours[1]
    assert tuple(drawn[70, column // 10]) == (255, 255, 255)
