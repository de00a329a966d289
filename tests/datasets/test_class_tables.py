"""Tables as Kaggle, Roboflow and pandas write them, and the advice that reads them."""

import json
import random
import re
import shlex
import tracemalloc

import pytest

from seglab.core.errors import DataError
from seglab.core.formatting import dataset_override
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.formats import detect_format
from seglab.inspection.advice import with_advice

ONE = ["rust", "scab", "leaf spot"] * 2
SEVERAL = [["rust"], ["scab"], ["rust", "scab"], ["mite", "scab"], ["mite"], []]
NAMES = ("rust", "scab", "mite")


def flags(classes, names=NAMES, words="01", mark=","):
    return mark.join(words[name in classes] for name in names)


def one_hot(label, **options):
    return flags([label], ONE[:3], **options)


@pytest.fixture
def table(tmp_path, save):
    """Six images, and a table of a header and `row(number, its labels)`."""

    def write(header, row, labels=ONE, files="{}.jpg", name="train.csv", **options):
        for number in range(len(labels)):
            save(files.format(number), b"")
        lines = [header, *(row(number, label) for number, label in enumerate(labels))]
        save(name, "\n".join(lines).encode())
        return ClassificationData(root=tmp_path, **{"train": name, **options})

    return write


@pytest.fixture
def advised(tmp_path, configured):
    """The dataset that the `Start from:` line leads to, and that line."""

    def follow(through_hydra=True):
        words = ["dataset=classification", f"dataset.root={tmp_path}"]
        message = refusal(ClassificationData(root=tmp_path))
        (line,) = re.findall(r"^Start from: (.*)$", message, re.MULTILINE)
        if not through_hydra:  # Composing a config takes most of a test's time.
            given = ClassificationData(root=tmp_path)
            return detect_format(given).candidate.dataset(given), line
        return configured(*words, *shlex.split(line)), line

    return follow


def refusal(dataset):
    """The reader's error, followed by the advice of format detection."""
    with pytest.raises(DataError) as error:
        dataset.open("train")
    return str(with_advice(error.value, dataset))


def read(dataset, split="train"):
    source = dataset.open(split)
    assert all(source.files(index)[0].is_file() for index in range(len(source)))
    assert [source.id(i)[-1] for i in range(len(source))] == list("012345")[: len(source)]
    labels, names = map(source.label, range(len(source))), source.labels.names
    return [sorted(names[n] for n in x) if isinstance(x, tuple) else names[x] for x in labels]


@pytest.mark.parametrize(
    ("header", "row", "files"),
    [
        ("image_id,label", "{0}.jpg,{1}", "train_images/{}.jpg"),
        ("image_id,label", "{0}.jpg,{1}", "raw/jpeg/{}.jpg"),
        ("id_code,diagnosis", "p{0},{1}", "train_images/p{}.png"),
        ("Leaves;\nStudyUID;kind", "1.2.{0};{1}", "images/1.2.{}.png"),
        ("sample,kind", "p{0},{1}", "p{}.JPG"),
        ("", "p{0},{1}", "p{}.jpg"),
        ("", "p{0} {1}", "p{}.jpg"),
        ("label,id", "{1},{0}", "train/{}.png"),
        (",filename,kind", "{0},{0}.jpg,{1}", "{}.jpg"),
        (",Unnamed: 0,id,kind", "{2},{2},{0},{1}", "{}.jpg"),
        ("id,image_id,label", "{2},{0},{1}", "{}.jpg"),
        (",sample,label", "{2},{0},{1}", "{}.jpg"),
        (",kind", "{0},{1}", "{}.jpg"),
        (",kind", "p{0},{1}", "p{}.jpg"),
        ('"file","kind"', '"{2}","{0}.jpg","{1}"', "{}.jpg"),
        ("file,width,label,site", "{0}.jpg,640,{1},s{0}", "{}.jpg"),
        ("file,kind,notes", "{0}.jpg,{1},", "{}.jpg"),
        ("file,notes,label", '{0}.jpg,"see\n\n# 9.jpg, too",{1}', "{}.jpg"),
        ('file;"size\n(pixels)";label', "{0}.jpg;640;{1}", "{}.jpg"),
        ('"file","kind","split"', '"{2}","{0}.jpg","{1}","train"', "{}.jpg"),
    ],
)
def test_a_column_of_classes_is_read(table, header, row, files):
    assert read(table(header, lambda n, x: row.format(n, x, 5 - n), files=files)) == ONE


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename, rust, scab, leaf spot", lambda n, x: f"{n}.jpg, {one_hot(x, mark=', ')}"),
        ("file,rust,scab,leaf spot\n(name),a,b,c", lambda n, x: f"{n}.jpg,{one_hot(x)}"),
        ("id;rust;scab;leaf spot", lambda n, x: f"{n};{one_hot(x, words=('', 'x'), mark=';')}"),
        ("Leaf images,,,\nsample,rust,scab,leaf spot", lambda n, x: f"{n}.jpg,{one_hot(x)}"),
        ("id,rust,scab,leaf spot", lambda n, x: f"{n},{one_hot(x, words=('-1', '1'))}"),
        (
            ",file,label_rust,label_scab,label_leaf spot",
            lambda n, x: f"{n},{n}.jpg,{one_hot(x, words=('False', 'True'))}",
        ),
    ],
)
def test_one_hot_columns_are_classes_in_their_order(table, header, row):
    dataset = table(header, row)
    assert (read(dataset), dataset.labels().names) == (ONE, tuple(ONE[:3]))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,labels", lambda n, x: f"{n}.jpg,{' '.join(x)}"),
        ("image_name,tags", lambda n, x: f"{n},{'|'.join(x)}"),
        ("image,labels", lambda n, x: f"{n}.jpg,{'; '.join(x)}"),
        ("image,labels", lambda n, x: f'{n}.jpg,"{", ".join(x)}"'),
        ("image,labels", lambda n, x: f"{n}.jpg,{','.join(x)}"),
        ("", lambda n, x: f"{n}.jpg,{','.join(x)}"),
        (",image,labels", lambda n, x: f'{n},{n}.jpg,"{x}"'),
        ("image,label", lambda n, x: "\n".join(f"{n}.jpg,{name}" for name in x or [""])),
        ("filename, rust, scab, mite", lambda n, x: f"{n}.jpg, {flags(x, mark=', ')}"),
        ("sample rust scab mite", lambda n, x: f"{n}.jpg {flags(x, mark=' ')}"),
    ],
)
def test_several_classes_are_never_read_as_one_and_the_advice_reads_them(
    table, advised, header, row
):
    table(header, row, SEVERAL)
    dataset, line = advised(through_hydra=False)
    assert "dataset.multi_label=true" in line and dataset.task == "multi_label"
    assert read(dataset) == SEVERAL


