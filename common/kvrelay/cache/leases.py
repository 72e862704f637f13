"""Leases: references to a prompt's blocks that keep them allocated while another worker reads."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.runtime.keepalive import LEASE_PERIODS


@dataclass(eq=False)
class Lease:
    id: str
    blocks: Sequence[Sequence[int]]
    """Each cache group's block table, with the blocks that the next token attends to.

    Last come the blocks of any recurrent state, which may be read once all tokens are ready.
    """
    length: int
    on_end: Callable[[bool], None]
    """Called once, with whether the reader got everything. The owner then frees the blocks."""
    on_change: Callable[[], None] | None = None
    """Set by the one reader, and called when more is ready or the lease ends."""
    ready: int = 0
    """How many tokens may be read: whole blocks, until the prompt's last."""
    silent_periods: int = 0

    @property
    def lapsed(self) -> bool:
        return self.silent_periods > LEASE_PERIODS


class Leases:
    """An ended lease is never renewed, so one that is valid now has been valid since its grant."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._held: dict[str, Lease] = {}

    def get(self, lease_id: str) -> Lease | None:
        return self._held.get(lease_id)

    def grant(
        self, blocks: Sequence[Sequence[int]], length: int, on_end: Callable[[bool], None]
    ) -> Lease:
        lease = Lease(secrets.token_hex(16), blocks, length, on_end)
        self._held[lease.id] = lease
        return lease

    def extend(self, lease: Lease, computed: int) -> None:
        partial = computed % self._block_size if computed < lease.length else 0
        lease.ready = computed - partial
        if lease.on_change:
            lease.on_change()

    def renew(self, lease: Lease) -> None:
        lease.silent_periods = 0

    def end(self, lease: Lease, *, delivered: bool = False) -> bool:
        """Returns False if the lease had already ended."""
        if not self._held.pop(lease.id, None):
            return False
        lease.on_end(delivered)
        if lease.on_change:
            lease.on_change()
        return True

    def tick(self) -> None:
        for lease in list(self._held.values()):
            lease.silent_periods += 1
            if lease.lapsed:
                self.end(lease)
