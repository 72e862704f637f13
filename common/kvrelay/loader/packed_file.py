"""A file of packed matrices, which workers map so that they share its memory.

It holds the tensors, each at a multiple of 64 bytes, then a JSON index, the index's offset, and a
checksum of all that. Only the code that wrote a file reads it, so the format has no version.
"""

import mmap
import struct
import warnings
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import orjson
import torch
import xxhash

from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.memory import ask_for_huge_pages
from kvrelay_kernels.quantized import WeightQuant

ALIGNMENT = 64
_WORD = struct.Struct("<Q")


class Packed(NamedTuple):
    matrices: list[Matrix | None]
    hashed: str
    """What this rank hashed of the checkpoint's tensors."""


class DamagedError(Exception):
    pass


def write_packed(
    file: BinaryIO, matrices: Iterable[Matrix | None], hashed: Callable[[], str]
) -> None:
    """Holds one matrix at a time. `hashed` is called after the last."""
    checksum = xxhash.xxh3_64()

    def append(data: bytes | memoryview) -> int:
        start = file.tell()
        checksum.update(data)
        file.write(data)
        return start

    def described(value: object) -> object:
        if isinstance(value, torch.Tensor):
            append(bytes(-file.tell() % ALIGNMENT))
            start = append(value.contiguous().flatten().view(torch.uint8).numpy().data)
            return {"start": start, "dtype": str(value.dtype), "shape": list(value.shape)}
        return str(value) if isinstance(value, torch.dtype | WeightQuant) else value

    index = [each and {k: described(v) for k, v in vars(each).items()} for each in matrices]
    index_start = append(orjson.dumps({"matrices": index, "hashed": hashed()}))
    append(_WORD.pack(index_start))
    file.write(_WORD.pack(checksum.intdigest()))
    file.flush()


def map_packed(file: BinaryIO) -> Packed:
    """The mapping keeps the file open, and so any lock on it, for as long as a matrix lives.

    Verifying the checksum also brings every page into memory, so the first step waits for none.
    """
    if file.seek(0, 2) < 2 * _WORD.size:
        raise DamagedError
    region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ask_for_huge_pages(region)
    (checksum := xxhash.xxh3_64()).update(memoryview(region)[: -_WORD.size])
    if _WORD.pack(checksum.intdigest()) != region[-_WORD.size :]:
        raise DamagedError
    with warnings.catch_warnings(action="ignore"):  # That the buffer is read-only.
        whole = torch.frombuffer(region, dtype=torch.uint8)

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            like = torch.empty(value["shape"], dtype=_dtype(value["dtype"]), device="meta")
            return whole[value["start"] :][: like.nbytes].view(like.dtype).view(like.shape)
        return _dtype(value) if isinstance(value, str) else value

    [start] = _WORD.unpack(region[-2 * _WORD.size : -_WORD.size])
    index = orjson.loads(region[start : -2 * _WORD.size])
    fields = (each and {k: restored(v) for k, v in each.items()} for each in index["matrices"])
    return Packed([Matrix(**each) if each else None for each in fields], index["hashed"])


def _dtype(name: str) -> Any:
    kind, _, member = name.partition(".")
    return getattr(torch if kind == "torch" else WeightQuant, member)
