"""A file for each family that takes images."""
