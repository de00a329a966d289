import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from omegaconf import OmegaConf

from seglab.config.build import build, construct
from seglab.core.errors import ConfigError
from seglab.core.value_ranges import Positive, PositiveInt, Range, check_fields


@dataclass(frozen=True)
class Lens:
    focus: float = 1.0


@dataclass(frozen=True)
class Camera:
    size: tuple[int, int]
    folder: Path | None = None
    mode: Literal["day", "night"] = "day"
    frames: int = 1
    lens: Lens | None = None

    def __post_init__(self):
        if self.frames < 1:
            raise ConfigError("frames must be 1 or more.")


def test_values_take_their_annotated_types_and_the_node_is_left_alone():
    node = OmegaConf.create({"size": [2, 3], "folder": "~/x", "lens": {"focus": 2}})
    camera = construct(Camera, node, "camera")
    assert camera == Camera((2, 3), Path.home() / "x", lens=Lens(2.0))
    assert node.folder == "~/x"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame": 2}, "camera.frame is not an option. Did you mean 'frames'"),
        ({"lens": {"fokus": 2}}, "camera.lens.fokus is not an option. Did you mean 'focus'"),
        ({"size": [2]}, r"camera.size=\[2\] is not valid: it has too few items"),
        ({"mode": "dusk"}, "camera.mode='dusk' is not valid: it should be 'day' or 'night'"),
        ({"frames": 1.5}, "camera.frames=1.5 is not valid"),
        ({"frames": True}, "camera.frames=True is not valid: it should be a number"),
        ({"frames": 0}, "camera: frames must be 1 or more"),
        ({"frames": "???"}, "frames is required"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        construct(Camera, OmegaConf.create({"size": [2, 3], **options}), "camera")


def test_a_library_class_is_built_and_its_refusals_name_the_key():
    node = {"_target_": "fractions.Fraction", "numerator": 2, "denominator": 4}
    assert build(node, "half") == 0.5
    with pytest.raises(ConfigError, match=r"half: .*Rational"):
        build({**node, "numerator": 0.5}, "half")
    with pytest.raises(ConfigError, match=r"half._target_: cannot import 'fractions.Fractoin'"):
        build({"_target_": "fractions.Fractoin"}, "half")


@dataclass
class Bounded:
    rate: Positive = 1.0
    sizes: tuple[PositiveInt, ...] | None = None
    momentum: Annotated[float, Range(0, 1, exclude_high=True)] | Literal["auto"] = "auto"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "part.rate=0.0 is not valid: it should be a number above 0."),
        ({"rate": float("nan")}, "part.rate=nan is not valid"),
        ({"rate": float("inf")}, "part.rate=inf is not valid"),
        ({"sizes": [3, 0]}, "part.sizes=[3, 0] is not valid: each value should be a number of"),
        ({"momentum": 1}, "it should be a number of at least 0 and below 1."),
    ],
)
def test_a_number_outside_its_range_names_the_key_the_value_and_the_range(options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        construct(Bounded, options, "part")


def test_ranges_accept_their_ends_and_values_that_are_not_numbers():
    assert construct(Bounded, {"sizes": [1], "momentum": 0}, "part") == Bounded(1.0, (1,), 0.0)
    check_fields(construct(Bounded, {"sizes": None, "momentum": "auto"}, "part"))
    with pytest.raises(ConfigError, match="rate=-1 is not valid"):
        check_fields(Bounded(rate=-1))
