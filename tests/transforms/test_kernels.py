"""Transforms give torchvision's numbers."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, autoaugment
from torchvision.transforms.v2 import functional as F

import seglab
from seglab.core.sample import Sample
from seglab.transforms import colour, resample
from seglab.transforms.builtin import policies
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.standalone import to_tensor


def distance(ours, theirs):
    ours = to_tensor(ours) if isinstance(ours, np.ndarray) else ours
    assert ours.shape == theirs.shape
    return (ours.float() - theirs.float()).abs()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("channels", [1, 3, 4, 6])
def test_resizing_noise_is_within_one_level_of_torchvision(interpolation, antialias, channels):
    rng = np.random.default_rng(channels)
    for _ in range(15):
        source, target = (tuple(rng.integers(2, 90, 2).tolist()) for _ in range(2))
        image = rng.integers(0, 256, (*source, channels), dtype=np.uint8)
        ours = resample.resize(image, target, resample.Kernel(interpolation, antialias))
        mode = InterpolationMode(interpolation)
        theirs = F.resize(to_tensor(image), target, mode, antialias=antialias)
        assert distance(ours, theirs).max() <= 1


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "box", "hamming", "lanczos"])
def test_pillow_images_are_resized_as_pillow_does(photo, method):
    image = Image.fromarray(photo())
    spec = {"name": "resize", "size": [17, 23], "interpolation": method}
    theirs = image.resize((23, 17), Image.Resampling[method.upper()])
    ours = seglab.create_transform(spec)(image)
    assert distance(F.pil_to_tensor(ours), F.pil_to_tensor(theirs)).max() <= 1


def test_masks_take_the_pixel_under_each_centre():
    row = np.arange(16, dtype=np.uint8)[None]
    assert resample.resize_nearest(row[:, :6], (1, 2)).tolist() == [[1, 4]]
    assert resample.resize_nearest(row, (1, 4)).tolist() == [[2, 6, 10, 14]]
    for source in range(3, 60):
        line = np.arange(source, dtype=np.uint8)[None]
        for target in range(1, 60, 2):
            theirs = torch.nn.functional.interpolate(
                torch.from_numpy(line)[None].float(), target, mode="nearest-exact"
            )
            assert resample.resize_nearest(line, (1, target)).tolist() == theirs[0].tolist()


def test_sixteen_bit_values_survive_resizing():
    flat = np.full((9, 9, 1), 4000, np.uint16)
    for method in ("bilinear", "bicubic", "lanczos", "nearest"):
        resized = resample.resize(flat, (5, 14), resample.Kernel(method))
        np.testing.assert_array_equal(resized, np.full((5, 14, 1), 4000, np.uint16), strict=True)


@pytest.mark.parametrize("size", [20, [20], [15, 31], 70])
@pytest.mark.parametrize("shape", [(40, 57), (57, 40)])
def test_sizes_and_centres_are_torchvisions(photo, size, shape):
    image = to_tensor(photo(*shape))
    listed = [size] if isinstance(size, int) else size
    resized = seglab.create_transform({"name": "resize", "size": size, "antialias": True})(image)
    assert distance(resized, F.resize(image, listed)).max() <= 1
    cropped = seglab.create_transform({"name": "center_crop", "size": size})(image)
    assert torch.equal(cropped, F.center_crop(image, listed))


def test_max_size_caps_the_longer_side(photo):
    image = to_tensor(photo(20, 90))
    ours = seglab.create_transform({"name": "resize", "size": 30, "max_size": 50})(image)
    assert ours.shape == F.resize(image, [30], max_size=50).shape


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_is_torchvisions(photo, mode):
    image = to_tensor(photo(10, 12))
    spec = {"name": "random_crop", "size": [16, 16], "padding": [1, 2, 3, 4], "padding_mode": mode}
    fill = [1, 2, 3] if mode == "constant" else 0
    ours = seglab.create_transform({**spec, "fill": fill})(image)
    assert torch.equal(ours, F.pad(image, [1, 2, 3, 4], fill, mode))


ADJUSTMENTS = [
    *[
        (name, factor)
        for name in ("brightness", "contrast", "saturation", "sharpness")
        for factor in (0.1, 0.6, 1.0, 1.4, 1.9)
    ],
    *[("hue", turns) for turns in (-0.5, -0.1, 0.02, 0.3)],
]


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_changes_are_within_one_level_of_torchvision(photo, channels):
    image = photo(channels=channels)
    floats = image / np.float32(255)
    for name, amount in ADJUSTMENTS:
        ours, theirs = getattr(colour, name), getattr(F, f"adjust_{name}")
        assert distance(ours(image, amount), theirs(to_tensor(image), amount)).max() <= 1, name
        reference = theirs(to_tensor(floats), amount)
        assert distance(ours(floats, amount), reference).max() < 1e-4, name
        deep = ours(image.astype(np.uint16) * 257, amount)
        assert deep.dtype == np.uint16
        assert distance(deep / np.float32(65535), reference).max() < 1e-3, name


def test_flat_images_are_not_stretched():
    flat = np.full((30, 30, 3), 77, np.uint8)
    np.testing.assert_array_equal(colour.autocontrast(flat), flat)
    np.testing.assert_array_equal(colour.equalize(flat), flat)


@pytest.mark.parametrize(
    ("ours", "theirs", "bins"),
    [
        (policies.RandAugment(), autoaugment.RandAugment(), 31),
        (policies.AutoAugment(), autoaugment.AutoAugment(), 10),
        (policies.TrivialAugment(), autoaugment.TrivialAugmentWide(), 31),
        (policies.AugMix(interpolation="nearest"), autoaugment.AugMix(), 10),
    ],
    ids=["randaug", "autoaug", "trivialaug", "augmix"],
)
def test_every_policy_operation_has_torchvisions_strength(photo, ours, theirs, bins):
    image = photo(41, 58)
    sized = [] if isinstance(ours, policies.TrivialAugment) else [image.shape[:2]]
    for name, (magnitudes, signed) in theirs._augmentation_space(bins, *sized).items():
        for level, sign in [(0, 1), (bins // 4, 1), (bins // 4, -1), (bins - 1, -1)]:
            magnitude = float(magnitudes[level]) if magnitudes.ndim else 0.0
            magnitude *= sign if signed else 1
            expected = autoaugment._apply_op(
                to_tensor(image), name, magnitude, InterpolationMode.NEAREST, None
            )
            lazy = LazySample(Sample("photo", image))
            ours.perform(lazy, [(name, sign * level / (bins - 1))])
            # A source position that lies exactly between two pixels may go either way.
            wrong = (distance(lazy.image, expected) > 1).float().mean()
            assert wrong <= (0.06 if name.startswith(("Shear", "Rotate")) else 0), (name, level)
