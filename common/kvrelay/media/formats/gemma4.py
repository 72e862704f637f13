"""Gemma 4: a picture keeps its shape, and is scaled to fill one of a few budgets of tokens."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import Grid, MediaFormat, Tile, minutes_and_seconds

BUDGETS = 1120, 560, 280, 140, 70
_PICTURE = "<|image><|image|><image|>"


class Format(MediaFormat):
    processor_class = "Gemma4ImageProcessorPil"
    placeholders = ("<|image|>",)
    channels_last = True
    frame_tokens = BUDGETS[-1]

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.markers = {"image": "<|image|>", "video": "<|video|>"}

    @property
    def token_side(self) -> int:
        return int(self.processor.patch_size * self.processor.pooling_kernel_size)

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        return 2 * (super().levels - np.float32(0.5))

    def budgets(self, most_tokens: int) -> Iterable[int]:
        most = min(most_tokens, self.processor.max_soft_tokens)
        return [each for each in BUDGETS if each <= most] or BUDGETS[-1:]

    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        patch, merge = self.processor.patch_size, self.processor.pooling_kernel_size
        size = get_aspect_ratio_preserving_size(height, width, patch, budget * merge**2, merge)
        return [Grid(*(pixels // self.token_side for pixels in size))]

    def cut(self, picture: Image, budget: int) -> list[Tile]:
        [patches] = self.process(picture, max_soft_tokens=budget)["pixel_values"]
        [grid], merge = (
            self.grids(picture.height, picture.width, budget),
            self.processor.pooling_kernel_size,
        )
        by_row = patches[: grid.tokens * merge**2].reshape(
            grid.rows, merge, grid.columns, merge, -1
        )
        return [Tile(grid, by_row.swapaxes(1, 2).reshape(-1, patches.shape[1]).astype(np.uint8))]

    def picture_text(self, height: int, width: int, budget: int) -> str:
        return _PICTURE

    def video_text(self, times: Sequence[float], seconds: float) -> str:
        return " ".join(f"{minutes_and_seconds(time)} {_PICTURE}" for time in times)
