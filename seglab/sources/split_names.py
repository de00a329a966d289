"""Recognising splits, images and masks from folder names, file names and table cells."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from seglab.core.errors import DataError

SPLIT_WORDS = {
    "train": "train|training|trn",
    "val": "val|valid|validation|validate|validating|dev|devel|development|publictest",
    "test": "test|testing|tst|holdout|heldout|privatetest",
    "eval": "eval|evaluation",
}
_PADDING = (
    r"(?:sets?|subset|data|dataset|split|images?|imgs?|pictures?|pics?|photos?|files|samples"
    r"|folder|dir|seg|v?\d)*"
)
PADDED = {
    split: re.compile(f"{_PADDING}(?:{words}){_PADDING}") for split, words in SPLIT_WORDS.items()
}
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
OF_MASKS = re.compile(r"mask|label|annot|truth|(?<![a-z])gt", re.IGNORECASE)
OF_IMAGES = re.compile(r"image|img|input|rgb|photo|picture|frame", re.IGNORECASE)
MASK_WORD = r"(masks?|labels?|gt|ground.?truths?|seg|segmentations?|annotations?)"
"""The whole words by which a file is named as a mask, as in `1_mask.png`."""


def squeezed(name: str) -> str:
    """Return a name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def is_split_name(name: str) -> bool:
    """Return whether a name stands for a split, as `train2017` does and `test_tube` does not."""
    return _plain_split(name) is not None


def splits_of_values(values: Iterable[str]) -> dict[str, str]:
    """Map names such as `Training` to "train", "val" or "test", omitting unrelated names."""
    return _resolve_eval({value: split for value in values if (split := _plain_split(value))})


@lru_cache(maxsize=1024)
def split_named_in(name: str) -> str | None:
    """Return the split that a name mentions ("train" for `trainLabels`). None if 0 or several."""
    splits = set(splits_of_values(WORD.findall(name)).values())
    return splits.pop() if len(splits) == 1 else None


def splits_of_folders(names: Sequence[str]) -> dict[str, list[str]]:
    """Group sibling folders by the split that their names suggest: {"val": ["valid"], ...}."""
    found = _differing_only_in_split(names)
    found |= {name: split for name in names if (split := _plain_split(name))}
    claims: dict[str, list[str]] = {}
    for name, split in sorted(_resolve_eval(found).items()):
        claims.setdefault(split, []).append(name)
    return claims


def rival_folders(parent: Path, names: Sequence[str], split: str, way_out: str) -> DataError:
    return DataError(
        f"{parent}: the folders {' and '.join(names)} each look like the {split} split. "
        f"Merge them or move all but one away, or {way_out}."
    )


def _plain_split(name: str) -> str | None:
    letters = squeezed(name)
    return next((split for split, padded in PADDED.items() if padded.fullmatch(letters)), None)


def _differing_only_in_split(names: Sequence[str]) -> dict[str, str]:
    """Map names that differ only in a split word (`cars_train`, `cars_test`) to their splits."""
    families: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        words = [word.lower() for word in WORD.findall(name)]
        splits = [(i, split) for i, word in enumerate(words) if (split := _plain_split(word))]
        if len(splits) == 1 and not OF_MASKS.search(name):
            at, split = splits[0]
            families.setdefault((*words[:at], "", *words[at + 1 :]), {})[name] = split
    complete = (family for family in families.values() if set(family.values()) > {"train"})
    return {name: split for family in complete for name, split in family.items()}


def _resolve_eval(found: dict[str, str]) -> dict[str, str]:
    """Decide what a split named `eval` is: val in train/eval/test, but test in train/dev/eval."""
    taken = set(found.values())
    meaning = "test" if "val" in taken and "test" not in taken else "val"
    return {name: meaning if split == "eval" else split for name, split in found.items()}
