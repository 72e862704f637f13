"""Writes responses to a gRPC caller, and ends the call if the caller stops reading.

A client library buffers megabytes, and may accept no more until its program has read most of them.
A blocked write therefore times out only when even a slow reader would have read all that was sent.
"""

import asyncio
import math
import time
from typing import Any

from google.protobuf.message import Message

from kvrelay.runtime.rpc import Context
from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.errors import ApiError, too_slow_to_read
from kvrelay_gateway.tenants.keys import ApiKeys
from kvrelay_gateway.tenants.tenant import Tenant

BYTES_PER_TIMEOUT = 512 << 10  # The slowest reader takes this much in --slow-client-seconds.
MAX_BUFFERED_BYTES = 16 << 20  # The most that a client is assumed to buffer.


class Call:
    def __init__(self, context: Context, timeout: float, keys: ApiKeys) -> None:
        metadata: Any = context.invocation_metadata()
        self.headers: dict[str, str] = dict(metadata or ())
        self.peer = context.peer()
        """Identifies the connection."""
        self._keys = keys
        self.stalled: ApiError | None = None
        """Set once the caller has stopped reading. The call can then only end."""
        self.unsent_bytes = 0
        """The size of the message that is being written."""
        self.context = context
        self._timeout = timeout
        self._writing = asyncio.Lock()
        self._all_read_at = 0.0  # When the slowest reader will have read all that was sent.

    def tenant(self) -> Tenant:
        """It asks anew each time, since a key may be revoked while a stream of requests is open."""
        return self._keys.check(self.headers.get("authorization", ""))

    async def receive(self) -> bytes | None:
        """None at the stream's end. gRPC's own iterator would keep each message until the next."""
        data = await self.context.read()
        return data if isinstance(data, bytes) else None

    async def announce(self, answer: Answer) -> None:
        await self.context.send_initial_metadata(
            [("x-request-id", answer.id), *answer.headers.items()]
        )

    async def write(self, response: Message, answer: Answer | None = None) -> None:
        """If the caller has stopped reading, this abandons the answer and raises."""
        if answer:
            answer.writing_since = time.monotonic()
        async with self._writing:
            if not self.stalled:
                await self._send(response.SerializeToString())
        if answer:
            answer.writing_since = math.inf
        if self.stalled:
            if answer:
                answer.abandon(self.stalled)
            raise self.stalled.copy()

    async def _send(self, data: bytes) -> None:
        self.unsent_bytes = len(data)
        now, rate = time.monotonic(), BYTES_PER_TIMEOUT / self._timeout
        backlog_seconds = min(max(self._all_read_at - now, 0), MAX_BUFFERED_BYTES / rate)
        self._all_read_at = now + backlog_seconds + len(data) / rate
        try:
            async with asyncio.timeout(self._all_read_at - now + self._timeout):
                await self.context.write(data)
            self.unsent_bytes = 0
        except TimeoutError:
            self.stalled = too_slow_to_read(self._timeout)
