"""Model Zoo's specs, unchanged, on Pillow images and tensors."""

import copy
import logging
import pickle

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from torchvision import transforms

from seglab import create_transform
from seglab.core.errors import ConfigError
from seglab.transforms.standalone import to_tensor

SPECS = [
    {"name": "center_crop", "size": 24},
    {"name": "color_jitter_with_prob", "brightness": 0.4, "hue": [-0.1, 0.1], "p": None},
    {"name": "random_crop", "size": [24, 30], "padding": 4, "padding_mode": "reflect", "fill": 0},
    {"name": "random_grayscale", "p": 1},
    {"name": "Random_Horizontal_Flip", "p": 1},
    {"name": "random_vertical_flip", "p": 1},
    {"name": "random_resized_crop", "size": 24, "interpolation": None},
    {"name": "resize", "size": 20, "interpolation": "bicubic", "max_size": None, "antialias": None},
    {"name": "random_erase", "p": 1, "value": "random", "inplace": True},
    {"name": "resize_center_crop_pil_image", "size": 16},
    {"name": "autoaug", "policy": "svhn", "interpolation": "bilinear", "fill": [1, 2, 3]},
    {"name": "randaug", "magnitude": 9.0, "magnitude_std": float("inf"), "fill": None},
    {"name": "trivialaug", "num_magnitude_bins": 31},
    {"name": "augmix", "severity": 5},
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec["name"])
def test_a_spec_treats_pillow_images_and_tensors_alike(photo, spec):
    untouched = copy.deepcopy(spec)
    transform = pickle.loads(pickle.dumps(create_transform(spec)))
    tensor = to_tensor(photo())
    torch.manual_seed(1)
    image = transform(Image.fromarray(photo()))
    torch.manual_seed(1)
    result = create_transform(OmegaConf.create(spec))(tensor)
    assert (image.mode, result.dtype) == ("RGB", torch.uint8)
    assert not torch.equal(result, tensor)
    assert torch.equal(to_tensor(np.asarray(image)), result) == (spec["name"] != "resize")
    assert torch.equal(tensor, to_tensor(photo()))
    assert spec == untouched


def test_a_list_runs_in_order_like_torchvision(photo):
    statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    specs = [{"name": "resize", "size": 32}, {"name": "center_crop", "size": 28}]
    specs += [{"name": "to_tensor"}, {"name": "normalize", **statistics}]
    theirs = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor()]
    theirs = transforms.Compose([*theirs, transforms.Normalize(**statistics)])
    image = Image.fromarray(photo())
    result = create_transform(specs)(image)
    torch.testing.assert_close(result, theirs(image), rtol=0, atol=1.01 / 255 / 0.224)
    assert create_transform(specs, torch.bfloat16)(image).dtype == torch.bfloat16


def test_tensors_are_not_antialiased_unless_asked(photo):
    image = to_tensor(photo()).float()
    for antialias in (None, False, True):
        ours = create_transform({"name": "resize", "size": [9, 9], "antialias": antialias})
        theirs = transforms.Resize([9, 9], antialias=bool(antialias))
        torch.testing.assert_close(ours(image), theirs(image))


def test_draws_differ_from_call_to_call(photo):
    transform = create_transform({"name": "random_crop", "size": 8})
    assert len({transform(Image.fromarray(photo())).tobytes() for _ in range(10)}) > 5


def test_a_mask_comes_back_in_its_own_kind(scene):
    transform = create_transform({"name": "crop_or_pad", "size": [62, 84]})
    mask = torch.from_numpy(scene().mask.astype(np.int64))
    _, padded = transform(to_tensor(scene().image), mask, ignore_label=-100)
    assert torch.equal(padded, torch.nn.functional.pad(mask, (0, 0, 1, 1), value=-100))
    _, image = transform(Image.fromarray(scene().image), Image.fromarray(scene().mask))
    assert (image.mode, image.getpixel((0, 0))) == ("L", 255)


@pytest.mark.parametrize("mp_type", ["float16", "torch.float16", torch.float16])
def test_to_dtype_casts_without_rescaling(photo, mp_type):
    image = to_tensor(photo())
    result = create_transform({"name": "to_dtype", "mp_type": mp_type})(image)
    torch.testing.assert_close(result, image.half())


def test_brightness_does_not_wrap():
    bright = torch.full((1, 2, 2), 250, dtype=torch.uint8)
    assert (create_transform({"name": "brightness", "p": 1, "delta": 10})(bright) == 260).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_standard_score_of_a_constant_image_is_zero(dtype):
    transform = create_transform(
        {"name": "normalize_data", "normalize_data_method": "standard_score"}
    )
    assert torch.equal(transform(torch.full((3, 4, 5), 7, dtype=dtype)), torch.zeros(3, 4, 5))


@pytest.mark.parametrize("turns", [-1, 1, 2, 7])
def test_a_batch_is_rotated_on_its_last_two_axes(turns):
    batch = torch.arange(120).reshape(2, 3, 4, 5)
    transform = create_transform({"name": "quarter_turns", "num_rotations": turns})
    torch.testing.assert_close(transform(batch), batch.rot90(turns, (2, 3)))


def test_the_adm_crop_keeps_a_square_square():
    image = np.zeros((120, 120), np.uint8)
    image[48:72, 48:72] = 255
    crop = create_transform({"name": "resize_center_crop_pil_image", "size": [20, 30]})
    rows, columns = np.nonzero(np.asarray(crop(Image.fromarray(image))) > 127)
    assert np.ptp(rows) == np.ptp(columns) == 5


def test_the_chain_and_the_defaults_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "seglab"):
        create_transform([{"name": "random_crop", "size": 8, "pad_if_needed": True}])
    said = {record.getMessage(): record.levelname for record in caplog.records}
    assert said["Transform: random_crop(size=8, pad_if_needed=True)"] == "INFO"
    assert said["random_crop: padding_mode takes its default, constant"] == "DEBUG"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "centre_crop", "size": 8}, "Did you mean 'center_crop'"),
        ({"name": "randaug", "magnitude_sd": 1}, "Did you mean 'magnitude_std'"),
        ({"size": 8}, "with a 'name'"),
        ({"name": "resize"}, "size is required"),
        ({"name": "to_dtype"}, "mp_type is required"),
        ({"name": "to_dtype", "mp_type": "print('evaluated')"}, "is not a dtype"),
    ],
)
def test_a_bad_spec_is_refused_when_it_is_built(spec, message, capsys):
    with pytest.raises(ConfigError, match=message):
        create_transform(spec)
    assert not capsys.readouterr().out
