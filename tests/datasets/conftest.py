"""Small datasets on disk."""

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.config.datasets import build_dataset


@pytest.fixture
def save(tmp_path):
    """Write an image under `tmp_path`: an array, a Pillow image, bytes, or by default 4x6 grey."""

    def write(name, content=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            content = np.full((4, 6, 3), 128, np.uint8)
        if isinstance(content, list):
            content = np.array(content, np.uint8)
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path, **options)
        return path

    return write


@pytest.fixture
def save_pair(save):
    """Write an image and a mask. Both are filled with `value`, unless a mask is given."""

    def write(image_name, mask_name, value=0, mask=None):
        mask = np.full((4, 6), value, np.uint8) if mask is None else mask
        mask = Image.open(save(mask_name, mask))
        with mask:
            save(image_name, np.full((mask.height, mask.width, 3), value, np.uint8))

    return write


@pytest.fixture(scope="session")
def configured():
    """The dataset that these overrides give on the command line."""
    return lambda *overrides: build_dataset(seglab.compose(*overrides))
