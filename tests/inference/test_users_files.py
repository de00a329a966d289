"""No command replaces a file that seglab did not write, or writes among data or other runs."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.files import OutputFolder


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def checkpoint(make_checkpoint):
    """A model of the dataset in `data`, which is where `album` writes in each test's folder."""
    classes = "dataset.classes=2", "dataset.label_map={0:0,1:1}"
    return make_checkpoint("dataset=folder", "dataset.root=data", *classes)


@pytest.fixture
def predict(seglab_cli, album, checkpoint):
    album.pairs(range(5))

    def run(*overrides):
        return seglab_cli("predict", f"checkpoint={checkpoint}", *overrides)

    run.checkpoint = checkpoint
    return run


@pytest.mark.parametrize("output", ["data", "data/images", "data/masks/more", "copy", "linked"])
@pytest.mark.parametrize("images", ["data/images", "new.png"])
def test_predictions_never_replace_or_join_ground_truth(predict, album, output, images):
    album.image().save("new.png")
    shutil.copytree("data", "copy")
    Path("linked").mkdir()
    Path("linked/masks").symlink_to(album.root / "masks")
    before = snapshot(".")
    outcome = predict(f"input={images}", f"output={output}", "overwrite=true")
    assert outcome.status == 1 and "overwrite=true" not in outcome.output
    assert snapshot(".") == before


def test_a_prediction_that_was_edited_is_the_users(predict):
    assert predict("input=data/images", "output=out").status == 0
    Image.new("L", (64, 48), 1).save("out/masks/2.png")
    before = snapshot("out")
    assert "out/masks/2.png" in predict("input=data/images", "output=out", "overwrite=true").output
    assert snapshot("out") == before


def test_a_users_overlays_block_only_a_command_that_writes_overlays(predict, album):
    Path("out/overlays").mkdir(parents=True)
    album.image().save("out/overlays/mine.jpg")
    words = "input=data/images", "output=out", "overwrite=true"
    assert "never replaced" in predict(*words).output
    assert predict(*words, "overlays=false").status == 0
    assert Path("out/overlays/mine.jpg").exists()


def test_check_says_which_masks_are_predictions(predict, album):
    assert predict("input=data/images", "output=out").status == 0
    for name in ("1.png", "2.png"):
        shutil.copy(f"out/masks/{name}", f"data/masks/{name}")
    (finding,) = seglab.check(*album.as_pairs()).findings
    assert finding.kind == "mask is a prediction"
    assert sorted(Path(fault.file).name for fault in finding.faults) == ["1.png", "2.png"]


def test_a_folder_holds_the_results_of_one_prediction(predict):
    assert predict("input=data/images/0.png", "output=out").status == 0
    assert predict("input=data/images/1.png", "output=out").status == 0
    assert (
        "overwrite=true" in predict("input=data/images/2.png", "output=out", "tta.flip=true").output
    )
    Path("out/notes.txt").write_text("mine")
    assert (
        predict("input=data/images/2.png", "output=out", "overwrite=true", "overlays=false").status
        == 0
    )
    assert sorted(map(str, Path("out").rglob("[!.]*"))) == [
        "out/areas.csv",
        "out/masks",
        "out/masks/2.png",
        "out/notes.txt",
    ]


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        (["preview", "output=data/images/3.png"], None),
        (["preview", "output=data/images/new.png"], None),
        (["preview"], "preview.png"),
        (["check", "output=."], "report.html"),
        (["check", "output=."], "split.csv"),
        (["check", "output=data/masks"], None),
        (["train", "output_dir=data/images"], None),
        (["train", "-m", "seed=0,1", "output_dir=data/masks"], None),
        (["train", "output_dir=.", "name=mine"], "mine/run.json"),
    ],
)
def test_other_commands_leave_a_users_files_alone(seglab_cli, album, command, mine):
    data = album.pairs(range(5))
    if mine:
        Path(mine).parent.mkdir(exist_ok=True)
        Path(mine).write_text("mine")
    before = snapshot(".")
    outcome = seglab_cli(*command, *data, "model.pretrained=false", "steps=1")
    assert outcome.status == 1 and "Traceback" not in outcome.output
    assert {file: x for file, x in snapshot(".").items() if file.name != ".lock"} == before


def test_a_command_replaces_its_own_files(seglab_cli, album):
    data = album.pairs(range(5))
    for command in (["preview", "count=1"], ["preview", "count=2"], ["check"], ["check"]):
        assert seglab_cli(*command, *data).status == 0


def test_a_report_leaves_a_users_table_alone(seglab_cli):
    Path("runs/a").mkdir(parents=True)
    Path("runs/a/config.yaml").write_text("seed: 0")
    Path("runs/report.csv").write_text("mine")
    assert "never replaced" in seglab_cli("report", "runs").output
    assert Path("runs/report.csv").read_text() == "mine"


def test_nothing_is_written_into_another_runs_folder(seglab_cli, predict, album):
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"attempts": []}))
    model, data = f"checkpoint={predict.checkpoint}", album.as_pairs()
    for command in (
        ["evaluate", model, "output=run", "overwrite=true"],
        ["evaluate", model, "output=run/scores"],
        ["predict", model, "input=data/images", "output_dir=run"],
        ["export", model, "output=run/model.onnx"],
        ["check", *data, "output=run"],
        ["train", *data, "output_dir=run", "model.pretrained=false", "steps=1"],
    ):
        assert seglab_cli(*command).status == 1, command
        assert list(Path("run").iterdir()) == [Path("run/run.json")]
    Path("run/checkpoints").mkdir()
    shutil.copy(predict.checkpoint, "run/checkpoints/best.ckpt")
    assert seglab_cli("evaluate", "checkpoint=run", "output=run").status == 1
    assert seglab_cli("evaluate", "checkpoint=run", "output=run/scores").status == 0


def test_a_saved_mask_replaces_only_an_earlier_one(predict, album):
    result = seglab.load(predict.checkpoint)("data/images/0.png")
    for _ in range(2):
        result.save("mask.png")
    np.testing.assert_array_equal(Image.open("mask.png"), result.mask)
    with pytest.raises(ConfigError, match="never replaced"):
        result.save("data/masks/0.png")


def test_a_full_disk_leaves_the_earlier_file_whole_and_seglabs(tmp_path):
    OutputFolder(tmp_path).write("report.txt", b"earlier")
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SeglabError, match="Free some space"):
            OutputFolder(tmp_path).write("report.txt", bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_bytes() for file in tmp_path.glob("[!.]*")] == [b"earlier"]
    assert len(snapshot(tmp_path)) == 2
    assert OutputFolder(tmp_path).write("report.txt", b"later").read_bytes() == b"later"
