"""The input to sampling, and the flat encoding of it that the C and Triton kernels read.

The steps, in order: repetition penalty, bias with frequency and presence penalties, mask,
temperature, min-p and top-k, top-p.
"""

import functools
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_kernels.checks import Ranges, require, require_indices, require_tensor
from kvrelay_kernels.cpu.library import installed_library, pointer
from kvrelay_kernels.memory import HOST, upload
from kvrelay_kernels.sampled import Logprobs, SamplerOutput

# Each field's type and neutral value, laid out as `struct sampling_params` in cpu/csrc/api.h.
_FIELDS = {
    "row": ("i4", 0),  # Of the logits.
    "counts_row": ("i4", -1),  # Of the `TokenCounts`, or -1 for none.
    "given": ("i4", -1),  # A token to report on instead of sampling one, or -1.
    "top_logprobs": ("i4", -1),  # How many best tokens to report, or -1 for no logprobs at all.
    "top_k": ("i8", 0),
    "uniform": ("f8", 0),  # In [0, 1): a point on the kept tokens' cumulative mass, in id order.
    "frequency_penalty": ("f8", 0),
    "presence_penalty": ("f8", 0),
    "temperature": ("f4", 0),  # Zero takes the best token, and the lowest id among equals.
    "top_p": ("f4", 1),
    "min_p": ("f4", 0),
    "repetition_penalty": ("f4", 1),
    "processed": ("i8", 0),  # Logprobs are of what a random token was drawn from, after all steps.
    "constraints_at": ("i8", 0),  # Private: a byte offset into `FlatSampling.constraints`.
}
PARAMS = np.dtype([(name, kind) for name, (kind, _) in _FIELDS.items()])
_NEUTRAL = np.array([tuple(value for _, value in _FIELDS.values())], PARAMS)
IN_PROMPT = 1 << 30  # A flag in a token's count. The bits below it count generated tokens.


def default_params(count: int) -> NDArray[np.void]:
    """Records for greedy sampling from row 0, with no penalty or filter."""
    return _NEUTRAL.repeat(count)


class Constraints(NamedTuple):
    logit_bias: Mapping[int, float] = {}
    """A bias of -inf bans the token."""
    allowed: bytes | None = None
    """A bit for each token, lowest first. Only tokens whose bit is set can be sampled."""
    draft: Sequence[int] = ()
    """Tokens that count as generated for this sample only, beyond the kept counts."""


class TokenCounts:
    """How often each sequence has generated each token. Change it from the thread that samples."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device = HOST) -> None:
        self.rows, self.vocabulary, self.device = rows, vocabulary, device
        if device == HOST:  # NumPy's zeros take no memory until they are written.
            self.data = torch.from_numpy(np.zeros((rows, vocabulary), np.int32))
        else:
            self.data = torch.zeros((rows, vocabulary), dtype=torch.int32, device=device)

    def reset(self, row: int, prompt: Sequence[int] | NDArray[Any]) -> None:
        """Clears the row and marks the prompt's tokens, which only the repetition penalty heeds."""
        require_indices("counts row", [row], self.rows)
        at = upload(self._indices(np.array([row]), np.asarray(prompt, np.int64)), self.device)
        self.data[row].zero_()
        self.data.view(-1).index_fill_(0, at, IN_PROMPT)

    def add(self, rows: NDArray[Any], tokens: NDArray[Any]) -> None:
        at = self._indices(rows, tokens)
        if self.device == HOST:
            np.add.at(self.data.numpy().ravel(), at, np.int32(1))
        else:
            self.data.view(-1).index_add_(0, upload(at, self.device), self.data.new_ones(len(at)))

    def _indices(self, rows: NDArray[Any], tokens: NDArray[Any]) -> NDArray[np.intp]:
        try:
            return np.ravel_multi_index((rows, tokens), (self.rows, self.vocabulary))
        except ValueError:  # NumPy's message names neither the value nor the limit.
            require_indices("counts row", rows.tolist(), self.rows)
            require_indices("token", tokens.tolist(), self.vocabulary)
            raise


