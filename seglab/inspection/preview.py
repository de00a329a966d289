"""Draw the samples that the model receives, for one config or for several side by side."""

from __future__ import annotations

import difflib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch

from seglab.core.errors import ConfigError, DataError
from seglab.core.files import OutputFolder
from seglab.core.formatting import counted
from seglab.core.sample import Array, Sample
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

MOST_SAMPLES = 64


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
    """Selects a batch, several augmentations of one sample, or a sample after each transform."""

    view: Literal["batch", "draws", "steps"] = "batch"
    split: str = "train"
    sample: int | str | None = None
    """An index in the split, or a file name. None means the first sample of training."""
    count: int = 4

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MOST_SAMPLES:
            raise ConfigError(f"count must be from 1 to {MOST_SAMPLES}, not {self.count}.")

    def pipeline(self, data: DataModule) -> Pipeline:
        """Return the pipeline of transforms for this split."""
        return data.pipelines.train if self.split == "train" else data.pipelines.eval

    def select(self, data: DataModule) -> list[PreviewSample]:
        """Return the samples of this view, in the order in which they are drawn."""
        pipeline, samples = self.pipeline(data), self._samples(data)
        if self.view == "batch" and self.split == "train" and data.pipelines.batch:
            return list(itertools.islice(self._mixed(data, data.pipelines.batch), self.count))
        if self.view == "batch":
            batch = itertools.islice(samples, self.count)
            return [PreviewSample(sample.id, pipeline(sample, key)) for sample, key in batch]
        sample, key = next(samples)
        if self.view == "steps":
            stages = [
                PreviewSample(name, stage, name) for name, stage in pipeline.trace(sample, key)
            ]
            return [PreviewSample(sample.id, sample), *stages]
        seed, epoch, position = key
        draws = [pipeline(sample, (seed, epoch + n, position)) for n in range(self.count)]
        return [
            PreviewSample(f"draw {n + 1}" if n else sample.id, draw) for n, draw in enumerate(draws)
        ]

    def _mixed(self, data: DataModule, mixer: Mixer) -> Iterator[PreviewSample]:
        """Mix whole batches, because a sample may be mixed with one that is not shown."""
        plan, maker = data.training_plan(Shard()), data.batch_maker("train", training=True)
        batches = list(map(plan.batch_indices, range(min(plan.batches_per_epoch, self.count))))
        if self.sample is not None:
            samples = len(source := data.source("train"))
            indices = ((self._position(source) + np.arange(data.batch_size)) % samples).tolist()
            batches = [BatchIndices(indices, indices)]
        for batch in batches:
            read = list(maker.read(batch, {}))
            yield from _mix([data.pipelines.train(s, key) for s, _, key in read], mixer, read[0][2])

    def _samples(self, data: DataModule) -> Iterator[tuple[Sample, RandomKey]]:
        source = data.source(self.split)
        skipped: list[DataError] = []
        coverage = data.coverage if self.split == "train" else None
        roomy = self.view == "draws"
        for index, key, visit in self._order(data, source):
            try:
                window = coverage.window(index, key, visit, roomy) if coverage else None
                yield source.window(index, window) if window else source[index], key
            except DataError as error:
                skippable = data.dataset.skip_unreadable and self.sample is None
                if not (skippable and error.is_unreadable):
                    raise
                skipped.append(error)
        if len(skipped) >= len(source):
            raise skipped[0]

    def _order(
        self, data: DataModule, source: Source
    ) -> Iterator[tuple[int, RandomKey, int | None]]:
        if self.split == "train" and self.sample is None:
            plan = data.training_plan(Shard())
            for batch in map(plan.batch_indices, range(plan.batches_per_epoch)):
                for index, at, visit in itertools.zip_longest(*batch[:2], batch.visits):
                    yield index, (data.seed, batch.epoch, at), visit
            return
        seed = data.seed if self.split == "train" else 0
        for index in range(self._position(source), len(source)):
            yield index, (seed, 0, index), None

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
        nearest = difflib.get_close_matches(self.sample, ids[:10_000], n=1) or ids
        raise ConfigError(
            f"sample: the {self.split} split has no '{self.sample}'. Names look like "
            f"'{nearest[0]}'; split= chooses another split."
        )


def _mix(samples: list[Sample], mixer: Mixer, key: RandomKey) -> Iterator[PreviewSample]:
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
    share = mixer(batch, key).share
    for row, sample in enumerate(samples):
        mask = batch["mask"][row].numpy().astype(stacked.dtype) if masks else None
        mixed = replace(sample, image=images[row], mask=mask)
        yield PreviewSample(
            sample.id, mixed, second=samples[row - 1] if share < 1 else None, share=share
        )


