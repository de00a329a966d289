"""Listing and reading the files of a folder or zip archive, using names with forward slashes."""

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from seglab.core.errors import DataError, Fault
from seglab.sources.images import IMAGE_SUFFIXES, Blob, missing_file, unreadable

CLUTTER_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
SYSTEM_FOLDER = re.compile(
    r"lost\+found|System Volume Information|\$Recycle\.Bin|RECYCLE[RD]|FOUND\.\d{3}|LOST\.DIR"
    r"|[#@][Rr]ecycle|[#~]snapshot|@Recently-Snapshot|Network Trash Folder|Temporary Items"
)
"""Folders that file systems and file servers create at the top of a disk."""
PLACEHOLDER = "{split}"
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
SIDE_FILE = re.compile(
    r".*\.(txt|lst|jsonl?|geojson|xml|[ct]sv|xlsx?|ods|db|md|rst|html?|docx?|pdf|ya?ml|toml|ini|cfg"
    r"|log|lock|py|ipynb|sh|bat|url|lnk|bak|tmp|cache|md5|sha\d*|zip|tar|tar\.gz|tgz|7z|rar"
    r"|xmp|aae|prj|aux|ovr|wld|(tf|jg|pg|gf|bp|j2|tiff?|jpe?g|png)w|ckpt|pth?|onnx)"
    r"|readme|licen[cs]e|copying|makefile|dockerfile|icon\r|.*~|.*:zone\.identifier",
    re.IGNORECASE,
)
"""Matches common non-image files in a dataset, such as notes, which cause no warning."""


