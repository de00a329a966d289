"""Explaining overrides that Hydra refuses, and catching the ones that it lets through."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from seglab.config.layers import SET_BY
from seglab.core.errors import ConfigError, suggest

_EXTRAS = {"hydra/launcher": ("joblib", "submitit"), "hydra/sweeper": ("optuna",)}


def explain_composition(
    error: Exception, hydra: Hydra, config_name: str, overrides: Sequence[str]
) -> ConfigError:
    """Hydra's error as a few lines that name the override and the fix."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return ConfigError(_unknown_option(error.missing_cfg_file, error.options))
    if isinstance(error, OverrideParseException) and "=" not in str(error.override):
        return ConfigError(
            f"Cannot read the override {error.override}\n"
            "Write KEY=VALUE, such as checkpoint=FILE. Quote a glob, or the shell expands it."
        )
    if isinstance(error, OverrideParseException):
        return ConfigError(
            f"Cannot read the override {error.override}\n"
            "Write KEY=VALUE. Quote a value that holds commas or brackets: \"KEY='a,b'\"."
        )
    if unknown := re.match(r"Could not override '([^']+)'", message):
        return ConfigError(_unknown_key(unknown[1], hydra, config_name, overrides))
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", message):
        return _several_values(ambiguous[1])
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return ConfigError(f"{message}\n{cause}".strip())


def refuse_unused_additions(
    config: DictConfig, hydra: Hydra, config_name: str, overrides: Sequence[str]
) -> None:
    """Refuse `+typo=1` at the top level, where no object is built that could notice it."""
    added = {_key_of(override) for override in overrides if override.startswith("+")}
    roots = {key.partition(".")[0] for key in added} & set(config)
    roots -= set(config.hydra.runtime.choices)
    if not roots:
        return
    others = [item for item in overrides if _key_of(item).partition(".")[0] not in roots]
    known = {str(key) for key in hydra.compose_config(config_name, others, RunMode.MULTIRUN)}
    text = OmegaConf.to_yaml(config)
    for root in sorted(roots - known):
        if not re.search(rf"\$\{{\.*{re.escape(root)}\b", text):
            raise ConfigError(f"Nothing reads the added key {root}. {suggest(root, known)}")


def refuse_several_values(overrides: Sequence[str]) -> None:
    """Refuse an override that only a sweep could take."""
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.is_sweep_override():
            raise _several_values(str(override.input_line))


def _several_values(override: str) -> ConfigError:
    return ConfigError(
        f"{override} gives several values.\n"
        "Add -m to sweep them, write KEY=[a,b] for a list, or \"KEY='a,b'\" for text."
    )


def _unknown_option(missing: str, options: Sequence[str] | None) -> str:
    group, _, name = missing.rpartition("/")
    for extra in _EXTRAS.get(group, ()):
        if name.startswith(extra):
            return f"{group}={name} is not installed. In a clone: pip install '.[{extra}]'"
    if not options:
        return f"There is no config called {missing}."
    listing = f"Choose from: {', '.join(options)}."
    advice = dict.fromkeys([suggest(name, options), listing])
    return f"There is no {group}={name}. {' '.join(advice)}"


def _unknown_key(key: str, hydra: Hydra, config_name: str, overrides: Sequence[str]) -> str:
    groups = {*hydra.config_loader.list_groups(""), "checkpoint"}
    choices = [item for item in overrides if _key_of(item) in groups - {key}]
    config = hydra.compose_config(config_name, choices, RunMode.MULTIRUN)
    paths = _paths(OmegaConf.to_container(config))
    known = [path for path in paths if path[0] not in ("hydra", SET_BY)]
    if tuple(key.split(".")) in known:
        return f"The value of {key} has a key that it lacks so far. To add it, write +{key}=VALUE."
    parent, _, leaf = key.rpartition(".")
    elsewhere = [".".join(path) for path in known if path[-1] == leaf]
    siblings = [path[-1] for path in known if ".".join(path[:-1]) == parent]
    near = difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.75)
    guesses = (
        [f"{parent}.{name}".lstrip(".") for name in near]
        or sorted(elsewhere, key=len)
        or difflib.get_close_matches(key, [".".join(path) for path in known], n=1)
    )
    advice = f"Did you mean '{guesses[0]}'?" if guesses else "`--cfg job` lists the keys."
    return f"There is no key {key}. {advice}\nTo add a new key, such as a step, write +{key}=VALUE."


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _paths(node: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield (*prefix, str(name))
            yield from _paths(child, (*prefix, str(name)))
