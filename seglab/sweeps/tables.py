"""Words a ranking as a table with notes and a verdict, for the terminal and for LaTeX."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.table import Column, Table
from rich.text import Text

from seglab.core.formatting import printable
from seglab.metrics.scores import percent
from seglab.sweeps.ranking import Ranking, Setting

LATEX_COLUMNS = 76
"""About this many characters fit in a line of a LaTeX table."""
LATEX_ESCAPES = {
    "±": r"$\pm$",
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*-`'"},  # These are options or ligatures.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


def short_name(key: str, keys: Sequence[str]) -> str:
    """Return the shortest ending of a config key that no other has: `lr` for `optimizer.lr`."""
    parts, others = key.split("."), [f".{other}" for other in keys if other != key]
    endings = (".".join(parts[-count:]) for count in range(1, len(parts)))
    return next((end for end in endings if not any(o.endswith(f".{end}") for o in others)), key)


def label(ranking: Ranking, row: Setting) -> str:
    """Name a row by its values, such as `lr=0.01 size=64`, or in an ablation "without flip"."""
    if is_ablation(ranking):
        if not (changes := row.typed.items() - ranking.baseline.typed.items()):
            return "whole pipeline"
        key, value = min(changes)
        name = key.split(".", 2)[-1]
        return f"without {name}" if value == "null" else f"{name}={value}"
    keys = [key for key in ranking.keys if row.values[key] != "-"]
    words = (f"{short_name(key, ranking.keys)}={row.values[key]}" for key in keys)
    return " ".join(words) or ("defaults" if ranking.keys else row.network)


def is_ablation(ranking: Ranking) -> bool:
    """Whether each row but the baseline changes one transform, which no other row changes."""
    keys, baseline = ranking.keys, ranking.baseline
    if len(keys) != len(ranking.settings) - 1 or len(baseline.typed) == len(keys):
        return False
    changes = (row.typed.items() - baseline.typed.items() for row in ranking.settings)
    return all(key.startswith("transforms.") for key in keys) and max(map(len, changes)) == 1


def network_letters(ranking: Ranking) -> dict[str, str]:
    """Give each network a letter. Empty if the swept keys already say how the networks differ."""
    keys = [key for key in ranking.keys if key.partition(".")[0] == "model"]
    swept = {row: tuple(row.values[key] for key in keys) for row in ranking.settings}
    if len({(values, row.network) for row, values in swept.items()}) == len(set(swept.values())):
        return {}
    networks = dict.fromkeys(row.network for row in (ranking.baseline, *ranking.settings))
    return {name: chr(ord("A") + at) if at < 26 else str(at) for at, name in enumerate(networks)}


def notes(ranking: Ranking) -> Iterator[str]:
    """Yield the sentences that explain a ranking's table."""
    if len(ranking.settings) > 1:
        yield f"Baseline: {label(ranking, ranking.baseline)}."
    yield from describe_intervals(ranking)
    if any(row.stopped for row in ranking.settings):
        yield "Stopped rows are not ranked. Their last score may be on only a part of val."
    if ranking.confirmation:
        yield "The last two rows were trained on fresh seeds, after the ranking."
    for network, letter in network_letters(ranking).items():
        yield f"Network {letter} is {network}."


def describe_intervals(ranking: Ranking) -> Iterator[str]:
    """Yield a sentence on how the differences' intervals were computed, if there are any."""
    count = sum(gain.margin is not None for gain in ranking.differences.values())
    words = ["Differences are ± their 95% t-interval"]
    if pairs := ["seed"] * ranking.pairs_seeds + ["fold"] * bool(ranking.folds):
        words.append(f"paired by {' and '.join(pairs)}")
    if count > 1:
        ranked = " of the ranked rows" if ranking.confirmation else ""
        words.append(f"Bonferroni-corrected for {count} comparisons{ranked}")
    if count or ranking.confirmation:
        yield f"{', '.join(words)}."


def verdict(ranking: Ranking) -> str:
    """Name the best setting, and say whether its lead is more than noise."""
    if len(ranking.settings) < 2:
        return "There is one setting, so nothing to rank."
    best, second = ranking.settings[:2]
    claim = f"Best: {(winner := label(ranking, ranking.winner))}"
    if fresh := ranking.confirmation:
        lead = fresh.difference(fresh.settings[0], fresh.settings[1])
        rival = "it" if (name := label(ranking, fresh.settings[0])) == winner else name
        gain = f"{100 * lead.value:+.2f} points"
        claim += f". On fresh seeds, {rival} differs from the baseline by {gain}"
    elif second.stopped:
        return f"{claim}. The other settings fell behind, and were stopped."
    elif not second.complete:
        return "Some folds are missing, so the settings cannot be compared yet."
    elif best.trained_on != second.trained_on:
        return "A score on training images cannot be compared with a held-out one."
    else:
        lead = ranking.difference(best, second)
        claim += f", ahead of the second by {percent(lead.value)} points"
    if lead.margin is None:
        return f"{claim}. One seed cannot tell that from seed noise: add seed=0,1,2."
    relation = "within" if abs(lead.value) <= lead.margin else "more than"
    noise = "the noise between folds" if ranking.folds else "seed noise"
    return f"{claim}, which is {relation} {noise} ({percent(lead.margin)} points)."


