"""Preprocessing and model as one `nn.Module` for ONNX export: raw pixels in, predictions out.

Image sizes are computed as tensors, so that the traced graph accepts images of any size.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Sample
from seglab.inference.predictor import Predictor
from seglab.io.pixels import HUGE, ORDINARY_VALUES, WHITE, low_and_gain
from seglab.transforms.builtin.cropping import AdmCrop, CenterCrop, CropOrPad
from seglab.transforms.builtin.garden import Fit
from seglab.transforms.builtin.normalising import Normalisation
from seglab.transforms.builtin.resizing import Rescale, Resize, Tile
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.pipeline import UNUSED_GENERATOR
from seglab.transforms.step import Step, as_size

CROPS = (CropOrPad, CenterCrop, AdmCrop)
ONNX_MODES = {"bilinear": "linear", "bicubic": "cubic"}
PROBE_LEVEL = 255


class Canvas:
    """A batch part-way through preprocessing, and where the original image lies within it.

    `values` is an (N, C, H, W) float tensor. `corner` and `extent` are the top left position and
    the size of the original image in it. `limit` is the largest pixel value, or None once the
    values have been normalised.
    """

    def __init__(self, values: Tensor, limit: float | None) -> None:
        self.values, self.limit = values, limit
        self.corner, self.extent = torch.zeros(2, dtype=torch.int64), self.size

    @property
    def size(self) -> Tensor:
        return _traceable(self.values.shape[2:])

    def apply(self, transform: Any) -> None:
        """Resize, crop, pad or repeat the images as `transform` does."""
        size = self.size
        if isinstance(transform, Rescale):
            scaled = size.double() * torch.tensor(transform.factor, dtype=torch.float64) + 0.5
            self._resize(scaled.long().clamp(min=1), "bilinear", True)
            return
        target = torch.tensor(as_size(transform.size))
        ratios = target.float() / size.float()
        if isinstance(transform, Resize):
            smooths = self.limit is not None if transform.antialias is None else transform.antialias
            self._resize(_resize_target(size, transform), transform.interpolation, smooths)
        elif isinstance(transform, Tile):
            grown: Any = torch.maximum(size, target)
            rows, columns = (torch.arange(grown[axis]) % size[axis] for axis in (0, 1))
            self.values = self.values.index_select(2, rows).index_select(3, columns)
        elif isinstance(transform, Fit):
            fitted = (size.float() * ratios.min()).round().long().clamp(min=1)
            self._resize(fitted if transform.preserve_aspect_ratio else target, "bilinear", False)
            start = (self.size - target).float() / 2
            self._crop_or_pad(start if transform.centered_crop else torch.zeros(2), target)
        else:
            if isinstance(transform, AdmCrop):
                self._resize((size.float() * ratios.max()).round().long(), "bicubic", True)
            start = (self.size - target).float() / 2
            if isinstance(transform, CenterCrop):
                start = torch.where(start > 0, start.round(), start.ceil())
            self._crop_or_pad(start, target)

    def _resize(self, size: Tensor, mode: str, antialias: bool) -> None:
        factor, edges = size.float() / self.size.float(), (self.corner, self.corner + self.extent)
        first, last = ((edge.float() * factor).round().long() for edge in edges)
        self.corner, self.extent = first, (last - first).clamp(min=1)
        self.values = _resize(self.values, size, mode, antialias)
        if self.limit is not None:
            self.values = self.values.round().clamp(0, self.limit)

    def _crop_or_pad(self, start: Tensor, size: Tensor) -> None:
        start = start.long()
        before, after = (-start).clamp(min=0), (start + size - self.size).clamp(min=0)
        margins: Any = (before[1], after[1], before[0], after[0])
        self.values = _cut(functional.pad(self.values, margins), start + before, size)
        self.corner = self.corner - start


class OnnxModel(nn.Module):
    """Preprocessing and model. It takes raw (N, H, W, C) images, then any extra inputs."""

    def __init__(self, predictor: Predictor, example: Sample) -> None:
        super().__init__()
        self.model, self.outputs = predictor.model, predictor.onnx_outputs
        self.ranges, self.nodata = predictor.dataset.pixel_range, predictor.dataset.nodata
        self.limit = float(np.iinfo(example.image.dtype).max)
        self.transforms = predictor.pipeline.transforms
        for name, transform in self.transforms:
            _check_exportable(name, transform, predictor.dataset.task_kind.target == "mask")
        self.affines = _affines(self.transforms, example)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the logits, the predicted classes and (for checking) the preprocessed images."""
        image, *extras = (layer.float() for layer in inputs)
        values = torch.cat([self._scale_pixels(image), *extras], 3).permute(0, 3, 1, 2)
        canvas = Canvas(values, self.limit)
        size = canvas.size
        for name, transform in self.transforms:
            if name not in self.affines:
                canvas.apply(transform)
            elif (affine := self.affines[name]) is None:
                layers = canvas.values.split([int(layer.shape[3]) for layer in inputs], 1)
                canvas.values, canvas.limit = torch.cat([*map(_standard_score, layers)], 1), None
            else:
                canvas.values, canvas.limit = canvas.values * affine[0] + affine[1], None

        def align(maps: Tensor) -> Tensor:
            if len(self.affines) == len(self.transforms):  # No transform changes the geometry.
                return maps
            return _resize(_cut(maps, canvas.corner, canvas.extent), size, "bilinear", False)

        with _AntialiasedResizes():
            logits = self.model(canvas.values)
        return *self.outputs(logits, align), canvas.values

    def _scale_pixels(self, image: Tensor) -> Tensor:
        """Rescale pixels from `dataset.pixel_range` and zero missing ones, as in training."""
        if self.ranges is None:
            return image
        low, gain = map(torch.from_numpy, low_and_gain(self.ranges))
        valid = image.abs() < HUGE  # False for NaN too.
        if self.nodata is not None and self.nodata != "auto":
            unmarked = image != self.nodata
            if self.nodata in ORDINARY_VALUES:
                unmarked = unmarked.float().amax(3, keepdim=True) > 0
            valid = valid & unmarked
        if self.nodata is not None:
            valid = valid.float().amin(3, keepdim=True) > 0
        levels = ((image - low) * gain).clamp(0, WHITE).round()
        return torch.where(valid, levels, torch.zeros_like(levels))


