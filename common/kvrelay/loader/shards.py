"""Reads tensors from safetensors files, one at a time, and hashes those that it has read."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from kvrelay.loader.hashes import TensorHashes
from kvrelay.loader.paging import read_page
from kvrelay.runtime.errors import StartupError

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_WRAPPERS = re.compile(r"^((backbone|base_model|language_model|model|text_model|transformer)\.)*")


class Header(NamedTuple):
    stored_name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]


class Shards:
    def __init__(
        self, paths: Sequence[Path], *, digest: bool = True, known: Iterable[Header] | None = None
    ) -> None:
        """Without `digest`, only the rows that are used are read from disk.

        With `known` headers the files need not be there, until a tensor is read.
        """
        self.folder, self.hashes = paths[0].parent, TensorHashes(digest)
        every = chain.from_iterable(map(_headers_in, paths)) if known is None else known
        self.headers = {_short_name(each.stored_name): each for each in every}
        self.unchecked = set(self.headers)
        self._starts: dict[Path, dict[str, int]] = {}

    def usual_floats(self, without: Collection[str] = ()) -> torch.dtype:
        counts = Counter[str]()
        for name, header in self.headers.items():
            if name not in without:
                counts[header.dtype] += math.prod(header.shape)
        return FLOATS[max(FLOATS, key=counts.__getitem__)]

    def header(self, name: str) -> Header:
        if name not in self.headers:
            usual = Counter(h.stored_name.removesuffix(short) for short, h in self.headers.items())
            prefix = (
                "" if name.startswith("lm_head") else max(usual, key=usual.__getitem__, default="")
            )
            raise StartupError(f"the weights in {self.folder} lack the tensor {prefix}{name}")
        self.unchecked.discard(name)
        return self.headers[name]

    def expect(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Header:
        header = self.header(name)
        if header.dtype not in dtypes or header.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise self.wrong(name, f"the config calls for {' or '.join(dtypes)} of shape {allowed}")
        return header

    def wrong(self, name: str, reason: str) -> StartupError:
        stored_name, path, dtype, shape = self.headers[name]
        return StartupError(f"{stored_name} in {path} is {dtype} {list(shape)}, but {reason}")

    def read(self, name: str) -> torch.Tensor:
        header = self.headers[name]
        with _open(header.path) as shard:
            if header.path not in self._starts:
                self._starts[header.path] = _starts_in(header.path)
            # safetensors touches a tensor's first byte, whichever of its rows we want.
            read_page(header.path, self._starts[header.path][header.stored_name])
            tensor: torch.Tensor = shard.get_tensor(header.stored_name)
        if self.hashes.lacks(name):
            data = tensor.flatten().view(torch.uint8).numpy().data
            (digest := xxhash.xxh3_128()).update(data)  # Only `update` is sure to release the GIL.
            self.hashes.digests[name] = digest.digest()
        return tensor

    def read_all(self) -> dict[str, torch.Tensor]:
        """For small files: `read` parses a file's header for each tensor. It hashes nothing."""
        stored: dict[str, torch.Tensor] = {}
        for path in {each.path for each in self.headers.values()}:
            with _open(path) as shard:
                stored |= {name: shard.get_tensor(name) for name in shard.keys()}  # noqa: SIM118
        return {name: stored[each.stored_name] for name, each in self.headers.items()}

    def hash_checked(self) -> None:
        for name in filter(self.hashes.lacks, self.headers.keys() - self.unchecked):
            self.read(name)

    def digest(self, without: Collection[str] = ()) -> str:
        digests = self.hashes.digests
        named = (name.encode() + digests[name] for name in sorted(digests.keys() - without))
        return xxhash.xxh3_128_hexdigest(b"".join(named))


def _short_name(stored: str) -> str:
    """Where transformers has saved a Kimi K2.5, it has called the text model's layers blocks."""
    return _WRAPPERS.sub("", stored.replace("language_model.model.blocks.", "layers."))


def _headers_in(path: Path) -> Iterator[Header]:
    with _open(path) as shard:
        for name in shard.keys():  # noqa: SIM118 (not a mapping)
            part = shard.get_slice(name)
            yield Header(name, path, part.get_dtype(), tuple(part.get_shape()))


def _starts_in(path: Path) -> dict[str, int]:
    """Each tensor's offset in a file that safetensors has checked, since it does not tell them."""
    with path.open("rb") as file:
        index = orjson.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        return {name: file.tell() + each["data_offsets"][0] for name, each in index.items()}


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise StartupError(f"the weights shard {path} is missing")
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights shard {path}: {error}") from error
