import gzip
import io
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Fields
from seglab.datasets.tfrecord import IMAGE_KEY, MASK_KEY, TFRecords
from seglab.splits.splits import Splits

GOLDEN = Path(__file__).parents[1] / "golden" / "tf_parser"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(features):
    """A `tf.train.Example` in protobuf's wire format, from images and numbers."""
    entries = b""
    for key, value in features.items():
        if isinstance(value, int):
            feature = field(3, field(1, varint(value)))
        else:
            image = io.BytesIO()
            (value if isinstance(value, Image.Image) else Image.fromarray(value)).save(image, "png")
            feature = field(1, field(1, image.getvalue()))
        entries += field(1, field(1, key.encode()) + field(2, feature))
    return field(1, entries)


def filled(value):
    return {
        IMAGE_KEY: np.full((2, 3, 3), value, np.uint8),
        MASK_KEY: np.full((2, 3), value, np.uint8),
    }


def shard(*records):
    content = io.BytesIO()
    for record in records:
        RecordWriter(content).write(example(record))
    return content.getvalue()


@pytest.fixture
def with_shard(tmp_path, save):
    def make(content, **options):
        save("val-0", content)
        return TFRecords(root=tmp_path, val="val-*", **{"classes": 20, **options})

    return make


@pytest.mark.parametrize("name", ["records.tfrecord", "records.tfrecord.gz"])
def test_records_that_tensorflow_wrote_give_their_pixels(name):
    fields = Fields(extras=(("image/depth/encoded", 1), ("image/nir/encoded", 3)))
    source = TFRecords(root=GOLDEN, val=name, classes=19, fields=fields).open("val")
    expected = np.load(GOLDEN / "inputs.npz")
    assert len(source) == len(expected) // 4
    for number in reversed(range(len(source))):
        sample = source.raw(number)
        parts = [sample.image, sample.mask, *sample.extras.values()]
        for part, actual in zip(("image", "mask", "depth", "nir"), parts, strict=True):
            assert np.array_equal(actual.squeeze(), expected[f"{number}.{part}"].squeeze())


def test_plain_gzip_and_empty_shards_are_read_in_any_order(with_shard, save):
    save("val-1", gzip.compress(shard(filled(2))) + gzip.compress(shard(filled(3), filled(4))))
    save("val-2", b"")
    source = pickle.loads(pickle.dumps(with_shard(shard(filled(0), filled(1))).open("val")))
    assert len(source) == 5
    assert [source[i].mask.max() for i in (4, 0, 2, 1, 3)] == [4, 0, 2, 1, 3]
    assert (source.id(3), source.files(3)[0].name) == ("val-1/000001", "val-1")


def test_an_unpacked_shard_follows_its_file_and_outlives_the_cache(
    with_shard, tmp_path, monkeypatch
):
    monkeypatch.setenv("SEGLAB_CACHE_DIR", str(tmp_path / "cache"))
    for value in (1, 2):
        source = with_shard(gzip.compress(shard(filled(value)))).open("val")
        assert source[0].mask.max() == value
    shutil.rmtree(tmp_path / "cache")
    assert source[0].mask.max() == 2


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)])
def test_memory_does_not_grow_with_the_file(with_shard, pack):
    noise = np.random.default_rng(0).integers(0, 256, (100, 100), np.uint8)
    dataset = with_shard(pack(shard({**filled(1), "ballast": noise}) * 1000))
    tracemalloc.start()
    source = dataset.open("val")
    assert source[999].mask.max() == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.files(0)[0].stat().st_size / 4 + 1e6 < 4e6


def test_a_damaged_record_is_named_and_the_others_stay_readable(with_shard):
    content = bytearray(shard(filled(0), filled(1), filled(2)))
    content[len(content) // 2] ^= 1
    source = with_shard(bytes(content)).open("val")
    with pytest.raises(DataError, match="val-0, record 1: cannot be read: its checksum"):
        source[1]
    assert source[2].mask.max() == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "record 1: the file is cut short"),
        (lambda data: data + b"\xff" * 30, "record 2: its header is damaged"),
        (lambda data: gzip.compress(data)[:-20], r"record \d: bad GZIP"),
        (lambda data: b"just some text, and no record", "record 0: .*not a TFRecord"),
    ],
)
def test_a_damaged_shard_is_reported_by_file_and_number(with_shard, damage, message):
    with pytest.raises(DataError, match=f"val-0, .*{message}"):
        with_shard(damage(shard(filled(0), filled(1)))).open("val")


def test_a_stored_size_must_be_true_or_absent(with_shard):
    sizes = [{}, {"image/height": 2, "image/width": 3}, {"image/height": 3, "image/width": 2}]
    source = with_shard(shard(*({**filled(0), **size} for size in sizes))).open("val")
    assert source[0].size == source[1].size == (2, 3)
    with pytest.raises(DataError, match=r"record 2.*image/height is 3"):
        source[2]


def test_a_missing_key_is_named_with_its_record(with_shard):
    source = with_shard(shard({IMAGE_KEY: filled(0)[IMAGE_KEY]})).open("val")
    with pytest.raises(DataError, match=f"record 0: has no image under '{MASK_KEY}'"):
        source[0]


def test_palette_indices_and_sixteen_bit_values_are_kept(with_shard):
    palette = Image.fromarray(np.uint8([[0, 1, 2]]))
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    rest = {"rgb": np.zeros((1, 3, 3), np.uint8), "depth": np.uint16([[0, 1000, 65535]])}
    content = shard({**rest, MASK_KEY: palette}, {**rest, MASK_KEY: np.uint16([[0, 1, 300]])})
    fields = Fields(image="rgb", extras=(("depth", 1),))
    first, second = with_shard(content, classes=301, fields=fields).open("val")
    assert (first.mask.tolist(), second.mask.tolist()) == ([[0, 1, 2]], [[0, 1, 300]])
    assert first.extras["depth"].ravel().tolist() == [0, 1000, 65535]


def test_black_and_white_masks_train_both_classes(with_shard):
    source = with_shard(shard(filled(0), filled(255)), classes=2).open("val")
    assert [sample.mask.max() for sample in source] == [0, 1]


def test_val_is_held_out_when_only_train_is_named(tmp_path, save):
    save("train-0", shard(*map(filled, range(10))))
    dataset = TFRecords(root=tmp_path, train="train-*", classes=10)
    splits = Splits(dataset, dataset.labels())
    train, val = ([int(s.mask.max()) for s in splits.open(split)] for split in splits.names)
    assert val and sorted(train + val) == list(range(10))
    with pytest.raises(ConfigError, match=r"dataset\.train is not set"):
        TFRecords(root=tmp_path, classes=10).open("train")
