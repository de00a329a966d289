"""Time the loader or the commands, or score the defaults or `suggest`. Prints Markdown."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import accuracy, commands, loading, suggestions, sweeps
from benchmarks.contestants import RECIPES
from benchmarks.reporting import table
from benchmarks.timing import Stopwatch
from benchmarks.workloads import WORKERS

PARTS = {
    "loading": RECIPES,
    "commands": commands.MEASURES,
    "accuracy": accuracy.TRIALS,
    "suggestions": suggestions.SETS,
    "sweeps": sweeps.DATASETS,
}


def main() -> None:
    """Run `python -m benchmarks`."""
    options = _parser().parse_args()
    if not all((options.data / name).is_dir() for name in ("camvid", "hymenoptera")):
        sys.exit(f"--data must hold the folders camvid and hymenoptera; {options.data} does not.")
    if not PARTS[options.what].keys() >= set(options.only or ()):
        sys.exit(f"--only takes some of: {' '.join(PARTS[options.what])}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    with tempfile.TemporaryDirectory(prefix="seglab-benchmark-", dir=options.scratch) as scratch:
        for part in _report(options, options.keep or Path(scratch)):
            print(part, end="\n\n", flush=True)


def _report(options: argparse.Namespace, scratch: Path) -> Iterator[str]:
    data, names = options.data.resolve(), options.only or list(PARTS[options.what])
    if options.what == "accuracy":
        yield table(accuracy.HEADER, accuracy.rows(data, names, scratch, options.baseline))
    elif options.what == "suggestions":
        found = suggestions.rows(data, names, scratch.resolve(), options.steps or 60)
        yield table(suggestions.HEADER, found)
    elif options.what == "sweeps":
        yield from sweeps.report(data, scratch.resolve(), names, options.steps or 150, options.jobs)
    elif options.what == "commands":
        yield from commands.report(data, scratch.resolve(), names, options.rounds)
    else:
        watch = Stopwatch(options.seconds, options.cpu_time)
        yield from loading.report(data, scratch, names, watch, options.rounds)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    data = os.environ.get("SEGLAB_TEST_DATA")
    add = parser.add_argument
    add("what", nargs="?", choices=list(PARTS), default="loading")
    add("--only", "--workloads", nargs="+", metavar="NAME", help="these workloads or runs")
    add("--baseline", type=Path, help="for accuracy: the Python of another seglab, to run in turn")
    add("--keep", type=Path, help="a new folder that keeps the files and the runs")
    add("--data", type=Path, default=data, required=not data, help="holds camvid and hymenoptera")
    add("--rounds", type=int, default=3, help="trials of each contestant; the median counts")
    add("--steps", type=int, help="the length of each run: 60 for suggestions, 150 for sweeps")
    add("--jobs", type=int, default=1, help="for sweeps: how many jobs run at a time")
    add("--seconds", type=float, default=1.0, help="the least length of a loading trial")
    add("--scratch", type=Path, help="a folder on a local disk with 9 GB free")
    add("--cpu-time", action="store_true", help="count the loaders' CPU time, on a busy machine")
    return parser


if __name__ == "__main__":
    main()
