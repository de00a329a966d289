"""The decisions of `sweep.minutes`, on simulated jobs and a simulated clock."""

import copy
import math
import random
import re
from dataclasses import replace

import pytest

from seglab.core.errors import ConfigError, SeglabError
from seglab.sweeps.halving import Halving, Progress


class Killed(Exception):
    pass


class Machine:
    """Jobs of random costs, whose scores are in a fixed random order."""

    def __init__(self, seed, steps=None, **plan):
        self.rng = rng = random.Random(seed)
        self.start, self.step, self.image = rng.uniform(1, 4), rng.uniform(0.05, 0.4), 0.05
        self.images, self.steps, self.now = rng.choice([20, 100, 400]), steps, 12.0
        shape = {
            "minutes": rng.choice([30, 60, 240]),
            "settings": rng.randint(2, 24),
            "repeats": rng.choice([1, 1, 2]),
            "folds": 1,
            "parallel": rng.choice([1, 1, 2]),
            "chooses_length": steps is None,
        }
        self.halving = Halving(
            **(shape | plan), began=0, progress=Progress(), clock=lambda: self.now
        )
        self.quality = [rng.random() for _ in range(self.halving.settings)]
        self.reached, self.fresh, self.slowdown, self.launches = {}, [], 1, math.inf
        self.failing = ()

    def run(self):
        self.halving.run(self)
        return self.now / (60 * self.halving.minutes)

    def save(self):
        self.saved = copy.deepcopy(self.halving.progress)

    def probe(self, pause):
        images = min(pause.images, self.images)
        self.now += self.start + pause.step * self.step + images * self.image
        sizes = {"samples": images, "val_images": self.images, "epoch_steps": 50}
        times = {"step_seconds": self.step, "validation_seconds": images * self.image}
        return sizes | times | {"step": pause.step, "steps": self.steps, "validate_every": 0}

    def spend(self, jobs, share, images):
        if (launches := self.launches) == 0:
            raise Killed
        self.launches = launches - 1
        job = self.start + share * self.halving.progress.steps * self.step + images * self.image
        waves = math.ceil(jobs / self.halving.parallel)
        self.now += waves * job * self.slowdown * self.rng.uniform(0.9, 1.1)

    def search(self, settings, pause):
        if settings[0] in self.failing:
            return [None]
        stop, images = pause or (1, self.images)
        share = stop - self.reached.get(settings[0], 0)
        assert share > 0
        self.spend(len(settings) * self.halving.repeats, share, images)
        self.reached |= dict.fromkeys(settings, stop)
        return [self.quality[setting] for setting in settings]

    def confirm(self, runs):
        self.spend(len(runs), 1, self.images)
        self.fresh += runs
        return True


@pytest.mark.parametrize("slowdown", [0.7, 1, 1.1])
def test_a_sweep_ends_on_time_and_confirms_the_best_setting_against_the_baseline(slowdown):
    for seed in range(40):
        machine = Machine(seed)
        machine.slowdown = slowdown
        assert machine.run() == pytest.approx(1, abs=0.11), seed
        rival = max(range(1, len(machine.quality)), key=machine.quality.__getitem__)
        assert len(machine.reached) == len(machine.quality)
        assert machine.reached[0] == machine.reached[rival] == 1
        assert machine.fresh[:4] == [(0, 0), (rival, 0), (0, 1), (rival, 1)]
        assert len(set(machine.fresh)) == len(machine.fresh)
        by_quality = sorted(range(1, len(machine.quality)), key=machine.quality.__getitem__)
        shares = [machine.reached[setting] for setting in by_quality]
        assert shares == sorted(shares)


def test_a_given_length_is_kept_and_spare_time_goes_to_fresh_seeds():
    machine = Machine(0, steps=100, minutes=30, settings=6)
    assert machine.run() == pytest.approx(1, abs=0.1)
    assert machine.halving.progress.steps == 100
    assert set(machine.reached.values()) == {1}
    assert len(machine.fresh) > 4


def test_a_length_that_cannot_fit_is_refused_at_once_with_advice_that_works():
    with pytest.raises(ConfigError, match="too short") as refusal:
        (machine := Machine(1, steps=5000, minutes=20, settings=12)).run()
    assert machine.now < 60
    minutes, steps = re.search(r"minutes=([\d.]+), or steps=(\d+)", str(refusal.value)).groups()
    assert Machine(1, steps=5000, minutes=float(minutes), settings=12).run() < 1.1
    assert Machine(1, steps=int(steps), minutes=20, settings=12).run() < 1.1


def test_a_sweep_that_is_killed_after_any_launch_ends_as_an_unbroken_one():
    (unbroken := Machine(2, settings=12)).run()
    for launches in range(len(unbroken.reached) + 6):
        machine = Machine(2, settings=12)
        machine.launches = launches
        with pytest.raises(Killed):
            machine.run()
        machine.launches, machine.now = math.inf, 10_000.0
        machine.halving = replace(machine.halving, began=10_000.0, progress=machine.saved)
        machine.run()
        assert (machine.reached, machine.fresh) == (unbroken.reached, unbroken.fresh)
        assert machine.saved.spent == pytest.approx(unbroken.now)


@pytest.mark.parametrize("failing", [[0], range(1, 12)])
def test_a_sweep_without_a_baseline_or_a_rival_stops_and_retries_them(failing):
    machine = Machine(3, settings=12, parallel=1)
    machine.failing = failing
    with pytest.raises(SeglabError, match="repeat the command"):
        machine.run()
    machine.failing = ()
    machine.halving = replace(machine.halving, began=machine.now, progress=machine.saved)
    assert machine.run() == pytest.approx(1, abs=0.1)
    assert len(machine.reached) == 12 and len(machine.fresh) >= 4


def test_a_resumed_sweep_saves_before_its_first_job_so_that_a_break_never_counts():
    machine = Machine(2, settings=12)
    for _ in range(2):
        machine.launches, machine.saved = 0, None
        with pytest.raises(Killed):
            machine.run()
        assert machine.saved.spent < 60
        machine.now += 86_400
        machine.halving = replace(machine.halving, began=machine.now, progress=machine.saved)
