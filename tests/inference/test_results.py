"""GeoTIFF masks, polygons, probabilities and areas, as rasterio, shapely and pyproj see them."""

import csv
import io
import itertools
import json
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import cv2
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
import tifffile
import torch
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from shapely.geometry import shape

import seglab
from seglab.drawing import overlay
from seglab.inference import polygons as tracing
from seglab.inference.georeference import Georeference, class_areas
from seglab.inference.polygons import write_geojson
from seglab.labels import LabelScheme, distinct_colours
from seglab.sources.images import is_prediction
from seglab.tasks.segmentation import segmenter
from seglab.tasks.segmentation.prediction import SegmentationPredictor
from seglab.tasks.segmentation.rasters import as_tiff

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

NAMES = ("background", "=roof & <wall>", "forêt")
LABELS = LabelScheme("custom", NAMES)
SIZE = (40, 56)
NORTH_UP = Affine(10, 0, 400_000, 0, -10, 5_600_000)
UTM = {"crs": "EPSG:32633", "transform": NORTH_UP}
CORNERS = [(0, 0), (0, 56), (40, 0), (40, 56)]
PLACES = {
    "utm": UTM,
    "rotated": {**UTM, "transform": Affine(8, -6, 400_000, -6, -8, 5_600_000)},
    "south up": {**UTM, "transform": Affine(10, 0, 400_000, 0, 10, 5_600_000)},
    "point": {**UTM, "point": True},
    "big-endian BigTIFF": {**UTM, "ENDIANNESS": "BIG", "BIGTIFF": "YES"},
    "degrees": {"crs": "EPSG:4326", "transform": Affine(0.1, 0, 10, 0, -0.1, 62)},
    "web mercator": {"crs": "EPSG:3857", "transform": Affine(5000, 0, 1e6, 0, -5000, 8.4e6)},
    "feet": {"crs": "EPSG:2263", "transform": Affine(2, 0, 1e6, 0, -2, 2e5)},
    "no code": {"crs": "+proj=laea +lat_0=12 +lon_0=34 +ellps=GRS80", "transform": NORTH_UP},
    "control points": {
        "crs": "EPSG:32633",
        "gcps": [GroundControlPoint(r, c, 4e5 + 9 * c + r, 56e5 - 8 * r) for r, c in CORNERS],
    },
}


