"""The sizes of the default network, and the resolution of its DINOv2."""

from __future__ import annotations

from dataclasses import dataclass

from seglab.autotune.budget import Budget
from seglab.autotune.choices import Choice
from seglab.index.statistics import DatasetStatistics
from seglab.models.vit_branch import WINDOW_PATCHES

BATCH_SHARE_OF_MEMORY, FEATURES_SHARE_OF_MEMORY = 0.6, 0.25
DINOV2_SMALL = "vit_small_patch14_reg4_dinov2.lvd142m"
DINOV2_BASE = "vit_base_patch14_reg4_dinov2.lvd142m"
PATCH = 14
VIT_SCALES = [step / 100 for step in range(150, 24, -1)]
"""The factors by which the input of a frozen DINOv2 may be resized, from the best down."""
VIT_SPEEDUP = 1.8
"""How much faster a CPU does the operations of a frozen ViT than those of a small ConvNeXt."""


@dataclass(frozen=True)
class Network:
    """One size of the default network: a ConvNeXt beside a DINOv2, with its batch and its costs."""

    least_flops: float
    """The smallest budget at which this size beats the smaller ones."""
    encoder: str
    vit: str
    trains_vit: bool
    decoder_channels: int
    crop: int
    batch_size: int
    lr: float
    flops_per_pixel: float
    """The operations of a training step, for each pixel of its batch."""
    bytes_per_pixel: int


NETWORKS = (
    Network(0, "convnext_atto.d2_in1k", DINOV2_SMALL, False, 48, 160, 6, 3e-4, 8e4, 1000),
    Network(2e14, "convnext_pico.d1_in1k", DINOV2_SMALL, False, 96, 224, 8, 1e-4, 2e5, 2000),
    Network(2e15, "convnext_tiny.in12k_ft_in1k", DINOV2_SMALL, True, 128, 384, 8, 1e-4, 15e5, 4500),
    Network(3e16, "convnext_tiny.in12k_ft_in1k", DINOV2_BASE, True, 128, 384, 8, 1e-4, 40e5, 6500),
)


def largest_network(budget: Budget) -> Network:
    """Return the largest size of the network that fits the budget's compute and memory."""
    for network in reversed(NETWORKS):
        memory = network.batch_size * network.crop**2 * network.bytes_per_pixel
        if network.least_flops <= budget.flops and memory <= BATCH_SHARE_OF_MEMORY * budget.memory:
            return network
    return NETWORKS[0]


def vit_choices(
    network: Network,
    stats: DatasetStatistics,
    budget: Budget,
    area: float,
    share: float,
    fewest_patches: int,
    patch_bytes: int,
) -> list[Choice]:
    """Add DINOv2 to the network, for images of `area` pixels.

    A frozen DINOv2 gets the highest resolution at which encoding takes only `share` of the budget.
    It is left out if that resolution has fewer than `fewest_patches` for an image.
    """
    if network.trains_vit:
        values = {"model.vit": network.vit, "model.vit_lr_factor": 0.2}
        return [Choice(values, "There is time to fine-tune DINOv2 as a second branch.")]
    most = affordable_vit_scale(stats, share * budget.flops, area)
    for scale in VIT_SCALES:
        patches = area * (scale / PATCH) ** 2
        fits = stats.images * patches * patch_bytes <= FEATURES_SHARE_OF_MEMORY * budget.memory
        if scale <= most and patches >= fewest_patches and fits:
            reason = "Frozen DINOv2 encodes each image once, at a size that there is time for."
            return [Choice({"model.vit": network.vit, "model.vit_scale": scale}, reason)]
    return []


def affordable_vit_scale(stats: DatasetStatistics, flops: float, area: float) -> float:
    """Return the largest `vit_scale` at which DINOv2-small encodes every image in `flops`."""
    for scale in (step / 100 for step in range(400, 0, -1)):
        patches = area * (scale / PATCH) ** 2
        per_image = patches * (43e6 + 18e3 * min(patches, WINDOW_PATCHES**2)) / VIT_SPEEDUP
        if (stats.images + stats.val_images) * per_image <= flops:
            break
    return scale
