"""Maps each of one rank's weights to slices of the checkpoint's tensors, without reading them."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from kvrelay.distributed.rank import Rank
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.stages import Stage
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Part, split_rows
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.runtime.errors import StartupError
from kvrelay.vision.tower import Tower


class WeightMap:
    def __init__(
        self, model: Decoder | Tower, rank: Rank, stored: Weights, stage: Stage | None = None
    ) -> None:
        """Without a stage, it is of all the model's layers."""
        self.model, self.rank, self.stored = model, rank, stored
        self.matrices: dict[Linear, list[TensorSlice]] = {}
        """The large embeddings and LM head come first, to be converted while memory is free."""
        self.floats: dict[Linear | NormWeights | FloatTensor, list[TensorSlice]] = {}
        """A linear's biases; a norm's weight and its bias, if it has them; or a plain tensor."""
        if isinstance(model, Decoder):
            self._add_tables(model)
            if stage:
                self._drop_unused_tables(model, stage)
        for spec, prefix in (stage or model).weights.items():
            if isinstance(spec, Linear):
                self._add_linear(spec, prefix)
            elif isinstance(spec, NormWeights):
                weight = _whole(self._name(f"{prefix}{spec.module}{spec.suffix}"), spec.width)
                self.floats[spec] = [weight] * bool(spec.module) + [_bias_of(weight)] * spec.bias
            else:
                whole = _whole(self._name(prefix + spec.name), *spec.shape)
                self.floats[spec] = [whole._replace(indices=spec.indices)]

    def _add_tables(self, decoder: Decoder) -> None:
        embeddings, head = decoder.embeddings, decoder.head
        for table in (embeddings, head):
            self._add_linear(table, "")
        if decoder.tied and self.matrices[head][0].name not in self.stored:
            del self.matrices[head]
        elif decoder.tied and self.matrices[embeddings][0].name not in self.stored:
            self.matrices[embeddings] = self.matrices.pop(head)

    def _drop_unused_tables(self, decoder: Decoder, stage: Stage) -> None:
        embeds_too = decoder.drafter or decoder.head not in self.matrices
        if stage.blocks.start and not (stage.is_last and embeds_too):
            del self.matrices[decoder.embeddings]
        if not stage.is_last:
            self.matrices.pop(decoder.head, None)

    def _name(self, usual: str) -> str:
        others = (usual.replace(*pair) for pair in self.model.other_names.items())
        return next((name for name in (usual, *others) if name in self.stored), usual)

    def _add_linear(self, linear: Linear, prefix: str) -> None:
        stacked, count = linear.stacked, len(linear.projections)
        experts = self.rank.expert_group.share(linear.experts) if stacked else range(1)
        if stacked and linear.experts < (groups := self.rank.expert_groups):
            raise StartupError(
                f"--expert-parallel is {groups}, above the model's {linear.experts} experts"
            )
        if stacked and (whole := self._name(prefix + stacked.name)) in self.stored:
            each = self._slices(linear, [whole], stacked.interleaved)
            form: dict[str, Any] = {"transposed": stacked.transposed, "experts": linear.experts}
            if stacked.transposed is None:
                form["transposed"] = not self._fits(each[0]._replace(experts=linear.experts))
            slices = [s._replace(expert=n, **form) for n in experts for s in each]
        else:
            modules = linear.modules[experts.start * count : experts.stop * count]
            names = [self._name(f"{prefix}{module}{linear.suffix}") for module in modules]
            by_expert = (names[at : at + count] for at in range(0, len(names), count))
            slices = [each for own in by_expert for each in self._slices(linear, own)]
        self.matrices[linear] = slices
        if linear.bias:
            self.floats[linear] = list(map(_bias_of, slices))

    def _fits(self, wanted: TensorSlice) -> bool:
        try:
            self.stored.check(wanted)
        except StartupError:
            return False
        return True

    def _slices(
        self, linear: Linear, names: Sequence[str], interleaved: bool = False
    ) -> list[TensorSlice]:
        """The rank's slice of each projection. `names` has a tensor for each, or one for all."""
        sizes, slices = [part.outputs for part in linear.projections], []
        wholes = split_rows(*sizes) if len(names) == 1 else [Part(n, range(n)) for n in sizes]
        if interleaved:
            wholes = [
                Part(sum(sizes), range(at, sum(sizes), len(sizes))) for at in range(len(sizes))
            ]
        rank = self.rank.in_expert_group if linear.stacked else self.rank
        for part, whole, name in zip(linear.projections, wholes, cycle(names)):
            stored_rows, rows = part.part_of or whole
            own = part.rows_of(rank) if part.rows_of else rank.share(part.outputs)
            if not own:
                raise StartupError(
                    f"--tensor-parallel is {self.rank.of}, which leaves a rank no part of {name}"
                )
            shape = stored_rows, *(linear.kernel or [linear.inputs])
            slices.append(TensorSlice(name, shape, rows[own.start : own.stop], linear.transposed))
        return slices


def _whole(name: str, *shape: int) -> TensorSlice:
    return TensorSlice(name, shape, range(shape[0] if shape else 1))


def _bias_of(weight: TensorSlice) -> TensorSlice:
    module, _, tensor = weight.name.rpartition(".")
    name = f"{module}.bias" if tensor == "weight" else f"{weight.name}_bias"
    return weight._replace(name=name, shape=weight.shape[:1], transposed=False)
