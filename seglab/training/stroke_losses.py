"""Losses for the pixels that strokes leave unlabelled. Both go by the colours of the images."""

import torch
import torch.nn.functional as F
from torch import Tensor

STRIDE = 3
"""Both losses use every third pixel. With an even stride, they would always meet the same places
between the network's coarse outputs, and objects would come out square and too small."""
NEIGHBOURS = ((0, 1), (1, 0), (2, 2), (2, -2))
"""The rows and columns from a used pixel to those that it is compared with."""
NEIGHBOUR_VARIANCE, STROKE_VARIANCE = 0.07, 0.15
"""The squared differences of normalised colour at which a likeness falls to 1/e."""
FAINT_LIKENESS = 0.135
"""A pixel whose likeness to the strokes is well below this looks like none of them."""


def pairwise_loss(logits: Tensor, images: Tensor) -> Tensor:
    """Return how often nearby pixels of a similar colour differ in class (Tang et al., 2018).

    It carries sparse labels outwards, until they meet an edge in the normalised `images`.
    """
    chances, colours = _sampled(logits, images).softmax(1), _sampled(images, images)
    (height, width), losses = colours.shape[2:], []
    for down, right in NEIGHBOURS:
        left, columns = max(-right, 0), width - abs(right)
        here = ..., slice(height - down), slice(left, left + columns)
        there = ..., slice(down, None), slice(left + right, left + right + columns)
        likeness = (-(colours[here] - colours[there]).square().mean(1) / NEIGHBOUR_VARIANCE).exp()
        losses.append((likeness * (1 - (chances[here] * chances[there]).sum(1))).mean())
    return torch.stack(losses).mean()


def background_loss(logits: Tensor, images: Tensor, strokes: Tensor, background: int) -> Tensor:
    """Take unlabelled pixels for the background, as far as their colour is like no object's.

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
    likeness = (-differences / STROKE_VARIANCE).exp() * is_drawn
    object_share = (likeness * is_object).sum(1) / (likeness.sum(1) + FAINT_LIKENESS)
    is_unlabelled = _sampled(strokes, images).sum(1).flatten() == 0
    losses = -_sampled(logits, images).log_softmax(1)[:, background].flatten()
    return (losses * (1 - object_share).square() * is_unlabelled).mean() * is_object.any()


def _sampled(planes: Tensor, images: Tensor) -> Tensor:
    """Return `planes` at every `STRIDE`-th pixel of `images`. Averaging would blur the edges."""
    size = [max(side // STRIDE, 3) for side in images.shape[2:]]
    return F.interpolate(planes.float(), size, mode="nearest-exact")
