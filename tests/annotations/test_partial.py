"""Strokes and other partial labels, and predictions that come back from a labelling tool."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest

from seglab.core.errors import DataError
from seglab.datasets.coco import Coco
from seglab.datasets.common.annotation_mark import MARK_FIELD, is_unchanged, marked, was_predicted
from seglab.datasets.cvat import Cvat
from seglab.datasets.geojson import GeoJson
from seglab.datasets.label_studio import LabelStudio
from seglab.datasets.labelme import Labelme
from seglab.datasets.layers import Layers
from seglab.datasets.rle import RunLengths
from seglab.datasets.yolo import Yolo

READERS = {
    "coco": Coco,
    "cvat": Cvat,
    "geojson": GeoJson,
    "label_studio": LabelStudio,
    "labelme": Labelme,
    "layers": Layers,
    "rle": RunLengths,
    "yolo": Yolo,
}
EDITORS = ["labelme", "coco", "cvat", "label_studio"]


def box(label, left, top, right, bottom):
    return label, [[left, top], [right, top], [right, bottom], [left, bottom]]


def line(label, y):
    return label, [[5, y], [30, y]]


CAT, STROKES = box("cat", 4, 4, 20, 20), [line("cat", 5), line("background", 25)]


def write(export, tool, scenes, marks=None):
    """Save each scene's (label, points) as the tool would. Two points are a line, one a point."""
    marks = marks or {}
    for n in range(len(scenes)):
        export.image(f"{n}.png", n)
    if tool == "labelme":
        kinds = {1: "point", 2: "line"}
        for n, scene in enumerate(scenes):
            shapes = [{"label": a, "points": p, "shape_type": kinds.get(len(p))} for a, p in scene]
            export.save(f"{n}.json", {"shapes": shapes, **marks.get(n, {})})
    elif tool == "coco":
        names = sorted({label for scene in scenes for label, _ in scene})
        annotations = [
            {"image_id": n, "category_id": names.index(a), "segmentation": [np.ravel(p).tolist()]}
            for n, scene in enumerate(scenes)
            for a, p in scene
        ]
        images = [
            {"id": n, "file_name": f"{n}.png", **marks.get(n, {})} for n in range(len(scenes))
        ]
        categories = [{"id": n, "name": name} for n, name in enumerate(names)]
        export.save(
            "x.json", {"images": images, "annotations": annotations, "categories": categories}
        )
    elif tool == "cvat":
        kinds, text = {1: "points", 2: "polyline"}, ""
        for n, scene in enumerate(scenes):
            text += f'<image name="{n}.png">'
            for label, points in scene:
                pairs = ";".join(f"{x:.2f},{y:.2f}" for x, y in points)
                text += f'<{kinds.get(len(points), "polygon")} label="{label}" points="{pairs}"/>'
            text += "</image>"
        export.save("x.xml", f"<annotations>{text}</annotations>")
    else:
        tasks, size = [], {"original_width": 40, "original_height": 32, "type": "polygonlabels"}
        for n, scene in enumerate(scenes):
            values = (
                {"labels": [a], "points": np.divide(p, (0.4, 0.32)).tolist()} for a, p in scene
            )
            results = [{"value": value, **size} for value in values]
            tasks.append({"data": {"image": f"{n}.png"}, "annotations": [{"result": results}]})
        export.save("x.json", tasks)
    return READERS[tool](root=export.root, keep_empty="auto")


def corners(export, dataset):
    """The value of each mask at its last pixel, which no shape covers."""
    return {int(name[:-4]): mask[-1, -1] for name, mask in export.masks(dataset).items()}


def predicted(*polygons):
    points, checksum = marked(polygons)
    return [(label, p) for (label, _), p in zip(polygons, points, strict=True)], {
        MARK_FIELD: checksum
    }


@pytest.mark.parametrize("tool", READERS)
def test_every_format_can_ignore_what_no_shape_covers(export, tool):
    getattr(export, tool)()
    whole = READERS[tool](root=export.root)
    partial = replace(whole, partial=True)
    for name, mask in export.masks(partial).items():
        expected = export.mask(int(next(filter(str.isdigit, name))))
        assert np.array_equal(mask, np.where(expected, expected, 255))
    first, second = whole.open("train"), partial.open("train")
    assert first.options() != second.options() and first.digest() != second.digest()
    assert first.stored(0).mask.data != second.stored(0).mask.data


