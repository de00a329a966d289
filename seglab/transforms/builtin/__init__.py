"""The built-in transforms. Each names itself as configs and Cerebras Model Zoo's specs do."""

import re

# Importing a module registers its transforms, and these modules import the others.
from seglab.transforms.builtin import appearance, flipping, garden, policies, resizing  # noqa: F401
from seglab.transforms.step import TRANSFORMS as TRANSFORMS

RELEASED_PATH = re.compile(
    r"seglab\.transforms\.(appearance|cropping|garden|normalising|policies|resizing|turning)\.(\w+)"
)


def current_path(path: str) -> str:
    """Update a transform's import path from an older checkpoint, if the class has since moved."""
    if not (found := RELEASED_PATH.fullmatch(str(path))):
        return path
    module = found[1].replace("turning", "flipping")
    return f"{__name__}.{module}.{found[2].replace('QuarterTurns', 'Rotate90')}"
