"""Describe a dataset's classes, and convert mask values or colours to class indices."""

from __future__ import annotations

import dataclasses
import html
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import cv2
import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.formatting import counted, for_shell
from seglab.core.sample import Array, Label, classes_of

Colour = tuple[int, int, int]

# Class 1 is often the only class drawn, so it gets a colour that is rare in images.
FIRST_COLOURS = ((255, 136, 0), (0, 238, 255))
LEVELS = range(0, 256, 17)
MIN_CONSECUTIVE_DISTANCE = 0.2
"""The minimum distance, in the OKLab colour space, between the colours of classes n and n + 1."""
RGB_TO_CONES = (
    (0.4122214708, 0.5363325363, 0.0514459929),
    (0.2119034982, 0.6806995451, 0.1073969566),
    (0.0883024619, 0.2817188376, 0.6299787005),
)
CONES_TO_OKLAB = (
    (0.2104542553, 0.7936177850, -0.0040720468),
    (1.9779984951, -2.4285922050, 0.4505937099),
    (0.0259040371, 0.7827717662, -0.8086757660),
)


@cache
def distinct_colours(count: int) -> tuple[Colour, ...]:
    """Return `count` RGB colours that are easy to tell apart, chosen by Glasbey's method."""
    candidates = list(itertools.product(LEVELS, LEVELS, LEVELS))
    points = _oklab(np.array(candidates))
    # Dark, pale and grey tints are hard to see in an overlay.
    vivid = (points[:, 0] > 0.45) & (points[:, 0] < 0.95) & (np.hypot(*points[:, 1:].T) > 0.1)
    points[:, 0] *= 0.7  # An overlay also hides much of a difference in lightness.
    nearest = np.where(vivid, np.inf, 0)
    chosen: list[Colour] = []
    best = 0
    while len(chosen) < count and nearest.any():
        if len(chosen) < len(FIRST_COLOURS):
            best = candidates.index(FIRST_COLOURS[len(chosen)])
        chosen.append(candidates[best])
        distances = np.linalg.norm(points - points[best], axis=1).round(9)
        nearest = np.minimum(nearest, distances)
        best = int(np.where(distances < MIN_CONSECUTIVE_DISTANCE, nearest / 100, nearest).argmax())
    return tuple(itertools.islice(itertools.cycle(chosen), count))


def _oklab(colours: Array) -> Array:
    levels = colours / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return np.cbrt(linear @ np.transpose(RGB_TO_CONES)) @ np.transpose(CONES_TO_OKLAB)


UNKNOWN_LABELS_SHOWN = 4
NO_DATA = -9999
"""The value of missing (nodata) pixels in a raw mask. It is converted to the ignore label."""
PIXELS_AT_ONCE = 2**24


