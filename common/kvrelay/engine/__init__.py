"""Runs a model over a paged KV pool, one batched step at a time."""
