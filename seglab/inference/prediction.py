"""Predicting every picture of a folder, and writing the results."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seglab.errors import ConfigError, DataError
from seglab.files import Output, remove_drafts
from seglab.inference.cityscapes import is_cityscapes, label_ids
from seglab.inference.destination import Destination
from seglab.inference.ensemble import Ensemble
from seglab.inference.predictor import Predictor
from seglab.inference.results import Classification, Segmentation, as_png
from seglab.progress import with_progress
from seglab.sources.stamps import stamp_of
from seglab.sources.storage import Folder
from seglab.spreadsheet import as_csv
from seglab.wording import counted

log = logging.getLogger(__name__)

MASKS, OVERLAYS, TABLE = "masks", "overlays", "predictions.csv"
LONGEST_JPEG_SIDE = 65500


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Destination):
    """The keys of `seglab predict`."""

    input: Path
    format: Literal["palette", "cityscapes"] = "palette"
    overlays: bool = True


def predict_files(predictor: Predictor | Ensemble, options: PredictOptions, method: str) -> Path:
    """Write a result for each picture and return the folder. Unreadable ones raise at the end.

    `method` stands for the weights and settings. Results that it gave before are not made again.
    """
    if options.format == "cityscapes" and not is_cityscapes(predictor.labels):
        raise ConfigError(
            "format=cityscapes needs a model with the classes of Cityscapes, and this one has "
            f"those of '{predictor.labels.name}'. Leave the key out."
        )
    pictures = find_pictures(options.input, options)
    unreadable: list[str] = []
    with options.folder("predict") as output:
        _keep_out_of_input(output.folder, options.input, pictures.values())
        origins = {name: f"{method}/{_stamp(path)}" for name, path in pictures.items()}
        if predictor.task == "classification":
            _clear(output, {TABLE: method}, method, options.overwrite)
            _write_table(_results(predictor, pictures, unreadable), output, method)
        else:
            targets = _targets(list(pictures), options.overlays)
            wanted = {file: origins[name] for name, files in targets.items() for file in files}
            done = _clear(output, wanted, method, options.overwrite)
            left = {name: path for name, path in pictures.items() if not done >= {*targets[name]}}
            if len(left) < len(pictures):
                log.info("Continuing: %s of %s are left.", f"{len(left):,}", f"{len(pictures):,}")
            for name, result in _results(predictor, left, unreadable):
                _write_pictures(result, options.format, output, origins[name], *targets[name])
    if predicted := len(pictures) - len(unreadable):
        log.info("Predicted %s into %s", counted(predicted, "picture"), output.folder)
    if unreadable:
        raise DataError(
            f"{len(unreadable):,} of {counted(len(pictures), 'file')} could not be read."
        )
    return output.folder


def _keep_out_of_input(folder: Path, given: Path, pictures: Iterable[Path]) -> None:
    if not given.is_file() and folder.resolve() in {
        p.resolve() for p in {f.parent for f in pictures}
    }:
        raise ConfigError(
            f"{folder} holds the input pictures. Give the results a folder of their own."
        )


def _clear(output: Output, wanted: dict[str, str], method: str, overwrite: bool) -> set[str]:
    """Make the folder fit for one prediction's files. Returns those that it has already."""
    store = Folder(output.folder)
    present = [*store.pictures(MASKS), *store.pictures(OVERLAYS), *store.matches(TABLE)]
    # Also those that would not be replaced: predictions must not come to lie among labels.
    output.check({*present, *wanted})
    if not overwrite:
        origins = {name: output.origin(name) or "" for name in present}
        done = {name for name in wanted if origins.get(name) == wanted[name]}
        foreign = [name for name, origin in origins.items() if not origin.startswith(method)]
        output.check(
            [*foreign, *(wanted if len(done) == len(wanted) else wanted.keys() - done)], overwrite
        )
    else:
        done = set()
        for name in present:
            output.remove(name)
    for kind in (MASKS, OVERLAYS):
        remove_drafts(output.folder / kind)
    return done


def _stamp(picture: Path) -> str:
    try:
        return stamp_of([picture.stat()]).hex()[:12]
    except OSError:  # Reported when its turn comes.
        return ""


def find_pictures(place: Path, results: Destination) -> dict[str, Path]:
    """The pictures of a file, folder or glob, by their path below the folder it starts from."""
    if place.is_file():
        return {place.name: place}
    store = Folder(Path())
    base = Path(store.fixed_part(str(place)))
    names = [Path(name).relative_to(base) for name in store.pictures(str(place))]
    earlier = _earlier_results(base.resolve(), results)
    names = [name for name in names if earlier.isdisjoint(name.parents)]
    if not names:
        raise DataError(f"input={place} holds no pictures. Give a file, a folder or a glob.")
    # A glob may climb out of its folder, and its results must not climb out of theirs.
    return {name.as_posix().replace("../", "__/"): base / name for name in names}


def _earlier_results(base: Path, results: Destination) -> set[Path]:
    """The folders below `base`, relative to it, whose pictures are seglab's own output."""
    found = set()
    for folder, parts in ((results.output_dir, ["."]), (results.output, [MASKS, OVERLAYS])):
        if folder is not None and base in folder.resolve().parents:
            found |= {folder.resolve().relative_to(base) / part for part in parts}
    return found


def _targets(names: Sequence[str], overlays: bool) -> dict[str, list[str]]:
    """Each picture's mask and overlay. `a.jpg` and `a.png` keep their suffixes, to stay apart."""
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    uses = Counter(text.casefold() for text in (*stems.values(), *names))
    kinds = [(MASKS, "png"), (OVERLAYS, "jpg")] if overlays else [(MASKS, "png")]
    return {
        name: [
            f"{kind}/{stem if uses[stem.casefold()] == 1 else name}.{end}" for kind, end in kinds
        ]
        for name, stem in stems.items()
    }


def _results(
    predictor: Predictor | Ensemble, pictures: dict[str, Path], unreadable: list[str]
) -> Iterator[tuple[str, Any]]:
    for name, path in with_progress(pictures.items(), len(pictures), "Predicting"):
        try:
            yield name, predictor(path)
        except DataError as error:
            unreadable.append(name)
            log.warning("%s", str(error).splitlines()[0])


def _write_pictures(
    result: Segmentation,
    form: str,
    output: Output,
    origin: str,
    mask: str,
    overlay: str | None = None,
) -> None:
    if form == "cityscapes":
        output.write(mask, as_png(label_ids(result.mask, result.labels)), origin)
    else:
        output.write(mask, as_png(result.mask, result.labels.colours), origin)
    if overlay is not None:
        with output.writing(overlay, origin) as file:
            result.overlay(LONGEST_JPEG_SIDE).save(file, "JPEG", quality=90)


def _write_table(
    results: Iterator[tuple[str, Classification]], output: Output, origin: str
) -> None:
    rows = [(name, got.name, got.label, round(got.probability, 6)) for name, got in results]
    if rows:
        output.write(TABLE, as_csv(("file", "class", "label", "probability"), rows), origin)
