"""The length of a perceptual hash, under its former name."""

IMPRINT_BYTES = 32
