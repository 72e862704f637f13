class StartupError(Exception):
    """A service cannot start. The message is for the operator, and needs no traceback."""
