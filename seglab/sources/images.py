"""The one place that turns a file's bytes into a picture, a mask or a dense map."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, cast

import cv2
import numpy as np

from seglab.errors import DataError, Fault
from seglab.labels import NO_DATA, LabelScheme
from seglab.sample import Array, Box, Size
from seglab.sources import codecs, tiffs
from seglab.sources.pixels import (
    ORDINARY_VALUES,
    Pixels,
    Ranges,
    TooLargeError,
    either,
    gaps_in,
    same_units,
    to_levels,
    type_of,
)
from seglab.sources.raster import Raster, strips
from seglab.wording import counted

MAX_PIXELS = 1_000_000_000
LARGE_PIXELS = 4096 * 4096
"""A TIFF with more is never decoded in one piece."""
LARGEST_HELD = 2**24
"""A TIFF of more bytes stays on disk until its pixels are asked for."""
HEADER_BYTES = 4096
LIKENESS_SIDE = 2048
EIGHT_TO_SIXTEEN = 257

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
    # No decoder takes these. They count as pictures, to be refused by name and not passed over.
    *(".avif", ".jp2", ".jxl", ".exr", ".dcm"),
)

UPRIGHT: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: lambda values: np.rot90(values, 2),
    4: np.flipud,
    5: lambda values: values.swapaxes(0, 1),
    6: lambda values: np.rot90(values, -1),
    7: lambda values: np.rot90(values, 2).swapaxes(0, 1),
    8: np.rot90,
}

CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2RGB,
    (1, 4): cv2.COLOR_GRAY2RGBA,
    (3, 1): cv2.COLOR_RGB2GRAY,
    (3, 4): cv2.COLOR_RGB2RGBA,
    (4, 1): cv2.COLOR_RGBA2GRAY,
    (4, 3): cv2.COLOR_RGBA2RGB,
}


class Blob(NamedTuple):
    """An encoded picture, and what to call it in a message."""

    name: str
    data: bytes
    draw: Callable[[], Array] | None = None
    """Makes pixels that no picture file holds. `data` is then all that they are made from."""
    on_disk: bool = False
    """`data` is only the start of the file called `name`."""
    window: Box | None = None
    """The part of the picture that is meant, if not all of it."""
    further: tuple[Blob, ...] = ()
    """The files of the picture's other channels."""

    @classmethod
    def of(cls, name: str, values: Array) -> Blob:
        """An array, (H, W) or (H, W, C), in place of a file."""
        return cls(name, f"{values.shape}{values.dtype}".encode() + values.tobytes(), values.copy)

    @classmethod
    def read(cls, path: str | Path) -> Blob:
        """The content of a file, or the start of a long TIFF's."""
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more)
                if os.fstat(file.fileno()).st_size > LARGEST_HELD:
                    if (header := file.read(HEADER_BYTES)).startswith(tiffs.MAGIC):
                        return cls(str(path), header, on_disk=True)
                    file.seek(0)
                return cls(str(path), file.readall())
        except FileNotFoundError:
            raise DataError.of(missing_file(path)) from None
        except OSError as error:
            raise unreadable(path, error.strerror) from None

    def cut(self, window: Box) -> Blob:
        """The same file, standing for a window of its picture."""
        return self._replace(window=window)

    def chunks(self) -> Iterator[bytes]:
        """All of the file's bytes."""
        for other in self.further:
            yield from other.chunks()
        if not self.on_disk:
            yield self.data
            return
        try:
            with Path(self.name).open("rb") as file:
                yield from iter(lambda: file.read(LARGEST_HELD), b"")
        except OSError as error:
            raise unreadable(self.name, error.strerror) from None

    def tiff(self) -> tiffs.File | None:
        """What to open, if this is a TIFF."""
        if self.draw or not self.data.startswith(tiffs.MAGIC):
            return None
        return self.name if self.on_disk else io.BytesIO(self.data)

    def raster_size(self) -> Size | None:
        """The size of a picture that can be read by window."""
        files = (each.tiff() for each in (self, *self.further))
        sizes = {None if file is None else tiffs.upright_size(file) for file in files}
        return sizes.pop() if len(sizes) == 1 and not self.window else None

    def large_size(self) -> Size | None:
        """The same, if it must be."""
        size = self.raster_size()
        return size if size and size[0] * size[1] > LARGE_PIXELS else None

    def stored_size(self) -> Size | None:
        """The size that a TIFF, a PNG or a JPEG states, before any turning."""
        return self.raster_size() or codecs.stated_size(self.data)


