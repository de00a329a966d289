"""The notebooks show images as they are saved, and run in a real kernel on other data."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
DATA_LINE = 'DATA = ["dataset=demo"]'


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_small_images_and_no_paths(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/jpeg" in out.get("data", {}) for cell in cells for out in cell.outputs)
    assert path.stat().st_size < 500_000
    assert not re.search(r"[ \">]/(tmp|home|root|Users)/", path.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_the_notebooks_run_on_other_data(folder, tmp_path):
    """In one kernel, which takes longer to import torch than they take to run."""
    folder.fill(folder.discs(0, 1, 2), train=4)
    own = folder.overrides("dataset.classes=[soil,crop,weed]", "transforms.size=[32,32]")
    own += ["auto=false", "batch_size=2", "model=pyramid", "model.pretrained=false"]
    notebook = nbformat.v4.new_notebook()
    for first, *rest in map(code_cells, NOTEBOOKS):
        assert DATA_LINE in first.source
        first.source = first.source.replace(DATA_LINE, f"DATA = {own!r}") + "\nSTEPS = 1"
        notebook.cells += [first, *rest]
    for cell in notebook.cells:
        cell.source = cell.source.replace("none,default,randaug", "default,randaug")
        cell.source = cell.source.replace("seed=0,1", "seed=0")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    for cell in notebook.cells:
        assert not [output.text for output in cell.outputs if output.get("name") == "stderr"]
        shown = cell.outputs[-1].get("data", {}) if cell.outputs else {}
        if any(call in cell.source for call in ("preview(", "plot(", "model(", ")[0]")):
            assert "image/png" in shown
        elif "explore(" in cell.source:
            assert "image/jpeg" in shown and "weed" in shown["text/html"]
        elif "seglab.sweep(" in cell.source:
            assert "randaug" in shown["text/html"]
        elif cell.source.endswith(("report", "data", "labels", "run")):
            assert "weed" in shown["text/html"]
