"""The `loader.*` config options: sample order, and copying the dataset to a local disk."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import NonNegativeInt, PositiveInt, Range
from seglab.io.cache import MAX_DISK_USAGE


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """Options for sample order and for copying the dataset to local disk (docs/loading.md)."""

    shuffle: bool | None = True
    shuffle_seed: NonNegativeInt | None = None
    drop_last: bool = True
    drop_remainder: bool | None = None
    balance_classes: bool | None = None
    echo: PositiveInt | None = None
    sampler: Any = None
    duplicate_act_worker_data: bool = False
    use_fast_dataloader: bool = False
    target_transform: Any = None
    use_worker_cache: bool = False
    worker_cache_root: Path | None = None
    worker_cache_limit: Annotated[float, Range(0, 1, exclude_low=True)] = MAX_DISK_USAGE
    force_worker_cache: bool = False

    def __post_init__(self) -> None:
        if self.sampler is not None and not _is_sampler(self.sampler):
            raise ConfigError(
                f"sampler must be a list of indices or the _target_ of a sampler that can be "
                f"iterated again each epoch, not {self.sampler!r}."
            )
        reordering = "balance_classes" if self.balance_classes else "echo" if self.echo else None
        if reordering and (self.sampler is not None or self.shuffle is False):
            raise ConfigError(
                f"{reordering} sets the order of the samples. "
                "Leave loader.sampler at null and loader.shuffle at true."
            )
        if self.target_transform is not None and not callable(self.target_transform):
            raise ConfigError(
                f"target_transform needs the _target_ of a callable, not {self.target_transform!r}."
            )

    @property
    def drops_last(self) -> bool:
        """The value of `drop_last`, or of its alias `drop_remainder` if that is set."""
        return self.drop_last if self.drop_remainder is None else self.drop_remainder


def _is_sampler(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(index, int) for index in value)
    if isinstance(value, str | dict) or hasattr(value, "__next__"):
        return False
    return isinstance(value, Iterable)
