"""Worker processes, and the memory that they share with the caller."""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import psutil
import pytest
import torch

from seglab.data import shared_memory, workers
from seglab.data.sampling import Shard
from seglab.training import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared batches need Linux")

TWO = "hardware.num_workers=2"
FORK = multiprocessing.get_context("fork")


def children():
    return {process.pid for process in multiprocessing.active_children()}


def in_child(job, daemon=False):
    """The result of `job` in a forked process."""
    receive, send = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: send.send(job()), daemon=daemon)
    process.start()
    send.close()
    result = receive.recv()
    process.join()
    return result


def test_draws_differ_by_sample_and_epoch_and_not_by_worker_count(shop, snapshot):
    dataset = shop.write_numbered(train=8)
    for number in range(1, 8):
        (shop.root / f"train/{number:02}/a.png").write_bytes(
            (shop.root / "train/00/a.png").read_bytes()
        )
    images = torch.cat([batch["image"] for batch in shop.module(*dataset, TWO).stream(0, 8)])
    assert len(images.unique(dim=0)) == 16
    runs = [shop.module(*dataset, f"hardware.num_workers={count}") for count in (0, 1, 3)]
    assert snapshot(runs[0].stream(0, 8)) == snapshot(runs[1].stream(0, 8))
    assert snapshot(runs[0].stream(0, 8)) == snapshot(runs[2].stream(0, 8))


def test_batches_that_are_kept_are_never_overwritten(shop, snapshot):
    data = shop.pairs(TWO)
    expected = snapshot(data.stream(0, 40))
    kept = list(data.stream(0, 40))
    snapshot(data.stream(40, 60))
    data.close()
    gc.collect()
    assert snapshot(kept) == expected


@pytest.mark.parametrize(
    "view",
    [
        lambda batch: batch["image"][1, :, 5:9],
        lambda batch: batch["image"].detach().numpy()[0, 0],
        lambda batch: torch.from_dlpack(batch["mask"]).view(-1)[100:],
    ],
)
def test_a_view_alone_keeps_its_memory(shop, view):
    held = [(v := view(batch), np.array(v.tolist())) for batch in shop.pairs(TWO).stream(0, 30)]
    assert all(np.array_equal(kept.tolist(), copy) for kept, copy in held)
    del v


def test_memory_is_reused_even_after_passes_that_were_broken_off(shop):
    data = shop.pairs(TWO)
    addresses = {next(iter(data.stream(0, 50)))["image"].data_ptr() for _ in range(20)}
    addresses |= {batch["image"].data_ptr() for batch in data.stream(0, 60)}
    assert len(addresses) <= 2 * (2 + shared_memory.HELD_BY_CALLER)


def test_a_forked_child_cannot_free_a_batch_that_its_parent_holds(shop, snapshot):
    data = shop.pairs("hardware.num_workers=1")
    held = [next(iter(data.stream(0, 1)))]
    before = snapshot(held)
    in_child(held.clear)
    snapshot(data.stream(1, 9))
    assert snapshot(held) == before


def test_passes_may_overlap(shop, snapshot):
    data = shop.pairs(TWO)
    pairs = list(zip(data.stream(0, 6), data.stream(6, 12), strict=True))
    assert snapshot([*(a for a, _ in pairs), *(b for _, b in pairs)]) == snapshot(
        data.stream(0, 12)
    )


