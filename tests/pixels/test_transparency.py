"""Transparent images are read as a viewer shows them, and transparent mask pixels are unpainted."""

import io

import numpy as np
import pytest
from PIL import Image

from seglab.core.errors import DataError
from seglab.datasets.folder import Pairs
from seglab.index.dataset_index import IN_COLOUR
from seglab.sources.decoder import Decoder
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES

AUTO = Decoder(transparent="auto")
NOISE = np.random.default_rng(0).integers(0, 256, (12, 16, 4), np.uint8)
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 200, 0)


def saved(image, kind="png", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return Blob(f"layer.{kind}", file.getvalue())


def as_viewed(blob, ground, mode="RGB"):
    layer = Image.open(io.BytesIO(blob.data)).convert("RGBA")
    viewed = Image.alpha_composite(Image.new("RGBA", layer.size, ground), layer)
    return np.atleast_3d(viewed.convert(mode)).astype(int)


def layer(hidden, *paints):
    """One transparent pixel that hides a colour, and an opaque pixel of each paint."""
    return saved(np.uint8([[(*hidden, 0), *((*paint, 255) for paint in paints)]]))


@pytest.mark.parametrize(
    "blob",
    [
        saved(NOISE),
        saved(NOISE[..., :2]),
        saved(NOISE, "webp", lossless=True),
        saved(np.dstack([NOISE[..., :3], NOISE[..., 3] // 128 * 255]), "tiff"),
        saved(Image.fromarray(NOISE).quantize(32)),
        saved(Image.fromarray(NOISE[..., :3]).quantize(8), "gif", transparency=3),
    ],
    ids=["rgba", "grey", "webp", "tiff", "palette", "gif"],
)
def test_an_image_is_laid_on_a_ground_as_pillow_lays_it(blob):
    assert np.abs(AUTO.image(blob, 3) - as_viewed(blob, "white")).max() <= 1
    assert np.abs(AUTO.image(blob, 1) - as_viewed(blob, "white", "L")).max() <= 2
    on_black = Decoder(transparent="black").image(blob, 3)
    assert np.abs(on_black - as_viewed(blob, "black")).max() <= 1
    stored = np.asarray(Image.open(io.BytesIO(blob.data)).convert("RGBA"))
    assert np.array_equal(AUTO.image(blob, 4), stored)
    assert np.array_equal(Decoder().image(blob, 3), stored[..., :3])


@pytest.mark.parametrize(("ink", "ground"), [(BLACK, WHITE), (WHITE, BLACK), (RED, WHITE)])
def test_a_drawing_in_one_ink_stays_visible(ink, ground):
    assert np.array_equal(AUTO.image(layer(ink, ink), 3), [[ground, ink]])


@pytest.mark.parametrize("hidden", [BLACK, WHITE, RED, (9, 9, 9)])
def test_a_transparent_mask_pixel_is_unpainted_whatever_it_hides(hidden):
    for paint in (WHITE, BLACK):
        assert AUTO.mask(layer(hidden, paint), NO_CLASSES).tolist() == [[0, 255]]
    assert np.array_equal(AUTO.mask(layer(hidden, RED), IN_COLOUR), [[BLACK, RED]])
    assert np.array_equal(AUTO.mask(layer(hidden, RED, GREEN), NO_CLASSES), [[BLACK, RED, GREEN]])


@pytest.mark.parametrize("labels", [NO_CLASSES, IN_COLOUR])
def test_black_paint_beside_other_paint_needs_the_users_choice(labels):
    blob = layer(BLACK, BLACK, RED)
    with pytest.raises(DataError, match=r"(?s)transparent=white.*transparent=black"):
        AUTO.mask(blob, labels)
    for choice, ground in (("white", WHITE), ("black", BLACK)):
        mask = Decoder(transparent=choice).mask(blob, labels)
        assert np.array_equal(mask, [[ground, BLACK, RED]])


def test_the_ground_between_strokes_can_be_left_unlabelled(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.png").write_bytes(layer(GREEN, BLACK, RED).data)
    colours = {"background": BLACK, "cell": RED, "unlabelled": WHITE}
    (sample,) = Pairs(root=tmp_path, transparent="white", colours=colours).open("train")
    assert sample.mask.tolist() == [[255, 0, 1]]
