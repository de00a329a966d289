"""Checks every sample of a split, on several threads."""

from collections.abc import Callable
from functools import partial

from seglab.check.split_check import SampleCheck, SplitCheck, check_sample
from seglab.core.console import with_progress
from seglab.core.parallel import in_parallel
from seglab.sources.source import Source


def check_split(
    split: str,
    source: Source,
    threads: int,
    check_one: Callable[[Source, int], SampleCheck] = check_sample,
) -> SplitCheck:
    """What the samples add up to."""
    check = SplitCheck(source)
    results = in_parallel(partial(check_one, source), range(len(source)), threads)
    for result in with_progress(results, len(source), f"Reading {split}"):
        check.add(result)
    return check
