"""torchvision's transforms and users' callables in a pipeline."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ImageOps
from torchvision.transforms.v2 import Transform

from seglab.core.errors import ConfigError
from seglab.core.sample import Sample
from seglab.transforms.pipeline import Scoring
from seglab.transforms.step import SampleSpec
from seglab.transforms.third_party import BoundFunction

WITH_DEPTH = SampleSpec(extras=(("depth", 1),), masked=True)


def v2(name, **options):
    return {"_target_": f"torchvision.transforms.v2.{name}", **options}


def darken(image, amount, floor=0):
    return (image.int() - amount).clamp(min=floor).to(image.dtype)


def flip(image):
    return image.flip(-1) if random.random() < 0.05 else image


def flip_both(image, mask):
    return image.flip(-1), mask.flip(-1)


class InvertEverything(Transform):
    def forward(self, *inputs):
        return tuple(255 - each for each in inputs)


def add_noise(image):
    return image + (random.randrange(9) + np.random.randint(9) + torch.randint(9, ())).byte()


MOVES = [
    v2("RandomRotation", degrees=40),
    v2("RandomRotation", degrees=40, expand=True, interpolation="bilinear"),
    v2("RandomAffine", degrees=10, translate=[0.2, 0.2], shear=10),
    v2("RandomPerspective", distortion_scale=0.3, p=1),
    v2("RandomZoomOut", side_range=[1, 1.5], p=1),
    v2("RandomResizedCrop", size=[50, 60], scale=[0.5, 1]),
    v2("RandomCrop", size=[90, 90], pad_if_needed=True),
    v2("Pad", padding=7),
    v2("RandomApply", transforms=[v2("RandomVerticalFlip"), v2("Pad", padding=3)]),
    v2("functional.rotate", angle=25),
]


@pytest.mark.parametrize("spec", MOVES, ids=lambda spec: spec["_target_"].split(".")[-1])
def test_torchvision_geometry_takes_the_maps_along(chain, scene, assert_aligned, spec):
    pipeline = pickle.loads(pickle.dumps(chain(WITH_DEPTH, foreign=spec)))
    results = [pipeline(scene(), (seed,)) for seed in range(4)]
    for result in results:
        assert_aligned(result)
        assert pipeline.output_size in (None, result.size)
    assert any(not np.array_equal(result.mask, scene().mask) for result in results)


def test_a_fill_colour_does_not_become_a_label(chain, scene):
    result = chain(pad=v2("Pad", padding=2, fill=3))(scene(depth=False))
    assert (result.image[0, 0, 0], result.mask[0, 0]) == (3, 255)


def test_torchvision_resizes_do_not_shift_the_mask(chain):
    sample = Sample("row", np.zeros((1, 16, 3), np.uint8), np.arange(16, dtype=np.uint8)[None])
    pipeline = chain(shrink=v2("Resize", size=[1, 4]))
    assert pipeline(sample).mask.tolist() == [[2, 6, 10, 14]]
    assert pipeline.output_size == (1, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spec",
    [
        v2("ColorJitter", brightness=[0.4, 0.6]),
        v2("GaussianBlur", kernel_size=9, sigma=4),
        v2("RandomErasing", p=1),
        v2("functional.adjust_gamma", gamma=2),
        {"_target_": "torchvision.transforms.RandomSolarize", "threshold": 0.5, "p": 1},
    ],
    ids=lambda spec: spec["_target_"].split(".")[-1],
)
def test_colour_transforms_leave_the_maps_and_the_dtype(chain, scene, spec):
    pipeline = chain(WITH_DEPTH, foreign=spec)
    for sample in (scene(), replace(scene(), image=scene().image.astype(np.uint16) * 257)):
        result = pipeline(sample)
        assert result.image.dtype == sample.image.dtype
        assert not np.array_equal(result.image, sample.image)
        np.testing.assert_array_equal(result.mask, sample.mask, strict=True)
        np.testing.assert_array_equal(result.extras["depth"], sample.extras["depth"], strict=True)


def test_torchvisions_policies_are_made_to_take_masks(chain, scene, assert_aligned):
    pipeline = chain(WITH_DEPTH, policy=v2("RandAugment", magnitude=20, interpolation="bilinear"))
    assert pipeline.transforms[0][1].cap == 30
    for seed in range(10):
        assert_aligned(pipeline(scene(), (seed,)), image=False)


def test_a_function_gets_the_image_and_then_its_arguments(chain, scene):
    pipeline = chain(own={"_target_": darken, "_args_": [50], "floor": 7})
    expected = np.maximum(scene().image.astype(int) - 50, 7)
    np.testing.assert_array_equal(pipeline(scene()).image, expected)
    assert "darken(50, floor=7)" in str(pipeline)


def test_a_bound_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(BoundFunction(pow, (2,), {"mod": 5})))(4) == 1


def test_a_function_may_ask_for_a_pillow_image(chain, scene):
    pipeline = chain(own={"_target_": ImageOps.invert, "_input_": "pillow"})
    np.testing.assert_array_equal(pipeline(scene()).image, 255 - scene().image)


def test_a_function_with_a_mask_parameter_may_move_pixels(chain, scene):
    result = chain(own={"_target_": flip_both})(scene(depth=False))
    np.testing.assert_array_equal(result.mask, scene().mask[:, ::-1], strict=True)
    np.testing.assert_array_equal(result.image, scene().image[:, ::-1])


def test_global_generators_are_keyed_and_then_restored(chain, scene):
    pipeline = chain(own={"_target_": add_noise})
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    shifts = [[int(pipeline(scene(), (key,)).image[0, 0, 0]) for key in range(9)] for _ in "ab"]
    assert shifts[0] == shifts[1]
    assert len(set(shifts[0])) > 3
    after = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert after == before


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"_target_": flip}, "mask or extra maps would stay behind"),
        ({"_target_": flip_both}, "mask or extra maps would stay behind"),
        ({"_target_": "torchvision.transforms.RandomRotation", "degrees": 5}, "stay behind"),
        ({"_target_": InvertEverything}, "changes the mask as if it were an image"),
        ({"_target_": darken}, "missing 1 required positional argument: 'amount'"),
        ({"_target_": "fractions.Fraction"}, "Fraction.* not a callable"),
        (v2("Grayscale"), "dataset.channels"),
        (v2("FiveCrop", size=8), "It fails on"),
        (v2("GaussianBlur", kernel_sise=3), "Did you mean 'kernel_size'"),
        (v2("Normalize", mean=[0], std=[1]), "fails on a 3-channel integer image"),
    ],
)
def test_what_would_go_wrong_is_refused_at_once(chain, spec, message):
    with pytest.raises(ConfigError, match=message):
        chain(WITH_DEPTH, own=spec)


def test_any_move_is_allowed_where_there_is_no_mask(chain, photo):
    pipeline = chain(SampleSpec(), own={"_target_": "torch.flip", "dims": [-1]})
    np.testing.assert_array_equal(pipeline(Sample("a", photo())).image, photo()[:, ::-1])


def test_third_party_moves_are_refused_where_predictions_are_mapped_back(chain):
    with pytest.raises(ConfigError, match="seglab's own resizes"):
        replace(chain(own=v2("Resize", size=[8, 8])), scoring=Scoring())


def test_a_colour_transform_is_refused_after_normalisation(chain):
    normalize = {"mean": 0.5, "std": 0.2}
    with pytest.raises(ConfigError, match="cannot follow normalisation"):
        chain(to_tensor={}, normalize=normalize, late=v2("ColorJitter", brightness=0.2))


def test_a_policy_that_stands_in_for_torchvisions_keeps_its_positional_arguments(chain):
    spec = {"_target_": "torchvision.transforms.v2.RandAugment", "_args_": [1, 25]}
    ((_, step),) = chain(policy=spec).transforms
    assert (step.num_ops, step.magnitude) == (1, 25)
