"""Run the notebooks and save them with small outputs: `make notebooks`."""

import base64
import io
import os
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

WIDEST = 800
WIDGET = "application/vnd.jupyter.widget-view+json"
PROGRESS_LINE = re.compile(r"^Training: .*\n", re.MULTILINE)
INLINE_IMAGE = re.compile(r"data:image/\w+;base64,([\w+/=]+)")


def smaller(encoded: str) -> str:
    """An image as a JPEG, both in base64."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    image.thumbnail((WIDEST, 2 * WIDEST))
    image.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def shrink(shown: dict[str, str]) -> None:
    if "image/jpeg" in shown:  # The explorer's page, which is also there as HTML.
        shown["image/png"] = shown.pop("image/jpeg")
        del shown["text/html"]
    if "image/png" in shown:
        shown["image/jpeg"] = smaller(shown.pop("image/png"))
    if "text/html" in shown:
        shown["text/html"] = INLINE_IMAGE.sub(
            lambda found: f"data:image/jpeg;base64,{smaller(found[1])}", shown["text/html"]
        )


def is_still(output: nbformat.NotebookNode) -> bool:
    """Whether an output is worth saving. Widgets need a kernel, and finished bars are blank."""
    shown = output.get("data", {})
    is_blank = output.output_type == "display_data" and shown.get("text/plain") == ""
    return output.get("name") != "stderr" and WIDGET not in shown and not is_blank


def refresh(path: Path, folder: str) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_still, cell.outputs))
            for output in cell.outputs:
                shrink(output.get("data", {}))
                if "text" in output:
                    output.text = PROGRESS_LINE.sub("", output.text)
    path.write_text(nbformat.writes(notebook).replace(f"{folder}/", "") + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SEGLAB_CACHE_DIR"] = f"{scratch}/cache"
        for file in sorted(Path(__file__).parent.glob("*.ipynb")):
            refresh(file, scratch)
