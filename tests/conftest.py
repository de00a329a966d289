"""Fixtures that every part of the suite may use."""

import gc
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import omegaconf.base
import pytest
from hydra._internal import config_loader_impl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import Overrides
from hydra.core.config_store import ConfigStore
from PIL import Image

from seglab.config.from_checkpoint import SAVED_CONFIG

REPOSITORY = str(Path(__file__).resolve().parents[1])


def pytest_configure():
    """Collect garbage less often: imports and configs make millions of small objects."""
    gc.set_threshold(50_000)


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
def config_files_are_merged_once():
    """Reuse what Hydra makes of the repository's config files, which is most of a composition.

    Hydra reads each file, expands the defaults list and merges the files once for each choice of
    group options. Overrides of values are always applied afresh, and so is everything that involves
    a config folder which a test has written.
    """
    results = {}
    load, expand = ConfigRepository.load_config, config_loader_impl.create_defaults_list
    merge = config_loader_impl.ConfigLoaderImpl._compose_config_from_defaults_list

    def once(repo, question, answer):
        sources = [(each.provider, each.scheme(), each.path) for each in repo.get_sources()]
        if any(kind == "file" and not path.startswith(REPOSITORY) for _, kind, path in sources):
            return answer()
        if (key := repr((sources, question))) not in results:
            results[key] = pickle.dumps(answer())
        return pickle.loads(results[key])

    def saved_config():
        stored = ConfigStore.instance().repo.get(f"{SAVED_CONFIG}.yaml")
        return stored.node if stored else {}

    def load_once(repo, config_path):
        answer = partial(load, repo, config_path)
        return answer() if SAVED_CONFIG in config_path else once(repo, config_path, answer)

    def expand_once(repo, overrides_list, **options):
        values = Overrides(repo, overrides_list).config_overrides
        choices = [each for each in overrides_list if each not in values]
        question = [each.input_line for each in choices], options, saved_config().get("defaults")
        defaults = once(repo, question, partial(expand, repo, overrides_list=choices, **options))
        return replace(defaults, config_overrides=values)

    def merge_once(loader, defaults, repo):
        files = [(each.config_path, each.package, each.primary) for each in defaults]
        return once(repo, (files, saved_config()), partial(merge, loader, defaults, repo))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConfigRepository, "load_config", load_once)
        patch.setattr(config_loader_impl, "create_defaults_list", expand_once)
        patch.setattr(
            config_loader_impl.ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def what_is_only_read_is_shared():
    """Stop Hydra copying its ConfigStore, and OmegaConf parsing a `${...}` again, at each use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConfigStore, "__deepcopy__", lambda store, _: store, raising=False)
        patch.setattr(omegaconf.base, "parse", cache(omegaconf.base.parse))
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
