"""Images that are predicted in parallel threads get the same results as one at a time."""

import csv
import os

import numpy as np
import pytest
import torch
from PIL import Image

import seglab
from seglab.inference import predict


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_small_and_large_images_get_their_own_masks(
    make_checkpoint, album, seglab_cli, tmp_path, monkeypatch
):
    checkpoint = make_checkpoint("model=pyramid", "model.encoder=test_resnet")
    alone = seglab.load(checkpoint)
    if predict.thread_count(alone) == 1:
        pytest.skip("This machine has room for one thread.")
    monkeypatch.setattr(predict, "MAX_THREADED_PIXELS", 64 * 64)
    files = [album.save(f"{n}.png", album.image((40 + 5 * n, 64))) for n in range(8)]
    (album.root / "bad.png").write_bytes(files[0].read_bytes()[:200])
    os.mkfifo(album.root / "pipe.png")
    outcome = seglab_cli("predict", f"checkpoint={checkpoint}", f"input={album.root}", "output=o")
    assert "2 of 10 files could not be read" in outcome.output
    assert torch.get_num_threads() == 2
    for file in files:
        written = np.asarray(Image.open(tmp_path / "o" / "masks" / file.name))
        assert np.mean(written == alone(file).mask) > 0.999
    rows = csv.reader((tmp_path / "o" / "areas.csv").read_text("utf-8-sig").splitlines()[1:])
    assert {row[0] for row in rows} == {file.name for file in files}


@pytest.mark.usefixtures("two_threads")
def test_a_users_own_module_runs_in_one_thread(segmenter_checkpoint):
    class Own(torch.nn.Identity):
        pass

    predictor = seglab.load(segmenter_checkpoint)
    predictor.model.extra = Own()
    assert predict.thread_count(predictor) == 1
