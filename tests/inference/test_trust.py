"""A checkpoint is data: it runs no code of its choosing unless the user says so."""

import copy
import dataclasses
import random
import re
import sys
import zipfile
from collections import OrderedDict
from functools import reduce
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import zip_longest
from operator import getitem
from threading import Thread

import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

import seglab
from seglab.checkpoint.format import load_checkpoint
from seglab.checkpoint.trust import (
    leaves,
    skipped_transforms,
    validate_contents,
    validate_untrusted,
)
from seglab.config.build import plain
from seglab.config.from_checkpoint import SECTIONS, _escape_interpolations
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.locations import config_folder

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
        ("dataset", "seglab.sources.storage.os.getcwd"),
        ("dataset", "seglab.sources.storage.Path"),
        ("dataset", "seglab.core.locations.config_folder"),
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


@pytest.fixture(scope="module")
def altered(segmenter_checkpoint, tmp_path_factory):
    """A copy of a checkpoint file with some values replaced, given by their dotted keys."""

    def alter(changes, base=segmenter_checkpoint):
        content = torch.load(base, weights_only=True)
        for key, value in changes.items():
            *parents, last = key.split(".")
            is_config = [*parents, last][0] in content["config"]
            node = reduce(getitem, parents, content["config"] if is_config else content)
            node[last] = value
        path = tmp_path_factory.mktemp("altered") / "best.ckpt"
        torch.save(content, path)
        return path

    return alter


