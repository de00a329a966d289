"""What is chosen for which data and time, and that the user's own settings win."""

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.autotune.budget import Budget, RunCost
from seglab.autotune.choices import values_of
from seglab.autotune.networks import NETWORKS
from seglab.autotune.proposals import for_classification, for_segmentation
from seglab.config.build import plain
from seglab.index.statistics import DatasetStatistics

ROTATIONS = "+transforms.train.random_quarter_turns"
FLIP = "transforms.train.random_horizontal_flip.p"
CROP = "transforms.train.random_crop"
GIGABYTE = 2**30


def test_large_smooth_shapes_are_trained_at_a_small_scale(drawn, chosen):
    values = chosen(*drawn("blobs", size=(400, 400)))
    assert values["transforms.scale"] <= 0.5
    assert (values["model.output_stride"], values[ROTATIONS]) == (4, {})


def test_thin_shapes_keep_their_scale_and_get_a_fine_output(drawn, chosen):
    values = chosen(*drawn("hairlines"))
    assert (values["transforms.scale"], values["model.output_stride"]) == (1, 1)


@pytest.mark.parametrize(("shapes", "scale"), [("blobs", 0.4), ("dots", 1)])
def test_the_objects_under_strokes_decide_the_scale(drawn, chosen, album, shapes, scale):
    data = drawn(shapes, 6, (640, 640))
    whole = chosen(*data)
    for file in (album.root / "masks/train").iterdir():
        mask = np.array(Image.open(file))
        mask[np.arange(len(mask)) % 100 > 2] = 255
        Image.fromarray(mask).save(file)
    sparse = chosen(*data)
    assert (sparse["transforms.scale"], sparse["model.output_stride"]) == (scale, 4)
    assert ("model.vit" in sparse) == (shapes == "blobs")
    assert sparse.keys() - whole.keys() >= {
        *("loss.pairwise_weight", "loss.background_weight", f"{CROP}.labelled_share")
    }
    assert f"{CROP}.foreground_share" in whole.keys() - sparse.keys()


def test_only_a_short_run_that_encodes_its_images_repeats_them(drawn, chosen):
    data = [*drawn("stripes", 40, (96, 96)), "dataset.group=none"]
    assert chosen(*data, "minutes=0.15")["loader.echo"] == 6
    for own in (["minutes=10"], ["minutes=0.15", "model.vit=null"], ["minutes=0.15", "model=unet"]):
        assert "loader.echo" not in chosen(*data, *own)


def test_tiny_images_are_enlarged(drawn, chosen):
    assert chosen(*drawn("blobs", size=(32, 40)))["transforms.scale"] == 4


def test_classes_that_differ_only_in_their_side_forbid_flips_and_rotations(drawn, chosen):
    values = chosen(*drawn("left and right", size=(64, 64)), "dataset.group=none")
    assert values[FLIP] == 0
    assert ROTATIONS not in values


def test_images_of_very_different_sizes_are_each_brought_to_one_size(drawn, album):
    drawn("blobs", 1, (900, 1200), "val")
    data = drawn("blobs", 7, (45, 60))
    (album.root / "images/val/val-0.png").rename(album.root / "images/train/large.png")
    (album.root / "masks/val/val-0.png").rename(album.root / "masks/train/large.png")
    drawn("blobs", 1, (600, 800), "val", seed=1)
    (batch,) = seglab.datamodule(*data, "hardware.num_workers=0").val_dataloader()
    assert batch["truth"].shape[1:] == (600, 800)
    assert 120 <= batch["image"].shape[2] <= 136


def network_of(values):
    return {key: value for key, value in values.items() if key.startswith(("model", "optimizer"))}


def test_the_transforms_never_change_the_network_or_its_optimiser(drawn, chosen):
    data = drawn("stripes", size=(64, 80))
    default = network_of(chosen(*data))
    assert default["model"] == "pyramid" and "dinov2" in default["model.vit"]
    jitter = "transforms.train.color_jitter_with_prob.brightness=0.4"
    for own in (
        "transforms=randaug",
        "transforms=garden",
        "transforms.size=24",
        jitter,
        "tiling=on",
    ):
        assert network_of(chosen(*data, own)) == default


def test_a_larger_working_scale_does_not_spend_the_whole_run_on_encoding(drawn, chosen):
    data = [*drawn("blobs", size=(400, 400)), "minutes=0.5"]
    default, enlarged = chosen(*data), chosen(*data, "transforms.scale=4")
    assert enlarged["model.vit"] == default["model.vit"]
    assert enlarged["model.vit_scale"] < default["model.vit_scale"] / 2


def test_the_transforms_never_change_the_classifier(album, chosen):
    for number in range(8):
        album.save(f"{'ab'[number % 2]}/{number}.png", album.image())
    data = ["dataset=classification", f"dataset.root={album.root}", "dataset.group=none"]
    default = network_of(chosen(*data))
    assert default["model"] == "timm" and "dinov2" in default["model.vit"]
    for own in ("transforms=randaug", "transforms=imagenet", "transforms.size=24"):
        assert network_of(chosen(*data, own)) == default
    del default["optimizer.lr"]
    assert network_of(chosen(*data, "optimizer.lr=1.0e-4")) == default


