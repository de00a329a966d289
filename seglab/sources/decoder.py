"""Decoding a file's bytes into an image, a mask or an extra input such as a depth map."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted, for_shell
from seglab.core.sample import Array, Box, Size
from seglab.io import codecs, tiffs
from seglab.io.pixels import (
    ORDINARY_VALUES,
    UNSCALED,
    Ground,
    Pixels,
    Ranges,
    ScaleOffset,
    TooLargeError,
    find_nodata,
    flattened,
    in_units,
    mask_union,
    same_units,
    scale_to_uint16,
    type_of,
)
from seglab.labels import NO_DATA, LabelScheme
from seglab.sources.images import Blob, unreadable
from seglab.sources.raster import Raster, strips

MAX_PIXELS = 1_000_000_000
EIGHT_TO_SIXTEEN = 257
TURNED = range(2, 9)
"""The EXIF orientation tags that flip or rotate an image. From 5 on, they swap its axes."""
UNCLEAR_ORIENTATION = "unclear orientation"
ORIENTATION_FIX = (
    "If the masks were drawn on the images as viewers show them, add "
    "dataset.exif_orientation=true; if on the stored pixels, dataset.exif_orientation=false. "
    "The page that `seglab check` writes shows both."
)
BLACK_PAINT_FIX = (
    "If black is a class of its own, add dataset.transparent=white, which reads transparent pixels "
    "as white. If they are unlabelled, as between strokes, also give white the name unlabelled in "
    "dataset.colours. If black is background too, add dataset.transparent=black."
)
RANGE_HINT = for_shell("dataset.pixel_range=[LOW,HIGH]")
COLOUR_MODES = {1: "GRAY", 3: "RGB", 4: "RGBA"}


def unsupported(name: str, detail: str, fix: str) -> DataError:
    return DataError.of(Fault("unsupported pixels", name, detail, fix))


def upright(values: Array, tag: int) -> Array:
    """Apply an EXIF orientation: a transposition, a vertical flip and a horizontal flip."""
    values = values.swapaxes(0, 1) if tag in (5, 6, 7, 8) else values
    values = np.flipud(values) if tag in (3, 4, 7, 8) else values
    return np.fliplr(values) if tag in (2, 3, 6, 7) else values


def with_channels(values: Array, channels: int, name: str) -> Array:
    stored = values.shape[2]
    if stored == channels:
        return np.ascontiguousarray(values)
    if stored == 2:
        grey = values[..., :1]
        planes = [grey] * 3 + [values[..., 1:]] if channels == 4 else [grey]
        return with_channels(np.concatenate(planes, axis=2), channels, name)
    if stored not in COLOUR_MODES or channels not in COLOUR_MODES:
        detail = f"has {counted(stored, 'channel')}, not {channels}"
        raise unsupported(name, detail, "Set dataset.channels to the number that the files have.")
    if values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.float32)
    conversion = getattr(cv2, f"COLOR_{COLOUR_MODES[stored]}2{COLOUR_MODES[channels]}")
    return np.atleast_3d(cv2.cvtColor(values, conversion))


def without_alpha(blob: Blob, values: Array, labels: LabelScheme, ground: Ground | None) -> Array:
    """Return a mask's colour channels, or its alpha channel if the labels are stored there.

    Fully transparent pixels are unpainted, whatever colour they hide, unless `ground` is None.
    """
    colour, alpha, white = values[..., :-1], values[..., -1:], np.iinfo(values.dtype).max
    if alpha.min() == white:
        return colour
    may_be_in_alpha = ground in ("auto", None) and not labels.stored_colours
    if labels.soft or (may_be_in_alpha and (colour == colour[0, 0]).all()):
        return alpha
    if ground is None or alpha.all():
        return colour
    painted = np.where(alpha > 0, colour, values.dtype.type(white if ground == "white" else 0))
    if ground == "auto" and (alpha[..., 0] > 0)[~painted.any(axis=2)].any():
        if may_be_in_alpha and not painted.any():
            return alpha
        kind, detail = "black paint on a transparent mask", "has transparent pixels and black paint"
        raise DataError.of(Fault(kind, blob.name, detail, BLACK_PAINT_FIX))
    return painted


class DecodedImage(NamedTuple):
    """An image as transforms receive it, (H, W, C) of uint8 or uint16, and its file's EXIF tag."""

    levels: Array
    nodata_mask: Array | None = None
    orientation: int = 1


