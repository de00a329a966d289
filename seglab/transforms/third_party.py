"""Other people's code as a step: torchvision's v2 transforms, and any callable."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Array, Sample
from seglab.transforms import tensors
from seglab.transforms.frame import ChannelError, Frame
from seglab.transforms.probing import Findings, probe
from seglab.transforms.resample import cast_like
from seglab.transforms.seeding import seeded
from seglab.transforms.step import Layout, Step, check_may_turn
from seglab.transforms.tracking import move_together

Input = Literal["tensor", "pillow", "array"]

TRIALS = 128
"""Enough to catch a move that is made one time in twenty."""
TRACKED_TRIALS = 16
"""For transforms that the mask follows whether or not a trial catches their moves."""
CONVERTERS: dict[str, Callable[[Array], Any]] = {
    "tensor": tensors.to_tensor,
    "pillow": tensors.to_pillow,
    "array": np.array,
}


@dataclass(frozen=True, repr=False)
class BoundFunction:
    """A function with its further arguments; it is called with the image first."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"{self.function!r} cannot be called.")

    def __call__(self, image: Any, **more: Any) -> Any:
        return self.function(image, *self.args, **self.kwargs, **more)

    def __repr__(self) -> str:
        named = [f"{name}={value!r}" for name, value in self.kwargs.items()]
        shown = ", ".join([*map(repr, self.args), *named])
        return f"{getattr(self.function, '__name__', self.function)}({shown})"


@dataclass(frozen=True)
class ThirdPartyTransform(Step):
    """Runs a transform under seeded global generators, and keeps the mask with the image.

    What it does to size, range and geometry is found out by trying it when the recipe is built.
    """

    transform: Callable[..., Any]
    input: Input = "tensor"
    _findings: dict[Layout, Findings] = field(default_factory=dict, repr=False, compare=False)

    random: ClassVar[bool] = True

    def apply(self, frame: Frame, rng: Random) -> None:
        original = frame.image
        if original.dtype == np.uint16:
            # Few kernels take 16-bit integers.
            frame.image = original / np.float32(65535)
        with seeded(rng.getrandbits(32)):
            self._call(frame)
        findings = self._findings.values()
        if original.dtype == np.uint16 and any(found.keeps_integers for found in findings):
            frame.image = cast_like(frame.image * 65535, original)
        maps = [frame.mask, *frame.extras.values()]
        if any(array is not None and array.shape[:2] != frame.size for array in maps):
            raise ConfigError(self._left_behind())

    def after(self, layout: Layout) -> Layout:
        found = self._probe(layout)
        if found.channels != layout.channels and layout.for_model:
            raise ChannelError(
                f"It turns {counted(layout.channels, 'channel')} into {found.channels}, but the "
                "model is built for the data set's. Set dataset.channels instead."
            )
        if found.moves:
            check_may_turn(layout)
            maps_follow = self._moves_maps or (self._takes_mask and not layout.extras)
            if (layout.masked or layout.extras) and not maps_follow:
                raise ConfigError(self._left_behind())
        if self._moves_maps and found.spoils_mask:
            raise ConfigError(
                "It changes the mask as if it were an image. Make it return any "
                "tv_tensors.Mask as it is, unless it moves pixels."
            )
        if layout.values == "normalised" and found.clamps:
            raise ConfigError("It clamps values to 0..1, so it cannot follow normalisation.")
        return replace(layout, size=found.size, values=found.values, channels=found.channels)

    def needs_floats(self, layout: Layout) -> bool:
        return not self._works(layout) and self._works(replace(layout, values="zero_to_one"))

    def changed(self) -> dict[str, object]:
        return {"transform": " ".join(repr(self.transform).split())}

    @property
    def _moves_maps(self) -> bool:
        """Whether the mask and extra maps follow it, whatever it does."""
        return isinstance(self.transform, v2.Transform)

    @cached_property
    def _takes_mask(self) -> bool:
        function = getattr(self.transform, "function", self.transform)
        try:
            return "mask" in inspect.signature(getattr(function, "forward", function)).parameters
        except ValueError:  # Functions written in C have no signature.
            return False

    def _call(self, frame: Frame) -> None:
        image = CONVERTERS[self.input](frame.image)
        if isinstance(self.transform, v2.Transform):
            image = tv_tensors.Image(image) if self.input == "tensor" else image
            result = move_together(self.transform, image, frame)
        elif self._takes_mask and frame.mask is not None:
            result, moved = self.transform(image, mask=self._as_input(frame.mask))
            frame.mask = tensors.native_array(moved).astype(frame.mask.dtype)
        else:
            result = self.transform(image)
        frame.image = tensors.image_array(result)
        if self.input == "tensor" and frame.image.dtype.kind == "f":
            frame.is_tensor = True

    def _as_input(self, mask: Array) -> Any:
        mask = mask.astype(np.int32) if mask.dtype == np.uint16 else mask.copy()
        if self.input == "pillow":
            return tensors.to_pillow(mask[..., None])
        return torch.from_numpy(mask) if self.input == "tensor" else mask

    def _probe(self, layout: Layout) -> Findings:
        if layout not in self._findings:
            trials = TRACKED_TRIALS if self._moves_maps else TRIALS
            self._findings[layout] = probe(self._try, layout, trials)
        return self._findings[layout]

    def _try(self, sample: Sample, seed: int) -> Sample:
        frame = Frame(sample)
        with seeded(seed):
            self._call(frame)
        return frame.result()

    def _works(self, layout: Layout) -> bool:
        try:
            probe(self._try, layout, trials=1)
        except ConfigError:
            return False
        return True

    def _left_behind(self) -> str:
        return (
            f"{self.changed()['transform']} moves pixels, and the mask or extra maps would stay "
            "behind. Use a torchvision.transforms.v2 transform or a built-in step; or, with no "
            "extra maps, give it a `mask` parameter and return the image and the mask."
        )
