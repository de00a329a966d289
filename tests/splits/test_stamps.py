"""A data set's hashes are remembered as a whole only while none of its files changes."""

import os
import time

import pytest
from PIL import Image

import seglab
from seglab.sources.images import Blob


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_one_changed_file_is_noticed_and_alone_read_again(album, monkeypatch, folder):
    words = [*album.pairs("abcdef"), "auto=false", "dataset.val_fraction=0"]
    file = album.root / folder / "c.png"
    image = Image.open(file).copy()
    image.save(file, compress_level=0)
    time.sleep(0.05)
    before, state = seglab.datamodule(*words).fingerprint(), file.stat()
    assert seglab.datamodule(*words).fingerprint() == before

    image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(file, compress_level=0)
    os.utime(file, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert file.stat().st_size == state.st_size
    time.sleep(0.05)
    data, read, chunks = seglab.datamodule(*words), set(), Blob.chunks
    monkeypatch.setattr(Blob, "chunks", lambda blob: read.add(blob.name[-5:]) or chunks(blob))
    assert data.fingerprint() != before
    assert read == {"c.png"}
