"""Preprocessing and model as one `nn.Module` for ONNX export: raw pixels in, predictions out.

Image sizes are computed as tensors, so that the traced graph accepts images of any size.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Canvas:
    """A batch part-way through preprocessing, and where the original image lies within it.

    `values` is an (N, C, H, W) float tensor. `corner` and `extent` are the top left position and
    the size of the original image in it, which padding, cropping and resizing change.
    """

    values: Tensor
    corner: Tensor
    extent: Tensor
    limit: float | None
    """The largest pixel value, such as 255, or None once the values have been normalised."""

    @property
    def size(self) -> Tensor:
        return size_of(self.values)


class OnnxModel(nn.Module):
    """The module that is traced for ONNX export: preprocessing followed by the model.

    It takes unnormalised (N, H, W, C) images, followed by any extra inputs such as depth maps.
    """

    def __init__(self, predictor: Predictor, example: Sample) -> None:
        super().__init__()
        self.model, self.outputs = predictor.model, predictor.onnx_outputs
        self.ranges, self.nodata = predictor.dataset.pixel_range, predictor.dataset.nodata
        example = predictor.read(example.image, example.extras)
        self.limit = float(np.iinfo(example.image.dtype).max)
        self.transforms = predictor.pipeline.transforms
        for name, transform in self.transforms:
            _check_exportable(name, transform, predictor.dataset.task_kind.target == "mask")
        self.affines = _affines(self.transforms, example)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the logits, the predicted classes and (for checking) the preprocessed images."""
        image, *extras = (layer.float() for layer in inputs)
        values = torch.cat([self._scale_pixels(image), *extras], 3).permute(0, 3, 1, 2)
        size = size_of(values)
        canvas = Canvas(values, torch.zeros(2, dtype=torch.int64), size, self.limit)
        for name, transform in self.transforms:
            if name not in self.affines:
                canvas = _apply_geometry(canvas, transform)
            elif (affine := self.affines[name]) is None:
                layers = canvas.values.split([int(layer.shape[3]) for layer in inputs], 1)
                standardised = torch.cat([_standard_score(layer) for layer in layers], 1)
                canvas = replace(canvas, values=standardised, limit=None)
            else:
                canvas = replace(canvas, values=canvas.values * affine[0] + affine[1], limit=None)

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


def size_of(values: Tensor) -> Tensor:
    """Return the height and width of an (N, C, H, W) batch as a tensor, which can be traced."""
    return torch.stack([torch.as_tensor(side) for side in values.shape[2:]])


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


def _apply_geometry(canvas: Canvas, transform: Any) -> Canvas:
    """Resize, crop, pad or repeat the images as `transform` does, using traceable operations."""
    if isinstance(transform, Rescale):
        scaled = canvas.size.double() * torch.tensor(transform.factor, dtype=torch.float64) + 0.5
        return _resized(canvas, scaled.long().clamp(min=1), "bilinear", True)
    size, target = canvas.size, torch.tensor(as_size(transform.size))
    if isinstance(transform, Resize):
        antialias = canvas.limit is not None if transform.antialias is None else transform.antialias
        return _resized(canvas, _resize_target(size, transform), transform.interpolation, antialias)
    if isinstance(transform, Tile):
        grown: Any = torch.maximum(size, target)
        rows, columns = (torch.arange(grown[axis]) % size[axis] for axis in (0, 1))
        return replace(canvas, values=canvas.values.index_select(2, rows).index_select(3, columns))
    if isinstance(transform, Fit):
        fitted = (size.float() * (target.float() / size.float()).min()).round().long().clamp(min=1)
        fitted = fitted if transform.preserve_aspect_ratio else target
        canvas = _resized(canvas, fitted, "bilinear", False)
        if not transform.centered_crop:
            return _cropped_or_padded(canvas, torch.zeros_like(target), target)
    elif isinstance(transform, AdmCrop):
        covering = (size.float() * (target.float() / size.float()).max()).round().long()
        canvas = _resized(canvas, covering, "bicubic", True)
    start = (canvas.size - target).float() / 2
    if isinstance(transform, CenterCrop):
        start = torch.where(start > 0, start.round(), start.ceil())
    return _cropped_or_padded(canvas, start.long(), target)


def _resize_target(size: Tensor, transform: Resize) -> Tensor:
    if not isinstance(transform.size, int) and len(transform.size) == 2:
        return torch.tensor(transform.size)
    target = as_size(transform.size)[0] * size // size.min()
    if transform.max_size is None:
        return target
    capped = (transform.max_size * target // target.max()).clamp(min=1)
    return torch.where(target.max() > transform.max_size, capped, target)


def _resized(canvas: Canvas, size: Tensor, mode: str, antialias: bool) -> Canvas:
    values = _resize(canvas.values, size, mode, antialias)
    if canvas.limit is not None:
        values = values.round().clamp(0, canvas.limit)
    factor = size.float() / canvas.size.float()
    edges = (canvas.corner, canvas.corner + canvas.extent)
    first, last = ((edge.float() * factor).round().long() for edge in edges)
    return Canvas(values, first, (last - first).clamp(min=1), canvas.limit)


def _cropped_or_padded(canvas: Canvas, start: Tensor, size: Tensor) -> Canvas:
    """Crop a batch to `size` from position `start`, padding with zeros beyond its edges."""
    before, after = (-start).clamp(min=0), (start + size - canvas.size).clamp(min=0)
    margins: Any = (before[1], after[1], before[0], after[0])
    values = _cut(functional.pad(canvas.values, margins), start + before, size)
    return replace(canvas, values=values, corner=canvas.corner - start)


def _cut(values: Tensor, start: Tensor, size: Tensor) -> Tensor:
    stop = start + size
    return values[:, :, start[0] : stop[0], start[1] : stop[1]]


def _resize(values: Tensor, size: Tensor, mode: str, antialias: bool) -> Tensor:
    leading = torch.stack([torch.as_tensor(count) for count in values.shape[:2]])
    return _OnnxResize.apply(values, torch.cat([leading, size]), mode, antialias)


class _AntialiasedResizes(TorchFunctionMode):
    """Lets ONNX export antialiased resizes in a model, such as of a ViT's position embedding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        antialiases = func is functional.interpolate and kwargs.get("antialias")
        if antialiases and isinstance(kwargs["size"], list | tuple) and not kwargs["align_corners"]:
            size = torch.stack([torch.as_tensor(side) for side in kwargs["size"]])
            return _resize(args[0], size, kwargs["mode"], True)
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
