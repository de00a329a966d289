"""A checkpoint is data: it runs no code of its choosing unless the user says so."""

import sys

import pytest

import seglab
from seglab.errors import ConfigError

OWN_MODULE = """
from pathlib import Path
from torch import nn
Path(__file__).with_name("imported").touch()
class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 19, 1)
"""


def with_target(section, target):
    def edit(config):
        node = {"_target_": target}
        if section == "transforms":
            config["transforms"]["eval"]["added"] = node
        elif section == "nested":
            config["dataset"]["root"] = node
        else:
            config[section] = node

    return edit


def test_a_model_of_ones_own_is_not_even_imported_without_trust(
    make_checkpoint, tmp_path, monkeypatch
):
    (tmp_path / "own_net.py").write_text(OWN_MODULE)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    checkpoint = make_checkpoint(edit=with_target("model", "own_net.Net"))
    with pytest.raises(ConfigError, match=r"(?s)own_net\.Net.*trust=true"):
        seglab.load(checkpoint)
    assert not (tmp_path / "imported").exists()
    assert seglab.load(checkpoint, trust=True).task == "segmentation"


@pytest.mark.parametrize(
    ("section", "target"),
    [
        ("dataset", "os.getcwd"),
        ("nested", "os.getcwd"),
        ("transforms", "os.getcwd"),
        ("dataset", "seglab.sources.stores.os.getcwd"),
        ("dataset", "seglab.sources.stores.Path"),
        ("dataset", "seglab.locations.cache_folder"),
    ],
)
def test_other_callables_are_refused_wherever_they_stand(make_checkpoint, section, target):
    with pytest.raises(ConfigError, match="trust=true"):
        seglab.load(make_checkpoint(edit=with_target(section, target)))


def test_torchvisions_transforms_need_no_trust(make_checkpoint):
    blur = "{_target_:torchvision.transforms.v2.GaussianBlur,kernel_size:3}"
    assert "blur" in str(seglab.load(make_checkpoint(f"+transforms.eval.blur={blur}")))


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"\${oc.env:HOME}", "${unclosed"])
def test_saved_text_is_not_interpolated(make_checkpoint, text):
    checkpoint = make_checkpoint(edit=lambda config: config["dataset"].update(root=text))
    assert str(seglab.load(checkpoint).dataset.root) == text
