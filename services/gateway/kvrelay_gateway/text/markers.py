"""Keeps the chat markers that a template writes apart from those that a message only mentions.

Mentions become placeholders for rendering. Afterwards the template's own markers become secret
aliases, which alone are read as their tokens, and the mentions are put back as plain text.
"""

import itertools
import json
import re
import secrets
from array import array
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tokenizers

from kvrelay_gateway.text.pieces import encode_in_pieces
from kvrelay_gateway.text.tokenizer import encode_at_once

# Markers that some templates write although no token stands for them.
_MARKER_SHAPE = re.compile(r"<\|[^\s<>|'\"]+\|>|\[/?[A-Z_]{4,}\]|<</?SYS>>")
_INDEX_DIGITS = 6

Escape = Callable[[Any], Any]


class Markers:
    def __init__(self, backend: tokenizers.Tokenizer, template: str, known: Iterable[str]) -> None:
        """`template` is any text that shows what the template writes."""
        known = {*known, *_MARKER_SHAPE.findall(template)}
        tokens = {
            id_: token
            for id_, token in backend.get_added_tokens_decoder().items()
            if token.special
            or token.content in known
            or (token.content.startswith(("<", "[")) and token.content in template)
        }
        self.ids = {token.content: id_ for id_, token in tokens.items()}
        markers = {*self.ids, *known}
        # With these hidden too, no marker can form where a template cuts or joins texts.
        openers = {m[0] for m in markers if not (m[0].isalnum() or m[0].isspace())}
        self._indices = {text: f"{n:0{_INDEX_DIGITS}}" for n, text in enumerate(markers | openers)}
        self._any = _any_of(self._indices)
        self._token = _any_of(self.ids)

        described = json.loads(backend.to_str())
        for token in described["added_tokens"]:
            token["special"] |= token["id"] in tokens
        self._plain: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
        self._plain.encode_special_tokens = True
        secret = secrets.token_hex(16)
        self._aliases = {marker: f"<{secret}{id_}>" for marker, id_ in self.ids.items()}
        self._seam = f"<{secret}>"  # Splits the text, and leaves no token.
        self._plain.add_tokens(
            [tokenizers.AddedToken(self._seam, normalized=False)]
            + [_renamed(token, self._aliases[token.content]) for token in tokens.values()]
        )
        self._real = {self._plain.token_to_id(self._aliases[m]): id_ for m, id_ in self.ids.items()}
        self._seam_id = self._plain.token_to_id(self._seam)
        # A marker that is text anyway can differ from the real one only in how it is split.
        self._spellings = [
            m if m in self.ids or m in openers else m[: len(m) // 2] + self._seam + m[len(m) // 2 :]
            for m in self._indices
        ]

    def ids_in(self, texts: Iterable[str]) -> set[int]:
        """Of the markers' tokens that these texts spell."""
        return {self.ids[marker] for marker in self._token.findall(" ".join(texts))}

    @staticmethod
    def new_placeholder() -> str:
        """Returns a random run of digits, which no template filter will change."""
        return str(10**16 + secrets.randbelow(10**16))

    def escaper(self, placeholder: str, spare: Collection[str] = ()) -> Escape:
        """It replaces each marker in a JSON value's strings by a placeholder, unless in `spare`."""
        search, split, indices = self._any.search, self._any.split, self._indices

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                if not search(value):
                    return value
                pieces = split(value)
                pieces[1::2] = [m if m in spare else placeholder + indices[m] for m in pieces[1::2]]
                return "".join(pieces)
            if isinstance(value, dict):
                return {escape(key): escape(each) for key, each in value.items()}
            return list(map(escape, value)) if isinstance(value, list) else value

        return escape

    def encode(self, rendered: str, placeholder: str) -> "array[int]":
        pieces = self._token.split(rendered)
        pieces[1::2] = map(self._aliases.__getitem__, pieces[1::2])
        first, *rest = "".join(pieces).split(placeholder)
        mentions = (self._spellings[int(s[:_INDEX_DIGITS])] + s[_INDEX_DIGITS:] for s in rest)
        return encode_in_pieces(self._encode_piece, first + "".join(mentions))

    def encode_continuation(self, text: str) -> list[int]:
        """As plain text, and without the space that some tokenizers put at the start of one."""
        return encode_in_pieces(self._encode_piece, self._seam + text).tolist()

    def _encode_piece(self, text: str) -> "array[int]":
        ids = encode_at_once(self._plain, text)
        return array("I", [self._real.get(id_, id_) for id_ in ids if id_ != self._seam_id])


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. It is a trie, since a model may have thousands that begin alike."""

    def trie(ends: list[str]) -> str:
        groups = itertools.groupby(filter(None, ends), key=lambda end: end[0])
        branches = [re.escape(first) + trie([end[1:] for end in group]) for first, group in groups]
        branches += [""] * ("" in ends)
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"

    return re.compile(f"({trie(sorted(markers))})")  # With a group, `split` keeps the markers.


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    habits = ("single_word", "lstrip", "rstrip", "normalized")
    return tokenizers.AddedToken(name, **{habit: getattr(token, habit) for habit in habits})
