"""Idefics 3 and SmolVLM: a picture becomes square tiles, and then one more that shows all of it."""

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta

from num2words import num2words
from PIL.Image import Image

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import Grid, MediaFormat, Tile, minutes_and_seconds, square_tile

_EDGE, _IMAGE = "<fake_token_around_image>", "<image>"
_OVERVIEW = f"{_EDGE}<global-img>{_IMAGE}{_EDGE}"


class Format(MediaFormat):
    """A budget is the length of the picture's longer side, in pixels."""

    processor_class = "Idefics3ImageProcessorPil"
    placeholders = (_IMAGE,)
    frame_tokens = 1  # A frame is never split.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._tile_pixels: int = self.processor.max_image_size["longest_edge"]
        if self._tile_pixels != (trained := self.config.vision_config.image_size):
            raise ValueError(f"max_image_size is {self._tile_pixels}, but the tower's is {trained}")
        self._grid = Grid(*[self._tile_pixels // self.token_side] * 2)
        videos = {"video": "<video>"} if self.config.model_type == "smolvlm" else {}
        self.markers = {"image": _IMAGE} | videos

    @property
    def token_side(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.scale_factor)

    def budgets(self, most_tokens: int) -> Iterable[int]:
        longest, tile = self.processor.size["longest_edge"], self._tile_pixels
        return [longest, *range((math.ceil(longest / tile) - 1) * tile, 0, -tile)]

    def largest_tile(self, most_tokens: int) -> int:
        return self._grid.tokens

    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        return [self._grid] * (math.prod(self._splits(height, width, budget)) + 1)

    def cut(self, picture: Image, budget: int) -> list[Tile]:
        [tiles] = self.process(picture, size={"longest_edge": budget}, do_pad=False)["pixel_values"]
        sizes = self.config.vision_config.patch_size, self.config.scale_factor
        return [square_tile(pixels, *sizes) for pixels in tiles]

    def picture_text(self, height: int, width: int, budget: int) -> str:
        rows, columns = (range(1, count + 1) for count in self._splits(height, width, budget))
        lines = ("".join(f"{_EDGE}<row_{r}_col_{c}>{_IMAGE}" for c in columns) for r in rows)
        return "\n".join([*lines, "", _OVERVIEW]) if rows else _OVERVIEW

    def video_text(self, times: Sequence[float], seconds: float) -> str:
        """The model was trained on exactly these words."""
        count, length = num2words(len(times)), timedelta(seconds=int(seconds))
        frames = (f"\nFrame from {minutes_and_seconds(time)}:{_OVERVIEW}" for time in times)
        opening = f"You are provided the following series of {count} frames from a {length}"
        return f"{opening} [H:MM:SS] video.\n{''.join(frames)}\n\n"

    def _splits(self, height: int, width: int, budget: int) -> tuple[int, int]:
        """How many rows and columns of tiles come before the overview."""
        size = {"size": {"longest_edge": budget}}
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, size)
        return rows, columns
