"""Collating transformed samples into the dict of tensors that a model receives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL, Array, Batch, Sample
from seglab.labels import LabelScheme
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin.mixing import SECOND

MaskFormat = Literal["ssce", "bce", "multilabel_bce"]
Allocate = Callable[[str, tuple[int, ...], torch.dtype], torch.Tensor]
"""Creates the empty tensor for a key of a batch."""
PADDING = -1
"""The index of a dummy sample that fills a batch."""


@dataclass(frozen=True, kw_only=True)
class BatchFormat:
    """The dtypes of a batch's tensors, and how its masks are encoded."""

    mask_format: MaskFormat = "ssce"
    mask_dtype: torch.dtype = torch.int64
    image_dtype: torch.dtype | None = None
    """None uses the output dtype of the transforms."""
    valid_masks: bool = False
    """Whether to add `valid_masks` even beside class indices, whose ignore label says the same."""
    target_transform: Callable[[Any], Any] | None = None
    with_affine: bool = False
    """Whether to add each sample's `index` and `affine`, which locate it in its source image."""

    def check(self, labels: LabelScheme) -> None:
        """Raise ConfigError if the mask format cannot represent these classes."""
        if self.mask_format == "bce" and labels.num_classes != 2:
            raise ConfigError(
                "loss=bce, like any loss with one logit, needs two classes, and this dataset has "
                f"{labels.num_classes}. Use loss=multilabel_bce or loss=cross_entropy."
            )

    def expanded(self, batch: Batch) -> Batch:
        """Convert a compact batch, on any device, to the values that an ordinary one would have."""
        batch = batch | {"image": batch["image"].float()}  # It may also hold 16-bit floats.
        if "normalisation" in batch:
            scale, offset = batch.pop("normalisation")[..., None, None]
            batch["image"].mul_(scale).add_(offset)
        dtype = self.mask_dtype if self.mask_format == "ssce" else torch.float32
        for key in batch.keys() & {"mask", SECOND + "mask"}:
            if batch[key].dtype == torch.uint8:
                batch[key] = batch[key].to(dtype)
        return batch


@dataclass
class BatchBuilder:
    """Builds one batch of at most `rows`, by writing each sample directly into its row."""

    rows: int
    batch_format: BatchFormat
    labels: LabelScheme
    allocate: Allocate
    image_dtype: torch.dtype
    normalisation: ChannelAffine | None
    compact: bool
    """Whether masks are uint8 where their values allow it."""
    _tensors: Batch = field(default_factory=dict)

    def build(self, samples: Iterable[tuple[Sample, int]], with_index: bool) -> Batch | None:
        """Collate samples that are paired with their indices. Return None if there are none."""
        lists: dict[str, list[Any]] = defaultdict(list)
        first = None
        target_of = self.batch_format.target_transform or self.labels.target_of
        for row, (sample, index) in enumerate(samples):
            first = first or sample
            if sample.image.shape != first.image.shape:
                raise ConfigError(
                    f"One batch cannot hold {_described(first)} and {_described(sample)}. Add a "
                    "transform that fixes the size, e.g. '+transforms.train.resize.size=[H,W]'."
                )
            self._write_image(row, sample.image)
            if sample.mask is not None:
                self._write_mask(row, sample.mask, sample.ignore_label)
            if sample.label is not None:
                target = np.asarray(target_of(sample.label))
                lists["label"].append(np.full_like(target, NO_LABEL) if index < 0 else target)
            elif sample.image_info is not None:
                lists["image_info"].append(sample.image_info)
            if sample.truth is not None and sample.placement is not None:
                lists["truth"].append(sample.truth)
                lists["placement"].append(sample.placement.to_array())
            if self.batch_format.with_affine:
                lists["affine"].append(sample.affine)
            if with_index or "truth" in lists or self.batch_format.with_affine:
                lists["index"].append(np.int64(index))
        if first is None:
            return None
        batch = {key: tensor[: row + 1] for key, tensor in self._tensors.items()}
        batch["image"] = batch["image"].permute(0, 3, 1, 2)
        for key, rows in lists.items():
            batch[key] = self._stacked(rows) if key == "truth" else torch.from_numpy(np.array(rows))
        return batch

    def _tensor(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if key not in self._tensors:
            self._tensors[key] = self.allocate(key, (self.rows, *shape), dtype)
        return self._tensors[key]

    def _write_image(self, row: int, image: Array) -> None:
        images = self._tensor("image", image.shape, self.image_dtype)
        direct = self.image_dtype in (torch.float32, torch.uint8)
        out = images.numpy()[row] if direct else np.empty(image.shape, np.float32)
        if self.normalisation is None:
            out[:] = image
        else:
            self.normalisation.write(image, out)
        if not direct:
            images[row] = torch.from_numpy(out)

    def _write_mask(self, row: int, mask: Array, ignore_label: int) -> None:
        form, soft = self.batch_format.mask_format, self.labels.soft
        dtype = self.batch_format.mask_dtype if form == "ssce" and not soft else torch.float32
        if self.compact and not soft and self.labels.dtype == np.uint8:
            dtype = torch.uint8
        planes = {"ssce": (), "bce": (1,), "multilabel_bce": (self.labels.num_classes,)}[form]
        out = self._tensor("mask", (*planes, *mask.shape), dtype).numpy()[row]
        if planes or soft or self.batch_format.valid_masks:
            valid = self._tensor("valid_masks", mask.shape, torch.bool).numpy()[row]
            np.not_equal(mask, ignore_label, out=valid)
        if form == "ssce":
            out[:] = mask
        elif form == "bce":
            np.multiply(mask, valid, out=out[0])
        else:
            for number, plane in enumerate(out):
                share = (mask if number else 1.0 - mask) if soft else mask == number
                np.multiply(share, valid, out=plane)

    def _stacked(self, truths: list[Array]) -> torch.Tensor:
        """Pad the ground truth masks to one size and stack them. Lightning warns about a list."""
        ignore_label = self.labels.ignore_label
        small = all(truth.dtype == np.uint8 for truth in truths) and 0 <= ignore_label < 256
        size = np.max([truth.shape for truth in truths], axis=0).tolist()
        stack = self.allocate("truth", (len(truths), *size), torch.uint8 if small else torch.int32)
        for truth, row in zip(truths, stack.numpy(), strict=True):
            if truth.shape != row.shape:
                row[:] = ignore_label
            row[: truth.shape[0], : truth.shape[1]] = truth
        return stack


def _described(sample: Sample) -> str:
    return f"'{sample.id}' ({'x'.join(map(str, sample.image.shape))})"
