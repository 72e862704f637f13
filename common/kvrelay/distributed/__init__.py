"""Tensor parallelism: the ranks of one worker, and their collectives."""
