"""The benchmarks still run. Nothing is timed here."""

import pytest


@pytest.fixture(autouse=True)
def importable(monkeypatch, request, tmp_path):
    monkeypatch.syspath_prepend(request.config.rootpath)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["imagenet", "randaug"])
def test_seglab_delivers_a_workloads_batch(album, name):
    from benchmarks import contestants, timing, workloads

    files = [album.save(f"train/{n % 2}/{n}.jpg") for n in range(4)]
    work = workloads.Workload(name, workloads.Files(album.root, files, [], [0, 1] * 2), (1, 1, 1))
    data = contestants.data_module(work, None, "hardware.num_workers=0")
    images, labels = next(contestants.stream(data))
    timing.check_batch(work, images, labels)
    assert len(data.source("train")) == 4


@pytest.mark.parametrize("ready", [True, False])
def test_a_run_takes_turns_with_the_bare_loop(album, ready):
    from benchmarks import bare, commands

    words = [*album.pairs("abcd"), *commands.SMALL_MODEL, "+model.width=2", "batch_size=2"]
    pairs = bare.training(*words, "auto=false", "hardware=cpu", ready=ready)
    assert len(pairs) == bare.TURNS
