"""Reads tensors from safetensors shards, one at a time, and digests what it read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from kvrelay.checkpoint import read_json
from kvrelay.errors import StartupError
from kvrelay_kernels.compact.code import Compact
from kvrelay_kernels.kv_layout import KvDtype

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
KV_DTYPES: dict[str, KvDtype] = {**DTYPES, **{each.name.lower(): each for each in Compact}}
DTYPE_NAMES = {dtype: name for name, dtype in KV_DTYPES.items()} | {torch.int8: "int8"}
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights(Protocol):
    dtype: torch.dtype
    """That of most of them."""
    parameters: int

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, rows: range | None = None) -> torch.Tensor:
        """The tensor may map its file. Dropping it unmaps that, so callers keep only a copy."""

    def finish(self) -> str:
        """A digest of all of them, however sharded and whichever rows were read."""


class StoredWeights:
    def __init__(self, folder: Path, *, digest: bool = True) -> None:
        """Without `digest`, only the rows that are asked for leave the disk."""
        self._folder = folder
        self._digest = digest
        self._shards: dict[str, Path] = {}
        self._digests: dict[str, bytes] = {}
        self.parameters = 0
        sizes: dict[str, int] = {}
        for path in _shard_paths(folder):
            with _open(path) as shard:
                for name in shard.keys():  # noqa: SIM118 (not a mapping)
                    header = shard.get_slice(name)
                    size = torch.Size(header.get_shape()).numel()
                    self._shards[name] = path
                    self.parameters += size
                    sizes[header.get_dtype()] = sizes.get(header.get_dtype(), 0) + size
        stored = max(sizes, key=sizes.__getitem__, default="nothing")
        if stored not in _STORED_DTYPES:
            raise StartupError(f"the weights in {folder} are {stored}, not BF16, F16 or F32")
        self.dtype = _STORED_DTYPES[stored]

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, *shape: int, rows: range | None = None) -> torch.Tensor:
        if name not in self._shards:
            raise StartupError(f"the weights in {self._folder} lack the tensor {name}")
        with _open(self._shards[name]) as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in DTYPES.values():
            raise StartupError(
                f"{name} in {self._shards[name]} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json calls for floats of shape {list(shape)}"
            )
        if self._digest:
            self._digests[name] = xxhash.xxh3_128_digest(tensor.view(torch.uint8).numpy().data)
        return tensor[rows.start : rows.stop] if rows else tensor

    def finish(self) -> str:
        """Also refuses tensors that the model left unread."""
        for name in self._shards.keys() - self._digests.keys():
            if not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints saved this constant.
                raise StartupError(f"unsupported model: config.json has no use for tensor {name}")
        named = (name.encode() + digest for name, digest in sorted(self._digests.items()))
        return xxhash.xxh3_128_hexdigest(b"".join(named))


def _shard_paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(
            f"{folder} has neither {single.name} nor {index.name} "
            "(for a benchmark, --load-format random needs no weights)"
        )
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise StartupError(f"the weights shard {path} is missing")
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights shard {path}: {error}") from error
