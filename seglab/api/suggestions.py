"""The `suggest` command: which images to label next."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from omegaconf import DictConfig

from seglab.config.build import build, construct, construct_from_root
from seglab.config.compose import compose
from seglab.config.inference import restore_predictor
from seglab.core.console import print_line, show_messages
from seglab.core.errors import DataError
from seglab.core.files import OutputFolder
from seglab.core.formatting import counted
from seglab.core.value_ranges import NonNegativeInt, Range
from seglab.drawing import panel_figure, short_path
from seglab.inference.predict import InputOptions, find_images
from seglab.io.cache import Cache
from seglab.io.tables import as_csv
from seglab.labelling.candidates import IndexedImage, Inputs, find_candidates, measured_dataset
from seglab.labelling.selection import representatives
from seglab.labelling.signals import encode, uncertainties
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)

TABLE, SHEET = "suggestions.csv", "suggestions.png"
SHORTLIST_FACTOR = 4
"""A model predicts this many images for each suggestion, and the least certain are suggested."""
SHEET_COLUMNS, MOST_SHOWN = 5, 50


@dataclass(frozen=True, kw_only=True)
class SuggestOptions(InputOptions):
    """The command-line options of `seglab suggest`."""

    count: Annotated[int, Range(1, 1000)] = 10
    seed: NonNegativeInt = 0


class Suggestion(NamedTuple):
    """An image to label: a row of suggestions.csv, and the `path` at which to open the file."""

    file: str
    rank: int
    reason: str
    path: Path


def suggest(*overrides: str, config_dir: str | Path | None = None) -> list[Suggestion]:
    """Choose the images to label next, as `seglab suggest OVERRIDES` does. The best is first."""
    with show_messages():
        config = compose(*overrides, config_name="suggest", config_dir=config_dir)
        return suggest_config(config, overrides)


def suggest_config(config: DictConfig, overrides: Sequence[str]) -> list[Suggestion]:
    """Choose images from `config.input`, and write suggestions.csv and a contact sheet."""
    options = construct_from_root(SuggestOptions, config)
    files = {
        name: path
        for name, path in find_images(options.input, options, ()).items()
        if not (path.name == SHEET and path.with_name(TABLE).exists())
    }
    options.refuse_inputs(files.values())
    with options.folder("suggest") as output:
        output.check([TABLE, SHEET], options.overwrite)
        chosen = _choose(config, overrides, options, files)
        suggestions = [
            Suggestion(index.source.name(at), rank, reason, index.source.files(at)[0])
            for rank, ((index, at), reason) in enumerate(chosen.items(), 1)
        ]
        _write_sheet(output, list(chosen)[:MOST_SHOWN], suggestions)
        table = as_csv(("file", "rank", "reason"), (row[:3] for row in suggestions))
        paths = {row.file: str(row.path.absolute()) for row in suggestions}
        output.write(TABLE, table, json.dumps(paths))  # For `predict input=suggestions.csv`.
    for row in suggestions[:MOST_SHOWN]:
        print_line(f"{row.rank:>3}. {row.file}: {row.reason}")
    log.info("Wrote %s and %s in %s", TABLE, SHEET, output.folder)
    return suggestions


def _choose(
    config: DictConfig, overrides: Sequence[str], options: SuggestOptions, files: dict[str, Path]
) -> dict[IndexedImage, str]:
    """Return the images to suggest, best first, each with its reason."""
    cache, hardware = construct(Cache, config.cache, "cache"), build(config.hardware, "hardware")
    hardware.check_present()
    if options.checkpoint is None:
        predictor, records, splits = None, [], Splits(measured_dataset(files, cache))
    else:
        checkpoints, predictor = restore_predictor(config, overrides, "suggest")
        records = [checkpoint.record for checkpoint in checkpoints if checkpoint.record]
        splits = Splits(predictor.dataset, predictor.labels)
        if not records:
            log.warning("This checkpoint does not record its images, so they may be suggested.")
    refuse_output_in_dataset(options.place, splits.dataset)
    inputs = Inputs(splits.dataset, splits.dataset.inputs(files))
    labelled, candidates = find_candidates(splits, inputs, records)
    images, features = encode([*labelled, *candidates], cache, hardware.device)
    fixed = len(set(labelled).intersection(images))
    if not (available := len(images) - fixed):
        raise DataError(f"input={options.input} holds no image to suggest. Give other images.")
    if available < options.count:
        log.warning("Only %s can be suggested.", counted(available, "image"))
    count = options.count * (SHORTLIST_FACTOR if predictor else 1)
    reasons = {
        images[row]: f"typical of {size:,} similar images" if size > 1 else "one of a kind"
        for row, size in representatives(features, fixed, count, options.seed).items()
    }
    if predictor is None:
        return reasons
    scores = uncertainties(predictor, [inputs.files(at)[0] for _, at in reasons], cache)
    ranked = sorted(zip(scores, reasons, strict=True), key=lambda pair: -pair[0])[: options.count]
    return {image: f"uncertainty {score:.3f}; {reasons[image]}" for score, image in ranked}


def _write_sheet(
    output: OutputFolder, images: Sequence[IndexedImage], suggestions: Sequence[Suggestion]
) -> None:
    panels = [image.thumbnail() for image in images]
    captions = [f"{row.rank}. {short_path(row.file)}\n{row.reason}" for row in suggestions]
    rows = [slice(start, start + SHEET_COLUMNS) for start in range(0, len(panels), SHEET_COLUMNS)]
    figure = panel_figure([panels[row] for row in rows], [captions[row] for row in rows])
    with output.writing(SHEET) as file:
        figure.savefig(file, format="png")
