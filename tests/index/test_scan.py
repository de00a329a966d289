"""The scan decodes each file once, notices every change, and does not depend on its cache."""

import hashlib
import multiprocessing
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from seglab.datasets.folder import Pairs
from seglab.index import scan
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import LabelStatistics
from seglab.index.metadata_cache import MetadataCache
from seglab.io import codecs
from seglab.io.cache import Cache
from seglab.sources.images import Blob
from seglab.splits.splits import Splits


@pytest.fixture
def indexed(album, tmp_path):
    """Index the album, as a new process would: from a new listing, with the same disk cache."""

    def index(cache="cache", **options):
        time.sleep(0.03)  # The stamp of a file that is newer than this is not trusted.
        dataset = Pairs(**{"root": album.root, "classes": 3, **options})
        found = DatasetIndex(dataset.open("train"), MetadataCache(Cache(dir=tmp_path / cache)))
        assert len(found.records.samples) == len(found.source)
        return found

    return index


@pytest.fixture
def work(monkeypatch):
    """A function that returns the files opened and the number decoded since its last call."""
    opened, decoded, read, decode = [], [], Blob.read, codecs.decode
    monkeypatch.setattr(Blob, "read", lambda path: opened.append(path) or read(path))
    monkeypatch.setattr(codecs, "decode", lambda *given: decoded.append(1) or decode(*given))

    def done():
        result = sorted("/".join(Path(path).parts[-2:]) for path in opened), len(decoded)
        opened.clear(), decoded.clear()
        return result

    return done


def pair(*stems):
    return [f"{kind}/{stem}.png" for kind in ("images", "masks") for stem in stems]


def test_each_file_is_read_once_and_adding_one_scans_one(album, indexed, work):
    album.pairs("abc")
    indexed()
    assert work() == (pair(*"abc"), 6)
    indexed()
    assert work() == ([], 0)
    album.pair("aa")
    grown = indexed()
    assert work() == (pair("aa"), 2)
    assert grown.records.to_bytes() == indexed("empty cache").records.to_bytes()


def test_other_classes_and_pixel_options_need_no_scan(album, indexed, work):
    album.pairs("abc")
    background, foreground, _ = LabelStatistics(indexed()).class_counts
    work()
    other = indexed(label_map={0: 2}, pixel_type="uint8", pixel_range=(0, 99))
    assert LabelStatistics(other).class_counts == [0, foreground, background]
    assert work() == ([], 0)


