"""The bytes that each token adds to a text. They need not be whole characters."""

import json
import re
from collections.abc import Sequence

import tokenizers

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 upwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class TokenBytes(dict[int, bytes]):
    """Maps token ids to bytes, decoding each token when it is first looked up."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._added = tokenizer.get_added_tokens_decoder()

    def text_of(self, ids: Sequence[int]) -> str:
        if "ByteLevel" in self._steps:  # The library's decoder garbles added tokens such as "café".
            return b"".join(map(self.__getitem__, ids)).decode(errors="replace")
        # Unlike `decode`, the batch form releases the GIL.
        return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = self._decode(token_id)
        return self[token_id]

    def _decode(self, token_id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:  # A model's vocabulary is often padded beyond its tokenizer's.
            return b""
        if "ByteLevel" in self._steps:
            # An added token is plain text, unless it shares its id with a token of the vocabulary.
            if token_id in self._added and self._tokenizer.model.id_to_token(token_id) is None:
                return str(self._added[token_id].content).encode()
            spelt = all(character in _BYTE_OF for character in token)
            return bytes(map(_BYTE_OF.__getitem__, token)) if spelt else token.encode()
        if "ByteFallback" in self._steps and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes([int(token[3:5], 16)])
        # Decoders treat a text's first token specially, so see what a second one adds.
        once, twice = (
            self._tokenizer.decode([token_id] * count, skip_special_tokens=False)
            for count in (1, 2)
        )
        return str(twice[len(once) :]).encode()
