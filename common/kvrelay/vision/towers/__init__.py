"""A file for each family's tower. `build` is given the config of the whole model."""
