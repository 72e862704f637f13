"""Describes the model's tokens to llguidance.

llguidance can read a tokenizer.json itself, but then it garbles added tokens that are not ASCII,
takes text that spells a special token for that token, and refuses a tokenizer that has more tokens
than the model.
"""

import re
from typing import Any

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import normalizers, pre_tokenizers

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.token_bytes import TokenBytes

_NOT_TEXT = b"\xff"  # llguidance allows a token with this prefix only where a grammar names it.
# Not all of these are marked as special. The last kind is DeepSeek's, between two wide bars.
_MARKER = re.compile(r"<.*>|\[/?[A-Z_]+\]|\uff5c.*\uff5c", re.DOTALL)


def load_tokenizer(checkpoint: Checkpoint, vocabulary: int) -> LLTokenizer | str:
    """Returns the reason instead if that fails, since only requests with a grammar need it.

    Its EOS is an extra token, beyond the model's vocabulary.
    """
    try:
        text = (checkpoint.folder / "tokenizer.json").read_text("utf-8-sig")
        return _Tokens(tokenizers.Tokenizer.from_str(text), vocabulary).described
    except FileNotFoundError:
        return "grammars need a tokenizer.json, and the model has none"
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        return f"the model's tokenizer.json cannot be read: {error}"


class _Tokens:
    """Has the attributes that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, vocabulary: int) -> None:
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        _add_no_space(backend.normalizer)
        _add_no_space(backend.pre_tokenizer)
        added, bytes_of = backend.get_added_tokens_decoder(), TokenBytes(backend)
        markers = {id_ for id_, t in added.items() if t.special or _MARKER.fullmatch(t.content)}
        self.eos_token_id = max(vocabulary, max(added, default=0) + 1)
        self.tokens = [
            (id_ < vocabulary and id_ not in markers and bytes_of[id_])
            or b"%s<[%d]>" % (_NOT_TEXT, id_)
            for id_ in range(self.eos_token_id + 1)
        ]
        self.described = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that the grammar forces. The tokens must spell exactly that text."""
        ids: list[int] = self._backend.encode(text.decode(), add_special_tokens=False).ids
        known = max(ids, default=0) < len(self.tokens)
        if known and b"".join(self.tokens[id_] for id_ in ids) == text:
            return ids
        # The tokenizer has normalized the text, or has used a marker or a token the model lacks.
        return self.described.greedy_tokenize(text.decode())


def _add_no_space(step: Any) -> None:
    """Stops the tokenizer from adding a leading space, since forced text continues other text."""
    if isinstance(step, normalizers.Sequence | pre_tokenizers.Sequence):
        for inner in step:  # type: ignore[union-attr]  # It has items, but no __iter__.
            _add_no_space(inner)
    elif isinstance(step, normalizers.Prepend):
        step.prepend = ""
    elif isinstance(step, pre_tokenizers.Metaspace):
        step.prepend_scheme = "never"
    elif isinstance(step, pre_tokenizers.ByteLevel):
        step.add_prefix_space = False
