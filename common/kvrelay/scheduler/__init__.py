"""Decides what each step computes. It has no I/O, clock or tensors."""
