"""Stores each block as a file, in a folder that is private to one user and locked by one worker.

A file is named by its key in hex. It holds a header and then the block, in the pool's layout.
Every version of the format must begin with the magic and the version. There is no fsync: a file
is published by rename, and its checksum detects one that a power failure left incomplete.
"""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import xxhash

from kvrelay.cache.keys import KEY_BYTES
from kvrelay.cache.offload.store import Store, UnusableError
from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

MAGIC, VERSION = b"kvrelay\0", 1
HEADER = struct.Struct(f"<8sI{KEY_BYTES}sQQ")  # Magic, version, key, block's size, its XXH3-64.

_BLOCK_FILE = re.compile(rf"[0-9a-f]{{{2 * KEY_BYTES}}}\.kv")
_UNFINISHED, _SPACE = "unfinished", "space"


class DiskStore(Store):
    name = "disk"
    overhead = HEADER.size

    def __init__(self, directory: str, role: str) -> None:
        """Locks the first of the folders `role`-0, `role`-1 and so on that is not in use."""
        self._role, self._space = role, b""
        try:
            self._parent = Path(directory).expanduser()
            self.path, self._folder = next(self._free_folders())
            self._remove(_UNFINISHED)
        except OSError as error:
            where = f" ({error.filename})" if error.filename not in (None, directory) else ""
            message = f"cannot use --kv-disk-dir {directory}: {error.strerror}{where}"
            raise StartupError(message) from error
        except RuntimeError as error:
            raise StartupError(f"cannot use --kv-disk-dir {directory}: no such user") from error

    def label(self, space: bytes) -> None:
        """Records the cache space, only so that the log can say why existing blocks miss."""
        self._space = space
        with contextlib.suppress(OSError), open(_SPACE, "rb", opener=self._open) as file:
            if file.read(len(space)) == space:
                return
            log.warning("%s has blocks of another model, dtype or block size: they miss", self.path)
        with contextlib.suppress(OSError):
            self._replace(_SPACE, space)

    def contents(self) -> dict[bytes, int]:
        """Later blocks come first and so are evicted first, since they need the earlier ones."""
        ours, others = [], 0
        for entry in os.scandir(self._folder):
            if _BLOCK_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                ours.append((bytes.fromhex(entry.name.removesuffix(".kv")), entry.stat().st_size))
            else:
                others += entry.name != _SPACE
        if others:
            log.warning("%s has %d files that are not blocks; they are ignored", self.path, others)
        log.info("%s has %d blocks of KV", self.path, len(ours))
        return dict(sorted(ours, reverse=True))

    def write(self, key: bytes, block: bytes) -> None:
        header = HEADER.pack(MAGIC, VERSION, key, len(block), xxhash.xxh3_64_intdigest(block))
        self._replace(_name(key), header, block)

    def restore(self) -> bool:
        """Makes the folder again if it was deleted or moved, under its old name if that is free."""
        if self._is_in_place():
            return False
        gone = self.path
        for path, folder in self._free_folders(gone):
            try:
                if not any(map(_BLOCK_FILE.fullmatch, os.listdir(folder))):  # It must be empty.
                    # The descriptor keeps its number, since the reading thread may be using it.
                    os.dup2(folder, self._folder, inheritable=False)
                    self.path = path
                    break
            finally:
                os.close(folder)
        log.warning("%s has gone, so the disk cache starts again in %s", gone, self.path)
        with contextlib.suppress(OSError):
            self._remove(_UNFINISHED)
            self._replace(_SPACE, self._space)
        return True

    def read(self, key: bytes, size: int) -> bytes:
        with open(_name(key), "rb", opener=self._open) as file:
            header, block = file.read(HEADER.size), file.read(size)
        magic, version, *about = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
        if magic != MAGIC:
            fault = "is not a block of KV"
        elif version != VERSION:
            fault = f"has format version {version}, and this release reads {VERSION}"
        elif about[0] != key:
            fault = "holds another block"
        elif about[1:] != [size, xxhash.xxh3_64_intdigest(block)] or len(block) != size:
            fault = "is damaged"
        else:
            return block
        raise UnusableError(f"{self.path / _name(key)} {fault}")

    def delete(self, key: bytes) -> None:
        with contextlib.suppress(OSError):
            self._remove(_name(key))

    def _free_folders(self, *first: Path) -> Iterator[tuple[Path, int]]:
        """Yields each folder that this worker can lock, with the descriptor that holds the lock."""
        self._parent.mkdir(0o700, parents=True, exist_ok=True)
        numbered = (self._parent / f"{self._role}-{number}" for number in itertools.count())
        for path in itertools.chain(first, numbered):
            if (folder := _lock_private(path)) is not None:
                yield path, folder

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.lstat(), os.fstat(self._folder))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                return False
            raise

    def _replace(self, name: str, *parts: bytes) -> None:
        try:
            with open(_UNFINISHED, "xb", opener=self._open) as file:
                file.writelines(parts)
            os.replace(_UNFINISHED, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError:
            self._remove(_UNFINISHED)
            raise

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)


def _name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _lock_private(path: Path) -> int | None:
    """Opens and locks a folder. Returns None if another worker or user has it."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        if path.lstat().st_uid != os.geteuid():  # As on NFS with root_squash.
            path.rmdir()
            raise PermissionError(errno.EPERM, "new folders there belong to another user")
    if path.lstat().st_uid != os.geteuid():
        log.warning("%s belongs to another user, so it is passed over", path)
        return None
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    with contextlib.suppress(BlockingIOError):
        if os.fstat(folder).st_uid == os.geteuid():  # It may have been replaced since the lstat.
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.fchmod(folder, 0o700)  # Kubernetes opens a volume's files to its fsGroup.
            return folder
    os.close(folder)
    return None
