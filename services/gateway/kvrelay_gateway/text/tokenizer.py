"""The model's tokenizer."""

import functools
from array import array
from collections.abc import Callable, Sequence

import tokenizers

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay.text.token_bytes import TokenBytes
from kvrelay.text.tokenizer_files import load_tokenizer
from kvrelay_gateway.text.pieces import encode_in_pieces


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.loaded = load_tokenizer(checkpoint)
        self.backend: tokenizers.Tokenizer = self.loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.eos_ids = _eos_ids(checkpoint, self.loaded.eos_token_id)
        self._bytes = TokenBytes(self.backend)
        self.bytes_of: Callable[[int], bytes] = self._bytes.__getitem__

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Inside `stopping_after`, it may give only the first or last tokens of a long text."""
        before, after = special_tokens_around(self.backend) if add_special_tokens else ([], [])
        return [*before, *encode_in_pieces(self._encode_piece, text), *after]

    def decode(self, ids: Sequence[int]) -> str:
        return self._bytes.text_of(ids)

    def _encode_piece(self, text: str) -> "array[int]":
        return array("I", encode_at_once(self.backend, text))


def encode_at_once(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=False)
    return list(encoding.ids)


@functools.lru_cache(maxsize=4)
def special_tokens_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that `add_special_tokens` puts before and after a text's own."""
    encoding = backend.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _eos_ids(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    configured = checkpoint.generation_config().get("eos_token_id")
    ids = [tokenizer_eos, *(configured if isinstance(configured, list) else [configured])]
    if not all(id_ is None or (isinstance(id_, int) and id_ >= 0) for id_ in ids):
        raise StartupError(f"eos_token_id is {configured!r}, not a token id or a list of them")
    return frozenset(id_ for id_ in ids if id_ is not None)
