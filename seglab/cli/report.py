"""Compare the runs of a sweep."""

import argparse
from pathlib import Path

from seglab.sweeps.report import show_report


def main(arguments: list[str]) -> None:
    """`seglab report DIR [--output DIR]`."""
    parser = argparse.ArgumentParser(prog="seglab report", description=__doc__)
    parser.add_argument("folder", type=Path, help="a sweep's folder, or any folder of runs")
    parser.add_argument("--output", type=Path, help="where to write the tables and images instead")
    options = parser.parse_args(arguments)
    show_report(options.folder, options.output)
