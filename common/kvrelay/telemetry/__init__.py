"""Tracing, metrics and logging for every service."""
