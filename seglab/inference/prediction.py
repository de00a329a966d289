"""Predicting every image of a folder, and writing the results."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from seglab.core.errors import ConfigError, DataError
from seglab.core.files import Output, remove_drafts
from seglab.core.formatting import counted
from seglab.inference.destination import (
    AREAS,
    FOLDERS,
    MASKS,
    OVERLAYS,
    POLYGONS,
    PROBABILITIES,
    TABLE,
    Destination,
    PredictOptions,
)
from seglab.inference.georeference import sidecars
from seglab.inference.job import Job, origin_of
from seglab.inference.predictor import Predictor
from seglab.io.cache import stamp_of
from seglab.sources.storage import Folder

log = logging.getLogger(__name__)


def predict_files(predictor: Predictor, options: PredictOptions, method: str) -> Path:
    """Write a result for each image and return the folder. Unreadable ones raise at the end.

    `method` stands for the weights and settings. Results that it gave before are not made again.
    """
    images = predictor.dataset.inputs(find_images(options.input, options))
    with options.folder("predict") as output:
        _keep_out_of_input(output.folder, options.input, images.values())
        files = predictor.files(images, options)
        origins = _origins(files, images, method)
        done = _clear(output, origins, predictor.summaries, method, options.overwrite)
        left = {name: path for name, path in images.items() if not done >= {*files[name]}}
        if len(left) < len(images):
            log.info("Continuing: %s of %s are left.", f"{len(left):,}", f"{len(images):,}")
        origins |= dict.fromkeys(predictor.summaries, method)
        predictor.write(job := Job(options, output, left, files, origins))
    unreadable = job.unreadable
    if predicted := len(images) - len(unreadable):
        log.info("Predicted %s into %s", counted(predicted, "image"), output.folder)
    if unreadable:
        raise DataError(f"{len(unreadable):,} of {counted(len(images), 'file')} could not be read.")
    return output.folder


def _keep_out_of_input(folder: Path, given: Path, images: Iterable[Path]) -> None:
    real, holders = folder.resolve(), {p.resolve() for p in {file.parent for file in images}}
    cleared = any(p.is_relative_to(real / kind) for p in holders for kind in FOLDERS)
    if cleared or (real in holders and not given.is_file()):
        raise ConfigError(
            f"{folder} holds the input images. Give the results a folder of their own."
        )


def _clear(
    output: Output, wanted: dict[str, str], summaries: Sequence[str], method: str, overwrite: bool
) -> set[str]:
    """Make the folder fit for one prediction's files. Returns those that it has already."""
    present = _results_in(output, {name.partition("/")[0] for name in wanted})
    # Also those that would not be replaced: predictions must not come to lie among labels.
    output.check({*present, *wanted, *summaries})
    if not overwrite:
        origins = {name: origin_of(output, name) or "" for name in present}
        done = {name for name in wanted if origins.get(name) == wanted[name]}
        foreign = [name for name, origin in origins.items() if not origin.startswith(method)]
        finished = len(done) == len(wanted) and origins.keys() >= {*summaries}
        output.check([*foreign, *(wanted if finished else wanted.keys() - done)], overwrite)
    else:
        done = set()
    for name in present:
        # A summary goes first and comes back last, so a kill never leaves one that is out of date.
        if overwrite or name in summaries:
            output.remove(name)
    for kind in FOLDERS:
        remove_drafts(output.folder / kind)
    return done


def _results_in(output: Output, kinds: set[str]) -> list[str]:
    """The files that count as results. A user's polygons are in the way only of other polygons."""
    store = Folder(output.folder)
    optional = [
        *store.files(POLYGONS, lambda name: name.endswith(".geojson")),
        *store.images(PROBABILITIES),
        *store.matches(AREAS),
    ]
    return [
        *store.images(MASKS),
        *store.images(OVERLAYS),
        *store.matches(TABLE),
        *(n for n in optional if n.partition("/")[0] in kinds or output.origin(n) is not None),
    ]


def _origins(files: dict[str, list[str]], images: dict[str, Path], method: str) -> dict[str, str]:
    """What each file is made from: the method, and the present state of its images."""
    states: dict[str, list[os.stat_result]] = defaultdict(list)
    for name, targets in files.items():
        own = [file.stat() for file in (images[name], *sidecars(images[name])) if file.exists()]
        for target in targets:
            states[target] += own
    return {target: f"{method}/{stamp_of(each).hex()[:12]}" for target, each in states.items()}


def find_images(place: Path, results: Destination) -> dict[str, Path]:
    """The images of a file, folder or glob, by their path below the folder it starts from."""
    if place.is_file():
        return {place.name: place}
    store = Folder(Path())
    base = Path(store.fixed_part(str(place)))
    names = [Path(name).relative_to(base) for name in store.images(str(place))]
    earlier = _earlier_results(base.resolve(), results)
    names = [name for name in names if earlier.isdisjoint(name.parents)]
    if not names:
        raise DataError(f"input={place} holds no images. Give a file, a folder or a glob.")
    # A glob may climb out of its folder, and its results must not climb out of theirs.
    return {name.as_posix().replace("../", "__/"): base / name for name in names}


def _earlier_results(base: Path, results: Destination) -> set[Path]:
    """The folders below `base`, relative to it, whose images are seglab's own output."""
    found = set()
    for folder, parts in ((results.output_dir, (".",)), (results.output, FOLDERS)):
        if folder is not None and base in folder.resolve().parents:
            found |= {folder.resolve().relative_to(base) / part for part in parts}
    return found
