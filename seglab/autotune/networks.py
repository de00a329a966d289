"""The convolutional networks that are trained whole, from the cheapest up."""

from __future__ import annotations

from dataclasses import dataclass

from seglab.autotune.choices import Budget

SHARE_OF_MEMORY = 0.6


@dataclass(frozen=True)
class Network:
    """An encoder, and the batches that suit it."""

    encoder: str
    least_work: float
    """The budget from which it beats the smaller ones."""
    decoder_channels: int
    crop: int
    crops: int
    work_a_pixel: float
    bytes_a_pixel: int


NETWORKS = (
    Network("convnext_atto.d2_in1k", 0, 48, 160, 6, 2.0e-6, 1000),
    Network("convnext_pico.d1_in1k", 3000, 96, 224, 8, 4.5e-6, 2000),
    Network("convnext_tiny.in12k_ft_in1k", 20_000, 128, 384, 8, 11.0e-6, 3000),
)


def largest_network(budget: Budget) -> Network:
    """The largest that there is time to train, and whose batch fits in memory."""
    fitting = (
        network
        for network in reversed(NETWORKS)
        if network.least_work <= budget.work
        and network.crops * network.crop**2 * network.bytes_a_pixel
        <= SHARE_OF_MEMORY * budget.memory
    )
    return next(fitting, NETWORKS[0])
