"""Random choices follow their stated distributions, and depend on the key alone."""

import logging
import math
from collections import Counter
from random import Random

import numpy as np
import pytest
from scipy import stats

import seglab
from seglab.core.sample import Sample
from seglab.transforms.builtin import policies
from seglab.transforms.builtin.cropping import draw_box

DRAWS = 600
UNLIKELY = 1e-3


@pytest.fixture(scope="module")
def ramps():
    rows, columns = np.indices((20, 24), dtype=np.uint8)
    return Sample("ramps", np.dstack([rows, columns, rows]), columns)


def results(pipeline, sample, count=DRAWS):
    return [pipeline(sample, (0, 0, position)) for position in range(count)]


def assert_even(outcomes, expected):
    counts = Counter(outcomes)
    assert set(counts) == set(expected)
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


def assert_uniform(values, low, high):
    assert stats.kstest(values, "uniform", (low, high - low)).pvalue > UNLIKELY


@pytest.mark.parametrize("p", [0, 0.2, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("random_horizontal_flip", {}),
        ("random_vertical_flip", {}),
        ("random_grayscale", {}),
        ("random_erase", {"value": 99}),
        ("brightness", {}),
        ("color_jitter_with_prob", {"brightness": [2, 3]}),
    ],
)
def test_p_is_the_probability_of_a_change(chain, ramps, name, options, p):
    outputs = results(chain(**{name: {**options, "p": p}}), ramps, 200)
    changed = sum(not np.array_equal(output.image, ramps.image) for output in outputs)
    assert stats.binomtest(changed, 200, p).pvalue > UNLIKELY


def test_crop_positions_are_uniform_and_reach_both_edges(chain, ramps):
    outputs = results(chain(random_crop={"size": [18, 21]}), ramps)
    corners = [tuple(output.image[0, 0, :2].tolist()) for output in outputs]
    assert_even(corners, [(top, left) for top in range(3) for left in range(4)])


def test_a_small_image_lies_anywhere_in_the_crop(chain, ramps):
    outputs = results(chain(random_crop={"size": [20, 27], "pad_if_needed": True}), ramps)
    assert_even([int(np.argmax(output.mask[0] != 255)) for output in outputs], range(4))


def test_a_cap_on_one_class_steers_crops_to_mixed_places(chain):
    mask = np.repeat(np.uint8([[0] * 70 + [1] * 30]), 20, axis=0)
    sample = Sample("halves", np.zeros((20, 100, 3), np.uint8), mask)
    mixed = {}
    for cap in (1.0, 0.75):
        outputs = results(chain(random_crop={"size": 20, "max_class_share": cap}), sample, 200)
        mixed[cap] = np.mean([0.25 <= output.mask.mean() <= 0.75 for output in outputs])
    assert mixed[1.0] < 0.25 < 0.65 < mixed[0.75]


def test_scale_factors_are_uniform(chain):
    sample = Sample("strip", np.zeros((1, 1000, 3), np.uint8))
    assert_uniform([out.size[1] / 1000 for out in results(chain(random_scale={}), sample)], 0.5, 2)


def test_windows_have_uniform_area_and_log_uniform_aspect():
    boxes = [draw_box(Random(seed), (900, 900), (0.1, 0.5), (0.5, 2)) for seed in range(DRAWS)]
    assert_uniform([box.height * box.width / 900**2 for box in boxes], 0.1, 0.5)
    assert_uniform([math.log2(box.width / box.height) for box in boxes], -1, 1)


def test_jitter_factors_are_uniform(chain):
    sample = Sample("grey", np.full((1, 1, 3), 30000, np.uint16))
    outputs = results(chain(color_jitter_with_prob={"brightness": 0.4}), sample)
    assert_uniform([output.image[0, 0, 0] / 30000 for output in outputs], 0.6, 1.4)


@pytest.mark.parametrize(("width", "turns"), [(20, [0, 1, 2, 3]), (24, [0, 2])])
def test_rotations_are_even_among_those_that_keep_the_shape(chain, ramps, width, turns):
    sample = Sample("ramps", ramps.image[:, :width])
    number = {np.rot90(sample.image, k).tobytes(): k for k in range(4)}
    outputs = results(chain(random_quarter_turns={}), sample)
    assert_even([number[output.image.tobytes()] for output in outputs], turns)


