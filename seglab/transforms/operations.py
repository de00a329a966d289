"""The operations that automatic policies choose from, at torchvision's strengths."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from seglab.core.sample import Array, Size
from seglab.transforms import colour

GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
ENHANCEMENTS = {
    "Brightness": colour.brightness,
    "Color": colour.saturation,
    "Contrast": colour.contrast,
    "Sharpness": colour.sharpness,
}
TONAL = ("Posterize", "Solarize", "AutoContrast", "Equalize")
WITHOUT_STRENGTH: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda image: image,
    "AutoContrast": colour.autocontrast,
    "Equalize": colour.equalize,
    "Invert": colour.invert,
}


@dataclass(frozen=True)
class Reach:
    """What each operation does at full strength. A strength runs from -1 to 1."""

    shear: float = 0.3
    shift_share: float = 150 / 331
    shift_pixels: float = 0.0
    degrees: float = 30.0
    enhancement: float = 0.9
    bits: tuple[int, int] = (8, 4)
    """The bits that Posterize keeps at no strength and at full strength."""

    def matrix(self, name: str, strength: float, size: Size) -> Array:
        """A geometric operation, as the map from an output pixel's (x, y) to its source."""
        matrix = np.eye(2, 3)
        axis = int(name.endswith("Y"))
        if name.startswith("Shear"):
            # About the image's corner, which is half a pixel from the first pixel's centre.
            matrix[axis, 1 - axis] = shear = self.shear * strength
            matrix[axis, 2] = shear / 2
        elif name.startswith("Translate"):
            farthest = self.shift_share * size[1 - axis] + self.shift_pixels
            matrix[axis, 2] = -int(round(farthest * strength, 6))
        else:
            angle = math.radians(self.degrees * strength)
            matrix[:, :2] = [
                [math.cos(angle), -math.sin(angle)],
                [math.sin(angle), math.cos(angle)],
            ]
            centre = (np.array(size[::-1]) - 1) / 2
            matrix[:, 2] = centre - matrix[:, :2] @ centre
        return matrix

    def change(self, name: str, strength: float) -> Callable[[Array], Array]:
        """A colour operation. Posterize and Solarize have no direction, and ignore the sign."""
        if name in ENHANCEMENTS:
            return partial(ENHANCEMENTS[name], factor=1 + self.enhancement * strength)
        if name == "Posterize":
            most, least = self.bits
            return partial(colour.posterize, bits=round(most - (most - least) * abs(strength)))
        if name == "Solarize":
            return partial(colour.solarize, threshold=1 - abs(strength))
        return WITHOUT_STRENGTH[name]
