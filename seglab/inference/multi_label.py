"""Each class's own probability for an image, where an image may have several classes or none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from seglab.core.sample import Sample
from seglab.inference.classification import ClassificationPredictor, Classifier, Probabilities
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme

BETWEEN_NAMES = "|"


class MultiLabelClassifier(Classifier):
    """Gives the log-odds of each class."""

    @staticmethod
    def mean(logits: Sequence[Tensor]) -> Tensor:
        # Probabilities would round to 0 or 1, and lose the ranking that the score rests on.
        each = torch.stack(list(logits))
        return logsigmoid(each).logsumexp(0) - logsigmoid(-each).logsumexp(0)


@dataclass(frozen=True, eq=False)
class MultiLabel(Probabilities):
    """How probable each class is for an image, whatever its other classes are."""

    @property
    def classes(self) -> tuple[int, ...]:
        """The numbers of the classes that are more likely than not."""
        return tuple((self.probabilities > 0.5).nonzero()[0].tolist())

    @property
    def names(self) -> tuple[str, ...]:
        """The names of those classes."""
        return tuple(self.labels.names[number] for number in self.classes)

    def __repr__(self) -> str:
        return f"MultiLabel({', '.join(map(repr, self.names))})"


class MultiLabelPredictor(ClassificationPredictor):
    """Gives a `MultiLabel`, and writes one table with a column for each class."""

    @classmethod
    def engine_for(
        cls, model: nn.Module, labels: LabelScheme, windows: Windows | None, tta: TTA | None = None
    ) -> Classifier:
        return MultiLabelClassifier(model, windows, tta)

    @staticmethod
    def decide(logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def result(self, sample: Sample, prediction: Tensor) -> MultiLabel:
        return MultiLabel(prediction.double().sigmoid().numpy(), self.labels)

    def header(self) -> tuple[str, ...]:
        return ("classes", *self.labels.names)

    def cells(self, result: Any) -> tuple[Any, ...]:
        return (BETWEEN_NAMES.join(result.names), *result.probabilities.round(6).tolist())
