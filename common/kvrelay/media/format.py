"""How a family cuts a picture into patches, and how it writes a picture into a prompt."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.limits import BadMediaError
from kvrelay.runtime.errors import StartupError

FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3_vl"),
    **{name: name for name in ("gemma3", "gemma4", "glm5_next")},
}
"""Each `model_type` that takes images, and its file in `formats/` and in `vision/towers/`."""
TEXT_ONLY = "to serve only text, give workers --max-image-tokens 0 and gateways --max-media 0"
LOW_DETAIL_PIXELS = 512 * 512  # As at OpenAI.


class Grid(NamedTuple):
    """The tokens of one tile: a whole picture, a part of one, or a video's frame or pair of frames.

    A tower encodes each tile on its own, and its tokens are adjacent in the prompt.
    """

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Tile(NamedTuple):
    grid: Grid
    patches: NDArray[np.uint8]
    """A row of pixels for each patch. The patches that make one token are adjacent."""


class MediaFormat(ABC):
    """A budget is the family's own measure of resolution, such as tiles along the longer side."""

    processor_class: ClassVar[str]
    markers: Mapping[str, str]
    """What the chat template writes for an "image" and, if the family takes one, a "video"."""
    placeholders: Sequence[str]
    """The tokens whose place an embedding takes."""
    channels_last = False
    """Whether a patch lists each pixel's colours together, and not one colour after another."""
    frames_per_tile = 1
    frames_per_second = 1.0
    frame_tokens = 768
    """The most for one tile of a video."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers

        self.config = checkpoint.whole_config()
        fields = checkpoint.image_processor_config() or {}
        self.processor: Any = getattr(transformers, self.processor_class).from_dict(fields)

    @property
    @abstractmethod
    def token_side(self) -> int:
        """How many pixels wide the square is that makes one token."""

    @abstractmethod
    def budgets(self, most_tokens: int) -> Iterable[int]:
        """Those to try for a picture, from the largest."""

    @abstractmethod
    def grids(self, height: int, width: int, budget: int) -> list[Grid]:
        """Those of the tiles that `cut` would give for a picture of this size."""

    @abstractmethod
    def cut(self, picture: Image, budget: int) -> list[Tile]: ...

    @abstractmethod
    def picture_text(self, height: int, width: int, budget: int) -> str:
        """What takes the place of its marker. It has one placeholder for each tile."""

    def video_text(self, times: Sequence[float], seconds: float) -> str:
        """The same for a video. The number of frames is a multiple of `frames_per_tile`."""
        raise NotImplementedError

    def join_frames(self, frames: Sequence[Tile]) -> Tile:
        return frames[0]

    @property
    def low_detail_tokens(self) -> int:
        return LOW_DETAIL_PIXELS // self.token_side**2

    def largest_tile(self, most_tokens: int) -> int:
        """The most tokens in any one tile."""
        return max(next(iter(self.budgets(most_tokens))), 1)

    def fit(self, height: int, width: int, most_tokens: int) -> tuple[int, list[Grid]]:
        """The largest budget within `most_tokens`, or else the smallest, and its grids."""
        try:
            for budget in self.budgets(most_tokens):
                grids = self.grids(height, width, budget)
                if sum(grid.tokens for grid in grids) <= most_tokens:
                    break
        except (ValueError, ZeroDivisionError) as error:
            raise BadMediaError(
                f"has {width} x {height} pixels, which the model cannot take: {error}"
            ) from error
        return budget, grids

    def process(self, picture: Image, **options: Any) -> Any:
        """Runs transformers' processor, but leaves the pixels as bytes: see `levels`."""
        return self.processor([picture], do_rescale=False, do_normalize=False, **options)

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        """The tower's input for each colour and byte, as [3, 256]."""
        processor, levels = self.processor, np.tile(np.arange(256, dtype=np.float32), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        return np.ascontiguousarray(levels[:, 0])


def takes_images(checkpoint: Checkpoint) -> bool:
    """Whether it is of a family that does, and has an image processor."""
    has_tower = checkpoint.config["model_type"] in FAMILIES and checkpoint.config.get(
        "vision_config"
    )
    return bool(has_tower and checkpoint.image_processor_config())


def format_of(checkpoint: Checkpoint) -> MediaFormat | None:
    if not takes_images(checkpoint):
        return None
    family = FAMILIES[checkpoint.config["model_type"]]
    try:
        found: MediaFormat = importlib.import_module(f"kvrelay.media.formats.{family}").Format(
            checkpoint
        )
    except (ValueError, TypeError, LookupError) as error:
        raise StartupError(
            f"the image processor in {checkpoint.folder} is not valid ({error}); {TEXT_ONLY}"
        ) from error
    return found


def square_tile(pixels: NDArray[Any], patch: int, merge: int) -> Tile:
    """From [colour, y, x]. Each token is made of `merge` by `merge` patches."""
    side = pixels.shape[1] // patch // merge
    used = pixels[:, : side * merge * patch, : side * merge * patch].astype(np.uint8)
    split = used.reshape(3, side, merge, patch, side, merge, patch).transpose(1, 4, 2, 5, 0, 3, 6)
    return Tile(Grid(side, side), split.reshape(-1, 3 * patch * patch))


def minutes_and_seconds(time: float) -> str:
    return f"{int(time // 60):02}:{int(time % 60):02}"
