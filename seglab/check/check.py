"""Read every file of a data set once, and find all that is wrong with it."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from seglab.check import label_faults, thumbnails
from seglab.check.blended_masks import BLENDED_MASK, JPEG_MASK
from seglab.check.findings import Finding, Thumbnail, group
from seglab.check.layout_advice import layout_advice
from seglab.check.layouts import sbd_options
from seglab.check.leaks import conflicting_labels, leak_findings
from seglab.check.mask_advice import (
    IN_COLOUR,
    Advice,
    hides_colours,
    mask_advice,
    objects_advice,
)
from seglab.check.reading import check_split
from seglab.check.report import Report
from seglab.check.split_check import SplitCheck, faults_of
from seglab.check.statistics import SplitStatistics
from seglab.core.errors import DataError, Fault
from seglab.core.formatting import as_override
from seglab.datasets.classification.unsettled import Advised
from seglab.datasets.folder import Pairs
from seglab.sources.base import DataSet
from seglab.sources.decoder import UNCLEAR_ORIENTATION
from seglab.sources.source import NO_CLASSES, Source
from seglab.sources.storage import is_image
from seglab.splits.splits import Splits

THUMBNAILS = 6
ILLUSTRATED_FINDINGS = 24


def check_dataset(dataset: DataSet, threads: int = 1) -> Report:
    """Check every split. The files are only ever read."""
    root = dataset.folder()
    try:
        labels = dataset.labels() if dataset.has_classes else NO_CLASSES
    except Advised as unsettled:
        return _only_advice(dataset, unsettled)
    splits = Splits(dataset, labels)
    sources, faults = _scan(splits)
    checks = {split: check_split(split, source, threads) for split, source in sources.items()}
    if not dataset.has_classes and hides_colours(checks.values()):
        sources, faults = _scan(Splits(dataset, IN_COLOUR))
        checks = {split: check_split(split, source, threads) for split, source in sources.items()}
    findings = _findings(splits, checks, faults) if checks else group(faults, "error")
    findings, advice = _advised(dataset, checks, faults, findings, threads)
    if checks:
        findings[:ILLUSTRATED_FINDINGS] = [
            _illustrated(finding, checks) for finding in findings[:ILLUSTRATED_FINDINGS]
        ]
        findings += leak_findings(splits, list(checks), drawn=True)
    return Report(
        root=str(root),
        task=dataset.task,
        labels=labels,
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        splits={split: SplitStatistics.of(check) for split, check in checks.items()},
        stored=label_faults.values_found(checks.values()),
        overrides=advice.overrides if advice else (),
        gallery=tuple(itertools.islice(_gallery(checks), 2 * THUMBNAILS)),
        division=splits.division if "val" in sources else None,
        data=splits,
    )


def _only_advice(dataset: DataSet, advice: Advised) -> Report:
    readable = replace(dataset, **advice.options)  # type: ignore[arg-type]
    return Report(
        root=str(dataset.folder()),
        task=dataset.task,
        labels=NO_CLASSES,
        findings=tuple(group(advice.faults, "error")),
        splits={},
        stored=label_faults.values_found([]),
        overrides=advice.overrides,
        data=Splits(readable, readable.labels()),  # The report is kept out of its folders.
    )


def _scan(splits: Splits) -> tuple[dict[str, Source], list[Fault]]:
    sources = {}
    faults: list[Fault] = []
    try:
        needed = ("train", "val") if splits.validates else ("train",)
    except DataError as error:
        return {}, list(faults_of(error, "dataset"))
    for split in dict.fromkeys((*needed, *splits.names)):
        try:
            sources[split], found = splits.scan(split)
        except DataError as error:
            faults += faults_of(error, "dataset")
            continue
        faults += found
        if not len(sources[split]):
            fix = "Mend any faults of pairing, and check dataset.root and dataset.val_fraction."
            faults.append(_empty_split(split, fix))
    return sources, faults


def _empty_split(split: str, fix: str) -> Fault:
    return Fault("empty split", f"{split} split", "has no usable sample", fix)


def _advised(
    dataset: DataSet,
    checks: Mapping[str, SplitCheck],
    scan_faults: Sequence[Fault],
    findings: list[Finding],
    threads: int,
) -> tuple[list[Finding], Advice | None]:
    """The findings with at most one line to start from, and that line."""
    errors = {finding.kind for finding in findings if finding.severity == "error"}
    if isinstance(dataset, Pairs) and dataset.scheme == "custom":
        mostly_pairs = sum(len(check.source) for check in checks.values()) > len({*scan_faults})
        is_wrong = errors or not dataset.has_classes
        if is_wrong and (found := layout_advice(dataset, mostly_pairs, threads)):
            # The other faults follow from the wrong layout, and their fixes would mislead.
            return group(found[:1], "error"), found[1]
        unknown = label_faults.UNKNOWN_LABEL_KINDS[0]
        if unknown in errors and (advice := objects_advice(dataset, checks)):
            return [
                replace(f, fix=advice.fix) if f.kind == unknown else f for f in findings
            ], advice
    if "unknown colour" in errors and hides_colours(checks.values()):
        fix = "Some masks have a palette. Without dataset.classes, check gives the table of all."
        return [replace(f, fix=fix) if "Start from" in f.fix else f for f in findings], None
    if dataset.has_classes or not checks:
        return findings, None
    advice = mask_advice(dataset, checks)
    missing = label_faults.missing_classes_fault(checks, advice.fix)
    return group([missing], "error") + findings, advice


def _unused_masks(dataset: DataSet) -> list[Fault]:
    if not isinstance(dataset, Pairs) or not (options := sbd_options(dataset)):
        return []
    overrides = shlex.join(itertools.starmap(as_override, options.items()))
    fix = f"To train on SBD's masks too, add {overrides}"
    return [Fault("longer list", str(dataset.folder() / options["train"]), "is not used", fix)]


def _findings(
    splits: Splits, checks: Mapping[str, SplitCheck], scan_faults: Sequence[Fault]
) -> list[Finding]:
    dataset = splits.dataset
    errors = [*scan_faults, *label_faults.explained_faults(checks)]
    if dataset.has_classes and "train" in checks:
        errors += label_faults.nothing_to_learn(checks["train"])

    warnings = dataset.passed_over() + _unused_masks(dataset)
    warnings += label_faults.ignored_strays(checks.values())
    for source in splits.listed():
        warnings += conflicting_labels(splits, source)
    if dataset.skip_unreadable:
        fix = "They are skipped, because dataset.skip_unreadable is true."
        warnings += [replace(fault, fix=fix) for fault in errors if fault.kind == "unreadable"]
        errors = [fault for fault in errors if fault.kind != "unreadable"]
        fix = "Too few files can be read to skip the rest. Replace them."
        empty = [split for split, c in checks.items() if len(c.source) and not c.readable]
        errors += [_empty_split(split, fix) for split in empty]
    reported = {(fault.kind, fault.file) for fault in errors}
    for check in checks.values():
        warnings += [fault for fault in check.damaged if (fault.kind, fault.file) not in reported]
        warnings += [*label_faults.unlabelled_faults(check), *check.predicted]
    unit = "pixels" if dataset.has_masks else "images"
    warnings += label_faults.absent_class_faults(checks, unit)
    return group(errors, "error") + group(warnings, "warning")


def _illustrated(finding: Finding, checks: Mapping[str, SplitCheck]) -> Finding:
    draw = thumbnails.of_sample
    if finding.kind in (BLENDED_MASK, JPEG_MASK):
        draw = thumbnails.of_border
    elif finding.kind == UNCLEAR_ORIENTATION:
        draw = thumbnails.of_both_ways
    images: list[Thumbnail] = []
    for fault in finding.faults[:THUMBNAILS]:
        owner = next((c for c in checks.values() if fault.file in c.suspects), None)
        if owner is not None:
            images += draw(owner.source, owner.suspects[fault.file], fault.file)
        elif is_image(fault.file):
            images += thumbnails.of_file(next(iter(checks.values())).source, fault.file)
    return replace(finding, thumbnails=tuple(images))


def _gallery(checks: Mapping[str, SplitCheck]) -> Iterator[Thumbnail]:
    """A few samples of each split, since only an eye can tell that a mask fits its image."""
    for split, check in checks.items():
        source, readable = check.source, check.readable
        for index in readable[:: max(1, len(readable) // THUMBNAILS)][:THUMBNAILS]:
            label = source.stored(index).label
            name = "" if label is None else f" ({source.labels.name_of(label)})"
            yield from thumbnails.of_sample(source, index, f"{split}: {source.name(index)}{name}")