@pytest.fixture
def server():
    """The address of a server on this machine, and the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def vision(name, **options):
    return {"_target_": f"torchvision.transforms.v2.{name}", **options}


CLASSIFIER = {
    "_target_": "seglab.parts.TimmClassifier",
    "name": "test_resnet",
    "pretrained": True,
}
UNET = {
    "_target_": "seglab.parts.EncoderDecoder",
    "architecture": "unet",
    "encoder": "test_resnet",
    "pretrained": True,
}
LINEAR = {"_target_": "torch.nn.Linear", "in_features": 60000, "out_features": 60000}
ADDED = "transforms.eval.added"


@pytest.mark.parametrize("place", ["model", ADDED, "dataset.root", "transforms.train.added"])
def test_opening_downloads_and_writes_nothing(
    altered, classifier_checkpoint, server, seglab_cli, tmp_path, place
):
    address, requests = server
    fetching = {
        **CLASSIFIER,
        "in_channels": 3,
        "num_classes": 4,
        "cache_dir": str(tmp_path / "written"),
        "pretrained_cfg": {"url": f"{address}/weights.pth"},
    }
    checkpoint = f"checkpoint={altered({place: fetching}, classifier_checkpoint)}"
    assert seglab_cli("export", checkpoint, "--cfg", "job", "--resolve").status == 0
    outcome = seglab_cli("predict", checkpoint, "input=absent.png")
    assert outcome.status == 1
    assert ("trust=true" in outcome.output) == ("train" not in place)
    assert not requests
    assert not list(tmp_path.iterdir())


REFUSED = {
    "model._target_": {"model": LINEAR},
    "model is far larger": {"model.kernel_size": 8000},
    "model.device": {"model.device": "meta"},
    "model.size_multiple": {"model.size_multiple": 10**6},
    "model.padding": {"model.padding": "100000"},
    "model.encoder": {"model": {**UNET, "encoder": "hf-hub:someone/model"}},
    "model.encoder_weights": {"model": {**UNET, "encoder_weights": "imagenet"}},
    "model.decoder_use_norm.device": {"model": {**UNET, "decoder_use_norm": {"device": "meta"}}},
    "model.name": {"model": {**CLASSIFIER, "name": "local-dir:somewhere"}},
    "model.pretrained_cfg_overlay": {"model": {**CLASSIFIER, "pretrained_cfg_overlay": {}}},
    "model.decoder_channels.1": {"model": {**UNET, "decoder_channels": [16, 9000]}},
    "dataset._target_": {"dataset._target_": "torch.nn.Conv2d"},
    "dataset.fields": {"dataset.fields": {"extras": [["depth", 10**9]]}},
    "dataset.output_dir": {"dataset.output_dir": "elsewhere"},
    "dataset.disk_cache": {"dataset.disk_cache": {"root": "elsewhere"}},
    "dataset.masks names a network share": {"dataset.masks": "//host.invalid/masks"},
    "dataset.root is not": {"dataset.root": 5},
    "dataset.group": {"dataset.group": "(" * 999},
    "dataset.extras.depth.channels": {"dataset.extras": {"depth": {"channels": 10**9}}},
    "dataset.class_indexing.cat": {"dataset.class_indexing": {"cat": 10**9}},
    "dataset.train_samples": {"dataset.train_samples": 10**9},
    "dataset.size times": {"dataset.train_samples": 5000, "dataset.size": [4096, 4096]},
    "dataset.max_pixels": {"dataset.max_pixels": 10**15},
    "dataset.suggested.size": {"dataset.suggested.size": [30000, 30000]},
    "dataset holds more": {"dataset.root": reduce(lambda item, _: [item] * 9, range(12), 0)},
    "labels have a name": {"labels.name": "\x1b[2J"},
    "input_channels": {"input_channels": 10**9},
    "transforms.size": {"transforms.size": [30000, 30000]},
    f"{ADDED}._target_": {ADDED: LINEAR},
    f"{ADDED}._target_ asks to import and run None": {ADDED: {"_target_": None}},
    f"{ADDED}._args_.0.1": {ADDED: vision("Resize", _args_=[[8, 9000]])},
    f"{ADDED}.size": {ADDED: {"name": "resize", "size": float("nan")}},
    f"{ADDED}.transforms.0._target_": {ADDED: vision("Compose", transforms=[LINEAR])},
    f"{ADDED}._args_": {ADDED: vision("Compose", transforms=[vision("RGB")], _args_=[[LINEAR]])},
    f"{ADDED}.sigma": {ADDED: vision("GaussianBlur", kernel_size=3, sigma=LINEAR)},
    f"{ADDED}.padding": {ADDED: vision("Pad", padding=10**6)},
    "transforms.batch.mixup.alpha": {"transforms.batch": {"mixup": {"alpha": vision("RGB")}}},
    "transforms.train.normalize.mean": {"transforms.train.normalize.mean": vision("Lambda")},
    "transforms.train.added": {"tiling": {"mode": "on"}, "transforms.train.added": LINEAR},
    "tiling.image_shape": {"tiling": {"mode": "on", "image_shape": [30000, 30000]}},
    "tiling.size": {"tiling": {"mode": "windows", "size": 30000}},
    "tiling.stride": {"tiling": {"mode": "windows", "size": 512, "stride": 30000}},
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_refusal_names_the_key_and_the_way_out(altered, named):
    with pytest.raises(ConfigError, match=rf"(?s)checkpoint's {re.escape(named)}.*trust=true"):
        seglab.load(altered(REFUSED[named]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"net.bias": torch.zeros(1).expand(10**10)}}, "weights do not fit"),
        ({"model.kernel_size": -1}, "weights do not fit"),
        ({"data": torch.zeros(2)}, "is incomplete"),
        ({"pictures": []}, "is incomplete"),
        ({"labels.names": reduce(lambda item, _: [item] * 9, range(12), "a")}, "labels are mal"),
        ({"labels.colours": [[0, 0]] * 19}, "labels are malformed"),
    ],
)
def test_impossible_values_are_explained(altered, changes, message):
    with pytest.raises(SeglabError, match=message):
        seglab.load(altered(changes))


class Hidden:
    """Unpickles as an OrderedDict that has this content, but whose `items()` is empty."""

    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return OrderedDict, (), {"items": OrderedDict}, None, iter(self.content.items())


CIRCLE = []
CIRCLE.append(CIRCLE)
MALFORMED = [
    {"config": {}},
    {"tiling": "off"},
    {"transforms.train": None},
    {"batch_size": "many"},
    {"dataset.defaults": ["folder"]},
    {"model.hydra": {"searchpath": []}},
    {"dataset.root": CIRCLE},
    {"dataset.root": torch.zeros(1)},
    {"model.bias": Hidden({"_target_": "os.getcwd"})},
    {"weights": {"net.bias": 0}},
    {"labels.stored_values": [[0, 19]]},
    {"labels.stored_values": [[10**9, 0]]},
    {"labels.ignore_label": 10**30},
]


@pytest.mark.parametrize("changes", MALFORMED, ids=lambda changes: next(iter(changes)))
def test_a_malformed_checkpoint_is_refused_in_a_line(altered, changes):
    for trust in (False, True):
        with pytest.raises(SeglabError, match=r"\AThe checkpoint is malformed: .*\Z"):
            seglab.load(altered(changes), trust=trust)


class Writing(torch.nn.Module):
    """As TorchScript, it writes a file when it is loaded."""

    @torch.jit.export
    def __getstate__(self):
        return 0, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        torch.save(torch.zeros(1), "made")
        self.training = state[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.jit.script(Writing()).save("packed")
    with zipfile.ZipFile("packed") as packed, zipfile.ZipFile("a.ckpt", "w") as stored:
        for name in packed.namelist():
            stored.writestr(name, packed.read(name))
    with pytest.raises(SeglabError, match="not a seglab checkpoint"):
        seglab.load("a.ckpt")
    assert not (tmp_path / "made").exists()


def test_saved_text_survives_composition_unchanged():
    """A value that changed would pass for one of the user's overrides."""
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["\\", "$", "${", "}", "a:", " ", "'"], k=rng.randrange(1, 7)))
        assert plain(OmegaConf.create({"a": _escape_interpolations(text)})) == {"a": text}