@pytest.mark.parametrize(("folder", "column"), [("images", "file"), ("masks", "labels")])
def test_a_change_that_keeps_a_files_size_and_time_is_noticed(album, indexed, work, folder, column):
    album.pairs("abcdef")
    file = album.root / folder / "c.png"
    image = Image.open(file).copy()
    image.save(file, compress_level=0)
    before, state = indexed(), file.stat()
    image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(file, compress_level=0)
    os.utime(file, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert file.stat().st_size == state.st_size
    work()
    changed = before.refreshed().hashes[column] != before.hashes[column]
    assert changed.tolist() == [stem == "c" for stem in "abcdef"]
    assert work() == (pair("c"), 2)


def test_a_moved_dataset_is_read_again_but_not_decoded(album, indexed, work, tmp_path):
    album.pairs("abc")
    expected = indexed().records.to_bytes()
    shutil.copytree(album.root, tmp_path / "moved")
    work()
    assert indexed(root=tmp_path / "moved").records.to_bytes() == expected
    assert work() == (pair(*"abc"), 0)


def test_a_damaged_or_unwritable_cache_changes_nothing(album, indexed, tmp_path):
    def everything():
        index = indexed()
        return index.records.to_bytes(), [s.to_bytes() for s in index.signatures(np.arange(3))]

    album.pairs("abc")
    expected = everything()
    (file,) = tmp_path.glob("cache/index/*/index.sqlite")
    file.write_bytes(b"damaged" * 1000)
    assert everything() == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("in the way")
    assert everything() == expected


def test_only_an_unreadable_sample_is_tried_again(album, indexed, work):
    album.pairs("abc")
    (album.root / "images/b.png").write_bytes(b"no image")
    indexed()
    work()
    index = indexed()
    assert work()[0] == pair("b")
    assert index.faulty.tolist() == [False, True, False]
    assert index.classes[1] == index.classes[0]
    assert [fault.kind for fault in index.faults(1)] == ["unreadable"]


def test_processes_give_the_records_of_threads(album, indexed, monkeypatch):
    album.pairs(range(20))
    expected = indexed().records.to_bytes()
    monkeypatch.setattr(scan, "MIN_SAMPLES_FOR_PROCESSES", 2)
    with scan.scan_workers(2):
        assert indexed("other").records.to_bytes() == expected


@pytest.mark.parametrize("fewest_for_processes", [2, 1000])
def test_an_interrupted_scan_stops_its_workers_and_keeps_its_work(
    album, indexed, work, monkeypatch, fewest_for_processes
):
    def interrupt(bar, done):
        if done > 10:
            raise KeyboardInterrupt

    album.pairs(range(20))
    before = set(threading.enumerate()), set(multiprocessing.active_children())
    with monkeypatch.context() as patch, scan.scan_workers(2):
        patch.setattr(scan, "MIN_SAMPLES_FOR_PROCESSES", fewest_for_processes)
        patch.setattr(scan, "SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(scan.ProgressBar, "update", interrupt)
        with pytest.raises(KeyboardInterrupt) as _kept:  # A notebook keeps the traceback too.
            indexed()
    assert set(threading.enumerate()) <= before[0]
    assert set(multiprocessing.active_children()) <= before[1]
    work()
    indexed()
    assert work()[1] == 2 * 10


def test_new_splits_of_one_dataset_object_see_a_changed_file(album):
    def first_mask_hash():
        splits = Splits(dataset)
        return splits.index(splits.stored("train")[0]).hashes["labels"][0]

    album.pairs("abc")
    dataset = Pairs(root=album.root, classes=3)
    before = first_mask_hash()
    album.pair("a", mask=np.full((48, 64), 2))
    assert first_mask_hash() != before


def test_only_the_samples_that_an_option_affects_are_scanned_again(album, indexed, work):
    album.pairs("ac")
    album.pair(
        "b", Image.fromarray(np.array(album.image().convert("L"), np.uint16)), np.eye(48, 64)
    )
    records = indexed(channels=3).records
    assert work() == (sorted(pair(*"abcb")), 8)
    assert records.samples["channels"].tolist() == [3, 3, 3]
    assert records.moments["sample"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_hashes_are_those_that_checkpoints_store(album, indexed, channels):
    def sha(*parts):
        return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], "little")

    grey = album.image().convert("L")
    album.pair("a", grey)
    index, pixels = indexed(channels=channels), np.dstack([grey] * channels)
    files = [sha((album.root / name).read_bytes()) for name in pair("a")]
    assert list(index.hashes[0]) == files
    assert index.names[0] == sha(b"images/a.png")
    assert index.image_hashes["pixels"][0] == sha(repr(pixels.shape).encode(), pixels.tobytes())


def test_a_masks_nodata_value_is_a_class_if_the_scheme_has_it(album, indexed):
    album.pairs("a")
    (album.root / "masks/a.png").unlink()
    mask = np.arange(48 * 64, dtype=np.uint8).reshape(48, 64) % 4
    tifffile.imwrite(album.root / "masks/a.tif", mask, extratags=[(42113, "s", 0, "3")])
    for classes in (3, 4):
        index = indexed(classes=classes, nodata="auto")
        assert LabelStatistics(index).class_counts == [768] * classes
        assert not index.faulty.any()


def test_sources_of_one_listing_share_a_scan_without_any_cache(album, work, tmp_path):
    album.pairs("abc")
    (tmp_path / "cache").write_text("in the way")
    cache, source = MetadataCache(Cache(dir=tmp_path / "cache")), Pairs(root=album.root, classes=3)
    first = source.open("train")
    decoder = replace(first.reading.decoder, pixel_type="uint8")
    for each in (first, first.read_with(replace(first.reading, decoder=decoder))):
        assert DatasetIndex(each, cache).sizes.tolist() == [[48, 64]] * 3
    assert work() == (pair(*"abc"), 6)
