"""`seglab check`: index every split of a dataset, and report all its faults and statistics."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from seglab.core.errors import DataError, Fault
from seglab.index.dataset_index import IN_COLOUR, faults_of
from seglab.index.labels import classes_are_colours, values_found
from seglab.inspection import advice, faults, thumbnails
from seglab.inspection.faults import SampleFault, SplitLabels
from seglab.inspection.misreads import BLENDED_MASK, JPEG_MASK, Severity, misreads
from seglab.inspection.report import Finding, Report, SplitStatistics, group
from seglab.inspection.thumbnails import Thumbnail
from seglab.sources.base import DataSet
from seglab.sources.decoder import UNCLEAR_ORIENTATION
from seglab.sources.source import NO_CLASSES, Source
from seglab.splits.leaks import DUPLICATE, Leaks
from seglab.splits.splits import Splits

THUMBNAILS = 6
ILLUSTRATED = 24
"""The report shows thumbnails for only the first this many findings."""
DRAWINGS = {
    BLENDED_MASK: thumbnails.of_border,
    JPEG_MASK: thumbnails.of_border,
    UNCLEAR_ORIENTATION: thumbnails.of_both_ways,
}
"""The thumbnail function for each special kind of fault. Other kinds show the image and mask."""


def check_dataset(data: Splits | DataSet) -> Report:
    """Check every split of a dataset, and report its faults and statistics. No file is changed."""
    splits = data if isinstance(data, Splits) else Splits(data)
    dataset = splits.dataset
    report = Report(str(dataset.folder()), Splits(dataset, NO_CLASSES))
    try:
        _ = splits.labels
    except DataError as error:
        if not (layout := advice.layout_advice(dataset)):
            raise
        findings = group([*faults_of(error, "dataset"), layout[0]], "error")
        return replace(report, findings=tuple(findings), overrides=tuple(layout[1].overrides))
    sources, listing_errors = _list(splits)
    labels = faults.label_statistics(splits, sources)
    if not dataset.has_classes and classes_are_colours(labels.values()):
        in_colour = Splits(dataset, IN_COLOUR)
        labels = faults.label_statistics(in_colour, _list(in_colour)[0])
    findings, samples = _findings(splits, labels, listing_errors)
    findings, overrides = _with_advice(dataset, labels, findings)
    findings[:ILLUSTRATED] = [_illustrated(each, samples) for each in findings[:ILLUSTRATED]]
    if "train" in sources:
        findings += itertools.starmap(_leak_finding, splits.leak_findings())
    return replace(
        report,
        data=splits,
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        splits={name: SplitStatistics.of(split) for name, split in labels.items()},
        stored=values_found(labels.values()),
        overrides=tuple(overrides),
        gallery=tuple(itertools.islice(_gallery(labels), 2 * THUMBNAILS)),
        holdout=splits.holdout if "val" in sources else None,
    )


def _list(splits: Splits) -> tuple[dict[str, Source], list[Fault]]:
    """List each split's samples. Also return the errors, such as an image without a mask."""
    sources = {}
    errors: list[Fault] = []
    try:
        needed = ("train", "val") if splits.validates else ("train",)
    except DataError as error:
        return {}, list(faults_of(error, "dataset"))
    for name in dict.fromkeys((*needed, *splits.names)):
        try:
            sources[name], found = splits.scan(name)
        except DataError as error:
            errors += faults_of(error, "dataset")
            continue
        errors += found
        if not len(sources[name]):
            fix = "Fix any faults of pairing, and check dataset.root and dataset.val_fraction."
            errors.append(_empty_split(name, fix))
    return sources, errors


def _empty_split(name: str, fix: str) -> Fault:
    return Fault("empty split", f"{name} split", "has no usable sample", fix)


