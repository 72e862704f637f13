"""Traces, metrics and logs, as every service keeps them."""
