"""Steps on the runtime's CPU backend, against plain PyTorch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("cerebras.pytorch")

import cerebras.pytorch as cstorch
from cerebras.pytorch.utils.data import DataExecutor

import seglab
from seglab.config.build import build
from seglab.config.cerebras import build_cluster_config
from seglab.config.experiment import build_experiment
from seglab.core.errors import ConfigError
from seglab.models.adapters import SegmenterAdapter
from seglab.tasks.base import update_average
from seglab.training.cerebras.batches import TrainingBatches, cerebras_loader
from seglab.training.cerebras.loop import saving_steps
from seglab.training.cerebras.runtime import Runtime

STEPS = 6
# The runtime's Adam adds eps before its bias correction, and torch's after; a large eps shows it.
ADAM = ["optimizer.eps=1e-20", "optimizer.weight_decay=0.1"]


class Net(torch.nn.Module):
    """Smooth and without norms, so that no gradient is mere rounding."""

    def __init__(self, classes):
        super().__init__()
        self.body, self.head = torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, classes, 1)

    def forward(self, images):
        return self.head(self.body(images).tanh())

    def head_parameters(self):
        return self.head.parameters()


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return cstorch.backend("CPU", artifact_dir=tmp_path_factory.mktemp("artifacts"))


def plain_training(experiment, model, criterion, batches):
    options, average = experiment.optimizer, copy.deepcopy(model)
    optimizer = options.create(model)
    peaks = [group["lr"] for group in optimizer.param_groups]
    for step, batch in enumerate(batches):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * options.lr_factor(step, STEPS)
        criterion(model(batch["image"]), batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        update_average(average, model, options.ema_decay or 0, step)
    return average.state_dict()


@pytest.mark.parametrize(
    "overrides",
    [
        [*ADAM, "optimizer.warmup=2", "optimizer.head_lr_factor=10"],
        ["optimizer=adam", *ADAM, "optimizer.schedule=cosine", "optimizer.ema_decay=0.25"],
        ["optimizer=sgd", "optimizer.nesterov=true", "optimizer.clip_norm=0.1", "loss=dice"],
        ["optimizer=sgd", "optimizer.schedule=step", "optimizer.milestones=[2,0.7]"],
        ["optimizer=sgd", "optimizer.schedule=hold", "optimizer.warmup=3"],
        ["optimizer=sgd", "optimizer.schedule=constant", "loss=multilabel_bce"],
    ],
)
def test_steps_give_the_weights_that_torch_gives(backend, tiny, overrides):
    overrides = [*tiny, *overrides, "optimizer.lr=0.05"]
    experiment, data = build_experiment(seglab.compose(*overrides)), seglab.datamodule(*overrides)
    torch.manual_seed(0)
    model = SegmenterAdapter(Net(data.labels.num_classes), multiple=1)
    criterion = experiment.task_type.criterion_type(experiment.loss, data.labels)
    expected = plain_training(experiment, copy.deepcopy(model), criterion, data.stream(0, STEPS))
    assert not torch.allclose(expected["net.head.weight"], model.net.head.weight, atol=1e-4)

    experiment = replace(experiment, make_model=lambda *_: model)
    runtime = Runtime(experiment, experiment.new_task(STEPS, None, np.arange(0), fetch=False))
    take_step = runtime.training_step()
    for batch in DataExecutor(cerebras_loader(TrainingBatches, data), STEPS):
        take_step(batch)
    torch.testing.assert_close(runtime.state()[0], dict(expected), rtol=1e-4, atol=1e-5)


def test_a_cluster_saves_at_multiples_of_checkpoint_every_and_at_each_end():
    rng = np.random.default_rng(0)
    for first, count, every in rng.integers([0, 1, 0], 12, (200, 3)).tolist():
        last = first + count
        expected = [n for n in range(first + 1, last) if every and n % every == 0] + [last]
        assert [first + 1 + index for index in saving_steps(first, last, every or None)] == expected


def cluster_config(*overrides):
    """Only builds the description; no backend is given it."""
    config = seglab.compose("hardware=cerebras", *overrides)
    return build_cluster_config(build(config.hardware, "hardware"))


def test_cluster_settings_reach_the_runtimes_config(tmp_path):
    config = cluster_config(
        "hardware.cluster.mgmt_address=cluster.invalid:443",
        "hardware.cluster.num_csx=2",
        "hardware.cluster.job_time_sec=60",
        f"hardware.cluster.mount_dirs=[{tmp_path}]",
        "+hardware.cluster.job_priority=p1",
    )
    expected = cstorch.distributed.ClusterConfig(
        mgmt_address="cluster.invalid:443",
        num_csx=2,
        job_time_sec=60,
        mount_dirs=[str(tmp_path)],
        job_priority="p1",
    )
    assert config == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("hardware.cluster.mgmt_address=no-port", "<name>:<port>"),
        ("hardware.cluster.mount_dirs=[/no/such/folder]", "does not exist"),
        ("hardware.cluster.credentials_path=/no/such/file", "credentials_path"),
        ("+hardware.cluster.job_label=x", "Did you mean 'job_labels'"),
    ],
)
def test_bad_cluster_settings_are_named(override, words):
    with pytest.raises(ConfigError, match=words):
        cluster_config(override)
