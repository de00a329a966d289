"""What is chosen for which data and time, and that the user's own settings win."""

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.api.inspection import build_report
from seglab.autotune import classification, segmentation
from seglab.autotune.choices import Budget, Freedom
from seglab.config.build import plain
from seglab.core.command import CommandContext
from seglab.index.statistics import DatasetStatistics

ROTATIONS = "+transforms.train.random_quarter_turns"
FLIP = "transforms.train.random_horizontal_flip.p"
GIGABYTE = 2**30


def test_large_smooth_shapes_are_trained_at_a_small_scale(drawn, chosen):
    values = chosen(*drawn("blobs", size=(400, 400)))
    assert values["transforms.scale"] <= 0.5
    assert (values["model.output_stride"], values[ROTATIONS]) == (4, {})


def test_thin_shapes_keep_their_scale_and_get_a_fine_output(drawn, chosen):
    values = chosen(*drawn("hairlines"))
    assert (values["transforms.scale"], values["model.output_stride"]) == (1, 1)


def test_tiny_images_are_enlarged(drawn, chosen):
    assert chosen(*drawn("blobs", size=(32, 40)))["transforms.scale"] == 4


def test_a_class_that_keeps_to_one_side_forbids_flips_and_rotations(drawn, chosen):
    values = chosen(*drawn("left blobs", size=(64, 64)))
    assert values[FLIP] == 0
    assert ROTATIONS not in values


def test_many_classes_in_photographs_get_frozen_features_unless_the_pipeline_is_set(drawn, chosen):
    data = drawn("stripes", size=(64, 80))
    assert (chosen(*data)["model"], chosen(*data)["transforms"]) == ("dinov2", "whole")
    for own in ("transforms=scale_crop", "transforms.train.color_jitter_with_prob.brightness=0.4"):
        values = chosen(*data, own)
        assert values["model"] == "pyramid"
        assert ROTATIONS not in values  # Each stripe has its own height.


def test_the_val_split_has_no_say(drawn, chosen):
    data = drawn("blobs", size=(64, 64))
    drawn("blobs", 2, (64, 64), "val", seed=1)
    before = chosen(*data)
    drawn("hairlines", 9, (200, 300), "val", seed=2)
    assert chosen(*data) == before


@pytest.mark.parametrize(
    ("override", "closed"),
    [
        ("batch_size=8", "batch_size"),
        ("optimizer.lr=1.0e-3", "optimizer.lr"),
        ("transforms.size=[32,32]", "transforms."),
        ("transforms.train.random_crop.size=24", "transforms.scale"),
        ("model=unet", "model"),
        ("model.encoder=resnet18", "model"),
        ("loss.class_weights=[1,2]", "loss.frequency_power"),
        ("loss=dice", "loss."),
        ("loss=cross_entropy", "loss."),
        ("epochs=2", "steps"),
        ("dataset.suggested.steps=5", "steps"),
        (f"{FLIP}=0", ROTATIONS),
        (f"~{FLIP.removesuffix('.p')}", ROTATIONS),
        ("optimizer=sgd", ("optimizer.lr", "optimizer.clip_norm")),
        ("callbacks=early_stopping", "validate_every"),
        ("transforms=cerebras", ("transforms", "+transforms")),
        ("experiment=camvid_cpu", ""),
        ("hardware=cerebras", ""),
        ("auto=false", ""),
    ],
)
def test_what_the_user_sets_is_not_chosen(drawn, chosen, override, closed):
    if override.startswith("transforms.size"):
        closed = ("transforms.size", "transforms.scale")
    values = chosen(*drawn("blobs", 8, (32, 32)), override)
    assert not [key for key in values if key.startswith(closed)]
    assert bool(values) == bool(closed)


def test_models_in_a_sweep_get_the_same_choices(drawn):
    data, swept = drawn("blobs", 8, (32, 32)), CommandContext(swept=["model"])
    models = (["model=unet"], ["model=custom", "model._target_=torch.nn.Conv2d"])
    configs = (seglab.compose(*data, *model, config_name="check") for model in models)
    shipped, own = (build_report(config, swept).choices for config in configs)
    assert shipped == own != ()