def test_several_columns_of_names_are_read_once_they_are_named(table):
    header, row = "image,label1,label2", lambda n, x: f"{n}.jpg,{','.join([*x, '', ''][:2])}"
    assert "dataset.label_column=[FIRST,SECOND]" in refusal(table(header, row, SEVERAL))
    columns = ("label1", "label2")
    assert read(table(header, row, SEVERAL, label_column=columns, multi_label=True)) == SEVERAL


@pytest.mark.parametrize(
    "row",
    [
        lambda n, x: f"{n}.jpg,{' '.join(str(NAMES.index(name)) for name in x)}",
        lambda n, x: f'{n}.jpg,"{[NAMES.index(name) for name in x]}"',
        lambda n, x: f'{n}.jpg,"[{flags(x, mark=", ")}]"',
        lambda n, x: f"{n}.jpg {flags(x, mark=' ')}",
        lambda n, x: f"{n}.jpg,{flags(x)}",
    ],
)
def test_several_class_numbers_or_untitled_flags(table, row):
    assert read(table("", row, SEVERAL, multi_label=True, classes=NAMES)) == SEVERAL
    assert table("", row, SEVERAL, multi_label=True).labels().num_classes == 3


def test_names_with_spaces_stay_whole_beside_another_separator(table):
    labels = [["leaf spot"], ["leaf spot", "rust"], ["red mite", "rust"], ["grade 1"]]
    for row in (
        lambda n, x: f"{n}.jpg,{'|'.join(x)}",
        lambda n, x: "\n".join(f"{n}.jpg,{name}" for name in x),
    ):
        assert read(table("image,label", row, labels, multi_label=True)) == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "hot dog", "red fox", "fox"],
        ["corn rust", "corn ok", "bean rust", "bean ok", "pea rust", "pea ok"],
        ["grade 1", "grade 2", "grade 3"],
        ["tench, Tinca tinca", "crane, bird", "crane"],
    ],
)
def test_names_of_several_words_are_one_class(table, labels):
    assert read(table("image,label", lambda n, x: f'{n}.jpg,"{x}"', labels)) == labels


def test_combinations_may_be_declared_classes(table):
    labels, row = ["rust", "scab", "rust scab"], "{}.jpg,{}".format
    with pytest.raises(DataError, match=r"'rust scab' look like several(.|\n)*multi_label=false"):
        table("image,label", row, labels).labels()
    assert read(table("image,label", row, labels, multi_label=False)) == labels


