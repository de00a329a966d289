"""A custom dataset, transform and model. Running this file makes a database to try them on.

python examples/own_parts/my_parts.py scenes
seglab train -cd examples/own_parts dataset=sqlite dataset.root=scenes transforms=foggy model=tiny
"""

import io
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from seglab.labels import LabelScheme
from seglab.sources.base import DataSet, Source, Stored
from seglab.sources.images import Blob

DATABASE = "scenes.db"


def query(path, statement, *values):
    """Run a query on a new connection, since loader workers cannot share one."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        return database.execute(statement, values).fetchall()


class SqliteSource(Source):
    """The rows of one split. seglab decodes the images, maps the labels and caches the result."""

    def __init__(self, path, split, reading):
        super().__init__(reading)
        self.path = path
        rows = query(path, "SELECT rowid FROM scenes WHERE split = ? ORDER BY rowid", split)
        self.rows = [row for (row,) in rows]

    def __len__(self):
        return len(self.rows)

    def id(self, index):
        return f"row-{self.rows[index]}"

    def files(self, index):
        return (self.path,)

    def stored(self, index):
        statement = "SELECT image, mask FROM scenes WHERE rowid = ?"
        [(image, mask)] = query(self.path, statement, self.rows[index])
        name = f"{self.path}, {self.id(index)}"
        return Stored(Blob(f"{name}, image", image), Blob(f"{name}, mask", mask))

    def digest(self):
        return repr(self.rows)


@dataclass(frozen=True, kw_only=True)
class SqliteScenes(DataSet):
    """Encoded images and masks in the rows of an SQLite table."""

    classes: tuple[str, ...]

    def labels(self):
        return LabelScheme("scenes", self.classes)

    def splits(self):
        return ("train", "val")

    def _scan(self, split, reading):
        return SqliteSource(self.folder() / DATABASE, split, reading), []


def fog(image, density):
    """Blend a uint8 image towards white. seglab seeds torch's generator for each sample."""
    share = density * torch.rand(())
    return (image * (1 - share) + 255 * share).to(image.dtype)


class TinyNet(nn.Sequential):
    """seglab passes `in_channels` and `num_classes`; the config gives the rest."""

    def __init__(self, in_channels, num_classes, width):
        super().__init__(
            nn.Conv2d(in_channels, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, num_classes, 1)
        )


def make_database(folder):
    """Synthetic scenes: blue sky over green ground, with the horizon at a random height."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    colours = np.array([[90, 140, 220], [70, 150, 60]])
    with closing(sqlite3.connect(folder / DATABASE)) as database, database:
        database.execute("CREATE TABLE scenes (split, image, mask)")
        for split in ["train"] * 16 + ["val"] * 4:
            mask = np.zeros((64, 64), np.uint8)
            mask[rng.integers(16, 48) :] = 1
            image = (colours[mask] + rng.integers(-30, 30, (64, 64, 3))).astype(np.uint8)
            database.execute("INSERT INTO scenes VALUES (?, ?, ?)", (split, png(image), png(mask)))


def png(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return encoded.getvalue()


if __name__ == "__main__":
    make_database(Path(sys.argv[1]))
