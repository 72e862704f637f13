"""Maps each of one rank's weights to slices of the checkpoint's tensors, without reading them."""

from kvrelay.distributed.rank import Rank
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, split_rows
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.runtime.errors import StartupError


class WeightMap:
    def __init__(self, decoder: Decoder, rank: Rank, stored: Weights) -> None:
        self.decoder, self.rank, self.stored = decoder, rank, stored
        self.matrices: dict[Linear, list[TensorSlice]] = {}
        """The large embeddings and LM head come first, to be converted while memory is free."""
        self.floats: dict[Linear | NormWeights | FloatTensor, list[TensorSlice]] = {}
        """A linear's biases; a norm's weight, and perhaps its bias; or a plain tensor."""
        embeddings, head = decoder.embeddings, decoder.head
        for table in (embeddings, head):
            self._add_linear(table, "")
        if decoder.tied and self.matrices[head][0].name not in stored:
            del self.matrices[head]
        elif decoder.tied and self.matrices[embeddings][0].name not in stored:
            self.matrices[embeddings] = self.matrices.pop(head)
        for spec, prefix in decoder.weights.items():
            if isinstance(spec, Linear):
                self._add_linear(spec, prefix)
            elif isinstance(spec, NormWeights):
                weight = _whole(f"{prefix}{spec.module}.weight", spec.width)
                self.floats[spec] = [weight, _bias_of(weight)] if spec.bias else [weight]
            else:
                self.floats[spec] = [_whole(prefix + spec.name, *spec.shape)]

    def _add_linear(self, linear: Linear, prefix: str) -> None:
        parts, slices = linear.projections, []
        is_stacked = bool(linear.stacked) and prefix + linear.stacked in self.stored
        names = [f"{prefix}{module}.weight" for module in linear.modules]
        names = [prefix + linear.stacked] if is_stacked else names
        # A tensor holds one projection, or all of an expert's, or those of all experts.
        every = list(parts) * linear.experts
        together = len(every) // len(names)
        of_tensor = split_rows(*(part.outputs for part in every[:together]))
        for index, part in enumerate(every):
            whole = of_tensor[index % together] if together > 1 else split_rows(part.outputs)[0]
            stored_rows, rows = part.part_of or whole
            own = part.rows_of(self.rank) if part.rows_of else self.rank.share(part.outputs)
            name, shape = names[index // together], (stored_rows, linear.inputs)
            if not own:
                raise StartupError(
                    f"--tensor-parallel is {self.rank.of}, which leaves a rank no part of {name}"
                )
            rows, experts = rows[own.start : own.stop], linear.experts * is_stacked
            slices.append(TensorSlice(name, shape, rows, linear.transposed, experts))
        self.matrices[linear] = slices
        if linear.bias:
            self.floats[linear] = list(map(_bias_of, slices))


def _whole(name: str, *shape: int) -> TensorSlice:
    return TensorSlice(name, shape, range(shape[0]))


def _bias_of(weight: TensorSlice) -> TensorSlice:
    return TensorSlice(weight.name.removesuffix("weight") + "bias", weight.shape[:1], weight.rows)