def _findings(
    splits: Splits, labels: SplitLabels, listing_errors: Sequence[Fault]
) -> tuple[list[Finding], dict[str, SampleFault]]:
    """Return the report's errors and warnings, and a map from each faulty file to its sample."""
    if not labels:
        return group(listing_errors, "error"), {}
    dataset, of_samples = splits.dataset, list(faults.sample_errors(labels))
    errors = [*listing_errors, *(found.fault for found in of_samples)]
    if dataset.has_classes and "train" in labels:
        errors += faults.nothing_to_learn(labels["train"])

    warnings = dataset.unused_files() + faults.ignored_values(labels)
    for source in splits.listed():
        warnings += faults.conflicting_labels(splits, source)
    if dataset.skip_unreadable:
        fix = "They are skipped, because dataset.skip_unreadable is true."
        warnings += [replace(fault, fix=fix) for fault in errors if fault.kind == "unreadable"]
        errors = [fault for fault in errors if fault.kind != "unreadable"]
        fix = "Too few files can be read to skip the rest. Replace them."
        empty = (name for name, split in labels.items() if split.samples and not split.readable)
        errors += [_empty_split(name, fix) for name in empty]

    reported = {(fault.kind, fault.file) for fault in errors}
    for split in labels.values():
        for sign in misreads(dataset, split):
            found = [
                SampleFault(sign.fault(split, at), split.index.source, at) for at in sign.positions
            ]
            new = [fault for fault, *_ in found if (fault.kind, fault.file) not in reported]
            (errors if sign.severity == "error" else warnings).extend(new)
            of_samples += found
    warnings += faults.absent_classes(labels, dataset.task_kind.unit)
    samples = {found.fault.file: found for found in of_samples}
    return group(errors, "error") + group(warnings, "warning"), samples


def _with_advice(
    dataset: DataSet, labels: SplitLabels, findings: list[Finding]
) -> tuple[list[Finding], Sequence[str]]:
    """Suggest config overrides in at most one finding. Return (the findings, the overrides)."""
    errors = {finding.kind for finding in findings if finding.severity == "error"}
    splits = list(labels.values())
    if (errors or not dataset.has_classes) and (layout := advice.layout_advice(dataset)):
        # Reading the folder in the wrong format causes the other faults, whose fixes would mislead.
        return group(layout[:1], "error"), layout[1].overrides
    if faults.UNKNOWN_LABEL in errors and (objects := advice.objects_advice(dataset, splits)):
        return [
            replace(finding, fix=objects.fix) if finding.kind == faults.UNKNOWN_LABEL else finding
            for finding in findings
        ], objects.overrides
    if faults.UNKNOWN_COLOUR in errors and classes_are_colours(splits):
        fix = "Some masks have a palette. Without dataset.classes, check gives the table of all."
        return [replace(f, fix=fix) if "Start from" in f.fix else f for f in findings], ()
    if dataset.has_classes or (errors and not values_found(splits).pixels) or not splits:
        return findings, ()
    counts, classes = values_found(splits), advice.mask_advice(dataset, splits)
    held = advice.describe(counts.colours or counts.values) or "nothing that could be read"
    detail = f"is not set. The masks hold {held}"
    missing = Fault("classes not given", "dataset.classes", detail, classes.fix)
    return group([missing], "error") + findings, classes.overrides


def _illustrated(finding: Finding, samples: Mapping[str, SampleFault]) -> Finding:
    """Return a copy of a reported error or warning, with thumbnails of its first few files."""
    draw, images = DRAWINGS.get(finding.kind, thumbnails.of_sample), list[Thumbnail]()
    for fault in finding.faults[:THUMBNAILS]:
        if sample := samples.get(fault.file):
            images += draw(sample.source, sample.position, fault.file)
    return replace(finding, thumbnails=tuple(images))


def _leak_finding(severity: Severity, fix: str, leaks: Leaks) -> Finding:
    found, images = leaks.faults(fix), []
    for leak, fault in zip(leaks.found[:THUMBNAILS], found, strict=False):
        pair = zip(leaks.sources, (leak.sample, leak.other), strict=True)
        images += thumbnails.of_pair(pair, fault.file)
    return Finding(severity, DUPLICATE, found[0].fix, tuple(found), tuple(images))


def _gallery(labels: SplitLabels) -> Iterator[Thumbnail]:
    """Yield thumbnails of a few samples per split, for checking by eye that the masks fit."""
    for name, split in labels.items():
        source, readable = split.index.source, split.readable
        for position in readable[:: max(1, len(readable) // THUMBNAILS)][:THUMBNAILS]:
            caption = f"{name}: {source.name(position)}"
            if (label := source.label(position)) is not None:
                caption += f" ({source.labels.name_of(label)})"
            yield from thumbnails.of_sample(source, position, caption)
