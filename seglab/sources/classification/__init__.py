"""Finding the class of each picture, from folders or from lists."""