def test_batches_take_nothing_from_dev_shm(shop, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    batch = next(iter(shop.pairs(TWO).stream(0, 9)))
    address = batch["image"].data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            assert "memfd:seglab" in line
            return
    pytest.fail("the batch is in no mapping")


def test_with_too_little_shared_memory_batches_go_by_pipe(shop, snapshot, monkeypatch):
    data = shop.pairs(TWO)
    expected = snapshot(data.stream(0, 12))
    data.close()
    monkeypatch.setattr(shared_memory, "SPAN", 256 << 10)
    assert snapshot(data.stream(0, 12)) == expected


def test_with_no_shared_memory_at_all_batches_go_by_pipe(shop, snapshot):
    data = shop.pairs(TWO, "cache=off")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return snapshot(data.stream(0, 6)), len(shared_memory._buffers)

    arenas = len(shared_memory._buffers)
    batches, arenas_in_child = in_child(limited)
    assert arenas_in_child <= arenas
    assert batches == snapshot(data.stream(0, 6))


def test_workers_that_are_spawned_give_the_same_batches(shop, snapshot, monkeypatch, tmp_path):
    """They do so from a script with no `if __name__` guard, which they must not run again."""
    (file := tmp_path / "script.py").write_text("raise SystemExit('The script ran again.')")
    (script := ModuleType("__main__")).__file__ = str(file)
    monkeypatch.setitem(sys.modules, "__main__", script)
    data = shop.pairs("hardware.num_workers=1")
    expected = snapshot(data.stream(0, 6))
    data.close()
    monkeypatch.setattr(workers, "FORKS", False)
    assert snapshot(data.stream(0, 6)) == expected


def test_by_default_only_as_many_workers_start_as_fit_the_memory(shop, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 4 * 200 * 48 * 64)
    monkeypatch.setattr(hardware.Hardware, "cores", 64)
    monkeypatch.setattr(workers, "FORKED_WORKER_BYTES", 0)
    data, before = shop.pairs("hardware=cpu", "hardware.num_workers=null"), children()
    # Each worker holds three batches, at 20 bytes a pixel, and may use 200 bytes a pixel.
    next(iter(data.val_dataloader()))
    assert len(children() - before) == 3
    next(iter(data.train_dataloader()))
    assert len(children() - before) == 3 + 1


def test_fewer_workers_are_spawned_than_forked_unless_the_user_asks(monkeypatch):
    plenty = workers.Workers(count=16, memory=1e12)
    assert plenty.fitted(10**6).count == 16
    monkeypatch.setattr(workers, "FORKS", False)
    assert plenty.fitted(10**6).count == 4
    assert workers.Workers(count=16).fitted(10**12).count == 16


def test_a_process_that_may_have_no_children_loads_by_itself(shop, snapshot):
    data = shop.pairs(TWO)
    assert in_child(lambda: snapshot(data.stream(0, 3)), daemon=True) == snapshot(data.stream(0, 3))


@pytest.mark.parametrize("persistent", [True, False])
def test_workers_stay_between_passes_if_asked_and_end_on_close(shop, persistent):
    before = children()
    data = shop.pairs(TWO, f"hardware.persistent_workers={persistent}")
    list(data.train_dataloader())
    started = children() - before
    list(data.train_dataloader())
    assert children() - before == started
    assert len(started) == 2 * persistent
    data.close()
    assert children() <= before


def test_the_fast_loader_gives_the_same_passes(shop, snapshot):
    dataset = shop.write_pairs()

    def passes(*overrides):
        data = shop.module(*dataset, *overrides)
        loader = data.train_dataloader()
        whole = [
            snapshot(loader),
            snapshot(loader),
            snapshot([next(iter(loader))]),
            snapshot(loader),
        ]
        data.close()
        return [*whole, snapshot(loader)]

    assert passes(TWO, "loader.use_fast_dataloader=true") == passes()


def test_workers_outlast_signals_meant_for_the_run(shop):
    before = children()
    batches = iter(shop.pairs(TWO).stream(0, 20))
    next(batches)

    def signal_all(pids=children() - before):  # noqa: B008
        for pid in pids:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                os.kill(pid, number)

    in_child(signal_all)
    time.sleep(0.05)
    assert len(list(batches)) == 19


def test_workers_die_with_their_parent(shop):
    data = shop.pairs(TWO)
    receive, send = FORK.Pipe(duplex=False)

    def load_and_wait():
        next(iter(data.stream(0, 100)))
        send.send(children())
        time.sleep(60)

    parent = FORK.Process(target=load_and_wait)
    parent.start()
    orphans = [psutil.Process(pid) for pid in receive.recv()]
    parent.kill()
    parent.join()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, orphans)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(orphans) == 2
    assert not any(map(alive, orphans))


def test_a_long_list_leaves_workers_no_objects_to_copy(shop):
    """Touching an object's reference count is what makes a forked worker copy its page."""
    dataset = [*shop.write_numbered(train=2, val=2), "dataset.train=l.txt", "dataset.val=l.txt"]
    dataset += ["dataset.keep_copies=true"]

    def objects_kept(lines):
        rows = (f"train/0{n % 2}/a.png {n % 2}\n" for n in range(lines))
        (shop.root / "l.txt").write_text("".join(rows))
        data = shop.module(*dataset, "hardware.num_workers=1")
        before = sys.getallocatedblocks()
        loader = data.train_dataloader()
        assert (len(loader), len(next(iter(loader))["label"])) == (lines // 2, 2)
        return sys.getallocatedblocks() - before

    objects_kept(10)
    gc.collect()
    assert objects_kept(12_000) < 5_000


def test_one_record_file_is_shared_out_over_ranks_and_workers(shop):
    records = Path(__file__).parents[1] / "golden/tf_parser/records.tfrecord"
    shop.root.mkdir()
    content = records.read_bytes()
    first = content[: 16 + int.from_bytes(content[:8], "little")]
    (shop.root / "five.tfrecord").write_bytes(first * 5)
    splits = ["dataset.train=five.tfrecord", "dataset.val=five.tfrecord"]
    splits += ["dataset.keep_copies=true"]
    data = shop.module("dataset=tfrecord", *splits, "dataset.classes=19", "transforms.size=16", TWO)
    shards = [Shard(rank, 2) for rank in range(2)]
    scored = [[int(b["index"]) for b in data.eval_loader("val", shard)] for shard in shards]
    assert scored == [[0, 2, 4], [1, 3]]
    assert [data.training_plan(shard).batches_per_epoch for shard in shards] == [2, 2]
    assert [len(list(data.stream(0, 2, shard))) for shard in shards] == [2, 2]
