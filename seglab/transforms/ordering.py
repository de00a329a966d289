"""Where each step of a recipe goes, given that overrides can only append to a mapping."""

from __future__ import annotations

from dataclasses import dataclass

from seglab.core.errors import ConfigError, suggest
from seglab.transforms.pipeline import NamedTransforms
from seglab.transforms.step import Layout, Step


@dataclass(frozen=True)
class Entry:
    """One key of a recipe. A removed step keeps its place, as others may be anchored to it."""

    name: str
    step: Step | None
    normalises: bool = False
    after: str | None = None
    before: str | None = None

    @property
    def anchor(self) -> str | None:
        return self.after or self.before


def arrange(
    entries: list[Entry], last_step: str | None, layout: Layout, key: str
) -> NamedTransforms:
    """The steps in running order.

    Entries up to `last_step`, or else the last normalisation, stay as listed. Later ones were
    added, and move in front of normalisation if they can work there. Anchored ones go last of all.
    """
    free = [entry for entry in entries if entry.anchor is None]
    count = _count_written(free, last_step)
    ordered = free[:count]
    first = next((entry for entry in ordered if entry.normalises), None)
    float_steps = 0
    for entry in free[count:]:
        if first is None or entry.step is None or entry.step.follows_normalisation:
            ordered.append(entry)
        elif entry.step.needs_floats(layout):
            float_steps += 1
            ordered.insert(ordered.index(first) + float_steps, entry)
        else:
            ordered.insert(ordered.index(first), entry)
    _place_anchored(ordered, [entry for entry in entries if entry.anchor], key)
    return tuple((entry.name, entry.step) for entry in ordered if entry.step is not None)


def _count_written(entries: list[Entry], last_step: str | None) -> int:
    names = [entry.name for entry in entries]
    if last_step in names:
        return names.index(last_step) + 1
    ends = [index + 1 for index, entry in enumerate(entries) if entry.normalises]
    return max(ends, default=len(entries))


def _place_anchored(ordered: list[Entry], waiting: list[Entry], key: str) -> None:
    while waiting:
        names = [entry.name for entry in ordered]
        entry = next((entry for entry in waiting if entry.anchor in names), None)
        if entry is None:
            raise ConfigError(_explain_anchor(waiting, names, key))
        index = names.index(str(entry.anchor))
        if entry.after:
            index += 1
            while index < len(ordered) and ordered[index].after == entry.after:
                index += 1
        ordered.insert(index, entry)
        waiting.remove(entry)


def _explain_anchor(waiting: list[Entry], placed: list[str], key: str) -> str:
    names = [entry.name for entry in waiting]
    for entry in waiting:
        if entry.anchor not in names:
            hint = suggest(str(entry.anchor), placed)
            return f"{key}.{entry.name} is anchored to '{entry.anchor}', which is no step. {hint}"
    return f"{key}: {' and '.join(names)} are anchored in a circle. Anchor one to another step."
