"""Setting, removing, adding and placing transforms, and refusing what cannot work."""

import pytest

import seglab
from seglab.config.pipelines import validate_pipelines
from seglab.core.errors import ConfigError
from seglab.parts import Demo

V2 = "torchvision.transforms.v2"
GEOMETRY = ["random_scale", "random_crop", "random_horizontal_flip"]
JITTER = "color_jitter_with_prob"
FLOATS = ["to_tensor", "normalize"]


def add(step):
    return f"+transforms.train.{step}"


@pytest.mark.parametrize(
    ("overrides", "order"),
    [
        ([f"transforms.train.{JITTER}=null"], [*GEOMETRY, *FLOATS]),
        (
            [add("random_erase.p=1"), add("random_grayscale.p=0.2"), add("randaug={}")],
            [*GEOMETRY, JITTER, "random_grayscale", "randaug", *FLOATS, "random_erase"],
        ),
        (
            [add(f"blur={{_target_:{V2}.GaussianBlur,kernel_size:5,_after_:{GEOMETRY[2]}}}")],
            [*GEOMETRY, "blur", JITTER, *FLOATS],
        ),
        (
            [add(f"shift={{_target_:{V2}.Normalize,mean:[0.1],std:[1]}}")],
            [*GEOMETRY, JITTER, "to_tensor", "shift", "normalize"],
        ),
        (
            [
                add("second={name:random_vertical_flip,_after_:first}"),
                add(f"first={{name:random_vertical_flip,_after_:{JITTER}}}"),
                add("resize={size:64,_before_:random_scale}"),
                f"transforms.train.{JITTER}=null",
            ],
            ["resize", *GEOMETRY, "first", "second", *FLOATS],
        ),
        (
            ["transforms=cerebras", "transforms.augment_data=false", add("autoaug={}")],
            ["resize", "autoaug", "normalize_data"],
        ),
        (
            ["transforms=garden", add(f"{JITTER}.hue=0.1"), add("random_horizontal_flip.p=0.3")],
            [JITTER, "standardize", "random_horizontal_flip", "fit"],
        ),
    ],
)
def test_transforms_land_where_they_can_work(pipelines, overrides, order):
    assert [name for name, _ in pipelines(*overrides).train.transforms] == order


GARDEN = "transforms=garden transforms."
REFUSALS = {
    add("random_greyscale.p=1"): "Did you mean 'random_grayscale'",
    add("random_grayscale.prob=null"): "random_grayscale.prob is not an option",
    add("random_grayscale=0.2"): "must be a mapping",
    "+transforms.sise=5": "Did you mean 'size'",
    "transforms.size=[0,8]": "size must be",
    "transforms.train.random_horizontal_flip.p=2": "flip.p=2.0 is not valid: .* at most 1",
    "transforms.train.random_scale.scale=[2,1]": "lower bound first",
    "transforms.train.random_scale.interpolation=cubic": "'bicubic'",
    "transforms.train.normalize.std=0": "std=0.0 is not valid: .* above 0",
    "transforms.train.normalize.mean=[1,2]": "mean has 2 values, but the image has 3",
    "transforms.train.to_tensor=null": "train.normalize: normalize works on floats only",
    add("randaug._after_=normalize"): "train.randaug: .* cannot follow normalisation",
    add("randaug._after_=random_corp"): "Did you mean 'random_crop'",
    add("randaug._after_=augmix ") + add("augmix._after_=randaug"): "in a circle",
    add("again={name:random_crop,size:99}"): r"train.again: The crop, \[99, 99\], is larger",
    add("to_dtype.mp_type=uint8"): "float32, float16 or bfloat16",
    "+transforms.eval.random_vertical_flip={}": "Put this transform under transforms.train",
    "tiling=on tiling.image_shape=[8,8,1]": r"asks for 1 channel,",
    "tiling=on tiling.image_shape=[8]": r"tiling.image_shape=\[8\] is not valid: it has too few",
    "tiling=on dataset=demo_classification": "for segmentation",
    "transforms=imagenet transforms.size=300": "Add transforms.eval_resize=343",
    "transforms=cerebras transforms.normalize_data_method=zero_two": "zero_two",
    GARDEN + "resize_eval_groundtruth=false transforms.groundtruth_padded_size=[]": "needs ground",
    GARDEN + "crop_size=[64,64]": "larger than output_size",
    GARDEN + "aug_scale_max=0.5": "aug_scale_max=0.5 is not valid: .* at least 1",
    GARDEN + "output_size=[]": "only if crop_size",
    GARDEN + "image_feature.mean=[1,2]": r"mean has 2 values",
    GARDEN + "additional_dense_features=[{feature_name:d,num_channels:1,mean:[1,2,3]}]": "d has 1",
}


@pytest.mark.parametrize(("overrides", "message"), REFUSALS.items(), ids=list(REFUSALS))
def test_what_cannot_work_is_refused_when_the_pipeline_is_built(pipelines, overrides, message):
    with pytest.raises(ConfigError, match=message):
        pipelines(*overrides.split())


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("appearance.RandomGrayscale", "random_grayscale"),
        ("turning.RandomVerticalFlip", "random_vertical_flip"),
        ("turning.RandomQuarterTurns", "random_quarter_turns"),
        ("turning.QuarterTurns", "quarter_turns"),
    ],
)
def test_a_built_in_transform_is_found_at_the_path_that_old_checkpoints_hold(chain, path, name):
    assert chain(own={"_target_": f"seglab.transforms.{path}"}) == chain(own={"name": name})


def test_validation_leaves_out_only_what_depends_on_the_channels():
    def validate(override):
        config = seglab.compose(override, config_name="data")
        return validate_pipelines(config, Demo())

    assert validate("transforms.train.normalize.mean=[0.1,0.2,0.3,0.4]") is None
    with pytest.raises(ConfigError, match="cannot follow normalisation"):
        validate("+transforms.train.random_grayscale={_after_:normalize}")
