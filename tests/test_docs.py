"""The manual stays true: its links lead somewhere, and its commands take their overrides."""

import re
import shlex
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
COMMAND = re.compile(r"^(?:seglab (train|check|preview)|python train\.py)\b(.*)$", re.MULTILINE)


def commands():
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for name, rest in COMMAND.findall(text):
            arguments = shlex.split(rest, comments=True)
            if "${DATA[@]}" not in arguments:
                yield pytest.param(
                    name or "train", arguments, id=f"{page.stem}:{rest.strip()[:50]}"
                )


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(("command", "arguments"), list(commands()))
def test_commands_compose(seglab_cli, command, arguments):
    arguments = [REPOSITORY / word if word.startswith("examples/") else word for word in arguments]
    outcome = seglab_cli(command, *arguments, "--help")
    assert outcome.status == 0, outcome.output
