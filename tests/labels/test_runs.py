"""A model of each format is trained, then opened without trust to score and to predict."""

import json
from pathlib import Path

import pytest


@pytest.mark.parametrize("tool", ["coco", "labelme", "yolo", "rle", "layers"])
def test_checkpoints_need_no_trust(export, seglab_cli, tool):
    getattr(export, tool)()
    data = f"dataset={tool}", f"dataset.root={export.root}", "transforms.size=[32,32]"
    small = "model.encoder=test_resnet", "model.pretrained=false", "hardware.num_workers=0"
    run = "steps=1", "batch_size=2", "hardware=cpu", "logger=csv", "output_dir=runs", "name=a"
    picture = next(export.root.rglob("0.png"))
    for command in (
        ("train", *data, *small, *run),
        ("evaluate", "checkpoint=runs/a", "output=scores", "hardware.num_workers=0"),
        ("predict", "checkpoint=runs/a", f"input={picture}", "output=found"),
    ):
        outcome = seglab_cli(*command)
        assert outcome.status == 0, outcome.output
    trained, scored = (
        json.loads(Path(f, "metrics.json").read_text()) for f in ("runs/a", "scores")
    )
    assert scored["miou"] == pytest.approx(trained["miou"])
    assert Path("found/masks/0.png").is_file()
