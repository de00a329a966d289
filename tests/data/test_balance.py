"""The class-balanced order."""

import numpy as np
import pytest

from seglab.core.errors import ConfigError
from seglab.data.sampling import Shard

BALANCED = "loader.balance_classes=true"


def indices(data, numbers, shard=None):
    plan = data.training_plan(shard or Shard())
    return np.array([plan.batch_indices(number).indices for number in numbers])


@pytest.fixture
def lopsided(shop, album):
    for name, count in (("common", 25), ("rare", 5)):
        for number in range(count):
            album.save(f"{name}/{number}.png")
    return lambda: shop.module(*album.as_classes(), BALANCED, "dataset.val_fraction=0.2")


def test_classes_come_equally_often_from_what_is_not_held_out(lopsided):
    data = lopsided()
    labels = np.concatenate([batch["label"] for batch in data.stream(0, 120)])
    assert labels.mean() == pytest.approx(0.5, abs=0.06)
    assert len(np.unique(indices(data, range(120)))) == len(data.source("train")) == 24


def test_ranks_share_one_order_that_can_start_anywhere(lopsided):
    whole = indices(lopsided(), range(36))
    parts = [indices(lopsided(), range(17, 36), Shard(rank, 2)) for rank in range(2)]
    assert np.array_equal(np.hstack(parts), whole[17:])
    assert not np.array_equal(whole[:12], whole[12:24])


def test_masks_are_balanced_by_the_classes_that_they_show(shop):
    overrides = shop.write_pairs(train=10)
    for number in range(10):
        mask = np.full((48, 64), 255 if number == 9 else 0, np.uint8)
        mask[0, 0] = 1 if number == 0 else mask[0, 0]
        shop.save(f"masks/train/{number:02}.png", mask)
    drawn = indices(shop.module(*overrides, BALANCED), range(500))
    # Class 1 has one image, and class 0 nine. The unlabelled one counts as one of those.
    due = np.array([1 + 1 / 9, *[1 / 9] * 9])
    assert np.bincount(drawn.ravel()) / drawn.size == pytest.approx(due / due.sum(), abs=0.02)


@pytest.mark.parametrize("other", ["loader.shuffle=false", "loader.sampler=[0,1]"])
def test_another_order_is_refused(shop, other):
    with pytest.raises(ConfigError, match="balance_classes"):
        shop.module("dataset=classification", BALANCED, other)