def blobs(seed=0):
    coarse = np.random.default_rng(seed).integers(3, size=(SIZE[0] // 2, SIZE[1] // 2))
    return coarse.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)


def save_scene(path, driver="GTiff", point=False, **place):
    """An image whose brightest channel is the class of `blobs`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", driver, *SIZE[::-1], 3, dtype="uint8", **place) as raster:
        if point:
            raster.update_tags(AREA_OR_POINT="Point")
        raster.write(np.uint8([40 + 150 * (blobs() == label) for label in range(3)]))
    return Path(path)


def place_of(path):
    with rasterio.open(path) as raster:
        points, crs = raster.gcps
        points = [(point.row, point.col, point.x, point.y) for point in points]
        kind = raster.tags().get("AREA_OR_POINT", "Area")
        return raster.crs, raster.transform, points, crs, kind, raster.shape


def features_of(mask, georeference=None):
    write_geojson(file := io.BytesIO(), mask, LABELS, georeference)
    return json.loads(file.getvalue())["features"]


def drawn(features, transform=None, crs=None):
    shapes = [(f["geometry"], f["properties"]["label"]) for f in features]
    if crs:
        shapes = [(transform_geom("EPSG:4326", crs, each), label) for each, label in shapes]
    return rasterize(shapes, SIZE, transform=transform or Affine.identity())


def areas_in(folder):
    return list(csv.DictReader(Path(folder, "areas.csv").read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def checkpoint(make_checkpoint):
    weights = {"net.weight": torch.eye(3).view(3, 3, 1, 1), "net.bias": torch.zeros(3)}
    classes = ",".join(f"'{name}'" for name in NAMES)
    data = "dataset=folder", "dataset.channels=3", f"dataset.classes=[{classes}]"
    return make_checkpoint(*data, weights=weights)


@pytest.fixture(scope="module")
def model(checkpoint):
    return seglab.load(checkpoint)


@pytest.fixture
def predict(seglab_cli, checkpoint):
    return lambda *more: seglab_cli("predict", f"checkpoint={checkpoint}", "output=out", *more)


def test_masks_and_probabilities_lie_where_their_images_do(predict):
    for name, place in PLACES.items():
        save_scene(f"in/{name}.tif", **place)
    save_scene("in/beside.png", "PNG", **UTM)
    save_scene("in/plain.tif")
    Path("in/damaged.tif").write_bytes(b"II*\0\xff\xff")
    outcome = predict("input=in", "probabilities=true")
    assert "1 of 13 files could not be read" in outcome.output
    for image in [*(f"{name}.tif" for name in PLACES), "beside.png"]:
        name = Path(image).with_suffix(".tif")
        for kind in ("masks", "probabilities"):
            assert place_of(f"out/{kind}/{name}") == place_of(f"in/{image}"), name
        with rasterio.open(f"out/masks/{name}") as mask:
            np.testing.assert_array_equal(mask.read(1), blobs())
            assert (mask.nodata, mask.colormap(1)[1][:3]) == (255, LABELS.colours[1])
    with rasterio.open("out/probabilities/plain.tif") as raster:
        assert raster.descriptions == NAMES
        np.testing.assert_array_equal(raster.read().argmax(0), Image.open("out/masks/plain.png"))
    rows = {(row["file"], row["class"]): row for row in areas_in("out")}
    pixels = int((blobs() == 1).sum())
    for file, area in (("utm.tif", f"{pixels * 100.0}"), ("plain.tif", "")):
        row = rows[file, f"'{NAMES[1]}"]
        assert (row["pixels"], row["area_m2"]) == (str(pixels), area)


def test_a_world_file_and_its_prj_give_the_place(model, tmp_path):
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "a.jpg")
    (tmp_path / "a.jgw").write_text("10\n0\n0\n-10\n400005\n5599995\n")
    assert model(tmp_path / "a.jpg").areas()["background"].square_metres is None
    (tmp_path / "a.prj").write_text(pyproj.CRS(32633).to_wkt("WKT1_ESRI"))
    model(tmp_path / "a.jpg").save(tmp_path / "mask.tif")
    assert place_of(tmp_path / "mask.tif")[:2] == (rasterio.CRS.from_epsg(32633), NORTH_UP)


def test_an_orientation_tag_does_not_turn_a_mask_off_its_place(model, tmp_path):
    scene = save_scene(tmp_path / "a.tif", **UTM)
    tags = [*Georeference.of(scene).tiff_tags(), (274, "H", 1, 6, True)]
    tifffile.imwrite(scene, tifffile.imread(scene), extratags=tags)
    np.testing.assert_array_equal(model(scene).mask, blobs())


@pytest.mark.parametrize("name", PLACES)
def test_polygons_and_areas_are_those_on_the_ground(name, tmp_path):
    place, mask = PLACES[name], blobs()
    georeference = Georeference.of(save_scene(tmp_path / "a.tif", **place))
    features = features_of(mask, georeference)
    transform = place.get("transform") or rasterio.transform.from_gcps(place["gcps"])
    np.testing.assert_array_equal(drawn(features, transform, place["crs"]), mask)
    geod, areas = pyproj.Geod(ellps="WGS84"), class_areas(mask, 3, georeference)
    for label in (1, 2):
        own = [shape(f["geometry"]) for f in features if f["properties"]["class"] == NAMES[label]]
        # Signed, so this also holds outlines to be anticlockwise and holes clockwise.
        expected = sum(geod.geometry_area_perimeter(polygon)[0] for polygon in own)
        tolerance = 1e-4 if name in ("degrees", "web mercator") else 1e-3
        assert areas[label].square_metres == pytest.approx(expected, rel=tolerance)


def test_a_map_of_the_world_has_the_area_of_the_earth(tmp_path):
    world = Affine(360 / SIZE[1], 0, -180, 0, -180 / SIZE[0], 90)
    place = Georeference.of(save_scene(tmp_path / "a.tif", crs="EPSG:4326", transform=world))
    (area,) = class_areas(np.zeros(SIZE, np.uint8), 1, place)
    assert area.square_metres == pytest.approx(5.100656e14, rel=1e-3)


@pytest.mark.parametrize(
    "place",
    [
        {"crs": "EPSG:32660", "transform": Affine(1000, 0, 640_000, 0, -1000, 6_700_000)},
        {"crs": "EPSG:4326", "transform": Affine(0.1, 0, 177.05, 0, -0.1, 60)},
        {"crs": "EPSG:4326", "transform": Affine(0.1, 0, 200, 0, -0.1, 60)},
        {"crs": "EPSG:3031", "transform": Affine(1000, 0, -28_300, 0, -1000, 15_200)},
    ],
)
def test_polygons_are_cut_at_the_antimeridian(place, tmp_path):
    georeference = Georeference.of(save_scene(tmp_path / "a.tif", **place))
    mask = np.ones(SIZE, np.uint8)
    mask[10:20, 2:6] = mask[25:30, 10:50] = 0
    (feature,) = features_of(mask, georeference)
    parts = shape(feature["geometry"]).geoms
    for west, south, east, _ in (part.bounds for part in parts):
        assert -180 <= west < east <= 180 and (east - west < 6 or south == -90)
    area = sum(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(part)[0] for part in parts)
    assert area == pytest.approx(class_areas(mask, 3, georeference)[1].square_metres, rel=5e-3)


@pytest.mark.parametrize("crs", [None, "+proj=longlat +R=3396190", 'LOCAL_CS["site"]'])
def test_a_map_that_is_not_of_the_earth_keeps_its_coordinates(crs, tmp_path):
    transform = Affine(0.5, 0, 10, 0, -0.5, 50)
    place = Georeference.of(save_scene(tmp_path / "a.tif", crs=crs, transform=transform))
    np.testing.assert_array_equal(drawn(features_of(blobs(), place), transform), blobs())
    assert class_areas(blobs(), 3, place)[1].square_metres is None


@pytest.mark.parametrize(("seed", "sides"), [(0, 10**6), (1, 10**6), (2, 200), (3, 10)])
def test_polygons_of_noise_are_valid_and_give_the_mask_back(seed, sides, monkeypatch):
    monkeypatch.setattr(tracing, "EDGES_IN_A_BAND", sides)
    values = np.uint8([0, 1, 2, 255])
    mask = np.random.default_rng(seed).choice(values, SIZE, p=[0.1, 0.7, 0.1, 0.1])
    features = features_of(mask)
    polygons = [shape(feature["geometry"]) for feature in features]
    assert shapely.is_valid(polygons).all()
    assert sides < SIZE[1] or any(each.interiors for each in polygons)
    assert [each.area for each in polygons] == [f["properties"]["pixels"] for f in features]
    np.testing.assert_array_equal(drawn(features), np.where(mask == 255, 0, mask))
    assert sum(each.area for each in polygons) == np.isin(mask, (1, 2)).sum()


def test_tracing_in_bands_cuts_no_small_region(monkeypatch):
    whole = features_of(mask := blobs() * (blobs(seed=1) > 0))
    monkeypatch.setattr(tracing, "EDGES_IN_A_BAND", 120)
    assert len(list(tracing.regions(mask, LABELS))) > 4
    assert sorted(map(str, features_of(mask))) == sorted(map(str, whole))


def test_without_the_geo_extra_only_polygons_are_refused(predict, monkeypatch):
    save_scene("a.tif", **UTM)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        assert "`geo` extra" in predict("input=a.tif", "polygons=true").output
        assert predict("input=a.tif", "probabilities=true").status == 0
    assert place_of("out/masks/a.tif") == place_of("a.tif")
    assert sum(float(row["area_m2"]) for row in areas_in("out")) == 100 * blobs().size


def test_probabilities_are_the_mean_of_an_ensembles_views(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(segmenter, "LOGITS_IN_A_PANEL", 1)
    monkeypatch.setattr(segmenter, "LOGITS_IN_A_STRIP", 500)
    first = seglab.load(checkpoint, "tiling=windows", "tiling.size=8", "tta.flip=true")
    torch.manual_seed(0)
    parts = {field.name: getattr(first, field.name) for field in fields(first)}
    second = SegmentationPredictor(**parts | {"model": torch.nn.Conv2d(3, 3, 1)})
    both = SegmentationPredictor(**parts | {"others": [second]})
    scene = save_scene(tmp_path / "a.tif")
    both(scene, probabilities=(tmp_path / "p.tif").open("wb"))
    images = first.prepare(first.read(scene))[1].read()
    each = [member.model(images)[0].softmax(0).detach() for member in (first, second)]
    with rasterio.open(tmp_path / "p.tif") as raster:
        np.testing.assert_allclose(raster.read(), sum(each) / 2, atol=1e-5)


def test_pixels_without_data_or_cropped_away_count_nowhere(checkpoint, tmp_path):
    model = seglab.load(checkpoint, "+transforms.eval.crop_or_pad.size=[20,40]")
    scene = save_scene(tmp_path / "a.tif", nodata=0, **UTM)
    with rasterio.open(scene, "r+") as raster:
        raster.write(raster.read() * (blobs() != 2))
    result = model(scene, probabilities=(tmp_path / "p.tif").open("wb"))
    expected = np.full(SIZE, 255)
    expected[10:30, 8:48] = np.where(blobs() == 2, 255, blobs())[10:30, 8:48]
    np.testing.assert_array_equal(result.mask, expected)
    with rasterio.open(tmp_path / "p.tif") as raster:
        np.testing.assert_array_equal(raster.read_masks(2) == 0, expected == 255)
    counts = [int((expected == label).sum()) for label in range(3)]
    assert list(result.areas().values()) == [(count, 100 * count) for count in counts]


def test_areas_cover_the_folder_however_its_masks_came(predict):
    for name in "ab":
        save_scene(f"in/{name}.tif", **UTM)
    assert predict("input=in/b.tif", "polygons=true", "probabilities=true").status == 0
    assert predict("input=in/a.tif").status == 0
    whole = areas_in("out")
    assert [row["file"] for row in whole] == ["a.tif"] * 3 + ["b.tif"] * 3
    Path("out/areas.csv").unlink()  # As a kill after the last mask leaves the folder.
    assert "0 of 2 are left" in predict("input=in").output
    assert areas_in("out") == whole
    Path("out/polygons/mine.geojson").write_text("{}")
    assert "never replaced" in predict("input=in", "polygons=true", "overwrite=true").output
    assert predict("input=in/a.tif", "overwrite=true", "overlays=false").status == 0
    left = sorted(file.name for file in Path("out").rglob("[!.]*.*"))
    assert (left, areas_in("out")) == (["a.tif", "areas.csv", "mine.geojson"], whole[:3])


def test_check_knows_a_predicted_geotiff_until_it_is_edited(model, album, tmp_path):
    album.pairs(range(4))
    shutil.copy(save_scene(tmp_path / "a.tif", **UTM), album.root / "images")
    model(tmp_path / "a.tif").save(mask := album.root / "masks/a.tif")
    findings = seglab.check(*album.as_pairs(), "dataset.classes=3").findings
    assert "mask is a prediction" in [finding.kind for finding in findings]
    assert not is_prediction(mask.read_bytes(), blobs(seed=1))


def test_a_tiff_mask_has_sixteen_bits_past_256_classes():
    labels = LabelScheme("custom", tuple(map(str, range(300))), ignore_label=65535)
    mask = np.uint16([[299, 65535]])
    with rasterio.open(io.BytesIO(content := as_tiff(mask, labels, None))) as raster:
        assert raster.read(1, masked=True).tolist() == [[299, None]]
    assert is_prediction(content, mask)


@pytest.mark.parametrize(
    ("names", "clear"),
    [(("cell", "_Background_"), [1]), (("class 0", "class 1"), [0]), (("road", "sky"), [])],
)
def test_an_overlay_leaves_only_a_background_clear(names, clear):
    labels, image = LabelScheme("custom", names), np.full((*SIZE, 3), 90, np.uint8)
    mask = np.where(blobs() == 2, 255, blobs()).astype(np.uint8)
    whole = overlay(image, mask, labels)
    np.testing.assert_array_equal((whole == image).all(axis=2), np.isin(mask, clear))
    strips = [slice(top, top + 6) for top in range(0, SIZE[0], 6)]
    parts = [overlay(image[rows], mask, labels, rows) for rows in strips]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_default_colours_are_far_apart_to_the_eye():
    lab = cv2.cvtColor(np.float32([distinct_colours(256)]) / 255, cv2.COLOR_RGB2Lab)[0]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab[:20], 2)) > 20
    assert np.linalg.norm(np.diff(lab, axis=0), axis=1).min() > 40
    assert len(distinct_colours(5000)) == 5000
