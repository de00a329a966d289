"""Creating a library's network by name, with errors that tell a typo from a failed download."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from seglab.core.console import quiet
from seglab.core.errors import ConfigError, SeglabError, suggest


def create_network(make: Callable[[bool], nn.Module], name: str, pretrained: bool) -> Any:
    """Build the model. If that fails, a try without weights tells bad options from no network."""
    if pretrained:
        try:
            with quiet("huggingface_hub", "timm"):
                return make(True)
        except Exception as error:
            create_network(make, name, pretrained=False)
            raise SeglabError(
                f"Could not get the pretrained weights of '{name}': {first_line(error)}\n"
                "Run once where Hugging Face can be reached, or copy its cache (HF_HOME) here; "
                "model.pretrained=false trains from scratch."
            ) from error
    try:
        return make(False)
    except Exception as error:
        raise ConfigError(f"Cannot build it on '{name}': {first_line(error)}") from error


def timm_name(name: str) -> str:
    """The name as timm knows it, without segmentation-models-pytorch's `tu-`."""
    import timm

    name = name.removeprefix("tu-")
    if not timm.is_model(name):
        raise ConfigError(f"timm has no model '{name}'. {nearest_name(name, timm.list_models())}")
    return name


def nearest_name(name: str, known: list[str]) -> str:
    """A hint for a misspelt name, which never lists the thousand known ones."""
    hint = suggest(name, known)
    return hint if hint.startswith("Did") else "`timm.list_models()` lists the names."


def first_line(error: Exception) -> str:
    """The gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
