"""Composing a config from overrides, with clear errors for the overrides that are wrong."""

import copy
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins import seglab_searchpath  # noqa: F401 (registers seglab's resolvers)
from seglab.config.precedence import SET_BY, LayeredConfigLoader, nodes
from seglab.core.command import key_of
from seglab.core.errors import ConfigError, suggest
from seglab.core.locations import config_folder
from seglab.core.synonyms import synonym

# Hydra reads `true` and `false` as booleans, which cannot name an option of a group.
_SWITCHES = {"tiling": {"true": "on", "false": "off"}, "cache": {"true": "auto", "false": "off"}}
# Hydra would read the folder 2024_01 as the number 202401, and the name 1.10 as 1.1.
_TEXT_KEY = re.compile(r"name|class|input|output|output_dir|checkpoint|init_from|.+\.(root|dir)")
# In quotes, lists, mappings and calls, or after a backslash, a comma does not separate two values.
_STRUCTURED = re.compile(r"""(^|,)\s*['"\[{]|^\w+\(.*\)$|\$\{|\\,""")
_THIRD_PARTY_RESOLVER = re.compile(r"(?<!\\)\$\{(?!seglab\.)[\w.]+:")
_NUMBER = re.compile(r"[+-]?[\d_.]+(e[+-]?\d+)?", re.IGNORECASE)
_EXTRAS = {"hydra/launcher": ("joblib", "submitit"), "hydra/sweeper": ("optuna",)}


def compose(
    *overrides: str, config_name: str = "train", config_dir: str | Path | None = None
) -> DictConfig:
    """Compose the Hydra config of the seglab command `config_name`, with the given overrides.

    `config_dir` is a folder of your own config files, like `--config-dir` on the command line.
    """
    with hydra_session(config_dir) as hydra:
        return without_hydra(compose_in(hydra, config_name, list(map(respell, overrides))))


@contextmanager
def hydra_session(config_dir: str | Path | None = None) -> Iterator[Hydra]:
    """Yield a temporary global Hydra instance that finds seglab's configs and `config_dir`'s.

    Any global instance that the calling application had is restored on exit.
    """
    search_path = create_config_search_path(str(config_folder() / "seglab"))
    importable = [str(Path.cwd())]
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist.")
        search_path.prepend("command-line", f"file://{folder}", anchor="schema")
        # A `_target_` may name the folder's modules, in a child process too.
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, str(folder)]))
        importable.insert(0, str(folder))
    sys.path.extend(path for path in dict.fromkeys(importable) if path not in sys.path)
    shared = GlobalHydra.instance()
    outer, shared.hydra = shared.hydra, None
    outer_version = VersionBase.instance().version_base
    try:
        setbase("1.3")
        shared.initialize(hydra := Hydra("seglab", LayeredConfigLoader(search_path)))
        yield hydra
    finally:
        shared.hydra = outer
        VersionBase.instance().version_base = outer_version


def compose_in(
    hydra: Hydra, config_name: str, overrides: Sequence[str], mode: RunMode = RunMode.RUN
) -> DictConfig:
    """Compose a config, `hydra` node included, or raise a ConfigError naming the bad override."""

    def keys_given(wanted: Callable[[str], bool]) -> list[str]:
        """List the config's dotted keys, applying only the overrides of the wanted keys."""
        words = [word for word in overrides if wanted(key_of(word))]
        tree = without_hydra(hydra.compose_config(config_name, words, RunMode.MULTIRUN))
        return [key for key, _ in nodes(OmegaConf.to_container(tree)) if not key.startswith(SET_BY)]

    try:
        config = hydra.compose_config(config_name, list(overrides), mode)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        parse_overrides(overrides, allow_sweeps=mode is RunMode.MULTIRUN)
        if "transforms=null" in overrides:
            raise ConfigError("For no augmentation, use transforms=none, not null.") from None
        raise ConfigError(_explain(error, hydra, keys_given)) from None
    _refuse_unused_additions(config, overrides, keys_given)
    return config


def _refuse_unused_additions(
    config: DictConfig, overrides: Sequence[str], keys_given: Callable[..., list[str]]
) -> None:
    """Refuse a top-level key such as `+typo=1`. A mistyped nested key fails when it is built."""
    added = {key_of(word).partition(".")[0] for word in overrides if word.startswith("+")}
    if added := (added & set(config)) - {*config.hydra.runtime.choices, "hydra"}:
        known = keys_given(lambda key: key.partition(".")[0] not in added)
        for root in sorted(added.difference(known)):
            if not re.search(rf"\$\{{\.*{re.escape(root)}\b", str(config)):
                raise ConfigError(f"Nothing reads the added key {root}. {_key_hint(root, known)}")


