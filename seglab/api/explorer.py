"""The notebook widgets of `seglab.explore`: controls for what `seglab preview` draws."""

from __future__ import annotations

import base64
import html
import io
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython.display import display
from omegaconf import DictConfig, OmegaConf

from seglab.api.previews import Predictions, build_view, training_data
from seglab.config.numeric_options import NumericOption, numeric_options
from seglab.core.errors import SeglabError
from seglab.core.formatting import counted, for_shell, override_value, printable
from seglab.drawing import Grid, data_uri, legend_entries, panel_figure
from seglab.inspection.preview import MOST_DRAWS, Layer, View, draw_samples
from seglab.metrics.base import Pair
from seglab.splits.splits import Splits

Configure = Callable[..., DictConfig]
"""Composes the explorer's config, with any further overrides."""

PAGE_PIXELS = 1000
PAIRS_LISTED = 200
CELL = "text-align: left; vertical-align: bottom; padding: 2px; overflow-wrap: anywhere"


class Explorer(widgets.VBox):
    """Controls that page through a split, with the images of the page below them.

    The images are an ordinary output of the cell and no widget, so a saved notebook keeps them.
    """

    def __init__(self, splits: Splits, view: View, *more: widgets.Widget) -> None:
        self._view, self._display_id, self._busy = view, "", False
        self.split = _control(widgets.Dropdown, "Split", view.split, options=splits.names)
        self.with_class = _control(widgets.Dropdown, "Class", None)
        _offer(self.with_class, dict(enumerate(splits.labels.names)), view.with_class)
        self.count = _control(widgets.BoundedIntText, "Per page", view.count, min=1, max=MOST_DRAWS)
        self.page = _control(widgets.BoundedIntText, "Page", 1, min=1)
        self.previous, self.next = _button("Previous"), _button("Next")
        self.previous.on_click(lambda _: setattr(self.page, "value", self.page.value - 1))
        self.next.on_click(lambda _: setattr(self.page, "value", self.page.value + 1))
        self.status = widgets.HTML()
        paging = self.previous, self.page, self.next, self.status
        super().__init__([_row(self.split, self.with_class, self.count), *more, _row(*paging)])
        self._watch(self.split, self.with_class, self.count, restart=True)
        self._watch(self.page)
        self.grid = self._draw()
        """The images that are shown, with their captions."""

    def _indices(self, view: View) -> list[int]:
        """List the samples to page through."""
        raise NotImplementedError

    def _page(self, view: View, indices: list[int]) -> Grid:
        """Draw the samples at `indices`."""
        raise NotImplementedError

    def _per_page(self) -> int:
        return int(self.count.value)

    def _watch(self, *controls: widgets.Widget, restart: bool = False) -> None:
        for control in controls:
            control.observe(lambda _: self._update(restart), "value")

    def _update(self, restart: bool = False) -> None:
        """Redraw after a control has changed. With `restart`, go back to the first page."""
        if self._busy:  # Drawing sets controls too, such as the last page.
            return
        self._busy, self.status.value = True, "Drawing…"
        try:
            if restart:
                self._view, self.page.value = replace(self._view, sample=None), 1
            self.grid = self._draw()
        except SeglabError as error:
            self.status.value, self.grid = f"<b>{html.escape(str(error))}</b>", Grid([], [])
        finally:
            self._busy = False
        if self._display_id:
            still = {"text/html": _as_html(self.grid)}
            display(still, raw=True, display_id=self._display_id, update=True)

    def _draw(self) -> Grid:
        chosen = {"split": self.split.value, "with_class": self.with_class.value}
        view, size = replace(self._view, count=self.count.value, **chosen), self._per_page()
        indices = self._indices(view)
        self.page.max = math.ceil(len(indices) / size)
        start = (self.page.value - 1) * size
        grid = self._page(view, shown := indices[start : start + size])
        span = f"{start + 1:,} to {start + len(shown):,}" if size > 1 else f"{start + 1:,}"
        self.status.value = f"{span} of {counted(len(indices), 'sample')}"
        return grid

    def _ipython_display_(self) -> None:
        self._display_id = self._display_id or uuid.uuid4().hex
        controls = {"text/plain": "Run this cell to use the explorer's controls."}
        display(self._repr_mimebundle_() | controls, raw=True)
        still = {"text/html": _as_html(self.grid)}
        if self.grid.rows:  # For exports that cannot hold HTML, such as PDF.
            panel_figure(*self.grid).savefig(file := io.BytesIO(), format="jpeg")
            still["image/jpeg"] = base64.b64encode(file.getvalue()).decode()
        display(still, raw=True, display_id=self._display_id)


