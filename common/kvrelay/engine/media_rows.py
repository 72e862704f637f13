"""Works out which of a step's rows belong to images, and where M-RoPE puts every token.

With M-RoPE, a tile's token has three coordinates: the tile's own position, and that plus its row
and its column. The tile takes up only as many positions as its longer side, so later text moves up.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.layers.media import MEDIA_FIELDS, MediaSpec
from kvrelay.scheduler.media import Medium, PlacedTile
from kvrelay.scheduler.output import Chunk

NO_MEDIA = np.zeros((MEDIA_FIELDS, 0), np.int32), np.zeros((1, 0), np.int32)


def positions_saved(media: Sequence[Medium], before: int) -> int:
    """By how much the tiles that end before a position move it up."""
    return sum(_saved(tile) for each in media for tile in each.tiles if tile.end <= before)


def place_media(
    spec: MediaSpec, chunks: Sequence[Chunk], rows: NDArray[np.int32], first_spare_rotation: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns what `MediaInputs.load` takes, with the embeddings' bits as integers.

    `rows` is as `Batch.take` has them, and ends with the chunks'. Its rotations are those for text
    after all of a prompt's media. This corrects them, and any stand-in tokens, in place.
    """
    tokens, _, rotations, *_ = rows
    end, fields, embeddings = len(tokens) - sum(len(chunk.tokens) for chunk in chunks), [], []
    for chunk in chunks:
        first, end, media = end, end + len(chunk.tokens), chunk.request.media
        if spec.rope_sections:
            rotations[first:end] += positions_saved(
                media, len(chunk.request.prompt)
            ) - positions_saved(media, chunk.start)
        for tile, own in chunk.tiles:
            at = first + tile.start - chunk.start  # Its first token's row, perhaps before `first`.
            inner = np.arange(max(first - at, 0), min(end - at, tile.tokens))
            origin = np.full_like(inner, tile.start - positions_saved(media, tile.start))
            row, column = np.divmod(inner, tile.columns)
            fields.append(
                [at + inner, tile.tokens - 1 - inner, origin, origin + row, origin + column]
            )
            embeddings.append(own[inner[0] : inner[-1] + 1])
            if spec.stand_in is not None:
                tokens[at + inner] = spec.stand_in
            if spec.rope_sections:
                rotations[at + inner] = first_spare_rotation + at + inner
                rotations[at + tile.tokens : end] -= _saved(tile)
    if not fields:
        return NO_MEDIA
    bits = np.concatenate(embeddings).view(np.int32).reshape(1, -1)
    return np.concatenate(fields, axis=1, dtype=np.int32), bits


def _saved(tile: PlacedTile) -> int:
    return tile.tokens - max(tile.rows, tile.columns)
