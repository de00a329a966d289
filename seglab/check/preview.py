"""Draw the samples that the model receives, for one config or for several side by side."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from seglab.check.preview_samples import PreviewSample, View
from seglab.core.errors import ConfigError
from seglab.core.files import Output
from seglab.core.formatting import counted
from seglab.core.sample import Array, Sample
from seglab.data.module import DataModule
from seglab.drawing import classes_in, overlay, panel_figure, short_path, shrink
from seglab.labels import LabelScheme
from seglab.sources.output_guard import keep_out_of_data
from seglab.splits.splits import Splits
from seglab.transforms.pipeline import Pipeline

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
            keep_out_of_data(path.parent, splits.dataset, splits.listed())
        with Output(path.parent).writing(path.name) as file:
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
