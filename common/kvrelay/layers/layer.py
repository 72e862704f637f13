"""What every layer says about itself, and what it has to work with while its ops are recorded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from kvrelay.cache.specs import CacheSpec
from kvrelay.distributed import pipeline
from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Rank
from kvrelay.layers.rope import Rope, Rotations
from kvrelay.layers.weights import (
    FloatTensor,
    Linear,
    LoadedWeights,
    NormWeights,
    WeightSpec,
    present,
)
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import (
    AddNormed,
    CacheLayer,
    CopyColumns,
    Embed,
    Matmul,
    Op,
    Routes,
    RouteToAll,
    SelectRows,
)

T = TypeVar("T")


class Routing(Protocol):
    """What chooses `top_k` experts for each token."""

    @property
    def top_k(self) -> int: ...


AHEAD = "ahead"  # In `Forward.kept`, if the model has images whose tokens see later ones.
ROUTED = "routed"  # In `Forward.kept`: the experts that each row took, as the bits of int32.
_HIDDEN = "hidden state of the stage before"


class UnsupportedLayerError(Exception):
    """The config asks for something that the kernels lack, so transformers' own code must run."""


class ModelPart:
    """What a part of a model needs: weights, buffers, and its place in the cache."""

    weights: Sequence[WeightSpec]
    floats_per_row: int
    """The size of its buffers, for each row of a step."""
    cache_spec: CacheSpec | None = None
    cache_multiples = 1, 1
    """How many times the pool's KV head count it has, and its head size. See `CacheLayer`."""
    block_multiple = 1
    """The block size must be a multiple of this."""
    state_floats = 0
    """The size of its recurrent state, divided by the pool's KV heads. See `StateLayer`."""
    parts: Sequence["ModelPart"] = ()
    """Those of its parts that have a place in the cache of their own."""
    lane: int | None = None
    """If it shares its one part's place with other layers, which of the lanes there is its own."""


class Layer(ModelPart, ABC):
    """A mixer, such as attention, or a feed-forward."""

    rope: Rope | None = None
    reads_cache_of: "Layer | None" = None
    """An earlier layer whose KV it attends to, and which so must be in its pipeline stage."""
    routers: Sequence[Routing] = ()
    """Those that choose among its experts."""

    @abstractmethod
    def ops(self, forward: "Forward", residual: "ResidualLayer") -> Iterator[Op]:
        """Reads `forward.hidden`, and puts its output in `forward.output`."""


class KvLayer(Layer):
    """A mixer that attends to the cached tokens before each row."""

    skips_first = False
    """Masks position 0, where a drafter's layer has no previous hidden state to compute from."""

    @abstractmethod
    def store(self, forward: "Forward", residual: "ResidualLayer") -> Iterator[Op]:
        """Only puts the rows in the cache."""


class Connection(ModelPart, ABC):
    """Replaces a layer's residual connection, as hyper-connections do."""

    @abstractmethod
    def read(self, forward: "Forward") -> Iterator[Op]:
        """Puts the layer's input in `forward.hidden`."""

    @abstractmethod
    def write(self, forward: "Forward", output: torch.Tensor) -> Iterator[Op]: ...


class ResidualLayer(NamedTuple):
    """A layer in its place: hidden += scale * output_norm(layer(input_norm(hidden)))."""

    layer: Layer
    input_norm: NormWeights | None = None
    output_norm: NormWeights | None = None
    scale: float = 1
    rescale: FloatTensor | None = None
    """With an output norm: a number by which the whole sum is then multiplied."""
    connection: Connection | None = None

    @property
    def weights(self) -> list[WeightSpec]:
        own = present(self.input_norm, self.output_norm, self.rescale)
        return [*self.layer.weights, *own, *(self.connection.weights if self.connection else ())]

    def store(self, forward: "Forward") -> Iterator[Op]:
        assert isinstance(self.layer, KvLayer)
        yield from self.connection.read(forward) if self.connection else ()
        yield from self.layer.store(forward, self)

    def ops(self, forward: "Forward") -> Iterator[Op]:
        yield from self.connection.read(forward) if self.connection else ()
        yield from self.layer.ops(forward, self)
        if self.connection:
            yield from self.connection.write(forward, forward.output(self).whole)
        elif norm := forward.weights.norm(self.output_norm):
            factor = float(forward.weights.tensors[self.rescale]) if self.rescale else 1
            output, hidden = forward.output(self).whole, forward.hidden.whole
            yield AddNormed(forward.batch, output, norm, hidden, factor)


