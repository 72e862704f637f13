"""How long it takes to pull a prefix from each other worker. It is told the times."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from kvrelay.runtime.keepalive import TOMBSTONE_PERIODS

# A first pull has to connect, and any may be held up. So the quickest of the last few counts.
LEAST_PULLS, KEPT_PULLS = 2, 4
LATENCY_SECONDS = 0.01  # At most so much of a pull's time is taken not to depend on its size.
LONG_PREFIX = 4096


@dataclass
class _Peer:
    pulls: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=KEPT_PULLS))
    """The tokens and seconds of each."""
    failed: bool = False
    idle_periods: int = 0


class PullTimes:
    """Peers are known by their boot ids. One is forgotten, and so tried again, after a minute."""

    def __init__(self) -> None:
        self._peers: dict[str, _Peer] = {}

    def note(self, boot_id: str, tokens: int, seconds: float) -> None:
        peer = self._peers.setdefault(boot_id, _Peer())
        peer.pulls.append((tokens, seconds))
        peer.idle_periods = 0

    def note_failure(self, boot_id: str) -> None:
        self._peers[boot_id] = _Peer(failed=True)

    def is_quicker(self, boot_id: str, tokens: int, seconds_per_token: float) -> bool:
        """Than computing them at that speed, which is zero if unknown. If in doubt, it is."""
        peer = self._peers.get(boot_id, _Peer())
        return not peer.failed and _seconds(peer, tokens) < (tokens * seconds_per_token or math.inf)

    def ratio(self, seconds_per_token: float) -> float:
        """As WorkerStatus.pull_time_ratio."""
        to_compute = LONG_PREFIX * seconds_per_token
        times = [to_compute if p.failed else _seconds(p, LONG_PREFIX) for p in self._peers.values()]
        known = list(filter(None, times))
        return statistics.median(known) / to_compute if known and to_compute else 0

    def tick(self) -> None:
        for boot_id, peer in list(self._peers.items()):
            peer.idle_periods += 1
            if peer.idle_periods > TOMBSTONE_PERIODS:
                del self._peers[boot_id]


def _seconds(peer: _Peer, tokens: int) -> float:
    if len(peer.pulls) < LEAST_PULLS:
        return 0
    return min(
        min(seconds, LATENCY_SECONDS) + max(seconds - LATENCY_SECONDS, 0) * tokens / pulled
        for pulled, seconds in peer.pulls
    )
