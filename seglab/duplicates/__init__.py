"""Finding near-duplicate images and neighbouring video frames."""
