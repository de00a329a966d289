"""Losses for the pixels that strokes leave unlabelled. Both go by the colours of the images."""

import torch
import torch.nn.functional as F
from torch import Tensor

STRIDE = 3
"""Both losses use every third pixel. The network's output stride is 4, so an even stride would
never supervise some of the upsampled positions, and objects would come out square and too small."""
NEIGHBOURS = ((0, 1), (1, 0), (2, 2), (2, -2))
"""The rows and columns from a used pixel to those that it is compared with."""
NEIGHBOUR_VARIANCE, STROKE_VARIANCE = 0.07, 0.15
"""The squared differences of normalised colour at which an affinity falls to 1/e."""
WEAK_AFFINITY = 0.135
"""A pixel whose affinity to the strokes is well below this looks like none of them."""


def pairwise_loss(logits: Tensor, images: Tensor) -> Tensor:
    """Return how often nearby pixels of a similar colour differ in class (Tang et al., 2018).

    It carries sparse labels outwards, until they meet an edge in the normalised `images`.
    """
    probs, colours = _sampled(logits, images).softmax(1), _sampled(images, images)
    (height, width), losses = colours.shape[2:], []
    for down, right in NEIGHBOURS:
        left, columns = max(-right, 0), width - abs(right)
        here = ..., slice(height - down), slice(left, left + columns)
        there = ..., slice(down, None), slice(left + right, left + right + columns)
        affinity = (-(colours[here] - colours[there]).square().mean(1) / NEIGHBOUR_VARIANCE).exp()
        losses.append((affinity * (1 - (probs[here] * probs[there]).sum(1))).mean())
    return torch.stack(losses).mean()


def background_loss(logits: Tensor, images: Tensor, strokes: Tensor, background: int) -> Tensor:
    """Push unlabelled pixels towards the background class, unless they have an object's colour.

    `strokes` is one-hot at the labelled pixels, and 0 elsewhere. Each pixel is compared with the
    mean colour of each class's strokes in each image. A batch that shows no object adds nothing.
    """
    areas = strokes.sum((2, 3))
    classes = torch.arange(strokes.shape[1], device=strokes.device)
    is_drawn, is_object = (areas > 0).flatten(), ((areas > 0) & (classes != background)).flatten()
    colours = F.interpolate(images.float(), strokes.shape[2:], mode="nearest-exact")
    means = torch.einsum("nkhw,nchw->nkc", strokes, colours) / areas.clamp(min=1)[..., None]
    pixels = _sampled(images, images).movedim(1, -1).flatten(0, 2)
    differences = torch.cdist(pixels, means.flatten(0, 1)).square() / images.shape[1]
    affinity = (-differences / STROKE_VARIANCE).exp() * is_drawn
    object_share = (affinity * is_object).sum(1) / (affinity.sum(1) + WEAK_AFFINITY)
    is_unlabelled = _sampled(strokes, images).sum(1).flatten() == 0
    losses = -_sampled(logits, images).log_softmax(1)[:, background].flatten()
    return (losses * (1 - object_share).square() * is_unlabelled).mean() * is_object.any()


def _sampled(planes: Tensor, images: Tensor) -> Tensor:
    """Return `planes` at every `STRIDE`-th pixel of `images`. Averaging would blur the edges."""
    size = [max(side // STRIDE, 3) for side in images.shape[2:]]
    return F.interpolate(planes.float(), size, mode="nearest-exact")
