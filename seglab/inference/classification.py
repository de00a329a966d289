"""An image's class probabilities: predicting them, and writing them as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Sample
from seglab.inference.destination import TABLE, PredictOptions
from seglab.inference.job import Job
from seglab.inference.predictor import ImageInput, Predictor
from seglab.inference.segmenter import Watcher
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.io.tables import as_csv
from seglab.labels import LabelScheme
from seglab.models.devices import device_of


class Classifier:
    """Runs a classification model, on the mirror image too if asked."""

    def __init__(
        self, model: nn.Module, windows: Windows | None = None, tta: TTA | None = None
    ) -> None:
        self.model = model
        self.tta = tta or TTA()
        if windows is not None:
            raise ConfigError("tiling=windows is for segmentation. Use tiling=off to classify.")
        if self.tta.rescales:
            raise ConfigError("tta.scales is for segmentation. A classifier takes tta.flip only.")

    def describe(self) -> dict[str, Any]:
        """How predictions are made, for the scores' protocol."""
        return {"windows": None, "tta": self.tta.describe()}

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """The (N, K) logits of the mean class probabilities of (N, C, H, W) images."""
        images = images.to(device_of(self.model)).float()
        views = [images, images.flip(-1)] if self.tta.flip else [images]
        return self.mean([self.model(view).float() for view in views])

    @staticmethod
    def mean(logits: Sequence[Tensor]) -> Tensor:
        """The logarithms of the mean of the probabilities that each of these logits gives."""
        return torch.stack(list(logits)).log_softmax(-1).logsumexp(0).log_softmax(-1)


@dataclass(frozen=True, eq=False)
class Probabilities:
    """How probable each class is for an image."""

    probabilities: Array
    labels: LabelScheme

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        """The most probable classes by name, best first."""
        ranked = np.argsort(-self.probabilities, kind="stable")[:count]
        return [(self.labels.names[number], float(self.probabilities[number])) for number in ranked]


@dataclass(frozen=True, eq=False)
class Classification(Probabilities):
    """The probabilities of classes of which an image has exactly one."""

    @property
    def label(self) -> int:
        """The number of the most probable class."""
        return int(self.probabilities.argmax())

    @property
    def name(self) -> str:
        """The name of the most probable class."""
        return self.labels.names[self.label]

    @property
    def probability(self) -> float:
        """The probability of that class."""
        return float(self.probabilities[self.label])

    def __repr__(self) -> str:
        return f"Classification({self.name!r}, probability {self.probability:.3f})"


class ClassificationPredictor(Predictor):
    """Gives a `Classification`, and writes one table for all images."""

    def __call__(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Any:
        sample = self.read(image, extras)
        return self.result(sample, self.predict(sample, self.members))

    @classmethod
    def engine_for(
        cls, model: nn.Module, labels: LabelScheme, windows: Windows | None, tta: TTA | None = None
    ) -> Classifier:
        return Classifier(model, windows, tta)

    def predict(
        self, sample: Sample, members: Sequence[Predictor], watcher: Watcher | None = None
    ) -> Tensor:
        each = []
        for member in members:
            _, images, normalise = member.prepare(sample)
            each.append(member.engine.predict(normalise(images))[0])
        return self.engine.mean(each).cpu()

    def header(self) -> tuple[str, ...]:
        """The titles of the table's columns, after that of the files."""
        return "class", "label", "probability"

    def cells(self, result: Any) -> tuple[Any, ...]:
        """A result under those titles."""
        return result.name, result.label, round(result.probability, 6)

    def result(self, sample: Sample, prediction: Tensor) -> Probabilities:
        return Classification(prediction.exp().numpy(), self.labels)

    def files(self, images: Mapping[str, Path], options: PredictOptions) -> dict[str, list[str]]:
        return {name: [TABLE] for name in images}

    def write(self, job: Job) -> None:
        if rows := job.each(self, lambda lane, name, path: (name, *self.cells(lane(path)))):
            job.write(TABLE, as_csv(("file", *self.header()), rows.values()))
