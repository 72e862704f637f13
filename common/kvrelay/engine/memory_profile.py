"""How much memory a model and its KV will take, and on which devices, before anything loads."""

import math
from dataclasses import replace

import torch

from kvrelay.cache.shares import Share
from kvrelay.cache.specs import FULL, Capacity, blocks_for
from kvrelay.distributed.rank import Rank
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import GPU_CHUNK_TOKENS, size_engine
from kvrelay.loader.checkpoint import Checkpoint, open_checkpoint
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.loader.factors import factors_dtype
from kvrelay.loader.loaders import Loader, NativeLoader, first_rank, loader_for
from kvrelay.loader.source import KV_DTYPES
from kvrelay.runtime import host, numa
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.output import SCORED_PER_STEP
from kvrelay.text.vocabulary import draft_difference
from kvrelay_kernels.backends import CUDA, cache_type, devices_for
from kvrelay_kernels.errors import BackendUnavailableError
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import resident_zeros

GPU_FIXED_BYTES = 1 << 30  # For the CUDA context, graphs, and the staging slots.
FACTORS_SHARE = 0.8  # Of the cache of adapters. The rest is for their tables, and for buffers.


class MemoryProfile:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        backend: str,
        *,
        local_rank: int = 0,
        digest: bool = True,
    ) -> None:
        """As one of this host's ranks sees it."""
        self.checkpoint, self._settings, self._backend = checkpoint, settings, backend
        self.loader = loader = loader_for(checkpoint, settings, digest=digest)
        self.shape = shape = loader.shape
        self.ranks, per_node = first_rank(settings).world(), settings.ranks_per_node
        self._on_host = self.ranks[settings.node_rank * per_node :][:per_node]
        self.rank = self._on_host[local_rank]
        self.weights_bytes = sum(loader.size(rank).bytes for rank in self._on_host)
        """Those on this host."""
        self.groups, layers = loader.cache_groups.specs, loader.cache_groups.layers_per_block
        sizes = layers, shape.kv_heads, shape.head_dim, settings.block_size
        dtype = KV_DTYPES.get(settings.kv_dtype, loader.floats)
        try:
            self.layout = layout = KvLayout(*sizes, dtype, backend == CUDA, shape.value_dim)
        except ValueError as error:
            raise StartupError(f"--kv-dtype {error}") from error
        self.state_blocks = layout.state_blocks(loader.state_floats)
        try:
            self.device = devices_for(backend, settings.first_gpu, per_node, layout)[local_rank]
        except BackendUnavailableError as error:
            raise StartupError(str(error)) from error
        self.on_gpu = self.device.type == "cuda"
        self.draft = None if self.rank.index else self._of_draft_model(checkpoint)
        """The draft model is not sharded: rank 0 holds all of it."""

    @property
    def weights_dtype(self) -> str:
        return self.weights_dtype_of(self.loader)

    def weights_dtype_of(self, loader: Loader) -> str:
        """The longest name is that of any rank with weights that stay quantized."""
        return max((loader.size(rank).dtype_name for rank in self.ranks), key=len)

    @property
    def adapter_parameters(self) -> int:
        """How many the adapters in memory may have together."""
        if not isinstance(self.loader, NativeLoader):
            return 0
        size = factors_dtype(self.loader.floats).itemsize
        return int(FACTORS_SHARE * self._settings.adapter_cache_gib * 2**30) // size

    def memory_bytes(self) -> tuple[int, int]:
        """Total and free memory: the host's, or that of this rank's GPU."""
        if not self.on_gpu:
            return host.memory_bytes()
        free, total = torch.cuda.mem_get_info(self.device)
        return total, free

    def capacity(self, total_memory: int, free_memory: int) -> Capacity:
        """What this rank has room for. Ranks share a host's memory, but each has its own GPU."""
        together = [self.rank] if self.on_gpu else self._on_host
        block_bytes = sum(map(self.block_bytes, together))
        weights = sum(self.loader.size(rank).bytes for rank in together)
        shared = self.weights_bytes if self._shares_weights() else 0
        if draft := self.draft:
            block_bytes += math.ceil(draft.layout.block_bytes * self.draft_blocks_per_block)
            weights += draft.weights_bytes
        tower = self.loader.tower
        if tower and not self.rank.index:  # Only the first image loads it, but the pool is fixed.
            weights += tower.weights_bytes + tower.working_bytes
        # The context is at most what the pool will hold.
        per_token = block_bytes * self.groups.count(FULL) // self.layout.block_size
        per_token += 4 * self.loader.floats_per_position
        longest = max(free_memory - weights, 0) // max(per_token, 1)
        context = min(self._settings.max_model_len or self.shape.context, longest)
        return size_engine(
            self._settings,
            block_bytes,
            on_gpu=self.on_gpu,
            model_context=self.shape.context,
            weights_bytes=weights,
            total_memory=total_memory,
            free_memory=free_memory,
            working_bytes=self.gpu_working_bytes(context) if self.on_gpu else 0,
            groups=self.groups,
            state_blocks=self.state_blocks,
            least_chunk=tower.largest_tile if tower and tower.tower.spec.bidirectional else 0,
            shared_bytes=shared,
        )

    @property
    def draft_blocks_per_block(self) -> float:
        """The draft model's pool holds as many tokens as ours."""
        return max(len(self.draft.groups), 1) / max(len(self.groups), 1) if self.draft else 0

    def share(self, rank: Rank) -> Share:
        """Its blocks are as deep as its layers of any one group, or its recurrent state, need."""
        runs, floats = self.loader.cached_by(rank)
        of_state = blocks_for(len(floats), self.state_blocks * self.layout.layer_floats or 1)
        depth = max(1, of_state, *(own[-1].places.stop for own in runs if own))
        return Share(rank.heads(self.shape).kv, depth, runs, floats)

    def block_bytes(self, rank: Rank) -> int:
        share = self.share(rank)
        return self.layout.with_size(share.depth, len(share.heads)).block_bytes

    def new_cache(self, capacity: Capacity) -> KvCache:
        heads, depth, *_ = self.share(self.rank)
        layout = self.layout.with_size(depth, len(heads))
        memory = resident_zeros((capacity.blocks * layout.block_bytes,), torch.uint8, self.device)
        return cache_type(self._backend)(layout, memory, heads.start)

    def gpu_working_bytes(self, context: int) -> int:
        rotations = 4 * context * self.loader.floats_per_position
        adapters = int(self._settings.adapter_cache_gib * 2**30)
        return GPU_FIXED_BYTES + self._step_bytes() + rotations + adapters

    def _shares_weights(self) -> bool:
        cache = self.loader.cache
        return bool(cache and len(numa.own_nodes()) <= 1 and cache.has_room(self.weights_bytes))

    def _step_bytes(self) -> int:
        """A step's activations and logits, with their scratch copies, and the token counts."""
        vocabulary, sequences = self.shape.vocabulary, self._settings.max_num_seqs
        rows = (self._settings.chunk_tokens or GPU_CHUNK_TOKENS) + sequences
        floats = rows * self.loader.floats_per_row + (sequences + SCORED_PER_STEP) * vocabulary
        counts = sequences * vocabulary
        return 4 * (2 * floats + counts) + (self.draft._step_bytes() if self.draft else 0)

    def _of_draft_model(self, checkpoint: Checkpoint) -> "MemoryProfile | None":
        if self.loader.drafter or not (name := self._settings.draft_model):
            return None
        files = open_checkpoint(name, flag="--speculate")
        files = replace(files, only_headers=checkpoint.only_headers)
        dtype = self._settings.weights_dtype
        if dtype == "auto" and self._backend != CUDA and build_decoder(files, read_config(files)):
            dtype = "int8"  # It halves the time for a draft on a CPU, and cannot change the output.
        draft_settings = replace(
            self._settings,
            weights_dtype=dtype,
            tensor_parallel=1,
            pipeline_parallel=1,
            expert_parallel=1,
            nnodes=1,
            dist_address=None,
            dist_port=0,
            speculate=None,
            speculate_tokens=None,
            lora=None,
        )
        try:
            draft = MemoryProfile(files, draft_settings, self._backend, digest=False)
        except StartupError as error:
            raise StartupError(f"--speculate is {name!r}, for which: {error}") from error
        if difference := draft_difference(files, checkpoint):
            raise StartupError(
                f"--speculate is {name!r}, whose tokenizer is not --model's: {difference}"
            )
        return draft
