"""Gemma 3: every picture is scaled to one square tile."""

import math
from collections.abc import Iterable

from PIL.Image import Image

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import Grid, MediaFormat, Tile, square_tile


class Format(MediaFormat):
    """A budget is a number of tokens, and there is only one."""

    processor_class = "Gemma3ImageProcessorPil"
    placeholders = ("<image_soft_token>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.markers = {"image": "<start_of_image>"}
        self._side = math.isqrt(self.config.mm_tokens_per_image)

    @property
    def token_side(self) -> int:
        return int(self.config.vision_config.image_size // self._side)

    def budgets(self, most_tokens: int) -> Iterable[int]:
        return [self._side**2]

    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        return [Grid(self._side, self._side)]

    def cut(self, picture: Image, budget: int) -> list[Tile]:
        [pixels] = self.process(picture, do_pan_and_scan=False)["pixel_values"]
        patch = self.config.vision_config.patch_size
        return [square_tile(pixels, patch, self.token_side // patch)]

    def picture_text(self, height: int, width: int, budget: int) -> str:
        return "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
