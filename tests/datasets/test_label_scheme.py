import json
import pickle

import numpy as np
import pytest

from seglab.core.errors import ConfigError, DataError
from seglab.datasets.cityscapes import CITYSCAPES, CITYSCAPES_20
from seglab.labels import LabelScheme, distinct_colours

RED, BLUE = (255, 0, 0), (0, 0, 255)
COLOURED = LabelScheme("custom", ("a", "b"), stored_colours=((RED, 0), (BLUE, 1)))
MATTING = LabelScheme("custom", ("back", "front"), soft=True)


@pytest.mark.parametrize("count", [2, 19, 254, 255, 256, 1000])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_encoding_equals_a_dictionary_look_up_and_refuses_the_rest(count, dtype):
    rng = np.random.default_rng(count)
    ignore = 255 if count <= 255 else 65535
    stray, *values = rng.permutation(min(np.iinfo(dtype).max, 5000) + 1)[:41].tolist()
    table = dict(zip(values, rng.choice([*range(count), ignore], 40).tolist(), strict=True))
    names = tuple(map(str, range(count)))
    scheme = LabelScheme("x", names, ignore_label=ignore, stored_values=tuple(table.items()))
    raw = rng.choice(values, (9, 7)).astype(dtype)

    encoded = scheme.encode(raw)

    assert encoded.tolist() == [[table[value] for value in row] for row in raw.tolist()]
    assert encoded.dtype == (np.uint8 if count <= 255 else np.uint16)
    raw[3, :2] = stray
    with pytest.raises(DataError, match=rf"m\.png: unknown label {stray} on 2 pixels"):
        scheme.encode(raw, "m.png")


@pytest.mark.parametrize("value", [-1, 65536, 70000])
def test_wide_values_never_wrap_into_a_class(value):
    with pytest.raises(DataError, match=f"unknown label {value} "):
        LabelScheme("x", ("a", "b")).encode(np.array([[0, value]], np.int32))


def test_opacity_is_scaled_by_the_depth_of_the_file():
    assert MATTING.encode(np.array([[0, 51, 255]], np.uint8)) == pytest.approx(
        np.array([[0, 0.2, 1]])
    )
    assert MATTING.encode(np.array([[65535]], np.uint16)).tolist() == [[1]]


@pytest.mark.parametrize("scheme", [CITYSCAPES, CITYSCAPES_20, COLOURED, MATTING])
def test_a_scheme_survives_json_and_pickle(scheme):
    restored = LabelScheme.from_dict(json.loads(json.dumps(scheme.to_dict())))
    assert {scheme} == {restored, pickle.loads(pickle.dumps(scheme))}


def test_look_up_tables_stay_out_of_pickles():
    assert COLOURED.encode(np.array([[BLUE, RED]], np.uint8)).tolist() == [[1, 0]]
    assert len(pickle.dumps(COLOURED)) < 1000


def test_classes_are_painted_in_their_colours_and_ignored_pixels_black():
    painted = CITYSCAPES.colourise(np.array([[0, 13, 255]], np.uint8))
    assert painted.tolist() == [[[128, 64, 128], [0, 0, 142], [0, 0, 0]]]
    assert MATTING.colourise(np.array([[0.2, 255]], np.float32)).tolist() == [[[51] * 3, [0] * 3]]


def test_chosen_colours_differ():
    assert len(set(distinct_colours(150))) == 150


def test_the_ignore_label_cannot_be_a_class():
    with pytest.raises(ConfigError, match="zero_is_unlabelled"):
        LabelScheme("x", ("a", "b"), ignore_label=1)


def test_names_stay_text_in_html():
    page = LabelScheme("<i>", ("<script>", "b"))._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page and "<i>" not in page
