"""Loaders check and size a model, then load it: as a native family, or through transformers."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import orjson
import torch

from kvrelay.cache.shares import Run
from kvrelay.cache.specs import FULL, group_layers
from kvrelay.distributed.rank import Rank, check_divisible
from kvrelay.drafters.trained import PREFIX
from kvrelay.engine.settings import EngineSettings
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.stages import Stage, stages_of
from kvrelay.layers.weights import LoadedWeights
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.loader.drafters import attach_drafter
from kvrelay.loader.factors import FactorReader, targets_of
from kvrelay.loader.lora import Adapted
from kvrelay.loader.native_model import NativeModel
from kvrelay.loader.parameters import (
    Precision,
    Size,
    add_matrices,
    load_floats,
    measure,
    pack_matrices,
)
from kvrelay.loader.quantization import read_quantization
from kvrelay.loader.random import RandomWeights
from kvrelay.loader.shared_hashing import Report, hash_share, merged
from kvrelay.loader.source import DTYPE_NAMES, DTYPES, WEIGHT_DTYPES, Weights
from kvrelay.loader.stored import StoredWeights, stored_weights
from kvrelay.loader.tower import TowerLoader, tower_loader
from kvrelay.loader.transformers_model import TransformersModel, fallback_shape
from kvrelay.loader.weight_map import WeightMap
from kvrelay.loader.weights_cache import UPDATE, identities, open_cache
from kvrelay.media.format import TEXT_ONLY
from kvrelay.runtime import numa
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.backends import CUDA
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.ops import Kernels
from kvrelay_kernels.quantized import K_QUANTS, Weight, WeightQuant


def check_config(checkpoint: Checkpoint) -> None:
    """Refuses what can be known to fail before any weights are fetched."""
    read_quantization(checkpoint)
    if not checkpoint.is_drafter and not build_decoder(
        checkpoint, config := read_config(checkpoint)
    ):
        fallback_shape(checkpoint, config)


Model = NativeModel | TransformersModel


class NativeLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Decoder,
        settings: EngineSettings,
        digest: bool,
        served: "Loader | None",
    ) -> None:
        """`served` is the loader of the weights that these are to replace, if any."""
        self._is_staged = served is not None
        self.cache = open_cache(settings.weights_cache)
        context = settings.max_model_len or decoder.shape.context
        self._always_short = context <= decoder.short_context
        chosen = WEIGHT_DTYPES.get(settings.weights_dtype)
        weights: Weights = (
            stored_weights(checkpoint, digest=digest)
            if settings.reads_weights
            else RandomWeights(checkpoint.config)
        )
        weights = attach_drafter(checkpoint, decoder, weights, settings)
        if settings.block_size % decoder.block_multiple:
            raise StartupError(
                f"--block-size is {settings.block_size}, but this model's compressed cache needs "
                f"a multiple of {decoder.block_multiple}"
            )
        self.shape, self.cache_groups = decoder.shape, decoder.cache_groups
        self.state_floats, self.floats_per_row = decoder.state_floats, decoder.floats_per_row
        self.floats_per_position = decoder.floats_per_position
        self._decoder, self.drafter = decoder, decoder.drafter
        self.experts_per_token = sum(router.top_k for router in decoder.routers)
        self.tower: TowerLoader | None = (
            served.tower if served else tower_loader(checkpoint, settings)
        )
        if self.tower:
            self.floats_per_row += self.tower.tower.spec.width
        self.lora_digests: Sequence[bytes] = ()
        if settings.lora:
            folder = Path(os.path.expanduser(settings.lora))
            weights = Adapted(weights, folder, decoder, widens=bool(chosen))
            self.lora_digests = weights.file_digests
            if served and served.lora_digests != self.lora_digests:
                raise StartupError(
                    "--lora's files have changed since the start: restart to use them"
                )
            if self.tower and weights.changes_tower:
                raise StartupError(
                    f"--lora changes the vision tower, which is not served; {TEXT_ONLY}"
                )
        own_floats = DTYPES.get(settings.weights_dtype, weights.dtype)
        self.floats: torch.dtype = served.floats if served else own_floats
        self._weights, self._precision = weights, Precision(self.floats, chosen)
        ranks, self._per_node = first_rank(settings).world(), settings.ranks_per_node
        self._stages = cache(partial(stages_of, decoder))
        self._maps = {rank: self._map(rank) for rank in ranks}
        self._sizes = {rank: measure(self._maps[rank], self._precision) for rank in ranks}
        weights.refuse_unchecked()
        self._hashes = digest and settings.reads_weights
        self.report = Report(tensors={}, slices={})
        """What the latest `load` has hashed, for `digest`."""
        self._choices = checkpoint.config, self._precision, settings.load_format, digest

    def size(self, rank: Rank) -> Size:
        """Any rank of any number."""
        if rank not in self._sizes:
            self._sizes[rank] = measure(self._map(rank), self._precision)
        return self._sizes[rank]

    def stage(self, rank: Rank) -> Stage:
        return self._stages(rank.stages)[rank.stage]

    def cached_by(self, rank: Rank) -> tuple[tuple[tuple[Run, ...], ...], range]:
        """The `runs` and `floats` of its share of the pool."""
        return (stage := self.stage(rank)).runs, stage.floats

    def load(self, kernels: Kernels, rank: Rank) -> Model:
        decoder, weights = self._decoder, self._load_weights(kernels, rank)
        short_context = 0 if self._always_short else decoder.short_context
        media, vocabulary = self.tower.tower.spec if self.tower else None, self.shape.vocabulary
        numerics = _numerics_of(weights, self._maps[rank], kernels)
        parts = decoder, rank, self.stage(rank), weights, kernels
        every = (target for each in self._maps.values() for target in targets_of(each))
        own = targets_of(self._maps[rank])
        factors = FactorReader(own, every, self.floats, decoder.model_type, bool(self.tower))
        return NativeModel(*parts, vocabulary, short_context, factors, numerics, media)

    def stored(self, rank: Rank) -> Iterator[tuple[str, Weight]]:
        """The rank's part of each tensor, as the checkpoint has it."""
        own = self._maps[rank]
        for each in itertools.chain(*own.matrices.values(), *own.floats.values()):
            yield each.name, self._weights.read(each)

    def digest(self, reports: Sequence[Report], names: Sequence[str]) -> str:
        """From every rank's `report` and name. It also logs which tensors are not used.

        The prefix keeps KV of LongRoPE's short and long factors apart.
        """
        self._weights.hashes.digests |= merged(reports, names)
        return "short-" * self._always_short + self._weights.finish()

    def _map(self, rank: Rank) -> WeightMap:
        return WeightMap(self._decoder, rank, self._weights, self.stage(rank))

    def _load_weights(self, kernels: Kernels, rank: Rank) -> LoadedWeights:
        weight_map, files = self._maps[rank], identities(self._weights.files)
        self._weights.hashes.enabled &= len(self._maps) == 1

        def check_files() -> None:
            if identities(self._weights.files) != files:
                raise StartupError("the model's files changed while they were loaded: start again")

        def report() -> str:
            maps = list(self._maps.values())
            hashed = hash_share(maps, rank.index, self._per_node) if self._hashes else self.report
            check_files()
            return orjson.dumps(hashed).decode()

        weights, packed = load_floats(weight_map, kernels.device), None
        pack = partial(pack_matrices, weight_map, kernels, self._precision)
        if self.cache and kernels.device.type == "cpu":
            # Each NUMA node gets a copy of its own, in its own memory.
            place = list(numa.own_nodes()), rank, self._per_node
            choices = *self._choices, kernels.numerics, *place
            # What a rank hashes depends on what the others load.
            loaded = [list(each.matrices.values()) for each in self._maps.values()]
            key = UPDATE * self._is_staged + self.cache.key_of(files, choices, loaded)
            packed = self.cache.load(key, self.size(rank).bytes, pack, report)
        matrices = packed.matrices if packed else pack()
        if self._is_staged:  # A GPU has no room for them beside those that it serves.
            matrices = (each and each.to(HOST) for each in matrices)
        add_matrices(weights, weight_map, matrices)
        self.report = orjson.loads(packed.hashed if packed else report())
        check_files()
        return weights


