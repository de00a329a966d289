"""Users' subclasses of `Step`: their draws repeat, and the cache follows their code."""

import importlib
import sys

import pytest

HEAD = """
import random
from dataclasses import dataclass
import numpy as np
import torch
from seglab.transforms.builtin.resizing import Resize
from seglab.transforms.step import Step
"""
DRAWING = """
@dataclass(frozen=True)
class Own({base}):
    def apply(self, lazy, rng):
        draws = rng.random(), random.random(), np.random.rand(), torch.rand(()).item()
        lazy.image = np.full_like(lazy.image, int(60 * sum(draws)))
"""
CACHEABLE = """
from own_levels import level

def total():
    return level() + {extra}

@dataclass(frozen=True)
class Own(Step):
    cacheable = True

    def apply(self, lazy, rng):
        lazy.image = np.full_like(lazy.image, total())
"""
PIPELINE = [
    "+transforms.train.own={_target_:own_transform.Own,_before_:random_scale}",
    "transforms.train.color_jitter_with_prob=null",
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a module, to be imported afresh as by a new process."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        for module in ("own_transform", "own_levels"):
            sys.modules.pop(module, None)

    return write


@pytest.mark.parametrize(("base", "more"), [("Step", []), ("Resize", ["size=48"])])
def test_a_transform_that_draws_repeats_without_saying_so(shop, snapshot, write, base, more):
    write("own_transform", HEAD + DRAWING.format(base=base))
    overrides = [*shop.write_pairs(), *PIPELINE, *(f"+transforms.train.own.{o}" for o in more)]
    first, second = shop.module(*overrides), shop.module(*overrides, cached=False)
    assert snapshot(first.stream(0, 6))[2:] == snapshot(second.stream(2, 6))
    assert len({image.max().item() for batch in first.stream(0, 4) for image in batch["image"]}) > 2


def test_editing_a_cached_transform_or_its_imports_starts_new_entries(shop, snapshot, write):
    overrides = [*shop.write_pairs(), *PIPELINE]
    for number, (level, extra) in enumerate([(10, 0), (10, 50), (90, 50)], 1):
        write("own_levels", f"def level():\n    return {level}\n")
        write("own_transform", HEAD + CACHEABLE.format(extra=extra))
        cached, direct = shop.module(*overrides), shop.module(*overrides, cached=False)
        assert snapshot(cached.stream(0, 4)) == snapshot(direct.stream(0, 4))
        assert len(shop.entries()) == 8 * number
