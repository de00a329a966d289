"""The loader in the roles that the runtime's own resolver hands out."""

import itertools
from dataclasses import replace

import pytest
import torch

pytest.importorskip("cerebras.pytorch")

import cerebras.pytorch.distributed as cluster
from cerebras.appliance.appliance_client import fw_user_deserialize, fw_user_serialize
from cerebras.pytorch.distributed.cluster_resolver import ApplianceWorkerClusterResolver
from cerebras.pytorch.utils.data.streamer.data_pipe import TensorNamer

import seglab
from seglab.core.errors import ConfigError, SeglabError
from seglab.training.cerebras.batches import (
    TrainingBatches,
    ValidationBatches,
    cerebras_loader,
    logits_by_row,
)


@pytest.fixture
def on_worker(monkeypatch):
    """Become one input worker, and build there the loader that the host would send."""
    monkeypatch.setattr(ApplianceWorkerClusterResolver, "_CONFIGURED", None)

    def build(kind, data, rank=0, shares=(4,), turns=1, first=0):
        loader = cerebras_loader(kind, data, first)
        sent = fw_user_serialize(loader.input_fn, recurse=True, from_usr=True)
        ApplianceWorkerClusterResolver.configure(rank, len(shares) * turns, len(shares), turns)
        cluster._set_streaming_batch_sizes([[share] for share in shares])
        return fw_user_deserialize(sent, from_usr=True)()

    return build


def joined(workers, turns, count):
    """The global batches that the systems receive, when each one's workers take turns."""
    streams = [iter(worker) for worker in workers]
    for number in range(count):
        parts = [next(stream) for stream in streams[number % turns :: turns]]
        yield {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


@pytest.mark.parametrize(("shares", "turns"), [((4,), 1), ((2, 2), 2), ((3, 1), 3)])
def test_workers_together_stream_the_batches_of_any_other_hardware(
    small_demo, on_worker, shares, turns
):
    data = seglab.datamodule(*small_demo, "batch_size=4")
    ranks = range(len(shares) * turns)
    workers = [on_worker(TrainingBatches, data, rank, shares, turns) for rank in ranks]
    for batch, expected in zip(joined(workers, turns, 7), data.stream(0, 7), strict=True):
        assert torch.equal(batch["image"], expected["image"])
        assert torch.equal(batch["mask"], expected["mask"].int())
        assert batch["mask"].dtype == torch.int32


def test_a_run_resumes_at_its_batch_on_any_cluster(small_demo, on_worker):
    data = seglab.datamodule(*small_demo, "batch_size=4")
    workers = [on_worker(TrainingBatches, data, rank, (1, 3), 2, first=5) for rank in range(4)]
    for batch, expected in zip(joined(workers, 2, 3), data.stream(5, 8), strict=True):
        assert torch.equal(batch["image"], expected["image"])


def test_duplicated_data_gives_each_system_a_whole_pass_in_its_own_order(on_worker):
    data = seglab.datamodule(
        "hardware=cerebras",
        "dataset=demo_classification",
        "dataset.train_samples=12",
        "dataset.val_samples=4",
        "batch_size=5",
        "loader.duplicate_act_worker_data=true",
    )
    passes = []
    for rank, share in enumerate((3, 2)):
        batches = itertools.islice(on_worker(TrainingBatches, data, rank, (3, 2)), 12 // share)
        passes.append(torch.cat([batch["label"] for batch in batches]).tolist())
    assert passes[0] != passes[1]
    assert sorted(passes[0]) == sorted(passes[1])
    assert sorted(passes[0]) == sorted(data.source("train")[row].label for row in range(12))


def test_validation_sends_each_image_once_and_then_fillers(small_demo, on_worker):
    data = seglab.datamodule(*small_demo, "batch_size=4", "tiling=on")
    workers = [on_worker(ValidationBatches, data, rank, (3, 1), turns=3) for rank in range(6)]
    batches = list(joined(workers, 3, 3))
    assert [batch["index"].tolist() for batch in batches] == [
        [0, 1, 2, 3],
        [4, -1, -1, -1],
        [-1] * 4,
    ]
    assert {batch["image"].shape for batch in batches} == {(4, 3, 32, 128)}
    assert set(batches[0]) == {"image", "index"}


def test_logits_follow_their_images_when_a_system_has_skipped_one():
    outputs = {"index": torch.tensor([0, -1, 2, 3]), "logits": torch.tensor([10, 99, 12, 13])}
    assert logits_by_row(outputs, {"index": torch.tensor([0, 2, 3, -1])}).tolist() == [
        10,
        12,
        13,
        99,
    ]
    with pytest.raises(SeglabError, match="different validation images"):
        logits_by_row(outputs, {"index": torch.tensor([0, 1, 2, 3])})


@pytest.mark.parametrize(
    ("half_dtype", "dtype"),
    [("bfloat16", torch.bfloat16), ("float16", torch.float16), ("cbfloat16", torch.float32)],
)
def test_images_reach_the_runtime_in_the_chosen_type(small_demo, on_worker, half_dtype, dtype):
    precision = ["hardware.mixed_precision=true", f"hardware.half_dtype={half_dtype}"]
    worker = on_worker(TrainingBatches, seglab.datamodule(*small_demo, *precision))
    assert next(iter(worker))["image"].dtype == dtype
    assert next(iter(TensorNamer(worker)))["input_image"].itemsize == dtype.itemsize


def test_a_worker_reads_from_its_copy_under_the_runtimes_cache_root(
    small_demo, on_worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(cluster, "WORKER_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(cluster, "SSD_LIMIT", 1.0)
    data = seglab.datamodule(*small_demo, "batch_size=4", "loader.worker_cache_limit=1")
    (expected,) = data.stream(0, 1)
    data.options = replace(data.options, use_worker_cache=True)
    assert torch.equal(next(iter(on_worker(TrainingBatches, data)))["image"], expected["image"])
    image = data.source("train").files(0)[0].resolve()
    assert (tmp_path / "cache" / image.relative_to("/")).read_bytes() == image.read_bytes()

    monkeypatch.setattr(cluster, "WORKER_CACHE_ROOT", str(tmp_path / "full"))
    monkeypatch.setattr(cluster, "SSD_LIMIT", 1e-12)
    with pytest.raises(SeglabError, match="has room for"):
        next(iter(on_worker(TrainingBatches, data)))


def test_a_change_of_shape_is_refused_even_in_a_simulation(small_demo):
    varying = ["transforms.train.random_crop=null", "batch_size=1"]
    batches = TrainingBatches(seglab.datamodule(*small_demo, *varying))
    with pytest.raises(ConfigError, match="one shape of batch"):
        list(itertools.islice(batches, 10))
