"""`transforms=default` and `none`, ablation, and a pipeline's reports of its draws and options."""

import copy
from dataclasses import replace

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import seglab
from seglab.autotune import rules
from seglab.autotune.budget import Budget
from seglab.checkpoint.format import load_checkpoint
from seglab.config.compose import compose_in, hydra_session
from seglab.config.data import build_datamodule
from seglab.config.numeric_options import numeric_options
from seglab.config.pipelines import validate_pipelines
from seglab.config.precedence import resolve, user_settings, with_choices
from seglab.core.errors import ConfigError
from seglab.core.sample import Sample
from seglab.core.task_kinds import TASK_KINDS
from seglab.index.statistics import DatasetStatistics
from seglab.sweeps import ablation
from seglab.transforms.lazy_sample import LazySample

POLICIES = ("randaug", "trivialaug", "autoaug", "augmix")
DATASETS = {"segmentation": "dataset=demo", "classification": "dataset=demo_classification"}
V2 = "torchvision.transforms.v2"
FLIP, JITTER = "random_horizontal_flip", "color_jitter_with_prob"
STATISTICS = DatasetStatistics(
    images=300, size=[360, 480], images_by_class=[300] * 8, classes=8, upright=False, sided=False
)


def chosen(config, task="segmentation", statistics=STATISTICS):
    budget = Budget(3e13, 2**33, 0, 3)
    return rules.choose(TASK_KINDS[task], statistics, budget, user_settings(config))


def autotuned(task, *overrides):
    config = seglab.compose(DATASETS[task], *overrides)
    return resolve(with_choices(config, chosen(config, task))[0])


@pytest.mark.parametrize("task", DATASETS)
def test_the_pipelines_of_a_comparison_differ_only_in_their_augmentation(task):
    usual = autotuned(task)
    assert autotuned(task, "transforms=default") == usual
    train = usual["transforms"].pop("train")
    for name in ("none", *POLICIES):
        config = autotuned(task, f"transforms={name}")
        own = {key: x for key, x in config["transforms"].pop("train").items() if x is not None}
        assert config == usual
        if name != "none":
            assert own.pop(name)
            assert own == {key: x for key, x in train.items() if key != JITTER}
        elif task == "segmentation":
            assert "random_quarter_turns" in train
            assert own == {key: train[key] for key in ("random_crop", "to_tensor", "normalize")}


def test_the_default_pipeline_trains_the_same_weights_as_no_pipeline(album, tmp_path):
    words = [*album.pairs("abcdefgh"), "model=pyramid", "model.encoder=test_resnet", "steps=2"]
    words += ["model.pretrained=false", "logger=csv", "hardware.num_workers=0"]
    weights = []
    for name, more in (("plain", []), ("named", ["transforms=default"])):
        seglab.train(*words, f"output_dir={tmp_path}", f"name={name}", *more)
        weights.append(load_checkpoint(tmp_path / name / "checkpoints/last.ckpt").weights)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_default_pipeline_is_a_recipes_own():
    words = ["experiment=cerebras_unet", "transforms=default"]
    with hydra_session() as session:
        config = compose_in(session, "train", words)
    assert (config.transforms.preset, config.hydra.overrides.task) == ("cerebras", words)
    assert seglab.compose(*words) == seglab.compose(words[0])


def test_none_removes_a_recipes_augmentation_but_not_what_the_command_line_adds():
    added = "+transforms.train.random_vertical_flip={}"
    train = seglab.compose(
        "experiment=cityscapes_segformer", "transforms=none", added
    ).transforms.train
    running = [name for name in train if train[name] is not None]
    assert running == ["random_crop", "to_tensor", "normalize", "random_vertical_flip"]
    assert train.random_crop.max_class_share == 0.75


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_none_shows_a_classifier_what_evaluation_shows_it(pipelines, photo, mode):
    built = pipelines(DATASETS["classification"], "transforms=none", f"transforms.crop_mode={mode}")
    sample = Sample("a", photo(70, 90))
    for seed in range(3):
        assert np.array_equal(built.train(sample, (seed,)).image, built.eval(sample).image)


