"""Finding the mask of each picture, and what its values mean."""
