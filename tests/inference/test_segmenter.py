"""Windows, enlarging and test-time augmentation, each against the plain full-size computation."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from seglab.config.build import construct
from seglab.core.errors import ConfigError
from seglab.core.sample import Box, Placement
from seglab.inference.predictor import TTA
from seglab.inference.windows import Windows, blend, spans
from seglab.tasks.segmentation import segmenter as module
from seglab.tasks.segmentation.segmenter import Segmenter, choose_classes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_pieces(monkeypatch):
    """Make tiny images span many strips and panels."""
    monkeypatch.setattr(module, "LOGITS_IN_A_STRIP", 1000)
    monkeypatch.setattr(module, "LOGITS_IN_A_PANEL", 1)


def watched(model):
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def mask_of(segmenter, image, place=None):
    place = place or Placement.whole(image.shape[2:])
    (views,) = segmenter.views(image, [place.image])
    return choose_classes(views, place.source.size, segmenter.classes)


def resized(images, size):
    return functional.interpolate(images, size, mode="bilinear", align_corners=False)


def assert_is_best_class(prediction, scores):
    """Rounding may break a near tie either way, so compare the chosen class's score."""
    assert prediction.shape == scores.shape[1:]
    chosen = scores.gather(0, prediction[None].long())[0]
    assert (scores.max(0).values - chosen).max() < 1e-4


def test_windows_equal_the_whole_image_for_a_pointwise_model():
    model, image = nn.Conv2d(3, 5, 1), torch.randn(1, 3, 65, 97)
    prediction = mask_of(Segmenter(model, Windows.of(32)), image)
    assert torch.equal(prediction.long(), model(image)[0].argmax(0))


@pytest.mark.parametrize("seed", range(30))
def test_any_windows_and_placement_agree_with_the_full_size_computation(seed, small_pieces):
    rng = np.random.default_rng(seed)
    height, width, *truth = rng.integers(1, 90, 4).tolist()
    size = rng.integers(4, 40, 2)
    windows = Windows(tuple(size.tolist()), tuple(rng.integers(3, size + 1).tolist()), 3)
    top, left = rng.integers(0, 5, 2).tolist()
    place = Placement(Box(0, 0, *truth), Box(top, left, height, width))
    model, image = nn.Conv2d(3, 5, 1), torch.randn(1, 3, top + height + 2, left + width + 3)
    expected = resized(model(image)[..., top : top + height, left : left + width], truth)[0]
    for chosen in (windows, None):
        assert_is_best_class(mask_of(Segmenter(model, chosen), image, place), expected)


@pytest.mark.parametrize("columns", [range(97), range(30, 55)])
def test_blending_is_the_weighted_mean_of_the_windows(columns):
    model, image = nn.Conv2d(3, 4, 7, padding=3), torch.randn(3, 65, 97)

    def run(places):
        crops = [image[:, y.start : y.stop, x.start : x.stop] for y, x in places]
        return model(torch.stack(crops)).detach()

    fade = torch.sin(torch.pi * (torch.arange(32) + 0.5) / 32) ** 2
    total, weight = torch.zeros(4, 65, 97), torch.zeros(65, 97)
    for top in (0, 12, 24, 33):
        for left in (0, 20, 40, 60, 65):
            logits = run([(range(top, top + 32), range(left, left + 32))])[0]
            total[:, top : top + 32, left : left + 32] += logits * fade.outer(fade)
            weight[top : top + 32, left : left + 32] += fade.outer(fade)
    bands = blend(run, (65, 97), columns, Windows((32, 32), (12, 20), 3))
    expected = (total / weight)[..., columns.start : columns.stop]
    torch.testing.assert_close(torch.cat(list(bands), dim=1), expected, atol=1e-5, rtol=0)


def test_a_window_fades_into_its_neighbour_without_a_step():
    (_, first), _ = spans(224, 128, 96)
    assert first[:96].eq(1).all()
    assert first.diff().abs().max() < 0.1
    assert first[-1] < 0.001


def test_each_window_runs_once_in_full_batches():
    model = nn.Conv2d(3, 2, 1)
    shapes = watched(model)
    mask_of(Segmenter(model, Windows.of(32, 16, batch_size=4)), torch.randn(1, 3, 64, 64))
    assert shapes == [(4, 3, 32, 32), (4, 3, 32, 32), (1, 3, 32, 32)]


def test_an_image_too_large_to_run_whole_gets_windows_and_says_so():
    model, image = nn.Conv2d(1, 2, 1), torch.randn(1, 1, 1100, 4000)
    shapes = watched(model)
    segmenter = Segmenter(model)
    assert segmenter.automatic is None
    prediction = mask_of(segmenter, image)
    assert set(shapes) == {(1, 1, 1024, 1024)}
    assert segmenter.automatic.size == (1024, 1024)
    assert_is_best_class(prediction, model(image)[0])


def test_a_device_that_runs_out_of_memory_gets_windows():
    class SmallDevice(nn.Identity):
        def forward(self, images):
            if images.shape[-1] > 1024:
                raise torch.cuda.OutOfMemoryError
            return images

    image = torch.randn(1, 3, 8, 1500)
    assert_is_best_class(mask_of(Segmenter(SmallDevice()), image), image[0])


def test_one_logit_is_thresholded_at_zero():
    logits = torch.tensor([-0.2, 0.0, 0.2, 0.7]).view(1, 1, 1, 4)
    assert mask_of(Segmenter(nn.Identity()), logits).tolist() == [[0, 0, 1, 1]]


def test_class_numbers_past_255_are_kept():
    logits = functional.one_hot(torch.tensor([[[3, 299]]]), 300).permute(0, 3, 1, 2).float()
    assert mask_of(Segmenter(nn.Identity()), logits).tolist() == [[3, 299]]


def test_flip_averages_the_probabilities_of_the_image_and_its_flip():
    model, image = nn.Conv2d(3, 5, 3, padding=1), torch.randn(1, 3, 20, 31)
    expected = model(image).softmax(1) + model(image.flip(-1)).flip(-1).softmax(1)
    assert_is_best_class(mask_of(Segmenter(model, tta=TTA(flip=True)), image), expected[0])


@pytest.mark.parametrize("windows", [None, Windows.of(16)])
def test_scales_average_their_probabilities(windows, small_pieces):
    kernel = 1 if windows else 3
    model, image = nn.Conv2d(3, 5, kernel, padding=kernel // 2), torch.randn(1, 3, 40, 120)
    expected = sum(
        resized(model(resized(image, size)), (40, 120)).softmax(1)
        for size in [(20, 60), (40, 120), (70, 210)]
    )
    segmenter = Segmenter(model, windows, TTA(scales=(0.5, 1, 1.75)))
    assert_is_best_class(mask_of(segmenter, image), expected[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Windows.of(32, 33), "leaves gaps"),
        (lambda: construct(Windows.of, {"size": [8, 0]}, "tiling"), "tiling.size=.* is not valid"),
        (lambda: TTA(scales=()), "scales must be"),
        (lambda: TTA(scales=(1, 512)), "scales must be"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
