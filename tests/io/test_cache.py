"""The cache root: its version rule, its limit over all kinds of entry, and what it keeps."""

import importlib
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from seglab.core.errors import DataError
from seglab.core.sample import Sample
from seglab.index.metadata_cache import MetadataCache
from seglab.io import cache as cache_module
from seglab.io import cache_keys
from seglab.io.cache import ABOUT, BLOCK, MANIFEST, Cache
from seglab.io.cache_keys import code_version, digest_of
from seglab.io.sample_files import SampleStore

FORK = multiprocessing.get_context("fork")


def limited(folder, blocks):
    return Cache(dir=folder, max_gb=(blocks * BLOCK + 1) / 1e9)


def generate(cache, name, blocks=4):
    entry = cache.entry("demo", name, name)
    return cache.generate(
        entry, lambda folder: (folder / "data").write_bytes(bytes(blocks * BLOCK))
    )


def grow(cache, blocks):
    with cache.updating(cache.entry("index", "", "index"), "table") as folder:
        (folder / "table").write_bytes(bytes(blocks * BLOCK))


def add_samples(cache, name, count):
    store, sample = SampleStore(cache, name, name), Sample("", np.zeros((8, 8, 3), np.uint8))
    for key in map(digest_of, range(count)):
        store.put(key, sample, stamp=key)


def let_two_hours_pass(cache):
    for entry in cache.entries():
        os.utime(entry.folder / ABOUT, (0, entry.last_used() - 7200))


def in_finished_process(work, *arguments):
    process = FORK.Process(target=work, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def blocks_by_title(cache):
    return {entry.title: entry.size() // BLOCK for entry in cache.entries()}


def test_generation_happens_once_and_a_failure_leaves_nothing(tmp_path):
    cache, attempts = Cache(dir=tmp_path), []
    entry = cache.entry("demo", "x", "x")

    def write(folder):
        attempts.append(folder)
        (folder / f"file{len(attempts)}").touch()
        if len(attempts) == 1:
            raise OSError(28, "No space left on device")

    with pytest.raises(DataError, match=r"No space left.*SEGLAB_CACHE_DIR"):
        cache.generate(entry, write)
    assert not cache.entries()
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: cache.generate(entry, write), range(4)))
    assert {path.name for path in folder.iterdir()} == {"file2", ABOUT, MANIFEST}


def test_the_least_recently_used_entry_of_any_kind_is_evicted(tmp_path):
    cache = limited(tmp_path, 14)
    for job, what in ((generate, "reused"), (grow, 4), (generate, "newer"), (generate, "reused")):
        job(cache, what)
        let_two_hours_pass(cache)
    generate(cache, "newest")
    assert blocks_by_title(cache) == {"newer": 4, "reused": 4, "newest": 4}


def test_decoded_samples_are_evicted_only_as_far_as_needed(tmp_path):
    cache = limited(tmp_path, 20)
    add_samples(cache, "samples", 30)
    assert blocks_by_title(cache) == {"samples": 20}
    let_two_hours_pass(cache)
    grow(cache, 3)
    assert blocks_by_title(cache) == {"samples": 16, "index": 3}


def test_an_entry_is_kept_for_an_hour_after_its_last_use(tmp_path):
    cache = limited(tmp_path, 9)
    generate(cache, "theirs", 6)
    generate(cache, "mine")
    add_samples(cache, "samples", 5)
    assert blocks_by_title(cache) == {"theirs": 6, "mine": 4}
    let_two_hours_pass(cache)
    generate(cache, "mine")
    grow(cache, 1)
    assert blocks_by_title(cache) == {"mine": 4, "index": 1}


def test_a_long_runs_samples_never_evict_what_it_started_with(tmp_path, monkeypatch):
    cache = limited(tmp_path, 4)
    grow(cache, 4)
    store, later = SampleStore(cache, "", "samples"), time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert not store.put(bytes(16), Sample("", np.zeros(1)), bytes(16))
    assert blocks_by_title(cache) == {"index": 4}


def test_a_nearly_full_disk_evicts_only_decoded_samples(tmp_path, monkeypatch):
    cache = Cache(dir=tmp_path)
    generate(cache, "unpacked")
    add_samples(cache, "old", 3)
    let_two_hours_pass(cache)
    monkeypatch.setattr(cache_module, "free_bytes", lambda folder: -(10**9))
    add_samples(cache, "new", 3)
    assert blocks_by_title(cache) == {"unpacked": 4}