class CachePlaces(NamedTuple):
    """Where each layer's KV is, and the offset of each one's recurrent state."""

    kv: Mapping[ModelPart, CacheLayer]
    states: Mapping[ModelPart, int]
    last: ModelPart | None
    """The last layer with a cache. After its write, only rows that need logits are computed.

    It is None if there is an attached drafter, which needs the final hidden state of every row.
    """


class Forward:
    """One rank's forward pass, while it is being recorded. Layers share its buffers by name."""

    def __init__(
        self,
        rank: Rank,
        weights: LoadedWeights,
        rotations: Rotations,
        places: CachePlaces,
        batch: Batch,
        outputs: Batch,
        width: int,
    ) -> None:
        """`outputs` holds those rows of `batch` whose logits are wanted."""
        self.rank, self.weights, self.rotations = rank, weights, rotations
        self.places = places
        self.batch = batch
        self._outputs, self._width = outputs, width
        self._shared: dict[Hashable, Any] = {}
        self.hidden = self.sharded("hidden", width)
        self.kept: dict[str, torch.Tensor] = {}
        """Buffers that a layer has filled for later ones."""
        self.routers: Sequence[Routing] = ()
        """Those whose choices go into `kept`, in order."""

    def another(self) -> "Forward":
        """A drafter's pass over the same rows, with a hidden state and buffers of its own."""
        parts = self.rank, self.weights, self.rotations, self.places
        return Forward(*parts, self.batch, self._outputs, self._width)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes a thing once for the current batch, and gives it to every layer that asks."""
        if (self.batch, key) not in self._shared:
            self._shared[self.batch, key] = make()
        found: T = self._shared[self.batch, key]
        return found

    def buffer(self, name: str, width: int, per_row: int = 1) -> torch.Tensor:
        shape, device = (per_row * self.batch.max_rows, width), self.batch.device
        return self.once((name, shape), lambda: resident_zeros(shape, torch.float32, device))

    def sharded(
        self,
        name: str,
        width: int | Callable[[Rank], range],
        per_row: int = 1,
        rank: Rank | None = None,
    ) -> Sharded:
        """A buffer whose columns the ranks divide: evenly, or as a function of the rank says.

        Those are the stage's ranks, unless `rank` is this one's place in a smaller group.
        """
        own = rank or self.rank
        columns = tuple(r.share(width) if isinstance(width, int) else width(r) for r in own.all())
        return self.once(
            (name, columns, per_row), lambda: Sharded(self.batch, own, columns, per_row=per_row)
        )

    def keep_routes(self, router: Routing, routes: Routes) -> Iterator[Op]:
        if router not in self.routers:
            return
        widths = [each.top_k for each in self.routers]
        kept = self.kept[ROUTED] = self.buffer(ROUTED, sum(widths))
        chosen = routes.chosen.view(torch.float32).view(-1, router.top_k)  # A copy keeps any bits.
        at = sum(widths[: self.routers.index(router)])
        yield CopyColumns(self.batch, chosen, kept, 0, router.top_k, at)

    def send_onward(self, without: Collection[str]) -> Op:
        """Ends a stage: the next gets the hidden state and `kept`, but for what it has itself."""
        kept = {name: each for name, each in self.kept.items() if name not in without}
        return pipeline.send_onward(self.batch, self.rank, {_HIDDEN: self.hidden.whole} | kept)

    def receive(self) -> Iterator[Op]:
        """Begins a stage with what the one before has sent onward."""
        widths = pipeline.coming_widths(self.batch, self.rank)
        buffers = {name: self.buffer(name, width) for name, width in widths.items()}
        yield from pipeline.receive(self.batch, self.rank, list(buffers.values()))
        yield from self.set_hidden(buffers.pop(_HIDDEN))
        self.kept |= buffers

    def project(
        self, linear: Linear, residual: ResidualLayer, out: torch.Tensor, **options: Any
    ) -> Matmul:
        """Multiplies the layer's normed input by one of its matrices."""
        matrix, norm = self.weights.matrices[linear], self.weights.norm(residual.input_norm)
        return Matmul(self.batch, self.hidden.whole, matrix, out, norm, **options)

    def add_output(self, inner: Sharded, linear: Linear, residual: ResidualLayer) -> Iterator[Op]:
        """A layer's last projection, which is added to the hidden state."""
        yield from inner.gather
        yield from self.add_gathered(inner.whole, linear, residual)

    def add_gathered(
        self, inner: torch.Tensor, linear: Linear, residual: ResidualLayer
    ) -> Iterator[Op]:
        matrix, out = self.weights.matrices[linear], self.output(residual)
        adds = out is self.hidden
        yield Matmul(self.batch, inner, matrix, out.own, accumulate=adds, scale=residual.scale)
        yield from out.gather

    def output(self, residual: ResidualLayer) -> Sharded:
        """The hidden state, to add to. If the output is not simply added, a buffer to overwrite."""
        apart = residual.output_norm or residual.connection
        return self.sharded("output", self._width) if apart else self.hidden

    def by_head(self, x: torch.Tensor, linear: Linear, out: torch.Tensor) -> Iterator[Op]:
        """Multiplies each head of x by its own matrix."""
        batch, matrix = self.batch, self.weights.matrices[linear]
        heads = matrix.experts
        routes = self.once(("to heads", heads), lambda: Routes(batch, heads, heads))
        x, out = (each.view(batch.max_rows * heads, -1) for each in (x, out))
        yield RouteToAll(batch, routes)
        yield Matmul(batch, x, matrix, out, routes=routes)

    def set_hidden(self, x: torch.Tensor, norm: NormWeights | None = None) -> Iterator[Op]:
        hidden, own, loaded = self.hidden, self.rank.share(self._width), self.weights.norm(norm)
        yield CopyColumns(self.batch, x, hidden.whole, 0, self._width, 0, loaded)
        if hidden.own is not hidden.whole:
            yield CopyColumns(self.batch, hidden.whole, hidden.own, own.start, len(own), 0)

    def logits(
        self, head: Linear, norm: NormWeights, out: torch.Tensor, **options: Any
    ) -> Iterator[Op]:
        columns = [each.share(out.shape[1]) for each in self.rank.all()]
        scores, matrix = Sharded(self.batch, self.rank, columns, out), self.weights.matrices[head]
        yield Matmul(
            self.batch, self.hidden.whole, matrix, scores.own, self.weights.norms[norm], **options
        )
        yield from scores.gather

    def embed(
        self, table: Linear, out: Sharded, scale: float, positions: torch.Tensor | None = None
    ) -> Iterator[Op]:
        """Vocabulary-parallel: each rank looks up the tokens in its own part of the table."""
        first = self.rank.share(table.projections[0].outputs).start
        matrix = self.weights.matrices[table]
        yield Embed(self.batch, matrix, out.whole, first, scale, positions)
        yield from out.merge

    def after_cache_write(
        self, layer: Layer, x: torch.Tensor, into: Callable[[], torch.Tensor]
    ) -> Generator[Op, None, torch.Tensor]:
        """Returns `x`, unless this is the last layer with a cache.

        After that one only the rows that need logits go on, so `batch`, `hidden` and what is
        returned are narrowed to those. `into` then gives the buffer for those rows of `x`.
        """
        if layer is not self.places.last:
            return x
        yield from self.narrow()
        yield SelectRows(self.batch, x, selected := into())
        return selected

    def narrow(self) -> Iterator[Op]:
        """Leaves only the rows that need logits in `batch`, `hidden` and `kept`."""
        every, self.batch = self.hidden, self._outputs
        self.hidden = self.sharded("selected hidden", self._width)
        yield SelectRows(self.batch, every.whole, self.hidden.whole)
        if every.own is not every.whole:
            yield SelectRows(self.batch, every.own, self.hidden.own)
        for name, rows in self.kept.items():
            self.kept[name] = self.buffer(name, rows.shape[1])
            yield SelectRows(self.batch, rows, self.kept[name])
