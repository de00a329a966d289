"""Fixtures that every part of the suite may use."""

import gc
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from PIL import Image

from seglab.core.locations import config_folder


def pytest_collection_finish():
    """Exempt the libraries, which are all imported by now, from garbage collection."""
    gc.collect()
    gc.freeze()


@dataclass
class Outcome:
    """What a command left behind: its exit status and everything it printed."""

    status: int
    output: str


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the suite out of the user's cache; parallel test processes share one folder."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGLAB_CACHE_DIR", str(shared / "cache"))
        patch.setenv("COLUMNS", "200")
        yield


@pytest.fixture(scope="session", autouse=True)
def shipped_configs_are_parsed_once():
    """Hydra parses every file again for each composition, which is a third of its time."""
    load, parsed, shipped = ConfigRepository.load_config, {}, str(config_folder())

    def load_once(repository, config_path):
        source = repository._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or not (config_path.startswith("hydra/") or shipped in source.path):
            return load(repository, config_path)
        key = source.provider, source.path, config_path
        if key not in parsed:
            parsed[key] = pickle.dumps(load(repository, config_path))
        return pickle.loads(parsed[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConfigRepository, "load_config", load_once)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample datasets."""
    folder = os.environ.get("SEGLAB_TEST_DATA")
    if not folder:
        pytest.skip("SEGLAB_TEST_DATA does not point at the real sample data")
    return Path(folder).resolve()


@pytest.fixture
def seglab_cli(tmp_path, monkeypatch, capfd):
    """Run `seglab ARGUMENTS` in this process, in an empty folder."""
    from seglab.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, "".join(capfd.readouterr()))

    return run


@pytest.fixture
def seglab_process(tmp_path):
    """Run `seglab ARGUMENTS` as a process of its own, in an empty folder."""

    def run(*arguments, timeout=600):
        finished = subprocess.run(
            [sys.executable, "-m", "seglab", *map(str, arguments)],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return Outcome(finished.returncode, finished.stdout)

    return run


class Album:
    """Writes datasets of images that are unlike each other, unless they are made alike."""

    def __init__(self, root):
        self.root = root
        self._random = np.random.default_rng(0)

    def image(self, size=(48, 64)):
        coarse = self._random.integers(0, 256, (size[0] // 5, size[1] // 5, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize(size[::-1], Image.BICUBIC)

    def save(self, name, image=None):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (image or self.image()).save(path)
        return path

    def pair(self, name, image=None, mask=None, suffix="png"):
        """An image whose red parts are the foreground, unless a mask is given."""
        image = image or self.image()
        mask = np.asarray(image)[..., 0] > 127 if mask is None else mask
        self.save(f"masks/{name}.png", Image.fromarray(mask.astype(np.uint8)))
        return self.save(f"images/{name}.{suffix}", image)

    def pairs(self, names):
        for name in names:
            self.pair(name)
        return self.as_pairs()

    def as_pairs(self):
        options = ["dataset.classes=2", "transforms.size=[32,32]"]
        return ["dataset=folder", f"dataset.root={self.root}", *options]

    def as_classes(self):
        return ["dataset=classification", f"dataset.root={self.root}", "transforms.size=32"]


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path / "data")
