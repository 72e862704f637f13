"""Gives a rank other than the first its share of each adapter, and of new weights."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from kvrelay.engine.staging import Staged, Stager
from kvrelay.runtime import host
from kvrelay.runtime.files import path_of
from kvrelay_proto.v1.ranks_pb2 import RankMessage


class FollowerChanges:
    def __init__(self, stager: Stager) -> None:
        self._stager, self._runner = stager, stager.runner
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="staging")
        self._staged: Future[Staged] | None = None
        self._file: IO[bytes] | None = None

    def obey(self, message: RankMessage) -> None:
        """Between steps. The leader has checked each of these already."""
        if message.HasField("adapter"):
            self._receive(message.adapter)
        elif message.HasField("stage_weights"):
            path, number = message.stage_weights.path, message.stage_weights.number
            self._staged = self._thread.submit(self._stager.stage, path, number) if path else None
        elif self._staged:
            self._runner.take_weights(self._staged.result().model)
            self._staged = None
            host.return_freed_memory()

    def _receive(self, part: RankMessage.Adapter) -> None:
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        file.write(part.piece)
        if part.is_last_piece and (adapters := self._runner.adapters):
            with file:
                file.flush()
                share = adapters.reader.read(part.config, path_of(file))
            adapters.put(part.digest, share, part.evicted)
            self._file = None
