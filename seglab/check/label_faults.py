"""What the labels of a whole data set say that no single file can. Training asks here too."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace

from seglab.check.split_check import SplitCheck
from seglab.check.suggested_overrides import (
    THRESHOLD,
    colour_overrides,
    describe,
    is_black_and_white,
    unknown_label_fix,
)
from seglab.check.value_counts import ValueCounts, meanings
from seglab.core.errors import Fault
from seglab.core.formatting import counted
from seglab.labels import Colour

UNKNOWN_LABEL_KINDS = ("unknown label", "unknown colour")
NO_CLASSES_GIVEN = "classes not given"


def values_found(checks: Iterable[SplitCheck]) -> ValueCounts:
    """What the masks hold, without the values that blending has invented in a few of them."""
    checks = list(checks)
    if 2 * sum(len(check.damaged) for check in checks) < sum(
        check.samples_read for check in checks
    ):
        return sum((check.undamaged for check in checks), ValueCounts())
    return sum((check.mask_values for check in checks), ValueCounts())


def explained_faults(checks: Mapping[str, SplitCheck]) -> list[Fault]:
    """The faults of single files, with unknown labels traced to their common cause."""
    labels = next(iter(checks.values())).source.labels
    masks = sum(check.samples_read for check in checks.values())
    fix = unknown_label_fix(values_found(checks.values()), masks, labels)
    damage = {fault.file: fault for check in checks.values() for fault in check.damaged}
    everything = sum((check.mask_values for check in checks.values()), ValueCounts())
    can_be_cut = labels.num_classes == 2 and is_black_and_white(everything)
    shortcut = f"\nOr cut the greys into two classes with {THRESHOLD}." if can_be_cut else ""
    if labels.stored_colours:
        shortcut = "\nOr leave the unknown colours out with dataset.others=ignore."

    def explained(fault: Fault) -> Fault:
        if fault.kind not in UNKNOWN_LABEL_KINDS:
            return fault
        if cause := damage.get(fault.file):
            return replace(
                cause, detail=f"{cause.detail}; {fault.detail}", fix=cause.fix + shortcut
            )
        return replace(fault, fix=fix) if fix else fault

    faults = [explained(fault) for check in checks.values() for fault in check.faults]
    return _palette_faults(checks.values()) + faults


def _palette_faults(checks: Iterable[SplitCheck]) -> list[Fault]:
    """Editors and PNG optimisers renumber a palette: the masks look right, and read wrongly."""
    first: dict[Colour, tuple[int, str]] = {}
    details = {}
    for check in checks:
        for (colour, index), file in check.palette.items():
            other_index, other = first.setdefault(colour, (index, file))
            if index != other_index:
                details[file] = f"stores {colour} as {index}, but {other} as {other_index}"
    table = shlex.join(colour_overrides(sorted(first))) or "dataset.colours=table.csv"
    fix = (
        f"If the colours are the classes, read those: {table}\n"
        "If the stored numbers are, save the masks as grey, or all with one palette."
    )
    return [Fault("palettes disagree", file, detail, fix) for file, detail in details.items()]


def missing_classes_fault(checks: Mapping[str, SplitCheck], fix: str) -> Fault:
    """What the masks hold."""
    counts = values_found(checks.values())
    found = describe(counts.colours or counts.values) or "nothing that could be read"
    detail = f"is not set. The masks hold {found}"
    return Fault(NO_CLASSES_GIVEN, "dataset.classes", detail, fix)


def ignored_strays(checks: Iterable[SplitCheck]) -> list[Fault]:
    """Each value or colour that `dataset.others=ignore` leaves out, commonest first."""
    checks = [check for check in checks if check.source.labels.ignores_others]
    counts = sum((check.mask_values for check in checks), ValueCounts())
    known = meanings(checks[0].source.labels) if checks else {}
    fix = "They count in neither loss nor scores, because dataset.others is ignore."
    return [
        Fault("ignored strays", str(value), _extent(pixels, counts.masks[value]), fix)
        for value, pixels in counts.pixels.most_common()
        if value not in known and (isinstance(value, tuple) or value >= 0)
    ]


def _extent(pixels: int, masks: int) -> str:
    return f"is no class, and is on {counted(pixels, 'pixel')} in {counted(masks, 'mask')}"


def nothing_to_learn(train: SplitCheck) -> list[Fault]:
    """A training split with no labelled pixel, or whose only other class is being ignored."""
    labels, values = train.source.labels, train.mask_values.values
    counts = train.mask_values.by_class(labels)
    ignored = counts.pop(labels.ignore_label, 0)
    if not ignored or len(counts) > 1 or train.has_unknown_labels:
        return []
    found = f"its masks hold only {describe(train.mask_values.colours or values)}"
    if not counts:
        fix = "Check dataset.masks, and the options that ignore labels."
        return [Fault("no labelled pixels", "train split", f"{found}, which is ignored", fix)]
    if labels.name != "custom":
        return []
    detail = f"{found}, so everything but {labels.names[next(iter(counts))]} would be ignored"
    fix = "Check the options that ignore labels: a model needs two classes to tell apart."
    if values == [0, 255] and not any(v == 255 for v, _ in labels.stored_values):
        fix = f"If 255 is a class, add {shlex.quote('dataset.label_map={255:1}')}."
    return [Fault("ignored foreground", "train split", detail, fix)]


def absent_class_faults(checks: Mapping[str, SplitCheck], unit: str) -> list[Fault]:
    """Classes that can never be learnt, and those that can be learnt but not scored."""
    faults = []
    seen_in_training = checks["train"].samples_by_class if "train" in checks else None
    for split, check in checks.items():
        if not check.samples_by_class:
            continue
        fix = "The score says nothing of these classes. Add samples that show them."
        if split == "train":
            fix = (
                "The model cannot learn these classes. Add samples, check the order of "
                "dataset.classes and any label map, or remove the classes."
            )
        for number, name in enumerate(check.source.labels.names):
            reported = split != "train" and seen_in_training and not seen_in_training[number]
            if not check.samples_by_class[number] and not reported:
                detail = f"class {number} has no {unit} in {split}"
                faults.append(Fault(f"class with no {unit} in {split}", name, detail, fix))
    return faults


def unlabelled_faults(check: SplitCheck) -> list[Fault]:
    """Masks of which every pixel is ignored."""
    fix = "They add nothing to training or to the score. Label them or remove them."
    blobs = (check.source.stored(index).mask for index in check.unlabelled)
    return [Fault("wholly ignored mask", b.name, "has no labelled pixel", fix) for b in blobs if b]
