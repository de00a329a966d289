"""Predicting every picture of a folder, and writing the results."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from seglab.errors import ConfigError, DataError
from seglab.inference.cityscapes import is_cityscapes, label_ids
from seglab.inference.outputs import Destination, drafted, protect
from seglab.inference.predictor import Predictor
from seglab.inference.results import Classification, Segmentation
from seglab.progress import with_progress
from seglab.sources.stores import Folder
from seglab.spreadsheet import write_csv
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


def predict_files(predictor: Predictor, options: PredictOptions) -> Path:
    """Write a result for each picture and return the folder. Unreadable ones raise at the end."""
    if options.format == "cityscapes" and not is_cityscapes(predictor.labels):
        raise ConfigError(
            "format=cityscapes needs a model with the classes of Cityscapes, and this one has "
            f"those of '{predictor.labels.name}'. Leave the key out."
        )
    pictures = find_pictures(options.input, options)
    unreadable: list[str] = []
    with options.folder("predict") as folder:
        results = _results(predictor, pictures, unreadable)
        if predictor.task == "classification":
            protect([folder / TABLE], options.overwrite, pictures.values())
            _write_table(results, folder / TABLE)
        else:
            targets = _targets(list(pictures), folder, options.overlays)
            every_target = (file for files in targets.values() for file in files)
            protect(every_target, options.overwrite, pictures.values())
            for name, result in results:
                _write_pictures(result, options.format, *targets[name])
    if done := len(pictures) - len(unreadable):
        log.info("Predicted %s into %s", counted(done, "picture"), folder)
    if unreadable:
        raise DataError(
            f"{len(unreadable):,} of {counted(len(pictures), 'file')} could not be read."
        )
    return folder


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


def _targets(names: Sequence[str], folder: Path, overlays: bool) -> dict[str, list[Path]]:
    """Each picture's mask and overlay. `a.jpg` and `a.png` keep their suffixes, to stay apart."""
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    uses = Counter(text.casefold() for text in (*stems.values(), *names))
    kinds = [(MASKS, "png"), (OVERLAYS, "jpg")] if overlays else [(MASKS, "png")]
    return {
        name: [
            folder / kind / f"{stem if uses[stem.casefold()] == 1 else name}.{suffix}"
            for kind, suffix in kinds
        ]
        for name, stem in stems.items()
    }


def _results(
    predictor: Predictor, pictures: dict[str, Path], unreadable: list[str]
) -> Iterator[tuple[str, Any]]:
    for name, path in with_progress(pictures.items(), len(pictures), "Predicting"):
        try:
            yield name, predictor(path)
        except DataError as error:
            unreadable.append(name)
            log.warning("%s", str(error).splitlines()[0])


def _write_pictures(
    result: Segmentation, mask_format: str, mask_file: Path, overlay_file: Path | None = None
) -> None:
    with drafted(mask_file) as draft:
        if mask_format == "cityscapes":
            Image.fromarray(label_ids(result.mask, result.labels)).save(draft, "PNG")
        else:
            result.save(draft)
    if overlay_file is not None:
        with drafted(overlay_file) as draft:
            result.overlay(LONGEST_JPEG_SIDE).save(draft, "JPEG", quality=90)


def _write_table(results: Iterator[tuple[str, Classification]], file: Path) -> None:
    rows = [(name, got.name, got.label, round(got.probability, 6)) for name, got in results]
    if rows:
        with drafted(file) as draft:
            write_csv(draft, ("file", "class", "label", "probability"), rows)
