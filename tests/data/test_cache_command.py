"""`seglab cache`."""

import shutil
import tempfile

import pytest

import seglab
from seglab.data.worker_cache import default_root, local_copy

DEMO = ["dataset.train_samples=4", "dataset.val_samples=1", "dataset.size=[16,32]", "batch_size=2"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGLAB_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "cache"


def content(folder):
    return {path for path in folder.rglob("*") if path.is_file() and "lock" not in path.name}


def test_an_empty_cache_says_so_and_stays_absent(seglab_cli, cache):
    assert "Nothing is cached" in seglab_cli("cache").output
    assert seglab_cli("cache", "clear").status == 0
    assert not cache.exists()


def test_it_lists_every_kind_and_clears_one_row_or_all(seglab_cli, cache, shop):
    list(shop.pairs().train_dataloader())
    seglab.datamodule(*DEMO).fingerprint()
    copy = local_copy(shop.root, default_root(), max_usage=1)
    rows = [line.split() for line in seglab_cli("cache").output.splitlines()[1:5]]
    assert [row[1] for row in rows] == ["decoded", "demo", "index", "copy"]
    assert rows[0][2:] == [str(shop.root), "(train)", "8", "131.1", "kB"]
    assert "Cleared 131.1 kB" in seglab_cli("cache", "clear", rows[0][0]).output
    assert (shop.entries(), copy.exists()) == ([], True)
    seglab_cli("cache", "clear")
    assert content(cache) == content(default_root()) == set()


def test_it_removes_only_what_seglab_wrote(seglab_cli, cache, shop, tmp_path):
    list(shop.pairs().train_dataloader())
    demo = seglab.datamodule(*DEMO).dataset.folder()
    subfolder = shop.entries()[0].parent
    lookalike = cache / "decoded" / ("0" * 16)
    places = [cache, subfolder, subfolder.parent, lookalike, demo / "gtFine", cache / "demo/mine"]
    for place in places:
        place.mkdir(exist_ok=True)
        (place / "notes.txt").write_text("mine")
    with (demo / "seglab-files.txt").open("a") as manifest:
        manifest.write("../mine/notes.txt\n")
    elsewhere = shutil.copytree(subfolder.parent, tmp_path / "elsewhere")
    (cache / "decoded" / ("1" * 16)).symlink_to(elsewhere)
    before = content(elsewhere)
    kept = content(shutil.copytree(demo, cache / "datasets/copy of the demo"))
    assert seglab_cli("cache", "clear").status == 0
    assert content(cache) == {place / "notes.txt" for place in places} | kept
    assert content(elsewhere) == before
    assert len(seglab.datamodule(*DEMO).source("train")) == 4


@pytest.mark.parametrize("spelling", ["--dir={}", "cache.dir={}"])
def test_another_folder_can_be_named(seglab_cli, shop, spelling):
    list(shop.pairs().train_dataloader())
    assert "Cleared" in seglab_cli("cache", "clear", spelling.format(shop.cache)).output
    assert content(shop.cache) == set()


def test_an_unknown_id_clears_nothing(seglab_cli, cache, shop):
    list(shop.pairs().train_dataloader())
    outcome = seglab_cli("cache", "clear", "camvid")
    assert (outcome.status, len(shop.entries())) == (1, 8)
    assert "has the id 'camvid'" in outcome.output


def test_a_demo_run_outlives_the_clearing_of_its_own_files(seglab_cli, cache, snapshot):
    data = seglab.datamodule(*DEMO, "hardware.num_workers=0")
    expected = snapshot(data.stream(0, 2))
    seglab_cli("cache", "clear")
    assert snapshot(data.stream(0, 2)) == expected
    shutil.rmtree(cache)
    assert snapshot(data.stream(0, 2)) == expected