@pytest.mark.parametrize("afterwards", ["clear", "generate"])
def test_what_a_killed_generation_leaves_is_counted_and_removed(tmp_path, afterwards):
    cache = Cache(dir=tmp_path)
    entry = cache.entry("demo", "x", "x")

    def write_and_die(folder):
        (folder / "half").write_bytes(bytes(BLOCK))
        os._exit(0)

    in_finished_process(cache.generate, entry, write_and_die)
    assert blocks_by_title(cache) == {"x": 1}
    if afterwards == "clear":
        cache.clear(entry)
    else:
        assert (generate(cache, "x") / "data").exists()
    assert not list(tmp_path.rglob("half"))


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_jobs_keeps_the_limit_and_the_users_files(tmp_path, seed):
    rng, cache, notes = random.Random(seed), limited(tmp_path, 20), set()
    for _ in range(12):
        name, blocks = str(rng.randrange(5)), rng.randint(1, 12)
        jobs = [(generate, cache, name), (add_samples, cache, name), (grow, cache)]
        job, *arguments = rng.choice(jobs)
        job(*arguments, blocks)
        let_two_hours_pass(cache)
        assert all(note.exists() for note in notes)
        notes.add(note := rng.choice(cache.entries()).folder / "notes.txt")
        note.write_text("mine")
        files = [file for name in ("data", "table", "*.sample") for file in tmp_path.rglob(name)]
        assert sum(file.stat().st_size for file in files) <= cache.limit
    for entry in cache.entries():
        cache.clear(entry)
    left = {file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".lock"}
    assert left == notes


def test_it_lists_and_clears_what_an_earlier_release_left(tmp_path, seglab_cli):
    files = {
        "contents/memory.sqlite": "hashes",
        f"decoded/{'a' * 16}/about.json": json.dumps({"title": "pets"}),
        f"decoded/{'a' * 16}/00/{'b' * 30}.sample": "pixels",
        "decoded/seglab-usage": "4096",
        "records/train-0123/records": "examples",
        "records/train-0123/seglab-files.txt": "records\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    rows = seglab_cli("cache", f"--dir={tmp_path}").output.splitlines()[1:4]
    assert [row.split()[1] for row in rows] == ["contents", "decoded", "records"]
    seglab_cli("cache", "clear", f"--dir={tmp_path}")
    assert not [name for name in files if (tmp_path / name).exists()]


@pytest.mark.parametrize("edited", ["io/codecs.py", "sources/decoder.py", "index/masks.py"])
def test_the_index_is_rebuilt_after_a_change_to_the_decoder(tmp_path, monkeypatch, edited):
    (file := tmp_path / "seglab" / edited).parent.mkdir(parents=True)
    shutil.copy(Path(cache_keys.__file__).parents[1] / edited, file)
    (tmp_path / "seglab/io").mkdir(exist_ok=True)
    monkeypatch.setattr(cache_keys, "__file__", str(tmp_path / "seglab/io/cache_keys.py"))
    monkeypatch.setattr(cache_keys, "_seglab_version", cache_keys._seglab_version.__wrapped__)
    cache = Cache(dir=tmp_path / "cache")
    MetadataCache(cache).put_many({b"image": b"black"})
    assert MetadataCache(cache).get_many([b"image"])
    file.write_text(file.read_text() + "# A fix.\n")
    assert not MetadataCache(cache).get_many([b"image"])


def test_the_index_of_many_datasets_keeps_to_the_limit_and_drops_the_oldest(tmp_path):
    cache, keys = limited(tmp_path, 40), [b"dataset %d" % number for number in range(30)]
    for key in keys:
        (index := MetadataCache(cache)).put_many({key: bytes(4 * BLOCK)})
        assert sum(blocks_by_title(cache).values()) <= 45
    kept = index.get_many(keys)
    assert len(kept) > 3 and set(kept) == set(keys[-len(kept) :])


def test_the_version_follows_a_users_class_its_base_and_its_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = {
        "own_reader": "from own_base import Base\nclass Reader(Base): pass\n",
        "own_base": "from own_parser import parse\nclass Base: pass\n",
        "own_parser": "def parse(): pass\n",
    }

    def version(edited=None):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source + "# edited\n" * (name == edited))
            os.utime(tmp_path / f"{name}.py", (1, 1))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return code_version(importlib.import_module("own_reader").Reader)

    assert version() == version()
    assert len({code_version(), version(), *map(version, sources)}) == 5


def test_code_edited_after_its_import_does_not_take_the_new_codes_version(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file = tmp_path / "edited_reader.py"
    file.write_text("class Reader: level = 1")
    module = importlib.import_module("edited_reader")
    versions = {code_version(module.Reader)}
    file.write_text("class Reader: level = 20")
    os.utime(file, (0, time.time() - 0.001))
    versions.add(code_version(module.Reader))
    versions.add(code_version(importlib.reload(module).Reader))
    os.utime(file, (1, 1))  # As a later process finds it.
    versions.add(code_version(module.Reader))
    assert len(versions) == 4
