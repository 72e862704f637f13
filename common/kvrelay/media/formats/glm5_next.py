"""GLM's hybrid: as Qwen3-VL, but a picture is padded to whole tokens and not stretched."""

from collections.abc import Sequence
from typing import Any

from transformers.models.glm5_next.image_processing_pil_glm5_next import smart_resize

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import Grid
from kvrelay.media.formats import qwen3_vl

_PICTURE = "<|begin_of_image|><|image|><|end_of_image|>"
_OPENER, _CLOSER = "<|begin_of_video|>", "<|end_of_video|>"


class Format(qwen3_vl.Format):
    processor_class = "Glm5NextImageProcessorPil"
    placeholders = ("<|image|>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.markers = {"image": _PICTURE, "video": f"{_OPENER}<|video|>{_CLOSER}"}

    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        side, frames, tokens = self.token_side, self.frames_per_tile, self._options(budget).values()
        height, width = smart_resize(frames, height, width, frames, side, *tokens)
        return [Grid(height // side, width // side)]

    def video_text(self, times: Sequence[float], seconds: float) -> str:
        tiles = (f"{_PICTURE}{time:.1f} seconds" for time in times[:: self.frames_per_tile])
        return _OPENER + "".join(tiles) + _CLOSER

    def _own_most_tokens(self) -> int:
        return int(self.processor.max_image_tokens)

    def _options(self, budget: int) -> dict[str, Any]:
        least = min(self.processor.min_image_tokens, budget)
        return {"min_image_tokens": least, "max_image_tokens": budget}