class Picture(NamedTuple):
    """A picture as recipes take it."""

    levels: Array
    """(H, W, C), uint8 or uint16."""
    gaps: Array | None = None
    """(H, W): true where there is no data."""
    orientation: int = 1
    """The EXIF tag of its file."""


def missing_file(path: object, detail: str = "no such file") -> Fault:
    """The fault of a file that is named somewhere, but is not there."""
    return Fault("missing file", str(path), detail, "Restore the file, or check dataset.root.")


def unreadable(file: object, reason: object) -> DataError:
    """The error for a damaged file: the kind that `skip_unreadable` passes over."""
    fix = "Replace or remove the file, or skip such files with dataset.skip_unreadable=true."
    return DataError.of(Fault("unreadable", str(file), f"cannot be read: {reason}", fix))


@dataclass(frozen=True)
class Decoder:
    """Turns files into arrays. Every failure is a DataError that names the file.

    The fields are the data set's options of the same names, which docs/pictures.md explains.
    """

    exif_orientation: bool | Literal["auto"] = True
    max_pixels: int = MAX_PIXELS
    pixel_type: str | None = None
    pixel_range: Ranges | None = None
    nodata: float | Literal["auto"] | None = None
    exact_channels: bool = False

    @property
    def unscaled(self) -> Decoder:
        """Without the options that the training pictures decide."""
        nodata: Literal["auto"] | None = None if self.nodata is None else "auto"
        return Decoder(bool(self.exif_orientation), self.max_pixels, nodata=nodata)

    def image(self, blob: Blob, channels: int) -> Array:
        """A picture as (H, W, channels), uint8 or uint16."""
        return self.picture(blob, channels).levels

    def picture(self, blob: Blob, channels: int, lazily: bool = False) -> Picture:
        """A picture with its gaps. `lazily` leaves a large TIFF in its file, as a `Raster`."""
        if (size := self._large_size(blob)) is None:
            return self.levelled(self.shown(blob), channels, blob.name)
        gaps = None
        for box in strips(size) if self.may_have_gaps(blob) else ():
            found = self.channels_of(self.shown(blob.cut(box)), channels, blob.name)[1]
            if found is not None:
                gaps = np.zeros(size, bool) if gaps is None else gaps
                gaps[box.slices] = found
        raster = Raster(lambda box: self.image(blob.cut(box), channels), size)
        return Picture(cast(Array, raster) if lazily else np.asarray(raster), gaps)

    def levelled(self, pixels: Pixels, channels: int, name: str) -> Picture:
        """Decoded values as a picture."""
        pixels = pixels._replace(values=self._in_own_type(pixels.values, name))
        values, gaps = self.channels_of(pixels, channels, name)
        if self.pixel_range is not None:
            values = to_levels(values, self.pixel_range, gaps)
        elif values.dtype not in (np.uint8, np.uint16):
            fix = "Say which values are black and white: 'dataset.pixel_range=[LOW,HIGH]'."
            raise _unsupported(name, f"its pixels are {pixels.values.dtype}", fix)
        return Picture(values, gaps, pixels.orientation)

    def shown(self, blob: Blob) -> Pixels:
        """The values in their own type and bands, with any palette applied."""
        if blob.further:
            return self._stacked(blob)
        pixels = self._decode(blob)
        if pixels.palette is None:
            return pixels._replace(values=_colours(pixels), inverted=False)
        # The file's mark of no data is an index, and not a colour.
        gaps = either(pixels.gaps, gaps_in(pixels.values[..., :1], pixels.nodata))
        return pixels._replace(values=_colours(pixels), palette=None, nodata=None, gaps=gaps)

    def channels_of(self, pixels: Pixels, channels: int, name: str) -> tuple[Array, Array | None]:
        """Values in so many channels, and where there is no data."""
        values, transparent = pixels.values, None
        stored = values.shape[2]
        if stored > channels and pixels.ends_in_alpha:
            transparent = values[..., -1] == 0 if pixels.georeferenced else None
            values = values[..., :-1]
        if self.exact_channels and values.shape[2] != channels:
            detail = f"has {counted(values.shape[2], 'band')}, but the model takes {channels}"
            raise _unsupported(name, detail, "Save it with the bands of the training pictures.")
        gaps = None
        if self.nodata is not None:
            marked = gaps_in(values, pixels.nodata, self._mark)
            gaps = either(marked, pixels.gaps, transparent)
        return _with_channels(values, channels, name), gaps

    def likeness(self, blob: Blob, channels: int) -> Array:
        """A picture to compare with others, which no choice of range changes."""
        decoder, size = self.unscaled, self._large_size(blob)
        step = -(-max(size) // LIKENESS_SIDE) if size else 1
        parts = []
        for box in strips(size) if size else [None]:
            pixels = decoder.shown(blob.cut(box) if box else blob)
            kept = np.s_[-box.top % step if box else 0 :: step, ::step]
            gaps = None if pixels.gaps is None else pixels.gaps[kept]
            thinned = pixels._replace(values=pixels.values[kept], gaps=gaps)
            if not thinned.values.size:
                continue
            values, gaps = decoder.channels_of(thinned, channels, blob.name)
            if values.dtype not in (np.uint8, np.uint16):
                known = True if gaps is None else ~gaps[..., None]
                values = np.where(known & np.isfinite(values), values, np.nan)
            parts.append(values)
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if values.dtype.kind == "u":
            return values
        real = values[~np.isnan(values)]
        low, high = (float(real.min()), float(real.max())) if real.size else (0.0, 0.0)
        return to_levels(values, (low, high if high > low else low + max(abs(low), 1)))

    def may_have_gaps(self, blob: Blob) -> bool:
        """False where that is certain without decoding the picture."""
        if self.nodata != "auto":
            return self.nodata is not None
        file = blob.tiff()
        return file is not None and (bool(blob.further) or tiffs.may_have_gaps(file))

    def dense_map(self, blob: Blob, channels: int) -> Array:
        """A further input such as depth, as (H, W, channels): uint8, uint16 or float32."""
        values = _colours(self._decode(blob))
        if values.dtype not in (np.uint8, np.uint16):
            values = values.astype(np.float32)
            if not np.isfinite(values).all():
                fix = "Fill the gaps with a number."
                raise _unsupported(blob.name, "it holds NaN or infinity", fix)
        return _with_channels(values, channels, blob.name)

    def mask(self, blob: Blob, labels: LabelScheme) -> Array:
        """A mask as stored: (H, W) values, or (H, W, 3) where it is, or should be, in colour.

        Values that are no data become NO_DATA.
        """
        size = self._large_size(blob)
        if size and self._decode(blob.cut(Box(0, 0, 1, 1))).values.shape[2] == 1:
            return np.concatenate([self.mask(blob.cut(box), labels) for box in strips(size)])
        pixels = self._decode(blob)
        if labels.stored_colours:
            return _colour_mask(_colours(pixels), blob)
        values = _colours(pixels) if labels.soft else pixels.values
        if values.shape[2] in (2, 4) and values.dtype.kind == "u":
            values = _without_alpha(values, labels.soft)
        if values.shape[2] > 1 and not _is_grey(values):
            return _colour_mask(values, blob)
        gaps = None if labels.soft else self._mask_gaps(pixels._replace(values=values), labels)
        return _whole_numbers(np.ascontiguousarray(values[..., 0]), gaps, blob, labels.soft)

    def bands(self, blob: Blob) -> Array:
        """Every band as stored, (H, W, C)."""
        return self._decode(blob).values

    def palette(self, blob: Blob) -> Array | None:
        """The colour of each index, if the file is a PNG or a GIF of indices."""
        is_indexed = blob.data.startswith(b"GIF") or blob.data[1:4] + blob.data[25:26] == b"PNG\3"
        return self._decode(blob).palette if is_indexed else None

    def is_turned(self, blob: Blob) -> bool:
        """Whether the file asks to be shown turned or mirrored."""
        return self._decode(blob).orientation in UPRIGHT

    @property
    def _mark(self) -> float | None:
        return None if self.nodata == "auto" else self.nodata

    def _stacked(self, blob: Blob) -> Pixels:
        files = [each._replace(window=blob.window, further=()) for each in (blob, *blob.further)]
        parts = list(map(self.shown, files))
        for file, part in zip(files, parts, strict=True):
            if part.values.shape[:2] != parts[0].values.shape[:2]:
                detail, fix = f"has another size than {blob.name}", "Save all channels at one size."
                raise DataError.of(Fault("size mismatch", file.name, detail, fix))
        gaps = either(*(either(part.gaps, gaps_in(part.values, part.nodata)) for part in parts))
        values = np.dstack([part.values for part in parts])
        return parts[0]._replace(values=values, alpha=False, nodata=None, gaps=gaps)

    def _mask_gaps(self, pixels: Pixels, labels: LabelScheme) -> Array | None:
        """A declared value that is also a label stays one: GIS tools declare the background."""
        if self.nodata is None:
            return None
        tag, mark = pixels.nodata, self._mark
        if tag is not None:
            known = dict(labels.stored_values) or range(labels.num_classes)
            tag = None if tag in ORDINARY_VALUES or tag in known else tag
        negative = [] if pixels.values.dtype.kind == "u" else [-1, mark and min(mark, -1)]
        marked = gaps_in(pixels.values[..., :1], tag, *filter(None, negative))
        return either(marked, pixels.gaps)

    def _in_own_type(self, values: Array, name: str) -> Array:
        found, own = type_of(values), self.pixel_type
        if own is None or same_units(found, own):
            return values
        if (found, own) == ("uint16", "uint8") and not (values % EIGHT_TO_SIXTEEN).any():
            return (values // EIGHT_TO_SIXTEEN).astype(np.uint8)
        if (found, own) == ("uint8", "uint16") and self.pixel_range is None:
            return values * np.uint16(EIGHT_TO_SIXTEEN)
        fix = (
            "Save it like the training pictures. To read such files with a trained model, say "
            f"which values are black and white: dataset.pixel_type={found} "
            "'dataset.pixel_range=[LOW,HIGH]'."
        )
        detail = f"its pixels are {found}, but those of the training pictures are {own}"
        raise _unsupported(name, detail, fix)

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
            detail = "is {}x{}, over the limit of {:,} pixels".format(*error.args, self.max_pixels)
            fix = "Cut the picture into tiles, or raise dataset.max_pixels."
            raise DataError.of(Fault("too large", blob.name, detail, fix)) from None
        except codecs.MissingDecoderError as error:
            reason = "it is a {} picture, which needs an extra. In a clone: pip install '.[{}]'"
            raise unreadable(blob.name, reason.format(*error.args)) from None
        except Exception as error:  # Six libraries, each with its own kinds of error.
            raise unreadable(blob.name, str(error) or type(error).__name__) from None
        values, gaps = pixels.values, pixels.gaps
        if not values.size:
            raise unreadable(blob.name, "it has no pixels")
        if self.exif_orientation and (turn := UPRIGHT.get(pixels.orientation)):
            values, gaps = turn(values), None if gaps is None else turn(gaps)
        if window and file is None:
            values = values[window.slices].copy()
        return pixels._replace(values=np.atleast_3d(np.ascontiguousarray(values)), gaps=gaps)


def _unsupported(name: str, detail: str, fix: str) -> DataError:
    return DataError.of(Fault("unsupported pixels", name, detail, fix))


def _colours(pixels: Pixels) -> Array:
    if pixels.palette is None:
        return ~pixels.values if pixels.inverted else pixels.values
    return pixels.palette.take(pixels.values[..., 0], axis=0, mode="clip")


def _with_channels(values: Array, channels: int, name: str) -> Array:
    stored = values.shape[2]
    if stored == channels:
        return np.ascontiguousarray(values)
    if stored == 2:
        grey = values[..., :1]
        planes = [grey] * 3 + [values[..., 1:]] if channels == 4 else [grey]
        return _with_channels(np.concatenate(planes, axis=2), channels, name)
    if (stored, channels) not in CONVERSIONS:
        detail = f"has {counted(stored, 'channel')}, not {channels}"
        raise _unsupported(name, detail, "Set dataset.channels to the number that the files have.")
    if values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.float32)
    return np.atleast_3d(cv2.cvtColor(values, CONVERSIONS[stored, channels]))


def _is_grey(values: Array) -> bool:
    return all(np.array_equal(values[..., 0], values[..., c]) for c in range(1, values.shape[2]))


def _without_alpha(values: Array, soft: bool) -> Array:
    """The colour channels, or else alpha where that is what holds the mask."""
    colour, alpha = values[..., :-1], values[..., -1:]
    if alpha.min() == np.iinfo(alpha.dtype).max:
        return colour
    return alpha if soft or (colour == colour[0, 0]).all() else colour


def _colour_mask(values: Array, blob: Blob) -> Array:
    if values.dtype != np.uint8:
        fix = "Save colour masks in 8 bits."
        raise _unsupported(blob.name, f"its colours are {values.dtype}", fix)
    return _with_channels(values, 3, blob.name)


def _whole_numbers(values: Array, gaps: Array | None, blob: Blob, soft: bool) -> Array:
    if gaps is not None:
        values = np.where(gaps, NO_DATA, values.astype(np.promote_types(values.dtype, np.int16)))
    if values.dtype in (np.uint8, np.uint16):
        return values
    if soft or not ((values == np.floor(values)) & (np.abs(values) < 2.0**31)).all():
        fix = "Save masks with whole numbers of 8 or 16 bits."
        raise _unsupported(blob.name, f"it holds {values.dtype} values that are no labels", fix)
    return values.astype(np.int16 if -(2**15) <= values.min() <= values.max() < 2**15 else np.int32)