def parse_overrides(overrides: Sequence[str], allow_sweeps: bool = True) -> list[Override]:
    """Parse overrides, or raise a ConfigError that names the one at fault."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except OverrideParseException as error:
        raise ConfigError(
            f"Cannot read the override {error.override}\n"
            "Write KEY=VALUE. Quote a value that holds commas, brackets or a glob: \"KEY='a,b'\"."
        ) from None
    for override in parsed:
        if override.is_sweep_override() and not allow_sweeps:
            raise ConfigError(
                f"{override.input_line} gives several values.\n"
                "Add -m to sweep them, write KEY=[a,b] for a list, or \"KEY='a,b'\" for text."
            )
    return parsed


def without_hydra(config: DictConfig) -> DictConfig:
    """Delete the config's `hydra` node, which holds Hydra's own settings, and return the config."""
    with open_dict(config):
        del config["hydra"]
    return config


def for_another_process(config: DictConfig) -> DictConfig:
    """Return a copy of the config that is safe to send to a child process.

    Each `${resolver:...}` that is not seglab's is replaced by its value, because the child may not
    have that OmegaConf resolver registered.
    """
    return _resolve_calls(copy.deepcopy(config))


def _resolve_calls(node: Any) -> Any:
    raw: Any = OmegaConf.to_container(node)
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            _resolve_calls(node[key])
        elif _THIRD_PARTY_RESOLVER.search(str(value)):
            node[key] = node[key]
    return node


def respell(override: str) -> str:
    """Rewrite a command-line override into the syntax that Hydra needs to read it as intended.

    For example, `tiling=true` becomes `tiling=on`, and `name=1.10` is quoted to keep its last zero.
    """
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
        return f"{key}={quoted(value)}"  # It is a regular expression, not a call.
    if not value or _STRUCTURED.search(value):
        return override
    return key + "=" + ",".join(_as_text(key, word) for word in value.split(","))


def quoted(text: str | Path) -> str:
    """Quote an override's value, so that Hydra reads it as exactly this text."""
    return QuotedString(str(text), Quote.single).with_quotes()


def with_checkpoint(path: str | os.PathLike[str], trust: bool, more: Sequence[str]) -> list[str]:
    """Return the Hydra overrides that load a checkpoint, followed by the overrides in `more`."""
    return [f"checkpoint={quoted(os.fspath(path))}", f"trust={trust}", *more]


def _as_text(key: str, word: str) -> str:
    """Quote a value that Hydra would misread, such as a path with `~`, brackets or accents."""
    try:
        parse_overrides([f"key={word}"])
    except ConfigError:
        return quoted(word)
    return quoted(word) if _TEXT_KEY.fullmatch(key) and _NUMBER.fullmatch(word) else word


def _explain(error: Exception, hydra: Hydra, keys_given: Callable[..., list[str]]) -> str:
    """Turn Hydra's error into a few lines that name the override and the fix."""
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        for extra in filter(name.startswith, _EXTRAS.get(group, ())):
            return f"{group}={name} is not installed. In a clone: pip install '.[{extra}]'"
        if not error.options:
            return f"There is no config called {error.missing_cfg_file}."
        key = group == "model" and synonym("backbone", keys_given(lambda key: key == "dataset"))
        as_encoder = f"For a network from timm, write {key}={name}." if key else ""
        listing = f"Choose from: {', '.join(error.options)}."
        advice = dict.fromkeys([suggest(name, error.options, otherwise=as_encoder), listing])
        return f"There is no {group}={name}. {' '.join(advice)}"
    if unknown := re.match(r"Could not override '([^']+)'", message := str(error).strip()):
        groups = {*hydra.config_loader.list_groups(""), "checkpoint"} - {unknown[1]}
        return _unknown_key(unknown[1], keys_given(lambda key: key in groups))
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return f"{message}\n{cause}".strip()


def _unknown_key(key: str, known: list[str]) -> str:
    if key in known:
        return f"{key} does not have that entry yet. To add it, write +{key}=VALUE."
    message = f"There is no key {key}. {_key_hint(key, known)}"
    section, dot, _ = key.partition(".")
    if not dot or section not in known or synonym(key, [k for k in known if k.startswith(section)]):
        return message
    return f"{message}\nTo add a new key, such as a transform, write +{key}=VALUE."


def _key_hint(key: str, known: list[str]) -> str:
    """Suggest the key that was meant: a synonym, the same name in another section, or a typo."""
    elsewhere = [path for path in known if path.rpartition(".")[2] == key.rpartition(".")[2]]
    if elsewhere and not synonym(key, known):
        return f"Did you mean '{min(elsewhere, key=len)}'?"
    return suggest(key, known, otherwise="`--cfg job` lists the keys.")
