"""The `evaluate` command: choosing the held-out samples, scoring them, and writing the results."""

import copy
import itertools
import logging
import os
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf

from seglab.checkpoint.format import Checkpoint
from seglab.checkpoint.trust import dotted, leaves
from seglab.config.build import construct_from_root, plain
from seglab.config.compose import compose, with_checkpoint
from seglab.config.data import build_datamodule
from seglab.config.datasets import build_dataset
from seglab.config.inference import restore_predictor, restore_task_type
from seglab.core.command import typed_values
from seglab.core.console import show_messages, with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.core.files import as_json
from seglab.core.formatting import counted
from seglab.core.value_ranges import Range
from seglab.data.module import DataModule
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.inference.predict import OutputOptions
from seglab.io.tables import as_csv
from seglab.labels import LabelScheme
from seglab.metrics.base import Scorer
from seglab.metrics.scores import Result
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.sources.user_dataset import SPLIT_OPTIONS, UserDataSet
from seglab.splits import format1
from seglab.splits.evaluation_samples import Selection, is_training_data, select
from seglab.splits.record import DataRecord

log = logging.getLogger(__name__)

METRICS, CONFUSION, WORST, IMAGES = "metrics.json", "confusion.png", "worst.png", "images.csv"
MAPPING_KEYS = ("label_map", "zero_is_unlabelled", "ignore_label", "ignore_classes")
LABEL_KEYS = (
    *("_target_", "scheme", "classes", "num_classes", "class_file", "colours", "matting"),
    *("objects", "others", *MAPPING_KEYS),
)


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """The options of `seglab evaluate` that choose which images to score and to draw."""

    split: str = "val"
    worst: Annotated[int, Range(1, 48)] = 6
    include_trained: bool = False


