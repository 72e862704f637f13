"""Reads the metadata and the table of tensors at the start of a model's GGUF files.

The `gguf` library's reader makes several arrays for each token, which takes many seconds for a
large vocabulary, and it needs the whole file on disk.
"""

import math
import os
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from kvrelay.loader.gguf.files import MAGIC, GgufFiles
from kvrelay.runtime.errors import StartupError

MOST_HEADER_BYTES = 64 << 20  # The largest vocabularies take about 15 MiB.
MOST_DIMS, MOST_FLOATS = 4, 1 << 16
_VERSIONS = 2, 3
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    "UINT8": "B",
    "INT8": "b",
    "UINT16": "H",
    "INT16": "h",
    "UINT32": "I",
    "INT32": "i",
    "UINT64": "Q",
    "INT64": "q",
    "FLOAT32": "f",
    "FLOAT64": "d",
    "BOOL": "?",
}
"""The code in `struct` for each type of value."""


class Tensor(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    path: Path
    offset: int

    @property
    def size(self) -> int:
        return self.bytes_of(math.prod(self.shape))

    def bytes_of(self, count: int) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return count // weights * size


@dataclass(frozen=True)
class Header:
    files: GgufFiles
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    digest: str
    """Of the bytes of the metadata."""

    @property
    def path(self) -> Path:
        return self.files.paths[0]

    def floats(self, name: str) -> list[float]:
        """The values of a small tensor of float32."""
        tensor = self.tensors[name]
        if tensor.kind is not GGMLQuantizationType.F32:
            raise self.unsupported(f"its {name} is {tensor.kind.name}, not F32")
        if (count := math.prod(tensor.shape)) > MOST_FLOATS:
            raise self.unsupported(f"its {name} has {count} values, above {MOST_FLOATS}")
        with self.files.open(tensor.path) as file:
            file.seek(tensor.offset)
            return [each for (each,) in struct.iter_unpack("<f", file.read(tensor.size))]

    def unsupported(self, reason: str) -> StartupError:
        return StartupError(f"unsupported model: {self.path} cannot be served, since {reason}")


def read_header(files: GgufFiles, *, vocabulary: bool = False) -> Header:
    """Without `vocabulary`, the metadata's lists of strings are left empty."""
    parts = []
    for path in files.paths:
        with files.open(path) as file:
            try:
                parts.append(_Reader(file, path, vocabulary).read())
            except EOFError as error:
                raise StartupError(f"{path} is cut short: download it again") from error
            except (ValueError, TypeError, RecursionError, OSError) as error:
                raise StartupError(f"cannot read {path} as GGUF: {error}") from error
    metadata, _, digest = parts[0]
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise StartupError(
            f"{files.paths[0]} is one of {count} parts, but its name says {len(parts)}: "
            "keep the names that end like -00001-of-00002.gguf"
        )
    tensors = {tensor.name: tensor for _, own, _ in parts for tensor in own}
    return Header(files, metadata, tensors, digest)


class _Reader:
    def __init__(self, file: BinaryIO, path: Path, vocabulary: bool) -> None:
        self._file, self._path, self._vocabulary = file, path, vocabulary
        self._size = file.seek(0, os.SEEK_END)
        self._left, self._hash = self._size - len(MAGIC), xxhash.xxh3_128()
        file.seek(0)

    def read(self) -> tuple[dict[str, Any], list[Tensor], str]:
        if (start := self._file.read(len(MAGIC))) != MAGIC:
            raise ValueError(f"it starts with {start!r}, not {MAGIC!r}; download it again")
        if (version := self._unpack("<I")[0]) not in _VERSIONS:
            raise ValueError(f"its version is {version}, where little-endian 2 and 3 are read")
        tensor_count, key_count = self._unpack("<QQ")
        metadata = {self._string(): self._value(self._kind()) for _ in range(key_count)}
        digest = self._hash.hexdigest()
        tensors = [self._tensor() for _ in range(tensor_count)]
        end = self._size - self._left
        data = end + -end % (metadata.get("general.alignment") or GGUF_DEFAULT_ALIGNMENT)
        tensors = [each._replace(offset=data + each.offset) for each in tensors]
        if any(each.offset + each.size > self._size for each in tensors):
            raise EOFError
        return metadata, tensors, digest

    def _tensor(self) -> Tensor:
        name = self._string()
        if (dims := self._unpack("<I")[0]) > MOST_DIMS:
            raise ValueError(f"{name} has {dims} dimensions, above {MOST_DIMS}")
        *shape, number, offset = self._unpack(f"<{dims}QIQ")
        if number not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{name} is of type {number}, which the gguf library lacks; "
                "upgrade that, or use a file in Q4_K_M"
            )
        kind = GGMLQuantizationType(number)
        if not shape or not all(shape) or shape[0] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name} has the shape {shape[::-1]}, which {kind.name} cannot hold")
        return Tensor(name, kind, tuple(shape[::-1]), self._path, offset)

    def _value(self, kind: GGUFValueType) -> Any:
        if kind is GGUFValueType.STRING:
            return self._string()
        if kind is not GGUFValueType.ARRAY:
            [number] = self._unpack(f"<{_NUMBERS[kind.name]}")
            return _shortest(number) if kind is GGUFValueType.FLOAT32 else number
        kind, count = self._kind(), self._unpack("<Q")[0]
        if code := _NUMBERS.get(kind.name):
            data = self._take(count * struct.calcsize(f"<{code}"))
            return list(struct.unpack(f"<{count}{code}", data))
        if kind is GGUFValueType.STRING and not self._vocabulary:
            for _ in range(count):
                self._take(*_LENGTH.unpack(self._take(8)))
            return []
        return [self._value(kind) for _ in range(count)]

    def _kind(self) -> GGUFValueType:
        return GGUFValueType(*self._unpack("<I"))

    def _string(self) -> str:
        return self._take(*_LENGTH.unpack(self._take(8))).decode(errors="replace")

    def _unpack(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, self._take(struct.calcsize(form)))

    def _take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise EOFError
        if self._size - self._left > MOST_HEADER_BYTES:
            raise ValueError(f"its header is over {MOST_HEADER_BYTES >> 20} MiB; download it again")
        self._hash.update(data := self._file.read(count))
        return data


def _shortest(number: float) -> float:
    """The shortest decimal that rounds to this float32, which is the one that the config had."""
    decimals = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((each for each in decimals if array("f", [each])[0] == number), number)
