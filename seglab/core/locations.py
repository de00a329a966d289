"""Where seglab keeps and finds its own files."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The home of everything disposable: `SEGLAB_CACHE_DIR`, else the user's cache folder."""
    return Path(os.environ.get("SEGLAB_CACHE_DIR") or platformdirs.user_cache_dir("seglab"))


def config_folder() -> Path:
    """The folder that holds `seglab/<group>/`: inside an installed package, beside a clone's."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
