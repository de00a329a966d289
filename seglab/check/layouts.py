"""Files that `check` looks for near the root."""

import re

from seglab.datasets.common.detection import near_top
from seglab.datasets.folder import Pairs
from seglab.datasets.known_layouts import _sbd_options
from seglab.sources.storage import Folder


def sbd_options(dataset: Pairs) -> dict[str, str]:
    """The options that add SBD's masks, if VOC is read without them although they are there."""
    is_plain = dataset.scheme == "voc" and not dataset.train
    return _sbd_options(Folder(dataset.folder()), "") if is_plain else {}


def class_tables(store: Folder) -> list[str]:
    """The files near the root whose names say that they list classes or colours."""
    names = (name for level in near_top(store, (".csv", ".txt")) for name in level)
    about_classes = re.compile(r"[^/]*(class|colou?r|labelmap)[^/]*$", re.IGNORECASE)
    return list(filter(about_classes.search, names))