class SampleExplorer(Explorer):
    """Shows augmented samples, with a slider for each numeric option of the training pipeline."""

    def __init__(self, configure: Configure) -> None:
        self._configure, self._config = configure, configure()
        tuned, self.data = training_data(self._config)
        view = build_view(self._config, self.data.labels)
        options = numeric_options(tuned, self.data.pipelines)
        self._initial = self._applied = {option.key: option.value for option in options}
        self.overrides: list[str] = []
        """The overrides that give `seglab train` the pipeline that the sliders describe."""
        self.sliders = {option.key: _slider(option) for option in options}
        self.to_copy = widgets.HTML()
        views = {"samples": "batch", "draws of one sample": "draws", "each transform": "steps"}
        self.mode = _control(widgets.Dropdown, "Show", view.view, options=views)
        self.overlay = _control(widgets.Checkbox, "Overlay", "overlay" in view.layers, indent=False)
        self.overlay.disabled = self.data.dataset.task_kind.target != "mask"
        self.redraw = _button("New draws")
        self.redraw.on_click(self._next_epoch)
        self._tuning = widgets.VBox([_row(*self.sliders.values()), self.to_copy])
        controls = _row(self.mode, self.overlay, self.redraw)
        super().__init__(self.data.splits, view, self._tuning, controls)
        self._watch(self.mode, restart=True)
        self._watch(self.overlay, *self.sliders.values())

    def _next_epoch(self, _: widgets.Button) -> None:
        self._view = replace(self._view, epoch=self._view.epoch + 1)
        self._update()

    def _per_page(self) -> int:
        return super()._per_page() if self.mode.value == "batch" else 1

    def _indices(self, view: View) -> list[int]:
        source = self.data.source(view.split)
        return view.starting_at_sample(view.candidates(self.data.splits, source), source)

    def _page(self, view: View, indices: list[int]) -> Grid:
        self._tuning.layout.display = None if view.split == "train" else "none"
        self._apply_sliders()
        layers: tuple[Layer, ...] = ("overlay" if self.overlay.value else "image", "extras")
        count = len(indices) if self.mode.value == "batch" else view.count
        view = replace(view, view=self.mode.value, sample=indices[0], count=count, layers=layers)
        return draw_samples({"": (self.data, view)})[0]

    def _apply_sliders(self) -> None:
        """Turn the sliders into overrides, and build the pipeline from them as training does."""
        values = {key: slider.value for key, slider in self.sliders.items()}
        if values == self._applied:
            return
        keys = [key for key in values if values[key] != self._initial[key]]
        tuned, data = training_data(self._configure(*map(self._override, keys)), self.data.splits)
        # One override may undo an automatic setting, as a crop size does the scale. Keep those.
        built = {option.key: option.value for option in numeric_options(tuned, data.pipelines)}
        if undone := [key for key in values if key not in keys and built.get(key) != values[key]]:
            keys += undone
            _, data = training_data(self._configure(*map(self._override, keys)), data.splits)
        self.data, self._applied, self.overrides = data, values, list(map(self._override, keys))
        text = html.escape(for_shell(*self.overrides))
        self.to_copy.value = text and f'Overrides: <code style="user-select: all">{text}</code>'

    def _override(self, key: str) -> str:
        is_new = OmegaConf.select(self._config, key, default=...) is ...
        value = np.round(self.sliders[key].value, 6).tolist()
        return f"{'+' * is_new}{key}={override_value(value)}"


