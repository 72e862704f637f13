"""Finds a checkpoint, checks it, and loads its weights into a model."""