def test_a_roboflow_export_needs_only_the_advice(table, advised):
    for split in ("train", "valid", "test"):
        names = NAMES if split == "train" else NAMES[::-1]
        table(
            f"filename, {', '.join(names)}",
            lambda n, x, names=names: f"a_jpg.rf.{n}.jpg, {flags(x, names, mark=', ')}",
            SEVERAL,
            f"{split}/a_jpg.rf.{{}}.jpg",
            f"{split}/_classes.csv",
        )
    dataset, _ = advised()
    assert [read(dataset, split) for split in ("train", "val", "test")] == [SEVERAL] * 3


def test_a_competition_is_read_without_its_unlabelled_test_set(table, advised):
    table("id,label", "{},{}".format, files="train/{}.png", name="trainLabels.csv")
    table("id,label", "{},{}".format, files="test/{}.png", name="sampleSubmission.csv")
    table("id,label", "{},rust".format, files="test/{}.png", name="test.csv")
    dataset, line = advised()
    assert (line, read(dataset)) == ("dataset.train=trainLabels.csv", ONE)
    assert dataset.open("train").name(0) == "train/0.png"


def test_folders_that_a_table_cuts_across_are_no_classes(table, advised, tmp_path):
    table("image_id,dx,age", "{0},{1},{0}.5".format, ONE, "images_part_1/{}.jpg", "metadata.csv")
    (tmp_path / "images_part_2").mkdir()
    (tmp_path / "images_part_1/4.jpg").rename(tmp_path / "images_part_2/4.jpg")
    assert read(advised(through_hydra=False)[0]) == ONE


def test_class_folders_beside_a_table_stay_classes(table, save):
    save("dog/5.jpg")
    dataset = table("file,site", "cat/{}.jpg,{}".format, files="cat/{}.jpg", train=None)
    assert dataset.labels().names == ("cat", "dog")


def test_numbers_from_one_get_no_empty_class(table, advised):
    table("file,class", "{}.jpg,{}".format, list("123123"))
    dataset, _ = advised()
    assert (dataset.labels().names, read(dataset)) == (("1", "2", "3"), list("123123"))


@pytest.mark.parametrize(
    ("header", "row", "column", "fix"),
    [
        ("file,kind,site", "{0}.jpg,{1},s{2}", "kind", "dataset.label_column=kind"),
        ("", "{0}.jpg  {2}  {1}", "3", "dataset.label_column"),
        ("", "{0}.jpg {2} {1}", "3", "dataset.label_column"),
    ],
)
def test_rival_columns_are_offered_and_none_is_guessed(table, header, row, column, fix):
    labels, rows = list("abcabc"), lambda n, x: row.format(n, x, n % 2)
    for train in ("train.csv", None):
        message = refusal(table(header, rows, labels, train=train))
        assert fix in message and "Start from" not in message
    assert read(table(header, rows, labels, label_column=column)) == labels


def test_rows_that_lack_the_named_column_are_faults_of_their_lines(table):
    dataset = table("", lambda n, x: f"{n}.jpg,640" + f",{x}" * (n < 2), label_column="3")
    with pytest.raises(DataError, match=r"train\.csv, line \d"):
        dataset.open("train")


def test_no_advice_leaves_out_a_column_that_may_be_a_class(table):
    def rows(number, classes):
        return f"{number}.jpg,{flags(classes)},{[0, 1, 0.5][number % 3]}"

    message = refusal(table("file,rust,scab,mite,rot", rows, SEVERAL))
    assert "several columns" in message and "Start from" not in message


def test_rival_columns_with_empty_cells_are_not_advised_as_several_labels(table):
    message = refusal(table("", lambda n, x: f"{n}.jpg,{x},{'site' * (n % 2)}", train=None))
    assert "several columns" in message and "Start from" not in message


def test_a_table_of_captions_is_not_advised(table):
    captions = [f"image number {number}" for number in range(30)]
    message = refusal(table("file,text", "{}.jpg,{}".format, captions, train=None))
    assert "these are not classes" in message and "Start from" not in message


def test_the_user_chooses_between_two_tables(table):
    table("file,label", "{}.jpg,{}".format, name="a.csv")
    message = refusal(table("file,label", "{}.jpg,{}".format, name="b.csv", train=None))
    assert "dataset.train=a.csv\n  dataset.train=b.csv" in message and "Start from" not in message


def test_a_class_that_sounds_like_a_title_does_not_make_its_row_the_header(table):
    labels = ["drawing", "photo", "video"] * 2
    assert read(table("", "p{},{}".format, labels, files="p{}.jpg")) == labels


