"""Predicting an independent probability for each class, and writing the results to a CSV file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from seglab.core.sample import Array
from seglab.inference.predictor import ImageInput, Predictor
from seglab.tasks.classification.prediction import (
    ClassificationPredictor,
    ClassificationWriter,
    Probabilities,
)


@dataclass(frozen=True, eq=False)
class MultiLabel(Probabilities):
    """The prediction of a multi-label classifier: an independent probability for each class."""

    @property
    def classes(self) -> tuple[int, ...]:
        """The indices of the classes whose probability is above 0.5."""
        return tuple((self.probabilities > 0.5).nonzero()[0].tolist())

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the classes whose probability is above 0.5."""
        return tuple(self.labels.names[number] for number in self.classes)

    def __repr__(self) -> str:
        return f"MultiLabel({', '.join(map(repr, self.names))})"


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


class MultiLabelWriter(ClassificationWriter):
    """Writes predictions.csv, with a row for each image and a probability column for each class."""

    def header(self) -> tuple[str, ...]:
        return "file", "classes", *self.predictor.labels.names

    def write_image(self, predictor: Predictor, name: str, path: Path) -> tuple[Any, ...]:
        result = predictor(path)
        return name, "|".join(result.names), *result.probabilities.round(6).tolist()
