"""The report as text, JSON and a page, and the command that writes them."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import seglab

MARKUP = "<img src=x onerror=alert(1)> [red] & $a^$"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def awkward(folder):
    """A report whose class names and file names look like markup."""
    folder.fill(folder.bands(0, 1, 2))
    folder.add(f"val/{MARKUP}\x1b[2J", folder.bands(0, 9)[:20], folder.image(20))
    return folder.check(classes=("sky", MARKUP, "</table><script>"))


def test_names_stay_text_in_the_page_and_in_jupyter(awkward, tmp_path):
    for source in (awkward.write(tmp_path).read_text("utf-8"), awkward._repr_html_()):
        page = Page(source)
        assert f"val/{MARKUP}" in page.text and "</table><script>" in page.text
        assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)


def test_names_stay_text_in_the_terminal(awkward):
    assert f"{MARKUP}\\x1b[2J.png" in repr(awkward)
    assert "\x1b" not in repr(awkward)


def test_the_page_needs_no_other_file(awkward, tmp_path):
    tags = Page(awkward.write(tmp_path).read_text("utf-8")).tags
    addresses = [a[key] for _, a in tags for key in ("src", "href") if key in a]
    assert addresses and all(address.startswith("data:image/") for address in addresses)
    assert {"svg", "circle", "table"} <= {tag for tag, _ in tags}


def test_a_thumbnail_shows_where_a_single_stray_pixel_is(folder):
    folder.fill(folder.bands(0, 1, 2))
    mask = np.zeros((768, 768), np.uint8)
    mask[601, 203] = 9
    folder.add("train/large", mask, np.zeros((768, 768, 3), np.uint8))
    (thumbnail,) = folder.check(classes=3).errors[0].thumbnails
    image = np.array(Image.open(io.BytesIO(base64.b64decode(thumbnail.uri.partition(",")[2]))))
    rows, columns = np.nonzero((image[:, -192:] > (200, -1, 200)).all(axis=2))
    assert (rows.mean(), columns.mean()) == pytest.approx((601 / 4, 203 / 4), abs=1.5)


def test_the_command_exits_with_1_and_its_files_list_every_fault(folder, seglab_cli, tmp_path):
    folder.fill(folder.bands(0, 1, 2, 7), train=20)
    outcome = seglab_cli("check", *folder.overrides("dataset.classes=3", "output=found"))
    assert outcome.status == 1
    assert "unknown label (22)" in outcome.output and "and 14 more" in outcome.output
    assert "Traceback" not in outcome.output

    report = json.loads((tmp_path / "found/report.json").read_text())
    files = [entry["file"] for entry in report["findings"][0]["files"]]
    assert not report["ok"]
    assert sorted(files) == sorted(map(str, folder.root.glob("masks/*/*")))
    text = (tmp_path / "found/report.txt").read_text("utf-8")
    assert all(file in text for file in files)


def test_the_command_takes_a_training_command_as_it_is(seglab_cli, tiny_demo, tmp_path):
    outcome = seglab_cli("check", *tiny_demo, "model=fpn", "steps=5")
    assert outcome.status == 0
    assert "0 errors" in outcome.output
    assert len(list(tmp_path.glob("outputs/check-*/report.*"))) == 3


def test_the_suggested_weights_are_an_override_that_composes(folder):
    folder.fill(folder.bands(0, 0, 0, 1))
    line = next(line for line in repr(folder.check(classes=2)).splitlines() if "loss." in line)
    weights = seglab.compose(line.split("'")[1]).loss.class_weights
    assert weights[1] / weights[0] == pytest.approx(3**0.5, rel=0.01)
