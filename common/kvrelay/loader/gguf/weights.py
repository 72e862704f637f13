"""The weights of a GGUF model, under transformers' names and in its order."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from kvrelay.loader.gguf import blocks
from kvrelay.loader.gguf.blocks import FLOATS, SHORT_K_RUN, Form
from kvrelay.loader.gguf.config import ROPE_TENSORS
from kvrelay.loader.gguf.files import GgufFiles
from kvrelay.loader.gguf.header import Tensor, read_header
from kvrelay.loader.gguf.metadata import Metadata
from kvrelay.loader.gguf.places import Indices, Name, Place, Places
from kvrelay.loader.hashes import TensorHashes
from kvrelay.loader.paging import read_ahead
from kvrelay.loader.source import TensorSlice
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.quantized import FP4, K_QUANTS, SHORTEST_RUN, Quantized, Weight

log = logging.getLogger(__name__)

WEIGHTS_AT_ONCE = 1 << 20  # Bounds the temporaries of unpacking.
_HASHED_AT_ONCE = 1 << 20


class GgufWeights:
    def __init__(self, files: GgufFiles, *, digest: bool = True) -> None:
        self._header, self.hashes = read_header(files), TensorHashes(digest)
        self._places, file = Places(self._header), Metadata(self._header)
        mtp = tuple(f"blk.{n}." for n in range(file.layers, file.count("block_count")))
        self._tensors = {
            name: tensor
            for name, tensor in self._header.tensors.items()
            if name not in ROPE_TENSORS and not name.startswith(mtp)  # The config has RoPE's.
        }
        for tensor in {each.kind: each for each in self._tensors.values()}.values():
            if not blocks.can_unpack(tensor.kind):
                raise self._header.unsupported(
                    f"{tensor.name} is {tensor.kind.name}, which the gguf library cannot unpack: "
                    "use a file in Q4_K_M"
                )
        self.dtype = _usual_floats(self._tensors.values())
        self.files: Sequence[Path] = files.paths
        self._checked = defaultdict[str, dict[Name, int]](dict)
        """For each tensor, the parts of it that were asked for, and their numbers of weights."""
        self._widened: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def check(self, wanted: TensorSlice) -> float | None:
        place = self._places.find(wanted.name, wanted.shape)
        self._checked[place.tensor.name][place.name] = math.prod(wanted.shape)
        if form := self._form(place, wanted):
            return form.bytes_per_weight(wanted.shape[1])
        if place.tensor.kind not in FLOATS:
            self._widened.add(place.tensor.name)
        return None

    def refuse_unchecked(self) -> None:
        for name, tensor in sorted(self._tensors.items()):
            if (used := sum(self._checked[name].values())) != math.prod(tensor.shape):
                what = f"a part of tensor {name}" if used else f"tensor {name}"
                raise self._header.unsupported(
                    f"its config has no use for {what}: use the model's safetensors"
                )

    def read(self, wanted: TensorSlice) -> Weight:
        place = self._places.find(wanted.name, wanted.shape)
        self._hash(place.tensor)
        order = self._places.row_order(place.name, wanted.shape[0])
        rows, width = place.first_row + order[wanted.row_index], math.prod(wanted.shape[1:])
        form, step = self._form(place, wanted), max(WEIGHTS_AT_ONCE // width, 1)
        whole: Weight | None = None
        for start in range(0, len(rows), step):
            data = _read_rows(place.tensor, width, rows[start : start + step])
            part = self._quantized(place, form, data) if form else self._floats(place, data)
            whole = _with_rows(whole, len(rows), start, part)
        assert whole is not None
        return whole if isinstance(whole, Quantized) else whole.view(-1, *wanted.shape[1:])

    def finish(self) -> str:
        if self._widened:
            kinds = sorted({self._tensors[name].kind.name for name in self._widened})
            log.warning(
                "%d tensors in %s are held as floats, which takes more memory than the file",
                len(self._widened),
                ", ".join(kinds),
            )
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self.hashes.digests.values())))

    def _form(self, place: Place, wanted: TensorSlice) -> Form | None:
        """None if it is read as floats."""
        if len(wanted.shape) != 2 or wanted.shape[1] <= SHORTEST_RUN:
            return None
        form = blocks.common_form([each.kind for each in self._places.stacked_with(place.name)])
        if form and form.coding in FP4 and place.name.module == "token_embd":
            return None  # The kernels cannot look up rows of these.
        if form and (heads := self._places.column_order(place.name)) is not None:
            # Only whole runs can change places.
            form = form._replace(run=SHORT_K_RUN) if form.coding in K_QUANTS else form
            return None if wanted.shape[1] // len(heads) % form.run else form
        return form

    def _quantized(self, place: Place, form: Form, data: torch.Tensor) -> Quantized:
        weight = blocks.to_quantized(place.tensor.kind, data)
        if (heads := self._places.column_order(place.name)) is None:
            return weight
        weight = weight if weight.run == form.run else blocks.in_short_runs(weight)
        codes, headers = (_by_heads(each, heads) for each in (weight.codes, weight.headers))
        return replace(weight, codes=codes, headers=headers)

    def _floats(self, place: Place, data: torch.Tensor) -> torch.Tensor:
        values, module = blocks.to_floats(place.tensor.kind, data), place.name.module
        if (heads := self._places.column_order(place.name)) is not None:
            return _by_heads(values, heads)
        if module == "ssm_a":  # It is stored as -exp(A_log).
            return values.double().neg().log().float()
        plus_one = self._places.architecture.norms_plus_one and module != "ssm_norm"
        return values.float() - 1 if plus_one and module.endswith("_norm") else values

    def _hash(self, tensor: Tensor) -> None:
        """Adds all of it to the digest, which also brings it into the page cache."""
        if not self.hashes.lacks(tensor.name):
            return
        digest = xxhash.xxh3_128(f"{tensor.name} {tensor.kind.name} {tensor.shape}".encode())
        with self._header.files.open(tensor.path) as file:
            file.seek(tensor.offset)
            for done in range(0, tensor.size, _HASHED_AT_ONCE):
                digest.update(file.read(min(_HASHED_AT_ONCE, tensor.size - done)))
        self.hashes.digests[tensor.name] = digest.digest()


def _usual_floats(tensors: Iterable[Tensor]) -> torch.dtype:
    """A quantized file does not say which floats it was made from. Most models are in bf16."""
    counts = Counter[torch.dtype | None]()
    for tensor in tensors:
        counts[FLOATS.get(tensor.kind)] += math.prod(tensor.shape)
    return torch.bfloat16 if None in counts else max(FLOATS.values(), key=counts.__getitem__)


def _read_rows(tensor: Tensor, width: int, rows: Indices) -> torch.Tensor:
    """A copy of their bytes. The file is mapped only meanwhile, so it never stays resident."""
    shape = math.prod(tensor.shape) // width, tensor.bytes_of(width)
    try:
        mapped = np.memmap(tensor.path, np.uint8, "r", tensor.offset, shape)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {tensor.name} from {tensor.path}: {error}") from error
    span = mapped[rows.min() : rows.max() + 1]
    read_ahead(span.ctypes.data, span.nbytes)
    return torch.from_numpy(np.asarray(mapped)[rows])


def _by_heads(values: torch.Tensor, heads: Indices) -> torch.Tensor:
    return torch.unflatten(values, 1, (len(heads), -1))[:, torch.from_numpy(heads)].flatten(1, 2)


def _with_rows(whole: Weight | None, height: int, start: int, part: Weight) -> Weight:
    """Copies `part` into `whole`, which it first makes. Concatenating would need twice the room."""
    if part.shape[0] == height:
        return part
    if whole is None:
        whole = part[torch.zeros(height, dtype=torch.int64)]
    rows = slice(start, start + part.shape[0])
    if isinstance(whole, Quantized) and isinstance(part, Quantized):
        whole.codes[rows], whole.headers[rows] = part.codes, part.headers  # Any factors are all 1.
    elif isinstance(whole, torch.Tensor) and isinstance(part, torch.Tensor):
        whole[rows] = part
    return whole
