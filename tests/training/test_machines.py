"""What a run makes of its machine: SLURM's variables, drivers, Apple's GPU and host names."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from seglab.config.build import build
from seglab.core import parallel
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.parallel import available_cores, available_memory
from seglab.models.devices import DeterministicResizes
from seglab.training.distributed.environment import DistributedEnvironment, launched_environment
from seglab.training.distributed.ranks import check_reachable, join_ranks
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


def test_a_spawned_rank_starts_without_importing_lightning():
    script = "import sys, seglab.training.distributed.spawning; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pytorch_lightning" not in modules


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


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 2**20, "cpu.max": "50000 100000"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2**20, "a/b/cpu.max": "9 10"}),
        (
            "4:memory:/job\n2:cpu,cpuacct:/docker/hidden\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 2**20,
                "cpu,cpuacct/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/docker/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/docker/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["v2 container", "v2 parent", "v1"],
)
def test_a_cgroups_limits_hold(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(parallel, "CGROUPS", tmp_path)
    monkeypatch.setattr(parallel, "OWN_CGROUPS", tmp_path / "own")
    assert (available_memory(), available_cores()) == (2**20, 1)


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "7.0. .* an older CUDA"),
        ((6, 1), "sm_75 sm_80", "6.1. .* an older CUDA"),
        ((12, 0), "sm_60 sm_90a", "12.0. .* a newer CUDA"),
        ((6, 1), "sm_60 sm_70", None),
        ((12, 1), "sm_75 sm_120", None),
        ((12, 0), "sm_90 compute_90", None),
        ((9, 4), "gfx90a gfx942", None),
    ],
)
def test_a_gpu_that_the_wheel_has_no_kernels_for_is_refused(monkeypatch, capability, built, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla")
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    refusal = pytest.raises(ConfigError, match=f"no kernels for the Tesla, .*{advice}")
    with refusal if advice else nullcontext():
        Hardware(accelerator="gpu").check_present()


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


@pytest.mark.parametrize(
    ("instructions", "dtype"),
    [("avx512_f", torch.float32), ("avx512_bf16", torch.bfloat16), ("amx_bf16", torch.bfloat16)],
)
def test_automatic_mixed_precision_follows_the_cpus_instructions(monkeypatch, instructions, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True}, raising=False)
    hardware = build({"_target_": "seglab.parts.Hardware", "mixed_precision": "auto"}, "hardware")
    hardware = replace(hardware, accelerator="cpu")
    assert (hardware.compute_dtype, hardware.image_dtype) == (dtype, torch.float32)


def test_batch_norm_gets_contiguous_input_on_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    norm, seen = deepcopy(Hardware().prepare(torch.nn.BatchNorm2d(3))), []
    norm.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].is_contiguous()))
    norm(torch.rand(2, 5, 5, 3).permute(0, 3, 1, 2))
    assert seen == [True]


@pytest.mark.parametrize("size", [(3, 11), (9, 2), 7])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bicubic", "antialias": True},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
    ],
)
def test_deterministic_resizes_give_torchs_values_and_gradients(size, options):
    maps = torch.rand(2, 3, 7, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = torch.nn.functional.interpolate(maps, size, **options)
    with DeterministicResizes():
        found = torch.nn.functional.interpolate(maps, size, **options)
    assert "Upsample" not in found.grad_fn.name()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((x**2).sum(), maps) for x in (found, expected))
    )


def test_steps_are_timed_as_they_will_run_and_validation_without_benchmarking(train, monkeypatch):
    seen, cudnn, forward = set(), torch.backends.cudnn, torch.nn.Dropout.forward

    def watched(module, features):
        seen.add((module.training, cudnn.benchmark))
        return forward(module, features)

    monkeypatch.setattr(torch.nn.Dropout, "forward", watched)
    monkeypatch.setattr(cudnn, "benchmark", False)
    train("steps=null", "minutes=0.001", "+trainer.benchmark=true")
    assert seen == {(True, True), (False, False)}
    assert not cudnn.benchmark


@pytest.mark.parametrize("shared", [True, False])
def test_batch_norm_is_shared_between_gpus_unless_switched_off(shared):
    hardware = Hardware(accelerator="gpu", devices=2, sync_batchnorm=shared)
    model = hardware.prepare(torch.nn.Sequential(torch.nn.BatchNorm2d(2)))
    assert isinstance(model[0], torch.nn.SyncBatchNorm) == shared


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_torch_has_no_nccl(tmp_path, monkeypatch, has_nccl, backend):
    def connect(chosen, **_):
        raise ConnectionError(chosen)

    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", connect)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    environment = DistributedEnvironment(count=2, devices=2, file=str(tmp_path / "store"))
    with (
        pytest.raises(ConnectionError, match=backend),
        join_ranks(environment, torch.device("cuda")),
    ):
        pass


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