@pytest.mark.parametrize("tool", READERS)
def test_a_drawn_background_makes_labels_partial_in_every_format(export, tool):
    export.names = "unused", "background", "cat"
    boxes = export.boxes
    export.boxes = lambda n: [(a.replace("big dog", "background"), *b) for a, *b in boxes(n)]
    if tool == "coco":
        write(export, tool, [[CAT, box("background", 25, 4, 35, 20)]])
    else:
        getattr(export, tool)()
    if tool == "yolo":
        export.save("data.yaml", "train: train/images\nnames: [background, cat]")
    dataset = READERS[tool](root=export.root)
    assert dataset.labels().names == ("background", "cat")
    assert np.unique(dataset.open("train")[0].mask).tolist() == [0, 1, 255]
    for before in ({"partial": False}, {"reader_version": 1}):
        assert replace(dataset, **before).open("train")[0].mask.max() == 1


@pytest.mark.parametrize("tool", ["labelme", "cvat"])
def test_strokes_whole_labels_and_unlabelled_images_may_be_mixed(export, tool, caplog):
    scenes = [STROKES, [("cat", [[9, 9]])], [CAT], [CAT], [CAT], [], [], []]
    dataset = write(export, tool, scenes)
    with caplog.at_level(logging.INFO, "seglab"):
        assert corners(export, dataset) == {0: 255, 1: 255, 2: 0, 3: 0, 4: 0}
        column = dataset.open("train")[0].mask[:, 15]
    assert (np.flatnonzero(column == 1).tolist(), (column == 0).sum()) == ([4, 5, 6], 3)
    (message,) = caplog.messages
    assert "partial labels for 2 of 5" in message and "dataset.partial=false" in message
    assert (replace(dataset, line_width=7).open("train")[0].mask[:, 15] == 1).sum() == 7


@pytest.mark.parametrize(
    ("scenes", "expected"),
    [
        ([[CAT, box("_background_", 8, 8, 12, 12)]], [0]),  # A hole.
        ([[box("background", 0, 0, 38, 30), CAT]], [0]),  # It fills the frame.
        ([[CAT], [box("background", 1, 1, 5, 5)]], [0, 0]),  # It marks an image with no object.
        ([[CAT], [CAT], [line("wire", 5)]], [0, 0, 0]),  # A few objects are thin.
        ([[line("leaf", 5), line("soil", 25)]], [255]),
        ([[CAT, line("background", 27)], [CAT]], [255, 0]),
        ([[CAT, line("background", 27)], [CAT, line("background", 27)], [CAT]], [255] * 3),
    ],
)
def test_only_labels_that_show_it_are_read_as_partial(export, scenes, expected):
    assert list(corners(export, write(export, "labelme", scenes)).values()) == expected


@pytest.mark.parametrize("scene", [[line("crack", 5)], [CAT, box("background", 16, 16, 28, 28)]])
def test_unclear_labels_ask_with_both_overrides(export, scene):
    dataset = write(export, "labelme", [scene])
    with pytest.raises(DataError, match=r"dataset\.partial=true\n.*dataset\.partial=false"):
        dataset.open("train")
    assert [corners(export, replace(dataset, partial=p))[0] for p in (True, False)] == [255, 0]


def test_with_strokes_class_0_may_have_another_name(export):
    dataset = write(export, "labelme", [[line("cat", 5), line("BG", 25)]])
    assert dataset.labels().names == ("background", "cat")
    dataset = write(export, "labelme", [[line("road", 5), line("sky", 25)]])
    mask = replace(dataset, classes=("sky", "road")).open("train")[0].mask
    assert mask[[5, 15, 25], 15].tolist() == [1, 255, 0]


@pytest.mark.parametrize(
    ("classes", "other", "expected"),
    [(("cat", "background"), "background", 1), (("cat", "dog"), "dog", 255)],
)
def test_what_a_whole_label_leaves_uncovered_is_never_an_object(export, classes, other, expected):
    scenes = [[line("cat", 5), line(other, 25)]] * 2 + [[CAT], predicted(CAT, CAT)[0][:1]]
    scenes[3] += [box("cat", 22, 4, 30, 9)]
    dataset = replace(write(export, "labelme", scenes), classes=classes)
    assert corners(export, dataset) == {0: 255, 1: 255, 2: expected, 3: expected}


def test_among_strokes_a_patch_of_background_or_a_line_with_an_area_is_partial(export):
    scenes = [STROKES, [box("background", 1, 1, 5, 5)], [line("cat", 27), CAT]]
    assert corners(export, write(export, "labelme", scenes)) == {0: 255, 1: 255, 2: 255}
    assert corners(export, write(export, "labelme", [[CAT], *scenes[1:]])) == {0: 0, 1: 0, 2: 0}


