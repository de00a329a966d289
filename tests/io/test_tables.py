import csv
import random

import pytest

from seglab.core.errors import DataError
from seglab.io.tables import SEPARATORS, Table, find_column, has_role


def open_table(path):
    return Table(path, lambda titles: find_column(titles, "image") is not None)


@pytest.mark.parametrize("separator", SEPARATORS)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, separator, quoting, ending):
    rng = random.Random(0)
    pieces = [*'aé ,;|\t"\n', "\n\n", "\n# ", '""']
    rows = [
        ["".join(["a", *rng.choices(pieces, k=rng.randint(0, 5)), "z"]) for _ in range(3)]
        for _ in range(200)
    ]
    titles = ["image", "two\nlines", "notes"]
    with (tmp_path / "table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        options = {"delimiter": separator, "quoting": quoting, "lineterminator": ending}
        csv.writer(file, **options).writerows([["Caption"], titles, *rows])
    table = open_table(tmp_path / "table.csv")
    assert (table.titles, [cells for _, cells in table]) == (titles, rows)


def test_a_row_has_the_number_of_its_first_line(tmp_path):
    (tmp_path / "t.csv").write_text('image,notes\n# a "comment\na,"x\ny"\n\nb,5" wide\nimage,notes')
    assert list(open_table(tmp_path / "t.csv")) == [(3, ["a", "x\ny"]), (6, ["b", '5" wide'])]


@pytest.mark.parametrize("rest", ["b,dog\nc,fox", 'b,"dog"\nc,fox', 'b,"dog\nc,fox'])
def test_an_unclosed_quote_never_swallows_rows(tmp_path, rest):
    (tmp_path / "t.csv").write_text(f'image,label\na,"cat\n{rest}')
    with pytest.raises(DataError, match="line 2: a quote is not closed"):
        list(open_table(tmp_path / "t.csv"))


def test_titles_match_in_any_case_and_punctuation():
    assert all(has_role(title, "image") for title in ("ImageId", "image_id", "FILE NAME"))
    assert has_role("StudyUID", "any id")
    assert not any(has_role(title, "any id") for title in ("valid", "id_0001", "001_img"))
    assert find_column(["id", "rle", "Image"], "image", "id") == 2
