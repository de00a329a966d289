import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
EXAMPLES = REPOSITORY / "examples"

needs_hydra_main = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="Hydra 1.3's own @hydra.main fails on this Python."
)

UNRELATED_APP = """
import sys
import hydra

@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    print("job", config.dataset.name, "torch" in sys.modules, "numpy" in sys.modules)

main()
"""


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@needs_hydra_main
@pytest.mark.slow
def test_a_host_app_sees_each_image_once_an_epoch_with_new_draws(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    output = python(
        EXAMPLES / "host_app" / "app.py",
        "seglab/tiling=on",
        "seglab.dataset.train_samples=8",
        "seglab.dataset.val_samples=2",
        "seglab.dataset.size=[32,64]",
        "seglab.hardware.num_workers=0",
        "devices=2",
        cwd=tmp_path,
    )
    epochs = re.findall(r"epoch \d: (\d+) images, (\d+) different, mean (\S+)", output)
    assert [epoch[:2] for epoch in epochs] == [("8", "8"), ("8", "8")]
    assert epochs[0][2] != epochs[1][2]


@needs_hydra_main
def test_an_unrelated_app_sees_none_of_the_groups_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "conf" / "dataset").mkdir(parents=True)
    (tmp_path / "conf" / "config.yaml").write_text("defaults:\n  - dataset: demo\n")
    (tmp_path / "conf" / "dataset" / "demo.yaml").write_text("name: theirs\n")
    (tmp_path / "app.py").write_text(UNRELATED_APP)
    output = python("app.py", "-m", "dataset=glob(*)", cwd=tmp_path)
    assert re.findall(r"^job .*", output, re.MULTILINE) == ["job theirs False False"]


def test_a_folder_adds_a_dataset_a_transform_and_a_model(seglab_cli, tmp_path, monkeypatch):
    parts = EXAMPLES / "own_parts"
    monkeypatch.setattr(sys, "argv", ["my_parts.py", "scenes"])
    runpy.run_path(str(parts / "my_parts.py"), run_name="__main__")
    chosen = ["dataset=sqlite", "dataset.root=scenes", "transforms=foggy", "model=tiny"]
    outcome = seglab_cli("train", "-cd", parts, *chosen, "optimizer.lr=0.01", "name=own")
    assert outcome.status == 0, outcome.output
    metrics = json.loads((tmp_path / "outputs" / "own" / "metrics.json").read_text())
    assert list(metrics["per_class"]) == ["sky", "ground"]
    assert metrics["miou"] > 0.9


@pytest.mark.slow
def test_the_wheel_trains_in_an_empty_folder(tmp_path, monkeypatch):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=REPOSITORY)
    [wheel] = tmp_path.glob("*.whl")
    python("-m", "zipfile", "-e", wheel, "site", cwd=tmp_path)
    (tmp_path / "empty").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    tiny = ["dataset.train_samples=8", "dataset.val_samples=2", "dataset.size=[32,64]", "steps=1"]
    tiny += ["model=custom", "model._target_=torch.nn.Conv2d", "+model.kernel_size=1"]
    info = python("-m", "seglab", "train", "--info", "searchpath", cwd=tmp_path / "empty")
    assert str(tmp_path / "site" / "seglab" / "conf") in info
    python("-m", "seglab", "train", *tiny, "name=run", cwd=tmp_path / "empty")
    assert (tmp_path / "empty" / "outputs" / "run" / "metrics.json").exists()
