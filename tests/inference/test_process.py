"""A new process that loads, exports and predicts, and is killed while it writes the masks."""

import signal
import subprocess
import sys

import pytest
from PIL import Image

SCRIPT = """
import os, signal, sys
from importlib.util import find_spec

import seglab
from seglab.cli.main import main

def kill_before_a_third_overlay(event, arguments):
    if event == "os.rename" and "overlays" in str(arguments[1]):
        if sum(name.endswith(".jpg") for name in os.listdir("out/overlays")) >= 2:
            os.kill(os.getpid(), signal.SIGKILL)

checkpoint = sys.argv[1]
seglab.load(checkpoint)
if find_spec("onnxruntime"):
    main(["export", f"checkpoint={checkpoint}"])
main(["predict", f"checkpoint={checkpoint}", "input=in/0.png"])
print("Lightning imported:", "pytorch_lightning" in sys.modules, flush=True)
sys.addaudithook(kill_before_a_third_overlay)
main(["predict", f"checkpoint={checkpoint}", "input=in", "output=out"])
"""


@pytest.fixture(scope="module")
def killed(segmenter_checkpoint, tmp_path_factory):
    """The folder in which the process ran, and what it printed."""
    folder = tmp_path_factory.mktemp("killed")
    (folder / "in").mkdir()
    for number in range(12):
        Image.new("RGB", (32, 24), (20 * number, 0, 0)).save(folder / f"in/{number}.png")
    command = [sys.executable, "-c", SCRIPT, segmenter_checkpoint]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    return folder, process.stdout


def test_load_export_and_predict_import_no_lightning(killed):
    folder, printed = killed
    assert "Lightning imported: False" in printed
    assert list(folder.glob("outputs/*/masks/0.png"))


def test_a_killed_prediction_continues(killed, segmenter_checkpoint, seglab_cli):
    source, output = (killed[0] / name for name in ("in", "out"))
    finished = [output / f"masks/{file.stem}.png" for file in output.glob("overlays/*.jpg")]
    inodes = [mask.stat().st_ino for mask in finished]
    words = (f"checkpoint={segmenter_checkpoint}", f"input={source}", f"output={output}")
    assert "Continuing" in seglab_cli("predict", *words).output
    assert inodes and [mask.stat().st_ino for mask in finished] == inodes
    assert [len(list((output / kind).iterdir())) for kind in ("masks", "overlays")] == [12, 12]
