"""A folder of packed weights. The workers on a host share one copy, and a restart maps it again.

A file's name is a hash of everything that decides its contents, so a stale one is never opened.
Whoever first locks NAME.partial packs into it and renames it, while the others wait. Those who map
a file hold a shared lock on it, so that only unused ones are deleted. The cache is never needed:
after any trouble with it, a worker packs the weights into its own memory.
"""

import contextlib
import fcntl
import functools
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import psutil
import torch
import transformers
import xxhash

import kvrelay_kernels
from kvrelay.loader.packed_file import DamagedError, Packed, map_packed, write_packed
from kvrelay_kernels.matrix import Matrix

log = logging.getLogger(__name__)

MOST_UNUSED_BYTES = 32 << 30
SPARED_SHARE, MOST_SPARED_BYTES = 0.15, 64 << 30  # Kubernetes evicts pods with a tenth left.
LEAST_SHARE = 0.05  # Of the free space, on a disk that is already fuller than that.
STALL_SECONDS = 120.0  # The longest wait for another worker's file to grow.
POLL_SECONDS = 0.05
UPDATE = "update-"  # Begins the keys of new weights, which are not kept once they are replaced.
_NO_LOCAL_DISK = re.compile(r"tmpfs|ramfs|nfs.*|cifs|smb.*|fuse.*|lustre|ceph|gpfs|9p|virtiofs")


class UnusableError(OSError):
    pass


def open_cache(setting: str | None) -> "WeightsCache | None":
    """From --weights-cache. The default folder is used only if it is on a local disk.

    In memory, unused files would crowd out the workers. Over a network, another host could delete
    one that is mapped.
    """
    if (given := (setting or "").strip()).lower() == "off":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.path.expanduser(given or f"{home}/kvrelay/weights"))
    if not given and _NO_LOCAL_DISK.fullmatch(kind := _file_system(folder)):
        log.info("the weights are not shared, since %s is on %s: see --weights-cache", folder, kind)
        return None
    return WeightsCache(folder)


def identities(files: Iterable[Path]) -> list[object]:
    """A file is known by its place, size and times, as git knows one, since reading it is slow."""
    stats = ((path.resolve(), path.stat()) for path in files if path.exists())
    return [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


class WeightsCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._code = code_digest()  # Now, since an upgrade may come during a long download.

    def key_of(self, *choices: object) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self._code, choices)).encode())

    def load(
        self,
        key: str,
        size: int,
        pack: Callable[[], Iterable[Matrix | None]],
        hashed: Callable[[], str],
    ) -> Packed | None:
        """Calls `pack` and then `hashed` unless the cache has them. None if it cannot be used."""
        path = self.folder / f"{key}.packed"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if packed := _map(path):
                return packed
            with _locked(partial := path.with_suffix(".partial")) as file:
                try:
                    if packed := _map(path):
                        return packed
                    self._make_room(size)
                    write_packed(file, self._while_there_is_room(pack()), hashed)
                    packed = map_packed(file)
                    partial.rename(path)
                    fcntl.flock(file, fcntl.LOCK_SH)  # Not before: this unlocks it for a moment.
                    return packed
                finally:
                    if _is_at(file, partial):
                        partial.unlink()
        except (OSError, DamagedError) as error:
            log.warning("the weights are not shared, since %s fails: %s", self.folder, error)
            return None

    def has_room(self, size: int) -> bool:
        """Whether weights of that size are likely to be shared. It writes nothing."""
        try:
            nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
            held = sum(path.stat().st_size for path in self.folder.glob("*.packed"))
            return os.access(nearest, os.W_OK) and size <= _room(nearest, held)
        except OSError:
            return False

    def _while_there_is_room(self, matrices: Iterable[Matrix | None]) -> Iterator[Matrix | None]:
        """Other workers may be filling the same disk with other weights."""
        written = 0
        for matrix in matrices:
            size = matrix.data.nbytes if matrix else 0
            if _room(self.folder, written) < written + size:
                raise UnusableError("its disk has become too full")
            yield matrix
            written += size

    def _make_room(self, size: int) -> None:
        """Deletes unused files, the least recently mapped first, until the rest leave room."""
        with contextlib.ExitStack() as locks:
            unused = []
            for path in [*self.folder.glob("*.partial"), *self.folder.glob("*.packed")]:
                with contextlib.suppress(OSError):  # It is in use, or has just gone.
                    file = locks.enter_context(_open(path, "rb"))
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stat = os.fstat(file.fileno())
                    unused.append((path.suffix == ".packed", stat.st_mtime_ns, stat.st_size, path))
            held = sum(each[2] for each in unused)
            allowed = min(MOST_UNUSED_BYTES, _room(self.folder, held) - size)
            if allowed < 0:
                raise UnusableError(f"its disk is too full for {size / 2**20:,.0f} MiB more")
            for is_whole, _, own_size, path in sorted(unused):
                if held > allowed or not is_whole or path.name.startswith(UPDATE):
                    path.unlink(missing_ok=True)
                    held -= own_size


def _file_system(folder: Path) -> str:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = Path(os.path.realpath(folder))
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")


def _room(folder: Path, held: int) -> float:
    """How many bytes some files may take in all, which take `held` now."""
    disk = shutil.disk_usage(folder)
    free = disk.free + held
    return max(free - min(SPARED_SHARE * disk.total, MOST_SPARED_BYTES), LEAST_SHARE * free)


def _map(path: Path) -> Packed | None:
    with contextlib.suppress(FileNotFoundError), _open(path, "rb") as file:
        with contextlib.suppress(BlockingIOError):  # Deleting it would do a mapping no harm.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        try:
            packed = map_packed(file)
        except DamagedError:
            log.warning("%s is damaged, so the weights are packed again", path)
            path.unlink()
            return None
        with contextlib.suppress(OSError):  # The folder may be read-only.
            os.utime(file.fileno())
        return packed
    return None


def _locked(partial: Path) -> BinaryIO:
    """Opens it empty, once no other worker is writing it."""
    size, deadline = -1, 0.0
    while True:
        file = _open(partial, "a+b")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, partial):  # Its last holder may have just renamed it.
                file.seek(file.truncate(0))
                return file
        if size < 0:
            log.info("another worker is packing these weights, so this one waits for it")
        with file:
            if (grown := file.seek(0, os.SEEK_END)) != size:
                size, deadline = grown, time.monotonic() + STALL_SECONDS
        if time.monotonic() > deadline:
            raise UnusableError(f"another worker has added nothing for {STALL_SECONDS:.0f} s")
        time.sleep(POLL_SECONDS)


def _open(path: Path, mode: str) -> BinaryIO:
    """Refuses another user's file, which could hold any weights."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            raise UnusableError(f"{path.name} belongs to another user")
        return descriptor

    return cast(BinaryIO, open(path, mode, opener=opener))


def _is_at(file: BinaryIO, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


@functools.cache
def code_digest() -> str:
    """Of our code and its libraries, since any change there may change what is packed."""
    packages = Path(__file__).parents[1], *map(Path, kvrelay_kernels.__path__)
    sources = (path.read_bytes() for each in packages for path in sorted(each.rglob("*.py")))
    versions = f"{torch.__version__} {transformers.__version__}".encode()
    return xxhash.xxh3_128_hexdigest(b"".join([*sources, versions]))
