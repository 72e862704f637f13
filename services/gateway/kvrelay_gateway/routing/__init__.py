"""Chooses the workers for a request. Nothing here does I/O."""
