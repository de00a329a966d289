"""Files that lie among the pictures, but are of no type that seglab knows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from seglab.errors import Fault
from seglab.sources.storage import Folder, is_picture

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
FIX = "It is not used. If it is a picture or a mask, convert it to PNG or TIFF."


def unknown_files(store: Folder, places: Iterable[str]) -> list[Fault]:
    """A fault for each such file in these folders or globs."""
    names = dict.fromkeys(name for place in places for name in store.files(place, _is_unknown))
    detail = "is of a type that seglab does not read"
    return [Fault("unknown file type", store.describe(name), detail, FIX) for name in names]


def _is_unknown(name: str) -> bool:
    if is_picture(name):
        return False
    return name.lower().endswith(CAMERA_RAW) or not SIDE_FILE.fullmatch(PurePosixPath(name).name)
