"""The shell around an engine that makes it a worker, whatever its role."""
