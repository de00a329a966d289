"""Which split a file of annotations is for, and where the images that it names lie."""

import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from seglab.core.errors import DataError, Fault
from seglab.sources.images import missing_file
from seglab.sources.split_names import OF_MASKS, WORD, splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, Folder, is_image, without_suffix

NAMES_PROBED = 200
DEPTHS = ("", "*/", "*/*/")


def split_of_folder(folder: str) -> str | None:
    """The split that a part of a path says and nothing else, as `images/train2017` does."""
    return _first_split(folder.split("/"))


def by_split(names: Iterable[str], root: object) -> dict[str, list[str]]:
    """Files under the splits of their folders. Without such folders, all are train."""
    found, splits = defaultdict(list), {}
    for name in names:
        if (folder := posixpath.dirname(name)) not in splits:
            splits[folder] = split_of_folder(folder)
        found[splits[folder]].append(name)
    loose = found.pop(None, [])
    if loose and "train" in found:
        raise DataError(
            f"{root}: {loose[0]} is in no split, but {found['train'][0]} is in train. "
            "Move it into a split's folder."
        )
    divided = {str(split): files for split, files in found.items()}
    return divided | ({"train": loose} if loose else {})


def near_top(store: Folder, suffixes: tuple[str, ...]) -> Iterable[list[str]]:
    """The files of these types in the root, then one folder down, then two."""
    for depth in DEPTHS:
        folders = store.matches(depth) if depth else ["."]
        yield [
            posixpath.normpath(f"{folder}/{name}")
            for folder in folders
            for name in store.loose_files(folder)
            if name.lower().endswith(suffixes)
        ]


def file_of_each_split(store: Folder, names: Sequence[str], kind: str) -> dict[str, list[str]]:
    """Files such as `instances_val2017.json` or `valid/labels.json`, one for each split."""
    if not names:
        raise DataError(f"There is no {kind} in {store.root}. Name it with dataset.train=FILE.")
    if len(names) == 1:
        return {"train": list(names)}
    found = defaultdict(list)
    for name in names:
        found[_split_of_file(name)].append(name)
    if "train" not in found or None in found or any(files[1:] for files in found.values()):
        raise DataError(
            f"{store.root} has {', '.join(names[:8])}. Say which {kind} is for which split: "
            "dataset.train=FILE dataset.val=FILE."
        )
    return {split: found[split] for split in SPLIT_FOLDERS if split in found}


class ImageFinder:
    """Finds named images among those in a folder. A name may lack its file type."""

    def __init__(self, store: Folder, place: str | None) -> None:
        self._store = store
        self.images = store.images(place or ".")

    def locate(self, names: Sequence[str], file: str) -> tuple[list[str | None], list[Fault]]:
        """Each name's image. A name that recurs is taken from the folder of the others."""
        paths = [posixpath.normpath(_path_in(name).replace("\\", "/")) for name in names]
        typed = all(map(is_image, paths))
        keys = {name if typed else without_suffix(name): name for name in self.images}
        paths = paths if typed else [without_suffix(path) for path in paths]
        if scattered := _scattered(paths, keys, file):
            return [keys[key] for key in scattered], []
        base, wanted = "", paths
        for shorter in _shortened(paths):
            if (folder := self._base(shorter, keys, file)) is not None:
                base, wanted = folder, shorter
                break
        found = [keys.get(base + path) for path in wanted]
        detail = f"is named in {file}, but is not there"
        absent = (base + path for path, name in zip(wanted, found, strict=True) if name is None)
        return found, [missing_file(self._store.describe(name), detail) for name in absent]

    def _base(self, paths: Sequence[str], keys: Iterable[str], file: str) -> str | None:
        probes = defaultdict(list)
        for path in paths[:: max(1, len(paths) // NAMES_PROBED)]:
            probes[posixpath.basename(path)].append(path)
        votes = Counter(
            key.removesuffix(path)
            for key in keys
            for path in probes.get(key.rpartition("/")[2], ())
            if f"/{key}".endswith(f"/{path}")
        )
        split, beside = _split_of_file(file), posixpath.dirname(file)

        def merit(base: str) -> tuple[int, ...]:
            own, is_beside = _split_of_file(base), base.rstrip("/") == beside
            of_masks = bool(OF_MASKS.search(base.removeprefix(beside)))
            return not of_masks, own in (split or "train", None), votes[base], is_beside, bool(own)

        best = sorted(votes, key=merit, reverse=True)
        if best[1:] and merit(best[0]) == merit(best[1]):
            raise DataError(
                f"The images of {self._store.describe(file)} could be those in {best[0] or '.'} "
                f"or in {best[1] or '.'}. Say which with dataset.images=FOLDER."
            )
        return best[0] if best else None


def _scattered(names: Sequence[str], keys: Iterable[str], file: str) -> list[str]:
    """The images in whatever folders, if each of these bare names fits just one of the split."""
    if any("/" in name for name in names):
        return []
    fitting: dict[str, list[str]] = {name: [] for name in names}
    for key in keys:
        fitting.get(key.rpartition("/")[2], []).append(key)
    if any(len(each) != 1 for each in fitting.values()):
        return []
    found = [fitting[name][0] for name in names]
    folders, own = set(map(posixpath.dirname, found)), (_split_of_file(file) or "train", None)
    if any(OF_MASKS.search(f) or split_of_folder(f) not in own for f in folders):
        return []
    return found


def _path_in(name: str) -> str:
    """Label Studio names an image by the address that it served it from."""
    if "/local-files/?d=" in name:
        return unquote(name.partition("?d=")[2])
    return unquote(name.partition("?")[0]) if name.startswith(("http://", "https://")) else name


def _shortened(paths: list[str]) -> Iterable[list[str]]:
    """The paths, then with ever fewer folders: tools write those of the machine they ran on."""
    count = len(set(paths))
    while len(set(paths)) == count:
        yield paths
        if not any("/" in path for path in paths):
            return
        paths = [path.split("/", 1)[-1] for path in paths]


def _split_of_file(name: str) -> str | None:
    parts = reversed(name.split("/"))
    return _first_split(itertools.chain.from_iterable(map(WORD.findall, parts)))


def _first_split(words: Iterable[str]) -> str | None:
    return next(iter(splits_of_values(words).values()), None)
