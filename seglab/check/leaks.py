"""What copies of images mean for a data set. `check` and training both ask here."""

import itertools
from collections.abc import Iterator, Sequence

from seglab.check import thumbnails
from seglab.check.findings import Finding, Severity
from seglab.core.errors import Fault
from seglab.sources.source import Source
from seglab.splits.leaks import DUPLICATE, Leaks
from seglab.splits.links import identical_pairs
from seglab.splits.splits import Splits

PAIRS_DRAWN = 6


def leak_findings(splits: Splits, names: Sequence[str], drawn: bool = False) -> Iterator[Finding]:
    """A finding for each two of these splits that share images."""
    for earlier, later in itertools.combinations(names, 2):
        leaks = splits.leaks(later, earlier)
        if not leaks.found:
            continue
        severity: Severity = "error" if leaks.harmful else "warning"
        fix = f"They flatter the {later} score. Remove them from {later} or from {earlier}"
        if splits.stored_name(later) == earlier:  # The user's own grouping has parted them.
            severity, fix = (
                "warning",
                "They flatter the score. dataset.group=auto keeps them together",
            )
        elif earlier == "train" or splits.divides:
            fix += f", or leave them out of {later} with dataset.skip_copies=true"
        else:  # Nothing is trained on val, so these flatter only a score that was selected by it.
            severity = "warning"
        faults = leaks.faults(f"{fix}.")
        images = tuple(_drawn(leaks, faults)) if drawn else ()
        yield Finding(severity, DUPLICATE, faults[0].fix, tuple(faults), images)


def conflicting_labels(splits: Splits, source: Source) -> Iterator[Fault]:
    """Images that a classification split has under two classes."""
    fix = "Keep each image in the one class that is right."
    for first, second in identical_pairs(splits.contents(source).looks[source.positions]):
        if (label := source.label(first)) is not None and label != source.label(second):
            detail = f"is also in class '{source.labels.name_of(label)}', as {source.name(first)}"
            yield Fault("one image in two classes", source.stored(second).image.name, detail, fix)


def _drawn(leaks: Leaks, faults: Sequence[Fault]) -> Iterator[thumbnails.Thumbnail]:
    for leak, fault in zip(leaks.found[:PAIRS_DRAWN], faults, strict=False):
        pair = list(zip(leaks.sources, (leak.sample, leak.other), strict=True))
        yield from thumbnails.of_pair(pair, fault.file)
