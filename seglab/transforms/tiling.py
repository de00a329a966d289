"""`tiling=on`: fills a large model input by repeating a smaller image in a grid, like wallpaper."""

from dataclasses import dataclass, replace
from random import Random
from typing import Annotated, Literal

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Size
from seglab.core.value_ranges import Range
from seglab.transforms.builtin.resizing import Resize, Tile
from seglab.transforms.lazy_sample import ChannelError, LazySample
from seglab.transforms.pipeline import Pipeline, Pipelines
from seglab.transforms.step import MAX_SIDE

Side = Annotated[int, Range(1, MAX_SIDE)]
Shape = tuple[Side, Side] | tuple[Side, Side, Side]


class FinalTile(Tile):
    """A `Tile` after which no pixel moves, so `Sample.affine` goes on describing the first copy."""

    def apply(self, sample: LazySample, rng: Random) -> None:
        affine = sample.affine
        super().apply(sample, rng)
        sample.affine = affine


@dataclass(frozen=True)
class Tiling:
    """The options of `tiling=on`, which fills a large model input with copies of each image."""

    mode: Literal["on"] = "on"
    image_shape: Shape | None = None
    """The shape of the model's input: height, width and, optionally, channels."""
    max_image_shape: Shape = (1024, 2048)

    def sizes(self, train: Pipeline) -> tuple[Size, Size]:
        """Return the size of one copy of the image, and of the grid of copies fed to the model.

        Unless `image_shape` is set, the grid is as large as two pipeline outputs side by side.
        """
        if self.image_shape is not None:
            size = grid = self.image_shape[:2]
            if self.image_shape[2:] not in ((), (train.spec.channels,)):
                raise ChannelError(
                    f"tiling.image_shape asks for {counted(self.image_shape[-1], 'channel')}, but "
                    f"the dataset gives {train.spec.channels}. Change it, or dataset.channels."
                )
        elif train.output_size is not None:
            size, grid = train.output_size, (train.output_size[0], 2 * train.output_size[1])
        else:
            raise ConfigError("The pipeline has no fixed size. Add tiling.image_shape=[H,W].")
        height, width = map(min, size, self.max_image_shape)
        return (height, width), grid


def tiled(pipelines: Pipelines, size: Size, grid: Size) -> Pipelines:
    """Make both pipelines render the image at `size`, and repeat it to fill `grid`.

    If evaluation has no fixed size, both also get a first resize to `size`, so that the model is
    scored at the scale that it was trained at.
    """
    both = [pipelines.train, pipelines.eval]
    if pipelines.eval.output_size is None:
        first = "working_size", Resize(size, antialias=True)
        both = [replace(each, transforms=(first, *each.transforms)) for each in both]
    train, evaluation = (_repeating(each, size, grid) for each in both)
    one, whole = ("x".join(map(str, sides)) for sides in (size, grid))
    note = f"Tiling: images are rendered at {one} and repeated to {whole}; one copy is scored."
    if size == grid:
        note = f"Tiling has nothing to do: {whole} is within tiling.max_image_shape."
    return Pipelines(train, evaluation, (note,), pipelines.batch, copy_size=size)


def _repeating(pipeline: Pipeline, size: Size, grid: Size) -> Pipeline:
    """Repeat the image after the last size or colour change, and before a later normalisation."""
    specs, position = pipeline.specs(), len(pipeline)
    while position and specs[position].values != "integers":
        given, transform = specs[position - 1], pipeline.transforms[position - 1][1]
        sets_size = transform.after(replace(given, size=grid)).size != grid
        if sets_size or given.size != specs[position].size:
            break
        position -= 1
    before, after = list(pipeline.transforms[:position]), pipeline.transforms[position:]
    if specs[position].size != size:
        before.append(("tile_size", Resize(size, antialias=True)))
    if grid != size:
        kind = Tile if any(transform.reorients for _, transform in after) else FinalTile
        before.append(("tiling", kind(grid)))
    return replace(pipeline, transforms=(*before, *after))
