"""What `preview` and the explorer draw: a config's training data, or a model's predictions."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from omegaconf import DictConfig

from seglab.api.evaluation import score_checkpoint
from seglab.api.preparation import choose_settings, index_dataset
from seglab.config.build import build, construct, convert
from seglab.config.data import assemble_datamodule, loading_arguments, open_splits
from seglab.config.datasets import build_dataset, pixel_options
from seglab.config.pipelines import validate_pipelines
from seglab.config.precedence import with_choices
from seglab.core.command import CommandContext
from seglab.core.console import show_messages
from seglab.core.errors import DataError
from seglab.core.sample import Sample
from seglab.data.module import DataModule
from seglab.drawing import Grid, panel_figure
from seglab.inspection.preview import Preview, View, class_index, draw_samples
from seglab.labels import LabelScheme
from seglab.metrics.base import Pair
from seglab.splits.splits import Splits


def training_data(
    config: DictConfig, splits: Splits | None = None
) -> tuple[DictConfig, DataModule]:
    """Return the autotuned config and the data module that training would use.

    Pass the `splits` of an earlier call on the same dataset, to avoid indexing it again.
    """
    hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
    if splits is None:
        validate_pipelines(config, dataset)
        loading_arguments(config, hardware)
        needed = str(config.get("split", "train"))
        splits = index_dataset(config, open_splits(config, dataset), needed=needed)
    config, _ = with_choices(config, choose_settings(config, splits, hardware, CommandContext()))
    dataset = dataset.with_pixel_options(**pixel_options(splits.dataset))
    return config, assemble_datamodule(config, dataset, hardware, splits)


def build_view(config: DictConfig, labels: LabelScheme | None = None) -> View:
    """Validate the options of `preview`. The key `class` is read only if `labels` is given."""
    keys = ("view", "split", "sample", "count", "layers")
    options = {key: config[key] for key in keys if key in config}
    if isinstance(options.get("layers"), str):
        options["layers"] = [options["layers"]]
    view = construct(View, options, "")
    if labels is None or config["class"] is None:
        return view
    return replace(view, with_class=class_index(config["class"], labels, "class"))


def preview_samples(rows: Mapping[str, DictConfig]) -> Preview:
    """Draw one row of transformed samples for each config in `rows`."""
    settings = {}
    for name, config in rows.items():
        build_view(config)  # Report a mistake before the dataset is scanned.
        _, data = training_data(config)
        settings[name] = data, build_view(config, data.labels)
    grid, samples = draw_samples(settings)
    return Preview(panel_figure(*grid), samples, [data.splits for data, _ in settings.values()])


class Predictions:
    """A checkpoint's predictions for one split, scored and drawn as `seglab evaluate` does."""

    def __init__(self, config: DictConfig, overrides: Sequence[str]) -> None:
        build_view(config)  # Report a mistake before the split is scored.
        names = convert(config.confused, tuple[str | int, str | int] | None, "confused")
        with show_messages():
            self.scorer, self._chosen, data = score_checkpoint(config, overrides, "preview")
        self.splits, labels = data.splits, self.scorer.labels
        self.view = build_view(config, labels)
        self.confused = names and tuple(class_index(name, labels, "confused") for name in names)

    def ranked(self, view: View, pair: Pair | None) -> list[int]:
        """List the images that show the view's class, worst first, or with most of one mistake."""
        wanted = set(view.candidates(self.splits, self.scorer.source))
        results = [result for result in self.scorer.results if result.position in wanted]
        if pair:
            results = [result for result in results if pair in result.confusions]
            results.sort(key=lambda result: -result.confusions[pair])
        if not results:
            raise DataError(f"No such mistake was made in the {view.split} split.")
        return view.starting_at_sample([result.position for result in results], self.scorer.source)

    def draw(self, indices: Sequence[int], pair: Pair | None) -> tuple[Grid, list[Sample]]:
        """Predict some images again, since a scorer keeps no masks, and draw them."""
        scorer = replace(self.scorer, worst=len(indices))
        samples = list(map(scorer.source.lazily, indices))
        for index, sample in zip(indices, samples, strict=True):
            members = itertools.compress(scorer.predictor.members, self._chosen.judges[index])
            scorer.update_from_sample(index, sample, list(members))
        return scorer.grid(indices, pair), samples


def preview_predictions(config: DictConfig, overrides: Sequence[str]) -> Preview:
    """Draw the worst predictions of `config.checkpoint` beside the ground truth."""
    predictions = Predictions(config, overrides)
    view, pair = predictions.view, predictions.confused
    grid, samples = predictions.draw(predictions.ranked(view, pair)[: view.count], pair)
    return Preview(panel_figure(*grid), {"": samples}, [predictions.splits])
