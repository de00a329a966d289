"""The built-in steps, by the names that recipes and Model Zoo's specs use."""

from seglab.transforms import (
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
    "quarter_turns": flipping.QuarterTurns,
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