def test_a_column_with_a_likely_title_is_advised(table, advised):
    table("file,site,Final Diagnosis", lambda n, x: f"{n}.jpg,s{n % 2},{x}")
    assert read(advised(through_hydra=False)[0]) == ONE


def test_label_column_names_any_column_or_several(table):
    def rows(number, label):
        return f"{number}.jpg,{label},{number % 2},{int(number > 2)},1"

    header = "file,Scene,wet,dark,label"
    assert read(table(header, rows, label_column="scene")) == ONE
    both = table(header, rows, label_column=("wet", "dark"), multi_label=True)
    assert read(both) == [[], ["wet"], [], ["dark", "wet"], ["dark"], ["dark", "wet"]]
    with pytest.raises(DataError, match=r"has no column 'drak'\. Did you mean 'dark'"):
        table(header, rows, label_column="drak").labels()


@pytest.mark.parametrize(
    ("cells", "message"),
    [("1,,0", "has '' for the class scab"), ("-1,0,1", "has '-1'"), ("1,0,0,1", "has 5 cells")],
)
def test_an_unknown_flag_is_a_fault_of_its_line(table, cells, message):
    def rows(number, classes):
        return f"{number}.jpg,{cells if number == 2 else flags(classes)}"

    with pytest.raises(DataError, match=f"line 4: {message}"):
        table("file,rust,scab,mite", rows, SEVERAL, multi_label=True).open("train")


def test_a_table_of_flags_must_have_every_class(table):
    table("file,rust,scab", lambda n, x: f"{n}.jpg,{flags(x, NAMES[:2])}", SEVERAL, name="val.csv")
    rows, options = lambda n, x: f"{n}.jpg,{flags(x)}", {"multi_label": True, "val": "val.csv"}
    with pytest.raises(DataError, match=r"val\.csv has no column for the class 'mite'"):
        table("file,rust,scab,mite", rows, SEVERAL, **options).open("val")


def test_another_image_of_the_same_name_is_never_used_instead(table, save, tmp_path):
    save("test/5.jpg"), save("small/0.jpg")
    dataset = table("id,label", "{},{}".format, files="large/{}.jpg")
    (tmp_path / "large/5.jpg").unlink()
    rival, missing = dataset.scan("train")[1]
    assert "large/0.jpg or small/0.jpg" in rival.detail and "dataset.images" in rival.fix
    assert missing.file.endswith("5")
    assert read(table("id,label", "{},{}".format, files="large/{}.jpg", images="large")) == ONE


def test_advice_stays_text_in_the_shell_and_in_the_config(configured):
    rng = random.Random(0)
    pieces = [*"a1 ,'\"\\$[]é=", "${oc.env:HOME}", "null", "07"]
    names = tuple("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(60))
    words = shlex.split(shlex.quote(dataset_override("label_column", names)))
    assert configured("dataset=classification", *words).label_column == names


def test_whole_paths_of_another_machine(table):
    row = "/data/upload/1/{}.jpg,{}".format
    assert len(table("image,choice", row, files="images/{}.jpg").open("train")) == 6


@pytest.mark.parametrize("labels", [ONE, SEVERAL])
def test_a_json_lines_file_in_each_split_needs_only_the_advice(table, advised, labels):
    def row(number, label):
        notes = {"note": 'a, "b"\nc', "size": None} if number % 2 else {}
        return json.dumps({"label": label, **notes, "file_name": f"{number}.png"})

    for split in ("train", "validation"):
        table("", row, labels, f"{split}/{{}}.png", f"{split}/metadata.jsonl")
    dataset, _ = advised(through_hydra=False)
    assert [read(dataset, split) for split in dataset.splits()] == [labels] * 2
    assert dataset.open("val").name(0) == "validation/0.png"


def test_a_faulty_json_line_is_named(table):
    with pytest.raises(DataError, match=r"train\.jsonl, line 2: this is not one JSON object"):
        table("", '{{"file": "{}.jpg", "label": {}}}'.format, name="train.jsonl").labels()
    with pytest.raises(DataError, match="lists no labelled images"):
        table("", None, [], name="train.jsonl").labels()


def test_a_long_list_takes_little_memory_for_each_row(tmp_path, save):
    rows = 10_000
    for number in range(rows):
        (tmp_path / f"{number}.jpg").touch()
    save("train.txt", "".join(f"{n}.jpg {n % 3}\n" for n in range(rows)).encode())
    dataset = ClassificationData(root=tmp_path, train="train.txt")
    dataset.open("train")  # This fills the caches of imports and regular expressions.
    tracemalloc.start()
    try:
        assert len(dataset.open("train")) == rows
        assert tracemalloc.get_traced_memory()[1] / rows < 260
    finally:
        tracemalloc.stop()
