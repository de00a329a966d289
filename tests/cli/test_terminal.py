"""What reaches the terminal: users' names as text, and nothing once the reader has gone."""

import io
import subprocess
import sys

import pytest

from seglab.core.console import Console
from seglab.metrics.scores import score_table

CODES = "\x1b]0;title\x07\x1b[31m\x9b2J"


def test_control_codes_in_names_stay_text(seglab_cli, album, tmp_path):
    for name in ("plain", f"red{CODES}"):
        for number in range(5):
            album.save(f"{name}/{number}.png")
    model = ["auto=false", "model.name=test_resnet", "model.pretrained=false", "batch_size=2"]
    outputs = [seglab_cli("train", *album.as_classes(), *model, "steps=1", "name=a").output]
    (album.root / f"red{CODES}" / "0.png").write_bytes(b"damaged")
    for command in (["check"], ["train", *model, "steps=9"]):
        outputs.append(seglab_cli(*command, *album.as_classes()).output)
    written = [
        file.read_text() for file in tmp_path.glob("outputs/*/*") if file.suffix in (".log", ".txt")
    ]
    assert all(r"red\x1b" in output for output in outputs), outputs
    assert len(written) >= 2
    assert not set("\x1b\x07\x9b") & set("".join(outputs + written))


def test_a_classifiers_f1_is_headed_f1():
    metrics = {"metric": "accuracy", "accuracy": 0.5, "dice": 0.4, "samples": 2, "split": "val"}
    metrics |= {"per_class": {"a": 0.5}, "per_class_dice": {"a": 0.4}, "protocol": {}}
    Console(file=(text := io.StringIO())).print(score_table(metrics))
    assert "F1 %" in text.getvalue() and "Dice" not in text.getvalue()


def test_names_that_the_outputs_encoding_lacks_are_escaped(seglab_cli, album, monkeypatch):
    for name in ("圆点", "空白"):
        for number in range(5):
            album.save(f"{name}/{number}.png")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
        assert seglab_cli("check", *album.as_classes()).status == 0
    assert rb"\u5706\u70b9" in output.buffer.getvalue()
    assert rb"\u7a7a\u767d" in output.buffer.getvalue()


def test_a_path_keeps_its_unusual_spaces(seglab_cli):
    name = "no\u3000such\u200cfolder"
    assert name in seglab_cli("check", "dataset=folder", f"dataset.root={name}").output


@pytest.mark.parametrize("arguments", [["--help"], ["completion", "bash"]])
def test_a_reader_that_has_gone_is_no_error(arguments):
    command = [sys.executable, "-m", "seglab", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
