"""The options of data whose labels have names, and how those names become classes."""

import json
import mmap
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from seglab.core.errors import ConfigError, DataError, Fault, suggest
from seglab.core.task_kinds import SEGMENTATION
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sources.own_data import UserDataSet
from seglab.sources.split_names import squeezed


def read_json(path: Path) -> Any:
    """The content of a file."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Export it again.") from None


def has_keys(path: Path, *keys: str) -> bool:
    """Whether a file has all these keys somewhere, told without the cost of parsing it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            encoding = json.detect_encoding(text[:4]).removesuffix("-sig")
            start = len("".encode(encoding))
            return all(text.find(f'"{key}"'.encode(encoding)[start:]) >= 0 for key in keys)
    except (OSError, ValueError):
        return False


BACKGROUND = "background"
FOREGROUND = "foreground"
IGNORE = "ignore"
IGNORED_LABEL = "__ignore__"

Boxes = Literal["refuse", "ignore", "fill"]
Unlabelled = Literal["skip", "background"]


@dataclass(frozen=True, kw_only=True)
class AnnotatedData(UserDataSet):
    """Class 0 is whatever no label covers. The other classes come from the files."""

    classes: Classes = None
    label_map: dict[str, str] | None = None
    others: Literal["refuse", "background", "ignore"] = "refuse"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("dense maps and matting need masks as files: dataset=folder.")

    @abstractmethod
    def label_names(self) -> Sequence[str]:
        """The labels of all the splits, in the order of their classes."""

    def labels(self) -> LabelScheme:
        return self._scheme

    def numbers(self, labels: LabelScheme) -> dict[str, int]:
        """The class of each label. It goes by name, so a checkpoint's order holds for new files."""
        known = {IGNORE: labels.ignore_label, IGNORED_LABEL: labels.ignore_label}
        known |= {name: number for number, name in enumerate(labels.names)}
        rest = {"background": 0, "ignore": labels.ignore_label}.get(self.others)
        numbers = {}
        for label in self.label_names():
            target = self._target(label)
            if (number := known.get(target, 0 if _is_background(target) else rest)) is not None:
                numbers[label] = number
        return numbers

    def _target(self, label: str) -> str:
        return (self.label_map or {}).get(label, label)

    @cached_property
    def _scheme(self) -> LabelScheme:
        labels = self.label_names()
        for label in (self.label_map or {}).keys() - set(labels):
            raise ConfigError(f"dataset.label_map: no file has '{label}'. {suggest(label, labels)}")
        targets = dict.fromkeys(map(self._target, labels))
        found = [t for t in targets if t not in (IGNORE, IGNORED_LABEL) and not _is_background(t)]
        if isinstance(self.classes, tuple):
            names = self._checked(self.classes, found)
        else:
            names = self._from_files(found)
        names = class_names(names, SEGMENTATION.most_classes)
        return LabelScheme("annotated", names, ignore_label=ignore_label_for(len(names)))

    def _from_files(self, found: Sequence[str]) -> tuple[str, ...]:
        if not found:
            raise DataError(f"Nothing in {self.folder()} is labelled. Check dataset.root.")
        if self.classes not in (None, len(found) + 1):
            raise ConfigError(
                f"dataset.classes is {self.classes}, but the files have {len(found) + 1}, "
                "background included. Leave it unset."
            )
        spellings: dict[str, str] = {}
        for name in found:
            key = "".join(name.casefold().replace("_", " ").split())
            if (other := spellings.setdefault(key, name)) != name:
                raise DataError(
                    f"The labels in {self.folder()} have both '{other}' and '{name}'. Merge them "
                    "with dataset.label_map, or name every class in dataset.classes."
                )
        return (BACKGROUND, *found)

    def _checked(self, names: tuple[str, ...], found: Sequence[str]) -> tuple[str, ...]:
        if names and names[0] in found:
            raise ConfigError(
                f"dataset.classes starts with '{names[0]}', but the first class is what no label "
                "covers. Put background before it."
            )
        if self.others == "refuse" and (missing := [name for name in found if name not in names]):
            raise ConfigError(
                f"dataset.classes lacks labels that the files have: {', '.join(missing[:8])}. Add "
                "them, map them with dataset.label_map, or set dataset.others=background or "
                "dataset.others=ignore."
            )
        return names

    def passed_over(self) -> list[Fault]:
        try:
            names, treatment = self._without_labels()
            paths = list(map(self._store().describe, names))
        except DataError:  # Scanning reports it.
            return []
        fix = "They are left out. If they show only background, add dataset.unlabelled=background."
        if treatment == "background":
            fix = "They count as background. If they await labels, add dataset.unlabelled=skip."
        return [Fault("image without labels", path, "has no labels", fix) for path in paths]

    def _without_labels(self) -> tuple[Iterable[str], Unlabelled]:
        """The images that have no labels, and what is done with them."""
        return (), "skip"


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Each label once: numbers by value, then names."""
    return sorted(set(labels), key=lambda x: (int(x) if x.isdecimal() else float("inf"), x))


def _is_background(label: str) -> bool:
    return squeezed(label) == BACKGROUND
