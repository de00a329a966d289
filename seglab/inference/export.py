"""Exporting a model to ONNX, and verifying the export against PyTorch before it is saved."""

from __future__ import annotations

import inspect
import io
import json
import logging
import math
import warnings
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seglab.core.errors import ConfigError, SeglabError
from seglab.core.files import OutputFolder
from seglab.core.formatting import for_shell
from seglab.core.sample import Array, Size
from seglab.inference.onnx_graph import OnnxModel
from seglab.inference.predictor import Predictor
from seglab.io.pixels import PixelType, Ranges, same_units
from seglab.models.creation import first_line
from seglab.transforms.builtin.cropping import AdmCrop
from seglab.transforms.builtin.normalising import Normalisation
from seglab.transforms.builtin.resizing import Rescale

log = logging.getLogger(__name__)

OPSET = 18
PREPARED = "prepared"
"""The name of a temporary ONNX output: the preprocessed images, used only to verify the export."""
TRACED_SIZE = (150, 203)
CHECKS = ((1, (224, 320)), (2, (331, 197)))
"""The (batch size, image size) pairs to verify. One makes the model pad, and neither is traced."""
LOGIT_TOLERANCE, INPUT_TOLERANCE, HALVING_TOLERANCE = 1e-3, 0.015, 0.1
"""How far ONNX may differ from PyTorch, as a fraction of the range of the logits or the images.

Resizing can differ by a grey level or two. `AdmCrop` halves repeatedly where ONNX resizes once.
"""

Inputs = dict[str, Array]
"""One (H, W, C) array for each input of the graph: `image`, and any extra inputs."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The command-line options of `seglab export`."""

    output: Path
    overwrite: bool = False
    dtype: PixelType | None = None
    extras_dtype: Literal["uint8", "uint16", "float32"] = "uint16"

    def __post_init__(self) -> None:
        if self.output.suffix.lower() != ".onnx" or self.output.is_dir():
            raise ConfigError(f"output={self.output} must name a file that ends in .onnx.")
        if not (find_spec("onnx") and find_spec("onnxruntime")):
            raise ConfigError("Export needs two more packages: pip install onnx onnxruntime")


def export_onnx(predictor: Predictor, options: ExportOptions, output: OutputFolder) -> None:
    """Export a predictor to ONNX on the CPU. Write the file only if its outputs match PyTorch's."""
    import onnx

    options = replace(options, dtype=_input_type(predictor, options.dtype))
    example = _example(predictor, options, TRACED_SIZE, seed=0)
    model = onnx.load_from_string(_traced(predictor, example))
    # Integer inputs were traced as int32, whatever their real dtype.
    for declared, values in zip(model.graph.input, example.values(), strict=False):
        declared.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = predictor.labels.num_classes
    onnx.helper.set_model_props(model, _metadata(predictor))
    content = model.SerializeToString()
    difference = max(_compare(content, predictor, options, *check) for check in CHECKS)
    model.graph.output.pop()
    output.write(options.output.name, content := model.SerializeToString())
    inputs = (f"{name} ({v.dtype}, N x H x W x {v.shape[2]})" for name, v in example.items())
    sizes = " and ".join(f"{height} x {width}" for _, (height, width) in CHECKS)
    log.info("Wrote %s (%.1f MB).", options.output, len(content) / 1e6)
    log.info("It takes %s, and gives %s.", " and ".join(inputs), " and ".join(predictor.onnx_axes))
    log.info("At %s, onnxruntime differs from PyTorch by %.1e of the range.", sizes, difference)
    if predictor.windows and _windows(predictor):
        log.info("The graph runs its input whole. Its metadata has the windows that predict uses.")
    elif predictor.windows:
        log.warning("The graph runs each resized image whole, where predict uses windows.")


def _input_type(predictor: Predictor, asked: PixelType | None) -> PixelType:
    dataset = predictor.dataset
    trained = dataset.pixel_type
    chosen = asked or trained or "uint8"
    can_scale = dataset.pixel_range is not None or chosen in ("uint8", "uint16")
    if not can_scale or (trained is not None and not same_units(chosen, trained)):
        raise ConfigError(
            f"dtype={chosen}: the model was trained on {trained or 'uint8 or uint16'} images. "
            f"Leave the key out, or set how to read the other type: dataset.pixel_type={chosen} "
            f"{for_shell('dataset.pixel_range=[LOW,HIGH]')}."
        )
    return chosen


