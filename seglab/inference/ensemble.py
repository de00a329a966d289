"""Several trained models as one, by the mean of their class probabilities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seglab.errors import ConfigError
from seglab.inference.classifier import Classifier
from seglab.inference.predictor import Picture, Predictor
from seglab.inference.results import Classification, Segmentation
from seglab.inference.segmenter import Segmenter, Watcher, choose_classes
from seglab.labels import LabelScheme
from seglab.sample import Array, Sample, TaskName


@dataclass(frozen=True, repr=False)
class Ensemble:
    """Call it as a `Predictor`. Each member prepares the picture in its own way."""

    members: Sequence[Predictor]

    @property
    def task(self) -> TaskName:
        return self.members[0].task

    @property
    def labels(self) -> LabelScheme:
        return self.members[0].labels

    def __call__(
        self, picture: Picture, extras: Mapping[str, Array] | None = None
    ) -> Segmentation | Classification:
        """The prediction. `extras` are the maps, such as depth, of a picture in memory."""
        first = self.members[0]
        sample = first.read(picture, extras)
        return first.result(sample, *self.predict(sample))

    @torch.no_grad()
    def predict(self, sample: Sample, watcher: Watcher | None = None) -> tuple[Sample, Tensor]:
        """The sample as the first member prepares it, and its class map or log-probabilities."""
        prepared = [member.prepare(sample) for member in self.members]
        first = prepared[0][0]
        logarithms, views = [], []
        for member, (own, images, normalise) in zip(self.members, prepared, strict=True):
            if isinstance(member.engine, Classifier):
                logarithms.append(member.engine.predict(normalise(images))[0])
                continue
            assert isinstance(member.engine, Segmenter) and own.placement and first.placement
            if own.placement.source != first.placement.source:
                raise ConfigError(
                    "These runs crop or resize the ground truth in different ways, so their "
                    "predictions cannot be averaged. Give a folder of runs that agree, or one run."
                )
            views += member.engine.views(images[0], own.placement, normalise)
        if logarithms:
            return first, torch.stack(logarithms).logsumexp(0).log_softmax(0).cpu()
        assert first.placement is not None
        size = first.placement.source.size
        return first, choose_classes(views, size, self.labels.num_classes, watcher).cpu()

    def __repr__(self) -> str:
        return f"Ensemble({len(self.members)} runs, {self.task}, {self.labels.num_classes} classes)"
