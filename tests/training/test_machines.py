"""What a run makes of its machine: SLURM's variables, drivers, Apple's GPU and host names."""

import os
import socket
import threading

import pytest
import torch
import torch.distributed as dist

from seglab.core.errors import ConfigError, SeglabError
from seglab.core.parallel import available_cores, available_memory
from seglab.training.distributed.environment import DistributedEnvironment, launched_environment
from seglab.training.distributed.ranks import check_reachable
from seglab.training.hardware import Hardware


@pytest.fixture
def slurm(monkeypatch):
    def set_variables(**values):
        for name, value in {"JOB_ID": 7, "NTASKS": 4, "PROCID": 0, **values}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def test_a_batch_script_without_srun_starts_its_own_ranks(slurm):
    slurm()
    assert launched_environment(Hardware()) == DistributedEnvironment()
    assert launched_environment(Hardware(devices=4)) is None
    slurm(STEP_NUM_TASKS=4)
    with pytest.raises(ConfigError, match="launcher started 4 processes"):
        launched_environment(Hardware(devices=2))


def test_a_task_uses_the_gpu_that_it_sees(slurm):
    slurm(STEP_NUM_TASKS=4, PROCID=3, GPUS_ON_NODE=4)
    environment = launched_environment(Hardware())
    assert environment.own_gpu
    assert [environment.gpu(visible) for visible in (1, 4, 8)] == [0, 3, 3]
    slurm(STEP_NUM_TASKS=4, GPUS_ON_NODE=2)
    assert not launched_environment(Hardware()).own_gpu


@pytest.mark.parametrize(
    ("bound_to", "allocated", "workers"), [(8, 32, 7), (32, 32, 7), (128, 32, 7), (32, "", 7)]
)
def test_a_task_gets_its_share_of_the_cores_once(slurm, monkeypatch, bound_to, allocated, workers):
    slurm(CPUS_ON_NODE=allocated)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to), raising=False)
    if available_cores() < 8:
        pytest.skip("This container's quota is lower.")
    assert Hardware(accelerator="gpu", devices=4).workers == workers


def test_a_jobs_memory_is_the_limit(slurm):
    slurm(MEM_PER_CPU=100, CPUS_ON_NODE=2)
    assert available_memory() == 200 * 2**20


@pytest.mark.skipif(torch.cuda.is_available(), reason="The driver here works.")
def test_a_gpu_that_torch_cannot_use_is_explained(train, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 470.82'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for hardware, status in (("auto", 0), ("gpu", 1)):
        output = train(f"hardware={hardware}", "steps=1", status=status)
        assert "cannot use the Tesla V100" in output
        assert "the driver is 470.82" in output
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "V100" not in train("hardware=auto", "steps=1")


def test_apples_gpu_is_taken_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for accelerator in ("auto", "gpu"):
        hardware = Hardware(accelerator=accelerator)
        hardware.check_present()
        assert (hardware.device.type, hardware.compute_dtype) == ("mps", torch.float32)
        assert hardware.prepare(torch.nn.Conv2d(3, 4, 3)).weight.is_contiguous()
    assert Hardware(accelerator="cpu").device.type == "cpu"
    assert Hardware(devices=2).device.type != "mps"


@pytest.mark.parametrize("shared", [True, False])
def test_batch_norm_is_shared_between_gpus_unless_switched_off(shared):
    hardware = Hardware(accelerator="gpu", devices=2, sync_batchnorm=shared)
    model = hardware.prepare(torch.nn.Sequential(torch.nn.BatchNorm2d(2)))
    assert isinstance(model[0], torch.nn.SyncBatchNorm) == shared


@pytest.mark.parametrize(("address", "refusals"), [("127.0.1.1", 2), ("192.0.2.1", 0)])
def test_a_host_name_on_loopback_is_named_on_every_machine(monkeypatch, address, refusals):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    store, errors = dist.HashStore(), []

    def meet(rank):
        try:
            check_reachable(store, DistributedEnvironment(rank=rank, count=2))
        except SeglabError as error:
            errors.append(str(error))

    machines = [threading.Thread(target=meet, args=[n], name=f"node{n}") for n in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        for machine in machines:
            act(machine)
    assert len(errors) == refusals
    assert all("node0 resolves to 127.0.1.1" in e and "GLOO_SOCKET_IFNAME" in e for e in errors)
