class TransferError(Exception):
    """The KV did not arrive, or cannot be trusted."""


class LeaseEndedError(TransferError):
    """The source answered, but has taken its blocks back."""


class ChecksumError(TransferError):
    """The bytes that arrived are not those that the source announced."""