def _traceable(sides: Iterable[int]) -> Tensor:
    return torch.stack([torch.as_tensor(side) for side in sides])


def _check_exportable(name: str, transform: Step, predicts_masks: bool) -> None:
    if predicts_masks and isinstance(transform, CROPS):
        reason = "leaves part of the image without a prediction"
    elif isinstance(transform, Resize) and transform.interpolation not in ONNX_MODES:
        reason = f"uses {transform.interpolation} interpolation, and not bilinear or bicubic"
    elif isinstance(transform, Fit) and {transform.aug_scale_min, transform.aug_scale_max} != {1}:
        reason = "is random"
    elif not isinstance(transform, (Normalisation, Rescale, Resize, Fit, Tile, *CROPS)):
        reason = "has no ONNX form"
    else:
        return
    raise ConfigError(
        f"transforms.eval.{name} {reason}, so it cannot be exported. To apply it outside "
        f"the graph, add transforms.eval.{name}=null."
    )


def _affines(transforms: Iterable[tuple[str, Step]], example: Sample) -> dict[str, Tensor | None]:
    """Measure each normalisation's per-channel scale and offset on pixels of 0 and 255.

    Returns both in one tensor for each normalisation's name, or None if it is not affine.
    """

    def probe(like: Array) -> Array:
        return np.repeat(np.array([[[0], [PROBE_LEVEL]]], like.dtype), like.shape[2], axis=2)

    affines = {}
    for name, transform in transforms:
        if isinstance(transform, Normalisation):
            extras = {key: probe(values) for key, values in example.extras.items()}
            lazy = LazySample(Sample("probe", probe(example.image), extras=extras))
            transform.apply(lazy, UNUSED_GENERATOR)
            example = lazy.result()
            low, high = np.dstack([example.image, *example.extras.values()])[0].astype(np.float64)
            affine = torch.from_numpy(np.stack([(high - low) / PROBE_LEVEL, low])).float()
            is_affine = transform.affine(example.image.shape[2]) is not None
            affines[name] = affine[..., None, None] if is_affine else None
    return affines


def _standard_score(values: Tensor) -> Tensor:
    centred = values - values.mean((1, 2, 3), keepdim=True)
    count = torch.as_tensor(values[0].numel()).float()
    variance = centred.square().mean((1, 2, 3), keepdim=True) * count / (count - 1).clamp(min=1)
    return centred / variance.sqrt().clamp(min=1e-6)


def _resize_target(size: Tensor, transform: Resize) -> Tensor:
    if not isinstance(transform.size, int) and len(transform.size) == 2:
        return torch.tensor(transform.size)
    target = as_size(transform.size)[0] * size // size.min()
    if transform.max_size is None:
        return target
    capped = (transform.max_size * target // target.max()).clamp(min=1)
    return torch.where(target.max() > transform.max_size, capped, target)


def _cut(values: Tensor, start: Tensor, size: Tensor) -> Tensor:
    stop = start + size
    return values[:, :, start[0] : stop[0], start[1] : stop[1]]


def _resize(values: Tensor, size: Tensor, mode: str, antialias: bool) -> Tensor:
    shape = torch.cat([_traceable(values.shape[:2]), size])
    return _OnnxResize.apply(values, shape, mode, antialias)


class _AntialiasedResizes(TorchFunctionMode):
    """Lets ONNX export antialiased resizes in a model, such as of a ViT's position embedding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        antialiases = func is functional.interpolate and kwargs.get("antialias")
        if antialiases and isinstance(kwargs["size"], list | tuple) and not kwargs["align_corners"]:
            return _resize(args[0], _traceable(kwargs["size"]), kwargs["mode"], True)
        return func(*args, **kwargs)


class _OnnxResize(torch.autograd.Function):
    """A resize that exports with ONNX's `antialias` attribute, which PyTorch's exporter omits."""

    @staticmethod
    def forward(_: Any, values: Tensor, shape: Tensor, mode: str, antialias: bool) -> Tensor:
        return functional.interpolate(values, shape[2:].tolist(), mode=mode, antialias=antialias)

    @staticmethod
    def symbolic(graph: Any, values: Any, shape: Any, mode: str, antialias: bool) -> Any:
        unused = graph.op("prim::Constant")
        unused.setType(torch._C.OptionalType.ofTensor())
        resized = graph.op(
            "Resize",
            values,
            unused,
            unused,
            shape,
            mode_s=ONNX_MODES[mode],
            antialias_i=int(antialias),
            exclude_outside_i=int(antialias),
            cubic_coeff_a_f=-0.5 if antialias else -0.75,
        )
        return resized.setType(values.type().with_sizes([None] * 4))
