"""The decoded cache never changes a batch, whatever happens to it."""

import errno
import multiprocessing
import os
import resource
import shutil
import time
from collections import namedtuple

import numpy as np
import pytest

import seglab
from seglab.core.sample import Sample
from seglab.io import cache, sample_files
from seglab.io.cache import Cache
from seglab.sources.decoder import Decoder

FORK = multiprocessing.get_context("fork")
ENTRY = 16384


@pytest.fixture
def decoded(monkeypatch):
    """The names of the images that this process decodes from now on."""
    names, decode = [], Decoder.decode

    def counted(self, blob, *options):
        names.append(blob.name)
        return decode(self, blob, *options)

    monkeypatch.setattr(Decoder, "decode", counted)
    return names


@pytest.fixture
def check(shop, snapshot):
    """Assert that an epoch through the cache equals one read from the files."""

    def agree(*overrides, data=None):
        data = data or shop.module(*overrides)
        expected = snapshot(shop.module(*overrides, cached=False).stream(0, 4))
        assert snapshot(data.stream(0, 4)) == expected
        return data

    return agree


def size_on_disk(shop):
    return sum(file.stat().st_blocks * 512 for file in shop.entries())


@pytest.mark.parametrize("pipelines", ["scale_crop", "cerebras", "garden", "randaug"])
def test_batches_are_identical_with_the_cache_off_filling_and_full(shop, snapshot, pipelines):
    options = [*shop.write_pairs(train=12), f"transforms={pipelines}", "transforms.size=[32,40]"]

    def run(*overrides):
        data = shop.module(*options, *overrides)
        return snapshot([*data.stream(0, 8), *data.val_dataloader()])

    expected = run("cache=off")
    assert not shop.entries()
    assert run("hardware.num_workers=2") == expected
    assert len(shop.entries()) == 15
    assert run() == expected


def test_a_later_run_with_other_augmentations_decodes_nothing(shop, decoded, caplog):
    caplog.set_level("INFO", "seglab")
    dataset = shop.write_pairs()
    list(shop.module(*dataset).stream(0, 8))
    assert len(decoded) == 8
    assert f"cached in {shop.cache}" in caplog.text
    list(shop.module(*dataset, "transforms=randaug", "seed=3").stream(0, 8))
    assert len(decoded) == 8


@pytest.mark.parametrize("huge", [False, True])
def test_the_first_batch_waits_for_no_index_if_copies_are_kept_or_train_is_huge(
    shop, decoded, monkeypatch, huge
):
    monkeypatch.setattr("seglab.index.dataset_index.MAX_COMPARED", 19 if huge else 20)
    pixels = ["channels=3", "exact_channels=false", "pixel_type=uint8", "pixel_range=null"]
    options = [*shop.write_numbered(train=20), *(f"dataset.{option}" for option in pixels)]
    data = seglab.datamodule(
        *shop.overrides(*options, "auto=false", f"dataset.keep_copies={not huge}")
    )
    next(iter(data.train_dataloader()))
    assert len(decoded) == data.batch_size
    assert not (shop.cache / "index").exists()


@pytest.mark.parametrize("may_map", [True, False])
def test_an_entry_holds_every_part_of_a_sample_read_only(tmp_path, monkeypatch, may_map):
    rng = np.random.default_rng(0)
    mask = rng.integers(0, 999, (601, 333), np.uint16)
    image, depth = (
        rng.integers(0, 256, (601, 333, 3), "u1")[:, ::-1],
        rng.random((601, 333, 1), "f4"),
    )
    sample = Sample(
        "a/é", image, mask, 7, {"depth": depth}, 65535, image_info=np.eye(4, 2, dtype="f4")
    )
    monkeypatch.setattr(sample_files, "_is_local", lambda _: may_map)
    store = sample_files.SampleStore(Cache(dir=tmp_path), "key", "title")
    assert store.put(b"k" * 16, sample, b"s" * 16)
    found = store.get(b"k" * 16, b"s" * 16)
    np.testing.assert_equal(vars(found), vars(sample))
    assert (found.mask.dtype, found.image.flags.writeable) == (np.uint16, False)


def test_a_file_changed_in_mid_run_is_not_served_stale_even_at_the_same_size_and_time(shop, check):
    dataset = shop.write_pairs()
    (shop.root / "images/train/00.png").unlink()
    file = shop.save("images/train/00.bmp", np.zeros((48, 64, 3), np.uint8))
    shop.wait_for_stamps()
    data, before = check(*dataset), file.stat()
    shop.save("images/train/00.bmp", np.full((48, 64, 3), 200, np.uint8))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    shop.save("masks/train/01.png", np.ones((48, 64), np.uint8))
    shop.wait_for_stamps()
    assert file.stat().st_size == before.st_size
    check(*dataset, data=data)
    assert len(shop.entries()) == 8


def test_changed_labels_and_transforms_are_not_served_stale(shop, check):
    options = [*shop.write_pairs(), "transforms=cerebras"]
    check(*options)
    check(*options, "dataset.label_map={0:2,1:1,2:0}")
    check(*options, "transforms.size=[24,32]")
    check(*options, "transforms.size=[24,32]", "transforms.train.resize.interpolation=bilinear")


