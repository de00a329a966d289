"""MixUp and CutMix, against the same batches unmixed."""

import numpy as np
import pytest
import torch

import seglab
from seglab.checkpoint.trust import find_violations
from seglab.core.errors import ConfigError
from seglab.data.sampling import Shard

MIXUP, CUTMIX = "+transforms.batch.mixup.alpha=0.8", "+transforms.batch.cutmix.alpha=1"


def with_and_without(shop, data, *steps, count=6):
    modules = (shop.module(*data, "batch_size=4", *extra) for extra in (steps, ()))
    return zip(*(module.stream(0, count) for module in modules), strict=True)


def test_mixup_blends_images_and_names_both_labels(shop):
    for mixed, plain in with_and_without(shop, shop.write_numbered(), MIXUP):
        assert plain.keys() == {"image", "label"}
        rows = [plain["label"].tolist().index(label) for label in mixed["second_label"].tolist()]
        assert rows == [3, 0, 1, 2] and torch.equal(mixed["label"], plain["label"])
        share = mixed["share"].view(-1, 1, 1, 1)
        blend = share * plain["image"] + (1 - share) * plain["image"][rows]
        torch.testing.assert_close(mixed["image"], blend)


def test_cutmix_gives_the_share_of_pixels_that_were_kept(shop):
    for mixed, plain in with_and_without(shop, shop.write_numbered(), CUTMIX):
        kept = (mixed["image"] == plain["image"]).flatten(0, 1).all(0)
        assert mixed["share"].tolist() == pytest.approx([kept.float().mean().item()] * 4)
        assert torch.equal(mixed["image"][..., ~kept], plain["image"].roll(1, 0)[..., ~kept])


@pytest.mark.parametrize("loss", ["cross_entropy", "multilabel_bce"])
def test_cutmix_moves_masks_with_their_pixels(shop, loss):
    data = [*shop.write_pairs(), f"loss={loss}", "transforms.train.random_scale=null"]
    for mixed, plain in with_and_without(shop, data, CUTMIX):
        kept = (mixed["image"] == plain["image"]).flatten(0, 1).all(0)
        assert mixed.keys() == plain.keys() and not kept.all()
        for key, value in plain.items():
            assert torch.equal(mixed[key], torch.where(kept, value, value.roll(1, 0)))


def test_each_batch_draws_one_transform_and_then_its_chance(shop):
    kinds = []
    steps = MIXUP, CUTMIX, "+transforms.batch.cutmix.p=0.5"
    for mixed, plain in with_and_without(shop, shop.write_pairs(), *steps, count=80):
        assert torch.equal(mixed["second_mask"], mixed["mask"].roll(1, 0))
        blended, cut = mixed["share"][0] < 1, not torch.equal(mixed["mask"], plain["mask"])
        assert not (blended and cut)
        kinds.append(1 if blended else 2 * cut)
    assert np.bincount(kinds) / 80 == pytest.approx([0.25, 0.5, 0.25], abs=0.15)


def test_batches_repeat_with_workers_and_on_resume_and_evaluation_is_left_alone(shop, snapshot):
    data = [*shop.write_pairs(), MIXUP, CUTMIX, "loss=multilabel_bce"]
    alone, helped = shop.module(*data), shop.module(*data, "hardware.num_workers=2", "cache=off")
    assert snapshot(alone.stream(0, 12))[3:] == snapshot(helped.stream(3, 12))
    unmixed = shop.module(*data[:3], "loss=multilabel_bce")
    assert snapshot(alone.val_dataloader()) == snapshot(unmixed.val_dataloader())


@pytest.mark.parametrize("step", [MIXUP, CUTMIX])
@pytest.mark.parametrize("write", ["write_numbered", "write_pairs"])
def test_a_preview_shows_the_loaders_samples(shop, step, write):
    data = [*getattr(shop, write)(), step, "batch_size=3"]
    first, second = shop.module(*data).stream(0, 2)
    preview = seglab.preview(*shop.overrides(*data), "auto=false", "count=4", "layers=image")
    shown = preview.samples[""]
    images = torch.cat([first["image"], second["image"][:1]]).permute(0, 2, 3, 1)
    assert np.array_equal([sample.image for sample in shown], images)
    if "mask" in first:
        assert np.array_equal([sample.mask for sample in shown[:3]], first["mask"])
    else:
        share, own, other = (first[key][0].item() for key in ("share", "label", "second_label"))
        caption = preview.figure.axes[0].get_title().splitlines()
        assert caption[1].startswith(f"{own:02},")
        assert caption[-1] == f"mixed with {1 - share:.0%} {other:02}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+transforms.batch.mixup.alpha=0", "mixup.alpha=0.0 is not valid"),
        ("+transforms.batch.mixup.prob=1", "mixup.prob is not an option"),
        ("+transforms.batch.mixup=0.8", "must be a mapping"),
        ("+transforms.batch.mix_up.p=1", "mixup"),
        ("+transforms.train.cutmix.alpha=1", r"\+transforms.batch.cutmix"),
    ],
)
def test_mistakes_are_named(shop, override, message):
    with pytest.raises(ConfigError, match=message):
        shop.module("dataset=classification", override)


def test_a_device_with_one_sample_is_refused(shop):
    with pytest.raises(ConfigError, match="batch_size=4"):
        shop.numbered(MIXUP).stream(0, 1, Shard(0, 2))


def test_a_checkpoint_may_hold_batch_transforms_but_no_code_in_them():
    def violations(alpha):
        options = {"train": {}, "eval": {}, "batch": {"mixup": {"alpha": alpha}}}
        return find_violations({"transforms": options})

    assert not violations(0.8) and violations({"_target_": "math.sqrt"})
