"""Read segmentation datasets that are stored as image files and mask files (`dataset=folder`)."""

import glob
import itertools
import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault, SeglabError
from seglab.core.formatting import for_shell
from seglab.core.value_ranges import PositiveInt, check_fields
from seglab.datasets.common import pairing
from seglab.datasets.common.class_files import renumbered_masks
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.common.mask_options import MaskedData, ObjectSource
from seglab.datasets.common.pairing import UNPAIRED, FileSet, PairList, SplitFolders
from seglab.datasets.common.sample_table import NamedColumns
from seglab.sources.files import ChannelFolder, FileSource
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading, Stored
from seglab.sources.split_names import MASK_WORD, OF_IMAGES, OF_MASKS
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, is_image, without_suffix

log = logging.getLogger(__name__)

STRAY_FIX = "Move it into a split's folder, or write {split} in dataset.images to leave it out."
SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?=$|[^a-z]|annot|mask|label|im)", re.I
)
MASK_FOLDER = re.compile(rf"{OF_MASKS.pattern}|matte|alpha|manual|(?<![a-z])ann|seg(?!.*im)", re.I)
NAMED_FOLDER = re.compile(f"{MASK_FOLDER.pattern}|{OF_IMAGES.pattern}", re.I)
"""Matches a folder's name if it says that the folder holds images, or that it holds masks."""
MASK_SUFFIX = re.compile(rf"[_\-. ]{MASK_WORD}$", re.I)
MOST_FOLDERS, MOST_MASK_VALUES = 12, 32


@dataclass(frozen=True)
class DenseMap:
    """Options for an extra model input, such as a depth map, that is stored as a file per image."""

    files: str | None = None
    """The folder or glob of this input's files. None is the folder with the input's name."""
    channels: PositiveInt = 1
    suffix: str | None = None
    mean: float | tuple[float, ...] | None = None
    """The mean for normalising this input. Like `std`, it is in the units stored in the files."""
    std: float | tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_fields(self)


class FileKind(NamedTuple):
    """Images, masks or an extra input, in the folder or glob `template` of the option `key`."""

    name: str
    key: str
    template: str
    suffix: str | None


