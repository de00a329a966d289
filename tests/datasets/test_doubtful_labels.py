import pytest

from seglab.core.errors import DataError
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.common.class_files import read_colour_table


@pytest.fixture
def listed(tmp_path, save):
    def make(labels, name="train.csv", **options):
        for number in range(len(labels)):
            save(f"{number}.jpg", b"")
        save(name, "\n".join(f"{n}.jpg,{label}" for n, label in enumerate(labels)).encode())
        return ClassificationData(root=tmp_path, train="train.csv", val_fraction=0, **options)

    return make


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("cat dog Cat cat", "differs from the class 'cat'"),
        ("cat dog cat. cat", "differs from the class 'cat'"),
        ("a_b dog A-b a_b", "differs from the class 'a_b'"),
        *((f"cat dog {gap}", "missing value") for gap in ("NA", "nan", "NULL", "-1", "?", "#N/A")),
        ("0 1 NaN", "missing value"),
        ("1 1 -1", "missing value"),
        ("0 1 999999", "far above"),
        ("0 1 255", "far above"),
        ("0 1 20000000", "far above"),
        ("0 1 2E+00", "spreadsheet"),
        ("cat dog 1-Mar", "spreadsheet"),
    ],
)
def test_a_doubtful_label_names_its_line_and_may_be_declared_a_class(listed, labels, cause):
    labels = labels.split()
    with pytest.raises(DataError, match=rf"train\.csv, line 3: .*{cause}") as error:
        listed(labels).open("train")
    assert [fault.kind for fault in error.value.faults] == ["doubtful label"]
    classes = tuple(sorted(set(labels)))
    source = listed(labels, classes=classes).open("train")
    assert [classes[number] for number in source.classes] == labels


def test_a_label_with_a_line_break_is_not_a_new_class(listed):
    with pytest.raises(DataError, match=r"(?s)line 3: .* contains a line break"):
        listed(["cat", "dog", '"cat\nunsure"']).open("train")


def test_a_column_that_a_spreadsheet_rewrote_is_refused(listed):
    with pytest.raises(DataError, match=r"line 1: '0E\+00' looks rewritten"):
        listed(["0E+00", "1E+00"]).labels()


def test_numbers_that_are_names_mean_the_same_in_a_list_that_lacks_some(
    listed, configured, tmp_path
):
    listed(["-1", "0", "1"]), listed(["0", "1"], name="val.csv")
    lists = "dataset.train=train.csv", "dataset.val=val.csv", "dataset.classes=[-1,0,1]"
    dataset = configured("dataset=classification", f"dataset.root={tmp_path}", *lists)
    assert dataset.open("val").classes.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("labels", "count"), [("0 2 40", 41), ("0 217 482 491", 492), ("none mild A- A+ A", 5)]
)
def test_sparse_numbers_and_similar_names_raise_no_doubt(listed, labels, count):
    assert listed(labels.split()).open("train").labels.num_classes == count


def test_a_checkpoints_classes_raise_no_doubt(listed):
    trained = ClassificationData(classes=("Cat", "NA", "cat")).labels()
    assert listed(["cat", "Cat", "NA"]).open("train", trained).classes.tolist() == [2, 0, 1]


def test_one_file_under_two_labels_names_both_lines(listed, save):
    dataset = listed(["cat", "dog"])
    save("train.csv", b"0.jpg,cat\n1.jpg,dog\n1.jpg,dog\n./0.jpg,dog")
    source, (fault,) = dataset.scan("train")
    assert fault.file.endswith("line 4") and fault.detail.endswith("line 1")
    assert [source.id(index) for index in range(len(source))] == ["1", "1"]


@pytest.mark.parametrize("name", ["cat/1.jpg", "cat/.keep", "nan/1.jpg"])
def test_a_doubtful_class_folder_is_named_and_may_be_declared_a_class(tmp_path, save, name):
    save("Cat/1.jpg"), save("dog/1.jpg"), save(name, b"")
    folder = name.split("/")[0]
    (fault,) = ClassificationData(root=tmp_path, val_fraction=0).scan("train")[1]
    assert (fault.kind, fault.file) == ("doubtful label", str(tmp_path / folder))
    assert not ClassificationData(root=tmp_path, classes=("Cat", "dog", folder)).scan("train")[1]


@pytest.mark.parametrize("name", ["lost+found", "System Volume Information", "#recycle"])
@pytest.mark.parametrize("mode", [0o700, 0])
def test_a_system_folder_is_named_and_may_be_left_out(tmp_path, save, name, mode):
    save("cat/1.jpg"), save("zebra/1.jpg")
    (tmp_path / name).mkdir(mode)
    with pytest.raises(DataError, match=r"is a system folder.*\n.*dataset\.classes=2"):
        ClassificationData(root=tmp_path, val_fraction=0).open("train")
    source = ClassificationData(root=tmp_path, val_fraction=0, classes=2).open("train")
    assert (source.labels.names, source.classes.tolist()) == (("cat", "zebra"), [0, 1])
    (tmp_path / name).rmdir()


@pytest.mark.parametrize(
    "rows",
    [
        "sky,300,0,0\nroad,1,2,3",
        "sky,10,20\nroad,1,2,3",
        "sky; cloud,10,20,200\nroad,1,2,3",
        "sky,1O,2O,5\nroad,1,2,3",
        "10 20 -1 sky\n1 2 3 road",
        "sky,#0A14C\nroad,#804001",
        "sky,0A14C\nroad,80400A",
        "background,0\nroad,80400A",
        "sky (10, 20)\nroad (1, 2, 3)",
    ],
)
def test_a_faulty_first_colour_is_no_title(save, rows):
    with pytest.raises(DataError, match=r"table\.csv, line 2: .* is not one colour"):
        read_colour_table(save("table.csv", f"My colours\n{rows}".encode()))


@pytest.mark.parametrize("title", ["Table 1", "Colours, 2024 edition", "Colours,,,", "# 1 2 sets"])
def test_a_title_above_colours_is_still_passed_over(save, title):
    table = save("table.csv", f"{title}\nroad,1,2,3".encode())
    assert read_colour_table(table) == [("road", (1, 2, 3))]