@dataclass(frozen=True)
class Folder:
    """Lists and reads the files under `root`. File names are relative to it, or absolute."""

    root: Path
    runs: Path | None = None
    """The resolved `output_dir`, which listings skip unless they start inside it."""
    lists_arrays: bool = True
    """Whether `images` lists `.npy` files."""

    def read(self, name: str) -> Blob:
        return Blob.read(self.describe(name))

    def describe(self, name: str) -> str:
        return os.path.join(self.root, name)  # noqa: PTH118 (Path is slower)

    def path(self, name: str) -> Path:
        return self.root / name

    def has_file(self, name: str) -> bool:
        """Whether a file exists. Unlike `Path.is_file`, this takes any text without raising."""
        return os.path.isfile(self.describe(name))  # noqa: PTH113

    def images(self, place: str, but: Collection[str] = ()) -> list[str]:
        """List the images at any depth in a folder, or matched by a glob, in sorted order.

        `x.npy` is left out if `x.jpg` is listed, since tools cache decoded images in such files.
        """
        names = self.files(place, is_image, but)
        arrays = {name for name in names if name.lower().endswith(".npy")}
        if arrays and self.lists_arrays:
            stems = {without_suffix(name) for name in names if name not in arrays}
            arrays = {name for name in arrays if without_suffix(name) in stems}
        return [name for name in names if name not in arrays]

    def files(
        self, place: str, wanted: Callable[[str], bool], but: Collection[str] = ()
    ) -> list[str]:
        """List the files in the folder or glob `place` whose name is `wanted`, skipping `but`."""
        found = (self._walk(m, but) if self.path(m).is_dir() else [m] for m in self.matches(place))
        return _in_order(n for names in found for n in names if wanted(n.rpartition("/")[2]))

    def holds_images(self, folder: str) -> bool:
        return any(map(is_image, self._walk(folder)))

    def unknown_files(self, places: Iterable[str]) -> list[Fault]:
        """Return a warning for each file of an unknown type in these folders or globs."""
        others = (name for place in places for name in self.files(place, lambda n: not is_image(n)))
        names = dict.fromkeys(name for name in others if not SIDE_FILE.fullmatch(Path(name).name))
        detail = "is of a type that seglab does not read"
        fix = "It is not used. If it is an image or a mask, convert it to PNG or TIFF."
        return [Fault("unknown file type", self.describe(name), detail, fix) for name in names]

    def matches(self, place: str) -> list[str]:
        if os.path.exists(self.path(place)):  # noqa: PTH110 (a Path raises without permission)
            return [Path(place).as_posix()]
        found = glob.glob(place, root_dir=self.root, recursive=True)  # noqa: PTH207
        names = sorted(Path(name).as_posix() for name in found if not _in_clutter(name))
        top = self.fixed_part(place) if names else "."
        if self.runs and (real := self.path(top).resolve()) in self.runs.parents:
            runs = f"{Path(top, self.runs.relative_to(real)).as_posix()}/"
            return [name for name in names if not f"{name}/".startswith(runs)]
        return names

    def subfolders(self, place: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(place) if entry.is_dir())

    def loose_files(self, place: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(place) if not entry.is_dir())

    def has_loose_images(self, folder: str) -> bool:
        return any(is_image(entry.name) and not entry.is_dir() for entry in self._entries(folder))

    def unwrapped(self, folder: str) -> str:
        """Return `a/a` if folder `a` only wraps another `a` (as after unzipping), else `a`."""
        if self.has_loose_images(folder):
            return folder
        inner = self.subfolders(folder)
        doubled = [name.lower() for name in inner] == [Path(folder).name.lower()]
        return f"{folder}/{inner[0]}" if doubled else folder

    def fixed_part(self, place: str) -> str:
        """Return the longest leading part of a name or glob that is an existing folder."""
        path = Path(place)
        while not self.path(str(path)).is_dir() and path != path.parent:
            path = path.parent
        return path.as_posix()

    def split_folder(self, template: str, split: str) -> str | None:
        """Replace `{split}` in `template` by the spelling of the split that exists on disk."""
        for name in SPLIT_FOLDERS[split]:
            for spelling in (name, name.capitalize(), name.upper()):
                if self.matches(place := template.replace(PLACEHOLDER, spelling)):
                    return place
        return None

    def _entries(self, place: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(self.path(place)) as entries:
                for entry in entries:
                    if not (_is_clutter(entry.name) or (entry.is_dir() and self._is_runs(entry))):
                        yield entry
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            if not SYSTEM_FOLDER.fullmatch(Path(place).name):
                raise DataError(f"{self.path(place)} cannot be listed: {error.strerror}.") from None

    def _is_runs(self, entry: os.DirEntry[str]) -> bool:
        may_be_runs = self.runs is not None and (entry.name == self.runs.name or entry.is_symlink())
        return may_be_runs and Path(entry.path).resolve() == self.runs

    def _walk(
        self, folder: str, but: Collection[str] = (), above: Sequence[Path] = ()
    ) -> Iterator[str]:
        """Yield the files at any depth in a folder. A link to a folder `above` is not followed."""
        if folder in but or (real := self.path(folder).resolve()) in above:
            return
        prefix = "" if folder == "." else f"{folder}/"
        for entry in self._entries(folder):
            if entry.is_dir():
                yield from self._walk(prefix + entry.name, but, (*above, real))
            else:
                yield prefix + entry.name


@dataclass(frozen=True)
class Archive:
    """Files in a zip archive, read in place."""

    file: Path

    def read(self, name: str) -> Blob:
        try:
            return Blob(self.describe(name), self._open().read(name))
        except KeyError:
            raise DataError.of(missing_file(self.describe(name))) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise unreadable(self.describe(name), error) from None

    def describe(self, name: str) -> str:
        return f"{self.file}/{name}"

    def path(self, name: str) -> Path:
        return self.file

    def images(self, place: str) -> list[str]:
        names = (name for name in self._open().namelist() if name.startswith(f"{place}/"))
        return _in_order(name for name in names if is_image(name) and not _in_clutter(name))

    def _open(self) -> zipfile.ZipFile:
        try:
            return _open_zip(self.file, self.file.stat().st_mtime_ns, os.getpid())
        except (zipfile.BadZipFile, OSError) as error:
            raise DataError(f"{self.file} cannot be read: {error}. Download it again.") from None


Store = Folder | Archive


def is_image(name: str) -> bool:
    """Whether a file name has an image suffix. Cellpose's `_seg.npy` files hold no image."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.endswith("_seg.npy")


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


@lru_cache(maxsize=8)
def _open_zip(file: Path, version: int, process: int) -> zipfile.ZipFile:
    """Open an archive once for each process, since forked workers would share a file position."""
    return zipfile.ZipFile(file)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER_FOLDERS


def _in_clutter(name: str) -> bool:
    return any(_is_clutter(part) and part != ".." for part in Path(name).parts)


def _in_order(names: Iterable[str]) -> list[str]:
    """Sort distinct paths by their parts, so that `a/1` comes before `a-b/1`."""
    return sorted(dict.fromkeys(names), key=lambda name: name.replace("/", "\0"))
