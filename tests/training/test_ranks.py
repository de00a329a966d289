"""Several processes over loopback: seglab's own, two torchrun nodes, and SLURM's."""

import io
import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
SEVERAL_COMMANDS = Path(__file__).parent / "own" / "several_commands.py"
RESUMABLE = ["batch_size=4", "accumulate=2", "optimizer.ema_decay=0.9"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def batches_seen(folder):
    """For each training batch, the sorted sums of its images over all ranks."""
    batches = {}
    for trace in folder.glob("rank*"):
        for number, image in map(str.split, trace.read_text().splitlines()):
            batches.setdefault(int(number), []).append(image)
    return {number: sorted(images) for number, images in batches.items()}


@pytest.fixture
def assert_scored_as_by_one_process(seglab_cli, tmp_path):
    def check(run):
        checkpoint = run.folder / "checkpoints" / "best.ckpt"
        outcome = seglab_cli("evaluate", f"checkpoint={checkpoint}", "output=alone", "trust=true")
        assert outcome.status == 0, outcome.output
        alone = json.loads((tmp_path / "alone" / "metrics.json").read_text())
        for key in ("miou", "per_class", "samples", "pixel_accuracy"):
            assert run.json()[key] == alone[key]

    return check


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, tiny, launch):
    """The folder and the two outputs of several runs under one torchrun, to share its start-up."""
    folder = tmp_path_factory.mktemp("torchrun")
    jobs = [
        ({"TINY_TRACE": str(folder)}, tiny(*RESUMABLE, "name=unbroken", "hardware.nodes=2")),
        ({"TINY_ACCIDENT": "1:train:5:SIGTERM"}, tiny(*RESUMABLE, "name=broken")),
        ({}, tiny(*RESUMABLE, "name=broken")),
        ({"TINY_ACCIDENT": "1:train:3:error"}, tiny(*RESUMABLE, "name=failing")),
        ({}, tiny(*RESUMABLE, "name=unbroken", "seed=1")),
        ({}, tiny("batch_size=4", "name=lone", "dataset.val_samples=1")),
    ]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    nodes = [
        launch(*torchrun, f"--node-rank={node}", SEVERAL_COMMANDS, cwd=folder, **LOOPBACK)
        for node in range(2)
    ]
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    return folder, outputs


@pytest.mark.slow
def test_two_nodes_see_the_batches_of_one_process(two_nodes, train, tmp_path, monkeypatch):
    monkeypatch.setenv("TINY_TRACE", str(tmp_path))
    train(*RESUMABLE)
    assert batches_seen(two_nodes[0]) == batches_seen(tmp_path)
    assert len(batches_seen(tmp_path)) == 16


@pytest.mark.parametrize(("name", "samples"), [("unbroken", 3), ("lone", 1)])
@pytest.mark.slow
def test_uneven_and_empty_shards_score_as_one_process_does(
    two_nodes, left, assert_scored_as_by_one_process, name, samples
):
    assert left(name, two_nodes[0]).json()["samples"] == samples
    assert_scored_as_by_one_process(left(name, two_nodes[0]))


@pytest.mark.slow
def test_a_signal_to_one_node_stops_both_and_they_continue_exactly(two_nodes, left):
    folder, outputs = two_nodes
    assert all("saved at step 3 of 8" in output for output in outputs)
    left("broken", folder).assert_same_as(left("unbroken", folder))


@pytest.mark.slow
def test_each_node_stops_with_the_error_of_the_other(two_nodes):
    leader, follower = two_nodes[1]
    assert "Rank 1 failed: ArithmeticError: the model gave up" in leader
    assert "Rank 0 failed" in follower
    assert "seed: was 0, now 1" in follower
    assert [output.count("Status 1\n") for output in (leader, follower)] == [2, 2]
    assert "mIoU" not in follower


def write_records(path, count, seed):
    def field(number, payload):
        length, size = len(payload), b""
        while length > 127:
            size, length = size + bytes([length & 127 | 128]), length >> 7
        return bytes([number << 3 | 2]) + size + bytes([length]) + payload

    def png_feature(key, pixels):
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        return field(1, field(1, key) + field(2, field(1, field(1, png.getvalue()))))

    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        for _ in range(count):
            image = rng.integers(0, 256, (16, 16, 3), np.uint8)
            mask = (image[..., 0] > 127).astype(np.uint8)
            features = png_feature(b"image/encoded", image)
            features += png_feature(b"image/segmentation/class/encoded", mask)
            RecordWriter(file).write(field(1, features))


@pytest.mark.slow
def test_one_record_file_on_two_devices_with_workers(
    train, left, tmp_path, monkeypatch, assert_scored_as_by_one_process
):
    write_records(tmp_path / "five.tfrecord", 5, seed=0)
    write_records(tmp_path / "other.tfrecord", 5, seed=1)
    data = ["dataset=tfrecord", f"dataset.root={tmp_path}", "dataset.classes=2"]
    data += ["dataset.train=five.tfrecord", "dataset.val=other.tfrecord", "transforms.size=[16,16]"]
    monkeypatch.setenv("TINY_TRACE", str(tmp_path))
    data += ["+callbacks.gradients._target_=own_hardware.EveryParameterUsed"]
    output = train(*data, "hardware.devices=2", "hardware.num_workers=2", "batch_size=4", "name=a")
    assert output.count("Run folder") == 1
    assert not any(noise in output for noise in ("UserWarning", "[W", "Gloo", "rank0")), output
    assert [len(images) for images in batches_seen(tmp_path).values()] == [4] * 8
    assert left("a").json()["samples"] == 5
    assert_scored_as_by_one_process(left("a"))


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_and_is_named(train, monkeypatch):
    monkeypatch.setenv("TINY_ACCIDENT", "1:train:2:SIGKILL")
    output = train("hardware.devices=2", "batch_size=4", status=1)
    assert "Rank 1 was ended by SIGKILL" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_and_one_device_can_continue(
    train, tiny, launch, waiting, tmp_path
):
    command = ["-m", "seglab", *tiny("name=a", "batch_size=4", "steps=2000", "hardware.devices=2")]
    process = launch(*command, cwd=tmp_path, TINY_ACCIDENT="1:train:3:wait")
    cue = waiting(process)
    os.killpg(process.pid, signal.SIGINT)
    cue.unlink()
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 130, output
    assert output.count("To continue") == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", "0:train:1:SIGTERM")
        output = train("name=a", "batch_size=4", "steps=2000", status=130)
    assert "Continuing from step" in output


def slurm(rank, tasks=2):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "job",
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_NNODES": "1",
        "SLURM_NODELIST": "127.0.0.1",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    }


def test_slurm_tasks_train_one_run_together(tiny, launch, left, tmp_path):
    command, port = ["-m", "seglab", *tiny("batch_size=4")], free_port()
    tasks = [
        launch(*command, cwd=tmp_path, MASTER_PORT=port, **slurm(rank), **LOOPBACK)
        for rank in range(2)
    ]
    outputs = [task.communicate(timeout=600)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0], outputs
    (folder,) = (tmp_path / "outputs").glob("slurm-7-*")
    assert left(folder.name).checkpoint().config["hardware"]["devices"] == 2