if TYPE_CHECKING:
    from matplotlib.figure import Figure

Layer = Literal["image", "overlay", "extras"]

PANEL_SIDE = 640
COLUMNS = 4
FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")


@dataclass(frozen=True, eq=False)
class Preview:
    """A figure that Jupyter can display, and the samples that it shows for each setting."""

    figure: Figure
    samples: Mapping[str, list[Sample]]
    data: Sequence[Splits]

    def save(self, path: str | Path) -> Path:
        """Write the figure in the format that the file's suffix names."""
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


class _Row(NamedTuple):
    title: str
    images: list[Array]
    captions: list[str]


def image_path(path: str | Path) -> Path:
    """Return the path, or raise ConfigError if its suffix is not a figure format."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"output={path} must end in one of {', '.join(FORMATS)}.")
    return path


def draw_preview(
    settings: Mapping[str, tuple[DataModule, View]],
    layers: Sequence[Layer] = ("image", "overlay", "extras"),
) -> Preview:
    """Draw each named setting. Several settings get a row each, with one sample in each column."""
    previewed = {name: view.select(data) for name, (data, view) in settings.items()}
    rows: list[_Row] = []
    for name, (data, view) in settings.items():
        stacks = [_stack(shown, view.pipeline(data), data, layers) for shown in previewed[name]]
        captions = [_caption(shown, data.labels) for shown in previewed[name]]
        width = len(stacks) if len(settings) > 1 else _columns(len(stacks))
        for start in range(0, len(stacks), width):
            part = slice(start, start + width)
            for depth, images in enumerate(zip(*stacks[part], strict=True)):
                rows.append(_Row(name, list(images), [] if depth else captions[part]))

    samples = {name: [shown.sample for shown in row] for name, row in previewed.items()}
    masks = [s.mask for row in samples.values() for s in row if s.mask is not None]
    labels, *others = {data.labels for data, _ in settings.values()}
    has_legend = bool(masks) and "overlay" in layers and not others
    figure = panel_figure(
        [row.images for row in rows],
        labels=labels if has_legend else None,
        row_titles=[row.title for row in rows] if len(settings) > 1 else None,
        captions=[row.captions for row in rows],
        classes=classes_in(masks, labels),
    )
    return Preview(figure, samples, [data.splits for data, _ in settings.values()])


def _columns(count: int) -> int:
    return count if count <= COLUMNS + 1 else COLUMNS if count <= 24 else 2 * COLUMNS


def _caption(shown: PreviewSample, labels: LabelScheme) -> str:
    height, width = shown.sample.size
    if shown.second is not None:
        parts = (shown.share, shown.sample), (1 - shown.share, shown.second)
        return "\n".join(f"{share:.0%} {_subject(sample, labels)}" for share, sample in parts)
    label = "" if shown.sample.label is None else f"{labels.name_of(shown.sample.label)}, "
    return f"{short_path(shown.caption)}\n{label}{width}x{height}"


def _subject(sample: Sample, labels: LabelScheme) -> str:
    return short_path(sample.id) if sample.label is None else labels.name_of(sample.label)


def _stack(
    shown: PreviewSample, pipeline: Pipeline, data: DataModule, layers: Sequence[Layer]
) -> list[Array]:
    """Return the panels of one sample, from top to bottom."""
    sample = shown.sample
    image = shrink(pipeline.to_image(sample.image, shown.after), PANEL_SIDE)
    panels = [image] if "image" in layers else []
    if "overlay" in layers and sample.mask is not None:
        # If the image has a panel of its own, a grey backdrop makes the colours match the legend.
        backdrop = _greyed(image) if panels else image
        panels.append(overlay(backdrop, shrink(sample.mask, PANEL_SIDE), data.labels))
    if "extras" in layers:
        panels += [shrink(_heat_map(values), PANEL_SIDE) for values in _extras(sample, data)]
    return panels or [image]


def _greyed(image: Array) -> Array:
    return np.rint(image.mean(axis=2, keepdims=True)).astype(np.uint8).repeat(3, axis=2)


def _extras(sample: Sample, data: DataModule) -> list[Array]:
    """Return the dense maps. After the last transform they are extra channels of the image."""
    if sample.extras:
        return list(sample.extras.values())
    widths = [channels for _, channels in data.dataset.fields.extras]
    return np.split(sample.image, np.cumsum([data.dataset.channels, *widths]), axis=2)[1:-1]


def _heat_map(values: Array) -> Array:
    from matplotlib import colormaps

    plane = values.mean(axis=2)
    scaled = (plane - plane.min()) / (np.ptp(plane) or 1)
    return colormaps["viridis"](scaled, bytes=True)[..., :3]
