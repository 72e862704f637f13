"""Logprobs in OpenAI's two shapes, and a prompt's in vLLM's."""

import codecs
from collections.abc import Callable, Sequence

import orjson

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_proto.v1.inference_pb2 import TokenLogprob
from kvrelay_proto.v1.worker_pb2 import Token

Namer = Callable[[int], str]
"""Gives a token's id the text by which logprobs list it."""


class TextOffsets:
    """Gives each token of a text the offset of the character that holds its first byte."""

    def __init__(self, start: int = 0, after: bytes = b"") -> None:
        """`after` comes before the text, and may end with the first part of a character."""
        self._length = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(after)

    def add(self, data: bytes) -> int:
        self._length += len(self._decoder.decode(data[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._length - bool(data and not unfinished)
        self._length += len(self._decoder.decode(data[1:]))
        return offset


def encoded(entry: object) -> orjson.Fragment:
    # orjson's bytes keep their spare capacity, of a kilobyte or more.
    return orjson.Fragment(orjson.dumps(entry).decode())


def chat_entry(tokenizer: Tokenizer, name: Namer, token: Token) -> Json:
    def entry(each: TokenLogprob | Token) -> Json:
        data = tokenizer.bytes_of(each.token_id)
        return {"token": name(each.token_id), "logprob": each.logprob, "bytes": list(data)}

    return entry(token) | {"top_logprobs": list(map(entry, token.top_logprobs))}


def completion_top(name: Namer, token: Token, count: int) -> dict[str, float]:
    """The token itself is listed whatever its rank. Of two that read alike, the likelier stays."""
    entries: Sequence[TokenLogprob | Token] = [*token.top_logprobs[:count], token]
    top: dict[str, float] = {}
    for each in entries:
        top.setdefault(name(each.token_id), each.logprob)
    return top


def prompt_entry(name: Namer, token: Token, count: int) -> Json:
    ranked: list[tuple[int, TokenLogprob | Token]] = [(token.rank, token)]
    ranked += enumerate(token.top_logprobs[:count], 1)
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": rank,
            "decoded_token": name(each.token_id),
        }
        for rank, each in ranked
    }


def namer(tokenizer: Tokenizer, by_id: bool) -> Namer:
    return "token_id:{}".format if by_id else lambda id_: _spell(tokenizer.bytes_of(id_))


def _spell(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