def test_limits_bind_neither_what_is_typed_nor_what_is_trusted(altered, segmenter_checkpoint):
    typed = seglab.load(segmenter_checkpoint, "tiling=windows", "tiling.size=[32,9000]")
    assert typed.windows.size == (32, 9000)
    checkpoint = altered({"dataset.max_pixels": 10**15})
    assert seglab.load(checkpoint, trust=True).dataset.max_pixels == 10**15
    assert seglab.load(checkpoint, f"dataset.max_pixels={10**14}").dataset.max_pixels == 10**14


def test_an_override_vouches_for_no_value_beside_it(altered):
    nested = vision("Compose", transforms=[vision("GaussianBlur", kernel_size=3), LINEAR])
    for changes, override in [
        ({ADDED: nested}, f"{ADDED}.transforms.0.kernel_size=5"),
        ({"transforms.size": [64, 30000]}, "transforms.size.0=32"),
        (
            {"model._target_": "absent.Net", "model.device": "meta"},
            "model._target_=torch.nn.Conv2d",
        ),
    ]:
        with pytest.raises(ConfigError, match="trust=true"):
            seglab.load(altered(changes), override)


def test_init_from_builds_nothing_that_its_checkpoint_names(
    altered, classifier_checkpoint, seglab_cli, tmp_path
):
    model = {**CLASSIFIER, "name": {"_target_": "os.makedirs", "name": str(tmp_path / "made")}}
    data = ["dataset=demo_classification", "dataset.train_samples=8", "dataset.val_samples=4"]
    checkpoint = altered({"model": Hidden(model)}, classifier_checkpoint)
    outcome = seglab_cli("train", *data, "auto=true", f"init_from={checkpoint}")
    assert "The checkpoint is malformed" in outcome.output
    assert not (tmp_path / "made").exists()


def test_a_replaced_dataset_leaves_nothing_to_run(altered, seglab_cli, tmp_path):
    call = {"_target_": "os.makedirs", "name": str(tmp_path / "made")}
    checkpoint = altered({"dataset.val_fraction": call})
    seglab_cli("evaluate", f"checkpoint={checkpoint}", "dataset=folder", "dataset.root=.")
    assert not (tmp_path / "made").exists()