@dataclass(frozen=True)
class Decoder:
    """Decodes files into arrays. Every failure is a DataError that names the file.

    The fields are the dataset options of the same names, which docs/images.md explains.
    """

    exif_orientation: bool | Literal["auto"] = True
    max_pixels: int = MAX_PIXELS
    pixel_type: str | None = None
    pixel_range: Ranges | None = None
    nodata: float | Literal["auto"] | None = None
    exact_channels: bool = False
    scale_offset: ScaleOffset | None = None
    transparent: Ground | None = None

    @property
    def unscaled(self) -> Decoder:
        """A copy of this decoder without the options measured from data, such as `pixel_range`."""
        nodata: Literal["auto"] | None = None if self.nodata is None else "auto"
        turns = bool(self.exif_orientation)
        return Decoder(turns, self.max_pixels, nodata=nodata, transparent=self.transparent)

    def image(self, blob: Blob, channels: int) -> Array:
        return self.decode(blob, channels).levels

    def decode(self, blob: Blob, channels: int, lazily: bool = False) -> DecodedImage:
        """Decode an image and its nodata mask. `lazily` defers reading a large TIFF's pixels."""
        if (size := self._large_size(blob)) is None:
            return self.convert_pixels(self.shown(blob), channels, blob.name)
        nodata_mask = None
        for box in strips(size) if self.may_have_nodata(blob) else ():
            found = self.channels_of(self.shown(blob.cut(box)), channels, blob.name)[1]
            if found is not None:
                nodata_mask = np.zeros(size, bool) if nodata_mask is None else nodata_mask
                nodata_mask[box.slices] = found
        raster = Raster(lambda box: self.image(blob.cut(box), channels), size)
        return DecodedImage(cast(Array, raster) if lazily else np.asarray(raster), nodata_mask)

    def convert_pixels(self, pixels: Pixels, channels: int, name: str) -> DecodedImage:
        pixels = pixels._replace(values=self._to_dataset_type(pixels.values, name))
        values, nodata_mask = self.channels_of(pixels, channels, name)
        if self.pixel_range is not None:
            values = scale_to_uint16(values, self.pixel_range, nodata_mask)
        elif values.dtype not in (np.uint8, np.uint16):
            fix = f"Set which values are black and white: {RANGE_HINT}."
            raise unsupported(name, f"its pixels are {pixels.values.dtype}", fix)
        return DecodedImage(values, nodata_mask, pixels.orientation)

    def shown(self, blob: Blob) -> Pixels:
        """Decode an image in its stored pixel type and bands, with any palette applied."""
        if blob.further:
            return self._stacked(blob)
        pixels = self._decode(blob)
        if pixels.palette is not None:  # Its nodata value is a palette index, so match it now.
            marked = find_nodata(pixels.values[..., :1], pixels.nodata)
            nodata_mask = mask_union(pixels.nodata_mask, marked)
            pixels = pixels._replace(nodata=None, nodata_mask=nodata_mask)
        return pixels._replace(values=pixels.shown_values, palette=None, inverted=False)

    def channels_of(self, pixels: Pixels, channels: int, name: str) -> tuple[Array, Array | None]:
        """Convert an image to `channels` channels. Return it and its nodata mask (or None)."""
        values, transparent = pixels.values, None
        stored = values.shape[2]
        is_plain = not pixels.georeferenced and values.dtype in (np.uint8, np.uint16)
        if self.transparent and is_plain and channels not in (stored, 4) and pixels.ends_in_alpha:
            values = flattened(values, self.transparent)
        if stored > channels and pixels.ends_in_alpha:
            transparent = values[..., -1] == 0 if pixels.georeferenced else None
            values = values[..., :-1]
        if self.exact_channels and values.shape[2] != channels:
            detail = f"has {counted(values.shape[2], 'band')}, but the model takes {channels}"
            raise unsupported(name, detail, "Save it with the bands of the training images.")
        nodata_mask = None
        if self.nodata is not None:
            given = None if self.nodata == "auto" else self.nodata
            marked = find_nodata(values, pixels.nodata, given)
            nodata_mask = mask_union(marked, pixels.nodata_mask, transparent)
        if self.scale_offset and (pixels.scale_offset or pixels.georeferenced):
            values = in_units(values, pixels.scale_offset, self.scale_offset)
        return with_channels(values, channels, name), nodata_mask

    def may_have_nodata(self, blob: Blob) -> bool:
        """Whether the image can contain nodata pixels, judging without decoding it."""
        if self.nodata != "auto":
            return self.nodata is not None
        file = blob.tiff()
        return file is not None and (bool(blob.further) or tiffs.may_have_nodata(file))

    def dense_map(self, blob: Blob, channels: int) -> Array:
        """Decode an extra input such as depth to (H, W, channels): uint8, uint16 or float32."""
        values = self._decode(blob).shown_values
        if values.dtype not in (np.uint8, np.uint16):
            values = values.astype(np.float32)
            if not np.isfinite(values).all():
                fix = "Replace those values with a number."
                raise unsupported(blob.name, "it holds NaN or infinity", fix)
        return with_channels(values, channels, blob.name)

    def mask(self, blob: Blob, labels: LabelScheme) -> Array:
        """Decode a mask file to its stored values: (H, W), or (H, W, 3) for a colour mask.

        The values are not yet mapped to class indices. Nodata pixels are set to `NO_DATA`.
        """
        size = self._large_size(blob)
        if size and self._decode(blob.cut(Box(0, 0, 1, 1))).values.shape[2] == 1:
            return np.concatenate([self.mask(blob.cut(box), labels) for box in strips(size)])
        pixels = self._decode(blob)
        values = pixels.shown_values if labels.soft or labels.stored_colours else pixels.values
        if values.shape[2] in (2, 4) and values.dtype.kind == "u":
            if pixels.alpha is False and values.max() == 1:
                fix = "If each channel is a class, use dataset=layers."
                raise unsupported(blob.name, f"has {values.shape[2]} channels of 0 and 1", fix)
            values = without_alpha(blob, values, labels, self.transparent)
        first, *others = np.moveaxis(values, 2, 0)
        if labels.stored_colours or not all(np.array_equal(first, band) for band in others):
            if values.dtype != np.uint8:
                fix = "Save colour masks in 8 bits."
                raise unsupported(blob.name, f"its colours are {values.dtype}", fix)
            return with_channels(values, 3, blob.name)
        mask = np.ascontiguousarray(first)
        if not labels.soft and self.nodata is not None:
            mask = self._with_nodata(mask, pixels, labels)
        if mask.dtype in (np.uint8, np.uint16):
            return mask
        if labels.soft or not ((mask == np.floor(mask)) & (np.abs(mask) < np.float32(2**31))).all():
            detail = f"it holds {mask.dtype} values, which cannot be labels"
            raise unsupported(blob.name, detail, "Save masks with integers of 8 or 16 bits.")
        return mask.astype(np.int16 if -(2**15) <= mask.min() <= mask.max() < 2**15 else np.int32)

    def bands(self, blob: Blob) -> Array:
        """Decode an image to (H, W, C) with its stored channels and values, unconverted."""
        return self._decode(blob).values

    def palette(self, blob: Blob) -> Array | None:
        """Return the palette of an indexed PNG or GIF, or None for any other file."""
        is_indexed = blob.data.startswith(b"GIF") or blob.data[1:4] + blob.data[25:26] == b"PNG\3"
        palette = self._decode(blob).palette if is_indexed else None
        return None if palette is None else palette[:, :3]

    def is_exif_rotated(self, blob: Blob) -> bool:
        return self._decode(blob).orientation in TURNED

    def _stacked(self, blob: Blob) -> Pixels:
        files = [each._replace(window=blob.window, further=()) for each in (blob, *blob.further)]
        parts = list(map(self.shown, files))
        for file, part in zip(files, parts, strict=True):
            if part.values.shape[:2] != parts[0].values.shape[:2]:
                detail, fix = f"has another size than {blob.name}", "Save all channels at one size."
                raise DataError.of(Fault("size mismatch", file.name, detail, fix))
        marked = (find_nodata(part.values, part.nodata) for part in parts)
        nodata_mask = mask_union(*marked, *(part.nodata_mask for part in parts))
        values = np.dstack([part.values for part in parts])
        units = tuple((part.scale_offset or [UNSCALED])[0] for part in parts)
        stacked = parts[0]._replace(scale_offset=None if set(units) == {UNSCALED} else units)
        return stacked._replace(values=values, alpha=False, nodata=None, nodata_mask=nodata_mask)

    def _with_nodata(self, mask: Array, pixels: Pixels, labels: LabelScheme) -> Array:
        """Set the pixels of a mask that its file declares as missing to `NO_DATA`.

        A nodata value that is also a class stays a class: GIS tools often mark the background so.
        """
        marks = [] if pixels.nodata in (None, *ORDINARY_VALUES) else [pixels.nodata]
        if marks and marks[0] in (dict(labels.stored_values) or range(labels.num_classes)):
            marks = []
        if mask.dtype.kind != "u":  # -1 is nodata in any mask, as is a negative `nodata` option.
            marks += [-1, min(self.nodata, -1)] if isinstance(self.nodata, int | float) else [-1]
        missing = mask_union(find_nodata(mask[..., None], *marks), pixels.nodata_mask)
        if missing is None:
            return mask
        return np.where(missing, NO_DATA, mask.astype(np.promote_types(mask.dtype, np.int16)))

    def _to_dataset_type(self, values: Array, name: str) -> Array:
        found, wanted = type_of(values), self.pixel_type
        if wanted is None or same_units(found, wanted):
            return values
        if (found, wanted) == ("uint16", "uint8") and not (values % EIGHT_TO_SIXTEEN).any():
            return (values // EIGHT_TO_SIXTEEN).astype(np.uint8)
        if (found, wanted) == ("uint8", "uint16") and self.pixel_range is None:
            return values * np.uint16(EIGHT_TO_SIXTEEN)
        fix = (
            "Save it like the training images. To read such files with a trained model, set "
            f"which values are black and white: dataset.pixel_type={found} {RANGE_HINT}."
        )
        detail = f"its pixels are {found}, but those of the training images are {wanted}"
        raise unsupported(name, detail, fix)

    def _large_size(self, blob: Blob) -> Size | None:
        size = blob.large_size()
        return size if size and size[0] * size[1] <= self.max_pixels else None

    def _decode(self, blob: Blob) -> Pixels:
        if blob.draw is not None:
            drawn = blob.draw()[blob.window.slices].copy() if blob.window else blob.draw()
            return Pixels(np.atleast_3d(np.ascontiguousarray(drawn)))
        file, window = blob.tiff(), blob.window
        try:
            if file is None:
                pixels = codecs.decode(blob.data, self.max_pixels)
            else:
                pixels = tiffs.read(file, self.max_pixels, window)
        except TooLargeError as error:
            fix = "Cut the image into tiles, or raise dataset.max_pixels."
            raise DataError.of(Fault("too large", blob.name, str(error), fix)) from None
        except Exception as error:  # Six libraries, each with its own kinds of error.
            raise unreadable(blob.name, str(error) or type(error).__name__) from None
        values, nodata_mask = pixels.values, pixels.nodata_mask
        if not values.size:
            raise unreadable(blob.name, "it has no pixels")
        if pixels.palette is not None and not self.transparent:
            pixels = pixels._replace(palette=pixels.palette[:, :3])
        if self.exif_orientation and (tag := pixels.orientation) in TURNED:
            values = upright(values, tag)
            nodata_mask = None if nodata_mask is None else upright(nodata_mask, tag)
        if window and file is None:
            values = values[window.slices].copy()
        values = np.atleast_3d(np.ascontiguousarray(values))
        return pixels._replace(values=values, nodata_mask=nodata_mask)


def check_orientation(
    decoder: Decoder, image: Blob, orientation: int, mask: Blob, shape: tuple[int, ...]
) -> None:
    """Raise DataError if a mask may have been drawn either before or after EXIF rotation."""
    fits_both = orientation in TURNED and (orientation <= 4 or shape[0] == shape[1])
    if decoder.exif_orientation == "auto" and fits_both and not decoder.is_exif_rotated(mask):
        detail = "is rotated by its EXIF tag, and its mask, which has none, fits both ways"
        raise DataError.of(Fault(UNCLEAR_ORIENTATION, image.name, detail, ORIENTATION_FIX))