def test_a_config_file_sets_a_value_even_to_its_fallback(drawn, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nbatch_size: 8\n")
    data = seglab.datamodule(*drawn("blobs", 8, (32, 32)), "experiment=mine", config_dir=tmp_path)
    assert (data.batch_size, data.pipelines.train.output_size) == (8, (128, 128))


@pytest.mark.parametrize(
    ("dataset", "group", "option"),
    [
        ("folder", "model", "unet"),
        ("folder", "tiling", "off"),
        ("classification", "model", "timm"),
        ("classification", "optimizer", "finetune"),
    ],
)
def test_with_nothing_chosen_an_automatic_option_is_the_plain_one(dataset, group, option):
    configs = (seglab.compose(f"dataset={dataset}", *own) for own in ([], [f"{group}={option}"]))
    automatic, named = (plain(config[group]) for config in configs)
    assert automatic == named


def test_a_classifier_weighs_rare_classes_and_does_not_flip_arrows(album, chosen):
    for name, count, ramp in (("left", 36, (200, 0)), ("right", 6, (0, 200))):
        for number in range(count):
            pixels = np.asarray(album.image()) // 5 + np.linspace(*ramp, 64)[:, None]
            album.save(f"{name}/{name}{number}.png", Image.fromarray(pixels.astype(np.uint8)))
    values = chosen("dataset=classification", f"dataset.root={album.root}", "dataset.group=none")
    assert (values["loss.frequency_power"], values[FLIP]) == (-0.5, 0)


def test_images_under_convnexts_stride_keep_the_plain_classifier(album, chosen):
    for number in range(8):
        album.save(f"{'ab'[number % 2]}/{number}.png", album.image())
    data = ["dataset=classification", f"dataset.root={album.root}", "dataset.group=none"]
    assert "model.name" in chosen(*data, "transforms.size=32")
    assert "model.name" not in chosen(*data, "transforms.size=[24,32]")


def _random_statistics(rng):
    classes, images = int(rng.choice([2, 3, 8, 150])), int(10 ** rng.uniform(0.3, 6))
    return DatasetStatistics(
        images=images,
        size=[int(10 ** rng.uniform(0.9, 4.1)) for _ in range(2)],
        channels=(channels := int(rng.choice([1, 3, 3, 13]))),
        colour=channels == 3 and rng.random() < 0.7,
        images_by_class=rng.integers(0, images + 1, classes).tolist(),
        classes=classes,
        grain=rng.uniform(1, 32),
        sided=rng.random() < 0.3,
        upright=rng.random() < 0.5,
    )


@pytest.mark.parametrize("rules", [segmentation, classification])
def test_any_data_and_budget_give_one_usable_value_for_each_key(rules):
    rng = np.random.default_rng(0)
    for _ in range(300):
        statistics, minutes = _random_statistics(rng), rng.choice([None, 0.1, 3, 600])
        budget = Budget.of(minutes, statistics.images, 4, int(rng.random() < 0.3), 8 * GIGABYTE)
        choices = rules.choose(statistics, budget, Freedom(True, True))
        pairs = [pair for choice in choices for pair in choice.values.items()]
        values = dict(pairs)
        assert len(values) == len(pairs)
        assert values["batch_size"] >= 2 and values["steps"] >= 300
        assert min(values["transforms.size"]) >= 14
        assert np.prod(values["transforms.size"]) < 1000**2
        assert 0.01 <= values.get("transforms.scale", 1) <= 4


def test_time_or_a_gpu_buys_a_larger_network_within_the_memory():
    statistics = DatasetStatistics(
        images=400, size=[900, 900], channels=3, colour=True, images_by_class=[], classes=2
    )

    def bought(minutes, gpus=0, memory=24 * GIGABYTE):
        budget = Budget.of(minutes, 400, 2, gpus, memory)
        choices = segmentation.choose(statistics, budget, Freedom(True, True))
        values = {key: value for choice in choices for key, value in choice.values.items()}
        return values["model.decoder_channels"], values["transforms.size"][0]

    assert bought(3) == bought(None) < bought(60) < bought(600) == bought(None, gpus=1)
    assert bought(None, gpus=1, memory=2 * GIGABYTE) == bought(60)
