import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from seglab.core.errors import ConfigError, DataError
from seglab.datasets.cityscapes import Cityscapes
from seglab.datasets.demo import Demo, DemoClassification

TINY = {"train_samples": 8, "val_samples": 2, "size": (32, 64)}


@pytest.fixture
def with_ids(tmp_path, save_pair):
    def make(*masks, **options):
        for number, mask in enumerate(masks):
            stem = f"val/ulm/ulm_000000_{number:06d}"
            names = f"leftImg8bit/{stem}_leftImg8bit.png", f"gtFine/{stem}_gtFine_labelIds.png"
            save_pair(*names, mask=[mask])
        return Cityscapes(root=tmp_path, **options)

    return make


@pytest.fixture
def zipped(tmp_path):
    for part in ("leftImg8bit", "gtFine"):
        shutil.make_archive(tmp_path / f"{part}_trainvaltest", "zip", Demo(**TINY).folder(), part)
    return Cityscapes(root=tmp_path)


def test_label_ids_become_train_ids_and_void_is_ignored(with_ids):
    assert with_ids([7, 26, 0, 33]).open("val")[0].mask.tolist() == [[0, 13, 255, 18]]


def test_the_twenty_class_scheme_trains_on_void_as_class_zero(with_ids):
    dataset = with_ids([7, 26, 0, 33], num_classes=20)
    assert dataset.open("val")[0].mask.tolist() == [[1, 14, 0, 19]]
    assert (dataset.labels().void_class, dataset.labels().num_classes) == (0, 20)


@pytest.mark.parametrize("value", [34, 255])
def test_a_bad_label_id_is_reported_with_its_file(with_ids, value):
    with pytest.raises(DataError, match=rf"(?s)labelIds\.png: unknown label {value} .*train ids"):
        with_ids([7, value]).open("val")[0]


def test_train_ids_are_reported_even_where_each_is_a_valid_label_id(with_ids):
    with pytest.raises(DataError, match="look like train ids"):
        with_ids([0, 0, 1, 2, 13], [0, 1, 8, 10]).open("val")


def test_an_unpaired_image_is_named(with_ids, save):
    save("leftImg8bit/val/ulm/lone_leftImg8bit.png")
    with pytest.raises(DataError, match=r"lone_leftImg8bit\.png: has no labelIds file"):
        with_ids([7]).open("val")


def test_the_test_split_is_not_scored(with_ids):
    with pytest.raises(DataError, match="seglab predict"):
        with_ids([7]).open("test")


def test_without_data_the_message_says_where_to_get_it(tmp_path, configured, monkeypatch):
    monkeypatch.delenv("CITYSCAPES_DATASET", raising=False)
    with pytest.raises(ConfigError, match=r"cityscapes-dataset\.com.*CITYSCAPES_DATASET"):
        configured("dataset=cityscapes").open("train")
    monkeypatch.setenv("CITYSCAPES_DATASET", str(tmp_path))
    with pytest.raises(DataError, match=f"{tmp_path} has neither"):
        configured("dataset=cityscapes").open("train")


def test_the_zip_files_give_the_same_samples_and_are_left_packed(zipped, tmp_path):
    unpacked, packed = Demo(**TINY).open("train"), pickle.loads(pickle.dumps(zipped.open("train")))
    for index, (one, other) in enumerate(zip(unpacked, packed, strict=True)):
        assert one.id == other.id
        assert np.array_equal(one.image, other.image) and np.array_equal(one.mask, other.mask)
        assert np.array_equal(unpacked.instances(index), packed.instances(index))
    assert {path.suffix for path in tmp_path.iterdir()} == {".zip"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_read_one_zip_file_side_by_side(zipped):
    source = zipped.open("train")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        stored = pool.map(source.stored, list(range(8)) * 30, chunksize=60)
    assert stored == [source.stored(index) for index in range(8)] * 30


def test_an_unfinished_download_is_named(zipped, tmp_path):
    archive = tmp_path / "gtFine_trainvaltest.zip"
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"gtFine_trainvaltest\.zip cannot be read"):
        zipped.open("val")


def test_demo_scenes_vary_and_their_instances_agree_with_their_labels():
    source = Demo(**TINY).open("train")
    assert len({sample.mask.tobytes() for sample in source}) == 8
    assert len(np.unique([sample.mask for sample in source])) == 10
    for index in range(len(source)):
        instances = source.instances(index)
        assert instances.max() > 1000
        label_ids = np.where(instances > 1000, instances // 1000, instances)
        assert np.array_equal(label_ids, source.raw_mask(index))


@pytest.mark.parametrize("kind", [Demo, DemoClassification])
def test_demo_data_is_the_same_on_every_machine_and_val_is_new(kind, tmp_path, monkeypatch):
    first = [sample.image.tobytes() for sample in kind(**TINY).open("train")]
    monkeypatch.setenv("SEGLAB_CACHE_DIR", str(tmp_path))
    assert [sample.image.tobytes() for sample in kind(**TINY).open("train")] == first
    assert not {sample.image.tobytes() for sample in kind(**TINY).open("val")} & set(first)
