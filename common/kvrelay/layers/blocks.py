"""How a block's layers are put between their norms, and under which names they are stored."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvrelay.layers.layer import Connection, Layer, ResidualLayer
from kvrelay.layers.weights import FloatTensor, NormWeights, WeightSpec

INPUT_NORMS = ("input_layernorm", "post_attention_layernorm")


class Block(NamedTuple):
    module: str
    residuals: list[ResidualLayer]

    @property
    def weights(self) -> dict[WeightSpec, str]:
        """Each one, and the prefix of its name."""
        return {each: f"{self.module}." for residual in self.residuals for each in residual.weights}


def residuals_of(blocks: Sequence[Block]) -> list[ResidualLayer]:
    return [each for block in blocks for each in block.residuals]


class BlockForm(NamedTuple):
    norm: NormWeights
    """All norms are of this kind."""
    input_norms: Sequence[str] = INPUT_NORMS
    """A name for each layer of a block. An empty one stands for no norm."""
    output_norms: Sequence[str] = ()
    residual_scale: float = 1
    block_scale: str = ""
    """The name of a number by which each block's result is multiplied."""
    connection: Callable[[int], Connection] | None = None
    """Is given a layer's place in its block."""

    def blocks(self, layers: Mapping[str, Sequence[Layer]]) -> list[Block]:
        """From the layers of each module."""
        return [
            Block(module, [self._around(own, index) for index in range(len(own))])
            for module, own in layers.items()
        ]

    def _around(self, layers: Sequence[Layer], index: int) -> ResidualLayer:
        names = (each[index] if each else "" for each in (self.input_norms, self.output_norms))
        before, after = (self.norm.named(name) if name else None for name in names)
        rescales = self.block_scale and index == len(layers) - 1
        rescale = FloatTensor(self.block_scale, (1,)) if rescales else None
        connection = self.connection(index) if self.connection else None
        return ResidualLayer(layers[index], before, after, self.residual_scale, rescale, connection)
