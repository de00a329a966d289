"""Previews show what the model receives."""

import io

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.core.errors import ConfigError
from seglab.drawing import overlay, panel_figure
from seglab.labels import LabelScheme


def panels(preview):
    return [np.asarray(axes.images[0].get_array()) for axes in preview.figure.axes]


def titles(preview):
    return [axes.get_title().split("\n")[0] for axes in preview.figure.axes if axes.get_title()]


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_batch_is_the_one_that_the_loader_gives_first(tiny_demo, split):
    overrides = [*tiny_demo, "transforms=randaug", "seed=3", "hardware.num_workers=0"]
    data = seglab.datamodule(*overrides)
    batch = next(iter(data.train_dataloader() if split == "train" else data.val_dataloader()))
    count = len(batch["image"])
    (samples,) = seglab.preview(*overrides, f"split={split}", f"count={count}").samples.values()
    assert np.array_equal([s.image for s in samples], batch["image"].permute(0, 2, 3, 1))
    assert np.array_equal([s.mask for s in samples], batch["mask"])


def test_normalisation_is_undone_and_the_legend_lists_what_is_shown(folder):
    image = folder.image()
    folder.fill(folder.bands(0, 1))
    folder.add("val/chosen", folder.bands(0, 2), image)
    overrides = folder.overrides("dataset.classes=[sky,road,_car]", "split=val")
    preview = seglab.preview(*overrides, "auto=false", "sample=chosen.png", "count=1")
    assert np.array_equal(panels(preview)[0], image)
    legend = [text.get_text() for text in preview.figure.legends[0].get_texts()]
    assert legend == ["sky", "_car", "ignored"]


def test_the_background_of_an_overlay_is_the_grey_image(folder):
    image, mask = folder.image(), folder.bands(0, 1)
    folder.fill(mask)
    folder.add("val/chosen", mask, image)
    overrides = folder.overrides("dataset.classes=[background,road]", "split=val", "auto=false")
    shown = panels(seglab.preview(*overrides, "sample=chosen.png", "count=1"))[1]
    clear = np.asarray(mask) == 0
    assert np.abs(shown[clear] - np.mean(image, axis=2)[clear, None]).max() <= 0.5


def test_draws_are_of_one_sample_and_differ(tiny_demo):
    (draws,) = seglab.preview(*tiny_demo, "view=draws", "count=6", "sample=2").samples.values()
    assert len({draw.id for draw in draws}) == 1
    assert len({draw.image.tobytes() for draw in draws}) == 6


def test_steps_lead_from_the_file_to_the_first_sample_of_the_batch(tiny_demo):
    steps = seglab.preview(*tiny_demo, "view=steps", "layers=image")
    assert titles(steps)[1:] == list(seglab.compose().transforms.train)
    *_, jittered, as_tensor, normalised = panels(steps)
    assert np.array_equal(jittered, as_tensor) and np.array_equal(jittered, normalised)
    assert np.array_equal(normalised, panels(seglab.preview(*tiny_demo, "count=1"))[0])


def test_tiling_off_and_on_show_the_same_sample(tiny_demo):
    samples = seglab.preview(*tiny_demo, "tiling=off,on", "count=1").samples
    (plain,), (tiled,) = samples["tiling=off"], samples["tiling=on"]
    assert np.array_equal(tiled.image, np.tile(plain.image, (1, 2, 1)))


def test_dense_maps_get_a_panel_of_their_own(folder):
    for name in ("train/a", "val/a"):
        folder.add(name, folder.bands(0, 1, 2))
        folder.save(f"depth/{name}.png", folder.bands(1000, 4000, dtype=np.uint16))
    overrides = folder.overrides("dataset.classes=3", "dataset.extras={depth:{}}", "split=val")
    _, _, depth = panels(seglab.preview(*overrides, "auto=false"))
    assert len(np.unique(depth.reshape(-1, 3), axis=0)) == 2
    assert np.array_equal(depth[0, 0], depth[-1, 31])


def test_classification_samples_are_titled_with_their_class(tiny_demo):
    overrides = ["dataset=demo_classification", *tiny_demo[:2], "dataset.size=[32,32]"]
    preview, names = seglab.preview(*overrides), seglab.datamodule(*overrides).labels.names
    for axes, sample in zip(preview.figure.axes, preview.samples[""], strict=True):
        assert names[sample.label] in axes.get_title()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("view=step", "steps"),
        ("count=0", "count=0 .* at most 64"),
        ("sample=99", "0 to 7"),
        ("sample=nowhere", "Names look like"),
        ("seed=range(1000000)", "at most 24"),
    ],
)
def test_impossible_requests_are_refused_by_name(tiny_demo, override, message):
    with pytest.raises(ConfigError, match=message):
        seglab.preview(*tiny_demo, override)


def test_the_command_draws_a_sweep_in_one_image(seglab_cli, tiny_demo, tmp_path):
    common = [*tiny_demo, "transforms=randaug", "layers=image", "count=1"]
    assert seglab_cli("preview", *common, "output=new/one.png").status == 0
    sweep = "transforms.train.randaug.magnitude_std=0,0.5,inf"
    assert seglab_cli("preview", "-m", *common, sweep, "output=three.png").status == 0
    one, three = (Image.open(tmp_path / name) for name in ("new/one.png", "three.png"))
    assert three.height == pytest.approx(3 * one.height, rel=0.05)


def test_the_command_refuses_a_format_it_cannot_write(seglab_cli):
    outcome = seglab_cli("preview", "output=image.txt")
    assert outcome.status == 1 and ".png" in outcome.output


def test_an_overlay_mixes_class_colours_and_stripes_what_is_ignored():
    labels = LabelScheme("custom", ("a", "b"), ((200, 0, 0), (0, 0, 100)))
    mask = np.uint8([[0], [1], [255]]).repeat(3, axis=0).repeat(8, axis=1)
    drawn = overlay(np.full((9, 8, 3), 100, np.uint8), mask, labels)
    assert drawn[1:5, 0].tolist() == [[150, 50, 50], [200, 0, 0], [0, 0, 100], [50, 50, 100]]
    assert len(np.unique(drawn[6:])) == 2


def test_names_that_look_like_broken_maths_are_drawn_as_text():
    name = r"$\nothing^$"
    labels = LabelScheme("custom", (name, "b"))
    figure = panel_figure([[np.zeros((4, 4, 3), np.uint8)]], [[name]], labels, [0, 1], [name])
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_title() == name


@pytest.mark.filterwarnings("error")
def test_letters_that_every_font_lacks_draw_without_complaint():
    labels = LabelScheme("custom", ("Straße", "\U000e0200\U000e0201"))
    figure = panel_figure([[np.zeros((4, 4, 3), np.uint8)]], [["caf\udce9"]], labels, [0, 1])
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.legends[0].get_texts()][:2] == ["Straße", "1: ??"]


@pytest.mark.filterwarnings("error")
def test_letters_that_the_default_font_lacks_come_from_another_font():
    name = "\N{HIRAGANA LETTER NO}"  # One of Matplotlib's own STIX fonts has it.
    figure = panel_figure([[np.zeros((4, 4, 3), np.uint8)]], [[name]])
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_title() == name
