"""Builds objects from config nodes, checking each key and value against the callee's signature."""

import dataclasses
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import pydantic
from hydra.utils import get_object
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from seglab.core.console import quiet
from seglab.core.errors import ConfigError, suggest
from seglab.core.value_ranges import option_ranges

Built = TypeVar("Built")

TARGET = "_target_"
_COERCION = pydantic.ConfigDict(
    arbitrary_types_allowed=True, coerce_numbers_to_str=True, extra="forbid"
)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_type_hints = cache(get_type_hints)


def plain(node: Any) -> Any:
    """Return a copy of a config node as plain dicts and lists, with interpolations resolved."""
    if OmegaConf.is_config(node):
        with explaining_value_errors():
            return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    if isinstance(node, Mapping):
        return {key: plain(value) for key, value in node.items()}
    if isinstance(node, list):
        return [plain(value) for value in node]
    return node


@contextmanager
def explaining_value_errors() -> Iterator[None]:
    """Turn OmegaConf's errors about missing or unresolvable values into one-line ConfigErrors."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is required. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def build(node: Any, key: str, /, **provided: Any) -> Any:
    """Instantiate a config node: call its `_target_` with its other keys and with `provided`.

    `key` is the node's dotted path in the config, for error messages.
    """
    target, options = split_target(node, key)
    return construct(target, options, key, **provided)


def split_target(node: Any, key: str) -> tuple[Any, dict[str, Any]]:
    """Return the class or function that a config node's `_target_` names, and its other keys."""
    options = plain(node)
    if not isinstance(options, dict) or TARGET not in options:
        raise ConfigError(f"{key} must be a mapping with a {TARGET}, but is {options!r}.")
    return import_target(options.pop(TARGET), key), options


def import_target(path: str, key: str) -> Callable[..., Any]:
    """Import the class or function at a dotted path. `key` is the config key that errors name."""
    try:
        # Lightning ships the same classes in two packages, and seglab needs pytorch_lightning's.
        path = re.sub(r"^lightning\.pytorch\.", "pytorch_lightning.", str(path))
        with quiet("hydra.utils", level=logging.CRITICAL):  # Hydra also logs the error.
            target = get_object(path)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"{key}.{TARGET}: cannot import '{path}' ({error.__cause__ or error}).\n"
            "Check the spelling. Your own modules are found in the current folder, "
            "in the -cd folder and on PYTHONPATH."
        ) from None
    if not callable(target):
        raise ConfigError(f"{key}.{TARGET}: '{path}' is not a class or a function.")
    return target


def construct(target: Callable[..., Built], options: Any, key: str, /, **provided: Any) -> Built:
    """Call `target` with a config's `options`, after checking them against its signature.

    `provided` holds further arguments, which are not checked. `key` is for error messages.
    """
    if not isinstance(options, Mapping):
        raise ConfigError(f"{key}={options} is not valid: it is a section. Set {key}.KEY=VALUE.")
    given = {name: value for name, value in plain(options).items() if name not in provided}
    check_keys(target, given, key)
    for name, parameter in inspect.signature(target).parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind in _BY_NAME
        if is_required and name not in (*given, *provided):
            raise ConfigError(f"{key}.{name} is required. Add +{key}.{name}=VALUE.")
    # The type hints of third-party code, other than dataclasses, are often too strict to enforce.
    is_ours = getattr(target, "__module__", "").partition(".")[0] == "seglab"
    is_dataclass, prefix = dataclasses.is_dataclass(target), f"{key}." if key else ""
    annotated: Any = target.__init__ if inspect.isclass(target) and not is_dataclass else target
    hints = _type_hints(annotated) if is_ours or is_dataclass else {}
    arguments = {n: convert(x, hints.get(n, Any), f"{prefix}{n}") for n, x in given.items()}
    for name, valid in (option_ranges(annotated) if hints else {}).items():
        valid.check(f"{prefix}{name}", arguments.get(name))
    # A third-party constructor may refuse a value with any of these exceptions.
    refusals = (ConfigError,) if is_ours else (ValueError, TypeError, AssertionError)
    try:
        return target(**arguments, **provided)
    except refusals as error:
        message = str(error)
        raise ConfigError(message if message.startswith(key) else f"{key}: {message}") from None


def construct_from_root(target: Any, config: Any) -> Any:
    """Build the dataclass `target` from the top-level config keys that match its field names."""
    options = {field.name: config[field.name] for field in dataclasses.fields(target)}
    return construct(target, options, "")


def convert(value: Any, annotation: Any, key: str) -> Any:
    """Convert a config value to the annotated type, building each `_target_` inside it."""
    if isinstance(value, dict) and TARGET in value:
        value = build(value, key)
    elif isinstance(value, dict):
        value = {name: convert(item, Any, f"{key}.{name}") for name, item in value.items()}
    elif isinstance(value, list):
        value = [convert(item, Any, f"{key}.{index}") for index, item in enumerate(value)]
    is_union = get_origin(annotation) in (Union, UnionType)
    choices = get_args(annotation) if is_union else (annotation,)
    if isinstance(value, dict):
        for choice in choices:
            if isinstance(choice, type) and dataclasses.is_dataclass(choice):
                return construct(choice, value, key)
    if isinstance(value, bool) and bool not in choices and (int in choices or float in choices):
        raise ConfigError(f"{key}={value} is not valid: it should be a number.")
    if type(value) in choices or annotation is Any or dataclasses.is_dataclass(value):
        return value
    if Path in choices and isinstance(value, int):
        value = str(value)
    try:
        # pydantic refuses `config` for a bare dataclass type, so the type is wrapped in a tuple.
        adapter: Any = pydantic.TypeAdapter(tuple[annotation], config=_COERCION)
        (converted,) = adapter.validate_python((value,))
    except pydantic.ValidationError as error:
        reasons = ", or ".join(dict.fromkeys(map(_reason, error.errors())))
        raise ConfigError(f"{key}={value!r} is not valid: {reasons}.") from None
    return converted.expanduser() if isinstance(converted, Path) else converted


def check_keys(target: Any, given: Iterable[str], key: str, *also_known: str) -> None:
    """Raise ConfigError if `target` takes no argument by one of the names in `given`."""
    parameters = inspect.signature(target).parameters.values()
    known = {*(each.name for each in parameters if each.kind in _BY_NAME), *also_known}
    unknown = [str(name) for name in given if name not in known]
    if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters):
        raise ConfigError(f"{key}.{unknown[0]} is not an option. {suggest(unknown[0], known)}")


def _reason(detail: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors about a value, in the words of a config."""
    part = detail["loc"][-1]
    if detail["type"] == "unexpected_keyword_argument":
        return f"'{part}' is not an option"
    if detail["type"] == "missing":
        return "it has too few items" if isinstance(part, int) else f"it lacks {part}"
    reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
    return reason.replace("Input should", "it should").replace("tuple", "list")
