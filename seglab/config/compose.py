"""Composing configs as the command line does, from any Python program."""

import copy
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins import seglab_searchpath  # noqa: F401 (registers seglab's resolvers)
from seglab.config.layers import LayeredConfigLoader
from seglab.config.override_errors import explain_composition, refuse_unused_additions
from seglab.core.errors import ConfigError
from seglab.core.locations import config_folder

# Hydra reads `true` and `false` as booleans, which cannot name an option of a group.
_SWITCHES = {"tiling": {"true": "on", "false": "off"}, "cache": {"true": "auto", "false": "off"}}
# Hydra would read the folder 2024_01 as the number 202401, and the name 1.10 as 1.1.
_TEXT_KEYS = (
    "name",
    "input",
    "output",
    "output_dir",
    "checkpoint",
    "init_from",
    "dataset.root",
    "cache.dir",
)
# Quotes, lists, mappings, calls and escaped commas, in which a comma need not part two values.
_STRUCTURED = re.compile(r"""(^|,)\s*['"\[{]|^\w+\(.*\)$|\$\{|\\,""")
_THIRD_PARTY_RESOLVER = re.compile(r"(?<!\\)\$\{(?!seglab\.)[\w.]+:")
_NUMBER = re.compile(r"[+-]?[\d_.]+(e[+-]?\d+)?", re.IGNORECASE)


def compose(
    *overrides: str, config_name: str = "train", config_dir: str | Path | None = None
) -> DictConfig:
    """The config that `seglab train OVERRIDES` would run. `config_dir` is the `-cd` folder."""
    respelt = [respell(override) for override in overrides]
    with hydra_session(config_dir) as hydra:
        config = compose_in(hydra, config_name, respelt)
    return without_hydra(config)


@contextmanager
def hydra_session(config_dir: str | Path | None = None) -> Iterator[Hydra]:
    """Hydra on seglab's configs. An app that is already running gets its own Hydra back."""
    search_path = create_config_search_path(str(config_folder() / "seglab"))
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist.")
        search_path.prepend("command-line", f"file://{folder}", anchor="schema")
        _offer_modules(folder)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    shared = GlobalHydra.instance()
    outer, shared.hydra = shared.hydra, None
    outer_version = VersionBase.instance().version_base
    try:
        setbase("1.3")
        shared.initialize(Hydra("seglab", LayeredConfigLoader(search_path)))
        assert shared.hydra is not None
        yield shared.hydra
    finally:
        shared.hydra = outer
        VersionBase.instance().version_base = outer_version


def compose_in(
    hydra: Hydra, config_name: str, overrides: Sequence[str], mode: RunMode = RunMode.RUN
) -> DictConfig:
    """The config with its `hydra` node, or an error that says which override to mend."""
    try:
        config = hydra.compose_config(config_name, list(overrides), mode)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise explain_composition(error, hydra, config_name, overrides) from None
    refuse_unused_additions(config, hydra, config_name, overrides)
    return config


def without_hydra(config: DictConfig) -> DictConfig:
    """A copy of the config as a command receives it: without Hydra's own settings."""
    config = copy.deepcopy(config)
    with open_dict(config):
        del config["hydra"]
    return config


def for_another_process(config: DictConfig) -> DictConfig:
    """Return a copy of the config without calls of resolvers that only this process may have."""
    config = copy.deepcopy(config)
    _resolve_calls(config)
    return config


def _resolve_calls(node: Any) -> None:
    raw: Any = OmegaConf.to_container(node)
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            _resolve_calls(node[key])
        elif _THIRD_PARTY_RESOLVER.search(str(value)):
            node[key] = node[key]


def respell(override: str) -> str:
    """The override in Hydra's spelling, where people often type another with one meaning."""
    key, _, value = override.partition("=")
    if key in _SWITCHES:
        words = _SWITCHES[key]
        return key + "=" + ",".join(words.get(word, word) for word in value.lower().split(","))
    if key in ("+experiment", "+callbacks"):
        return override.removeprefix("+")
    if key.lstrip("+").startswith("trainer."):  # Any of Lightning's arguments, listed or not.
        key = "++" + key.lstrip("+")
        override = f"{key}={value}"
    if key == "dataset.group" and "(" in value and not value.startswith(("'", '"', "choice(")):
        return f"{key}={quoted(value)}"  # A regular expression, whatever Hydra would make of it.
    if not value or _STRUCTURED.search(value):
        return override
    return key + "=" + ",".join(_as_text(key, word) for word in value.split(","))


def quoted(text: str | Path) -> str:
    """A value for an override, which Hydra reads back as this text."""
    return QuotedString(str(text), Quote.single).with_quotes()


def with_checkpoint(path: str | os.PathLike[str], trust: bool, more: Sequence[str]) -> list[str]:
    """The overrides of a command that is called from Python on this checkpoint."""
    return [f"checkpoint={quoted(os.fspath(path))}", f"trust={trust}", *more]


def _offer_modules(folder: Path) -> None:
    """Let `_target_` name the modules in a folder, in child processes too."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, str(folder)]))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _as_text(key: str, word: str) -> str:
    """Paths hold characters that Hydra's grammar lacks, such as `~`, brackets and accents."""
    looks_like_a_number = key in _TEXT_KEYS and _NUMBER.fullmatch(word)
    return quoted(word) if looks_like_a_number or not _parses(f"key={word}") else word


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
