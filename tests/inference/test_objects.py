"""`predict objects=true`, against scipy's labelling of the whole mask."""

import csv
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy import ndimage

import seglab
from seglab.core.errors import ConfigError
from seglab.inference import objects


def table(name):
    return list(csv.DictReader(Path("out", name).read_text("utf-8").splitlines()))


def scene():
    """A U that is taller than a window, two squares that touch at a corner, and a speck."""
    mask = np.zeros((40, 50), np.uint8)
    mask[2:30, 3:20] = 1
    mask[2:25, 6:17] = 0
    mask[10:14, 30:34] = mask[14:18, 34:38] = mask[35, 40:42] = 1
    return mask


@pytest.mark.parametrize("seed", range(12))
def test_objects_that_cross_strips_are_those_of_the_whole_mask(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size, share = rng.integers(1, 60, 2), rng.choice([0, 0.1, 0.4, 0.5, 1])
    mask = np.where(rng.random(size) < share, 300, rng.integers(2, size=size)).astype(np.uint16)
    monkeypatch.setattr(objects, "PIXELS_IN_A_STRIP", int(rng.integers(1, 400)))
    numbered, expected = ndimage.label(mask == 300, np.ones((3, 3)))[0], []
    for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), start=1):
        ys, xs = np.nonzero(numbered == number)
        box = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
        expected.append([len(xs), xs.mean(), ys.mean(), *box])
    assert sorted(objects.measure_objects(mask, 300).tolist()) == sorted(expected)


def test_a_large_mask_is_measured_in_less_memory_than_it_takes(monkeypatch):
    monkeypatch.setattr(objects, "PIXELS_IN_A_STRIP", 2**16)
    mask = np.zeros((2000, 2000), np.uint8)
    mask[:, ::100] = 1
    objects.measure_objects(mask[:1], 1)  # This imports what it needs.
    tracemalloc.start()
    found, peak = objects.measure_objects(mask, 1), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[:, 0].tolist() == [2000] * 20 and peak < mask.nbytes / 2


def test_each_object_has_a_row_and_each_image_a_count(seglab_cli, brightest_channel):
    Path("in").mkdir()
    for name, mask in {"a.png": scene(), "empty.png": 0 * scene()}.items():
        Image.fromarray(brightest_channel.image_of(mask)).save(f"in/{name}")
    words = f"checkpoint={brightest_channel.checkpoint}", "input=in", "output=out", "objects=true"
    options = "min_area=3", "pixel_size=0.5", "tiling=windows", "tiling.size=16"
    assert "Found 2 objects" in seglab_cli("predict", *words, *options).output
    tall, squares = table("objects.csv")
    assert (tall["object"], tall["pixels"], tall["bbox_height"]) == ("1", "223", "28")
    assert ",".join(squares.values()) == "a.png,leaf,2,32,8.0,33.5,13.5,30,10,8,8"
    counts = [",".join(row.values()) for row in table("counts.csv")]
    assert counts == ["a.png,leaf,2", "a.png,spot,0", "empty.png,leaf,0", "empty.png,spot,0"]


def test_objects_are_measured_in_earlier_masks_and_never_left_stale(brightest_channel, monkeypatch):
    monkeypatch.chdir(brightest_channel.folder({"a.png": scene(), "b.png": scene()}))
    for words in (["input=in/a.png"], ["input=in/a.png", "objects=true"]):
        seglab.predict(brightest_channel.checkpoint, "output=out", *words)
    assert [row["area"] for row in table("objects.csv")] == ["223.0", "32.0", "2.0"]
    seglab.predict(brightest_channel.checkpoint, "output=out", "input=in")
    assert not Path("out/objects.csv").exists()


@pytest.mark.parametrize(("crs", "side"), [("EPSG:32633", 10), ("EPSG:4326", 0.01)])
def test_a_geotiff_gives_its_own_pixel_size(brightest_channel, tmp_path, monkeypatch, crs, side):
    monkeypatch.chdir(tmp_path)
    place = rasterio.Affine(side, 0, 400_000 if side > 1 else 10, 0, -side, 60)
    with rasterio.open("a.tif", "w", "GTiff", 50, 40, 3, crs, place, "uint8") as raster:
        raster.write(brightest_channel.image_of(scene()).transpose(2, 0, 1))
    seglab.predict(brightest_channel.checkpoint, "input=a.tif", "output=out", "objects=true")
    areas = [float(row["area"]) for row in table("objects.csv")]
    assert sum(areas) == pytest.approx(float(table("areas.csv")[1]["area_m2"]), rel=1e-4)
    assert side != 10 or areas == [22_300, 3200, 200]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pixel_size=2", "Add objects=true"),
        ("min_area=2", "Add objects=true"),
        ("objects=true pixel_size=0", "pixel_size"),
        ("objects=true format=cityscapes", "class numbers"),
    ],
)
def test_options_that_cannot_apply_are_refused(brightest_channel, words, message):
    with pytest.raises(ConfigError, match=message):
        seglab.predict(brightest_channel.checkpoint, "input=in", *words.split())
