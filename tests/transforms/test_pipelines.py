"""The shipped pipelines, on every kind of sample, and the promises that the loader relies on."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import seglab
from seglab.config.data import build_datamodule
from seglab.core.errors import DataError
from seglab.core.sample import Box, Placement, Sample

PIPELINES = ["scale_crop", "imagenet", "dit", "cerebras", "garden"]
POLICIES = ["randaug", "autoaug", "trivialaug", "augmix"]
FOLDER = "dataset=folder", "dataset.classes=6"
DEPTH = "dataset.extras={depth:{channels:1}}"


def names(pipeline):
    return [name for name, _ in pipeline.transforms]


@pytest.mark.parametrize("name", PIPELINES + POLICIES)
def test_pipelines_take_any_channels_depth_and_size(photo, name):
    config = seglab.compose(*FOLDER, DEPTH, f"transforms={name}", "transforms.size=[32,48]")
    for channels in (1, 3, 4):
        config.dataset.channels = channels
        pipelines = pickle.loads(pickle.dumps(build_datamodule(config).pipelines))
        for seed, size in enumerate([(1, 1), (5, 90), (20, 24), (70, 51)] * 2):
            dtype = np.uint16 if seed > 3 else np.uint8
            image, depth = photo(*size, channels, dtype), photo(*size, 1, np.uint16)
            sample = Sample("any", image, np.full(size, 3, np.uint8), extras={"depth": depth})
            for pipeline in (pipelines.train, pipelines.eval):
                result = pipeline(sample, (seed,))
                assert result.image.shape == (*(pipeline.output_size or size), channels + 1)
                assert result.image.dtype == np.float32
                assert np.abs(result.image).max() < (65536 if name == "cerebras" else 3)
                assert set(np.unique(result.mask)) <= {3, 255}


@pytest.mark.parametrize("name", ["scale_crop", "imagenet", "garden"])
def test_a_sixteen_bit_copy_gives_the_same_input(pipelines, photo, name):
    evaluation = pipelines(f"transforms={name}").eval
    shallow, deep = (Sample("a", image) for image in (photo(), photo().astype(np.uint16) * 257))
    np.testing.assert_allclose(evaluation(deep).image, evaluation(shallow).image, atol=0.02)


@pytest.mark.parametrize("tiling", ["off", "on"])
@pytest.mark.parametrize("name", [*PIPELINES, "randaug"])
def test_splitting_and_tracing_change_no_bit(pipelines, photo, name, tiling):
    built = pipelines(f"transforms={name}", f"tiling={tiling}")
    for pipeline in (built.train, built.eval):
        head, rest = pipeline.split_fixed()
        body, finish = rest.split_normalisation()
        for seed, dtype in enumerate([np.uint8, np.uint8, np.uint16]):
            sample = Sample("a", photo(dtype=dtype), photo()[..., 0] // 50)
            cached = head(sample, (99,))
            assert cached.image.dtype == dtype
            whole, parted = pipeline(sample, (seed,)), body(cached, (seed,))
            traced = pipeline.trace(sample, (seed,))
            assert [name for name, _ in traced] == names(pipeline)
            np.testing.assert_array_equal(traced[-1][1].image, whole.image)
            image = finish(parted.image) if finish else parted.image
            np.testing.assert_array_equal(image, whole.image, strict=True)
            np.testing.assert_array_equal(parted.mask, whole.mask)
            assert parted.placement == whole.placement


def test_only_a_fixed_leading_resize_is_cached(pipelines):
    assert names(pipelines().train.split_fixed()[0]) == []
    small, large = (pipelines("transforms=cerebras", f"transforms.size={side}") for side in (8, 9))
    assert names(small.train.split_fixed()[0]) == ["resize"]
    assert repr(small.train.split_fixed()[0]) != repr(large.train.split_fixed()[0])


def test_evaluation_is_whole_images_with_imagenet_statistics(pipelines, photo):
    sample = Sample("a", photo(), photo()[..., 0] // 50)
    evaluation = pipelines().eval
    result = evaluation(sample, (1,))
    expected = (sample.image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(result.image, expected, atol=1e-5)
    assert result.truth is sample.mask
    assert result.placement == Placement.whole(sample.size)
    for name, stage in evaluation.trace(sample):
        np.testing.assert_array_equal(evaluation.to_image(stage.image, name), sample.image)


def test_evaluation_follows_the_statistics_of_training(pipelines, photo):
    sample = Sample("a", photo())
    changed = pipelines("transforms.train.normalize.mean=0.5", "transforms.train.normalize.std=2")
    np.testing.assert_allclose(changed.eval(sample).image, (photo() / 255 - 0.5) / 2, atol=1e-6)
    removed = pipelines("transforms.train.normalize=null")
    np.testing.assert_allclose(removed.eval(sample).image, photo() / 255, atol=1e-6)


def test_normalising_only_one_side_gives_a_warning(pipelines, caplog):
    pipelines("transforms=cerebras", "+transforms.train.normalize={mean:120,std:60}")
    assert "normalise differently" in caplog.text


def test_the_protocol_says_what_is_scored(pipelines):
    assert [
        pipelines(f"transforms={name}").resolution for name in ("scale_crop", "garden", "dit")
    ] == [
        "full-size ground truth, whole images",
        "resized ground truth, 32x48 input",
        "full-size ground truth under the crop, 32x48 input",
    ]


@pytest.mark.parametrize("name", ["scale_crop", "cerebras", "garden"])
def test_an_extra_map_takes_the_statistics_that_the_dataset_states(pipelines, photo, name):
    extras = "dataset.extras={depth:{channels:1,mean:12000,std:5000}}"
    depth = photo(32, 48, 1, np.uint16)
    sample = Sample("a", photo(32, 48), extras={"depth": depth})
    result = pipelines(*FOLDER, extras, f"transforms={name}").eval(sample)
    np.testing.assert_allclose(result.image[..., 3:], (depth - 12000.0) / 5000, atol=1e-5)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_replaces_colour_jitter_in_the_tasks_pipeline(pipelines, policy):
    for dataset in ("dataset=demo", "dataset=demo_classification"):
        default, changed = pipelines(dataset), pipelines(dataset, f"transforms={policy}")
        expected = [policy if "jitter" in name else name for name in names(default.train)]
        assert names(changed.train) == expected
        assert changed.eval == default.eval


@pytest.mark.parametrize(("size", "stretched"), [(224, 256), (256, 256), (56, 64)])
def test_classifiers_are_scored_on_the_centre_of_a_plain_stretch(pipelines, photo, size, stretched):
    mindspore = ["dataset=demo_classification", "transforms=imagenet"]
    evaluation = pipelines(*mindspore, f"transforms.size={size}").eval
    image = photo(300, 421)
    batch = torch.from_numpy(image.transpose(2, 0, 1)[None].astype(np.float32))
    plain = torch.nn.functional.interpolate(batch, stretched, mode="bilinear")[0].permute(1, 2, 0)
    start = (stretched - size) // 2
    original = evaluation.to_image(evaluation(Sample("a", image, label=0)).image)
    np.testing.assert_allclose(original, plain[start:, start:][:size, :size], atol=1)


@pytest.mark.parametrize("name", PIPELINES)
def test_tiling_repeats_by_default_and_scores_the_first_copy(pipelines, scene, name):
    tiled = pipelines(f"transforms={name}", "tiling=on")
    assert "rendered at 32x48 and repeated to 32x96" in tiled.notes[0]
    for pipeline in (tiled.train, tiled.eval):
        result = pipeline(scene(depth=False), (3,))
        assert pipeline.output_size == result.size == (32, 96)
        np.testing.assert_array_equal(result.image[:, :48], result.image[:, 48:])
        np.testing.assert_array_equal(result.mask[:, :48], result.mask[:, 48:])
    assert result.placement.image.left + result.placement.image.width <= 48


@pytest.mark.parametrize("name", ["scale_crop", "cerebras", "garden"])
def test_tiling_caps_each_axis_also_in_a_saved_config(name):
    shapes = "tiling.image_shape=[20,50,3]", "tiling.max_image_shape=[64,16]"
    config = seglab.compose(f"transforms={name}", "tiling=on", *shapes)
    saved = OmegaConf.create(OmegaConf.to_container(config, resolve=True))
    pipelines = build_datamodule(saved).pipelines
    assert pipelines == build_datamodule(config).pipelines
    assert "rendered at 20x16 and repeated to 20x50" in pipelines.notes[0]


def test_tiling_says_when_it_has_nothing_to_do(pipelines):
    tiled = pipelines("tiling=on", "tiling.image_shape=[40,40]")
    assert "nothing to do" in tiled.notes[0]
    assert tiled.train.output_size == tiled.eval.output_size == (40, 40)


def test_rotations_are_judged_on_the_tiled_shape_and_evaluation_never_varies(pipelines, scene):
    tiled = pipelines("transforms=cerebras", "transforms.size=16", "tiling=on")
    sample = scene(depth=False)
    assert {tiled.train(sample, (seed,)).size for seed in range(30)} == {(16, 32)}
    assert len({tiled.eval(sample, (seed,)).image.tobytes() for seed in range(10)}) == 1


def test_large_class_numbers_stay_exact(pipelines, photo):
    sample = Sample("a", photo(), np.full((40, 56), 2049, np.uint16), ignore_label=65535)
    mask = pipelines("transforms=cerebras").train(sample).mask
    np.testing.assert_array_equal(mask, np.full((32, 48), 2049, np.uint16), strict=True)


def test_a_fitted_mask_covers_the_whole_image(pipelines):
    evaluation = pipelines("transforms=garden", "transforms.size=32").eval
    for side in range(33, 80):
        sample = Sample("a", np.zeros((side, side, 3), np.uint8), np.ones((side, side), np.uint8))
        assert (evaluation(sample).mask == 1).all()


def test_garden_stretches_once_and_then_crops(pipelines):
    options = "transforms.preserve_aspect_ratio=false", "transforms.crop_size=[16,16]"
    train = pipelines("transforms=garden", *options).train
    assert names(train) == ["standardize", "resize", "random_crop", "fit"]
    assert [spec.size for spec in train.specs()[2:]] == [(32, 48), (16, 16), (16, 16)]


def test_unresized_ground_truth_is_not_stretched(pipelines, scene):
    options = ["preserve_aspect_ratio=false", "resize_eval_groundtruth=false"]
    options.append("groundtruth_padded_size=[64,96]")
    evaluation = pipelines("transforms=garden", *(f"transforms.{text}" for text in options)).eval
    sample = scene(depth=False)
    result = evaluation(sample)
    np.testing.assert_array_equal(result.truth[result.placement.source.slices], sample.mask)
    assert (result.truth.shape, (result.truth != 255).sum()) == ((64, 96), sample.mask.size)
    np.testing.assert_allclose(result.image_info, [[60, 84], [32, 48], [32 / 60, 48 / 84], [0, 0]])
    with pytest.raises(DataError, match=r"scene.*groundtruth_padded_size"):
        evaluation(scene(70, 70, depth=False))


def test_without_a_mask_placement_leads_to_the_source_image(pipelines, scene):
    result = pipelines("transforms=garden").eval(replace(scene(depth=False), mask=None))
    assert result.placement == Placement(Box(0, 0, 60, 84), Box(0, 0, 32, 45))


def test_opacity_is_padded_exactly_and_scored_as_two_classes(pipelines, photo):
    built = pipelines("dataset=folder", "transforms=garden", "transforms.gt_is_matting_map=true")
    opacity = photo(32, 32)[..., 0] / np.float32(255)
    sample = Sample("a", photo(32, 32), opacity)
    trained, scored = built.train(sample), built.eval(sample)
    np.testing.assert_array_equal(trained.mask[:, :32], opacity)
    np.testing.assert_array_equal(scored.truth[:, :32], photo(32, 32)[..., 0] >= 128)
    assert (trained.mask[:, 32:] == 255).all()
    assert scored.truth.dtype.kind == "i"


@pytest.mark.parametrize(
    ("option", "size"),
    [("crop_size=[16,24]", (16, 24)), ("preserve_aspect_ratio=false", (32, 48))],
)
def test_tiling_repeats_after_the_last_transform_that_sets_a_size(pipelines, scene, option, size):
    tiled = pipelines("transforms=garden", f"transforms.{option}", "tiling=on")
    trained, scored = (steps(scene(depth=False)) for steps in (tiled.train, tiled.eval))
    assert trained.size == scored.size == (size[0], 2 * size[1])
    assert np.array_equal(*np.split(trained.image, 2, axis=1))
    assert set(np.unique(trained.mask)) >= {1, 2, 3, 4, 5}, "the whole scene, as in evaluation"