def evaluate(
    checkpoint: str | os.PathLike[str],
    *overrides: str,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Result:
    """Score a checkpoint, as `seglab evaluate checkpoint=CHECKPOINT OVERRIDES` does."""
    words = with_checkpoint(checkpoint, trust, overrides)
    with show_messages():
        return evaluate_config(
            compose(*words, config_name="evaluate", config_dir=config_dir), words
        )


def evaluate_config(config: DictConfig, overrides: Sequence[str]) -> Result:
    """Score a checkpoint as validation does, and write the metrics, figures and image ranking."""
    options = construct_from_root(OutputOptions, config)
    with options.folder("evaluate") as output:
        output.check([METRICS, CONFUSION, WORST, IMAGES], options.overwrite)
        scorer, chosen, data = score_checkpoint(config, overrides)
        scores = scorer.scores(chosen.split, data.pipelines.resolution)
        metrics = scores.with_protocol(**chosen.protocol).to_dict()
        for name, figure in {CONFUSION: scorer.confusion_figure(), WORST: scorer.figure()}.items():
            with output.writing(name) as file:
                figure.savefig(file, format="png")
        output.write(IMAGES, as_csv(scorer.header, scorer.rows()))
        output.write(METRICS, as_json(metrics))
    result = Result(output.folder, metrics)
    result.print()
    log.info("The scores of %s, with figures, are in %s", config.checkpoint, output.folder)
    return result


def score_checkpoint(
    config: DictConfig, overrides: Sequence[str], command: str = "evaluate"
) -> tuple[Scorer, Selection, DataModule]:
    """Run the checkpoint on the held-out samples of `config.split`, and write nothing."""
    options = construct_from_root(ScoringOptions, config)
    checkpoints, predictor = restore_predictor(config, overrides, command)
    _announce_data(config)
    data, chosen = _samples_to_score(config, checkpoints, options, typed_values(overrides))
    if command == "evaluate":  # Refuse before the slow part.
        place = construct_from_root(OutputOptions, config).place
        refuse_output_in_dataset(place, data.dataset, data.splits.listed())
    best = any(checkpoint.scores is not None for checkpoint in checkpoints)
    ensemble = len(checkpoints) if predictor.others else None
    chosen.protocol.update(select="best" if best else "last", ensemble=ensemble)
    task = restore_task_type(config, checkpoints[0])
    scorer = task.scorer_type(chosen.source, chosen.groups, predictor, options.worst)
    scorer.add_benchmark_scores()
    if predictor.others or predictor.pipeline.output_size is None:
        _score_singly(scorer, chosen)
        return scorer, chosen, data
    data.serve(chosen.split, chosen.source)
    with closing(data):
        loader = data.eval_loader(chosen.split)
        for batch in with_progress(loader.indexed(), len(loader), "Scoring"):
            scorer.update(batch)
    return scorer, chosen, data


def _announce_data(config: DictConfig) -> None:
    """Log where the data will be read from. A checkpoint can name any folder, and not only one."""
    for key, value in leaves(plain(config.dataset), ("dataset",)):
        path = Path(str(value)) if key[1] not in ("classes", "group", "output_dir") else Path()
        if key[1] == "root" and value:
            log.info("Reading the data in %s.", path.expanduser().resolve())
        elif path.anchor or ".." in path.parts or str(path).startswith("~"):
            log.info("Reading %s, which %s names.", value, dotted(key))


def _samples_to_score(
    config: DictConfig,
    checkpoints: Sequence[Checkpoint],
    options: ScoringOptions,
    typed: Collection[str],
) -> tuple[DataModule, Selection]:
    """Build the data module, and select the held-out samples to score.

    `typed` lists the config keys that the user overrode on the command line.
    """
    first, config = checkpoints[0], copy.deepcopy(config)
    saved = first.config["dataset"]
    asked = [key for key in SPLIT_OPTIONS if f"dataset.{key}" in typed]
    for key in saved.keys() & config.dataset.keys() & {*SPLIT_OPTIONS} - {*asked}:
        OmegaConf.update(config, f"dataset.{key}", saved[key])  # dataset=folder resets them.
    data = build_datamodule(config, _labels_to_score(config, first))
    asked = [key for key in asked if key != "group"]
    changed = any(config.dataset[key] != saved.get(key) for key in asked)
    as_trained = bool(asked) and not changed
    found = [_training_record(data, checkpoint, options, as_trained) for checkpoint in checkpoints]
    records = [record for record, _ in found]
    if as_trained and data.splits.divides:
        changed = not is_training_data(data.splits, records)
    chosen = select(
        data.splits,
        options.split,
        records,
        divide_anew=changed and data.splits.divides,
        include_trained=options.include_trained,
    )
    if options.split != "train" and not all(certain for _, certain in found):
        chosen.protocol["unverified"] = True
    is_predicted = data.splits.index(chosen.source).raw_records.samples["predicted_mask"]
    if count := int(is_predicted[chosen.source.positions].sum()):
        chosen.protocol["predicted_masks"] = count
    return data, chosen


def _training_record(
    data: DataModule, checkpoint: Checkpoint, options: ScoringOptions, as_trained: bool
) -> tuple[DataRecord | None, bool]:
    """Return which images the checkpoint was trained on, and whether that is known for certain.

    `as_trained` is true if the user explicitly repeated the training run's split options.
    """
    saved, dataset = checkpoint.config["dataset"], data.dataset
    if checkpoint.record or not checkpoint.data:
        return checkpoint.record, checkpoint.record is not None
    if saved.get("root") not in (None, str(dataset.root)):
        log.info("Looking for the checkpoint's training data in %s.", saved["root"])
    if record := format1.recover_nearby(data.splits, saved, checkpoint.data, checkpoint.labels):
        return record, True
    in_place = dataset.folder().resolve() == Path(saved.get("root") or ".").resolve()
    if not isinstance(dataset, UserDataSet) or {"train", "val"} & {*dataset.splits()} != {"train"}:
        return None, False
    if not in_place:
        counts = None if as_trained else checkpoint.data
        return format1.by_names_elsewhere(data.splits, saved, counts), False
    record = format1.by_names(data.splits, saved, checkpoint.data)
    if record is None and options.split == "val" and not options.include_trained:
        raise DataError(
            f"Files in {dataset.folder()} have been renamed or removed since training, and this "
            "checkpoint, of format 1, knows its held-out images only by their names. Restore "
            "them, or score training images too with include_trained=true."
        )
    return record, False


def _labels_to_score(config: DictConfig, checkpoint: Checkpoint) -> LabelScheme:
    """Return the checkpoint's class names, and the mapping from mask pixel values to classes.

    The mapping is the one used in training, unless the user has changed the label options.
    """
    saved, options = checkpoint.labels, plain(config.dataset)
    as_trained = all(
        options.get(key) == checkpoint.config["dataset"].get(key) for key in LABEL_KEYS
    )
    if checkpoint.task_kind.target != "mask" or as_trained:
        return saved
    dataset: Any = build_dataset(config)
    if isinstance(dataset, AnnotatedData) and not dataset.classes and saved.background is not None:
        dataset = replace(dataset, classes=saved.names)  # Annotations are matched by name.
    if not dataset.has_classes:
        if not any(options.get(key) for key in MAPPING_KEYS):
            return saved
        dataset = replace(dataset, classes=saved.names)
    found = dataset.labels()
    only_counted = isinstance(options.get("classes"), int)
    if found.num_classes != saved.num_classes or not (only_counted or found.names == saved.names):
        raise ConfigError(
            f"The checkpoint has {_listed(saved)}, but this dataset has {_listed(found)}.\n"
            "To score its masks anyway, give the checkpoint's classes as dataset.classes, "
            "and dataset.label_map from the stored values to them."
        )
    return replace(found, names=saved.names, colours=saved.colours, void_class=saved.void_class)


def _listed(labels: LabelScheme) -> str:
    more = ", ..." if labels.num_classes > 5 else ""
    return f"{counted(labels.num_classes, 'class')} ({', '.join(labels.names[:5])}{more})"


def _score_singly(scorer: Scorer, chosen: Selection) -> None:
    """Score the images one at a time, for an ensemble or when they differ in size."""
    source, predictor = chosen.source, scorer.predictor
    for position in with_progress(range(len(source)), len(source), "Scoring"):
        try:
            sample = source.lazily(position)
        except DataError as error:
            if not (predictor.dataset.skip_unreadable and error.is_unreadable):
                raise
            log.warning("Skipped %s", str(error).splitlines()[0])
            continue
        members = list(itertools.compress(predictor.members, chosen.judges[position]))
        scorer.update_from_sample(position, sample, members)
