"""Decides which value wins in a training config: the user's, the autotuned one, or the default.

The user's settings come first. They are everything on the command line, in the user's own config
files and in an `experiment=` file, and their keys are listed under `set_by` when the config is
composed. Autotuned settings are merged in later, and replace only seglab's defaults.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra._internal.config_repository import IConfigRepository
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from seglab.autotune.choices import ADDED_KEYS, Choice, UserSettings
from seglab.config.build import plain
from seglab.config.from_checkpoint import SavedConfigLoader
from seglab.core.locations import config_folder

SET_BY = "set_by"
"""The config key that maps each key the user set to where it was set, lowest precedence first."""
COMMAND_LINE = "command line"
RUN_CONFIG = "config"
"""The config file that a run saves. After a time budget, it sets both `minutes` and `steps`."""
DEFAULT_PROVIDERS = ("hydra", "main", "seglab")
"""Hydra's provider names for the config folders that are Hydra's or seglab's, not the user's."""
UNAUGMENTED_CROPS = ("random_crop", "eval_resize")
"""The training transforms that `transforms=none` keeps, besides those that evaluation also has."""
SUGGESTED_KEYS = {
    "dataset.suggested.size": "transforms.size",
    "dataset.suggested.batch_size": "batch_size",
    "dataset.suggested.steps": "steps",
    "dataset.suggested.pretrained": "model.pretrained",
}
"""A user who overrides a dataset's suggestion counts as having set the key that it is for."""


class LayeredConfigLoader(SavedConfigLoader):
    """A Hydra config loader that records which keys the user set, so that autotuning skips them.

    They are stored under `set_by`, and only in configs that can be autotuned.
    """

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *more: Any, **options: Any
    ) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(overrides)
        typed = {each.key_or_group: each for each in parsed}
        pipeline = typed["transforms"].value() if "transforms" in typed else None
        # `transforms=default` is left out, so that a recipe's or a checkpoint's pipeline stays.
        left_out = pipeline == "default"
        if pipeline == "none" and "experiment" in typed:
            # So is `none`, if dropping transforms turns the recipe's pipeline into its evaluation.
            recipe = [str(typed["experiment"].input_line)]
            own = self.load_configuration(config_name, recipe, *more, **options)
            is_subset = own.transforms.eval.keys() <= own.transforms.train.keys()
            left_out = is_subset and "transforms" in own.get(SET_BY, ())
        self._parsed = [x for x in parsed if not (left_out and x.key_or_group == "transforms")]
        self._unaugmented, self._user_keys = pipeline == "none", list[tuple[str, str]]()
        kept = [str(each.input_line) for each in self._parsed]
        config = super().load_configuration(config_name, kept, *more, **options)
        if left_out:
            task = [each.input_line for each in parsed if not each.is_hydra_override()]
            config.hydra.overrides.task = task
        if "auto" not in config:
            return config
        for each in self._parsed:
            self._user_keys += [(k, COMMAND_LINE) for k in _leaves(each.value(), each.key_or_group)]
        set_by: dict[str, str] = {}
        for key, source in self._user_keys:
            set_by.pop(key, None)
            # An option such as `model=auto` asks for autotuning, so it is not a user setting.
            is_automatic = str(config.hydra.runtime.choices.get(key)).startswith("auto")
            if not is_automatic and not key.startswith("hydra"):
                set_by[key] = source
        with open_dict(config):
            config[SET_BY] = set_by
        return config

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        for default in defaults:
            path = str(default.config_path)
            file = repo.load_config(path)
            if file and (file.provider not in DEFAULT_PROVIDERS or path.startswith("experiment/")):
                entries = (e for e in file.defaults_list or () if isinstance(e, GroupDefault))
                groups = [str(entry.group).lstrip("/") for entry in entries if not entry.package]
                leaves = _leaves(OmegaConf.to_container(file.config), default.package)
                self._user_keys += [(key, path) for key in (*groups, *leaves) if key]
        config = super()._compose_config_from_defaults_list(defaults, repo)
        if self._unaugmented:  # It also removes the augmentation that a recipe sets.
            transforms = config.transforms
            for name in transforms.train.keys() - {*transforms.eval, *UNAUGMENTED_CROPS}:
                transforms.train[name] = None
            transforms.pop("batch", None)
            transforms.update({key: 1.0 for key in transforms if key.startswith("aug_scale_")})
        for override in self._parsed if "auto" in config else ():
            key = override.key_or_group
            if key in ADDED_KEYS and not override.is_add() and _has_place(config, f"+{key}"):
                # Hydra changes or deletes only keys that exist, and deletes none that is null.
                OmegaConf.update(config, key, {} if override.is_delete() else None, force_add=True)
        return config


