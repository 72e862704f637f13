"""The server around an engine: the parts of a worker that do not depend on its role."""
