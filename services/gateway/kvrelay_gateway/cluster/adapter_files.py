"""Reads adapters' files, and hands them to the workers that ask, a piece at a time.

A trainer may overwrite or delete an adapter while a stream still needs it, as after a failover. So
the gateway keeps a private copy of those that it has loaded or used lately, as far as it has room.
"""

import asyncio
import hashlib
import math
import os
import shutil
import tempfile
from collections import Counter, OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import IO

from safetensors import SafetensorError, safe_open

from kvrelay.loader.adapter_config import DOWN, TENSORS_FILE, UP, read_adapter_config
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import path_of
from kvrelay.runtime.tasks import spawn
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

PIECE_BYTES = 1 << 20
MOST_FILE_BYTES, MOST_CONFIG_BYTES = 16 << 30, 256 << 10
MOST_COPIES = 256  # Each keeps a file open.


class AdapterFiles:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._copies = OrderedDict[bytes, IO[bytes]]()  # By digest, the least recently used first.
        self._requests = Counter[bytes]()
        self._folders: dict[bytes, str] = {}  # Of those that have open requests.
        self._copying = asyncio.Lock()

    async def read(self, folder: Path) -> pb.Adapter:
        """Describes it, and keeps a copy if there is room. Raises StartupError."""
        async with self._copying:
            has_room = self._make_room(await asyncio.to_thread(_size_in, folder))
            copy = await asyncio.to_thread(_copy_of, folder) if has_room else None
            adapter = await asyncio.to_thread(describe_adapter, folder, copy)
            if copy:
                self._copies.setdefault(adapter.digest, copy)
            return adapter

    def hold(self, entry: pb.NamedAdapter) -> None:
        """For an open request, until `release`."""
        digest = entry.adapter.digest
        self._requests[digest] += 1
        self._folders[digest] = entry.path
        if digest in self._copies:
            self._copies.move_to_end(digest)
        elif self._requests[digest] == 1 and entry.adapter.file_bytes <= self._most_bytes:
            spawn(self._copy_if_in_use(entry.adapter))

    def release(self, digest: bytes) -> None:
        self._requests[digest] -= 1
        if not self._requests[digest]:
            del self._requests[digest], self._folders[digest]

    def supply(self, worker: Worker, wanted: pb.Event.AdapterWanted) -> None:
        """The worker checks the digest, so a file that has changed is never used."""
        digest, offset = wanted.digest, wanted.offset
        copy, folder = self._copies.get(digest), self._folders.get(digest)

        def read() -> bytes:
            with suppress(OSError, ValueError, StartupError):
                if copy:
                    return os.pread(copy.fileno(), PIECE_BYTES, offset)
                if folder:
                    with _open_tensors(Path(folder)) as file:
                        return os.pread(file.fileno(), PIECE_BYTES, offset)
            return b""

        async def send() -> None:
            data = await asyncio.to_thread(read)
            piece = pb.Command.AdapterPiece(digest=digest, offset=offset, data=data)
            worker.send(pb.Command(adapter_piece=piece))

        if folder:  # Otherwise its request has ended, and the worker is about to hear of that.
            spawn(send())

    async def _copy_if_in_use(self, adapter: pb.Adapter) -> None:
        async with self._copying:
            folder = self._folders.get(adapter.digest)
            if not folder or adapter.digest in self._copies:
                return
            if not self._make_room(adapter.file_bytes):
                return
            copy = await asyncio.to_thread(_copy_of, Path(folder))
            if copy and await asyncio.to_thread(_digest_of, adapter.config, copy) == adapter.digest:
                self._copies[adapter.digest] = copy

    def _make_room(self, size: int) -> bool:
        """A copy closes, and so is deleted, once nothing refers to it."""
        sizes = {digest: os.fstat(copy.fileno()).st_size for digest, copy in self._copies.items()}
        for digest in [each for each in sizes if each not in self._requests]:
            if len(sizes) >= MOST_COPIES or size <= self._most_bytes < sum(sizes.values()) + size:
                del self._copies[digest], sizes[digest]
        return len(sizes) < MOST_COPIES and sum(sizes.values()) + size <= self._most_bytes


def describe_adapter(folder: Path, copy: IO[bytes] | None = None) -> pb.Adapter:
    """Checks what can be checked without the model. `copy` stands in for its tensors' file."""
    config = read_adapter_config(folder).model_dump_json(exclude_defaults=True)
    if len(config) > MOST_CONFIG_BYTES:
        raise StartupError(f"its alpha_pattern is above the limit of {MOST_CONFIG_BYTES} bytes")
    with _open_tensors(folder) as original:
        file = copy or original
        try:
            with safe_open(path_of(file), framework="np") as tensors:
                names: list[str] = tensors.keys()
                sizes = [math.prod(tensors.get_slice(name).get_shape()) for name in names]
        except SafetensorError as error:
            raise StartupError(f"cannot read {folder / TENSORS_FILE}: {error}") from error
        for name in (each for each in names if not each.endswith((DOWN, UP))):
            raise StartupError(
                f"it has {name[:200]}, but an unmerged adapter may have only lora_A and lora_B of "
                "linear layers: merge it with --lora"
            )
        if not sum(sizes):
            raise StartupError(f"{folder / TENSORS_FILE} has no tensors")
        digest, size = _digest_of(config, file), os.fstat(file.fileno()).st_size
    return pb.Adapter(digest=digest, config=config, file_bytes=size, parameters=sum(sizes))


def _size_in(folder: Path) -> int:
    with _open_tensors(folder) as file:
        return os.fstat(file.fileno()).st_size


def _open_tensors(folder: Path) -> IO[bytes]:
    path = folder / TENSORS_FILE
    try:
        if not path.is_file():
            hint = ": save it with safetensors" * (folder / "adapter_model.bin").exists()
            raise StartupError(f"{folder} has no {TENSORS_FILE}{hint}")
        if (size := path.stat().st_size) > MOST_FILE_BYTES:
            raise StartupError(f"{path} has {size} bytes, above the limit of {MOST_FILE_BYTES}")
        return path.open("rb")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def _copy_of(folder: Path) -> IO[bytes] | None:
    """None if that fails, as on a full disk."""
    with suppress(OSError, StartupError), _open_tensors(folder) as file:
        shutil.copyfileobj(file, copy := tempfile.TemporaryFile())  # noqa: SIM115
        copy.flush()
        return copy
    return None


def _digest_of(config: str, file: IO[bytes]) -> bytes:
    digest, offset = hashlib.sha256(config.encode()), 0
    while piece := os.pread(file.fileno(), PIECE_BYTES, offset):
        digest.update(piece)
        offset += len(piece)
    return digest.digest()
