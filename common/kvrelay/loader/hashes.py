"""The hashes of a checkpoint's whole tensors, from which the weights' digest is made."""

from dataclasses import dataclass, field


@dataclass
class TensorHashes:
    enabled: bool
    """While this is set, reading any part of a tensor reads and hashes all of it."""
    digests: dict[str, bytes] = field(default_factory=dict)

    def lacks(self, name: str) -> bool:
        return self.enabled and name not in self.digests
