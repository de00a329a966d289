"""Training stops on data that would spoil its result, and only on that."""

import logging
import shlex

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.core.errors import DataError
from seglab.inspection.faults import precheck

RED, BLACK = (200, 0, 0), (0, 0, 0)


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        ((0, 255), ["dataset.classes=3"], "dataset.label_map={255:1}"),
        ((0, 255), ["dataset.classes=2", "dataset.ignore_label=255"], "dataset.label_map={255:1}"),
        ((0, 1), ["dataset.classes=2", "dataset.zero_is_unlabelled=true"], "would be ignored"),
        ((255,), ["dataset.classes=3"], "only 255, which is ignored"),
        ((0, 5, 19), ["dataset.classes=19"], "unknown label 19"),
        ((1, 2, 3), ["dataset.classes=3"], "dataset.zero_is_unlabelled=true"),
        ((BLACK, RED), ["dataset.classes=2"], "dataset.colours={class0:"),
        ((BLACK, RED, (1, 2, 3)), ["dataset.colours=[[0,0,0],[200,0,0]]"], "(1, 2, 3) on"),
    ],
)
def test_wrong_labels_stop_training_and_the_fix_is_printed(folder, stored, overrides, message):
    folder.fill(folder.bands(*stored))
    with pytest.raises(DataError) as raised:
        folder.precheck(*overrides)
    assert message in str(raised.value)


def test_masks_from_two_tools_stop_training(folder):
    folder.fill(folder.bands(0, 1))
    folder.add("train/white", folder.bands(0, 255))
    with pytest.raises(DataError, match=r"white\.png(.|\n)*label_map=\{255:1\}"):
        folder.precheck("dataset.classes=2")


@pytest.mark.parametrize("void", [(), (255,)])
def test_train_ids_in_label_id_files_stop_training(folder, void):
    for split in ("train", "val"):
        folder.add_street(split, 0, folder.bands(0, 0, 1, 2, 8, 13, *void))
    with pytest.raises(DataError, match="train ids"):
        precheck(seglab.datamodule(*folder.streets(), "auto=false"))


def test_a_fault_in_val_stops_training_before_it_starts(folder):
    folder.fill(folder.bands(0, 1, 2))
    folder.add("val/small", folder.bands(0, 1, 2)[:10])
    with pytest.raises(DataError, match=r"small\.png: is 64x10"):
        folder.precheck("dataset.classes=3")


def test_one_faulty_file_among_many_stops_training(folder):
    for number in range(300):
        folder.add(f"train/{number}", folder.bands(0, 1, 2 + (number == 123))[:4], folder.image(4))
    folder.add("val/0", folder.bands(0))
    with pytest.raises(DataError, match=r"123\.png: unknown label 3"):
        folder.precheck("dataset.classes=3")


def test_an_unpaired_image_stops_training(folder):
    folder.fill(folder.bands(0, 1, 2))
    folder.save("images/train/orphan.png", folder.image())
    with pytest.raises(DataError, match=r"orphan\.png"):
        folder.precheck("dataset.classes=3")


def test_an_unreadable_file_stops_training_unless_it_is_skipped(folder):
    folder.fill(folder.bands(0, 1, 2))
    (folder.root / "images/train/1.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"train/1\.png"):
        folder.precheck("dataset.classes=3")
    folder.precheck("dataset.classes=3", "dataset.skip_unreadable=true")


def test_a_rare_class_beside_ignored_pixels_is_sound(folder):
    for number in range(40):
        mask = folder.bands(0, 255, 2 if number == 17 else 0)
        folder.add(f"train/{number}", mask[:4], folder.image(4))
    folder.add("val/0", folder.bands(0))
    folder.precheck("dataset.classes=3")
    folder.add("train/17", folder.bands(0, 255))
    with pytest.raises(DataError, match="would be ignored"):
        folder.precheck("dataset.classes=3")


@pytest.mark.parametrize(
    ("stored", "override"),
    [
        ((0, 255), "dataset.classes=2"),
        ((0, 1, 255), "dataset.classes=2"),
        ((0, 3), "dataset.classes=21"),
        ((0, 40, 255), "dataset.matting=true"),
    ],
)
def test_sound_data_passes_in_silence(folder, caplog, stored, override):
    folder.fill(folder.bands(*stored))
    folder.precheck(override)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_validating_on_training_files_is_an_error(folder):
    folder.fill(folder.bands(0, 1, 2))
    (folder.root / "all.txt").write_text("images/train/0.png masks/train/0.png\n")
    with pytest.raises(DataError, match="is the same image as"):
        folder.precheck("dataset.classes=3", "dataset.train=all.txt", "dataset.val=all.txt")


def test_the_train_command_stops_before_its_first_step(folder, seglab_cli, tmp_path):
    folder.fill(folder.bands(0, 255))
    outcome = seglab_cli("train", *folder.overrides("dataset.classes=3", "model.pretrained=false"))
    assert outcome.status == 1
    assert "'dataset.label_map={255:1}'" in outcome.output
    assert "Traceback" not in outcome.output
    assert not list(tmp_path.rglob("*.ckpt"))


def with_palette(indices, *colours):
    mask = Image.fromarray(indices)
    mask.putpalette([level for colour in colours for level in colour])
    return mask


def test_palettes_that_number_the_same_colours_differently_stop_training(folder, only_finding):
    folder.fill(with_palette(folder.bands(0, 1), BLACK, RED))
    folder.add("val/1", with_palette(folder.bands(1, 0), RED, BLACK))
    with pytest.raises(DataError, match=r"val/1\.png: stores \(.*\) as ., but .*train/"):
        folder.precheck("dataset.classes=2")
    finding = only_finding(folder.check(classes=2), "error", "palettes disagree")
    override = shlex.split(finding.fix.splitlines()[0])[-1]
    mended = seglab.datamodule(
        *folder.overrides("dataset.classes=2", "auto=false", override)
    ).source("val")
    assert np.array_equal(mended.mask(0), mended.mask(1))


def test_palettes_may_differ_in_their_colours_and_their_filler(folder):
    folder.fill(with_palette(folder.bands(0, 1, 2), BLACK, RED, BLACK))
    folder.add("val/1", with_palette(folder.bands(0, 1, 2), (9, 9, 9), BLACK, BLACK))
    folder.precheck("dataset.classes=3")


def test_a_train_split_of_one_class_is_pointed_out(folder, caplog):
    folder.fill(folder.bands(0))
    folder.precheck("dataset.classes=[soil,weed]")
    assert "Every label in train is 'soil'" in caplog.text
