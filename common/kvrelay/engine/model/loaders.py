"""The two kinds of model, as they stand before loading: checked, and of a known size."""

import math
from pathlib import Path
from typing import Protocol

import torch

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.model.architecture import Architecture, Shape, read_architecture
from kvrelay.engine.model.blueprint import Blueprint
from kvrelay.engine.model.decoder import Decoder
from kvrelay.engine.model.parameters import Parameters, Precision, Size, measure
from kvrelay.engine.rank import Rank, check_divisible
from kvrelay.engine.runner import Model
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.weights.lora import Adapted
from kvrelay.engine.weights.quantization import read_quantization
from kvrelay.engine.weights.random import RandomWeights
from kvrelay.engine.weights.source import DTYPE_NAMES, DTYPES, WEIGHT_DTYPES, Weights
from kvrelay.engine.weights.stored import StoredWeights
from kvrelay.errors import StartupError
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.ops import Kernels
from kvrelay_kernels.tiers import CUDA, cache_type


class Loader(Protocol):
    floats: torch.dtype

    @property
    def shape(self) -> Shape: ...

    def size(self, rank: Rank) -> Size: ...

    def load(self, kernels: Kernels, rank: Rank) -> Model: ...

    def digest(self) -> str:
        """Of the weights, once they have loaded."""


def loader_for(checkpoint: Checkpoint, settings: EngineSettings, *, digest: bool) -> Loader:
    if shape := read_architecture(checkpoint, settings.max_model_len):
        return _Listed(checkpoint, shape, settings, digest)
    return _Unlisted(checkpoint, settings)


def check_config(checkpoint: Checkpoint) -> None:
    """Refuses what can be known to fail before any weights are fetched."""
    read_quantization(checkpoint.config)
    if not read_architecture(checkpoint):
        from kvrelay.engine.model.foreign import read_shape

        read_shape(checkpoint)


class _Listed:
    def __init__(
        self, checkpoint: Checkpoint, shape: Architecture, settings: EngineSettings, digest: bool
    ) -> None:
        check_divisible(shape, settings.tensor_parallel)
        self.shape, chosen = shape, WEIGHT_DTYPES.get(settings.weights_dtype)
        weights: Weights = (
            StoredWeights(checkpoint, digest=digest)
            if settings.reads_weights
            else RandomWeights(checkpoint.config)
        )
        if settings.lora:
            folder = Path(settings.lora).expanduser()
            weights = Adapted(weights, folder, tied=shape.tied_embeddings, widens=bool(chosen))
        self.floats = DTYPES.get(settings.weights_dtype, weights.dtype)
        self._weights, self._precision = weights, Precision(self.floats, chosen)
        self._sizes = {
            rank: measure(Blueprint(shape, rank, weights), weights, self._precision)
            for rank in Rank(0, settings.tensor_parallel).all()
        }
        weights.refuse_unchecked()

    def size(self, rank: Rank) -> Size:
        return self._sizes[rank]

    def load(self, kernels: Kernels, rank: Rank) -> Model:
        blueprint = Blueprint(self.shape, rank, self._weights)
        return Decoder(
            blueprint, Parameters(blueprint, self._weights, kernels, self._precision), kernels
        )

    def digest(self) -> str:
        """With its other factors, a LongRoPE model's KV is as foreign as another model's."""
        return "short-" * self.shape.rope.is_short + self._weights.finish()


class _Unlisted:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        from kvrelay.engine.model.foreign import read_shape

        self._checkpoint, self.shape = checkpoint, read_shape(checkpoint)
        for what, given in {
            "--tensor-parallel": settings.tensor_parallel > 1,
            "--lora": settings.lora,
            "--load-format random": not settings.reads_weights,
            f"--weights-dtype {settings.weights_dtype}": settings.weights_dtype
            not in ("auto", *DTYPES),
            "--speculate": settings.speculate,  # Drafts would change its batch, and so its bits.
        }.items():
            if given:
                kind = checkpoint.config["model_type"]
                raise StartupError(
                    f"this {kind} model runs on transformers' own code, which rules out {what}"
                )
        self._shards = StoredWeights(checkpoint).shards
        self.floats = DTYPES.get(settings.weights_dtype, self._shards.usual_floats())

    def size(self, rank: Rank) -> Size:
        count = sum(math.prod(header.shape) for header in self._shards.headers.values())
        return Size(count * self.floats.itemsize, DTYPE_NAMES[self.floats])

    def load(self, kernels: Kernels, rank: Rank) -> Model:
        from kvrelay.engine.model.foreign import TRIAL_TOKENS, ForeignModel

        for name in self._shards.headers:
            self._shards.read(name)
        shape = self.shape
        sizes = shape.layers, shape.kv_heads, shape.head_dim, TRIAL_TOKENS
        cache = cache_type(kernels.tier).allocate(
            KvLayout(*sizes, self.floats, kernels.tier == CUDA), 1, kernels.device
        )
        return ForeignModel(self._checkpoint, shape, kernels, self.floats, cache)

    def digest(self) -> str:
        return self._shards.digest()
