"""Words a ranking as a table with notes and a verdict, for the terminal and for LaTeX."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import groupby

from rich import box
from rich.table import Column, Table
from rich.text import Text

from seglab.core.formatting import printable
from seglab.metrics.scores import percent
from seglab.sweeps.ranking import Ranking, Setting, differences, pairs_seeds

KEY_COLUMNS_WIDTH = 32
"""The characters that the swept keys' columns can take if a table is to fit 80 columns."""
LATEX_ESCAPES = {
    "±": r"$\pm$",
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*-`'"},  # These are options or ligatures.
    **{letter: rf"\texttt{{\char{ord(letter)}}}" for letter in '\\~^<>|"'},
}

Columns = dict[str, list[str]]


def short_name(key: str, keys: Sequence[str]) -> str:
    """Return the shortest ending of a config key that no other has: `lr` for `optimizer.lr`."""
    parts, others = key.split("."), [f".{other}" for other in keys if other != key]
    endings = (".".join(parts[-count:]) for count in range(1, len(parts)))
    return next((end for end in endings if not any(o.endswith(f".{end}") for o in others)), key)


def label(ranking: Ranking, row: Setting) -> str:
    """Name a row by the values that it was given, such as "lr=0.01 size=64" or "without flip"."""
    words, unnamed = [], "defaults" if ranking.keys else row.network
    for key, value in row.values.items():
        name = short_name(key, ranking.keys)
        if not ranking.grid and re.fullmatch(r"transforms\.(train|batch)\.\w+", key):  # Ablation.
            unnamed = "whole pipeline"
            if value != ranking.baseline.values[key]:
                words.append(f"without {name}" if value == "null" else f"{name}={value}")
        elif key in row.typed or (key not in ranking.swept and value != "-"):
            words.append(f"{name}={value}")
    return " ".join(words) or unnamed


def networks(ranking: Ranking) -> list[str]:
    """List the rows' networks, unless the swept keys already say how these differ."""
    keys = [key for key in ranking.keys if key.partition(".")[0] == "model"]
    pairs = {(tuple(map(row.values.get, keys)), row.network) for row in ranking.settings}
    if len(pairs) == len(dict(pairs)):
        return []
    return list(dict.fromkeys(row.network for row in (ranking.baseline, *ranking.settings)))


def notes(ranking: Ranking) -> Iterator[str]:
    """Yield the sentences that explain a ranking's table."""
    if len(ranking.settings) > 1:
        yield f"Baseline: {label(ranking, ranking.baseline)}."
    yield from describe_intervals(ranking)
    if any(row.stopped_at for row in ranking.settings):
        yield "Stopped rows are not ranked. Their last score may be on only a part of val."
    if ranking.fresh:
        yield "The last two rows were trained on fresh seeds, after the ranking."
    for number, network in enumerate(networks(ranking), start=1):
        yield f"Network {number} is {network}."


def describe_intervals(ranking: Ranking) -> Iterator[str]:
    """Yield a sentence on how the differences' intervals were computed, if there are any."""
    if rows := [row for row, gain in ranking.gains.items() if gain.margin is not None]:
        count = sum(not row.is_fresh for row in rows)
        pairs = ["seed"] * pairs_seeds(ranking.compared) + ["fold"] * bool(ranking.folds)
        paired = f", paired by {' and '.join(pairs)}" if pairs else ""
        corrected = f", Bonferroni-corrected for {count} ranked rows" * (count > 1)
        yield f"Differences are ± their 95% t-interval{paired}{corrected}."


def verdict(ranking: Ranking) -> str:
    """Name the best setting, and say whether its lead is more than noise."""
    if len(ranking.settings) < 2:
        return "There is one setting, so nothing to rank."
    best, second = ranking.settings[:2]
    claim = f"Best: {(winner := label(ranking, ranking.winner))}"
    if ranking.fresh:
        lead, margin = ranking.gains[ranking.fresh[0]]
        rival = "it" if (name := label(ranking, ranking.fresh[0])) == winner else name
        claim += f". On fresh seeds, {rival} differs from the baseline by {100 * lead:+.2f} points"
    elif second.stopped_at:
        return f"{claim}. The other settings fell behind, and were stopped."
    elif not second.complete:
        return "Some folds are missing, so the settings cannot be compared yet."
    elif best.trained_on != second.trained_on:
        return "A score on training images cannot be compared with a held-out one."
    else:
        lead, margin = differences([best], second, ranking.compared)[best]
        claim += f", ahead of the second by {percent(lead)} points"
    if margin is None:
        return f"{claim}. One seed cannot tell that from seed noise: add seed=0,1,2."
    relation = "within" if abs(lead) <= margin else "more than"
    noise = "the noise between folds" if ranking.folds else "seed noise"
    return f"{claim}, which is {relation} {noise} ({percent(margin)} points)."


def terminal_table(ranking: Ranking) -> Table:
    names, figures = _columns(ranking)
    columns = [Column(Text(header), overflow="fold") for header in names]
    columns += [Column(header, justify="right", no_wrap=True) for header in figures]
    table = Table(*columns, box=box.HORIZONTALS, collapse_padding=True, show_edge=False)
    for section in _sections(ranking, names | figures):
        for cells, is_winner in section:
            table.add_row(*map(Text, cells), style="bold" if is_winner else None)
        table.add_section()
    return table


def latex_table(ranking: Ranking) -> str:
    """Return a ranking as a LaTeX `table` environment. It needs the booktabs package."""
    names, figures = _columns(ranking)
    wraps = _width(names) > KEY_COLUMNS_WIDTH
    columns = (r"p{0.35\linewidth}" if wraps else "l" * len(names)) + "r" * len(figures)
    caption = _latex(" ".join([f"{ranking.title}.", *notes(ranking)]))
    lines = [r"\begin{table}", r"\centering\small\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines.append(" & ".join(map(_latex, names | figures)) + r" \\")
    for section in _sections(ranking, names | figures):
        lines.append(r"\midrule")
        for cells, is_winner in section:
            texts = [rf"\textbf{{{text}}}" if is_winner else text for text in map(_latex, cells)]
            lines.append(r"\raggedright " * wraps + " & ".join(texts) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _columns(ranking: Ranking) -> tuple[Columns, Columns]:
    """Return the cells by header: of the columns that name a row, and of those with its figures."""
    rows, keys, numbered = ranking.rows, ranking.keys, networks(ranking)
    names = {short_name(key, keys): [row.values[key] for row in rows] for key in keys}
    if keys[1:] and (_width(names) > KEY_COLUMNS_WIDTH or not ranking.grid):
        names = {"setting": [label(ranking, row) for row in rows]}
    figures = {
        "network": [str(numbered.index(row.network) + 1) for row in rows if numbered],
        f"{ranking.metric} %": [percent(row.mean) for row in rows],
        "std": ["" if row.std is None else percent(row.std) for row in rows],
        "runs" if ranking.folds else "seeds": [str(len(row.runs)) for row in rows],
        "vs baseline": [_comparison(ranking, row) for row in rows],
        "time": [_duration(row.seconds) for row in rows],
    }
    return names, {header: cells for header, cells in figures.items() if any(cells)}


def _sections(ranking: Ranking, columns: Columns) -> Iterator[list[tuple[Sequence[str], bool]]]:
    """Yield the ranked, the stopped and the fresh rows: each row's cells, and if it has won."""
    cells = dict(zip(ranking.rows, zip(*columns.values(), strict=True), strict=True))
    winner = ranking.winner if ranking.settings[1:] and ranking.winner.complete else None
    for _, rows in groupby(cells, lambda row: (bool(row.stopped_at), row.is_fresh)):
        yield [(cells[row], row is winner) for row in rows]


def _comparison(ranking: Ranking, row: Setting) -> str:
    """Return a row's difference from the baseline, or else the reason that it has none."""
    is_baseline = row.identity == ranking.baseline.identity and not row.stopped_at
    text = "baseline" * (is_baseline and len(ranking.settings) > 1)
    if gain := ranking.gains.get(row):
        text = f"{100 * gain.value:+.2f}" + (f" ± {percent(gain.margin)}" if gain.margin else "")
    return f"{text} {row.caveat}".strip()


def _duration(seconds: float | None) -> str:
    """Format a run time as m:ss, or as h:mm:ss from an hour on."""
    return "" if seconds is None else re.sub("^0:0?", "", str(timedelta(seconds=round(seconds))))


def _width(columns: Columns) -> int:
    return sum(max(map(len, [header, *cells])) + 2 for header, cells in columns.items())


def _latex(text: str) -> str:
    """Escape text for LaTeX, and allow a line break after each separator in a long name."""
    escaped = printable(text).translate(str.maketrans(LATEX_ESCAPES))
    escaped = re.sub(r"^\{-\}(?=\d)", "$-$", escaped)
    return re.sub(r"(?<=[_/=])(?=\w)", r"\\allowbreak{}", escaped) if len(text) > 24 else escaped
