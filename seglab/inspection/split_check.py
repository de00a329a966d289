"""One pass over a split that keeps only totals and faults."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from seglab.errors import Fault
from seglab.inspection.sample_check import SampleCheck
from seglab.inspection.value_counts import Value, ValueCounts, meanings
from seglab.labels import Colour
from seglab.sample import Array, Size
from seglab.sources.base import Source


@dataclass
class SplitCheck:
    """What the samples of one split add up to."""

    source: Source
    samples_read: int = 0
    faults: list[Fault] = field(default_factory=list)
    damaged: list[Fault] = field(default_factory=list)
    predicted: list[Fault] = field(default_factory=list)
    suspects: dict[str, int] = field(default_factory=dict)
    """The sample that each faulty file belongs to."""
    tally: ValueCounts = field(default_factory=ValueCounts)
    undamaged: ValueCounts = field(default_factory=ValueCounts)
    palette: dict[tuple[Colour, int], str] = field(default_factory=dict)
    """Each colour and index that palette masks pair, with a mask that does."""
    samples_by_class: Counter[int] = field(default_factory=Counter)
    unlabelled: list[int] = field(default_factory=list)
    """Samples whose every pixel is ignored."""
    sizes: Counter[Size] = field(default_factory=Counter)
    readable: list[int] = field(default_factory=list)
    moments: Array | float = 0.0
    """The samples' moments, each multiplied by its pixel count."""

    def __post_init__(self) -> None:
        self._meanings: dict[Value, int] = meanings(self.source.labels)

    @property
    def has_unknown_labels(self) -> bool:
        """Whether any mask holds a value that the scheme lacks."""
        return not self.tally.pixels.keys() <= self._meanings.keys()

    def add(self, sample: SampleCheck) -> None:
        """Take in one more sample."""
        damage = [sample.damage] if sample.damage else []
        self.samples_read += 1
        self.faults += sample.faults
        self.damaged += damage
        self.predicted += sample.predicted
        self.suspects.update({fault.file: sample.index for fault in sample.faults + damage})
        self.tally.add(sample.values)
        self.palette |= sample.palette
        if not damage:
            self.undamaged.add(sample.values)
        classes = {self._meanings.get(value) for value in sample.values}
        self.samples_by_class.update(number for number in classes if number is not None)
        if classes == {self.source.labels.ignore_label} and self.source.labels.num_classes:
            self.unlabelled.append(sample.index)
        if sample.size and sample.moments is not None:
            height, width = sample.size
            self.sizes[sample.size] += 1
            self.readable.append(sample.index)
            self.moments = self.moments + sample.moments * height * width
