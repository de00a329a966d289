import nbclient
import nbformat


def test_the_sweep_notebook_shows_a_table_and_a_plot(repository, tmp_path):
    notebook = nbformat.read(repository / "notebooks" / "sweep.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    table, plot = (cell.outputs[-1].data for cell in notebook.cells[-2:])
    assert "seed noise" in table["text/html"]
    assert "image/png" in plot
