"""Where seglab's config files are. The Hydra plugin imports this, so it must stay light."""

from pathlib import Path


def config_folder() -> Path:
    """The folder that holds `seglab/<group>/`: inside an installed package, or beside a clone's."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
