"""The images and videos of a prompt, and how far they let the prompt be computed."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Embeddings: TypeAlias = Any
"""An array with a row for each token. The scheduler only slices it."""


class PlacedTile(NamedTuple):
    """Adjacent placeholder tokens of a prompt, which stand for a grid, row after row."""

    start: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Medium(NamedTuple):
    key: bytes
    tiles: Sequence[PlacedTile]
    bidirectional: bool = False
    """A tile's tokens see its later ones, so a chunk may begin inside a tile but not end there."""

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)


class PromptMedia:
    """Holds each tile's embeddings from their arrival until the prompt is computed past it."""

    def __init__(self, media: Sequence[Medium]) -> None:
        self._media = media
        self._bidirectional = any(each.bidirectional for each in media)
        self._ahead: dict[PlacedTile, Embeddings | None] = dict.fromkeys(
            tile for each in media for tile in each.tiles
        )

    def needed(self) -> list[int]:
        """The indices of the media that the prompt has not been computed past."""
        return [index for index, each in enumerate(self._media) if each.tiles[-1] in self._ahead]

    def receive(self, index: int, embeddings: Embeddings) -> None:
        first = 0
        for tile in self._media[index].tiles:
            own = embeddings[first : (first := first + tile.tokens)]
            if tile in self._ahead:
                self._ahead[tile] = own

    def advance(self, position: int) -> None:
        for tile in list(itertools.takewhile(lambda each: each.end <= position, self._ahead)):
            del self._ahead[tile]

    def computable(self, length: int) -> int:
        """The start of the first tile that lacks its embeddings, or else the prompt's length."""
        return next((tile.start for tile, own in self._ahead.items() if own is None), length)

    def shortest_chunk(self, start: int) -> int:
        """How many tokens a chunk from this position must have."""
        tile = (
            next((t for t in self._ahead if t.end > start), None) if self._bidirectional else None
        )
        return tile.end - start if tile and tile.start <= start else 1

    def chunk_end(self, wanted: int) -> int:
        """Moves a chunk's end back out of a tile that it may not cut."""
        cut = (tile.start for tile in self._ahead if tile.start < wanted < tile.end)
        return next(cut, wanted) if self._bidirectional else wanted

    def between(self, start: int, end: int) -> list[tuple[PlacedTile, Embeddings]]:
        """The tiles that a chunk has any tokens of."""
        begun = itertools.takewhile(lambda each: each[0].start < end, self._ahead.items())
        return [each for each in begun if each[0].end > start]
