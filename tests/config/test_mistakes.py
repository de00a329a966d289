import pytest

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