def test_areas_named_bg_are_the_background(export):
    dataset = write(export, "labelme", [[CAT, box("bg", 25, 4, 35, 20)]])
    assert dataset.labels().names == ("background", "cat") and corners(export, dataset) == {0: 255}
    assert replace(dataset, reader_version=1).labels().names == ("background", "bg", "cat")


@pytest.mark.parametrize("tool", EDITORS)
def test_only_corrected_predictions_are_used_and_they_label_every_pixel(export, tool, caplog):
    shapes, mark = predicted(CAT, box("dog", 24, 4, 30, 9))
    (_, cat), (_, dog) = shapes
    scenes = [
        shapes[::-1],
        [("cat", [*cat[1:], cat[0], cat[1]]), ("dog", dog)],  # It has another start, and is closed.
        [],
        [("cat", cat)],
        [("cat", cat), ("cat", dog)],
        [("cat", [[2.5, 3.1], *cat[1:]]), ("dog", dog)],
        [*shapes, box("background", 24, 14, 30, 19)],
    ]
    dataset = write(export, tool, scenes, {2: predicted()[1], 3: mark})
    with caplog.at_level(logging.INFO, "seglab"):
        assert corners(export, dataset) == dict.fromkeys([3, 4, 5, 6], 0)
    (message,) = caplog.messages
    assert "Left out 3 unchanged predictions" in message
    forced = replace(dataset, partial=True, unlabelled="background")
    assert corners(export, forced) == dict.fromkeys([3, 4, 5, 6], 0)


@pytest.mark.parametrize("tool", ["coco", "label_studio"])
def test_the_boxes_that_label_studio_adds_are_no_edit(export, tool):
    shapes, _ = predicted(CAT, box("cat", 24, 4, 30, 9))
    dataset = write(export, tool, [shapes, shapes[:1]])
    saved = json.loads((export.root / "x.json").read_text())
    for n in range(2):
        if tool == "coco":
            saved["annotations"].append({"image_id": n, "category_id": 0, "bbox": [4, 4, 16, 16]})
        else:
            results = saved[n]["annotations"][0]["result"]
            value = {"rectanglelabels": ["cat"], "x": 10, "y": 12, "width": 40, "height": 50}
            results.append(results[0] | {"value": value})
    export.save("x.json", saved)
    assert corners(export, dataset) == {1: 0}


def test_the_field_survives_rounding_and_the_user_may_accept_or_empty_a_prediction(export):
    shapes, mark = predicted(CAT)
    marks = {0: mark, 1: mark | {"flags": {"checked": True}}, 2: mark, 3: mark}
    marks[4] = {"flags": {"checked": False}}
    dataset = write(export, "labelme", [[CAT], shapes, [], STROKES, []], marks)
    assert corners(export, replace(dataset, unlabelled="background")) == {1: 0, 2: 0, 3: 255}


def test_the_users_file_wins_over_a_prediction_for_the_same_image(export):
    write(export, "labelme", [predicted(CAT)[0]])
    with pytest.raises(DataError, match="only unchanged predictions"):
        Labelme(root=export.root).open("train")
    saved = json.loads((export.root / "0.json").read_text()) | {"imagePath": "../0.png"}
    for folder in ("+before", "later"):
        export.save(f"{folder}/0.json", saved)
    assert corners(export, write(export, "labelme", [STROKES])) == {0: 255}


def test_a_val_file_of_unchanged_predictions_is_never_scored(export):
    write(export, "coco", [predicted(CAT)[0]])
    (export.root / "x.json").rename(export.root / "val.json")
    export.coco([1, 2], "train.json", "train")
    assert Coco(root=export.root).splits() == ("train",)
    with pytest.raises(DataError, match=r"val split .* is empty"):
        Coco(root=export.root, val="val.json").open("val")


def test_marks_change_no_mask_and_ordinary_polygons_have_none(export):
    random = np.random.default_rng(0)
    plain = [[("a", (random.integers(0, 64, (6, 2)) / 2).tolist())] for _ in range(12)]
    for tool in ("labelme", "coco"):
        expected = export.masks(write(export, tool, plain))
        edited = [[*predicted(*scene)[0], ("a", [[-9, -9]] * 3)] for scene in plain]
        np.testing.assert_equal(export.masks(write(export, tool, edited)), expected)
    for decimals in (0, 1, 2, 9):
        for points in random.uniform(0, 500, (1000, 8, 2)).round(decimals).tolist():
            assert not was_predicted(("a", points))
    assert all(is_unchanged(predicted(*scene)[0]) for scene in plain)