def test_garden_draws_flip_scale_and_offsets_independently(pipelines, ramps):
    options = ["aug_rand_hflip=true", "aug_scale_min=2", "aug_scale_max=4"]
    train = pipelines("transforms=garden", *(f"transforms.{option}" for option in options)).train
    rows = []
    for output in results(train, ramps):
        size, target, scale, offset = output.image_info
        flipped = output.mask[0, 0] > output.mask[0, -1]
        rows.append([flipped, scale[0], *offset / (size * scale - target)])
    assert np.abs(np.corrcoef(np.transpose(rows)) - np.eye(4)).max() < 0.2


def bins(**options):
    policy = policies.RandAugment(num_ops=2, **options)
    draws = [policy.draw(Random(seed)) for seed in range(1500)]
    return np.rint(np.abs([[strength for _, strength in pair] for pair in draws]) * 30)


def test_randaug_draws_a_magnitude_for_each_operation():
    drawn = bins(magnitude=15, magnitude_std=3, magnitude_max=30)
    assert drawn.mean() == pytest.approx(15, abs=0.2)
    assert drawn.std() == pytest.approx(3, abs=0.15)
    assert abs(np.corrcoef(drawn.T)[0, 1]) < 0.1


def test_an_infinite_deviation_draws_evenly_up_to_the_magnitude():
    drawn = bins(magnitude=8, magnitude_std=math.inf).ravel()
    assert (drawn.min(), drawn.max()) == (0, 8)
    assert_even(drawn[(drawn > 0) & (drawn < 8)], range(1, 8))


@pytest.mark.parametrize(("magnitude", "expected"), [(9.0, 9), (0, 0), (4.4, 4)])
def test_a_fixed_magnitude_may_be_a_float(magnitude, expected):
    assert set(bins(magnitude=magnitude).flat) == {expected}


@pytest.mark.parametrize(
    ("options", "cap", "limit"),
    [({}, 10, "magnitude_max=10"), ({"magnitude_max": 99}, 30, "num_magnitude_bins=31")],
)
def test_a_magnitude_over_the_cap_is_lowered_with_a_warning(caplog, options, cap, limit):
    with caplog.at_level(logging.WARNING, "seglab"):
        seglab.create_transform({"name": "randaug", "magnitude": 40, **options})
    assert bins(magnitude=40, magnitude_std=5, **options).max() == cap
    assert f"40 is lowered to {cap}" in caplog.text
    assert limit in caplog.text


def test_the_shipped_randaug_gives_three_strengths(pipelines, caplog):
    for magnitude in (5, 15, 25):
        train = pipelines(
            "transforms=randaug", f"transforms.train.randaug.magnitude={magnitude}"
        ).train
        (_, strength), _ = dict(train.transforms)["randaug"].draw(Random(0))
        assert abs(strength) == magnitude / 30
    assert "lowered" not in caplog.text


def test_operations_and_their_directions_are_chosen_evenly():
    draws = [policies.TrivialAugment().draw(Random(seed))[0] for seed in range(2000)]
    assert_even([name for name, _ in draws], policies.ALL_OPERATIONS)
    assert_even([round(abs(strength) * 30) for _, strength in draws], range(31))
    assert_even([strength > 0 for _, strength in draws if strength], [False, True])


def test_draws_change_with_each_part_of_the_key_and_with_nothing_else(pipelines, scene):
    train, sample = pipelines().train, scene(depth=False)
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 11), (0, 11, 1)]
    assert len({train(sample, key).image.tobytes() for key in keys}) == len(keys)
    np.testing.assert_array_equal(
        train(sample, (3, 4, 5)).image, train(sample, tuple(np.array([3, 4, 5]))).image
    )


def test_adding_a_transform_leaves_the_draws_of_the_others(pipelines, scene):
    added = "+transforms.train.random_grayscale={p:0.5,_before_:random_scale}"
    plain, more, sample = pipelines().train, pipelines(added).train, scene(depth=False)
    for seed in range(10):
        np.testing.assert_array_equal(plain(sample, (seed,)).mask, more(sample, (seed,)).mask)
