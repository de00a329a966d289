"""The `predict` command: finding input images, predicting in threads, and resuming if stopped."""

import copy
import itertools
import json
import logging
import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import torch
from torch import nn

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.core.files import (
    OutputFolder,
    is_run,
    new_folder,
    refuse_output_in_run,
    remove_temporary_files,
)
from seglab.core.formatting import counted, for_shell
from seglab.core.parallel import available_cores, available_memory, parallel_map
from seglab.core.sample import Size
from seglab.core.value_ranges import NonNegativeInt, Range
from seglab.inference.georeference import sidecars
from seglab.inference.predictor import LARGEST_SCALE, Predictor
from seglab.io.cache_keys import stamp_of
from seglab.io.tables import as_csv
from seglab.models.devices import device_of
from seglab.sources.images import Blob
from seglab.sources.storage import Folder, is_image

log = logging.getLogger(__name__)

MASKS, LABELME, TABLE = "masks", "labelme", "predictions.csv"
AREAS, OBJECTS, COUNTS, COCO = "areas.csv", "objects.csv", "counts.csv", "annotations.json"
CLASS_LIST = f"{LABELME}/labels.txt"
SUMMARIES = (AREAS, OBJECTS, COUNTS, COCO)
"""The files that cover all the masks in an output folder. Each command rewrites them last."""
OUTPUTS = (MASKS, "overlays", "polygons", "probabilities", LABELME, TABLE, *SUMMARIES)
"""The sub-folders and files that `predict` may write, for any task."""
ROWS_AT_ONCE = 10_000
FAR_SIZE_FACTOR, SIZES_CHECKED = 2, 100
MAX_THREADS = 4
MAX_THREADED_PIXELS = 1280 * 1024
MEMORY_PER_THREAD = 4 << 30
THREAD_SAFE_LIBRARIES = {"seglab", "torch", "torchvision", "timm", "segmentation_models_pytorch"}


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The command-line options of `predict` and `evaluate` that choose the output folder."""

    checkpoint: Path | None = None
    output: Path | None = None
    output_dir: Path = Path("outputs")
    overwrite: bool = False

    @property
    def place(self) -> Path:
        return self.output or self.output_dir

    @contextmanager
    def folder(self, command: str) -> Iterator[OutputFolder]:
        """Yield the results folder: `output`, or a new timestamped one that is removed if empty."""
        if self.output is not None and is_run(self.output):
            raise ConfigError(
                f"output={self.output} is a run's folder, where these results would be mistaken "
                "for the run's own. Choose another output."
            )
        refuse_output_in_run(self.place, but=self.checkpoint)
        folder = self.output or new_folder(self.output_dir, f"{command}-")
        try:
            yield OutputFolder(folder, of_run=self.checkpoint)
        finally:
            if self.output is None:
                with suppress(OSError):
                    folder.rmdir()


@dataclass(frozen=True, kw_only=True)
class InputOptions(OutputOptions):
    """The options of a command that reads unlabelled images."""

    input: Path

    def refuse_inputs(self, images: Iterable[Path], kinds: Sequence[str] = ()) -> None:
        """Raise ConfigError if the input folder is `output`, or is in its sub-folders `kinds`."""
        if self.output is None:
            return
        real, parents = self.output.resolve(), {*map(Path.resolve, {x.parent for x in images})}
        is_cleared = any(each.is_relative_to(real / kind) for each in parents for kind in kinds)
        if is_cleared or (real in parents and not self.input.is_file()):
            raise ConfigError(f"{self.output} holds the input images. Choose another output.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(InputOptions):
    """The command-line options of `seglab predict`."""

    format: Literal["palette", "cityscapes", "labelme", "coco"] = "palette"
    overlays: bool = True
    polygons: bool = False
    probabilities: bool = False
    objects: bool = False
    min_area: NonNegativeInt = 0
    pixel_size: Annotated[float, Range(1e-30, 1e30)] | None = None

    def __post_init__(self) -> None:
        if not self.objects and (self.pixel_size or (self.min_area and not self.is_editable)):
            raise ConfigError("min_area and pixel_size describe objects. Add objects=true.")
        if self.objects and self.format == "cityscapes":
            raise ConfigError("objects=true needs masks of class numbers. Leave out format=.")

    @property
    def is_editable(self) -> bool:
        """Whether the predictions are also written as polygons for a labelling tool."""
        return self.format in ("labelme", "coco")


@dataclass
class Writer(ABC):
    """The base class for writing the output files of `seglab predict`. Each task has a subclass."""

    predictor: Predictor
    options: PredictOptions
    output: OutputFolder
    images: dict[str, Path]
    method: str
    """A hash of the weights and the prediction settings, to recognise reusable earlier results."""

    def __post_init__(self) -> None:
        self.summaries: list[str] = []
        """Which of the `SUMMARIES` this command writes. `file_names` adds to the list."""
        self.files, inputs = self.file_names(), defaultdict[str, list[Path]](list)
        for name, path in self.images.items():
            sources = [file for file in (path, *sidecars(path)) if file.exists()]
            for target in self.files[name]:
                inputs[target] += sources
        self.origins = {
            target: f"{self.method}/{stamp_of([file.stat() for file in files]).hex()[:12]}"
            for target, files in inputs.items()
        }
        """A fingerprint of each output file's inputs and settings, to detect stale results."""

    @abstractmethod
    def file_names(self) -> dict[str, list[str]]:
        """Map each input image's name to the output files that will hold its prediction."""

    @abstractmethod
    def write_image(self, predictor: Any, name: str, path: Path) -> Any:
        """Predict and write one image. Threads call this at once, each with its own `predictor`."""

    @abstractmethod
    def finish(self, results: list[Any]) -> None:
        """Write the final CSV files from `results`, the values that `write_image` returned."""

    def writing(self, file: str, note: str = "") -> AbstractContextManager[IO[bytes]]:
        """Open an output file, which gets its final name only once it is complete.

        `note` is stored in the folder's manifest, after the file's origin and a space.
        """
        return self.output.writing(file, f"{self.origins.get(file, self.method)} {note}")

    def write_table(self, file: str, header: Sequence[str], rows: Iterable[Any]) -> None:
        """Write a CSV file, holding only some of its rows in memory at once."""
        lines = itertools.chain([header], rows)
        with self.writing(file) as stream:
            for first in lines:
                stream.write(as_csv(first, itertools.islice(lines, ROWS_AT_ONCE)))