def _example(predictor: Predictor, options: ExportOptions, size: Size, seed: int) -> Inputs:
    """Return a synthetic test image of smooth colour blobs, which is more realistic than noise."""
    generator = torch.Generator().manual_seed(seed)

    def blobs(channels: int, dtype: str, ranges: Ranges | None = None) -> Array:
        coarse = torch.rand(1, channels, 9, 9, generator=generator)
        levels = functional.interpolate(coarse, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
        low, high = np.reshape(ranges or (0, 65535 if dtype == "uint16" else 255), (-1, 2)).T
        values = low + levels * (high - low)
        if dtype != "float32":
            values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.ascontiguousarray(values, dtype)

    dataset = predictor.dataset
    extras = {name: blobs(count, options.extras_dtype) for name, count in dataset.fields.extras}
    return {"image": blobs(dataset.channels, str(options.dtype), dataset.pixel_range), **extras}


def _traced(predictor: Predictor, inputs: Inputs) -> bytes:
    model = OnnxModel(predictor, predictor.read(inputs["image"], inputs)).eval()
    arrays = (v if v.dtype.kind == "f" else v.astype(np.int32) for v in inputs.values())
    axes = {name: {0: "batch", 1: "height", 2: "width"} for name in inputs} | predictor.onnx_axes
    axes[PREPARED] = {0: "batch", 2: "rows", 3: "columns"}
    # The tracing exporter is the one that PyTorch 2.4 and later releases have in common.
    has_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
    choice: dict[str, Any] = {"dynamo": False} if has_dynamo else {}
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # Real tracing errors are caught by `_compare`.
            torch.onnx.export(
                model,
                tuple(torch.from_numpy(values)[None] for values in arrays),
                file,
                input_names=list(inputs),
                output_names=[*predictor.onnx_axes, PREPARED],
                dynamic_axes=axes,
                opset_version=OPSET,
                **choice,
            )
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise SeglabError(f"PyTorch cannot export this model: {first_line(error):.300}") from error
    return file.getvalue()


def _metadata(predictor: Predictor) -> dict[str, str]:
    return {
        "task": predictor.task,
        "class_names": json.dumps(predictor.labels.names),
        "class_colours": json.dumps(predictor.labels.colours),
        "preprocessing": str(predictor.pipeline),
        "pixel_range": json.dumps(predictor.dataset.pixel_range),
        "exif_orientation": json.dumps(bool(predictor.dataset.exif_orientation)),
        "windows": json.dumps(_windows(predictor)),
    }


def _windows(predictor: Predictor) -> dict[str, Any] | None:
    """Return the sliding windows of `predict`, in pixels of the image before it is rescaled.

    Returns None for a classifier, and for a pipeline that fits the whole image to some size,
    because the graph would fit each window to that size.
    """
    segmenter = getattr(predictor, "segmenter", None)
    geometry = [x for _, x in predictor.pipeline.transforms if not isinstance(x, Normalisation)]
    factors = [each.factor for each in geometry if isinstance(each, Rescale)]
    if segmenter is None or len(factors) < len(geometry):
        return None
    scale, windows = math.prod(factors), segmenter.large_image_windows.to_dict()
    sides = {name: [max(round(x / scale), 1) for x in pair] for name, pair in windows.items()}
    return sides | {"above_pixels": int(segmenter.largest_whole / scale**2)}


def _compare(
    model: bytes, predictor: Predictor, options: ExportOptions, count: int, size: Size
) -> float:
    """Raise unless ONNX agrees with PyTorch on `count` images. Return the logits' difference."""
    import onnxruntime

    samples = [_example(predictor, options, size, seed) for seed in range(1, count + 1)]
    feed = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        logits, given = session.run(["logits", PREPARED], feed)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise SeglabError(
            f"The exported model fails on an image of {size[0]} x {size[1]}, so nothing was "
            f"written: {first_line(error):.300}"
        ) from error
    prepared = [predictor.pipeline(predictor.read(each["image"], each)) for each in samples]
    wanted = np.stack([sample.image for sample in prepared]).transpose(0, 3, 1, 2)
    halves = any(isinstance(each, AdmCrop) for _, each in predictor.pipeline.transforms)
    tolerance = HALVING_TOLERANCE if halves else INPUT_TOLERANCE
    _check_close(given, wanted, tolerance, "preprocessed images")

    def align(maps: Tensor) -> Tensor:
        assert prepared[0].placement is not None
        unpadded = maps[(..., *prepared[0].placement.image.slices)]
        return functional.interpolate(unpadded, size, mode="bilinear")

    with torch.no_grad():
        expected = predictor.onnx_outputs(predictor.model(torch.from_numpy(given)), align)[0]
    return _check_close(logits, expected.numpy(), LOGIT_TOLERANCE, "logits")


def _check_close(found: Array, expected: Array, tolerance: float, name: str) -> float:
    gap = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
    share = float(gap / max(np.ptp(expected), np.abs(expected).max(), 1e-6))
    if not share <= tolerance:  # NaN fails too.
        raise SeglabError(
            f"The exported {name} differ from PyTorch's by {share:.2%} of their range, so nothing "
            "was written. A model whose code branches on its input cannot be exported."
        )
    return share
