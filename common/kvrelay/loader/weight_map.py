"""Maps each of one rank's weights to slices of the checkpoint's tensors, without reading them."""

from kvrelay.distributed.rank import Rank
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights
from kvrelay.loader.source import TensorSlice, Weights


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
        parts, per_expert = linear.projections, len(linear.modules) // linear.experts
        fused, slices = per_expert < len(parts), []
        for first_module in range(0, len(linear.modules), per_expert):
            offset = 0
            for index, part in enumerate(parts):
                name = f"{prefix}{linear.modules[first_module + (0 if fused else index)]}.weight"
                stored_rows = sum(each.outputs for each in parts) if fused else part.outputs
                own = part.rows_of(self.rank) if part.rows_of else self.rank.share(part.outputs)
                rows = range(offset + own.start, offset + own.stop)
                shape = stored_rows, linear.inputs
                slices.append(TensorSlice(name, shape, rows, linear.transposed))
                offset += part.outputs * fused
        self.matrices[linear] = slices
        if linear.bias:
            self.floats[linear] = list(map(_bias_of, slices))


def _whole(name: str, *shape: int) -> TensorSlice:
    return TensorSlice(name, shape, range(shape[0]))


def _bias_of(weight: TensorSlice) -> TensorSlice:
    return TensorSlice(weight.name.removesuffix("weight") + "bias", weight.shape[:1], weight.rows)
