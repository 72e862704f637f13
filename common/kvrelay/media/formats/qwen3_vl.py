"""Qwen3-VL and Qwen 3.5: a picture keeps its shape, and a video's frames are taken in pairs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import Grid, MediaFormat, Tile

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"


class Format(MediaFormat):
    """A budget is a number of tokens."""

    processor_class = "Qwen2VLImageProcessorPil"
    placeholders: Sequence[str] = _IMAGE, _VIDEO
    frames_per_second = 2.0

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.frames_per_tile = self.processor.temporal_patch_size
        self.markers = {
            kind: f"<|vision_start|>{token}<|vision_end|>"
            for kind, token in (("image", _IMAGE), ("video", _VIDEO))
        }

    @property
    def token_side(self) -> int:
        return int(self.processor.patch_size * self.processor.merge_size)

    def budgets(self, most_tokens: int) -> Iterable[int]:
        """A side is rounded to whole tokens, so a long, thin picture may exceed the first."""
        budget = min(most_tokens, self._own_most_tokens())
        while budget:
            yield budget
            budget = budget * 7 // 8

    def largest_tile(self, most_tokens: int) -> int:
        return most_tokens

    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        side, size = self.token_side, self._options(budget)["size"]
        height, width = smart_resize(
            height, width, side, size["shortest_edge"], size["longest_edge"]
        )
        return [Grid(height // side, width // side)]

    def cut(self, picture: Image, budget: int) -> list[Tile]:
        processed = self.process(picture, **self._options(budget))
        _, rows, columns = map(int, processed["image_grid_thw"][0] // self.processor.merge_size)
        return [Tile(Grid(rows, columns), processed["pixel_values"].astype(np.uint8))]

    def join_frames(self, frames: Sequence[Tile]) -> Tile:
        """A patch is [colour, frame, pixel], and a picture's repeats its one frame."""
        grid, first = frames[0]
        each = [tile.patches.reshape(len(first), 3, len(frames), -1)[:, :, 0] for tile in frames]
        return Tile(grid, np.stack(each, axis=2).reshape(first.shape))

    def picture_text(self, height: int, width: int, budget: int) -> str:
        return self.markers["image"]

    def video_text(self, times: Sequence[float], seconds: float) -> str:
        count = self.frames_per_tile
        middles = (
            (a + b) / 2 for a, b in zip(times[::count], times[count - 1 :: count], strict=True)
        )
        return "".join(f"<{time:.1f} seconds>{self.markers['video']}" for time in middles)

    def _own_most_tokens(self) -> int:
        return max(int(self.processor.size["longest_edge"]) // self.token_side**2, 1)

    def _options(self, budget: int) -> dict[str, Any]:
        """Despite their names, these two are areas."""
        most = budget * self.token_side**2
        return {
            "size": {
                "shortest_edge": min(self.processor.size["shortest_edge"], most),
                "longest_edge": most,
            }
        }
