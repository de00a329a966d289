"""Synthetic data sets, drawn on first use and then read like real ones."""

import logging
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from seglab.errors import ConfigError
from seglab.sample import Array, Size
from seglab.sources.base import DataSet
from seglab.sources.formats import cityscapes, demo_pictures
from seglab.sources.formats.classification import ClassificationData
from seglab.sources.generated import generated

log = logging.getLogger(__name__)

VERSION = 1
"""Raised whenever the pictures change, so that older ones in the cache are not used."""


@dataclass(frozen=True, kw_only=True)
class Synthetic(DataSet):
    """A data set that draws its own files, unless `root` points at a copy of them."""

    train_samples: int = 192
    val_samples: int = 24
    size: Size = (128, 256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.train_samples, self.val_samples) < 1:
            raise ConfigError("train_samples and val_samples must be at least 1.")
        if not all(8 <= side <= 8192 for side in self.size):
            raise ConfigError(f"size must be within 8..8192 on each side, not {list(self.size)}.")

    def folder(self) -> Path:
        if self.root is not None:
            return super().folder()
        height, width = self.size
        counts = f"{self.train_samples}+{self.val_samples}"
        return generated("demo", f"{self.task}-{counts}-{height}x{width}-v{VERSION}", self._write)

    def _write(self, folder: Path) -> None:
        log.info("Drawing %d synthetic pictures.", self.train_samples + self.val_samples)
        for seed, (split, count) in enumerate(
            [("train", self.train_samples), ("val", self.val_samples)]
        ):
            for number in range(count):
                rng = np.random.default_rng([seed, number])
                for name, pixels in self._draw(split, number, rng).items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(folder / name, compress_level=1, quality=92)

    @abstractmethod
    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        """The files of one sample, by relative name."""


@dataclass(frozen=True, kw_only=True)
class Demo(Synthetic, cityscapes.Cityscapes):
    """Nine of the Cityscapes classes and void, with instance ids."""

    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        image, instances = demo_pictures.street(self.size, rng)
        label_ids = np.where(instances >= 1000, instances // 1000, instances).astype(np.uint8)
        stem = f"{split}/{split}town/{split}town_000000_{number:06d}"
        return {
            f"{cityscapes.IMAGES}/{stem}{cityscapes.IMAGE_SUFFIX}.png": image,
            f"{cityscapes.MASKS}/{stem}{cityscapes.MASK_SUFFIX}.png": label_ids,
            f"{cityscapes.MASKS}/{stem}{cityscapes.INSTANCE_SUFFIX}.png": instances,
        }


@dataclass(frozen=True, kw_only=True)
class DemoClassification(Synthetic, ClassificationData):
    """Four coloured shapes, in class folders."""

    classes: tuple[str, ...] = demo_pictures.SHAPES

    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        name = demo_pictures.SHAPES[number % len(demo_pictures.SHAPES)]
        return {f"{split}/{name}/{number:06d}.jpg": demo_pictures.shape(name, self.size, rng)}
