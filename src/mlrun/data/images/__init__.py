"""Image folders: found by `folders`, decoded once into `cache`, and scaled and augmented by `pixels`."""