@dataclass(frozen=True, kw_only=True)
class Pairs(MaskedData, NamedColumns):
    """Image and mask files, paired by their relative paths and stems, or by list files."""

    images: str = "images"
    masks: str = "masks"
    image_suffix: str | None = None
    mask_suffix: str | None = None
    extras: dict[str, DenseMap] | None = None
    skip_unpaired: bool = False
    objects: bool = False
    channel_files: int | Literal["auto"] | None = None
    """The number of files per image, if each channel is its own file (x_0000, x_0001, ...)."""
    lists: str | None = None
    """A folder in which to look for train.txt and val.txt, which list the images of each split."""
    inside: tuple[str, ...] = ()
    """Subfolders of `root` that a download may unpack into. The first that exists is the root."""
    download: str | None = None

    @property
    def default_extras(self) -> Mapping[str, int]:
        return {name: extra.channels for name, extra in (self.extras or {}).items()}

    def folder(self) -> Path:
        root = super().folder()
        return next((root / name for name in self.inside if (root / name).is_dir()), root)

    def unused_files(self) -> list[Fault]:
        with suppress(DataError):  # `scan` reports the same error.
            if not all(map(self._lists_paths, self.splits())):
                places = (x.places.values() or [x.template] for x in self._layouts.values())
                return self._store().unknown_files(itertools.chain(*places))
        return []

    def _kinds(self) -> list[FileKind]:
        maps = {name: (self.extras or {}).get(name, DenseMap()) for name, _ in self.fields.extras}
        return [
            FileKind("image", "images", self.images, self.image_suffix),
            FileKind("mask", "masks", self.masks, self.mask_suffix),
            *(FileKind(f"{n} map", f"extras.{n}", m.files or n, m.suffix) for n, m in maps.items()),
        ]

    @cached_property
    def _layouts(self) -> dict[str, SplitFolders]:
        is_listed, store = any(map(self._list_files, SPLIT_FOLDERS)), self._store()
        templates = (kind.template for kind in self._kinds())
        return {t: SplitFolders(store, str(Path(t).expanduser()), is_listed) for t in templates}

    @cached_property
    def _listings(self) -> dict[str, list[PairList]]:
        """Each split's list files. With a split column, a training list serves val and test too."""
        own = {s: [PairList(path, self) for path in self._list_files(s)] for s in SPLIT_FOLDERS}
        shared = {s: [t for t in own["train"] if s in (t.splits or ["train"])] for s in own}
        return shared | {split: own[split] for split in self.splits_with_own_files()}

    def _lists_paths(self, split: str) -> bool:
        return {listing.names_masks for listing in self._listings[split]} == {True}

    def _list_files(self, split: str) -> list[Path]:
        if getattr(self, split):
            names = self._named_files(split, "a list file; folders go in dataset.images")
            return [self.folder() / name for name in names]
        usual = self.folder() / (self.lists or "") / f"{split}.txt"
        # Skip test.txt: benchmarks list their test images, but do not publish the masks.
        return [usual] if self.lists and split != "test" and usual.is_file() else []

    def splits_with_own_files(self) -> list[str]:
        return [split for split in ("val", "test") if self._list_files(split)]

    def splits(self) -> tuple[str, ...]:
        divided = list(self._layouts[self.images].places)
        if "test" in divided and "test" not in self._layouts[self.masks].places:
            divided.remove("test")
        undivided = () if PLACEHOLDER in self.images else ("train",)
        return tuple(s for s in SPLIT_FOLDERS if self._listings[s] or s in divided) or undivided

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        source, found = self._pair_files(split, reading)
        faults = [fault for fault in found if not (self.skip_unpaired and fault.kind == UNPAIRED)]
        if len(faults) < len(found):
            log.warning("Unpaired files left out: %d.", len(found) - len(faults))
        faults += renumbered_masks(*source.columns[1])
        return ObjectSource(source, self.ignore_label) if self.objects else source, faults

    def _pair_files(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        listings, store = self._listings[split], self._store()
        if self._lists_paths(split):
            folders = [store.fixed_part(kind.template) for kind in self._kinds()]
            return pairing.pair_listed_paths(listings, split, store, folders, reading)
        sets, layout = self._file_sets(split), self._layouts[self.images]
        if listings:
            return pairing.pair_listed_stems(listings, split, sets, reading)
        if not layout.places:
            layout.refuse_deeper_splits(sets[0].names)
        columns, faults = pairing.pair(sets)
        if split == "train" and self.images != self.masks:
            for path in map(store.describe, layout.strays()):
                faults.append(Fault("outside every split", path, "is in no split", STRAY_FIX))
        return FileSource(reading, columns), faults

    def _file_sets(self, split: str) -> list[FileSet]:
        divided = split in self._layouts[self.images].places
        images, *partners = [self._file_set(k, split if divided else None) for k in self._kinds()]
        # If images and masks share a folder, the images' glob also finds the masks. Remove them.
        taken = {name for files in partners for name in files.names}
        if not (own := [name for name in images.names if name not in taken]):
            raise ConfigError(
                "dataset.images finds only files that are also masks. Tell them apart with "
                "dataset.mask_suffix=_mask, or with globs such as dataset.masks='*.png'."
            )
        count = self.channel_files
        if count := ChannelFolder.detect(own, partners[0].names) if count == "auto" else count:
            store = ChannelFolder(self.folder(), count=count)
            own = list(itertools.filterfalse(store.is_further_channel, own))
            images = replace(images, store=store, suffix="_0000")
        images, masks = pairing.align(replace(images, names=own), partners[0])
        settled = replace(images, suffix=images.suffix or "")
        return [images, masks, *(pairing.align(settled, extra)[1] for extra in partners[1:])]

    @property
    def _channel_store(self) -> ChannelFolder | None:
        count = self.channel_files
        return ChannelFolder(Path(), count=count) if isinstance(count, int) and count else None

    def inputs(self, files: dict[str, Path]) -> dict[str, Path]:
        return self._channel_store.cases(files) if self._channel_store else files

    def stored_input(self, path: Path) -> Stored:
        image = (self._channel_store or Blob).read(str(path))
        extras = (self._extra_beside(path.absolute(), kind) for kind in self._kinds()[2:])
        return Stored(image, extras=tuple(map(Blob.read, extras)), lazily=True)

    def _file_set(self, kind: FileKind, split: str | None) -> FileSet:
        layout, store = self._layouts[kind.template], self._store()
        place = layout.places.get(split) if split else layout.template
        names = store.images(place) if place else []
        suffix = kind.suffix and without_suffix(kind.suffix)
        if kind.key != "images" and suffix:
            names = [name for name in names if without_suffix(name).endswith(suffix)]
        if not place or not names:
            wanted = f"{split} {kind.name}s" if split else f"{kind.name}s"
            wanted += f" that end in {kind.suffix}" if kind.suffix else ""
            raise DataError(
                f"There are no {wanted} in {store.describe(place or kind.template)}. Set "
                f"dataset.{kind.key} to a folder or a glob under dataset.root, which holds: "
                f"{', '.join(store.subfolders('.')[:12]) or 'no folders'}. Images and masks must "
                "have the same split folders, unless list files pair them (docs/datasets.md)."
            )
        base = store.fixed_part(place)
        literal = frozenset(Path(place).relative_to(base).parts)
        return FileSet(kind.name, store, base, names, suffix, skipped_folders=literal)

    def _extra_beside(self, path: Path, kind: FileKind) -> Path:
        """Find an extra input for the image to predict: `new/depth/1.png` for `new/rgb/1.png`."""
        literal = [part for part in Path(kind.template).parts if not set(part) & set("*?[{")]
        folder = literal[-1] if literal else "."
        stem = path.stem.removesuffix(self.image_suffix or "")
        for above in path.parents:
            place = above.parent / folder / path.parent.relative_to(above)
            for ending in (f"{kind.suffix or ''}.*", "[_-]*"):
                found = place.glob(glob.escape(stem) + ending)
                files = [file for file in found if is_image(file.name) and file != path]
                if len(files) == 1:
                    return files[0]
        expected = path.parent.parent / folder / f"{stem}{kind.suffix or ''}.png"
        raise DataError(f"{path}: the model also needs its {kind.name}, such as {expected}.")

    def _where_to_get_it(self) -> str:
        advice = super()._where_to_get_it()
        return f"{advice} Download it from {self.download}" if self.download else advice


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=folder` options by guessing where the images and the masks are."""
    candidates = []
    for images, masks in (pair for pair in guess_folders(folder) if _has_pairs(folder, *pair)):
        # The reader finds `train/images` and `images/train` without a placeholder.
        if all(p.count("/") == 1 and PLACEHOLDER in p.split("/") for p in (images, masks)):
            images, masks = without_split(images), without_split(masks)
        options: dict[str, object] = {"images": images, "masks": masks}
        options |= {"matting": True} if re.search("alpha|matte", masks, re.I) else {}
        description = f"images in {images} and masks in {masks}"
        candidates.append(Candidate(description, "folder", Pairs, options))
    if candidates[1:]:
        lines = (for_shell(*each.overrides(folder.given)) or "(nothing)" for each in candidates)
        note = "\n  ".join(["Choose with one of these lines:", *lines])
        description = "several folders that could be the masks"
        candidates = [Candidate(description, "folder", Pairs, note=note, needs_user=True)]
    yield from candidates
    suffixes = (MASK_SUFFIX.search(without_suffix(name)) for name in folder.images)
    for suffix, _ in Counter(match[0] for match in suffixes if match).most_common(1):
        options = {"images": ".", "masks": ".", "mask_suffix": suffix}
        yield Candidate("masks beside their images", "folder", Pairs, options)
    stems = Counter(name[:-4] for name in folder.images if name.endswith((".jpg", ".png")))
    if 3 * sum(count == 2 for count in stems.values()) > len(folder.images):
        options = {"images": "**/*.jpg", "masks": "**/*.png"}
        yield Candidate("PNG masks beside JPEG images of the same name", "folder", Pairs, options)


def guess_folders(folder: DataFolder) -> list[tuple[str, str]]:
    """Guess (image folder, mask folder) pairs. Of several, keep those whose files pair up."""
    examples = {posixpath.dirname(name): name for name in folder.images}
    examples = {_folder_template(place): name for place, name in examples.items()}
    choices: list[tuple[str, str]] = []
    for places in (_merge_parallel(examples), examples):
        if len(places) <= MOST_FOLDERS:
            masks = [place for place, name in places.items() if _holds_masks(folder, place, name)]
            others = [place for place in places if place not in masks]
            every = itertools.product([*filter(OF_IMAGES.search, others)] or others, masks)
            choices = [pair for pair in every if pair[0].count("*") == pair[1].count("*")]
            if paired := [choice for choice in choices if _has_pairs(folder, *choice)]:
                return paired
    return choices if len(choices) == 1 else []


def _merge_parallel(examples: Mapping[str, str]) -> dict[str, str]:
    """In {folder: one of its files}, merge `a/images` and `b/images` into `*/images`."""
    families = defaultdict(list)
    for place in examples:
        parts = place.split("/")
        kind = max((at for at, p in enumerate(parts) if NAMED_FOLDER.search(p)), default=-1)
        fixed = {kind, len(parts) - 1, *(at for at, p in enumerate(parts) if PLACEHOLDER in p)}
        families[tuple(p if at in fixed else "*" for at, p in enumerate(parts))].append(place)
    merged = {}
    for places in families.values():
        levels = zip(*(place.split("/") for place in places), strict=True)
        pattern = "/".join(names[0] if len(set(names)) == 1 else "*" for names in levels)
        merged[pattern] = examples[places[0]]
    return merged


def without_split(template: str) -> str:
    return "/".join(part for part in template.split("/") if part != PLACEHOLDER)


def _folder_template(folder: str) -> str:
    """Turn a folder's path into a pattern for all splits: `images/train/a` to `images/{split}`."""
    parts = SPLIT_WORD.sub(PLACEHOLDER, folder).split("/")
    named = [PLACEHOLDER in part or NAMED_FOLDER.search(part) for part in parts]
    last = max(itertools.compress(itertools.count(), named), default=len(parts))
    return "/".join(parts[: last + 1]) or "."


def _holds_masks(folder: DataFolder, place: str, example: str) -> bool:
    """Guess whether a folder holds masks, from its name or from the pixels of one of its files."""
    name = posixpath.basename(without_split(place))
    if place == "." or NAMED_FOLDER.search(name):
        return bool(MASK_FOLDER.search(name))
    with suppress(DataError):
        mask = np.atleast_3d(folder.given.decoder.mask(folder.store.read(example), NO_CLASSES))
        return all(len(np.unique(band)) <= MOST_MASK_VALUES for band in mask.T)
    return False


def _has_pairs(folder: DataFolder, images: str, masks: str) -> bool:
    root, runs = folder.store.root, folder.store.runs
    dataset = Pairs(root=root, output_dir=runs, images=images, masks=masks, channel_files="auto")
    with suppress(SeglabError):
        return any(len(dataset.scan(split)[0]) for split in dataset.splits())
    return False
