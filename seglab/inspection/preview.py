"""`seglab preview`: draw augmented samples as the model receives them, for one or more configs."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from seglab.core.errors import ConfigError, Fault
from seglab.core.files import OutputFolder
from seglab.core.formatting import counted
from seglab.core.sample import Array, Sample
from seglab.core.value_ranges import Range, check_fields
from seglab.data.batch_maker import BatchMaker, nothing_readable
from seglab.data.module import DataModule
from seglab.data.sampling import BatchIndices, Shard
from seglab.drawing import classes_in, overlay, panel_figure, short_path, shrink
from seglab.labels import LabelScheme
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.sources.source import Source
from seglab.sources.storage import without_suffix
from seglab.splits.splits import Splits
from seglab.transforms.builtin.mixing import Mixer
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import RandomKey

Layer = Literal["image", "overlay", "extras"]
Read = tuple[Sample, int, RandomKey]
"""An untransformed sample, its index in the split, and the key that seeds its augmentations."""
PANEL_SIDE = 640
COLUMNS = 4
FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")


class PreviewSample(NamedTuple):
    """A sample after some or all of the transforms, with its caption."""

    caption: str
    sample: Sample
    after: str | None = None
    """With `view=steps`: the name of the last transform that was applied."""
    second: Sample | None = None
    """The sample that MixUp or CutMix has mixed in."""
    share: float = 1.0
    """The fraction of a mixed image that comes from `sample`."""


@dataclass(frozen=True, kw_only=True)
class View:
    """The options of `seglab preview` that choose which samples to draw.

    `view=batch` shows `count` different samples. `view=draws` shows `count` random augmentations of
    one sample. `view=steps` shows one sample after each transform in turn.
    """

    view: Literal["batch", "draws", "steps"] = "batch"
    split: str = "train"
    sample: int | str | None = None
    """An index in the split, or a file name. None means the first sample that would be loaded."""
    count: Annotated[int, Range(1, 64)] = 4

    def __post_init__(self) -> None:
        check_fields(self)

    def pipeline(self, data: DataModule) -> Pipeline:
        """Return the training transforms for the train split, or else the evaluation transforms."""
        return data.pipelines.train if self.split == "train" else data.pipelines.eval

    def select(self, data: DataModule) -> list[PreviewSample]:
        """Load and transform the samples to draw, in the same way as the data loader."""
        maker, pipeline = data.batch_maker(self.split, self.split == "train"), self.pipeline(data)
        if self.view == "batch" and maker.mixer:
            batches = (_mix(maker.read(r, {}), pipeline, maker.mixer) for r in self._requests(data))
            return list(itertools.islice(itertools.chain.from_iterable(batches), self.count))
        samples = self._samples(data, maker)
        if self.view == "batch":
            batch = itertools.islice(samples, self.count)
            return [PreviewSample(sample.id, pipeline(sample, key)) for sample, _, key in batch]
        sample, index, key = next(samples)
        if self.view == "steps":
            steps = (PreviewSample(name, step, name) for name, step in pipeline.trace(sample, key))
            return [PreviewSample(sample.id, sample), *steps]
        (seed, epoch, position), draws = key, [PreviewSample(sample.id, pipeline(sample, key))]
        for number in range(1, self.count):
            key = seed, epoch + number, position
            if data.coverage:  # The key also decides which window of a large image is read.
                sample = maker.samples.visit(index, key)
            draws.append(PreviewSample(f"draw {number + 1}", pipeline(sample, key)))
        return draws

    def _samples(self, data: DataModule, maker: BatchMaker) -> Iterator[Read]:
        skipped: dict[int, Fault] = {}
        for request in self._requests(data):
            yield from maker.read(request, skipped)
        if len(skipped) >= len(maker.samples):
            raise nothing_readable(skipped)

    def _requests(self, data: DataModule) -> Iterable[BatchIndices]:
        """Return the batches of sample indices that the preview loads.

        For the train split, these are the first epoch's batches. If the user chose a sample or
        another split, there is a single batch, which starts at the chosen or the first sample.
        """
        if self.split == "train" and self.sample is None:
            plan = data.training_plan(Shard())
            return map(plan.batch_indices, range(plan.batches_per_epoch))
        source = data.source(self.split)
        first, mixes = self._position(source), self.split == "train" and data.pipelines.batch
        if self.sample is not None:
            source.raw(first, lazily=True)  # Raise if it is unreadable, and do not skip it.
        stop = first + data.batch_size if mixes else len(source)
        indices = [index % len(source) for index in range(first, stop)]
        return [BatchIndices(indices, indices)]

    def _position(self, source: Source) -> int:
        if not isinstance(self.sample, str):
            if not 0 <= (self.sample or 0) < len(source):
                raise ConfigError(
                    f"sample={self.sample} is out of range: the {self.split} split has samples "
                    f"0 to {len(source) - 1}. For a file of that name, add its suffix."
                )
            return self.sample or 0
        wanted = "/" + without_suffix(self.sample)
        ids = [source.id(index) for index in range(len(source))]
        for index, name in enumerate(ids):
            if f"/{name}".endswith(wanted) or wanted.endswith(f"/{name}"):
                return index
        raise ConfigError(
            f"sample: the {self.split} split has no '{self.sample}'. Names look like "
            f"'{ids[0]}'; split= chooses another split."
        )


def _mix(reads: Iterable[Read], pipeline: Pipeline, mixer: Mixer) -> Iterator[PreviewSample]:
    """Apply the transforms and then MixUp or CutMix to a batch, and yield its samples.

    The whole batch is needed, since a sample may be mixed with one that the preview does not show.
    """
    originals, _, keys = zip(*reads, strict=True)
    samples = list(map(pipeline, originals, keys))
    if len({sample.size for sample in samples}) > 1:
        raise ConfigError(
            "transforms.batch needs images of one size. "
            "Add a transform that fixes the size, such as '+transforms.train.resize.size=[H,W]'."
        )
    images = np.stack([sample.image for sample in samples])
    batch = {"image": torch.from_numpy(images).permute(0, 3, 1, 2)}
    if masks := [sample.mask for sample in samples if sample.mask is not None]:
        stacked = np.stack(masks)
        batch["mask"] = torch.from_numpy(stacked.astype(np.float32))  # torch cannot roll uint16.
    share = mixer(batch, keys[0]).share
    for row, sample in enumerate(samples):
        mask = batch["mask"][row].numpy().astype(stacked.dtype) if masks else None
        mixed = replace(sample, image=images[row], mask=mask)
        yield PreviewSample(sample.id, mixed, second=samples[row - 1], share=share)


@dataclass(frozen=True, eq=False)
class Preview:
    """The figure that `seglab preview` draws, and the samples in it. Jupyter can display it."""

    figure: Figure
    samples: Mapping[str, list[Sample]]
    data: Sequence[Splits]

    def save(self, path: str | Path) -> Path:
        """Save the figure, in the format given by the file extension, and return its path."""
        path = image_path(path)
        for splits in self.data:
            refuse_output_in_dataset(path.parent, splits.dataset, splits.listed())
        with OutputFolder(path.parent).writing(path.name) as file:
            self.figure.savefig(file, format=path.suffix[1:].lower())
        return path

    def __repr__(self) -> str:
        return f"<Preview of {counted(sum(map(len, self.samples.values())), 'sample')}>"

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png")
        return buffer.getvalue()


def image_path(path: str | Path) -> Path:
    """Validate the path to save a figure at. Raise ConfigError for an unsupported extension."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"output={path} must end in one of {', '.join(FORMATS)}.")
    return path


