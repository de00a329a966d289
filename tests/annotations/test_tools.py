"""Label Studio, CVAT and GeoJSON, against their own libraries and against known scenes."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from seglab.core.errors import DataError
from seglab.datasets.common.annotation_canvas import stroke
from seglab.datasets.cvat import Cvat
from seglab.datasets.geojson import GeoJson
from seglab.datasets.label_studio import LabelStudio
from seglab.datasets.labelme import Labelme

TOOLS = Path(__file__).parent / "tools"
UTM = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}


def only_mask(dataset):
    (sample,) = dataset.open("train")
    return sample.mask


def result(kind="polygonlabels", label="a", **value):
    value = (value or {"points": [[0, 0], [50, 0], [50, 50], [0, 50]]}) | {kind: [label]}
    return {"type": kind, "value": value, "original_width": 40, "original_height": 32}


def task(image, *annotations, **more):
    return {"data": {"image": image}, "annotations": annotations, **more}


def one_task(export, *results):
    export.image("0.png", 0)
    export.save("export.json", [task("0.png", {"result": results})])


def one_cvat_image(export, shapes, before=""):
    export.image("0.png", 0)
    image = f'<image name="0.png" width="40" height="32">{shapes}</image>'
    export.save("annotations.xml", f"{before}<annotations>{image}</annotations>")


def feature(rings, kind="Polygon", **properties):
    geometry = {"type": kind, "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def square(x, y, side):
    return [[[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]]


def geotiff(export, name, left):
    """A raster of 40 x 32 metres, whose top left corner is `left` metres east of 500,000."""
    rasterio = pytest.importorskip("rasterio")
    place = rasterio.Affine(1, 0, 500_000 + left, 0, -1, 4_000_032)
    with rasterio.open(
        export.save(name, ""), "w", "GTiff", 40, 32, 1, "EPSG:32633", place, "uint8"
    ):
        pass


@pytest.mark.parametrize(
    ("reader", "file", "options"),
    [
        (Cvat, "cvat.xml", {"boxes": "fill"}),
        (LabelStudio, "label_studio.json", {"boxes": "fill"}),
        (GeoJson, "geojson.geojson", {}),
        (Labelme, "labelme.json", {"partial": False}),
    ],
)
def test_masks_equal_those_of_the_tools_own_library(export, reader, file, options):
    expected = np.asarray(Image.open((TOOLS / file).with_suffix(".png")))
    image = export.save("0.png", np.zeros_like(expected))
    shutil.copy(TOOLS / file, export.root)
    if reader is GeoJson:
        pytest.importorskip("rasterio")
        image.unlink()
        shutil.copy(TOOLS / "geojson.tif", export.root / "0.tif")
    assert np.array_equal(only_mask(reader(root=export.root, **options)), expected)


def test_polygons_with_holes_cover_the_pixels_that_gdal_gives_them(export):
    features = pytest.importorskip("rasterio.features")
    random, expected = np.random.default_rng(0), {}
    for n in range(40):
        rings = random.uniform(-10, 50, (2, 6, 2))
        rings = (rings.round() if n % 2 else rings)[:, [*range(6), 0]].tolist()
        export.image(f"{n}.png", n)
        export.save(f"{n}.geojson", shape := feature(rings, objectType="annotation"))
        expected[f"{n}.png"] = features.rasterize([shape["geometry"]], export.size)
    for name, mask in export.masks(GeoJson(root=export.root)).items():
        assert np.array_equal(mask, expected[name]), name


def test_ellipses_turn_clockwise_about_their_centres(export):
    y, x = np.mgrid[:32, :40] + 0.5 - np.reshape([16, 20], (2, 1, 1))
    along, across = x * np.cos(0.5) + y * np.sin(0.5), y * np.cos(0.5) - x * np.sin(0.5)
    radius, degrees = np.hypot(along / 16, across / 8), np.degrees(0.5)
    one_task(export, result("ellipselabels", x=50, y=50, radiusX=40, radiusY=25, rotation=degrees))
    one_cvat_image(
        export, f'<ellipse label="a" cx="20" cy="16" rx="16" ry="8" rotation="{degrees}"/>'
    )
    for reader in (LabelStudio, Cvat):
        mask = only_mask(reader(root=export.root))
        assert mask[radius < 0.97].all()
        assert not mask[radius > 1.03].any()


def test_boxes_lines_and_points_are_drawn_only_on_request(export):
    box = '<box label="a" xtl="0" ytl="0" xbr="4" ybr="4"/><tag label="sunny"/>'
    line = '<polyline label="b" points="10,10;30,10"/><points label="b" points="5,25;30,25"/>'
    one_cvat_image(export, box + line)
    with pytest.raises(DataError, match=r"dataset\.boxes=fill"):
        only_mask(Cvat(root=export.root))
    with pytest.raises(DataError, match=r"dataset\.line_width=5"):
        only_mask(Cvat(root=export.root, boxes="fill"))
    assert only_mask(Cvat(root=export.root, boxes="fill", line_width=0)).sum() == 16
    mask = only_mask(Cvat(root=export.root, boxes="ignore", line_width=3))
    assert mask[8:13, 20].tolist() == [0, 2, 2, 2, 0]
    assert mask[[0, 25, 25, 25], [0, 5, 20, 30]].tolist() == [255, 2, 0, 2]


def test_a_cvat_mask_is_placed_by_its_box(export):
    one_cvat_image(
        export, '<mask label="a" rle="0, 2, 3, 1" left="7" top="4" width="3" height="2"/>'
    )
    assert np.argwhere(only_mask(Cvat(root=export.root))).tolist() == [[4, 7], [4, 8], [5, 9]]


def test_cvat_subsets_are_splits_unless_nothing_in_them_is_labelled(export):
    images = []
    for side, subset in enumerate(("Train", "Validation", "Test"), 2):
        export.image(f"images/{subset}/0.png", side)
        shape = f'<polygon label="a" points="0,0;{side},0;{side},{side};0,{side}"/>'
        images.append(f'<image name="0.png" subset="{subset}">{shape * (subset != "Test")}</image>')
    export.save("annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    sums = {name: mask.sum() for name, mask in export.masks(Cvat(root=export.root)).items()}
    assert sums == {"images/Train/0.png": 4, "images/Validation/0.png": 9}


@pytest.mark.parametrize(
    ("shapes", "before", "message"),
    [
        ("&a;", '<!DOCTYPE annotations [<!ENTITY a "text">]>', "DOCTYPE"),
        ("<polygon", "", "not a valid CVAT file"),
        ('</image><track label="a"/><image>', "", "CVAT for images"),
        ('<cuboid label="a"/>', "", "unknown type 'cuboid'"),
        (
            '<mask label="a" rle="0, 9000000000" left="0" top="0" width="3" height="2"/>',
            "",
            "add up",
        ),
        ('<mask label="a" rle="0" left="0" top="0" width="99999" height="99999"/>', "", "outside"),
        (f'<polygon label="a" points="{"0,0;900000,0;" * 9}1,1"/>', "", "outline is over"),
    ],
)
def test_faulty_cvat_files_are_refused_before_they_take_memory(export, shapes, before, message):
    one_cvat_image(export, shapes, before)
    with pytest.raises(DataError, match=message):
        only_mask(Cvat(root=export.root))


def test_a_doctype_is_refused_in_utf_16_too(export):
    export.save("a.xml", "").write_text("<!DOCTYPE annotations []><annotations/>", "utf-16")
    with pytest.raises(DataError, match="DOCTYPE"):
        Cvat(root=export.root, train="a.xml").labels()


def brush(bits, total=4 * 32 * 40):
    bits = f"{total:032b}00111{'1111' * 4}{bits}"
    return result("brushlabels", rle=np.packbits(list(map(int, bits))).tolist())


def test_a_brush_is_its_opacity_whatever_its_colour(export):
    pixels = [9, 9, 9, 0, 0, 0, 0, 200, 255, 0, 0, 40]
    literal = f"000{len(pixels) - 1:016b}" + "".join(f"{value:08b}" for value in pixels)
    one_task(export, brush(f"{literal}100{4 * 32 * 40 - len(pixels) - 1:016b}{0:08b}"))
    assert np.argwhere(only_mask(LabelStudio(root=export.root))).tolist() == [[0, 1]]


@pytest.mark.parametrize(("total", "message"), [(2**32 - 1, "not fit"), (4 * 32 * 40, "cut short")])
def test_a_faulty_brush_is_refused_before_it_takes_memory(export, total, message):
    one_task(export, brush("", total))
    with pytest.raises(DataError, match=message):
        only_mask(LabelStudio(root=export.root))


def test_a_shape_and_its_label_may_be_separate_results(export):
    labelled = result("labels", "cat") | {"id": "x"}
    bare = labelled | {"type": "polygon", "value": {"points": labelled["value"]["points"]}}
    one_task(export, bare, labelled, {"type": "choices", "value": {"choices": ["sunny"]}})
    dataset = LabelStudio(root=export.root)
    assert (dataset.labels().names, only_mask(dataset).sum()) == (("background", "cat"), 20 * 16)


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/0a1b2c3d-my_cat_1.png", "photos/my cat (1).png"),
        ("/data/upload/3/0a1b2c3d-cat.png", "upload/3/0a1b2c3d-cat.png"),
        ("/data/local-files/?d=set%2Fa%20b.png", "a b.png"),
        ("s3://bucket/test/cat.png", "images/cat.png"),
    ],
)
def test_label_studio_addresses_find_their_files(export, address, file):
    export.image(file, 0)
    export.save("export.json", [task(address, {"result": [result()]})])
    assert list(export.masks(LabelStudio(root=export.root))) == [file]


def test_two_uploads_of_one_name_never_share_an_image(export):
    export.image("0.png", 0)
    uploads = (f"/data/upload/1/{n:08}-0.png" for n in range(2))
    export.save("export.json", [task(name, {"result": [result()]}) for name in uploads])
    with pytest.raises(DataError, match=r"several uploads called 0\.png"):
        LabelStudio(root=export.root).open("train")


def test_cancelled_annotations_and_predictions_are_not_labels(export):
    right, wrong = {"result": [result()]}, {"result": [result(label="wrong")], "completed_by": 2}
    tasks = [
        task("0.png", wrong | {"was_cancelled": True}, right),
        task("1.png", wrong, right | {"ground_truth": True}),
        task("2.png", predictions=[wrong]),
        task("3.png", wrong | {"was_cancelled": True}),
    ]
    export.save("export.json", tasks)
    for n in range(4):
        export.image(f"{n}.png", n)
    dataset = LabelStudio(root=export.root)
    assert dataset.labels().names == ("background", "a")
    assert (list(export.masks(dataset)), len(dataset.unused_files())) == (["0.png", "1.png"], 2)


def test_the_user_chooses_between_annotators(export):
    first = {"completed_by": 7, "result": [result(label="first")]}
    second = {
        "completed_by": {"id": 9, "email": "b@example.org"},
        "result": [result(label="second")],
    }
    export.save("export.json", [task("0.png", first, second), task("1.png", second)])
    export.image("0.png", 0)
    export.image("1.png", 1)
    with pytest.raises(DataError, match=r"several annotators for 0\.png") as error:
        LabelStudio(root=export.root).labels()
    found = []
    for line in str(error.value).splitlines()[1:]:
        dataset = export.dataset("dataset=label_studio", *shlex.split(line.partition(": ")[2]))
        found.append(
            [dataset.labels().names[mask.max()] for mask in export.masks(dataset).values()]
        )
    assert found == [["second", "second"], ["first"], ["second", "second"]]
    both = LabelStudio(root=export.root, annotator=(7, "b@example.org"))
    assert [mask.max() for mask in export.masks(both).values()] == [1, 2]
    with pytest.raises(DataError, match="has no annotator 8"):
        LabelStudio(root=export.root, annotator=8).labels()


def test_qupath_puts_nested_objects_on_top_and_names_unclassified_ones(export):
    export.image("slide.ome.tif", 0)
    inner = feature(square(2, 2, 2), objectType="annotation", classification={"name": "Tumor"})
    export.save("labels/slide.geojson", [inner, feature(square(0, 0, 8), objectType="annotation")])
    dataset = GeoJson(root=export.root)
    assert dataset.labels().names == ("background", "Tumor", "unclassified")
    assert only_mask(dataset).diagonal()[[1, 2, 7, 8]].tolist() == [2, 1, 2, 0]


def test_files_in_map_coordinates_annotate_every_raster_under_them(export):
    for name, left in (("west.tif", 0), ("east.tif", 40)):
        geotiff(export, name, left)
    roofs, vast = square(500_036, 4_000_020, 10), square(400_000, 3_900_000, 200_000)
    export.save("roofs_2020.geojson", {"crs": UTM, "features": [feature(roofs)]})
    export.save("land_2020.json", {"features": [feature(vast)]})
    dataset = GeoJson(root=export.root)
    assert dataset.labels().names == ("background", "land", "roofs")
    expected = np.ones((32, 80))
    expected[2:12, 36:46] = 2
    masks = export.masks(dataset)
    assert np.array_equal(np.hstack([masks["west.tif"], masks["east.tif"]]), expected)


@pytest.mark.parametrize(
    ("names", "gap", "column"),
    [(("austin", "chicago"), 40, None), (("train", "val"), 9, None), (("a", "b"), 9, "none")],
)
def test_files_of_places_or_splits_are_no_classes(export, names, gap, column):
    for n, name in enumerate(names):
        geotiff(export, f"{n}.tif", 40 * n)
        shape = feature(square(500_000 + gap * n, 4_000_000, 5))
        export.save(f"{name}.geojson", {"crs": UTM, "features": [shape]})
    assert GeoJson(root=export.root, label_column=column).labels().names[1:] == ("foreground",)


def test_a_tile_depends_only_on_the_files_that_reach_it(export):
    for n in range(3):
        geotiff(export, f"{n}.tif", 40 * n)
    for n in range(2):
        shape = feature(square(500_000 + 40 * n, 4_000_000, 5))
        export.save(f"labels_{n}.geojson", {"crs": UTM, "features": [shape]})
    source = GeoJson(root=export.root).scan("train")[0]
    files = [[file.name for file in source.files(n)[1:]] for n in range(3)]
    assert files == [["labels_0.geojson"], ["labels_1.geojson"], []]
    assert [source.mask(n).sum() for n in range(3)] == [25, 25, 0]


@pytest.mark.parametrize("order", "CF")
def test_a_line_is_drawn_as_on_a_whole_image(order):
    random = np.random.default_rng(0)
    for _ in range(200):
        width, start = int(random.integers(1, 12)), random.uniform(-30, 90, 2)
        points = (start + random.uniform(-15, 15, (random.integers(1, 4), 2))).round(2)
        pen = ImageDraw.Draw(expected := Image.new("1", (70, 50)))
        pen.line(points.ravel().tolist(), fill=1, width=width)
        for point in np.floor(points):
            pen.ellipse([*(point - (width - 1) // 2), *(point + width // 2)], fill=1)
            pen.point(point.tolist(), fill=1)
        mask = np.zeros(50 * 70, bool)
        stroke(points, width, (50, 70), order).fill(mask, 1)
        assert np.array_equal(mask.reshape((50, 70), order=order), np.asarray(expected) > 0)


def test_labelme_lines_have_no_round_joints_in_reader_version_1(export):
    rounded = np.asarray(Image.open(TOOLS / "labelme.png"))
    export.save("0.png", np.zeros_like(rounded))
    shutil.copy(TOOLS / "labelme.json", export.root / "0.json")
    assert 0 < only_mask(Labelme(root=export.root, reader_version=1)).sum() < rounded.sum()


def test_the_user_chooses_the_property_that_holds_the_class(export):
    geotiff(export, "0.tif", 0)
    crops = enumerate(["rice", "maize", "rice"])
    fields = [feature(square(500_000 + 9 * n, 4_000_000, 5), fid=n, crop=crop) for n, crop in crops]
    for n, field in enumerate(fields):
        export.save(f"field{n}.geojson", {"crs": UTM, "features": [field]})
    with pytest.raises(DataError, match=r"class:\ndataset\.label_column=crop\nIf all"):
        GeoJson(root=export.root).labels()
    assert GeoJson(root=export.root, label_column="crop").labels().names[1:] == ("maize", "rice")
    assert GeoJson(root=export.root, label_column="none").labels().names[1:] == ("foreground",)
    with pytest.raises(DataError, match="Did you mean 'crop'"):
        GeoJson(root=export.root, label_column="crops").labels()


@pytest.mark.parametrize(
    ("image", "crs", "corner", "message"),
    [
        ("0.tif", None, (2, 2), "no shape that lies on an image"),
        ("0.png", UTM, (2, 2), "no shape that lies on an image"),
        ("0.png", None, (500_000, 4_000_000), "no shape that covers a pixel"),
        ("0.tif", {"properties": {"name": "EPSG:4326"}}, (500_000, 4_000_000), "transformed"),
        ("0.tif", {"properties": {"name": "EPSG:1"}}, (2, 2), "transformed from EPSG:1"),
        ("0.tif", {"properties": {"name": "local"}}, (2, 2), "has no EPSG code"),
    ],
)
def test_shapes_that_miss_their_image_are_refused(export, image, crs, corner, message):
    pytest.importorskip("rasterio")
    geotiff(export, image, 0) if image == "0.tif" else export.image(image, 0)
    export.save("0.geojson", {"crs": crs, "features": [feature(square(*corner, 5))]})
    with pytest.raises(DataError, match=message):
        only_mask(GeoJson(root=export.root))
    if corner == (2, 2):
        assert only_mask(GeoJson(root=export.root, crs="pixels")).sum() == 25


def test_json_min_is_named(export):
    export.image("0.png", 0)
    export.save("export.json", json.dumps([{"image": "0.png", "label": [result()]}]))
    with pytest.raises(DataError, match="not as JSON-MIN"):
        LabelStudio(root=export.root).labels()