def _numerics_of(weights: LoadedWeights, weight_map: WeightMap, kernels: Kernels) -> str:
    """Quantized weights' arithmetic has a version of its own, so other models keep their caches."""
    own = (
        weights.matrices[linear]
        for linear, tensors in weight_map.matrices.items()
        if not tensors[0].name.startswith(PREFIX)  # A drafter cannot change the output.
    )
    codings = {each.dtype for each in own if each.run} - {WeightQuant.FP8}
    on_gpu = kernels.backend == CUDA
    return "+q2" if (codings & set(K_QUANTS) if on_gpu else codings) else ""


class TransformersLoader:
    """Only a run shows which layers have a window, so the cache keeps every position of each."""

    state_floats, floats_per_position, drafter, tower, cache = 0, 0, None, None, None
    experts_per_token, lora_digests, report = 0, (), Report(tensors={}, slices={})

    def __init__(
        self, checkpoint: Checkpoint, config: Any, settings: EngineSettings, served: "Loader | None"
    ) -> None:
        self._checkpoint, shape = checkpoint, fallback_shape(checkpoint, config)
        self.shape, self.cache_groups = shape, group_layers([FULL] * shape.layers)
        attention = 2 * (shape.query_heads + shape.kv_heads) * shape.head_dim
        self.floats_per_row = 2 * shape.hidden + attention + shape.intermediate
        quantizes = settings.weights_dtype not in ("auto", *DTYPES)
        for what, given in {
            "--tensor-parallel": settings.tensor_parallel > 1,
            "--pipeline-parallel": settings.pipeline_parallel > 1,
            "--expert-parallel": settings.expert_parallel > 1,
            "GGUF": checkpoint.gguf,
            "--lora": settings.lora,
            "--load-format random": not settings.reads_weights,
            f"--weights-dtype {settings.weights_dtype}": quantizes,
            "--speculate": settings.speculate,  # Drafts would change its batch, and so its bits.
        }.items():
            if given:
                raise StartupError(
                    f"this {config.model_type} model runs on transformers' own code, "
                    f"which rules out {what}"
                )
        self._shards = StoredWeights(checkpoint).shards
        own_floats = DTYPES.get(settings.weights_dtype, self._shards.usual_floats())
        self.floats: torch.dtype = served.floats if served else own_floats

    def size(self, rank: Rank) -> Size:
        count = sum(math.prod(header.shape) for header in self._shards.headers.values())
        return Size(count * self.floats.itemsize, DTYPE_NAMES[self.floats])

    def load(self, kernels: Kernels, rank: Rank) -> Model:
        for name in self._shards.headers:
            self._shards.read(name)  # Reading a tensor adds it to the digest.
        return TransformersModel(self._checkpoint, self.shape, kernels, self.floats)

    def stored(self, rank: Rank) -> Iterator[tuple[str, Weight]]:
        return ((name, self._shards.read(name)) for name in self._shards.headers)

    def cached_by(self, rank: Rank) -> tuple[tuple[tuple[Run, ...], ...], range]:
        return ((Run(range(self.shape.layers), 0),),), range(0)

    def digest(self, reports: Sequence[Report], names: Sequence[str]) -> str:
        return self._shards.digest()


Loader = NativeLoader | TransformersLoader


def first_rank(settings: EngineSettings) -> Rank:
    stages = settings.pipeline_parallel
    return Rank(0, settings.ranks // stages, stages - 1, stages, settings.expert_parallel)


def loader_for(
    checkpoint: Checkpoint, settings: EngineSettings, *, digest: bool, served: Loader | None = None
) -> Loader:
    config = read_config(checkpoint)
    if decoder := build_decoder(checkpoint, config):
        check_divisible(config, first_rank(settings))
        return NativeLoader(checkpoint, decoder, settings, digest, served)
    return TransformersLoader(checkpoint, config, settings, served)
