"""Rasters that are read by window. The limit is lowered, so that small files count as large."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import seglab
from seglab.core.errors import DataError
from seglab.core.sample import Box, Sample
from seglab.data.sampling import Shard
from seglab.inference.windows import prepare_lazily
from seglab.io import tiffs
from seglab.sources import images, raster
from seglab.sources.decoder import Decoder
from seglab.sources.images import Blob
from seglab.transforms.builtin.normalising import ToTensor
from seglab.transforms.builtin.resizing import Rescale
from seglab.transforms.pipeline import Pipeline, Scoring
from seglab.transforms.step import SampleSpec

RANDOM = np.random.default_rng(0)
SIZE = (100, 140)
LARGE = "dataset.window_above=5000"
LAYOUTS = [
    {},
    {"byteorder": ">", "bigtiff": True},
    {"tile": (16, 32), "compression": "zlib", "predictor": True},
    {"rowsperstrip": 7, "compression": "lzw"},
    {"tile": (32, 16), "planarconfig": "separate"},
    {"planarconfig": "separate"},
]


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(images, "LARGE_PIXELS", 5000)
    monkeypatch.setattr(images, "LARGEST_HELD", 5000)
    monkeypatch.setattr(raster, "ROWS_AT_ONCE", 24)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_part_of_a_raster_is_that_part_of_its_array(scenes, lowered, layout):
    values = RANDOM.integers(0, 65536, (*SIZE, 5), np.uint16)
    planes = np.moveaxis(values, 2, 0) if "planarconfig" in layout else values
    blob = Blob.read(scenes.write("a.tif", planes, **layout))
    unread = Decoder().decode(blob, 5, lazily=True).levels
    assert blob.on_disk and not isinstance(unread, np.ndarray)
    for _ in range(10):
        top, left = RANDOM.integers(SIZE).tolist()
        box = Box(top, left, *RANDOM.integers(1, [101 - top, 141 - left]).tolist())
        assert np.array_equal(Decoder().image(blob.cut(box), 5), values[box.slices])
        key = np.s_[top :: RANDOM.integers(1, 40), left::3]
        assert np.array_equal(unread[key], values[key])
    for key in (
        np.s_[:],
        np.s_[3, 4],
        np.s_[::-1],
        np.s_[:, :, 1],
        np.s_[..., :3],
        np.array([70, 2]),
    ):
        assert np.array_equal(unread[key], values[key])


def test_a_window_reads_only_the_tiles_under_it(scenes):
    values = RANDOM.integers(0, 256, (*SIZE, 1), np.uint8)
    path = scenes.write("a.tif", values, tile=(16, 16), compression="zlib")
    path.write_bytes(path.read_bytes()[:-400])
    assert np.array_equal(
        Decoder().image(Blob.read(path).cut(Box(3, 3, 9, 9)), 1), values[3:12, 3:12]
    )
    with pytest.raises(DataError, match=r"a\.tif"):
        Decoder().image(Blob.read(path), 1)


@pytest.mark.parametrize("mask_type", ["tif", "png"])
def test_an_epoch_covers_the_area_and_keeps_masks_aligned(scenes, mask_type):
    for number, size in enumerate([SIZE, (32, 32)]):
        y, x = np.indices(size)
        scenes.write(f"images/{number}.tif", np.uint8(np.dstack([y, x, y * 0 + number])))
        (scenes.root / "masks").mkdir(exist_ok=True)
        Image.fromarray(np.uint8((y + x) % 2)).save(scenes.root / f"masks/{number}.{mask_type}")
    plain = [f"transforms.train.{step}=null" for step in ("random_scale", "color_jitter_with_prob")]
    plain.append("transforms.train.random_crop.foreground_share=0")
    data = scenes.data(LARGE, "dataset.val_fraction=0", "batch_size=1", "cache=auto", *plain)
    assert data.batches_per_epoch == 4 * 5 + 1
    seen = np.zeros((2, *SIZE), bool)
    for batch in data.stream(0, data.batches_per_epoch):
        y, x, number = data.pipelines.train.to_image(batch["image"][0].permute(1, 2, 0).numpy()).T
        assert np.array_equal(batch["mask"][0].T, (y + x) % 2)
        seen[number, y, x] = True
    data.close()
    assert seen[0].mean() > 0.85
    assert seen[1, :32, :32].all()


@pytest.mark.parametrize("fixed", [(), (("scale", Rescale(0.7)),)])
def test_a_window_fills_the_crop_at_whatever_scale_is_drawn(scenes, fixed):
    scenes.fill(lambda v: np.uint8(v * 255), size=SIZE, count=3)
    data = scenes.data(LARGE, "batch_size=8", "loader.balance_classes=true")
    train = data.pipelines.train
    data.pipelines = replace(
        data.pipelines, train=replace(train, transforms=(*fixed, *train.transforms))
    )
    assert data.batches_per_epoch == (3 if fixed else 5)
    assert all((batch["mask"] != 255).all() for batch in data.stream(0, 6))
    data.close()


@pytest.mark.parametrize("factor", [0.13, 0.5, 0.71, 1.6])
def test_a_raster_is_rescaled_in_strips_as_an_array_is_whole(lowered, factor):
    values = RANDOM.integers(0, 65536, (*SIZE, 2), np.uint16)
    sample = Sample("a", values, np.zeros(SIZE, np.uint8))
    steps = ("scale", Rescale(factor)), ("to_tensor", ToTensor())
    pipeline = Pipeline(steps, SampleSpec(2), Scoring())
    expected, (prepared, unread) = pipeline(sample), prepare_lazily(sample, pipeline)
    assert (prepared.placement, prepared.truth.shape) == (expected.placement, SIZE)
    assert np.abs(unread.read()[0].permute(1, 2, 0).numpy() - expected.image).max() < 1e-3


@pytest.mark.parametrize("cache", ["off", "auto"])
def test_a_png_mask_gives_the_batches_of_a_tiff_mask(scenes, lowered, monkeypatch, cache):
    values = RANDOM.random((*SIZE, 5), np.float32)
    values[20:60, 30:90] = np.nan
    scenes.write("images/a.tif", values, tile=(16, 16))
    (scenes.root / "masks").mkdir()
    read, windows, masks = tiffs.read, [], []
    monkeypatch.setattr(tiffs, "read", lambda *given: windows.append(given[2]) or read(*given))
    monkeypatch.setattr("seglab.data.reader.has_reliable_stamp", lambda _: True)
    for suffix in ("tif", "png"):
        file = scenes.root / f"masks/a.{suffix}"
        Image.fromarray(np.uint8(values[..., 0] > 0.5)).save(file)
        data = scenes.data(LARGE, "dataset.val_fraction=0", f"cache={cache}", "auto=false")
        masks.append(np.stack([batch["mask"].numpy().copy() for batch in data.stream(0, 3)]))
        data.close()
        file.unlink()
    assert np.array_equal(*masks) and 255 in masks[0]
    assert windows and None not in windows


@pytest.mark.parametrize(("limit", "by_window"), [(42_000, False), (41_999, True)])
def test_a_shrunk_raster_with_a_png_mask_is_held_if_it_fits(scenes, monkeypatch, limit, by_window):
    monkeypatch.setattr("seglab.data.coverage.MAX_VALUES_SHRUNK", limit)
    scenes.write("images/a.tif", np.zeros((*SIZE, 3), np.uint8))
    (scenes.root / "masks").mkdir()
    Image.new("L", SIZE[::-1]).save(scenes.root / "masks/a.png")
    data = scenes.data(LARGE, "dataset.val_fraction=0", "transforms.scale=0.5", "cache=auto")
    assert data.coverage.by_window.tolist() == [by_window]
    assert all((batch["mask"] == 0).any() for batch in data.stream(0, 2))
    data.close()


def test_a_png_mask_of_another_size_than_its_raster_is_refused(scenes):
    scenes.write("images/a.tif", np.zeros((*SIZE, 3), np.uint8))
    (scenes.root / "masks").mkdir()
    Image.new("L", (150, 100)).save(scenes.root / "masks/a.png")
    with pytest.raises(DataError, match="is 150x100, but"):
        list(scenes.data(LARGE, "dataset.val_fraction=0").stream(0, 1))


def test_a_pipeline_that_resizes_takes_each_image_once(scenes):
    scenes.fill(lambda v: np.uint8(v * 255), size=SIZE, count=3)
    assert scenes.data(LARGE, "transforms=cerebras").training_plan(Shard()).samples == 2


def test_commands_give_the_same_by_window_as_whole(scenes, monkeypatch):
    def convert(values):
        values[:9, :30] = np.nan
        return np.float32(values)

    scenes.fill(convert, 2, SIZE, count=3, tile=(16, 16))
    given = "dataset.pixel_range=[0,1]", "tiling=windows"
    whole = seglab.check(*scenes.overrides, given[0]).splits["val"]
    with monkeypatch.context() as patch:
        for module, name in ((images, "LARGE_PIXELS"), (images, "LARGEST_HELD")):
            patch.setattr(module, name, 5000)
        patch.setattr(raster, "ROWS_AT_ONCE", 24)
        read, windows = tiffs.read, []
        patch.setattr(tiffs, "read", lambda *given: windows.append(given[2]) or read(*given))
        run = scenes.train(LARGE, *given, "steps=5", "cache=auto")
        scores = [run.metrics, seglab.evaluate(run.folder).metrics]
        figures = seglab.check(*scenes.overrides, given[0]).splits["val"]
        result = seglab.load(run.folder)(file := scenes.root / "images/val/0.tif")
        overlay = result.overlay()
    assert windows and None not in windows
    assert figures.class_counts == whole.class_counts
    assert figures.std == pytest.approx(whole.std, abs=1e-5)
    expected = seglab.load(run.folder)(tifffile.imread(file))
    assert (result.mask != expected.mask).mean() < 1e-3
    assert np.abs(np.asarray(overlay, int) - np.asarray(expected.overlay())).mean() < 1
    miou = seglab.evaluate(run.folder).metrics["miou"]
    assert [each["miou"] for each in scores] == pytest.approx([miou] * 2, abs=1e-3)


def test_a_rank_without_a_large_image_gets_a_small_padding_sample(scenes):
    scenes.fill(lambda v: np.uint8(v * 255), size=SIZE, count=3)
    loaders = (scenes.data(LARGE).eval_loader("val", Shard(n, 2), fill=True) for n in range(2))
    (own,), (filler,) = (loader.indexed() for loader in loaders)
    assert (own["index"].item(), filler["index"].item()) == (0, -1)
    assert own["image"].shape == (1, 3, *SIZE) != filler["image"].shape
