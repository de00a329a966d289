"""Predicting the class probabilities of images, and writing the predictions to a CSV file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Sample
from seglab.inference.predict import TABLE, Writer
from seglab.inference.predictor import ImageInput, Predictor
from seglab.labels import LabelScheme
from seglab.models.devices import device_of


@dataclass(frozen=True, eq=False)
class Probabilities:
    """The predicted probability of each class for one image."""

    probabilities: Array
    labels: LabelScheme

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        """Return the names and probabilities of the most probable classes, best first."""
        ranked = np.argsort(-self.probabilities, kind="stable")[:count]
        return [(self.labels.names[number], float(self.probabilities[number])) for number in ranked]


class Classification(Probabilities):
    """A single-label prediction: the likeliest class's index (`label`), name and probability."""

    @property
    def label(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def name(self) -> str:
        return self.labels.names[self.label]

    @property
    def probability(self) -> float:
        return float(self.probabilities[self.label])

    def __repr__(self) -> str:
        return f"Classification({self.name!r}, probability {self.probability:.3f})"


class MultiLabel(Probabilities):
    """A multi-label prediction: the indices and names of the classes above a probability of 0.5."""

    @property
    def classes(self) -> tuple[int, ...]:
        return tuple((self.probabilities > 0.5).nonzero()[0].tolist())

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.labels.names[number] for number in self.classes)

    def __repr__(self) -> str:
        return f"MultiLabel({', '.join(map(repr, self.names))})"


@dataclass(frozen=True, repr=False, eq=False)
class ClassificationPredictor(Predictor):
    """Runs a single-label classifier. Call it on an image to get a `Classification` result."""

    onnx_axes: ClassVar = {"logits": {0: "batch"}, "classes": {0: "batch"}}

    def __post_init__(self) -> None:
        if self.windows is not None:
            raise ConfigError("tiling=windows is for segmentation. Use tiling=off to classify.")
        if self.tta.rescales:
            raise ConfigError("tta.scales is for segmentation. A classifier takes tta.flip only.")

    def __call__(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Any:
        log_probabilities = self.logits(self.read(image, extras), self.members)
        return Classification(log_probabilities.exp().numpy(), self.labels)

    @torch.no_grad()
    def run(self, images: Tensor) -> Tensor:
        """Return a preprocessed batch's logits. With `tta.flip`, average in the mirrored images."""
        images = images.to(device_of(self.model)).float()
        views = [images, images.flip(-1)] if self.tta.flip else [images]
        return self._mean(torch.stack([self.model(view).float() for view in views]))

    def logits(self, sample: Sample, members: Sequence[Any]) -> Tensor:
        """Return one sample's class logits, averaged over the ensemble predictors in `members`."""
        each = [member.run(member.prepare(sample)[1].read())[0] for member in members]
        return self._mean(torch.stack(each)).cpu()

    def _mean(self, logits: Tensor) -> Tensor:
        """Average several predictions (axis 0) as probabilities, and return the mean as logits."""
        return logits.log_softmax(-1).logsumexp(0).log_softmax(-1)

    def onnx_outputs(self, logits: Tensor, align: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        return logits, logits.argmax(1)


class MultiLabelPredictor(ClassificationPredictor):
    """Runs a multi-label classifier. Call it on an image to get a `MultiLabel` result."""

    def __call__(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> MultiLabel:
        log_odds = self.logits(self.read(image, extras), self.members)
        return MultiLabel(log_odds.double().sigmoid().numpy(), self.labels)

    def _mean(self, logits: Tensor) -> Tensor:
        # Average in log space: probabilities would round to 0 or 1, losing the ranking for mAP.
        return logsigmoid(logits).logsumexp(0) - logsigmoid(-logits).logsumexp(0)

    def onnx_outputs(self, logits: Tensor, align: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        return logits, (logits > 0).long()


class ClassificationWriter(Writer):
    """Writes predictions.csv for `seglab predict`, with each image's class and its probability."""

    def header(self) -> tuple[str, ...]:
        return "file", "class", "label", "probability"

    def file_names(self) -> dict[str, list[str]]:
        if self.options.is_editable or self.options.objects:
            raise ConfigError(
                "format=labelme, format=coco and objects=true need masks, but this checkpoint is a "
                f"classifier. Leave the key out: {TABLE} will have the class of each image."
            )
        return {name: [TABLE] for name in self.images}

    def write_image(self, predictor: Predictor, name: str, path: Path) -> tuple[Any, ...]:
        result = predictor(path)
        return name, result.name, result.label, round(result.probability, 6)

    def finish(self, results: list[Any]) -> None:
        if results:
            self.write_table(TABLE, self.header(), results)


class MultiLabelWriter(ClassificationWriter):
    """Writes predictions.csv, with a row for each image and a probability column for each class."""

    def header(self) -> tuple[str, ...]:
        return "file", "classes", *self.predictor.labels.names

    def write_image(self, predictor: Predictor, name: str, path: Path) -> tuple[Any, ...]:
        result = predictor(path)
        return name, "|".join(result.names), *result.probabilities.round(6).tolist()
