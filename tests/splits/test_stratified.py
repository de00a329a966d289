"""Choosing groups for a share, on made-up groups."""

import itertools

import numpy as np
import pytest

from seglab.splits.holdout import Group, hold_out, make_folds


def groups_of(rng, sizes, classes):
    rows = enumerate(zip(sizes, classes, strict=True))
    return [Group(rng.bytes(8), number, int(size), frozenset(c)) for number, (size, c) in rows]


def size_of(groups, numbers):
    return sum(group.size for group in groups if group.number in numbers)


@pytest.mark.parametrize("seed", range(30))
def test_single_images_give_the_share_exactly_and_every_class_both_sides(seed):
    rng = np.random.default_rng(seed)
    counts, share = [2, 3, *rng.integers(20, 90, 3)], rng.uniform(0.1, 0.5)
    labels = np.repeat(range(len(counts)), counts)
    groups = groups_of(rng, [1] * len(labels), [[label] for label in labels])
    held = np.bincount(labels[list(hold_out(groups, share, True))], minlength=len(counts))
    assert abs(held.sum() - share * len(labels)) <= 0.5
    assert all(
        0 < n < count and abs(n - share * count) < 3 for n, count in zip(held, counts, strict=True)
    )


def test_few_large_groups_come_near_the_best_choice_there_is():
    rng, excess = np.random.default_rng(0), []
    for _ in range(200):
        sizes = rng.integers(5, 60, rng.integers(3, 9))
        groups, wanted = groups_of(rng, sizes, [[0]] * len(sizes)), 0.2 * sizes.sum()
        choices = (c for n in range(1, len(sizes)) for c in itertools.combinations(sizes, n))
        best = min(abs(sum(choice) - wanted) for choice in choices)
        found = abs(size_of(groups, hold_out(groups, 0.2, True)) - wanted)
        excess.append((found - best) / sizes.sum())
    assert max(excess) < 0.03 and np.median(excess) == 0


@pytest.mark.parametrize("seed", range(10))
def test_the_last_group_that_shows_a_class_stays_in_train(seed):
    rng = np.random.default_rng(seed)
    classes = [{0, *rng.integers(1, 25, 2).tolist()} for _ in range(20)]
    groups = groups_of(rng, rng.integers(1, 4, 20), classes)
    held = hold_out(groups, 0.3, True)
    trained = set().union(*(group.classes for group in groups if group.number not in held))
    assert held and trained == set().union(*classes)


@pytest.mark.parametrize("folds", [2, 3, 5])
def test_folds_are_even_and_hold_each_group_once(folds):
    rng = np.random.default_rng(folds)
    labels = rng.integers(3, size=60)
    groups = groups_of(rng, rng.integers(1, 5, 60), [[label] for label in labels])
    made = make_folds(groups, folds)
    assert sorted(itertools.chain(*made)) == list(range(60))
    assert np.ptp([size_of(groups, fold) for fold in made]) <= 2
    assert all(set(labels[list(fold)]) == {0, 1, 2} for fold in made)
