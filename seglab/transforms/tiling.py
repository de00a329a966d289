"""Rendering a recipe at a capped size, and repeating the result to the model's input size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Size
from seglab.transforms.frame import ChannelError
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.resizing import Resize, Tile
from seglab.transforms.step import Step, as_size


@dataclass(frozen=True)
class TilePlan:
    """The size that is rendered, and the size that it is repeated to."""

    working: Size
    repeated: Size

    def applied_to(self, train: Pipeline, evaluation: Pipeline) -> tuple[Pipeline, Pipeline]:
        """Both pipelines, ending in the repeated size.

        Where evaluation takes whole images, both start by resizing them, so that the model is
        scored at the scale that it was trained around.
        """
        if evaluation.output_size is None:
            first = "working_size", Resize(self.working, antialias=True)
            train = replace(train, steps=(first, *train.steps))
            evaluation = replace(evaluation, steps=(first, *evaluation.steps))
        return self._repeating(train), self._repeating(evaluation)

    def _repeating(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline with the repeat as early as its size is settled, but after its colours."""
        layouts = pipeline.layouts()
        position = len(pipeline)
        while position and layouts[position].values != "integers":
            given, step = layouts[position - 1], pipeline.steps[position - 1][1]
            sets_size = step.after(replace(given, size=self.repeated)).size != self.repeated
            if sets_size or given.size != layouts[position].size:
                break
            position -= 1
        added: list[tuple[str, Step]] = []
        if layouts[position].size != self.working:
            added.append(("tile_size", Resize(self.working, antialias=True)))
        if self.repeated != self.working:
            added.append(("tiling", Tile(self.repeated)))
        steps = pipeline.steps
        return replace(pipeline, steps=(*steps[:position], *added, *steps[position:]))

    def __str__(self) -> str:
        working, repeated = ("x".join(map(str, size)) for size in (self.working, self.repeated))
        if self.working == self.repeated:
            return (
                f"Tiling has nothing to do: {repeated} is within tiling.max_image_shape, "
                "so images are rendered at that size and not repeated."
            )
        return (
            f"Tiling: images are rendered at {working} and repeated to {repeated}; "
            "only the first copy is scored."
        )


@dataclass(frozen=True)
class Tiling:
    """The options of `tiling=on`."""

    mode: Literal["on"] = "on"
    image_shape: tuple[int, ...] | None = None
    """What the model receives: height, width and, optionally, channels."""
    max_image_shape: tuple[int, ...] = (1024, 2048)

    def __post_init__(self) -> None:
        for name in ("image_shape", "max_image_shape"):
            shape = getattr(self, name)
            if shape is not None:
                if len(shape) not in (2, 3):
                    raise ConfigError(f"{name} must be [height, width], not {list(shape)}.")
                as_size(shape[:2], name)

    def plan(self, recipe_size: Size | None, channels: int) -> TilePlan:
        """Without an `image_shape`, two copies of the recipe's own size lie side by side."""
        if self.image_shape is None:
            if recipe_size is None:
                raise ConfigError(
                    "This recipe fixes no size. Add tiling.image_shape=[height,width]."
                )
            rendered, repeated = recipe_size, (recipe_size[0], 2 * recipe_size[1])
        else:
            rendered = repeated = self.image_shape[0], self.image_shape[1]
            if self.image_shape[2:] not in ((), (channels,)):
                raise ChannelError(
                    f"tiling.image_shape asks for {counted(self.image_shape[2], 'channel')}, but "
                    f"the data set gives {channels}. Change it, or dataset.channels."
                )
        height, width = map(min, rendered, self.max_image_shape)
        return TilePlan((height, width), repeated)
