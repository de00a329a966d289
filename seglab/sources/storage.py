"""Lists and reads the files of a folder or a zip archive, by names with forward slashes."""

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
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
"""What a file system or a file server makes at the top of a disk."""
PLACEHOLDER = "{split}"
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
SIDE_FILE = re.compile(
    r".*\.(txt|lst|jsonl?|geojson|xml|[ct]sv|xlsx?|ods|db|md|rst|html?|docx?|pdf|ya?ml|toml|ini|cfg"
    r"|log|lock|py|ipynb|sh|bat|url|lnk|bak|tmp|cache|md5|sha\d*|zip|tar|tar\.gz|tgz|7z|rar"
    r"|xmp|aae|prj|aux|ovr|wld|[a-z]{2}w|(tif|tiff|jpg|jpeg|png)w|ckpt|pth?|onnx)"
    r"|readme|licen[cs]e|copying|makefile|dockerfile|icon\r|.*~|.*:zone\.identifier",
    re.IGNORECASE,
)
"""Notes, labels, world files and the like, which nobody expects to be trained on."""
CAMERA_RAW = (".raw", ".arw", ".crw", ".nrw", ".srw", ".mrw")
"""These only look like world files."""
UNKNOWN_FIX = "It is not used. If it is an image or a mask, convert it to PNG or TIFF."


@dataclass(frozen=True)
class Folder:
    """Files under a root. An absolute name stands alone."""

    root: Path
    runs: Path | None = None
    """A resolved folder that is passed over, unless a name or a glob starts inside it."""

    def read(self, name: str) -> Blob:
        """The content of a file."""
        return Blob.read(self.describe(name))

    def describe(self, name: str) -> str:
        """What a message calls the file."""
        return os.path.join(self.root, name)  # noqa: PTH118 (a Path costs more)

    def path(self, name: str) -> Path:
        """The file on disk."""
        return self.root / name

    def images(self, place: str) -> list[str]:
        """The images at any depth in a folder, or matched by a glob, sorted."""
        return self.files(place, is_image)

    def files(
        self, place: str, wanted: Callable[[str], bool], but: Iterable[str] = ()
    ) -> list[str]:
        """The wanted files at any depth in a folder or a glob, `but` for those in some folders."""
        names: list[str] = []
        passed_over = frozenset(but)
        for match in self.matches(place):
            if self.path(match).is_dir():
                names.extend(self._walk(match, frozenset(), wanted, passed_over))
            elif wanted(match):
                names.append(match)
        return sorted(dict.fromkeys(names), key=_by_parts)

    def holds_images(self, folder: str) -> bool:
        """Whether there is an image at any depth in a folder."""
        return any(self._walk(folder, frozenset(), is_image))

    def matches(self, place: str) -> list[str]:
        """The files and folders that a name or a glob stands for."""
        if os.path.exists(self.path(place)):  # noqa: PTH110 (a Path raises without permission)
            return [Path(place).as_posix()]
        found = glob.glob(place, root_dir=self.root, recursive=True)  # noqa: PTH207
        names = sorted(Path(name).as_posix() for name in found if not _in_clutter(name))
        runs = self._runs_below(self.fixed_part(place)) if names else None
        return [name for name in names if not f"{name}/".startswith(runs)] if runs else names

    def subfolders(self, place: str) -> list[str]:
        """The names of the folders directly inside one, by character code."""
        folders = (e for e in self._entries(place) if e.is_dir() and not _is_clutter(e.name))
        return sorted(entry.name for entry in folders if not self._is_runs(entry))

    def loose_files(self, place: str) -> list[str]:
        """The names of the files directly inside a folder, by character code."""
        return sorted(self._loose_files(place))

    def has_loose_images(self, folder: str) -> bool:
        """Whether there is an image directly inside a folder."""
        return any(map(is_image, self._loose_files(folder)))

    def unwrapped(self, folder: str) -> str:
        """The folder, or the one of the same name that is all it holds, as unzipping leaves it."""
        if self.has_loose_images(folder):
            return folder
        inner = self.subfolders(folder)
        doubled = [name.lower() for name in inner] == [Path(folder).name.lower()]
        return f"{folder}/{inner[0]}" if doubled else folder

    def fixed_part(self, place: str) -> str:
        """The folder that a name or a glob starts from."""
        path = Path(place)
        while not self.path(str(path)).is_dir() and path != path.parent:
            path = path.parent
        return path.as_posix()

    def split_folder(self, template: str, split: str) -> str | None:
        """`template` with `{split}` replaced by the spelling of the split that exists."""
        for name in SPLIT_FOLDERS[split]:
            for spelling in (name, name.capitalize(), name.upper()):
                if self.matches(place := template.replace(PLACEHOLDER, spelling)):
                    return place
        return None

    def _loose_files(self, place: str) -> Iterator[str]:
        return (e.name for e in self._entries(place) if not e.is_dir() and not _is_clutter(e.name))

    def _entries(self, place: str) -> Iterator[os.DirEntry[str]]:
        """One by one, so that a search of a huge folder ends at its first find."""
        try:
            with os.scandir(self.path(place)) as entries:
                yield from entries
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            if SYSTEM_FOLDER.fullmatch(Path(place).name):
                return
            raise DataError(f"{self.path(place)} cannot be listed: {error.strerror}.") from None

    def _is_runs(self, entry: os.DirEntry[str]) -> bool:
        if self.runs is None or not (entry.name == self.runs.name or entry.is_symlink()):
            return False
        return Path(entry.path).resolve() == self.runs

    def _runs_below(self, folder: str) -> str | None:
        """How the names of the runs' files start, if they lie somewhere below a folder."""
        real = self.path(folder).resolve()
        if self.runs is None or real not in self.runs.parents:
            return None
        return f"{Path(folder, self.runs.relative_to(real)).as_posix()}/"

    def _walk(
        self,
        folder: str,
        above: frozenset[Path],
        wanted: Callable[[str], bool],
        but: frozenset[str] = frozenset(),
    ) -> Iterator[str]:
        real = self.path(folder).resolve()
        if real in above:  # A link that leads back up.
            return
        if folder in but or (above and real == self.runs):
            return
        prefix = "" if folder == "." else f"{folder}/"
        for entry in self._entries(folder):
            if _is_clutter(entry.name):
                continue
            if entry.is_dir():
                yield from self._walk(prefix + entry.name, above | {real}, wanted, but)
            elif wanted(entry.name):
                yield prefix + entry.name


