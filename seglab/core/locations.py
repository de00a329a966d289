"""Finds seglab's YAML configs. Hydra imports this at start-up, so avoid slow imports here."""

from pathlib import Path


def config_folder() -> Path:
    """Return the `conf` folder of YAML configs: in the package, or at the root of a clone."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
