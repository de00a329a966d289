"""Which jobs of a large sweep are tried before it starts."""

import itertools
import random

import pytest

from seglab.sweeps.planning import covering_rows


def test_a_small_grid_is_tried_in_full():
    columns = [["0.1", "0.2", "0.3"], list("ab"), list("0123")]
    assert covering_rows(columns) == list(itertools.product(*columns))


def test_of_many_numbers_the_ends_are_tried():
    columns = [[str(seed) for seed in range(1000)], ["1e-3", "1.5", "-1", "0.1"], list("ab")]
    assert covering_rows(columns) == list(itertools.product(["0", "999"], ["-1", "1.5"], "ab"))


def test_a_fraction_and_an_odd_number_are_tried_among_even_ones():
    jobs = covering_rows([["2", "2.5", "5", *map(str, range(6, 60, 2))]])
    assert set(jobs) == {("2",), ("58",), ("2.5",), ("5",)}


@pytest.mark.parametrize("seed", range(20))
def test_any_two_values_meet_in_some_job(seed):
    rng = random.Random(seed)
    columns = [list("abcdefg"[: rng.randint(1, 7)]) for _ in range(rng.randint(1, 6))]
    jobs = covering_rows(columns)
    assert len(jobs) <= 90
    for size in (1, 2):
        for places in itertools.combinations(range(len(columns)), size):
            met = {tuple(job[place] for place in places) for job in jobs}
            assert met == set(itertools.product(*(columns[place] for place in places)))