def predict_files(
    predictor: Predictor,
    writer_type: type[Writer],
    options: PredictOptions,
    method: str,
    trained_sides: Sequence[int] = (),
) -> Path:
    """Predict every input image, write the output files, and return the output folder.

    `method` is a hash of the weights and settings, used to skip images that are already done.
    `trained_sides` is the least and the greatest shorter side of the training images, if known.
    Unreadable images raise `DataError` at the end.
    """
    images = predictor.dataset.inputs(find_images(options.input, options, OUTPUTS))
    if options.is_editable and not predictor.dataset.exif_orientation:  # The tools turn photos.
        predictor = replace(predictor, dataset=replace(predictor.dataset, exif_orientation=True))
        method = f"upright-{method}"
    results: dict[str, Any] = {}

    def predict_image(replica: Predictor, name: str) -> None:
        try:
            results[name] = writer.write_image(replica, name, images[name])
        except DataError as error:
            log.warning("%s", str(error).splitlines()[0])

    with options.folder("predict") as output:
        options.refuse_inputs(images.values(), OUTPUTS)
        writer = writer_type(predictor, options, output, images, method)
        done = _prepare_folder(writer)
        left = {name: path for name, path in images.items() if not done >= {*writer.files[name]}}
        if len(left) < len(images):
            log.info("Continuing: %s of %s are left.", f"{len(left):,}", f"{len(images):,}")
        if len(trained_sides) == 2 and not predictor.tta.rescales:
            _warn_of_far_size(left, *trained_sides)
        finished = _in_threads(predictor, left, predict_image)
        for _ in with_progress(finished, len(left), "Predicting"):
            pass
        writer.finish([results[name] for name in left if name in results])
    unreadable = len(left) - len(results)
    if predicted := len(images) - unreadable:
        log.info("Predicted %s into %s", counted(predicted, "image"), output.folder)
    if unreadable:
        raise DataError(f"{unreadable:,} of {counted(len(images), 'file')} could not be read.")
    return output.folder


def find_images(place: Path, options: OutputOptions, kinds: Sequence[str]) -> dict[str, Path]:
    """Return the images in `place` (a file, folder, glob or suggestions.csv), by relative path.

    Earlier results are left out: `output_dir`, and the sub-folders `kinds` of `output`.
    """
    if place.suffix == ".csv":
        paths = OutputFolder(place.parent, of_run=place).origin(place.name) or ""
        if not paths.startswith("{"):
            raise DataError(f"input={place} is no table as `seglab suggest` wrote it. Give images.")
        return {name: Path(path) for name, path in json.loads(paths).items()}
    if place.is_file():
        return {place.name: place}
    store = Folder(Path())
    base = Path(store.fixed_part(str(place)))
    names = [Path(name).relative_to(base) for name in store.images(str(place))]
    results, real = set(), base.resolve()
    for folder, parts in ((options.output_dir, ["."]), (options.output, kinds)):
        if folder is not None and real in folder.resolve().parents:
            results |= {folder.resolve().relative_to(real) / part for part in parts}
    names = [name for name in names if results.isdisjoint(name.parents)]
    if not names:
        raise DataError(f"input={place} holds no images. Give a file, a folder or a glob.")
    # A glob may contain `..`, but its results must stay inside the output folder.
    return {name.as_posix().replace("../", "__/"): base / name for name in names}


