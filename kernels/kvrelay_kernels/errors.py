class BackendUnavailableError(ValueError):
    """The backend that was asked for cannot run here."""
