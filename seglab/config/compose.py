"""Composing a config from overrides, with clear errors for the overrides that are wrong."""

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
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins import seglab_searchpath  # noqa: F401 (registers seglab's resolvers)
from seglab.config.precedence import SET_BY, LayeredConfigLoader, nodes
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
    respelt = [respell(override) for override in overrides]
    with hydra_session(config_dir) as hydra:
        config = compose_in(hydra, config_name, respelt)
    return without_hydra(config)


@contextmanager
def hydra_session(config_dir: str | Path | None = None) -> Iterator[Hydra]:
    """Yield a temporary global Hydra instance that finds seglab's configs and `config_dir`'s.

    Any global instance that the calling application had is restored on exit.
    """
    search_path = create_config_search_path(str(config_folder() / "seglab"))
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise ConfigError(f"The config folder {folder} does not exist.")
        search_path.prepend("command-line", f"file://{folder}", anchor="schema")
        _make_importable(folder)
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
    """Compose a config, `hydra` node included, or raise a ConfigError naming the bad override."""
    try:
        config = hydra.compose_config(config_name, list(overrides), mode)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        parse_overrides(overrides, allow_sweeps=mode is RunMode.MULTIRUN)
        raise _explain(error, hydra, config_name, overrides) from None
    _refuse_unused_additions(config, hydra, config_name, overrides)
    return config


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


def _make_importable(folder: Path) -> None:
    """Add a folder to `sys.path` and PYTHONPATH, so that `_target_` can name its modules."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, str(folder)]))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _as_text(key: str, word: str) -> str:
    """Quote a value that Hydra would misread, such as a path with `~`, brackets or accents."""
    try:
        parse_overrides([f"key={word}"])
    except ConfigError:
        return quoted(word)
    return quoted(word) if _TEXT_KEY.fullmatch(key) and _NUMBER.fullmatch(word) else word


def _explain(
    error: Exception, hydra: Hydra, config_name: str, overrides: Sequence[str]
) -> ConfigError:
    """Turn Hydra's error into a few lines that name the override and the fix."""

    def keys_given(*groups: str) -> list[str]:
        return _keys(hydra, config_name, [item for item in overrides if _key_of(item) in groups])

    message = str(error).strip()
    if "transforms=null" in overrides:
        return ConfigError("There is no transforms=null. For no augmentation, use transforms=none.")
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        encoder_key = synonym("backbone", keys_given("dataset")) if group == "model" else None
        return ConfigError(_unknown_option(group, name, error.options, encoder_key))
    if unknown := re.match(r"Could not override '([^']+)'", message):
        groups = {*hydra.config_loader.list_groups(""), "checkpoint"} - {unknown[1]}
        return ConfigError(_unknown_key(unknown[1], keys_given(*groups)))
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return ConfigError(f"{message}\n{cause}".strip())


def _refuse_unused_additions(
    config: DictConfig, hydra: Hydra, config_name: str, overrides: Sequence[str]
) -> None:
    """Raise ConfigError if an override such as `+typo=1` adds a top-level key that nothing uses.

    Only top-level keys need this, since a mistyped nested key fails when its object is built.
    """
    added = {_key_of(override) for override in overrides if override.startswith("+")}
    roots = {key.partition(".")[0] for key in added} & set(config)
    roots -= {*config.hydra.runtime.choices, "hydra"}
    if not roots:
        return
    others = [item for item in overrides if _key_of(item).partition(".")[0] not in roots]
    known = _keys(hydra, config_name, others)
    for root in sorted(roots.difference(known)):
        if not re.search(rf"\$\{{\.*{re.escape(root)}\b", str(config)):
            raise ConfigError(f"Nothing reads the added key {root}. {_key_hint(root, known)}")


def _unknown_option(
    group: str, name: str, options: Sequence[str] | None, encoder_key: str | None
) -> str:
    """Say that there is no `group=name`. If the name may be an encoder's, give `encoder_key`."""
    for extra in _EXTRAS.get(group, ()):
        if name.startswith(extra):
            return f"{group}={name} is not installed. In a clone: pip install '.[{extra}]'"
    if not options:
        return f"There is no config called {Path(group, name).as_posix()}."
    listing = f"Choose from: {', '.join(options)}."
    as_encoder = f"For a network from timm, write {encoder_key}={name}." if encoder_key else ""
    advice = dict.fromkeys([suggest(name, options, otherwise=as_encoder), listing])
    return f"There is no {group}={name}. {' '.join(advice)}"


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


def _keys(hydra: Hydra, config_name: str, overrides: list[str]) -> list[str]:
    """List the dotted keys of the config that these overrides give."""
    config = hydra.compose_config(config_name, overrides, RunMode.MULTIRUN)
    keys = (key for key, _ in nodes(OmegaConf.to_container(without_hydra(config))))
    return [key for key in keys if key.partition(".")[0] != SET_BY]


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
