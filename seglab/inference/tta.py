"""Test-time augmentation: asking the model about several sizes and the mirror image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from seglab.core.errors import ConfigError

LARGEST_SCALE = 8


@dataclass(frozen=True)
class TTA:
    """The views of an image whose class probabilities are averaged."""

    scales: tuple[float, ...] = (1.0,)
    flip: bool = False

    def __post_init__(self) -> None:
        if not self.scales or not all(0 < scale <= LARGEST_SCALE for scale in self.scales):
            raise ConfigError(
                f"scales must be factors above 0 and up to {LARGEST_SCALE}, such as "
                f"[0.75,1,1.25], not {list(self.scales)}."
            )

    @property
    def rescales(self) -> bool:
        """Whether any view has another size than the image."""
        return self.scales != (1.0,)

    def describe(self) -> dict[str, Any] | None:
        """The entry for the scores' protocol: None if the image is only seen as it is."""
        if not self.rescales and not self.flip:
            return None
        return {"scales": list(self.scales), "flip": self.flip}
