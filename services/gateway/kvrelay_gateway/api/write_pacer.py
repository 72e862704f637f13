"""Has a busy gateway send several of a stream's tokens in one write, instead of falling behind.

A write costs more than all else that is done for a token. So streams are woken in rounds, with a
pause after each that is in proportion to the time it took. With few streams there is no pause.
"""

import asyncio
import time
from typing import Any

from kvrelay.runtime.tasks import Outbox

PAUSE_FOR_EACH_SECOND = 2  # So writing takes a third of the core at most.
LONGEST_PAUSE_SECONDS = 0.05


class WritePacer:
    def __init__(self) -> None:
        self._due: dict[Outbox[Any], None] = {}
        self._next_round = 0.0

    def wake_soon(self, outbox: Outbox[Any]) -> None:
        if not self._due:
            pause = self._next_round - time.monotonic()
            asyncio.get_running_loop().call_later(max(pause, 0), self._begin_round)
        self._due[outbox] = None

    def _begin_round(self) -> None:
        due, self._due = self._due, {}
        for outbox in due:
            if outbox:  # An empty one would send a keep-alive.
                outbox.wake()
        asyncio.get_running_loop().call_soon(self._end_round, time.monotonic())  # After the writes.

    def _end_round(self, began: float) -> None:
        now = time.monotonic()
        self._next_round = now + min(PAUSE_FOR_EACH_SECOND * (now - began), LONGEST_PAUSE_SECONDS)