class SamplingMetadata(NamedTuple):
    params: NDArray[np.void]
    """A `PARAMS` record for each token to sample. The kernels write its private fields."""
    constraints: Mapping[int, Constraints]
    """By sample index, for the samples that have any."""
    counts: TokenCounts


class FlatSampling:
    """Checked and encoded metadata. cpu/csrc/api.h describes the constraints and the results."""

    def __init__(self, logits: torch.Tensor, metadata: SamplingMetadata) -> None:
        (rows, vocabulary), (params, constraints, counts) = logits.shape, metadata
        require_tensor("logits", logits, counts.device, rows, counts.vocabulary)
        require(params.dtype == PARAMS and params.ndim == 1, "params is not a row of PARAMS")
        self.params = np.ascontiguousarray(params).view(np.int32).reshape(-1, PARAMS.itemsize // 4)
        _ranges(rows, counts.rows, vocabulary).check(indices := self.params[:, :4].T.copy())
        top = indices[3]
        self._top_counts = {index: int(top[index]) for index in (top >= 0).nonzero()[0].tolist()}
        self.result_words = 3 + 2 * max(self._top_counts.values(), default=0)

        require_indices("constrained sample", constraints, len(params))
        offsets = self.params.view(np.int64)[:, -1]
        offsets.fill(0)
        self.constraints = bytearray(8)  # Samples without constraints share this empty record.
        for index, each in constraints.items():
            offsets[index] = len(self.constraints)
            self.constraints += _encode(each, vocabulary)

    def output(self, results: NDArray[np.int32]) -> SamplerOutput:
        tokens, logprobs = results[:, 0].tolist(), {}
        for index, count in self._top_counts.items():
            if tokens[index] >= 0:
                words = results[index, : 3 + 2 * count]
                integers, floats = words.tolist(), words.view(np.float32).tolist()
                listed = zip(integers[3::2], floats[4::2], strict=True)
                top = tuple(each for each in listed if each[1] > -math.inf)  # Not filtered out.
                logprobs[index] = Logprobs(floats[2], top, integers[1])
        return SamplerOutput(tokens, logprobs)


def uniforms(
    seeds: NDArray[np.uint64], choices: NDArray[np.uint64], positions: NDArray[np.uint64]
) -> NDArray[np.float64]:
    """A number in [0, 1) for each triple: the top 53 bits of its 8-byte BLAKE2b hash."""
    keys = np.array((seeds, choices, positions), "<u8").reshape(3, -1)
    if (library := installed_library()) is None:
        digests = (hashlib.blake2b(key.tobytes(), digest_size=8).digest() for key in keys.T)
        return np.array([(int.from_bytes(each, "little") >> 11) / 2**53 for each in digests])
    out = np.empty(keys.shape[1])
    library.kvk_uniforms(pointer(keys), pointer(out), len(out))
    return out


@functools.cache
def _ranges(rows: int, counts_rows: int, vocabulary: int) -> Ranges:
    return Ranges(
        row=range(rows),
        counts_row=range(-1, counts_rows),
        given_token=range(-1, vocabulary),
        top_logprobs=range(-1, vocabulary + 1),
    )


def _encode(constraints: Constraints, vocabulary: int) -> bytes:
    bias, allowed, draft = constraints
    tokens, drafted, mask = {*bias, *draft}, Counter(draft), allowed or b""
    require_indices("biased or drafted token", tokens, vocabulary)
    if allowed is not None and 8 * len(mask) < vocabulary:
        raise ValueError(f"allowed has {8 * len(mask)} bits for {vocabulary} tokens")
    entries = (struct.pack("iid", t, drafted.get(t, 0), bias.get(t, 0)) for t in tokens)
    header = struct.pack("ii", len(tokens), allowed is not None)
    return b"".join((header, *entries, mask, bytes(-len(mask) % 8)))
