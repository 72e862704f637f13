"""Writes literal text for a grammar, with each marker in it as the model's own token."""

import re
from collections.abc import Iterable, Mapping

from kvrelay_gateway.text.lark import literal

ANY_TEXT = "/(?s:.*)/"


class MarkerRules:
    def __init__(self, token_ids: Mapping[str, int], markers: Iterable[str]) -> None:
        """Only the tokens that occur in `markers` are used."""
        used = " ".join(markers)
        self._tokens = {text: f"<[{id_}]>" for text, id_ in token_ids.items() if text in used}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._any = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def token(self, marker: str) -> str:
        """Empty if the marker is not one token."""
        return self._tokens.get(marker, "")

    def spelt(self, text: str) -> str:
        pieces = filter(None, self._any.split(text))
        return " ".join(self._tokens.get(piece) or literal(piece) for piece in pieces)

    def is_plain(self, text: str) -> bool:
        """Whether it has no marker that is a token."""
        return not self._any.search(text)

    def ending_with(self, closer: str, text: str = ANY_TEXT, *banned: str) -> tuple[str, str]:
        """For a text that lasts until `closer`: a terminal, and the symbols that follow it.

        The lexer never goes back, so the closer's start, up to its first token, is in the terminal.
        """
        start = self._any.split(closer)[0]
        absent = " | ".join(map(literal, (closer.strip(), *banned)))
        terminal = (
            f"(({text}) & ~({ANY_TEXT} ({absent}) {ANY_TEXT})) {literal(start) * bool(start)}"
        )
        return terminal, self.spelt(closer[len(start) :])