class PredictionExplorer(Explorer):
    """Shows a model's predictions beside the ground truth, worst first."""

    def __init__(self, configure: Configure, overrides: Sequence[str]) -> None:
        def score(split: str) -> Predictions:
            return Predictions(configure(f"split={split}"), [*overrides, f"split={split}"])

        self._predictions = cache(score)
        first = self._predictions(configure().split)
        self.confused = _control(widgets.Dropdown, "Mistake", None)
        self._list_mistakes(first, first.confused)
        super().__init__(first.splits, first.view, _row(self.confused))
        self._watch(self.confused, restart=True)

    def _list_mistakes(self, predictions: Predictions, chosen: Pair | None) -> None:
        names, totals = predictions.scorer.labels.names, predictions.scorer.pair_counts()
        mistakes = [(a, b) for (a, b), _ in totals.most_common() if a != b]
        pairs = [*mistakes[:PAIRS_LISTED], *filter(None, [chosen])]
        texts = {(a, b): f"{names[a]} taken for {names[b]} ({totals[a, b]:,})" for a, b in pairs}
        _offer(self.confused, texts, chosen)

    def _indices(self, view: View) -> list[int]:
        predictions = self._predictions(view.split)
        self._list_mistakes(predictions, self.confused.value)
        return predictions.ranked(view, self.confused.value)

    def _page(self, view: View, indices: list[int]) -> Grid:
        return self._predictions(view.split).draw(indices, self.confused.value)[0]


def _control(kind: type[widgets.Widget], label: str, value: Any, **options: Any) -> Any:
    style, layout = {"description_width": "initial"}, {"width": "auto", "margin": "2px 8px"}
    return kind(description=label, value=value, style=style, layout=layout, **options)


def _offer(menu: widgets.Dropdown, texts: dict[Any, str], chosen: Any) -> None:
    """Fill a menu with "any", whose value is None, and with the text for each other value."""
    menu.options = [("any", None), *((printable(text), value) for value, text in texts.items())]
    menu.index = [None, *texts].index(chosen)


def _button(label: str) -> widgets.Button:
    return widgets.Button(description=label, layout={"width": "auto"})


def _row(*controls: widgets.Widget) -> widgets.Box:
    return widgets.Box(controls, layout={"flex_flow": "row wrap"})


def _slider(option: NumericOption) -> widgets.Widget:
    key, value, low, high = option
    is_pair, name = isinstance(value, tuple), key.removeprefix("transforms.").removeprefix("train.")
    style, layout = {"description_width": "230px"}, {"width": "490px"}
    common = {"value": value, "description": name, "style": style, "layout": layout}
    common["continuous_update"] = False  # Redraw on release.
    if is_pair and (key.endswith("size") or value[0] > value[1]):  # Two sides, and not a range.
        sizes = (tuple(type(x)(x * eighths / 8) for x in value) for eighths in range(1, 25))
        return widgets.SelectionSlider(options={override_value(x): x for x in sizes}, **common)
    if isinstance(low, int):
        kind, step = widgets.IntRangeSlider if is_pair else widgets.IntSlider, 1.0
    else:
        kind = widgets.FloatRangeSlider if is_pair else widgets.FloatSlider
        step = 0.01 if high - low <= 10 else 0.5
        low = min(math.ceil(low / step) * step, np.min(value))  # The steps count from here.
    return kind(min=low, max=high, step=step, **common)


def _as_html(grid: Grid) -> str:
    """Lay out the images as a table. Unlike Matplotlib, a browser has fonts for every script."""
    width, lines = PAGE_PIXELS // max([2, *map(len, grid.rows)]), []
    for images, captions in zip(grid.rows, grid.captions, strict=True):
        cells = (
            f'<td width="{width}" style="{CELL}">{_as_text(caption)}<br>'
            f'<img src="{data_uri(image)}" width="{width}"></td>'
            for image, caption in zip(images, captions or [""] * len(images), strict=True)
        )
        lines.append(f'<tr style="background: none">{"".join(cells)}</tr>')
    legend = [
        f'<span style="color: {colour or "inherit"}">{"■" if colour else "□"}</span>&nbsp;'
        f"{_as_text(name)} &emsp;"
        for name, colour in (legend_entries(grid.labels, grid.classes) if grid.labels else ())
    ]
    content = f"{''.join(legend)}{'▨&nbsp;ignored' * bool(legend)}<table>{''.join(lines)}</table>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _as_text(text: str) -> str:
    return "<br>".join(html.escape(printable(line)) for line in text.split("\n"))
