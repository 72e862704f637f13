"""Merges a PEFT adapter into weights as they are read, with the same bits on every machine."""

import hashlib
import re
from collections.abc import Sequence
from itertools import filterfalse, product
from pathlib import Path

import torch
import xxhash

from kvrelay.layers.decoder import Decoder
from kvrelay.loader.adapter_config import CONFIG_FILE, DOWN, TENSORS_FILE, UP, read_adapter_config
from kvrelay.loader.adapter_names import AdapterNames
from kvrelay.loader.shards import FLOATS, Shards
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.loader.stored import FOR_IMAGES
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.quantized import Quantized, Weight

MAX_RANK, FACTOR_BITS = 2048, 21  # 2048 products of 21-bit factors sum exactly in float64.
ROWS_AT_ONCE = 256
_PAIRS = ((DOWN, UP), ("lora_embedding_A", "lora_embedding_B"))
_TABLES = re.compile(r"(embed_tokens|wte|lm_head)\.")


class Adapted:
    def __init__(self, base: Weights, folder: Path, decoder: Decoder, *, widens: bool) -> None:
        """`widens` allows quantized base weights, which are dequantized to be merged into."""
        self._base, self._tied, self._widens, self.dtype = base, decoder.tied, widens, base.dtype
        if not folder.is_dir():
            raise StartupError(f"--lora is {str(folder)!r}, which is not a folder")
        self._config, self._shards = read_adapter_config(folder), Shards([folder / TENSORS_FILE])
        self._names = AdapterNames(decoder.model_type)
        own_files = folder / CONFIG_FILE, folder / TENSORS_FILE
        self.files: Sequence[Path] = [*base.files, *own_files]
        self.file_digests = list(map(_digest_of, own_files))
        self.hashes = base.hashes
        self._scales: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        tables = {found[1] for found in map(_TABLES.match, self._shards.headers) if found}
        return name in self._base or (name.startswith("lm_head.") and bool(tables))

    def check(self, wanted: TensorSlice) -> float | None:
        quantized_bytes, shards = self._base.check(self._in_base(wanted)), self._shards
        if name := self._replacement(wanted):
            shards.expect(name, FLOATS, wanted.stored_shape)
        if pair := self._pair(wanted):
            rank = min([*shards.header(pair[0]).shape[:1], MAX_RANK])
            outputs, inputs = wanted.shape[:: -1 if "embedding" in pair[0] else 1]
            shards.expect(pair[0], FLOATS, (rank, inputs))
            shards.expect(pair[1], FLOATS, (outputs, rank))
            stored_name = shards.headers[pair[0]].stored_name
            self._scales[wanted.name] = self._config.scale(stored_name, rank)
        if quantized_bytes and (name or pair) and not self._widens:
            raise StartupError(
                f"--lora changes {wanted.name}, which is quantized: give --weights-dtype, "
                "such as bf16 or int8, to say how the merged weights are held"
            )
        return None if name or pair else quantized_bytes

    @property
    def changes_tower(self) -> bool:
        return any(map(FOR_IMAGES.fullmatch, self._shards.headers))

    def refuse_unchecked(self) -> None:
        self._base.refuse_unchecked()
        for name in sorted(filterfalse(FOR_IMAGES.fullmatch, self._shards.unchecked)):
            raise self._shards.wrong(name, "the model has no such weight for --lora to change")

    def read(self, wanted: TensorSlice) -> Weight:
        weight, rows = self._base.read(self._in_base(wanted)), wanted.row_index
        if name := self._replacement(wanted):
            weight = wanted.take(self._shards.read(name))
        if not (pair := self._pair(wanted)):
            return weight
        right, left = factors = list(map(self._shards.read, pair))
        for name, factor in zip(pair, factors, strict=True):
            if not factor.isfinite().all():
                raise self._shards.wrong(name, "it has numbers that are not finite")
        if "embedding" in pair[0]:
            left, right = right.T, left.T
        left, right = _fixed_point(left[rows]), _fixed_point(right.T).T
        merged = torch.empty(weight.shape, dtype=self.dtype)
        for start in range(0, len(merged), ROWS_AT_ONCE):
            part = weight[(some := slice(start, start + ROWS_AT_ONCE))]
            change = (left[some] @ right).mul_(self._scales[wanted.name])
            merged[some] = change.add_(part.floats() if isinstance(part, Quantized) else part)
        return merged

    def finish(self) -> str:
        self._shards.hash_checked()  # A rank may have read only some of them.
        parts = self._base.finish(), self._shards.digest(), sorted(self._scales.items())
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())

    def _in_base(self, wanted: TensorSlice) -> TensorSlice:
        """An adapter can untie the LM head from the embeddings, so it starts as a copy of them."""
        if self._tied and wanted.name == "lm_head.weight" and wanted.name not in self._base:
            name = "wte.weight" if "wte.weight" in self._base else "embed_tokens.weight"
            return wanted._replace(name=name)
        return wanted

    def _replacement(self, wanted: TensorSlice) -> str | None:
        for whole in self._names.of_weight(wanted.name):
            module, _, kind = whole.rpartition(".")
            for name in (whole, f"{module}.base_layer.{kind}"):
                if name in self._shards.headers:
                    return name
        return None

    def _pair(self, wanted: TensorSlice) -> list[str] | None:
        modules = self._names.of_module(wanted.name) if len(wanted.shape) == 2 else []
        for module, pair in product(modules, _PAIRS):
            names = [module + part for part in pair]
            if any(name in self._shards.headers for name in names):
                return names
        return None


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _fixed_point(rows: torch.Tensor) -> torch.Tensor:
    """Rounds each row to multiples of a power of two, so a matmul is exact in any sum order."""
    largest = rows.double().abs().amax(1, keepdim=True).clamp_(min=2**-200)
    unit = (largest.view(torch.int64) >> 52 << 52).view(torch.float64) * 2.0 ** (1 - FACTOR_BITS)
    return (rows / unit).round_() * unit
