"""The notebooks run in a real kernel, as shipped and on other data."""

import copy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
DATA_LINE = 'DATA = ["dataset=demo"]'


@pytest.mark.parametrize("name", ["inspect_dataset", "explore_augmentations"])
def test_a_notebook_runs_as_shipped_and_with_one_line_changed(name, folder, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    shipped = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in shipped)

    folder.fill(folder.discs(0, 1, 2), train=4)
    own = folder.overrides("dataset.classes=[soil,crop,weed]", "transforms.size=[32,32]")
    changed = copy.deepcopy(shipped)
    changed[0].source = changed[0].source.replace(DATA_LINE, f"DATA = {own!r}")
    assert changed[0].source != shipped[0].source
    notebook.cells = shipped + changed
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    for cell in shipped[1:] + changed[1:]:
        errors = [output.text for output in cell.outputs if output.get("name") == "stderr"]
        # Without ipywidgets, any library that imports tqdm says this once.
        assert not [text for text in errors if "IProgress not found" not in text]
        shown = cell.outputs[-1].data
        if "preview(" in cell.source:
            assert "image/png" in shown
        elif cell.source.endswith(("report", "data", "labels")):
            assert "text/html" in shown
            assert ("weed" in shown["text/html"]) == any(cell is other for other in changed)
