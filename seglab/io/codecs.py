"""Decoding image files to their exact stored values, with the fastest decoder for each format."""

import io
import logging
import math
import re
import struct
import zlib
from contextlib import suppress

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin

from seglab.core.parallel import without_warnings
from seglab.core.sample import Array, Size
from seglab.io import tiffs
from seglab.io.pixels import Pixels, check_size, grey_ramp

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG"
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
JPEG_DAMAGE = re.compile(r"remature end|bad \w+ code|instead of RST")
PNG_HEADER_END, PNG_END = 33, b"\0\0\0\0IEND\xaeB`\x82"
PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
LARGEST_CHUNK = 2**30

# Both libraries log harmless metadata problems for every file that they read.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def is_plain_photo(data: bytes) -> bool:
    return data.startswith(JPEG) or (data.startswith(PNG) and data[24:25] != b"\x10")


def stated_size(data: bytes) -> Size | None:
    """Return (height, width) from a JPEG or PNG header, or None for other or damaged files."""
    with suppress(ValueError, KeyError, struct.error):
        if data.startswith(JPEG):
            return simplejpeg.decode_jpeg_header(data)[:2]
        if data.startswith(PNG):
            width, height = struct.unpack_from(">II", data, 16)
            return height, width
    return None


def decode(data: bytes, max_pixels: int) -> Pixels:
    """Decode an image file's bytes in any format but TIFF. Codec errors are not caught."""
    if data.startswith(JPEG):
        return _jpeg(data, max_pixels)
    if data.startswith(PNG):
        return _png(data, max_pixels)
    if data[4:8] == b"ftyp" and data[8:12] in HEIC_BRANDS:
        return _heic(data, max_pixels)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _array(data, max_pixels)
    if not data:
        raise ValueError("the file is empty")
    return _other(data, max_pixels)


def _jpeg(data: bytes, max_pixels: int) -> Pixels:
    orientation = _orientation(_jpeg_exif(data))
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height, max_pixels)
        if space in ("CMYK", "YCCK"):  # JPEG stores the inks inverted.
            inks = simplejpeg.decode_jpeg(data, "CMYK")
            image = Image.frombytes("CMYK", (width, height), inks.tobytes(), "raw", "CMYK;I")
            return _from_pillow(image)._replace(orientation=orientation)
        values = simplejpeg.decode_jpeg(data, "GRAY" if space == "Gray" else "RGB")
        return Pixels(values, orientation=orientation)
    except (ValueError, KeyError) as error:
        # Other errors, such as padding between segments, do not affect the pixels.
        if JPEG_DAMAGE.search(str(error)):
            raise
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    check_size(*image.size, max_pixels)
    return _from_pillow(image)._replace(orientation=orientation)


def _jpeg_exif(data: bytes) -> bytes | None:
    """Return a JPEG's EXIF segment, or None. Other segments are skipped unparsed, for speed."""
    position = 2
    while data[position : position + 1] == b"\xff" and data[position + 1] != 0xDA:
        if data[position + 1] == 0xFF:  # Padding.
            position += 1
            continue
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4], "big")
        if data[position + 1] == 0xE1 and data.startswith(b"Exif", position + 4):
            return data[position + 4 : end]
        position = end
    return None


def _png(data: bytes, max_pixels: int) -> Pixels:
    width, height, depth, colour_type = struct.unpack_from(">IIBB", data, 16)
    check_size(width, height, max_pixels)
    if data.rfind(b"IEND") < 0:
        raise ValueError("the file is cut short")
    has_metadata = not data.startswith(b"IDAT", PNG_HEADER_END + 4)
    if colour_type in PNG_CHANNELS and depth >= 8 and not has_metadata:
        return Pixels(_png_values(data))  # Pillow's parsing is 40% of a small file's time.
    image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    orientation = _orientation(image.info.get("exif"))
    if colour_type == 3:
        return _from_pillow(image)._replace(orientation=orientation)
    values = _png_values(data)
    if depth < 8:
        levels = 2**depth
        return Pixels(values // (255 // (levels - 1)), grey_ramp(levels), orientation)
    return Pixels(values, orientation=orientation)


def _heic(data: bytes, max_pixels: int) -> Pixels:
    """Decode a HEIC image. libheif applies the stored rotation, as the format requires."""
    try:
        import pillow_heif
    except ImportError:
        install = "In a clone: pip install '.[heic]'"
        raise ValueError(f"it is a HEIC image, which needs an extra. {install}") from None
    try:
        file = pillow_heif.open_heif(io.BytesIO(data))
        check_size(file.size[0], file.size[1], max_pixels)
        return Pixels(np.array(file))
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError) as error:
        raise ValueError(f"it is a damaged HEIC image ({str(error).strip()})") from None


