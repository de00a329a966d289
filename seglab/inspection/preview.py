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

from seglab.core.errors import ConfigError, DataError, Fault, suggest
from seglab.core.files import OutputFolder
from seglab.core.formatting import counted
from seglab.core.sample import Array, Sample
from seglab.core.value_ranges import Range, check_fields
from seglab.data.batch_maker import BatchMaker, nothing_readable
from seglab.data.module import DataModule
from seglab.data.sampling import BatchIndices, Shard
from seglab.drawing import Grid, classes_in, overlay_ground_truth, short_path, shrink
from seglab.labels import LabelScheme
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.sources.source import Source
from seglab.sources.storage import without_suffix
from seglab.splits.splits import Splits
from seglab.transforms.builtin.mixing import Mixer
from seglab.transforms.step import RandomKey

Layer = Literal["image", "overlay", "extras"]
Read = tuple[Sample, int, RandomKey]
"""An untransformed sample, its index in the split, and the key that seeds its augmentations."""
PANEL_SIDE = 640
COLUMNS = 4
FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
MOST_DRAWS = 64
"""The most augmentations of one sample that are shown, or searched for one that shows a class."""


class Draw(NamedTuple):
    """A sample after some or all of the transforms, with the lines of its caption."""

    sample: Sample
    read: Read
    title: str
    operations: Sequence[str] = ()
    after: str | None = None
    """With `view=steps`: the name of the last transform that was applied."""


@dataclass(frozen=True, kw_only=True)
class View:
    """The options of `seglab preview` that choose which samples to draw, and how.

    `view=batch` shows `count` different samples. `view=draws` shows `count` random augmentations of
    one sample. `view=steps` shows one sample after each transform in turn.
    """

    view: Literal["batch", "draws", "steps"] = "batch"
    split: str = "train"
    sample: int | str | None = None
    """An index in the split, or a file name. None means the first sample that would be loaded."""
    count: Annotated[int, Range(1, MOST_DRAWS)] = 4
    layers: tuple[Layer, ...] = ("image",)
    with_class: int | None = None
    """The index of a class that every drawn sample must show."""
    epoch: int = 0
    """The epoch whose augmentations a chosen sample gets."""

    def __post_init__(self) -> None:
        check_fields(self)

    def candidates(self, splits: Splits, source: Source) -> list[int]:
        """Return the indices of the samples in `source` whose ground truth has the class."""
        if self.with_class is None or source.labels.soft:
            return list(range(len(source)))
        classes = splits.index(source).classes
        positions = enumerate(source.positions.tolist())
        if found := [index for index, at in positions if self.with_class in (classes[at] or ())]:
            return found
        name = source.labels.names[self.with_class]
        raise DataError(f"No sample of the {self.split} split has the class '{name}'.")

    def starting_at_sample(self, indices: list[int], source: Source) -> list[int]:
        """Rotate a list of sample indices so that the chosen sample, if any, comes first."""
        if self.sample is None:
            return indices
        if (index := self._index(source)) not in indices:
            raise ConfigError(f"sample: '{source.id(index)}' does not show what you filter by.")
        source.raw(index, lazily=True)  # Raise if it is unreadable, and do not skip it.
        return indices[(start := indices.index(index)) :] + indices[:start]

    def select(self, data: DataModule) -> list[Draw]:
        """Load and transform the samples to draw, in the same way as the data loader."""
        maker = data.batch_maker(self.split, self.split == "train")
        batch = self._batch(data, maker)
        if (first := next(batch, None)) is None:
            raise DataError("The transforms leave that class in none of the samples that have it.")
        if self.view == "batch":
            return [first, *itertools.islice(batch, self.count - 1)]
        if self.view == "draws":
            _, *more = itertools.islice(self._draws(maker, first.read), self.count)
            return [first, *(draw._replace(title=f"draw {n}") for n, draw in enumerate(more, 2))]
        original, _, key = first.read
        stages = maker.pipeline.trace(original, key)
        steps = (Draw(sample, first.read, name, after=name) for name, sample in stages)
        return [Draw(original, first.read, first.title), *steps]

    def _batch(self, data: DataModule, maker: BatchMaker) -> Iterator[Draw]:
        """Yield one augmentation of each sample, after any MixUp or CutMix."""
        skipped: dict[int, Fault] = {}
        for request in self._requests(data, maker):
            found = (next(self._draws(maker, read), None) for read in maker.read(request, skipped))
            draws = filter(None, found)
            mixer = maker.mixer if self.view == "batch" else None
            yield from _mix(list(draws), mixer, data.labels) if mixer else draws
        if len(skipped) >= len(maker.samples):
            raise nothing_readable(skipped)

    def _draws(self, maker: BatchMaker, read: Read) -> Iterator[Draw]:
        """Yield a sample's augmentation in each epoch, unless a crop has cut the class away."""
        original, index, (seed, epoch, position) = read
        for later in range(MOST_DRAWS):
            key = seed, epoch + later, position
            if later and maker.samples.coverage:  # The key also picks a large image's window.
                original = maker.samples.visit(index, key)
            sample, operations = maker.pipeline.explain(original, key)
            can_vanish = self.with_class is not None and not maker.labels.soft
            if not can_vanish or sample.mask is None or self.with_class in sample.mask:
                yield Draw(sample, (original, index, key), short_path(sample.id), operations)

    def _requests(self, data: DataModule, maker: BatchMaker) -> Iterable[BatchIndices]:
        """Return the first epoch's batches, or for a chosen sample or class the files' order."""
        if maker.training and self.sample is None and self.with_class is None:
            plan = data.training_plan(Shard())
            return map(plan.batch_indices, range(plan.batches_per_epoch))
        source = data.source(self.split)
        indices = self.starting_at_sample(self.candidates(data.splits, source), source)
        size = data.batch_size
        batches = (indices[at : at + size] for at in range(0, len(indices), size))
        return (BatchIndices(batch, batch, self.epoch) for batch in batches)

    def _index(self, source: Source) -> int:
        if isinstance(self.sample, int) and 0 <= self.sample < len(source):
            return self.sample
        wanted = "/" + without_suffix(str(self.sample))
        for index in range(len(source)) if isinstance(self.sample, str) else ():
            if (name := f"/{source.id(index)}").endswith(wanted) or wanted.endswith(name):
                return index
        raise ConfigError(
            f"sample: the {self.split} split has no '{self.sample}'. Its indices are 0 to "
            f"{len(source) - 1}. Names look like '{source.name(0)}'. split= chooses another split."
        )


