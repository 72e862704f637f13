"""The way back to a gRPC caller, which may stop reading."""

import asyncio
from typing import Any

from google.protobuf.message import Message

from kvrelay.rpc import Context
from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import ApiError, too_slow_to_read

# gRPC shows no progress within a message, so a large one gets the patience once for each of these.
BYTES_PER_PATIENCE = 512 << 10


class Call:
    def __init__(self, context: Context, patience: float) -> None:
        metadata: Any = context.invocation_metadata()
        self.headers: dict[str, str] = dict(metadata or ())
        self.peer = context.peer()
        """Names the connection."""
        self.tenant = ""
        self.stalled: ApiError | None = None
        """Set once the caller has stopped reading. The call can then only end."""
        self.unsent_bytes = 0
        """The size of the message that is being written."""
        self._context = context
        self._patience = patience
        self._writing = asyncio.Lock()

    async def receive(self) -> bytes | None:
        """None at the stream's end. gRPC's own iterator would keep each message until the next."""
        data = await self._context.read()
        return data if isinstance(data, bytes) else None

    async def announce(self, answer: Answer) -> None:
        await self._context.send_initial_metadata([("x-request-id", answer.id)])

    async def write(self, response: Message, answer: Answer | None = None) -> None:
        """If the caller has stopped reading, this abandons the answer and raises."""
        async with self._writing:
            if not self.stalled:
                await self._send(response.SerializeToString())
        if self.stalled:
            if answer:
                answer.abandon(self.stalled)
            raise self.stalled.copy()

    async def _send(self, data: bytes) -> None:
        self.unsent_bytes = len(data)
        try:
            async with asyncio.timeout(self._patience * max(len(data) / BYTES_PER_PATIENCE, 1)):
                await self._context.write(data)
            self.unsent_bytes = 0
        except TimeoutError:
            self.stalled = too_slow_to_read(self._patience)