def draw_preview(
    settings: Mapping[str, tuple[DataModule, View]],
    layers: Sequence[Layer] = ("image", "overlay", "extras"),
) -> Preview:
    """Draw transformed samples for each config in `settings`. Several configs get a row each."""
    previewed = {name: view.select(data) for name, (data, view) in settings.items()}
    rows, row_titles, captions = [], [], []
    for name, (data, view) in settings.items():
        stacks = [_stack(shown, view.pipeline(data), data, layers) for shown in previewed[name]]
        titles = [_caption(shown, data.labels) for shown in previewed[name]]
        width = len(stacks) if len(settings) > 1 else _columns(len(stacks))
        for start in range(0, len(stacks), width):
            for depth, images in enumerate(zip(*stacks[start : start + width], strict=True)):
                rows.append(images)
                row_titles.append(name if len(settings) > 1 else "")
                captions.append([] if depth else titles[start : start + width])

    samples = {name: [shown.sample for shown in row] for name, row in previewed.items()}
    masks = [s.mask for row in samples.values() for s in row if s.mask is not None]
    labels, *others = {data.labels for data, _ in settings.values()}
    legend = labels if masks and "overlay" in layers and not others else None
    figure = panel_figure(rows, captions, legend, classes_in(masks, labels), row_titles)
    return Preview(figure, samples, [data.splits for data, _ in settings.values()])


def _columns(count: int) -> int:
    return count if count <= COLUMNS + 1 else COLUMNS if count <= 24 else 2 * COLUMNS


def _caption(shown: PreviewSample, labels: LabelScheme) -> str:
    height, width = shown.sample.size
    if shown.second is not None and shown.share < 1:
        parts = (shown.share, shown.sample), (1 - shown.share, shown.second)
        return "\n".join(f"{share:.0%} {_subject(sample, labels)}" for share, sample in parts)
    label = "" if shown.sample.label is None else f"{labels.name_of(shown.sample.label)}, "
    return f"{short_path(shown.caption)}\n{label}{width}x{height}"


def _subject(sample: Sample, labels: LabelScheme) -> str:
    return short_path(sample.id) if sample.label is None else labels.name_of(sample.label)


def _stack(
    shown: PreviewSample, pipeline: Pipeline, data: DataModule, layers: Sequence[Layer]
) -> list[Array]:
    """Return the panels for one sample, top to bottom: image, mask overlay, extra inputs."""
    sample = shown.sample
    image = shrink(pipeline.to_image(sample.image, shown.after), PANEL_SIDE)
    panels = [image] if "image" in layers else []
    if "overlay" in layers and sample.mask is not None:
        # If the image has a separate panel, a grey backdrop makes the colours match the legend.
        grey = np.rint(image.mean(axis=2, keepdims=True)).astype(np.uint8)
        backdrop = grey.repeat(3, axis=2) if panels else image
        panels.append(overlay(backdrop, shrink(sample.mask, PANEL_SIDE), data.labels))
    if "extras" in layers:
        panels += [shrink(_heat_map(values), PANEL_SIDE) for values in _extras(sample, data)]
    return panels or [image]


def _extras(sample: Sample, data: DataModule) -> list[Array]:
    """Return a sample's extra inputs, such as depth, even if they are stacked onto its image."""
    if sample.extras:
        return list(sample.extras.values())
    widths = [channels for _, channels in data.dataset.fields.extras]
    return np.split(sample.image, np.cumsum([data.dataset.channels, *widths]), axis=2)[1:-1]


def _heat_map(values: Array) -> Array:
    plane = values.mean(axis=2)
    scaled = (plane - plane.min()) / (np.ptp(plane) or 1)
    return colormaps["viridis"](scaled, bytes=True)[..., :3]