@dataclass(frozen=True)
class Archive:
    """Files in a zip archive, read in place."""

    file: Path

    def read(self, name: str) -> Blob:
        """The content of a member."""
        try:
            return Blob(self.describe(name), self._open().read(name))
        except KeyError:
            raise DataError.of(missing_file(self.describe(name))) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise unreadable(self.describe(name), error) from None

    def describe(self, name: str) -> str:
        """What a message calls the member."""
        return f"{self.file}/{name}"

    def path(self, name: str) -> Path:
        """The file on disk."""
        return self.file

    def images(self, place: str) -> list[str]:
        """The images at any depth in a folder of the archive, sorted."""
        names = (name for name in self._open().namelist() if name.startswith(f"{place}/"))
        return sorted((n for n in names if is_image(n) and not _in_clutter(n)), key=_by_parts)

    def _open(self) -> zipfile.ZipFile:
        try:
            return _open_zip(self.file, self.file.stat().st_mtime_ns, os.getpid())
        except (zipfile.BadZipFile, OSError) as error:
            raise DataError(f"{self.file} cannot be read: {error}. Download it again.") from None


Store = Folder | Archive


def is_image(name: str) -> bool:
    """Whether a file is named as an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def without_suffix(name: str) -> str:
    """An image's name up to its last dot. Any other name is left as it is."""
    return name.rpartition(".")[0] if is_image(name) else name


@lru_cache(maxsize=8)
def _open_zip(file: Path, version: int, process: int) -> zipfile.ZipFile:
    """Keyed by process, because forked workers would share one file position."""
    return zipfile.ZipFile(file)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER_FOLDERS


def _in_clutter(name: str) -> bool:
    return any(_is_clutter(part) and part != ".." for part in Path(name).parts)


def _by_parts(name: str) -> str:
    return name.replace("/", "\0")


def unknown_files(store: Folder, places: Iterable[str]) -> list[Fault]:
    """A fault for each file in these folders or globs that is of no type that seglab knows."""
    names = dict.fromkeys(name for place in places for name in store.files(place, _is_unknown))
    detail = "is of a type that seglab does not read"
    return [Fault("unknown file type", store.describe(name), detail, UNKNOWN_FIX) for name in names]


def _is_unknown(name: str) -> bool:
    if is_image(name):
        return False
    return name.lower().endswith(CAMERA_RAW) or not SIDE_FILE.fullmatch(Path(name).name)
