"""GeoTIFFs are placed and valued as GDAL does it, or refused with the cause."""

import shlex

import numpy as np
import pytest

from seglab.core.errors import DataError
from seglab.datasets.layers import Layers
from seglab.inspection.check import check_dataset
from seglab.inspection.faults import precheck
from seglab.sources.images import Blob

rasterio = pytest.importorskip("rasterio")
Affine = rasterio.Affine
NORTH_UP = Affine(10, 0, 5e5, 0, -10, 4e6)  # Where `scenes` puts its files.


def write(path, values, transform=NORTH_UP, crs="EPSG:32633", nodata=None, tags=None, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(values).transpose(2, 0, 1)
    shape = *bands.shape[::-1], crs, transform, bands.dtype
    with rasterio.open(path, "w", "GTiff", *shape, nodata) as file:
        file.write(bands)
        file.update_tags(**tags or {})
        for name, value in more.items():
            setattr(file, name, value)
    return path


@pytest.fixture
def tiles(scenes):
    scenes.fill(lambda v: np.uint8(v * 255), 3, count=3)
    return scenes


def errors(scenes, **options):
    return {finding.kind: finding for finding in check_dataset(scenes.measured(**options)).errors}


@pytest.mark.parametrize("seed", range(8))
def test_the_transform_is_the_one_that_gdal_reads(tmp_path, seed):
    random = np.random.default_rng(seed)
    (wide, tall), (x, y), shear = random.uniform(3, 30, 2), random.uniform(-9e5, 9e5, 2), seed // 4
    transform = Affine(wide, shear, x, -shear, tall * (-1) ** seed, y)
    tags = {"AREA_OR_POINT": ("Area", "Point")[seed // 2 % 2]}
    path = write(tmp_path / "a.tif", np.ones((5, 7), "u1"), transform, nodata=seed, tags=tags)
    header = Blob.read(path).header()
    with rasterio.open(path) as file:
        assert header.transform.ravel() == pytest.approx(tuple(file.transform), abs=1e-6)
        assert (header.epsg, header.nodata) == (file.crs.to_epsg(), file.nodata)


@pytest.mark.parametrize(
    ("transform", "detail"),
    [
        (Affine(10, 0, 5e5, 0, 10, 4e6 - 320), "flipped"),
        (Affine(10, 0, 5e5 - 200, 0, -10, 4e6), "20 px away"),
        (Affine(12.5, 0, 5e5, 0, -12.5, 4e6), "12 px away"),
        (Affine(10, 0, 5e5 + 5, 0, -10, 4e6 - 5), None),
    ],
)
def test_a_mask_that_lies_elsewhere_than_its_image_is_refused(tiles, transform, detail):
    write(tiles.root / "masks/train/1.tif", tiles.scene(1)[1], transform)
    for options in ({}, {"objects": True}):
        found = errors(tiles, **options).get("georeferences differ")
        assert (detail in found.faults[0].detail) if detail else found is None
    assert not errors(tiles, accept=("georeferences",))


def test_train_names_every_misplaced_mask(tiles):
    shifted = Affine(10, 0, 5e5 - 200, 0, -10, 4e6)
    for n in (1, 2):
        write(tiles.root / f"masks/train/{n}.tif", tiles.scene(n)[1], shifted)
    with pytest.raises(DataError, match="20 px away") as raised:
        precheck(tiles.data("dataset.classes=2"))
    assert len(raised.value.faults) == 2


def test_the_advised_command_puts_a_mask_on_its_images_grid(tiles):
    from rasterio.rio.main import main_group

    image, mask = (tiles.root / kind / "train/1.tif" for kind in ("images", "masks"))
    write(image, np.uint8(tiles.scene(1, 3)[0] * 255))
    expected = tiles.scene(1)[1]
    write(mask, expected, crs="EPSG:32634")
    assert "EPSG:32634" in errors(tiles)["georeferences differ"].faults[0].detail
    write(mask, np.roll(expected, -5, 1)[::-1], Affine(10, 0, 5e5 + 50, 0, 10, 4e6 - 320))
    _, *words = shlex.split(errors(tiles)["georeferences differ"].fix.splitlines()[1])
    names = {"MASK.tif": mask.rename(tiles.root / "old"), "NEW.tif": mask, "IMAGE.tif": image}
    main_group([str(names.get(word, word)) for word in words], standalone_mode=False)
    expected[:, :5] = 255
    assert not errors(tiles)
    assert np.array_equal(tiles.measured().open("train").mask(0), expected)


@pytest.mark.parametrize("units", [[(1e-4, 0), (1e-4, -0.1), (2.75e-5, -0.2)], [(1, -900), (1, 0)]])
def test_files_of_different_scales_and_offsets_are_read_in_one_unit(scenes, units):
    physical = []
    for seed, (scale, offset) in enumerate(units * 2):
        values, mask = scenes.scene(seed, 2)
        stored = np.uint16((values * 4000 * units[0][0] - offset) / scale)
        more = {"scales": (scale,) * 2, "offsets": (offset,) * 2}
        with rasterio.open(write(scenes.root / f"images/{seed}.tif", stored, **more)) as file:
            physical.append(file.read().transpose(1, 2, 0) * file.scales + file.offsets)
        write(scenes.root / f"masks/{seed}.tif", mask)
    source = scenes.measured(val_fraction=0).open("train")
    low, high = np.min(physical, (0, 1, 2)), np.max(physical, (0, 1, 2))
    for position, values in enumerate(physical):
        assert np.abs(source[position].image / 65535 - (values - low) / (high - low)).max() < 1e-3


def test_a_layer_that_lies_elsewhere_than_its_image_is_refused(tiles):
    assert check_dataset(Layers(root=tiles.root)).ok
    shifted = Affine(10, 0, 5e5 - 200, 0, -10, 4e6)
    write(tiles.root / "masks/train/1_road.tif", tiles.scene(2)[1], shifted)
    (error,) = check_dataset(Layers(root=tiles.root)).errors
    assert error.kind == "georeferences differ" and "20 px away" in error.faults[0].detail


def test_a_side_file_that_marks_nodata_is_named(tiles):
    path = write(tiles.root / "images/train/1.tif", np.uint8(tiles.scene(1, 3)[0] * 255))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        file.write_mask(np.indices((32, 48))[1] > 9)
    assert list(errors(tiles)) == ["nodata in a side file"]
    assert not errors(tiles, nodata=None)


def test_a_masks_declared_nodata_becomes_a_class_only_if_the_user_says_so(tiles):
    for path in (tiles.root / "masks").rglob("*.tif"):
        write(path, np.uint8(np.indices((32, 48))[1] // 16), nodata=0)
    fix = errors(tiles, classes=3)["nodata or class"].fix
    assert "classes=2 dataset.zero_is_unlabelled=true" in fix and "label_map={0:0}" in fix
    assert not errors(tiles, classes=3, label_map={0: 0})
    assert not errors(tiles, classes=("background", "field", "wood"))
    with rasterio.open(path) as file:
        valid = file.read_masks(1) > 0
    assert np.array_equal(tiles.measured(zero_is_unlabelled=True).open("val").mask(0) < 2, valid)


def test_a_declared_nodata_of_255_is_no_foreground(tiles):
    for path in (tiles.root / "masks").rglob("*.tif"):
        write(path, np.uint8(np.indices((32, 48))[1] < 9) * 255, nodata=255)
    write(tiles.root / "masks/train/1.tif", tiles.scene(1)[1], nodata=255)
    assert not errors(tiles)
    assert (tiles.measured().open("val").mask(0)[:, :9] == 255).all()