@pytest.mark.parametrize(
    ("name", "dataset", "first"),
    [
        ("default", "demo", "random_scale"),
        ("none", "demo", "random_crop"),
        ("none", "demo_classification", "eval_resize"),
    ],
)
def test_a_host_app_selects_default_and_none(tmp_path, name, dataset, first):
    (tmp_path / "app.yaml").write_text("defaults: [seglab/data]\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = hydra.compose("app", [f"seglab/transforms={name}", f"seglab/dataset={dataset}"])
    assert build_datamodule(config.seglab).pipelines.train.transforms[0][0] == first


def dropped(*overrides):
    found = ablation.ablations(seglab.compose(*overrides))
    return [override.replace("transforms.", "").replace("train.", "") for override in found]


def test_ablation_drops_each_augmentation_and_nothing_else():
    blur = f"{{_target_:{V2}.GaussianBlur,kernel_size:3}}"
    words = [
        f"transforms.train.{FLIP}.p=0",
        f"+transforms.train.invert={{_target_:{V2}.RandomInvert}}",
        f"+transforms.train.crop={{_target_:{V2}.RandomCrop,size:16}}",
        *(f"+transforms.{split}.blur={blur}" for split in ("train", "eval")),
        "+transforms.batch={mixup:{alpha:1},cutmix:{p:0}}",
    ]
    assert dropped(*words) == [
        f"{name}=null" for name in ("random_scale", JITTER, "invert", "batch.mixup")
    ]


@pytest.mark.parametrize(
    "words",
    [
        [DATASETS["classification"], "transforms=randaug"],
        ["transforms=garden", "transforms.aug_scale_max=2", "transforms.aug_rand_hflip=true"],
        ["transforms=cerebras"],
    ],
)
def test_each_ablation_leaves_the_other_augmentations(words):
    overrides = ablation.ablations(seglab.compose(*words))
    assert len(overrides) > 1
    assert ablation.ablations(seglab.compose(*words, overrides[0])) == overrides[1:]
    with pytest.raises(ConfigError, match="no augmentation"):
        ablation.ablations(seglab.compose(*words, *overrides))


def test_ablation_follows_what_is_chosen_from_the_data(album):
    words = [*album.pairs("abcdefgh"), "model.pretrained=false"]
    running = seglab.datamodule(*words).pipelines.train.transforms
    names = [name for name, transform in running if getattr(transform, "p", 1)]
    kept = {"scale", "random_crop", "to_tensor", "normalize"}
    assert dropped(*words) == [f"{name}=null" for name in names if name not in kept]


def test_a_chosen_rotation_can_be_ablated():
    config = autotuned("segmentation", "transforms.train.random_quarter_turns=null")
    assert config["transforms"]["train"]["random_quarter_turns"] is None


@pytest.mark.parametrize("policy", POLICIES)
def test_explaining_a_draw_does_not_change_it(pipelines, scene, policy):
    pipeline, sample = pipelines(f"transforms={policy}").train, scene(depth=False)
    for seed in range(8):
        result, _ = pipeline.explain(sample, (seed,))
        assert np.array_equal(result.image, pipeline(sample, (seed,)).image)
        assert np.array_equal(result.mask, pipeline(sample, (seed,)).mask)


def test_a_draw_names_only_the_transforms_that_fired(chain, photo):
    pipeline = chain(**{FLIP: {}}, invert={"_target_": f"{V2}.RandomInvert"})
    sample, seen = Sample("a", photo()), set()
    for seed in range(24):
        result, names = pipeline.explain(sample, (seed,))
        image = sample.image[:, ::-1] if FLIP in names else sample.image
        assert np.array_equal(result.image, ~image if "invert" in names else image)
        seen.add(tuple(names))
    assert len(seen) == 4


def test_a_policys_draw_can_be_repeated_from_its_description(chain, photo):
    pipeline, sample = (
        chain(randaug={"magnitude_std": 4, "magnitude_max": 30}),
        Sample("a", photo()),
    )
    policy = pipeline.transforms[0][1]
    for seed in range(30):
        result, names = pipeline.explain(sample, (seed,))
        words = [word.split() for name in names for word in name.split(": ")[1].split(", ")]
        lazy = LazySample(sample)
        policy.perform(lazy, [(name, int(*level) / 30) for name, *level in words])
        assert np.array_equal(lazy.image, result.image)


def test_each_numeric_option_can_be_set_to_both_ends_of_its_range():
    words = ["transforms=randaug", "+transforms.batch.mixup={}", f"+transforms.train.{JITTER}={{}}"]
    words += [f"+transforms.train.tilt={{_target_:{V2}.RandomRotation,degrees:10}}"]
    config = seglab.compose(*words, config_name="data")
    data = build_datamodule(config)
    options = {option.key: option for option in numeric_options(config, data.pipelines)}
    assert options["transforms.train.randaug.magnitude"][1:] == (9, 0, 30)
    assert options["transforms.train.random_scale.scale"].value == (0.5, 2)
    assert {"transforms.batch.mixup.alpha", "transforms.train.tilt.degrees"} < options.keys()
    config.transforms.train.tilt = None  # It is slow to build.
    del options["transforms.train.tilt.degrees"]
    for key, value, low, high in options.values():
        assert low <= np.min(value) <= np.max(value) <= high and low < high
        for end in (low, high):
            changed = copy.deepcopy(config)
            end = [end, end] if isinstance(value, tuple) else end
            OmegaConf.update(changed, key, end, force_add=True)
            assert validate_pipelines(changed, data.dataset)


def test_an_option_that_a_transform_inherits_is_listed_once():
    config = seglab.compose("transforms=garden", config_name="data")
    keys = [option.key for option in numeric_options(config, build_datamodule(config).pipelines)]
    assert [key for key in keys if key.endswith("aug_scale_max")] == ["transforms.aug_scale_max"]


def test_crops_on_labels_find_a_single_point_of_each_class(chain):
    mask = np.full((900, 700), 255, np.uint8)
    mask[451, 3], mask[13, 101:600] = 0, 2
    sample = Sample("points", np.zeros((900, 700, 3), np.uint8), mask)
    pipeline = chain(**{FLIP: {}}, random_crop={"size": 16, "labelled_share": 1})
    found = [int(pipeline(sample, (seed,)).mask.min()) for seed in range(40)]
    assert set(found) == {0, 2}
    assert 10 <= found.count(0) <= 30
    unlabelled = replace(sample, mask=np.full_like(mask, 255))
    assert pipeline(unlabelled).size == (16, 16)
