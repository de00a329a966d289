"""The figures of a split: classes, sizes and channels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from seglab.check.split_check import SplitCheck
from seglab.index.class_balance import frequency_weights


@dataclass(frozen=True)
class SplitStatistics:
    """One split in plain types. Lists by class follow the order of the label scheme."""

    samples: int
    class_counts: list[int]
    """Pixels, or for classification images."""
    class_shares: list[float]
    samples_with_class: list[int]
    ignored_share: float
    sizes: list[dict[str, int]]
    """`width`, `height` and `samples`, commonest first."""
    mean: list[float]
    """Of each channel: the image's scaled to 0..1, then any dense maps in their own units."""
    std: list[float]

    @classmethod
    def of(cls, survey: SplitCheck) -> SplitStatistics:
        labels = survey.source.labels
        found, classes = survey.mask_values.by_class(labels), range(labels.num_classes)
        counts = [found[number] for number in classes]
        labelled = sum(counts) or 1
        mean, std = _channel_statistics(survey)
        return cls(
            samples=len(survey.source),
            class_counts=counts,
            class_shares=[count / labelled for count in counts],
            samples_with_class=[survey.samples_by_class[number] for number in classes],
            ignored_share=found[labels.ignore_label] / (found.total() or 1) if counts else 0.0,
            sizes=[
                {"width": width, "height": height, "samples": samples}
                for (height, width), samples in survey.sizes.most_common()
            ],
            mean=mean,
            std=std,
        )

    def class_weights(self) -> list[float]:
        """What `loss.frequency_power=-0.5` gives, to three digits."""
        weights = frequency_weights(self.class_counts, -0.5) if self.class_counts else ()
        return [float(f"{weight:.3g}") for weight in weights]

    def describe_sizes(self) -> str:
        """The one size, or the range of sizes, as width x height."""
        if len(self.sizes) <= 1:
            return "".join("{width}x{height}".format(**size) for size in self.sizes)
        ordered = sorted(self.sizes, key=lambda size: size["width"] * size["height"])
        least, most = ("{width}x{height}".format(**ordered[end]) for end in (0, -1))
        return f"{len(self.sizes):,} sizes, {least} to {most}"


def _channel_statistics(survey: SplitCheck) -> tuple[list[float], list[float]]:
    if not survey.measured:
        return [], []
    mean, square = np.divide(survey.moments, survey.measured)
    return mean.round(6).tolist(), np.sqrt((square - mean**2).clip(0)).round(6).tolist()
