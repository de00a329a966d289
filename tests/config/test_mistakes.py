import pytest

import seglab
from seglab.cli import HYDRA_COMMANDS
from seglab.core.locations import config_folder
from seglab.core.synonyms import SYNONYMS

# The folder does not exist, so a config fault that shows must have come before any reading.
ABSENT = ["dataset=camvid", "dataset.root=nowhere"]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("bach_size=2", "Did you mean 'batch_size'"),
        ("optimizer.weight_decai=0", "Did you mean 'optimizer.weight_decay'"),
        ("num_workers=2", "Did you mean 'hardware.num_workers'"),
        ("modle=fpn", "Did you mean 'model'"),
        ("model=unte", "Did you mean 'unet'"),
        ("transforms=null", "use transforms=none"),
        ("+epohcs=3", "Did you mean 'epochs'"),
        ("+optimizer.lrr=1", "Did you mean 'lr'"),
        ("+transforms.train.random_grayscal.p=1", "Did you mean 'random_grayscale'"),
        ("dataset.label_map={4:3}", "write +dataset.label_map="),
        ("batch_size=0", "batch_size=0 is not valid"),
        ("batch_size=many", "batch_size='many' is not valid"),
        ("optimizer.lr=-1", "lr"),
        ("seed=0,1", "Add -m"),
        ("seed=${nothing}", "nothing"),
        ("steps", "Write KEY=VALUE"),
        ("model=custom", "model._target_ is required"),
        ("seed=1", "nowhere is not a folder"),
    ],
)
def test_a_mistake_costs_a_few_lines_and_leaves_nothing(seglab_cli, tmp_path, override, advice):
    outcome = seglab_cli("train", *ABSENT, override)
    assert outcome.status == 1
    assert advice in outcome.output
    assert len(outcome.output.splitlines()) <= 4
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train img_size=256", "'transforms.size'"),
        ("train +img_size=256", "'transforms.size'"),
        ("train learning_rate=0.1", "'optimizer.lr'"),
        ("train optimizer.learning_rate=0.1", "'optimizer.lr'"),
        ("train device=cuda", "hardware=gpu"),
        ("train workers=2", "'hardware.num_workers'"),
        ("train backbone=resnet50", "'model.encoder'"),
        ("train dataset=classification backbone=resnet50", "'model.name'"),
        ("train weights=a.ckpt", "'init_from'"),
        ("predict weights=a.ckpt", "'checkpoint'"),
        ("train resume=true", "repeat its command with name="),
        ("train model=resnet50", "model.encoder=resnet50"),
        ("train dataset=classification model=resnet50", "model.name=resnet50"),
        ("train model=resnet50 dataset=fodler", "There is no"),
        ("train loss=ce", "'cross_entropy'"),
        ("train optimizer=AdamW", "'adamw'"),
        ("val", "'evaluate'"),
    ],
)
def test_another_tools_word_is_answered_with_seglabs(seglab_cli, command, advice):
    outcome = seglab_cli(*command.split())
    assert outcome.status == 1
    assert advice in outcome.output
    assert "+" not in outcome.output


def test_every_synonym_leads_to_something_that_exists():
    configs = [seglab.compose(*words) for words in (["dataset=folder"], ["model=timm"])]
    configs.append(seglab.compose(config_name="predict"))
    options = {file.stem for file in config_folder().glob("seglab/*/*.yaml")}
    for name in SYNONYMS.keys() - options - HYDRA_COMMANDS.keys():
        section, _, key = name.rpartition(".")
        assert any(key in list(each.get(section, {}) if section else each) for each in configs), (
            name
        )


def test_an_onnx_export_is_not_called_a_damaged_checkpoint(seglab_cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    outcome = seglab_cli("predict", "checkpoint=model.onnx", "input=.")
    assert "model.onnx is an ONNX export" in outcome.output
    assert outcome.status == 1


def test_an_unknown_command_gets_the_nearest_one(seglab_cli):
    outcome = seglab_cli("evalute")
    assert outcome.status == 1
    assert "Did you mean 'evaluate'" in outcome.output


@pytest.mark.parametrize("command", ["train", "check", "preview", "evaluate", "predict", "export"])
def test_each_command_has_help(seglab_cli, command):
    outcome = seglab_cli(command, "--help")
    assert outcome.status == 0
    assert f"usage: seglab {command}" in outcome.output


def test_flags_may_stand_between_overrides(seglab_cli):
    outcome = seglab_cli("train", "seed=5", "--cfg", "job", "steps=7")
    assert "seed: 5" in outcome.output
    assert "steps: 7" in outcome.output