def test_training_transforms_that_are_not_allowed_are_left_out(altered):
    large = {"transforms.train.random_crop.size": 9000, "tiling": {"mode": "windows"}}
    assert seglab.load(altered({**large, "transforms.train.added": LINEAR})).windows.size == (
        32,
        64,
    )
    assert seglab.load(altered(large), trust=True).windows.size == (9000, 9000)


def test_the_demo_is_drawn_only_to_be_scored(altered, seglab_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SEGLAB_CACHE_DIR", str(tmp_path / "cache"))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert seglab_cli("predict", f"checkpoint={altered({})}", "input=a.png").status == 0
    assert not (tmp_path / "cache").exists()


def shipped_options(group):
    files = sorted((config_folder() / "seglab" / group).glob("*.yaml"))
    return [f"{group}={file.stem}" for file in files if file.stem != "custom"]


def test_every_shipped_option_is_allowed(segmenter_checkpoint):
    checkpoint = load_checkpoint(segmenter_checkpoint)
    combined = zip_longest(*map(shipped_options, SECTIONS))
    for overrides in (*combined, *zip(shipped_options("experiment"))):
        config = plain(seglab.compose(*filter(None, overrides)))
        shipped = dataclasses.replace(checkpoint, config=config)
        validate_contents(shipped, SECTIONS, trusted=False)
        sections = {section: config[section] for section in SECTIONS}
        assert validate_untrusted(shipped, sections).config == config
        assert not list(skipped_transforms(shipped, trusted=False))


@pytest.mark.parametrize(
    "overrides",
    [
        "model=unet model.encoder=test_resnet +model.decoder_attention_type=scse",
        "model=segformer model.encoder=mit_b0",
        "dataset=demo_classification model.name=test_vit +model.dynamic_img_size=true "
        "+model.img_size=64 +model.global_pool=avg",
        "+transforms.eval.scaled={_target_:torchvision.transforms.v2.Normalize,"
        "_args_:[[30000],[9000]]}",
        "+transforms.eval.released={_target_:seglab.transforms.cropping.CenterCrop,size:32}",
        "+transforms.eval.some={_target_:torchvision.transforms.v2.RandomApply,transforms:"
        "[{_target_:torchvision.transforms.v2.GaussianBlur,kernel_size:3}]}",
    ],
)
def test_documented_options_need_no_trust(make_checkpoint, overrides):
    seglab.load(make_checkpoint(*overrides.split()))


def test_a_group_pattern_is_kept_but_not_interpolated(segmenter_checkpoint):
    checkpoint = load_checkpoint(segmenter_checkpoint)
    config = {section: checkpoint.config[section] for section in SECTIONS}
    for pattern, is_kept in [(r"(?i)(?P<scene>[^_(+]+)(_\d+)?", True), ("(${oc.env:HOME})", False)]:
        config["dataset"]["group"] = pattern
        assert ("group" in validate_untrusted(checkpoint, config).config["dataset"]) == is_kept


def test_no_target_escapes_the_check_wherever_it_is_nested(segmenter_checkpoint):
    checkpoint, rng = load_checkpoint(segmenter_checkpoint), random.Random(0)
    for _ in range(300):
        config = {section: copy.deepcopy(checkpoint.config[section]) for section in SECTIONS}
        node = {"_target_": rng.choice(["os.getcwd", "torchvision.transforms.v2.Lambda"])}
        for _ in range(rng.randrange(4)):
            wrappers = [[node], (0, node), {3: node}, vision("Compose", _args_=[[node]])]
            node = rng.choice(wrappers)
        key, _ = rng.choice(list(leaves(config, ())))
        parent = reduce(getitem, key[:-1], config)
        parent[key[-1]] = node
        with pytest.raises(ConfigError, match="asks to import and run"):
            validate_untrusted(dataclasses.replace(checkpoint, config=config), config)