def test_an_edited_list_is_not_served_stale(shop, check):
    options = [*shop.write_numbered(), "dataset.train=list.txt", "dataset.val=list.txt"]
    options.append("dataset.keep_copies=true")
    for shift in range(2):
        rows = (f"train/{n:02}/a.png {(n + shift) % 8}\n" for n in range(8))
        (shop.root / "list.txt").write_text("".join(rows))
        check(*options)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(32) + content[32:],
        lambda content: content[:4096] + bytes(4096) + content[8192:],
    ],
    ids=["empty", "cut short", "never finished", "page lost"],
)
def test_damaged_entries_are_made_again(shop, check, damage):
    dataset = shop.write_pairs()
    check(*dataset)
    whole = [file.read_bytes() for file in shop.entries()]
    for file in shop.entries():
        file.write_bytes(damage(file.read_bytes()))
    check(*dataset)
    assert [file.read_bytes() for file in shop.entries()] == whole


def test_a_run_killed_while_writing_leaves_nothing_wrong(shop, check):
    dataset = shop.write_pairs()

    def die_halfway(file, content):
        file.seek(sample_files.HEADER.size)
        file.write(content[sample_files.HEADER.size : 5000])
        file.flush()
        os.kill(os.getpid(), 9)

    def run():
        sample_files._write = die_halfway
        list(shop.module(*dataset).stream(0, 4))

    victim = FORK.Process(target=run)
    victim.start()
    victim.join()
    assert (victim.exitcode, len(shop.entries())) == (-9, 1)
    check(*dataset)
    assert len(shop.entries()) == 8


def test_jobs_that_fill_it_at_once_stay_right_and_within_the_limit(shop, snapshot):
    options = shop.write_pairs(train=40)
    expected = snapshot(shop.module(*options, cached=False).stream(0, 40))
    shop.module(*options).fingerprint()  # Writes the dataset index, which shares the limit.
    data = shop.module(*options, shop.limit(25.5 * ENTRY), "hardware.num_workers=2")

    def job():
        assert snapshot(data.stream(0, 40)) == expected

    jobs = [FORK.Process(target=job) for _ in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert [each.exitcode for each in jobs] == [0, 0, 0]
    assert size_on_disk(shop) == 25 * ENTRY


def test_deleting_it_in_mid_run_changes_nothing_and_it_fills_again(shop, snapshot):
    dataset = shop.write_pairs()
    batches = []
    for number, batch in enumerate(shop.module(*dataset, "hardware.num_workers=2").stream(0, 40)):
        batches.append(batch)
        if number < 20:
            shutil.rmtree(shop.cache, ignore_errors=True)
    assert snapshot(batches) == snapshot(shop.module(*dataset, cached=False).stream(0, 40))
    assert shop.entries()


def test_a_folder_that_cannot_be_written_is_reported_and_passed_over(shop, check, caplog):
    caplog.set_level("INFO", "seglab")
    dataset = shop.write_pairs()
    shop.cache.write_text("a file, where the folder should be")
    check(*dataset)
    assert "Cannot add to the decoded cache" in caplog.text


def test_a_disk_that_refuses_writes_leaves_no_entry(shop, check):
    dataset = shop.write_pairs()

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        check(*dataset)

    process = FORK.Process(target=run)
    process.start()
    process.join()
    assert (process.exitcode, shop.entries()) == (0, [])


def test_it_never_fills_a_disk_past_four_fifths(shop, check, monkeypatch, caplog):
    def small_disk(folder):
        used = 77 * ENTRY + size_on_disk(shop)
        return namedtuple("Usage", "total used free")(100 * ENTRY, used, 100 * ENTRY - used)

    caplog.set_level("INFO", "seglab")
    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    check(*shop.write_pairs())
    assert len(shop.entries()) == 3
    assert caplog.text.count("The rest is read from the files") == 1


def test_at_a_quota_it_gives_half_back_and_stays_there(shop, check, monkeypatch):
    def under_a_quota(file, content, write=sample_files._write):
        if len(shop.entries()) > 6:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write(file, content)

    monkeypatch.setattr(cache, "MIN_BYTES_FREED", 0)
    monkeypatch.setattr(sample_files, "_write", under_a_quota)
    overrides = shop.write_pairs()
    for _ in range(2):
        check(*overrides)
        assert len(shop.entries()) == 3


def test_only_samples_that_are_idle_make_room_for_others(shop, check):
    def sizes():
        return [
            entry.size() for entry in Cache(dir=shop.cache).entries() if entry.kind == "decoded"
        ]

    def make_idle():
        os.utime(first.folder / "about.json", (0, time.time() - 2 * 3600))

    options = shop.write_pairs()
    check(*options)
    (first,) = (entry for entry in Cache(dir=shop.cache).entries() if entry.kind == "decoded")
    options += ["dataset.classes=4", shop.limit(4.5 * ENTRY)]
    check(*options)
    assert sizes() == [8 * ENTRY, 4 * ENTRY]
    make_idle()
    check(*options)
    assert sizes() == [4 * ENTRY, 8 * ENTRY]


def test_other_users_cannot_read_it(shop):
    list(shop.pairs().stream(0, 1))
    assert (shop.cache / "decoded").stat().st_mode & 0o077 == 0