def user_settings(config: DictConfig) -> UserSettings:
    """Return the config's values, and the keys that the user has set."""
    values = _leaves(OmegaConf.to_container(config))
    for key, value in values.items():
        # seglab's own resolvers would import timm, and autotuning does not need their values.
        if str(value).startswith("${") and not value.startswith("${seglab."):
            node = OmegaConf.select(config, key, throw_on_resolution_failure=False)
            values[key] = OmegaConf.to_object(node) if OmegaConf.is_config(node) else node
    keys = set(config.get(SET_BY, ()))
    if values["steps"] is None:  # `steps=null` asks for the steps to be chosen.
        keys.discard("steps")
    return UserSettings(values, {SUGGESTED_KEYS.get(key, key) for key in keys})


def sets_length(config: DictConfig) -> bool:
    """Return whether the user has given the run's length, in minutes, epochs or steps."""
    user = user_settings(config)
    return user.has("minutes") or user.has("epochs") or user.sets("steps")


def with_choices(config: DictConfig, choices: Sequence[Choice]) -> tuple[DictConfig, list[Choice]]:
    """Merge autotuned settings into a copy of the config, without replacing the user's settings.

    Return the new config and the choices that were applied. Keys that do not apply to this config
    are skipped. So is a choice such as `model=pyramid`, if the user has configured that group.
    """
    user, config = user_settings(config), copy.deepcopy(config)
    applied = []
    with open_dict(config):
        for choice in choices:
            values = {}
            for key, value in choice.values.items():
                group = key.partition(".")[0]
                if group in choice.options and user.owns(group):
                    continue
                if key in choice.options:
                    own = {n: config[key][n] for n in config[key] if user.sets(f"{key}.{n}")}
                    config[key] = group_option(key, value) | own
                elif user.sets(key.lstrip("+")) or not _has_place(config, key):
                    continue
                else:
                    OmegaConf.update(config, key.lstrip("+"), value, merge=False)
                values[key] = value
            if values:
                applied.append(Choice(values, choice.reason))
                config.auto = False  # So that rerunning the saved config does not autotune again.
    return config, applied


def resolve(config: DictConfig) -> dict[str, Any]:
    """Convert a training config to plain dicts, and settle conflicting limits on the run's length.

    If `minutes` conflicts with `steps` or `epochs`, the lower-precedence one becomes None (the
    command line beats a file). The bookkeeping key `set_by` is dropped.
    """
    resolved = plain(config)
    set_by = resolved.pop(SET_BY, {})
    sources = list(set_by.values())
    counts = [key for key in ("steps", "epochs") if resolved[key] is not None]
    if resolved["minutes"] is None and not counts:
        resolved["steps"] = resolved["dataset"]["suggested"]["steps"]
    for key in counts if resolved["minutes"] is not None else ():
        own, other = (sources.index(set_by[k]) if k in set_by else -1 for k in (key, "minutes"))
        if own < other:
            resolved[key] = None
        elif own > other or set_by.get(key) == RUN_CONFIG:
            resolved["minutes"] = None
    return resolved


def group_option(group: str, name: str) -> Any:
    """Load seglab's config file `GROUP/NAME.yaml` as a dict, with its interpolations unresolved."""
    file = config_folder() / "seglab" / group / f"{name}.yaml"
    option: Any = OmegaConf.to_container(OmegaConf.load(file))
    base, *_ = option.pop("defaults", [None])
    return (group_option(group, base) if base else {}) | option


def _has_place(config: DictConfig, key: str) -> bool:
    """Whether Hydra would accept this override: a plain `key` must exist, and `+key` must not."""
    parent, _, name = key.lstrip("+").rpartition(".")
    node = OmegaConf.select(config, parent)
    return isinstance(node, DictConfig) and (name in list(node)) != key.startswith("+")


def nodes(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for every entry of nested mappings, each parent first."""
    for name, child in tree.items() if isinstance(tree, Mapping) else ():
        yield f"{prefix}{name}", child
        yield from nodes(child, f"{prefix}{name}.")


def _leaves(node: Any, key: str | None = None) -> dict[str, Any]:
    """Return the leaves of the node at `key`, by dotted key. An empty mapping is a leaf."""
    entries = nodes({key: node} if key else node)
    return {name: child for name, child in entries if not (isinstance(child, Mapping) and child)}