def terminal_table(ranking: Ranking, width: int) -> Table:
    """Lay out a ranking to fit `width` columns of a terminal."""
    headers, sections, named = _cells(ranking, width)
    columns = (
        Column(Text(header), overflow="fold")
        if at < named
        else Column(header, justify="right", no_wrap=True)
        for at, header in enumerate(headers)
    )
    table = Table(*columns, box=box.HORIZONTALS, collapse_padding=True, show_edge=False)
    for section in sections:
        for row, cells in section.items():
            table.add_row(*map(Text, cells), style="bold" if _leads(ranking, row) else None)
        table.add_section()
    return table


def latex_table(ranking: Ranking) -> str:
    """Return a ranking as a LaTeX `table` environment. It needs the booktabs package."""
    headers, sections, named = _cells(ranking, LATEX_COLUMNS)
    wraps = any(_width(cells) > LATEX_COLUMNS for each in sections for cells in each.values())
    columns = (r"p{0.35\linewidth}" if wraps else "l" * named) + "r" * (len(headers) - named)
    caption = " ".join([f"{ranking.title}.", *notes(ranking)])
    lines = [
        r"\begin{table}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_latex(caption)}}}",
    ]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines.append(" & ".join(map(_latex, headers)) + r" \\")
    for section in sections:
        lines.append(r"\midrule")
        for row, cells in section.items():
            texts = [_latex(cell) for cell in cells[:named]]
            texts += [_latex(cell).replace("{-}", "$-$") for cell in cells[named:]]
            if _leads(ranking, row):
                texts = [rf"\textbf{{{text}}}" for text in texts]
            lines.append(r"\raggedright " * wraps + " & ".join(texts) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _cells(ranking: Ranking, width: int) -> tuple[list[str], list[dict[Setting, list[str]]], int]:
    """Return a table's headers, each section's cells by row, and how many columns name the row.

    Each swept key has its own column if all fit in `width`. Otherwise they share one.
    """
    rows = ranking.rows
    names = {short_name(k, ranking.keys): [row.values[k] for row in rows] for k in ranking.keys}
    figures = {
        f"{ranking.metric} %": [percent(row.mean) for row in rows],
        "std": ["" if row.std is None else percent(row.std) for row in rows],
        "runs" if ranking.folds else "seeds": [str(len(row.runs)) for row in rows],
        "vs baseline": [_comparison(ranking, row) for row in rows],
        "time": [_duration(row.seconds) for row in rows],
    }
    if letters := network_letters(ranking):
        figures = {"network": [letters.get(row.network, "") for row in rows]} | figures
    figures = {header: cells for header, cells in figures.items() if any(cells)}
    widest = [max(name, *cells, key=cell_len) for name, cells in (*names.items(), *figures.items())]
    if is_ablation(ranking) or (len(names) > 1 and _width(widest) > width):
        names = {"setting": [label(ranking, row) for row in rows]}
    columns = [*names.values(), *figures.values()]
    cells = {row: [column[at] for column in columns] for at, row in enumerate(rows)}
    sections = groupby(rows, lambda row: (bool(row.stopped), row.is_fresh))
    return [*names, *figures], [{r: cells[r] for r in each} for _, each in sections], len(names)


def _comparison(ranking: Ranking, row: Setting) -> str:
    """Return a row's difference from the baseline, or else the reason that it has none."""
    is_baseline = row.identity == ranking.baseline.identity and not row.stopped
    text = "baseline" * (is_baseline and len(ranking.settings) > 1)
    if gain := ranking.gain(row):
        text = f"{100 * gain.value:+.2f}" + (f" ± {percent(gain.margin)}" if gain.margin else "")
    return f"{text} {row.caveat}".strip()


def _duration(seconds: float | None) -> str:
    """Format a run time as m:ss, or as h:mm:ss from an hour on."""
    return "" if seconds is None else re.sub("^0:0?", "", str(timedelta(seconds=round(seconds))))


def _leads(ranking: Ranking, row: Setting) -> bool:
    return row is ranking.winner and len(ranking.settings) > 1 and row.complete


def _width(cells: Sequence[str]) -> int:
    return sum(cell_len(cell) + 2 for cell in cells)


def _latex(text: str) -> str:
    """Escape text for LaTeX, and allow a line break after each separator in a long name."""
    escaped = printable(text).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub(r"(?<=[_/=])(?=\w)", r"\\allowbreak{}", escaped) if len(text) > 24 else escaped
