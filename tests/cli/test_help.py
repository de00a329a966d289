import os
import re
import subprocess

import pytest

import seglab
from seglab.cli import HYDRA_COMMANDS, PLAIN_COMMANDS
from seglab.cli.help import EXAMPLES, own_keys


def test_own_keys_come_first_with_their_default_and_meaning(seglab_cli):
    output = seglab_cli("predict", "--help").output
    assert re.search(r"input= +required: an image, a folder, a glob", output)
    assert re.search(r"tta\.flip=false +average", output)
    marks = ["checkpoint=", "overlays=true", "Examples:", "Groups", "--cfg job"]
    assert sorted(marks, key=output.index) == marks


def test_groups_show_the_option_in_use_and_those_of_a_config_folder(seglab_cli, tmp_path):
    (tmp_path / "mine/dataset").mkdir(parents=True)
    (tmp_path / "mine/dataset/moons.yaml").touch()
    output = seglab_cli("train", "-cd", "mine", "dataset=voc", "--help").output
    assert "voc*" in output
    assert "moons" in output


def test_the_demos_settings_are_not_shown_as_the_defaults(seglab_cli):
    output = " ".join(seglab_cli("train", "--help").output.split())
    for key in ("auto", "batch_size"):
        assert re.search(rf" {key}= [^=]* The default depends on the dataset", output)


def test_each_command_stands_apart_from_its_summary(seglab_cli):
    first_words = {line.split()[0] for line in seglab_cli("--help").output.splitlines() if line}
    assert first_words >= {*HYDRA_COMMANDS, *PLAIN_COMMANDS}


@pytest.mark.parametrize("command", HYDRA_COMMANDS)
def test_every_key_has_a_meaning(command):
    assert not [name for name, _, comment in own_keys(command) if not comment]


@pytest.mark.parametrize("command", HYDRA_COMMANDS)
def test_examples_compose(command):
    for example in EXAMPLES[command]:
        words = [word.partition(",")[0] for word in example.split() if "=" in word]
        seglab.compose(*(w for w in words if not w.startswith("checkpoint=")), config_name=command)


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_help_needs_no_torch_and_no_reader(without_torch, command):
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run(
        ["seglab", command, "--help"], env=without_torch, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (0, b"")


def test_a_group_that_a_config_requires_is_asked_for(seglab_cli, tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "one.yaml").write_text("a: 1")
    (tmp_path / "mine.yaml").write_text("defaults: [train, {extra: '???'}, _self_]")
    outcome = seglab_cli("train", "-cd", tmp_path, "-cn", "mine", "steps=1")
    assert outcome.status == 1
    assert "You must specify 'extra'" in outcome.output