@pytest.mark.parametrize(
    "override",
    [
        f"{ROTATIONS[1:]}=null",
        f"~{ROTATIONS[1:]}",
        *("model.vit_scale=0.5", "model.output_stride=1"),
        *("model.encoder=convnext_pico.d1_in1k", "model.decoder_channels=64", f"{FLIP}=0"),
    ],
)
def test_an_override_of_a_chosen_setting_changes_nothing_else(drawn, chosen, override):
    data, key = drawn("blobs", 8, (32, 32)), override.lstrip("~").partition("=")[0]
    others = {name: value for name, value in chosen(*data).items() if name.lstrip("+") != key}
    assert chosen(*data, override) == others
    assert (ROTATIONS in others) == ("quarter" not in key)


def test_leaving_out_the_vit_leaves_out_only_its_settings(drawn, chosen):
    data = drawn("blobs", 8, (32, 32))
    usual, without = chosen(*data), chosen(*data, "model.vit=null")
    assert usual.keys() - without.keys() == {"model.vit", "model.vit_scale"}
    assert without.items() <= usual.items()


def test_the_val_images_have_no_say(drawn, chosen):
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


def _random_statistics(rng):
    classes, images = int(rng.choice([2, 3, 8, 150])), int(10 ** rng.uniform(0.3, 6))
    return DatasetStatistics(
        images=images,
        val_images=images // 4,
        size=[int(10 ** rng.uniform(0.9, 4.1)) for _ in range(2)],
        images_by_class=rng.integers(0, images + 1, classes).tolist(),
        classes=classes,
        grain=rng.uniform(1, 32),
        sided=rng.random() < 0.3,
        upright=rng.random() < 0.5,
    )


def budget_of(minutes, images, gpus=0, memory=24 * GIGABYTE):
    return Budget.of(minutes, images, memory, cores=2, avx512=True, gpus=gpus)


@pytest.mark.parametrize("rules", [for_segmentation, for_classification])
def test_any_data_and_budget_give_one_usable_value_for_each_key(rules):
    rng = np.random.default_rng(0)
    for _ in range(300):
        statistics, minutes = _random_statistics(rng), rng.choice([None, 0.1, 3, 600])
        budget = budget_of(minutes, statistics.images, int(rng.random() < 0.3), 8 * GIGABYTE)
        choices = list(rules(statistics, budget, pretrained=True))
        values = values_of(choices)
        assert len(values) == sum(len(choice.values) for choice in choices)
        assert values["batch_size"] >= 2
        assert min(values["transforms.size"]) >= 32
        assert np.prod(values["transforms.size"]) < 1000**2
        assert 0.01 <= values.get("transforms.scale", 1) <= 4


def strength(rules, statistics, budget):
    """The ConvNeXt's size, whether there is a ViT, and whether it is trained and is large."""
    values = values_of(rules(statistics, budget, pretrained=True))
    encoder = values.get("model.encoder") or values["model.name"]
    size = [network.encoder for network in NETWORKS].index(encoder)
    vit = values.get("model.vit", "")
    return size, bool(vit), "model.vit_lr_factor" in values, "base" in vit


@pytest.mark.parametrize("rules", [for_segmentation, for_classification])
def test_more_compute_never_buys_a_weaker_network(rules):
    rng = np.random.default_rng(0)
    for _ in range(100):
        found = _random_statistics(rng)
        budgets = [budget_of(m, found.images, gpus) for m in (1, 3, 15, 60, 600) for gpus in (0, 1)]
        budgets.sort(key=lambda budget: budget.flops)
        strengths = np.array([strength(rules, found, budget) for budget in budgets], int)
        assert (np.diff(strengths, axis=0) >= 0).all(), found
        assert strengths[-1].tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize(("minutes", "warmup"), [(1, 10), (3, 30)])
def test_a_short_run_gets_a_short_warm_up(minutes, warmup):
    found = DatasetStatistics(images=367, size=[360, 480], images_by_class=[], classes=11)
    budget = Budget.of(minutes, found.images, 8 * GIGABYTE, cores=2, avx512=False, gpus=0)
    assert values_of(for_segmentation(found, budget, True))["optimizer.warmup"] == warmup


def test_a_small_gpu_gets_a_network_that_fits_its_memory():
    found = DatasetStatistics(images=400, size=[900, 900], images_by_class=[], classes=2)
    assert strength(for_segmentation, found, budget_of(None, 400, 1)) == (2, True, True, False)
    small = budget_of(None, 400, 1, memory=2 * GIGABYTE)
    assert strength(for_segmentation, found, small) == (1, True, False, False)


@pytest.mark.parametrize("gpus", [2, 8])
def test_more_gpus_get_a_larger_batch_and_a_shorter_run(gpus):
    found = DatasetStatistics(images=3000, size=[1024, 2048], images_by_class=[], classes=19)
    one, several = (budget_of(None, found.images, count) for count in (1, gpus))
    sizes = [values_of(for_segmentation(found, b, True))["batch_size"] for b in (one, several)]
    costs = [
        RunCost(step=size * 1e11, encoding=0, first_pass_steps=1, validation=0) for size in sizes
    ]
    steps = [
        one.length(costs[0], 1e9).values["steps"],
        several.length(costs[1], 1e9).values["steps"],
    ]
    assert sizes[1] == gpus * sizes[0]
    assert steps[1] == pytest.approx(steps[0] / gpus, rel=0.1)
    assert several.minutes == pytest.approx(one.minutes / gpus)
