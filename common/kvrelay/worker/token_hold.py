"""Gathers a few steps' tokens into one message, for a gateway that has asked for that in a Pace."""

import asyncio
import time

from kvrelay.runtime.keepalive import ENOUGH_TOKENS, MOST_HOLD_MS
from kvrelay.runtime.tasks import Outbox
from kvrelay.worker.attempt import Link
from kvrelay_proto.v1 import worker_pb2 as pb


class TokenHold:
    """Any other event takes the held tokens with it, so a first or a last token never waits."""

    def __init__(self, link: Link, outbox: Outbox[pb.Event]) -> None:
        self._link, self._outbox = link, outbox
        self._seconds = self._sent_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def on_sending(self) -> None:
        """Call it whenever the outbox has been emptied."""
        if self._timer:
            self._timer.cancel()
        self._seconds = min(self._link.pace.hold_ms, MOST_HOLD_MS) / 1000
        self._link.send_token = self._hold if self._seconds else self._link.send
        self._timer, self._sent_at = None, time.monotonic()

    def _hold(self, event: pb.Event) -> None:
        self._outbox.put_quietly(event)
        if len(self._outbox) >= ENOUGH_TOKENS:
            self._outbox.wake()
        elif not self._timer:
            left = self._sent_at + self._seconds - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(max(left, 0), self._outbox.wake)