def _array(data: bytes, max_pixels: int) -> Pixels:
    """Decode a .npy file of numbers, with any channels first or last. It is never unpickled."""
    file, npy = io.BytesIO(data), np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise ValueError("it holds objects or text; save only the array of pixels, with np.save")
    sides = [side for side in shape if side != 1] if len(shape) > 2 else shape
    if len(sides) not in (2, 3):
        raise ValueError(f"its shape is {shape}; save each image as (height, width, channels)")
    if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise ValueError("the file is cut short")
    values = np.ndarray(sides, dtype, data, file.tell(), order="F" if is_fortran else "C")
    first, second, last = (values := np.atleast_3d(values)).shape
    if first < min(second, last) or first != second == last > 1:
        values = np.moveaxis(values, 0, 2)
    check_size(values.shape[1], values.shape[0], max_pixels)
    if dtype.kind == "b":
        return Pixels(values.astype(np.uint8), grey_ramp(2) if last == 1 else None, alpha=False)
    return Pixels(values.astype(dtype.newbyteorder("=")), alpha=False)


def _other(data: bytes, max_pixels: int) -> Pixels:
    try:
        image = Image.open(io.BytesIO(data), formats=("WEBP", "BMP", "GIF", "PPM"))
    except Image.UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, TIFF, WebP, BMP, GIF or PNM image") from None
    check_size(*image.size, max_pixels)
    if image.format == "PPM" and image.mode != "1":
        # Pillow would rescale the values.
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None:
            raise ValueError("the file is cut short")
        return Pixels(values[..., ::-1] if values.ndim == 3 else values)
    return _from_pillow(image)._replace(orientation=_orientation(image.info.get("exif")))


def _from_pillow(image: Image.Image) -> Pixels:
    if image.mode == "1":
        return Pixels(np.asarray(image).astype(np.uint8), grey_ramp(2))
    if image.mode == "P":
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image.apply_transparency()
        palette = np.array(image.getpalette(mode), dtype=np.uint8).reshape(-1, len(mode))
        return Pixels(np.asarray(image), palette)
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGB")
    return Pixels(np.asarray(image))


def _orientation(metadata: bytes | None) -> int:
    if not metadata:
        return 1
    exif = Image.Exif()
    try:
        with without_warnings():
            exif.load(metadata)
            return int(exif.get(tiffs.ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1  # Image viewers also ignore broken metadata.


def _png_values(data: bytes) -> Array:
    """Decode a PNG without a palette to (H, W, C) pixels, 25% faster than libpng alone.

    Most of libpng's time goes to zlib. libdeflate inflates twice as fast, so it unpacks the pixel
    data first, and libpng receives a file that only needs its row filters undone.
    """
    width, height, depth, colour_type, _, _, interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    size = height * (1 + width * PNG_CHANNELS[colour_type] * depth // 8)
    # Highly compressed files, such as masks, gain nothing from this.
    if depth >= 8 and not interlaced and size < min(10 * len(data), LARGEST_CHUNK):
        with suppress(imagecodecs.DeflateError):  # libpng explains damage, and tolerates some.
            data = _uncompressed_png(data, size)
    pixels: Array = imagecodecs.png_decode(data)
    # A colour that is marked as transparent comes back as an alpha channel, which was not stored.
    return pixels.reshape(height, width, -1)[..., : PNG_CHANNELS[colour_type]]


def _uncompressed_png(data: bytes, size: int) -> bytes:
    """Rewrite a PNG so that its `size` bytes of filtered rows are stored without compression."""
    view, position, pixel_chunks = memoryview(data), PNG_HEADER_END, []
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IDAT":
            pixel_chunks.append(view[position + 8 : position + 8 + length])
        position += length + 12
    rows = imagecodecs.deflate_decode(b"".join(pixel_chunks), out=size)
    stored = bytes(imagecodecs.deflate_encode(rows, level=0))
    start = data[:PNG_HEADER_END] + struct.pack(">I4s", len(stored), b"IDAT")
    checksum = struct.pack(">I", imagecodecs.deflate_crc32(stored, zlib.crc32(b"IDAT")))
    return b"".join([start, stored, checksum, PNG_END])
