"""The connection between the leader and another rank. ranks.proto describes it."""

import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from kvrelay.runtime.keepalive import PERIOD_SECONDS, SILENT_PERIODS
from kvrelay_proto.v1.ranks_pb2 import RankMessage

MOST_GREETING_BYTES = 1 << 16
_LENGTH = struct.Struct("<I")


class LinkError(Exception):
    pass


class Link:
    """It uses threads and not the event loop, which is blocked while a rank loads."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.silent_periods = connection, SILENT_PERIODS
        self._sending, self._buffer = threading.Lock(), bytearray()
        self._silent, self._next_beat = 0, time.monotonic() + PERIOD_SECONDS

    def send(self, message: RankMessage) -> None:
        """It may block until the worker ends. A failure is left for `receive` to report."""
        with self._sending:
            self._write(message)

    def receive(self, beat: Callable[[], RankMessage.Beat] | None = None) -> RankMessage:
        """Sends a beat every period meanwhile. Without `beat`, it waits for a short greeting."""
        while True:
            if len(self._buffer) >= _LENGTH.size:
                [size] = _LENGTH.unpack_from(self._buffer)
                if not beat and size > MOST_GREETING_BYTES:
                    raise LinkError("it is no kvrelay rank")
                if len(self._buffer) >= _LENGTH.size + size:
                    return self._take(size)
            if self._is_ready(select.POLLIN, self._next_beat - time.monotonic()):
                self._read()
                self._silent = 0 if beat else self._silent
            if time.monotonic() >= self._next_beat:
                self._tick(beat)

    def _take(self, size: int) -> RankMessage:
        data = bytes(self._buffer[_LENGTH.size : _LENGTH.size + size])
        del self._buffer[: _LENGTH.size + size]
        try:
            return RankMessage.FromString(data)
        except DecodeError as error:
            raise LinkError("it is no kvrelay rank") from error

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 18)
        except OSError as error:
            raise LinkError(f"its connection broke: {error.strerror}") from error
        if not data:
            raise LinkError("it closed its connection")
        self._buffer += data

    def _tick(self, beat: Callable[[], RankMessage.Beat] | None) -> None:
        self._silent, self._next_beat = self._silent + 1, time.monotonic() + PERIOD_SECONDS
        if self._silent >= self.silent_periods:
            seconds = self.silent_periods * PERIOD_SECONDS
            raise LinkError(f"it was silent for {seconds:g} s, so it is frozen or cut off")
        # This thread must never block. If another is sending, the peer hears that instead.
        if beat and (message := RankMessage(beat=beat())) and self._sending.acquire(blocking=False):
            if self._is_ready(select.POLLOUT, 0):
                self._write(message)
            self._sending.release()

    def _write(self, message: RankMessage) -> None:
        data = message.SerializeToString()
        with suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def _is_ready(self, event: int, seconds: float) -> bool:
        (poll := select.poll()).register(self.socket, event)
        return bool(poll.poll(1000 * max(seconds, 0)))