@dataclass(frozen=True)
class LabelScheme:
    """A dataset's class names and colours, and the mapping from mask values to class indices."""

    name: str
    names: tuple[str, ...]
    colours: tuple[Colour, ...] = ()
    """The colour in which each class is drawn. If empty, distinct colours are chosen."""
    ignore_label: int = 255
    stored_values: tuple[tuple[int, int], ...] = ()
    """Pairs of (value in a mask file, class index or `ignore_label`). Empty keeps the values."""
    stored_colours: tuple[tuple[Colour, int], ...] = ()
    """For colour-coded masks: pairs of (RGB colour in the file, class index or `ignore_label`)."""
    void_class: int | None = None
    """The index of a class that is trained on, but left out of the metrics, if there is one."""
    soft: bool = False
    """Whether masks are alpha mattes, which hold the opacity of class 1 and not class indices."""
    ignores_others: bool = False
    """Whether unknown mask values and colours become `ignore_label` instead of raising an error."""

    def __post_init__(self) -> None:
        if not self.colours:
            object.__setattr__(self, "colours", distinct_colours(self.num_classes))
        if len(self.colours) != self.num_classes:
            given = counted(len(self.colours), "colour")
            raise ConfigError(f"{self.num_classes} classes have {given}.")
        if self.ignore_label < self.num_classes:
            raise ConfigError(
                f"ignore_label is {self.ignore_label}, but must be above the last class, "
                f"{self.num_classes - 1}. To leave out a low value, use "
                f"dataset.zero_is_unlabelled=true or {label_map_override('VALUE:ignore')}."
            )

    @property
    def num_classes(self) -> int:
        return len(self.names)

    @property
    def background(self) -> int | None:
        """The class that overlays leave uncoloured: one named like "background", or "class 0"."""
        named = (number for number, name in enumerate(self.names) if is_background_name(name))
        return next(named, 0 if self.names[:1] in (("class 0",), ("0",)) else None)

    @property
    def dtype(self) -> type[np.unsignedinteger[Any]]:
        return np.uint8 if self.ignore_label <= 255 else np.uint16

    def name_of(self, label: Label) -> str:
        """Return the class name for an image's label. Multi-label names are joined by `|`."""
        return " | ".join(self.names[number] for number in classes_of(label)) or "(no class)"

    def target_of(self, label: Label) -> Array:
        """Convert an image's label to a training target: a class index, or a multi-hot vector."""
        if not isinstance(label, tuple):
            return np.array(label, np.int32)
        target = np.zeros(self.num_classes, np.int32)
        target[list(label)] = 1
        return target

    def encode(
        self, raw_mask: Array, file: object = "mask", nodata_mask: Array | None = None
    ) -> Array:
        """Convert the values or colours in a mask file to class indices (opacities for matting).

        Pixels where `nodata_mask` is true become `ignore_label`. `file` is named in error messages.
        """
        if self.soft and raw_mask.ndim == 2:
            opacity = raw_mask.astype(np.float32) / np.float32(np.iinfo(raw_mask.dtype).max)
            if nodata_mask is not None:
                opacity[nodata_mask] = self.ignore_label
            return opacity
        mask = self._look_up(raw_mask)
        if nodata_mask is not None:
            mask[nodata_mask] = self.ignore_label
        is_unknown = mask == self._unknown
        if is_unknown.any():
            raise DataError.of(self._unknown_label_fault(raw_mask[is_unknown], str(file)))
        return mask.astype(self.dtype, copy=False)

    def colourise(self, mask: Array) -> Array:
        """Render a mask as RGB: classes in colour, ignored pixels in black, opacities in grey."""
        mask = np.asarray(mask)
        if mask.dtype.kind == "f" and self.soft:
            grey = np.where(mask == self.ignore_label, 0, np.rint(mask * 255)).astype(np.uint8)
            return np.repeat(grey[..., None], 3, axis=-1)
        palette = np.array([*self.colours, (0, 0, 0)], dtype=np.uint8)
        if mask.dtype == np.uint8 and mask.ndim == 2 and mask.size:  # Several times as fast.
            table = palette.take(np.arange(256), axis=0, mode="clip")
            return cv2.applyColorMap(mask, table[:, None])
        return palette.take(mask.astype(np.intp), axis=0, mode="clip")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a dict of plain Python types, for checkpoints and JSON."""
        plain = {f.name: _nested(list, getattr(self, f.name)) for f in dataclasses.fields(self)}
        if not self.ignores_others:
            del plain["ignores_others"]  # Keeps this dict's hash the same as in saved runs.
        return plain

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> LabelScheme:
        return cls(**{key: _nested(tuple, value) for key, value in plain.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle without the look-up tables, which are large and quick to rebuild.
        return self.from_dict, (self.to_dict(),)

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><td>{number}</td><td style="background:rgb{colour};width:2em"></td>'
            f'<td style="text-align:left">{html.escape(name)}</td></tr>'
            for number, (name, colour) in enumerate(zip(self.names, self.colours, strict=True))
        )
        caption = f"{self.name}: {self.num_classes} classes, {self.ignore_label} is ignored"
        return f"<table><caption>{html.escape(caption)}</caption>{rows}</table>"

    @property
    def _unknown(self) -> int:
        """A placeholder for invalid mask values, which is neither a class nor `ignore_label`."""
        return self.num_classes + (self.num_classes == self.ignore_label)

    def _table(self, length: int) -> Array:
        dtype = np.min_scalar_type(max(self._unknown, self.ignore_label))
        return np.full(length, self.ignore_label if self.ignores_others else self._unknown, dtype)

    @cached_property
    def _value_table(self) -> Array:
        table = self._table(2**16 + 1)
        unchanged = [(value, value) for value in (*range(self.num_classes), self.ignore_label)]
        for value, target in self.stored_values or unchanged:
            table[value] = target
        return table

    @cached_property
    def _colour_table(self) -> Array:
        table = self._table(2**24)
        for (red, green, blue), target in self.stored_colours:
            table[red | green << 8 | blue << 16] = target
        return table

    def _look_up(self, raw: Array) -> Array:
        if raw.size > PIXELS_AT_ONCE and len(raw) > 1:  # `take` widens its indices to 8 bytes.
            return np.concatenate([self._look_up(half) for half in np.array_split(raw, 2)])
        if raw.ndim == 3:
            return self._colour_table.take(_pack(raw))
        if raw.dtype == self._value_table.dtype == np.uint8:
            return cv2.LUT(raw, self._value_table[:256])
        if raw.dtype.kind == "i":
            mask = self._value_table.take(np.where(raw < 0, 2**16, raw.astype(int)), mode="clip")
            mask[raw == NO_DATA] = self.ignore_label
            return mask
        return self._value_table.take(raw, mode="clip")

    def _unknown_label_fault(self, unknown: Array, file: str) -> Fault:
        coloured = unknown.ndim == 2
        found, counts = np.unique(_pack(unknown[None]) if coloured else unknown, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:UNKNOWN_LABELS_SHOWN]
        listed = ", ".join(
            f"{tuple(value.to_bytes(3, 'little')) if coloured else value} on {counted(n, 'pixel')}"
            for value, n in zip(found[commonest].tolist(), counts[commonest], strict=True)
        )
        if len(found) > UNKNOWN_LABELS_SHOWN:
            listed += f" and {len(found) - UNKNOWN_LABELS_SHOWN:,} more"
        if coloured:
            return Fault("unknown colour", file, f"unknown colour {listed}", self._colour_fix())
        detail = f"unknown label {listed}, with {self.num_classes} classes"
        return Fault("unknown label", file, detail, self._value_fix(255 in found))

    def _colour_fix(self) -> str:
        if self.soft:
            return "Save opacity as a grey image."
        if self.stored_colours:
            return (
                "Add the colour to dataset.colours, repaint those pixels, or leave them out of "
                "loss and scores with dataset.others=ignore."
            )
        return "For colour masks, give the colour of each class: dataset.colours=table.csv."

    def _value_fix(self, holds_255: bool) -> str:
        if self.name in ("cityscapes", "cityscapes20"):
            return "A labelIds file must hold label ids 0..33, not train ids. Restore the original."
        if holds_255 and self.num_classes == 2:
            return (
                f"If 255 is the foreground, add {label_map_override('255:1')}. "
                "If it marks unlabelled pixels, add dataset.ignore_label=255."
            )
        return (
            "Fix the mask, add the class to dataset.classes, or map the value: "
            f"{label_map_override('VALUE:CLASS')} or {label_map_override('VALUE:ignore')}."
        )


def label_map_override(entries: str) -> str:
    return for_shell(f"dataset.label_map={{{entries}}}")


def ignore_label_for(num_classes: int) -> int:
    """Return the default ignore label: 255, or a higher value if 255 is a valid class index."""
    return 255 if num_classes <= 255 else max(2**16 - 1, num_classes)


def is_background_name(name: str) -> bool:
    return name.strip("_ ").casefold() in ("background", "bg", "backdrop")


def _pack(colours: Array) -> Array:
    """Pack each RGB pixel into one integer, with red in the lowest byte."""
    rgba = cv2.cvtColor(colours, cv2.COLOR_RGB2RGBA)
    return rgba.view("<u4")[..., 0] & 0xFFFFFF


def _nested(kind: type, value: Any) -> Any:
    return kind(_nested(kind, item) for item in value) if isinstance(value, list | tuple) else value
