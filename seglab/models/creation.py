"""Creating timm networks by name, with clear errors for a wrong name, size or failed download."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from seglab.core.console import quiet
from seglab.core.errors import ConfigError, SeglabError, suggest
from seglab.core.sample import Size
from seglab.models.adapters import SegmenterAdapter

log = logging.getLogger(__name__)

TRIAL_SIZES = ((64, 96), (97, 230))
HUB_ADVICE = {
    401: "Hugging Face refused the access token. Set HF_TOKEN to a valid one.",
    403: "Hugging Face denied access. Set HF_TOKEN to a token that may read these weights.",
    429: "Hugging Face limits the rate of requests. Try later, or set HF_TOKEN for a higher limit.",
}


def create_timm_network(name: str, pretrained: bool, advice: str = "", /, **options: Any) -> Any:
    import timm

    make = partial(timm.create_model, timm_name(name), **options)
    return create_network(make, name, pretrained, advice)


def create_network(make: Callable[[bool], Any], name: str, pretrained: bool, advice: str) -> Any:
    """Return `make(pretrained)`. If the network cannot be built, add `advice` to the error."""
    try:
        with quiet("huggingface_hub", "timm"), _announcing_waits(name):
            return make(pretrained)
    except Exception as error:
        if not pretrained:
            message = f"Cannot build it on '{name}': {first_line(error)}\n{advice}"
            raise ConfigError(message.strip()) from error
        create_network(make, name, False, advice)  # To tell a bad option from a bad download.
        raise SeglabError(
            f"Could not get the pretrained weights of '{name}': {download_failure(error)}\n"
            "model.pretrained=false trains from scratch."
        ) from error


@contextmanager
def _announcing_waits(name: str) -> Iterator[None]:
    """Log each wait before huggingface_hub retries a request, and hide its other warnings."""

    def announce(record: logging.LogRecord) -> bool:
        if "retry" in (message := record.getMessage()).lower():
            log.warning("Hugging Face has not yet sent the weights of '%s'. %s", name, message)
        return False

    requests = logging.getLogger("huggingface_hub.utils._http")
    requests.addFilter(announce)
    try:
        with quiet(requests.name, level=logging.WARNING):
            yield
    finally:
        requests.removeFilter(announce)


def download_failure(error: BaseException) -> str:
    """Return the cause of a failed download, and a line of advice."""
    cause: BaseException | None = error
    while cause is not None:  # huggingface_hub wraps most refusals in "check your connection".
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in HUB_ADVICE:
            return f"HTTP status {status}.\n{HUB_ADVICE[status]}"
        cause = cause.__cause__
    advice = "Run once where they can be downloaded, or copy Hugging Face's cache (HF_HOME) here."
    return f"{first_line(error)}\n{advice}"


def timm_name(name: str) -> str:
    """Validate a timm model name, and remove segmentation-models-pytorch's `tu-` prefix."""
    import timm

    name = name.removeprefix("tu-")
    if not timm.is_model(name):
        raise ConfigError(f"timm has no model '{name}'. {suggest_name(name, timm.list_models())}")
    return name


def validate_input_size(
    model: nn.Module, name: str, channels: int, size: Size | Literal["any"]
) -> None:
    """Raise an error if a timm model with a fixed input size cannot run on images of `size`."""
    import timm

    config = timm.get_pretrained_cfg(name.removeprefix("tu-"))
    segments = isinstance(model, SegmenterAdapter)
    if not (config and config.fixed_input_size) or (size == "any" and not segments):
        return
    try:
        with torch.no_grad():
            for height, width in TRIAL_SIZES if size == "any" else [size]:
                model.eval()(torch.zeros(1, channels, height, width))
    except (AssertionError, RuntimeError, ValueError) as error:
        own = "[{},{}]".format(*config.input_size[1:])
        given = "whole images of any size" if size == "any" else f"images of {size[0]}x{size[1]}"
        raise ConfigError(
            f"model: {name} cannot take {given}: {first_line(error)}\n"
            f"Set transforms.size={own}{' tiling=windows' if segments else ''}. "
            f"For a plain ViT at any size, use model=dinov2 model.encoder={name}."
        ) from None
    model.train()


def suggest_name(name: str, known: list[str]) -> str:
    return suggest(name, known, otherwise="`timm.list_models()` lists the names.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
