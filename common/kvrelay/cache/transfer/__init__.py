"""Moves KV between workers: the source that lends it, and the reader that pulls it."""
