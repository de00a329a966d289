"""Read every file of a data set once, and find all that is wrong with it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from seglab.errors import DataError, Fault
from seglab.inspection import label_faults, thumbnails
from seglab.inspection.blended_masks import BLENDED_MASK, JPEG_MASK
from seglab.inspection.findings import Finding, Thumbnail, group
from seglab.inspection.leaks import conflicting_labels, leak_findings
from seglab.inspection.report import Report
from seglab.inspection.split_check import SplitCheck, check_sample, faults_of
from seglab.inspection.statistics import SplitStatistics
from seglab.inspection.suggested_overrides import starting_overrides
from seglab.parallel import in_parallel
from seglab.progress import with_progress
from seglab.sources.base import NO_CLASSES, DataSet, Source
from seglab.sources.classification.unsettled import Advised
from seglab.sources.storage import is_picture
from seglab.splits.splits import Splits

THUMBNAILS = 6
ILLUSTRATED_FINDINGS = 24


def check_dataset(dataset: DataSet, threads: int = 1) -> Report:
    """Check every split. The files are only ever read."""
    root = dataset.folder()
    try:
        labels = dataset.labels() if dataset.has_classes else NO_CLASSES
    except Advised as advice:
        return _only_advice(dataset, advice)
    splits = Splits(dataset, labels)
    sources, faults = _scan(splits)
    checks = {split: _check_split(split, source, threads) for split, source in sources.items()}
    findings = group(faults, "error")
    if checks:
        findings = _findings(splits, checks, faults)
        findings[:ILLUSTRATED_FINDINGS] = [
            _illustrated(finding, checks) for finding in findings[:ILLUSTRATED_FINDINGS]
        ]
        findings += leak_findings(splits, list(checks), drawn=True)
    needs_classes = bool(checks) and not dataset.has_classes
    return Report(
        root=str(root),
        task=dataset.task,
        labels=labels,
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        splits={split: SplitStatistics.of(check) for split, check in checks.items()},
        stored=(found := label_faults.values_found(checks.values())),
        overrides=tuple(starting_overrides(found)) if needs_classes else (),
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


def _check_split(split: str, source: Source, threads: int) -> SplitCheck:
    check = SplitCheck(source)
    results = in_parallel(partial(check_sample, source), range(len(source)), threads)
    for result in with_progress(results, len(source), f"Reading {split}"):
        check.add(result)
    return check


def _findings(
    splits: Splits, checks: Mapping[str, SplitCheck], scan_faults: Sequence[Fault]
) -> list[Finding]:
    dataset = splits.dataset
    errors = [*scan_faults, *label_faults.explained_faults(checks)]
    if not dataset.has_classes:
        errors.insert(0, label_faults.missing_classes_fault(checks))
    elif "train" in checks:
        errors += label_faults.nothing_to_learn(checks["train"])

    warnings = dataset.passed_over()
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
    pictures: list[Thumbnail] = []
    for fault in finding.faults[:THUMBNAILS]:
        owner = next((c for c in checks.values() if fault.file in c.suspects), None)
        if owner is not None:
            pictures += draw(owner.source, owner.suspects[fault.file], fault.file)
        elif is_picture(fault.file):
            pictures += thumbnails.of_file(next(iter(checks.values())).source, fault.file)
    return replace(finding, thumbnails=tuple(pictures))


def _gallery(checks: Mapping[str, SplitCheck]) -> Iterator[Thumbnail]:
    """A few samples of each split, since only an eye can tell that a mask fits its picture."""
    for split, check in checks.items():
        source, readable = check.source, check.readable
        for index in readable[:: max(1, len(readable) // THUMBNAILS)][:THUMBNAILS]:
            label = source.stored(index).label
            name = "" if label is None else f" ({source.labels.name_of(label)})"
            yield from thumbnails.of_sample(source, index, f"{split}: {source.id(index)}{name}")
