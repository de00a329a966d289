"""A report as HTML that needs no script and no other file. Every name is escaped."""

import math
import re
import shlex
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from seglab.check.findings import CheckResult
from seglab.core.formatting import as_list, percent, printable

FILES_SHOWN = 8
FILES_FOLDED = 500
SIZES_PLOTTED = 1500


class Dot(NamedTuple):
    """One image size on a chart that is 100 units square."""

    x: float
    y: float
    radius: float
    split: int
    title: str


def as_page(report: CheckResult) -> str:
    """A whole document."""
    return _render(report, standalone=True)


def as_fragment(report: CheckResult) -> str:
    """The report for a notebook's cell, with styles that reach nothing outside it."""
    return _render(report, standalone=False)


def _render(report: CheckResult, standalone: bool) -> str:
    sizes = [size for split in report.splits.values() for size in split.sizes]
    longest = max((max(size["width"], size["height"]) for size in sizes), default=1)
    shares = [share for split in report.splits.values() for share in split.class_shares]
    return _template().render(
        report=report,
        standalone=standalone,
        files_shown=FILES_SHOWN,
        files_folded=FILES_FOLDED,
        largest_share=max(shares, default=0) or 1,
        weights=shlex.quote(f"loss.class_weights={as_list(report.class_weights)}"),
        longest_side=longest,
        dots=_dots(report, longest) if len({(s["width"], s["height"]) for s in sizes}) > 1 else [],
    )


def _dots(report: CheckResult, longest: int) -> list[Dot]:
    return [
        Dot(
            x=round(100 * size["width"] / longest, 2),
            y=round(100 - 100 * size["height"] / longest, 2),
            radius=round(1 + 4 * math.sqrt(size["samples"] / split.samples), 2),
            split=number,
            title="{width}x{height}: {samples}".format(**size),
        )
        for number, split in enumerate(report.splits.values())
        for size in split.sizes[:SIZES_PLOTTED]
    ]


@lru_cache(maxsize=1)
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_spelt_out,
    )
    environment.filters |= {"percent": percent, "below": _below}
    return environment.get_template("report.html.jinja")


def _below(text: str, root: str) -> str:
    """The text with its paths made relative to the root, which the page gives once."""
    return re.sub(rf"(?<!\S){re.escape(root)}[/\\]", "", text)


def _spelt_out(value: object) -> object:
    """Markup, which a macro gives, is a subclass of `str` and passes as it is."""
    return printable(value) if type(value) is str else value
