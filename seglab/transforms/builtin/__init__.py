"""The built-in transforms, by the names used in configs and in Cerebras Model Zoo's specs.

To add one, subclass `Step` in the module for its kind, list it here, and add it to the table in
docs/transforms.md. Transforms of whole batches are listed in `mixing`.
"""

import re

from seglab.transforms.builtin import (
    appearance,
    cropping,
    flipping,
    garden,
    normalising,
    policies,
    resizing,
)
from seglab.transforms.step import Step

TRANSFORMS: dict[str, type[Step]] = {
    "resize": resizing.Resize,
    "random_scale": resizing.RandomScale,
    "tile": resizing.Tile,
    "fit": garden.Fit,
    "center_crop": cropping.CenterCrop,
    "crop_or_pad": cropping.CropOrPad,
    "random_crop": cropping.RandomCrop,
    "random_resized_crop": cropping.RandomResizedCrop,
    "resize_center_crop_pil_image": cropping.AdmCrop,
    "random_horizontal_flip": flipping.RandomHorizontalFlip,
    "random_vertical_flip": flipping.RandomVerticalFlip,
    "quarter_turns": flipping.Rotate90,
    "random_quarter_turns": flipping.RandomRotate90,
    "color_jitter_with_prob": appearance.ColorJitter,
    "random_grayscale": appearance.RandomGrayscale,
    "random_erase": appearance.RandomErase,
    "randaug": policies.RandAugment,
    "autoaug": policies.AutoAugment,
    "trivialaug": policies.TrivialAugment,
    "augmix": policies.AugMix,
    "to_tensor": normalising.ToTensor,
    "normalize": normalising.Normalize,
    "normalize_data": normalising.NormalizeData,
    "standardize": garden.Standardize,
    "brightness": normalising.Brightness,
    "to_dtype": normalising.ToDtype,
}
RELEASED_PATH = re.compile(
    r"seglab\.transforms\.(appearance|cropping|garden|normalising|policies|resizing|turning)\.(\w+)"
)


def current_path(path: str) -> str:
    """Update a transform's import path from an older checkpoint, if the class has since moved."""
    if not (found := RELEASED_PATH.fullmatch(str(path))):
        return path
    module = found[1].replace("turning", "flipping")
    return f"{__name__}.{module}.{found[2].replace('QuarterTurns', 'Rotate90')}"
