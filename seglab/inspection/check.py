"""`seglab check`: index every split of a dataset, and report all its faults and statistics."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from seglab.core.errors import DataError, Fault
from seglab.index.dataset_index import IN_COLOUR, faults_of
from seglab.index.labels import LabelStatistics, classes_are_colours, values_found
from seglab.inspection import advice, faults, thumbnails
from seglab.inspection.report import Finding, Report, SplitStatistics, group
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES
from seglab.splits.grouping import identical_pairs
from seglab.splits.leaks import DUPLICATE
from seglab.splits.splits import Splits

THUMBNAILS = 6
ILLUSTRATED = 24
"""The report shows thumbnails for only the first this many findings."""


def check_dataset(data: Splits | DataSet) -> Report:
    """Check every split of a dataset, and report its faults and statistics. No file is changed."""
    splits = data if isinstance(data, Splits) else Splits(data)
    dataset, root = splits.dataset, str(splits.dataset.folder())
    try:
        _ = splits.labels
    except DataError as error:
        if not (layout := advice.layout_advice(dataset)):
            raise
        findings = group([*faults_of(error, "dataset"), layout[0]], "error")
        return Report(root, Splits(dataset, NO_CLASSES), findings, overrides=layout[1].overrides)
    labels, errors = _index(splits)
    if not dataset.has_classes and classes_are_colours(labels.values()):
        labels, _ = _index(Splits(dataset, IN_COLOUR))
    errors, warnings = _examine(splits, labels, errors) if labels else (errors, [])
    if (errors or not dataset.has_classes) and (layout := advice.layout_advice(dataset)):
        # Reading the folder in the wrong format causes the other faults, whose fixes would mislead.
        errors, warnings, suggestion = [layout[0]], [], layout[1]
    else:
        errors, suggestion = advice.advised(errors, dataset, list(labels.values()))
    findings = group(errors, "error") + group(warnings, "warning")
    findings[:ILLUSTRATED] = map(_illustrated, findings[:ILLUSTRATED])
    findings += _leaks(splits) if "train" in labels else ()
    return Report(
        root,
        splits,
        sorted(findings, key=lambda finding: finding.severity != "error"),
        splits={name: SplitStatistics.of(split) for name, split in labels.items()},
        stored=values_found(labels.values()),
        overrides=suggestion.overrides,
        gallery=tuple(itertools.islice(_gallery(labels), 2 * THUMBNAILS)),
        holdout=splits.holdout if "val" in labels else None,
    )


def _index(splits: Splits) -> tuple[dict[str, LabelStatistics], list[Fault]]:
    """Index each split. Also return the errors of listing it, such as an image without a mask."""
    labels, errors = {}, list[Fault]()
    try:
        needed = ("train", "val") if splits.validates else ("train",)
    except DataError as error:
        return {}, list(faults_of(error, "dataset"))
    for name in dict.fromkeys((*needed, *splits.names)):
        try:
            source, found = splits.scan(name)
        except DataError as error:
            errors += faults_of(error, "dataset")
            continue
        labels[name] = faults.label_statistics(splits, source)
        errors += found
    return labels, errors


def _examine(
    splits: Splits, labels: Mapping[str, LabelStatistics], listing_errors: list[Fault]
) -> tuple[list[Fault], list[Fault]]:
    dataset, each = splits.dataset, list(labels.values())
    errors = [*listing_errors, *faults.sample_errors(each)]
    if dataset.has_classes and "train" in labels:
        errors += faults.nothing_to_learn(labels["train"])
    warnings = [*dataset.unused_files(), *faults.ignored_values(each), *_conflicting_labels(splits)]
    if dataset.skip_unreadable:
        fix = "They are skipped, because dataset.skip_unreadable is true."
        warnings += [replace(fault, fix=fix) for fault in errors if fault.kind == "unreadable"]
        errors = [fault for fault in errors if fault.kind != "unreadable"]
    reported = {(fault.kind, fault.file) for fault in errors}
    for name, split in labels.items():
        if not (split.readable if dataset.skip_unreadable else split.samples):
            fix = "Fix the files' other faults, and check dataset.root and dataset.val_fraction."
            errors.append(Fault("empty split", f"{name} split", "has no usable sample", fix))
        for sign in faults.misreads(dataset, split):
            new = (fault for fault in sign.faults(split) if (sign.kind, fault.file) not in reported)
            (errors if sign.is_error else warnings).extend(new)
    return errors, [*warnings, *_absent_classes(labels, dataset.task_kind.unit)]


def _conflicting_labels(splits: Splits) -> Iterator[Fault]:
    """Yield a warning for each image that occurs twice in a split with different class labels."""
    kind, fix = "one image in two classes", "Keep each image in the one class that is right."
    for source in splits.listed():
        for first, second in identical_pairs(splits.index(source).image_hashes[source.positions]):
            if (label := source.label(first)) is not None and label != source.label(second):
                detail = f"is also in '{source.labels.name_of(label)}', as {source.name(first)}"
                yield Fault(kind, source.stored(second).image.name, detail, fix)


def _absent_classes(splits: Mapping[str, LabelStatistics], unit: str) -> Iterator[Fault]:
    """Yield a warning for each class that a split lacks, or only one if train lacks it."""
    counts = {name: x.samples_by_class for name, x in splits.items() if len(x.class_rows)}
    for name in counts:
        fix = "The score does not cover these classes. Add samples that show them."
        if name == "train":
            fix = "Add samples of these classes, or check dataset.classes and any label map."
        train = counts.get("train") if name != "train" else None
        for number, title in enumerate(splits[name].labels.names):
            if not counts[name][number] and (not train or train[number]):
                detail = f"class {number} has no {unit} in {name}"
                yield Fault(f"class with no {unit} in {name}", title, detail, fix)


def _illustrated(finding: Finding) -> Finding:
    images = itertools.chain(*map(thumbnails.of_fault, finding.faults[:THUMBNAILS]))
    return replace(finding, thumbnails=tuple(images))


def _leaks(splits: Splits) -> Iterator[Finding]:
    for severity, fix, leaks in splits.leak_findings():
        found, images = leaks.faults(fix), []
        for leak, fault in zip(leaks.found[:THUMBNAILS], found, strict=False):
            pair = zip(leaks.sources, (leak.sample, leak.other), strict=True)
            images.append(thumbnails.of_pair(pair, fault.file))
        yield Finding(severity, DUPLICATE, found[0].fix, tuple(found), tuple(images))


def _gallery(labels: Mapping[str, LabelStatistics]) -> Iterator[thumbnails.Thumbnail]:
    """Yield thumbnails of a few samples per split, for checking by eye that the masks fit."""
    for name, split in labels.items():
        source, readable = split.index.source, split.readable
        for position in readable[:: max(1, len(readable) // THUMBNAILS)][:THUMBNAILS]:
            caption = f"{name}: {source.name(position)}"
            if (label := source.label(position)) is not None:
                caption += f" ({source.labels.name_of(label)})"
            yield from thumbnails.of_sample(source, position, caption)
