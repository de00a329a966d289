"""The formats that people bring but seglab does not read, each with a way to convert it."""

import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import DataError
from seglab.core.formatting import for_shell
from seglab.datasets.common.annotation_files import has_keys
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.folder import Pairs

FILES_PROBED, BYTES_PROBED = 8, 2**20
SEAM_CONTRAST = 3
"""A seam between two images must be this many times as sharp as the median column boundary."""
SAVE_PAIRS = "as images/NAME.png, and its mask as masks/NAME.png"
SAVE_SLICES = (
    "Save each slice as images/SCAN/SLICE.npy, and its mask as masks/SCAN/SLICE.npy. Then add "
    "dataset.group=folder, which keeps the slices of a scan in one split."
)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(BYTES_PROBED)


def _has_relative_runs(folder: DataFolder, path: Path) -> bool:
    """Whether most run-length masks in a table have starts that go back, so are not positions."""
    masks = re.findall(rb"\d+(?: \d+){7,}", _head(path))
    starts = [list(map(int, mask.split()[::2])) for mask in masks]
    return 2 * sum(each != sorted(each) for each in starts) > len(starts)


def _is_packed(folder: DataFolder, path: Path) -> bool:
    """Whether a zip archive has yet to be unpacked: its last file is nowhere in the data folder."""
    with zipfile.ZipFile(path) as archive:
        last = [Path(member.filename).name for member in archive.infolist() if member.file_size]
    return not folder.store.files(".", lambda name: name in last[-1:])


def _has_seam(folder: DataFolder, path: Path) -> bool:
    """Whether the sharpest vertical edge of an image runs exactly down its middle."""
    pixels = folder.given.decoder.bands(folder.store.read(str(path.absolute())))
    rows = pixels[:: max(1, len(pixels) // 256)].astype(np.float32)
    edges = np.abs(np.diff(rows, axis=1, prepend=rows[:, :1])).mean(axis=(0, 2))
    return bool(2 * edges.argmax() == len(edges) and edges.max() > SEAM_CONTRAST * np.median(edges))


class Format(NamedTuple):
    """How to recognise an unsupported format, and what to tell its user."""

    pattern: str
    """A regex that is searched for in the relative path of each file, ignoring case."""
    way_out: str
    """How to convert the files. `{paths}` stands for one file's path and its folder's path."""
    probe: Callable[[DataFolder, Path], bool] = lambda folder, path: True
    """A test of a file's content, which at least half of the matching files must pass."""


FORMATS = {
    "VGG Image Annotator (VIA) regions": Format(
        r"\.json$",
        "In VIA, choose Annotation > Export Annotations (COCO format). Then use dataset=coco.",
        lambda _, path: has_keys(path, "regions", "shape_attributes"),
    ),
    "Supervisely annotations": Format(
        r"(^|/)ann/.*\.json$",
        "In Supervisely, run the app 'Export to COCO mask'. Then use dataset=coco.",
        lambda _, path: has_keys(path, "size", "objects"),
    ),
    "Label Studio's brush masks": Format(
        r"task-\d+-annotation-\d+-by-",
        "Their names do not identify the images. Export as JSON, and use dataset=label_studio.",
    ),
    "ImageJ ROIs": Format(
        r"(\.roi|rois?(et)?\.zip)$",
        "In ImageJ's ROI Manager, choose More > OR (Combine), then Edit > Selection > Create Mask. "
        f"Save each image {SAVE_PAIRS}.",
    ),
    "Cellpose annotations": Format(
        r"_seg\.npy$", "In Cellpose, save the masks as PNG. Then add dataset.objects=true."
    ),
    "relative run lengths, where each start counts from the end of the run before": Format(
        r"\.[ct]sv$",
        "Replace each start with the sum of all the numbers up to and including it. Then use "
        "dataset=rle dataset.first_pixel=0. docs/datasets.md has a script.",
        _has_relative_runs,
    ),
    "NIfTI or other volumes": Format(r"\.(nii(\.gz)?|nrrd|mh[ad])$", SAVE_SLICES),
    "DICOM files": Format(
        r"(\.dcm|\.ima|(^|/)[^./]+)$",
        SAVE_SLICES,
        lambda _, path: path.suffix.lower() == ".dcm" or _head(path)[128:132] == b"DICM",
    ),
    "Shapefiles": Format(r"\.(shp|gpkg)$", "Export them as GeoJSON, and use dataset=geojson."),
    "Parquet or Arrow tables": Format(
        r"\.(parquet|arrow)$",
        f"Load them with Hugging Face's `datasets` library. Save each row's image {SAVE_PAIRS}.",
    ),
    "zip archives": Format(
        r"(?<!_trainvaltest)\.zip$",  # The downloads of Cityscapes are read in place.
        "Unpack each one: python -m zipfile -e {paths}",
        _is_packed,
    ),
    "an image and its mask side by side in each file": Format(
        r"\.(png|jpe?g)$",
        f"Cut each file in half. Save the image {SAVE_PAIRS}. docs/datasets.md has a script.",
        _has_seam,
    ),
    "array containers": Format(r"\.(h5|hdf5|npz|mat)$", f"Save each image {SAVE_PAIRS}."),
    "archives": Format(r"\.(tar(\.\w+)?|tgz|7z|rar)$", "Unpack each one."),
}
"""The first format that matches is reported, so the more specific ones come first."""


def detect(folder: DataFolder, names: Sequence[str]) -> Candidate | None:
    """Name the unsupported format of the files at the relative paths `names`, if it is known."""
    for kind, each in FORMATS.items():
        matching = list(filter(re.compile(each.pattern, re.IGNORECASE).search, names))
        probed, passed = matching[:: max(1, len(matching) // FILES_PROBED)], []
        for name in probed:
            with suppress(DataError, OSError, zipfile.BadZipFile):
                if (path := folder.store.path(name)).is_file() and each.probe(folder, path):
                    passed.append(name)
        if passed and 2 * len(passed) >= len(probed):
            path = folder.store.path(passed[0])
            way_out = each.way_out.format(paths=for_shell(str(path), str(path.parent)))
            note = f"seglab does not read this format. {way_out}"
            return Candidate(f"{kind}, such as {passed[0]}", "", Pairs, note=note, needs_user=True)
    return None
