"""Looking at the data before a run must neither repeat the listing nor swallow what it says."""

import os
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import seglab

QUICK = ["steps=1", "model=unet", "model.pretrained=false", "batch_size=2"]


@pytest.fixture
def listings(monkeypatch):
    """How often each folder has been listed."""
    counts, scandir = Counter(), os.scandir

    def counting(folder):
        counts[str(folder)] += 1
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", counting)
    return counts


@pytest.mark.parametrize("auto", ["true", "false"])
def test_what_listing_finds_is_said_once_and_logged(seglab_cli, album, tmp_path, auto):
    words = album.pairs(f"{number}" for number in range(8))
    album.save("images/lonely.png")
    for mask in (album.root / "masks").iterdir():
        Image.fromarray(np.asarray(Image.open(mask)) * 255).save(mask)
    more = ["dataset.skip_unpaired=true", f"auto={auto}", "name=run"]
    outcome = seglab_cli("train", *words, *QUICK, *more)
    assert outcome.status == 0, outcome.output
    for text in (outcome.output, (tmp_path / "outputs/run/train.log").read_text()):
        assert text.count("Unpaired files left out: 1.") == 1
        assert text.count("255 is read as the second class") == 1
        assert text.count("Held out") == 1


@pytest.mark.parametrize("objects", ["true", "false"])
@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_measuring_the_images_lists_them_no_more_often(album, listings, kind, objects):
    for number in range(6):
        image = Image.fromarray(np.asarray(album.image())[..., 0].astype(kind))
        album.pair(f"deep/{number}", image, np.asarray(image) > 127, "tif")
    words = [*album.as_pairs(), f"dataset.objects={objects}", "auto=false"]
    measured = seglab.datamodule(*words)
    times = listings.pop(str(album.root / "images/deep"))
    keys = ("channels", "exact_channels", "pixel_type", "pixel_range")
    found = {key: getattr(measured.dataset, key) for key in keys}
    values = {key: np.array(value).tolist() for key, value in found.items()}
    told = seglab.datamodule(
        *words, *(f"dataset.{k}={'null' if v is None else v}" for k, v in values.items())
    )
    assert times == listings[str(album.root / "images/deep")]
    ours, theirs = (data.source("train")[0] for data in (measured, told))
    assert np.array_equal(ours.image, theirs.image)
    assert np.array_equal(ours.mask, theirs.mask)


def test_a_later_scan_sees_new_files(album):
    data = seglab.datamodule(*album.pairs("abcde"), "auto=false")
    album.pair("f")
    assert len(data.dataset.scan("train")[0]) == 6
