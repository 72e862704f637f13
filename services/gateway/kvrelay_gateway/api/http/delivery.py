"""Tells a client that reads slowly from one that has stopped."""

import asyncio
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

CHECKS_PER_TIMEOUT = 8
CLOSING_CHECK_SECONDS = 0.05

_TCP_INFO = struct.Struct("=120xQ16xI")  # Linux's tcpi_bytes_acked and tcpi_notsent_bytes.


class WatchedTransport:
    """A transport that drops a stalled client, and closes only once the client has all its bytes.

    The kernel buffers megabytes and takes more only in large steps, so a write may wait for minutes
    while the client reads steadily. What counts is whether it acknowledges anything.
    """

    def __init__(self, transport: Any, timeout: float) -> None:
        self.on_stall: Callable[[], None] | None = None
        self.write = transport.write  # Bypasses __getattr__, since it runs for each token.
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._timeout = timeout
        self._closing = False
        self._progress = 0
        self._silent_seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def has_unsent_bytes(self) -> bool:
        return self._state()[1] > 0

    def watch(self) -> None:
        """Checks the client's progress from now until `forget`."""
        seconds = self._timeout / CHECKS_PER_TIMEOUT
        seconds = min(seconds, CLOSING_CHECK_SECONDS) if self._closing else seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check, seconds)

    def forget(self) -> None:
        if self._timer:
            self._timer.cancel()

    def close(self) -> None:
        if not self.has_unsent_bytes():
            self._transport.close()
        elif not self._closing:
            self._closing = True
            self.forget()
            self.watch()

    def is_closing(self) -> bool:
        return self._closing or bool(self._transport.is_closing())

    def _check(self, seconds: float) -> None:
        progress, unsent = self._state()
        waited = unsent and progress == self._progress
        self._progress, self._silent_seconds = (
            progress,
            self._silent_seconds + seconds if waited else 0,
        )
        if self._silent_seconds >= self._timeout:
            if self.on_stall:
                self.on_stall()
            # A reset also frees the kernel's buffer, and cannot be taken for the answer's end.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._transport.abort()
        elif self._closing and not unsent:
            self._transport.close()
        else:
            self.watch()

    def _state(self) -> tuple[int, int]:
        """Returns a counter that changes as the client reads, and the number of unsent bytes."""
        if self._transport.is_closing():
            return 0, 0
        buffered = self._transport.get_write_buffer_size()
        if sys.platform != "linux":
            return buffered, buffered
        try:
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # TLS has yet to learn that the connection is gone.
            return 0, 0
        acknowledged, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        return acknowledged or buffered, buffered + unsent  # Some sandboxes report neither.