def class_index(name: object, labels: LabelScheme, key: str) -> int:
    """Find the class that the config's `key` gives by name, in any letter case, or by index."""
    text, folded = str(name), [each.casefold() for each in labels.names]
    if text.casefold() in folded:
        return labels.names.index(text) if text in labels.names else folded.index(text.casefold())
    if text.isdecimal() and int(text) < labels.num_classes:
        return int(text)
    raise ConfigError(f"{key}: there is no class '{name}'. {suggest(text, labels.names)}")


def _mix(draws: Sequence[Draw], mixer: Mixer, labels: LabelScheme) -> Iterator[Draw]:
    """Apply MixUp or CutMix to a whole batch, since a sample's partner may not be shown."""
    if not (samples := [draw.sample for draw in draws]):
        return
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
    share = mixer(batch, draws[0].read[2]).share
    for row, draw in enumerate(draws):
        mask = batch["mask"][row].numpy().astype(stacked.dtype) if masks else None
        label, title = samples[row - 1].label, draws[row - 1].title
        other = f"mixed with {1 - share:.0%} {title if label is None else labels.name_of(label)}"
        yield draw._replace(
            sample=replace(draw.sample, image=images[row], mask=mask),
            operations=[*draw.operations, other] if share < 1 else draw.operations,
        )


@dataclass(frozen=True, eq=False)
class Preview:
    """The figure that `seglab preview` draws, and the samples in it. Jupyter can display it."""

    figure: Figure
    samples: Mapping[str, list[Sample]]
    data: Sequence[Splits]

    def save(self, path: str | Path) -> Path:
        """Save the figure in the format of the file's extension, and return its path."""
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
    path = Path(path).expanduser()
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"output={path} must end in one of {', '.join(FORMATS)}.")
    return path


def draw_samples(
    settings: Mapping[str, tuple[DataModule, View]],
) -> tuple[Grid, dict[str, list[Sample]]]:
    """Draw transformed samples for each config in `settings`. Several configs get a row each."""
    rows, row_titles, captions, samples, masks = [], [], [], {}, []
    for name, (data, view) in settings.items():
        draws = view.select(data)
        samples[name] = [draw.sample for draw in draws]
        if "overlay" in view.layers:
            masks += [sample.mask for sample in samples[name] if sample.mask is not None]
        stacks = [_stack(draw, data, view) for draw in draws]
        titles = [_caption(draw, data.labels) for draw in draws]
        width = len(draws)
        if len(settings) == 1 and width > COLUMNS + 1:
            width = COLUMNS if width <= 24 else 2 * COLUMNS
        for start in range(0, len(stacks), width):
            for depth, images in enumerate(zip(*stacks[start : start + width], strict=True)):
                rows.append(images)
                row_titles.append(name)
                captions.append([] if depth else titles[start : start + width])
    labels, *others = {data.labels for data, _ in settings.values()}
    legend = labels if masks and not others else None
    return Grid(rows, captions, legend, classes_in(masks, labels), row_titles), samples


def _caption(draw: Draw, labels: LabelScheme) -> str:
    height, width = draw.sample.size
    label = "" if draw.sample.label is None else f"{labels.name_of(draw.sample.label)}, "
    return "\n".join([draw.title, f"{label}{width}x{height}", *draw.operations])


def _stack(draw: Draw, data: DataModule, view: View) -> list[Array]:
    """Return the panels for one sample, top to bottom: image, mask overlay, extra inputs."""
    sample, pipeline = draw.sample, data.pipelines.train
    pipeline = pipeline if view.split == "train" else data.pipelines.eval
    image = shrink(pipeline.to_image(sample.image, draw.after), PANEL_SIDE)
    panels = [image] if "image" in view.layers else []
    if "overlay" in view.layers and sample.mask is not None:
        # If the image has a separate panel, a grey backdrop makes the colours match the legend.
        grey = np.rint(image.mean(axis=2, keepdims=True)).astype(np.uint8)
        backdrop = grey.repeat(3, axis=2) if panels else image
        panels.append(overlay_ground_truth(backdrop, sample.mask, data.labels))
    # Extra inputs, such as depth, may have been stacked onto the image.
    widths = np.cumsum([data.dataset.channels, *(n for _, n in data.dataset.fields.extras)])
    extras = sample.extras.values() or np.split(sample.image, widths, axis=2)[1:-1]
    for plane in (values.mean(axis=2) for values in extras if "extras" in view.layers):
        scaled = (plane - plane.min()) / (np.ptp(plane) or 1)
        panels.append(shrink(colormaps["viridis"](scaled, bytes=True)[..., :3], PANEL_SIDE))
    return panels or [image]