def _warn_of_far_size(images: dict[str, Path], least: int, greatest: int) -> None:
    """Warn if one of the first images is far smaller or larger than every training image."""
    for name, path in itertools.islice(images.items(), SIZES_CHECKED):
        side = min(_stored_size(path) or [least])
        if not least / FAR_SIZE_FACTOR <= side <= greatest * FAR_SIZE_FACTOR:
            nearest = min(max(side, least), greatest)
            fix = for_shell(f"tta.scales=[{min(nearest / side, LARGEST_SCALE):.2g}]")
            log.warning(
                f"The shorter side of {name} is {side} pixels, far from the {nearest} of the "
                "nearest training image. The model finds objects of the size in pixels that it "
                f"was trained on. If yours are scaled with the image, add {fix}."
            )
            return


def _prepare_folder(writer: Writer) -> set[str]:
    """Prepare the output folder, and return the names of the up-to-date results already in it.

    With `overwrite=true`, earlier results are removed. Other conflicting files raise an error.
    """
    output, wanted, overwrite = writer.output, writer.origins, writer.options.overwrite
    # Corrected labelme files are expected in the folder. They and their class list are left alone.
    exclusive = {name.partition("/")[0] for name in wanted} - {LABELME}
    present = [
        name
        for kind in OUTPUTS
        for name in Folder(output.folder).files(kind, lambda _: True)
        if (output.origin(name) is not None and name != CLASS_LIST)
        or (kind in exclusive and (is_image(name) or name.endswith(".geojson")))
    ]
    # Check even files that would not be overwritten: predictions must not mix with ground truth.
    output.check({*present, *wanted, *writer.summaries})
    done: set[str] = set()
    if not overwrite:  # Only an unfinished command with the same model and settings may continue.
        origins = {name: (output.origin(name) or "").partition(" ")[0] for name in present}
        done = {name for name in wanted if origins.get(name) == wanted[name]}
        others = [name for name, origin in origins.items() if not origin.startswith(writer.method)]
        finished = len(done) == len(wanted) and origins.keys() >= {*writer.summaries}
        output.check([*others, *(wanted if finished else wanted.keys() - done)], overwrite)
    # Summaries are removed first and written last, so a killed command leaves no stale one.
    adds_masks = any(name.startswith(MASKS) for name in wanted.keys() - done)
    for name in present:
        if overwrite or name in (SUMMARIES if adds_masks else writer.summaries):
            output.remove(name)
    for kind in OUTPUTS:
        remove_temporary_files(output.folder / kind)
    return done


def thread_count(predictor: Predictor) -> int:
    """Return how many threads to predict with: only 1 if custom code might not be thread-safe."""
    transforms = [each for member in predictor.members for _, each in member.pipeline.transforms]
    modules = [each for member in predictor.members for each in member.model.modules()]
    libraries = {type(each).__module__.partition(".")[0] for each in (*transforms, *modules)}
    is_unsafe = libraries - THREAD_SAFE_LIBRARIES or any(each.random for each in transforms)
    if is_unsafe or device_of(predictor.model).type == "mps":
        return 1
    cores = min(available_cores(), torch.get_num_threads())
    return max(min(cores, MAX_THREADS, available_memory() // MEMORY_PER_THREAD), 1)


def _in_threads(
    predictor: Predictor, images: dict[str, Path], work: Callable[[Predictor, str], None]
) -> Iterator[str]:
    """Call `work` for each image, and yield the image's name when it is done.

    Small images are processed in parallel threads, so that no core idles while files are decoded
    and encoded. Large images are processed afterwards, one at a time.
    """
    count, torch_threads = min(thread_count(predictor), len(images)), torch.get_num_threads()
    remaining, replicas = dict(images), defaultdict[int, Predictor](lambda: _replica(predictor))

    def work_if_small(name: str) -> str | None:
        if math.prod(_stored_size(images[name]) or [math.inf]) > MAX_THREADED_PIXELS:
            return None
        torch.set_num_threads(torch_threads // count)
        work(replicas[threading.get_ident()], name)
        return name

    if count > 1:
        try:
            for name in filter(None, parallel_map(work_if_small, list(images), count)):
                del remaining[name]
                yield name
        finally:
            torch.set_num_threads(torch_threads)
    for name in remaining:
        work(replicas[threading.get_ident()] if count > 1 else predictor, name)
        yield name


def _replica(predictor: Predictor) -> Predictor:
    """Copy a predictor for use in another thread. The copy's model shares only the tensors."""
    tensors = itertools.chain(predictor.model.parameters(), predictor.model.buffers())
    model = copy.deepcopy(predictor.model, {id(tensor): tensor for tensor in tensors})
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.weight.is_cpu:
            # Dilation leaves a 1 x 1 kernel unchanged, but makes torch use oneDNN on one thread.
            layer.dilation = (2, 2)
    return replace(predictor, model=model, others=list(map(_replica, predictor.others)))


def _stored_size(image: Path) -> Size | None:
    with suppress(DataError):
        return Blob.read(image).stored_size()
    return None
