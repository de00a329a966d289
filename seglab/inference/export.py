"""Writing a model as ONNX, and checking it against PyTorch before it is kept."""

from __future__ import annotations

import inspect
import io
import json
import logging
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seglab.errors import ConfigError, SeglabError
from seglab.inference.graph import RawModel
from seglab.inference.outputs import drafted
from seglab.inference.predictor import Predictor
from seglab.inference.segmenter import class_logits
from seglab.sample import Array, Sample, Size

log = logging.getLogger(__name__)

OPSET = 18
OUTPUTS = ("logits", "classes")
TRACED_SIZE = (150, 203)
CHECKS = ((1, (224, 320)), (2, (331, 197)))
"""Batch and image sizes: one that needs no padding and one that does, neither of them traced."""
EXACT_TOLERANCE = 1e-3
RESIZED_TOLERANCE = 0.05
"""Where the recipe resizes whole numbers, the two resamplers can differ by a grey level."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The keys of `seglab export`."""

    output: Path
    overwrite: bool = False
    dtype: Literal["uint8", "uint16"] = "uint8"
    extras_dtype: Literal["uint8", "uint16", "float32"] = "uint16"

    def __post_init__(self) -> None:
        if self.output.suffix.lower() != ".onnx" or self.output.is_dir():
            raise ConfigError(f"output={self.output} must name a file that ends in .onnx.")
        if not (find_spec("onnx") and find_spec("onnxruntime")):
            raise ConfigError("Export needs two more packages: pip install onnx onnxruntime")


def export_onnx(predictor: Predictor, options: ExportOptions) -> None:
    """Write the predictor, which must be on the CPU, if onnxruntime gives its results."""
    example = _example(predictor, options, TRACED_SIZE, seed=0)
    content = _described(_traced(RawModel(predictor, example), example), predictor, example)
    difference = max(_compare(content, predictor, options, *check) for check in CHECKS)
    resizes = not all(step.normalises for _, step in predictor.pipeline.steps)
    if not difference <= (RESIZED_TOLERANCE if resizes else EXACT_TOLERANCE):
        raise SeglabError(
            f"The exported logits differ from PyTorch's by {difference:.2%} of their range, so "
            "nothing was written. The model may take a branch that depends on its input."
        )
    with drafted(options.output) as draft:
        draft.write_bytes(content)
    log.info(
        "Wrote %s (%.1f MB). Input: image, %s, (N, H, W, %d), of any size. Outputs: %s.\n"
        "Under onnxruntime, at %s, its logits are within %.1e of PyTorch's, relative to their range.",
        *(options.output, len(content) / 1e6, options.dtype, predictor.dataset.channels),
        *(", ".join(OUTPUTS), " and ".join(f"{h} x {w}" for _, (h, w) in CHECKS), difference),
    )
    if predictor.windows:
        log.info("The graph runs whole images: tiling=windows is not part of it.")


def _inputs(sample: Sample) -> dict[str, Array]:
    return {"image": sample.image, **sample.extras}


def _example(predictor: Predictor, options: ExportOptions, size: Size, seed: int) -> Sample:
    """Smooth blobs of colour, which a model answers more as it would a picture than noise."""
    generator = torch.Generator().manual_seed(seed)

    def blobs(channels: int, dtype: str) -> Array:
        coarse = torch.rand(1, channels, 9, 9, generator=generator)
        levels = functional.interpolate(coarse, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
        return np.ascontiguousarray(levels * (65535 if dtype == "uint16" else 255), dtype)

    dataset = predictor.dataset
    extras = {name: blobs(count, options.extras_dtype) for name, count in dataset.fields.extras}
    return Sample("example", blobs(dataset.channels, options.dtype), extras=extras)


def _traced(model: RawModel, example: Sample) -> bytes:
    inputs = _inputs(example)
    plane = {0: "batch", 1: "height", 2: "width"}
    axes = dict.fromkeys(inputs, plane) | {name: {0: "batch"} for name in OUTPUTS}
    if model.segments:
        axes |= {"logits": {0: "batch", 2: "height", 3: "width"}, "classes": plane}
    # The tracing exporter is the one that PyTorch 2.4 and later releases have in common.
    has_two = "dynamo" in inspect.signature(torch.onnx.export).parameters
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # The comparison finds what they only suspect.
            torch.onnx.export(
                model.eval(),
                tuple(
                    torch.from_numpy(values.astype(np.int32))[None] for values in inputs.values()
                ),
                file,
                input_names=list(inputs),
                output_names=list(OUTPUTS),
                dynamic_axes=axes,
                opset_version=OPSET,
                **({"dynamo": False} if has_two else {}),
            )
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise SeglabError(f"PyTorch cannot export this model: {_first_line(error)}") from error
    return file.getvalue()


def _described(content: bytes, predictor: Predictor, example: Sample) -> bytes:
    """Add the classes, and give the inputs their real types: the tracer knows no uint16."""
    import onnx

    model, labels = onnx.load_from_string(content), predictor.labels
    for declared, values in zip(model.graph.input, _inputs(example).values(), strict=False):
        declared.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = labels.num_classes
    metadata = {
        "task": predictor.task,
        "class_names": json.dumps(labels.names),
        "class_colours": json.dumps(labels.colours),
        "preprocessing": str(predictor.pipeline),
    }
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _compare(
    content: bytes, predictor: Predictor, options: ExportOptions, count: int, size: Size
) -> float:
    """The largest difference from the real preprocessing and model, over the logits' range."""
    import onnxruntime

    samples = [_example(predictor, options, size, seed) for seed in range(1, count + 1)]
    expected = torch.cat([_logits(predictor, sample) for sample in samples]).numpy()
    feed = {name: np.stack([_inputs(s)[name] for s in samples]) for name in _inputs(samples[0])}
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        (logits,) = session.run(["logits"], feed)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise SeglabError(
            f"The exported model fails on an image of {size[0]} x {size[1]}, so nothing was "
            f"written: {_first_line(error)}"
        ) from error
    if logits.shape != expected.shape or not np.isfinite(logits).all():
        return np.inf
    return float(np.abs(logits - expected).max() / max(np.ptp(expected), 1e-6))


@torch.no_grad()
def _logits(predictor: Predictor, sample: Sample) -> Tensor:
    prepared = predictor.pipeline(sample)
    images = torch.from_numpy(prepared.image).permute(2, 0, 1)[None]
    logits = predictor.model(images)
    if prepared.placement is None:
        return logits
    shown = class_logits(logits, images)[(..., *prepared.placement.image.slices)]
    return functional.interpolate(shown, sample.size, mode="bilinear")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
