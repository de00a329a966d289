"""Image, mask and extra maps stay together through any chain of transforms."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from seglab.core.sample import Sample
from seglab.transforms.builtin import policies
from seglab.transforms.builtin.policies import GEOMETRIC
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.pipeline import Pipeline, Scoring
from seglab.transforms.step import SampleSpec

WITH_DEPTH = SampleSpec(extras=(("depth", 1),), masked=True)


def size(rng):
    return [rng.randint(40, 100), rng.randint(40, 100)]


def exact_transforms(rng, modes=("constant", "edge", "reflect", "symmetric")):
    crop = {"padding": rng.randint(0, 5), "padding_mode": rng.choice(modes)}
    return [
        {"name": "center_crop", "size": size(rng)},
        {"name": "crop_or_pad", "size": size(rng)},
        {"name": "random_crop", "size": size(rng), "pad_if_needed": True, **crop},
        {"name": "random_horizontal_flip"},
        {"name": "random_vertical_flip"},
        {"name": "quarter_turns", "num_rotations": rng.randint(-4, 4)},
        {"name": "random_quarter_turns"},
        {"name": "tile", "size": size(rng)},
    ]


def resampling_transforms(rng, interpolation):
    return [
        {"name": "resize", "size": size(rng), "interpolation": interpolation},
        {"name": "random_scale", "scale": [0.7, 1.4], "interpolation": interpolation},
        {"name": "random_resized_crop", "size": size(rng), "interpolation": interpolation}
        | {"scale": [0.6, 1]},
    ]


def named(specs):
    return {f"step{number}": spec for number, spec in enumerate(specs)}


def test_nearest_chains_keep_every_pixel_with_its_label(chain, scene, assert_aligned):
    for seed in range(150):
        rng = Random(seed)
        specs = rng.choices(exact_transforms(rng) + resampling_transforms(rng, "nearest") * 2, k=5)
        pipeline = chain(WITH_DEPTH, **named(specs))
        result = pipeline(scene(seed=seed), (seed,))
        assert_aligned(result, margin=0)
        assert pipeline.output_size in (None, result.size)


def test_smooth_chains_keep_image_and_labels_together(chain, scene, assert_aligned):
    for seed in range(100):
        rng = Random(seed)
        smooth = resampling_transforms(rng, rng.choice(["bilinear", "bicubic", "lanczos"]))
        smooth.append({"name": "resize_center_crop_pil_image", "size": size(rng)})
        smooth.append({"name": "fit", "size": size(rng), "aug_scale_max": 1.5})
        # Other padding modes would spread a border's blended pixels over a whole margin.
        specs = [*rng.choices(exact_transforms(rng, ["constant"]), k=3), *rng.sample(smooth, 2)]
        rng.shuffle(specs)
        assert_aligned(chain(WITH_DEPTH, **named(specs))(scene(seed=seed), (seed,)), margin=3)


def test_planning_gives_what_one_by_one_rendering_gives(chain, photo):
    sample = Sample("photo", photo(), photo()[..., 0] // 40)
    for seed in range(60):
        rng = Random(seed)
        specs = named(
            rng.choices(exact_transforms(rng) + resampling_transforms(rng, "bilinear")[::2], k=4)
        )
        stepwise = sample
        for name, spec in specs.items():
            stepwise = chain(**{name: spec})(stepwise, (seed,))
        fused = chain(**specs)(sample, (seed,))
        np.testing.assert_array_equal(fused.image, stepwise.image)
        np.testing.assert_array_equal(fused.mask, stepwise.mask)


def test_a_crop_after_a_random_scale_shows_the_same_place_when_fused(chain):
    rows, columns = np.indices((120, 200), dtype=np.uint8)
    sample = Sample("ramps", np.dstack([rows, columns, rows]))
    steps = {"random_scale": {}, "random_horizontal_flip": {}, "random_crop": {"size": [30, 40]}}
    for seed in range(40):
        stepwise = sample
        for name, spec in steps.items():
            stepwise = chain(**{name: spec})(stepwise, (seed,))
        fused = chain(**steps)(sample, (seed,))
        assert np.abs(fused.image.astype(int) - stepwise.image).max() <= 2


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("name", GEOMETRIC)
def test_policy_moves_take_the_maps_along(scene, assert_aligned, name, interpolation):
    for strength in (-1, -0.3, 0.7):
        lazy = LazySample(scene())
        policies.RandAugment(interpolation).perform(lazy, [(name, strength)])
        assert_aligned(lazy.result(), margin=1)
        assert (lazy.mask == 255).any()


@pytest.mark.parametrize("policy", ["randaug", "autoaug", "trivialaug", "augmix"])
def test_policies_move_maps_and_never_recolour_them(chain, scene, assert_aligned, policy):
    pipeline, sample = chain(WITH_DEPTH, **{policy: {}}), scene()
    results = [pipeline(sample, (seed,)) for seed in range(60)]
    for result in results:
        assert_aligned(result, image=False)
    moved = [not np.array_equal(result.mask, sample.mask) for result in results]
    assert any(moved)
    assert not all(moved)


def test_augmix_blends_no_copies_that_the_mask_does_not_match(chain, scene):
    pipeline = chain(augmix={"all_ops": False, "interpolation": "nearest", "severity": 10})
    for seed in range(30):
        result = pipeline(scene(depth=False), (seed,))
        for label in np.unique(result.mask):
            assert (
                np.median(np.abs(np.diff(result.image[result.mask == label, 0].astype(int)))) == 0
            )
            assert len(np.unique(result.image[result.mask == label])) <= 6


def test_colour_transforms_leave_maps_and_a_fourth_channel_alone(chain, scene, photo):
    sample = replace(scene(), image=photo(60, 84, channels=4))
    jitter = dict.fromkeys(["brightness", "contrast", "saturation", "hue"], 0.4)
    pipeline = chain(SampleSpec(4), color_jitter_with_prob=jitter, random_grayscale={"p": 1})
    result = pipeline(sample, (1,))
    assert (result.image[..., 0] == result.image[..., 2]).all()
    np.testing.assert_array_equal(result.image[..., 3], sample.image[..., 3])
    assert result.mask is sample.mask
    assert result.extras["depth"] is sample.extras["depth"]


@pytest.mark.parametrize("label", [65535, 300])
def test_padding_holds_an_ignore_label_too_large_for_the_mask(chain, scene, label):
    sample = replace(scene(), ignore_label=label)
    assert chain(crop_or_pad={"size": 100})(sample).mask[0, 0] == label


def test_placement_leads_from_the_input_back_to_the_ground_truth(chain, scene):
    for seed in range(80):
        rng = Random(seed)
        specs = exact_transforms(rng)[:2] + resampling_transforms(rng, "nearest")[:1]
        specs = [*rng.sample(specs, 2), {"name": "tile", "size": size(rng)}]
        sample = scene(seed=seed, depth=False)
        result = Pipeline(chain(**named(specs)).transforms, SampleSpec(masked=True), Scoring())(
            sample
        )
        assert result.truth is sample.mask
        source, shown = result.placement
        back = Sample("back", result.image[shown.slices], result.mask[shown.slices])
        back = chain(resize={"size": list(source.size)})(back)
        assert 255 not in back.mask
        assert (back.mask == sample.mask[source.slices]).mean() > 0.85
