"""Workers of several hosts. Each module is a program: `python -m benchmarks.hosts.pipeline`."""
