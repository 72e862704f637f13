"""Where a checkpoint will lie under an engine's flags, and its size, before any of it loads."""

from dataclasses import replace

import torch

from kvrelay import host
from kvrelay.checkpoint import Checkpoint, open_checkpoint
from kvrelay.engine.model.architecture import read_architecture
from kvrelay.engine.model.loaders import loader_for
from kvrelay.engine.plan import SCORED_PER_STEP
from kvrelay.engine.rank import Rank
from kvrelay.engine.scheduler import Capacity
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import GPU_CHUNK_TOKENS, size_engine
from kvrelay.engine.speculation.vocabulary import vocabulary_difference
from kvrelay.engine.weights.source import KV_DTYPES
from kvrelay.errors import StartupError
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.tiers import CUDA, TierUnavailableError, cache_type, devices_for

GPU_FIXED_BYTES = 1 << 30  # For the CUDA context, graphs, and the staging slots.


class Footprint:
    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, tier: str, *, leads: bool = True
    ) -> None:
        self._settings, self._tier = settings, tier
        self.loader = loader = loader_for(checkpoint, settings, digest=leads)
        self.shape = shape = loader.shape
        self.ranks = Rank(0, settings.tensor_parallel).all()
        self.weights_bytes = sum(loader.size(rank).bytes for rank in self.ranks)
        sizes = shape.layers, shape.kv_heads, shape.head_dim, settings.block_size
        try:
            self.layout = KvLayout(
                *sizes, KV_DTYPES.get(settings.kv_dtype, loader.floats), tier == CUDA
            )
        except ValueError as error:
            raise StartupError(f"--kv-dtype {error}") from error
        group = shape.query_heads // shape.kv_heads
        try:
            self.devices = devices_for(
                tier, settings.first_gpu, len(self.ranks), self.layout, group
            )
        except TierUnavailableError as error:
            raise StartupError(str(error)) from error
        self.on_gpu = self.devices[0].type == "cuda"
        self.draft = self._of_draft_model(checkpoint) if leads else None
        """It lies whole beside the first rank."""

    def memory_bytes(self) -> tuple[int, int]:
        """Total and free: the host's, or those of the fullest GPU."""
        if not self.on_gpu:
            return host.memory_bytes()
        free, total = min(map(torch.cuda.mem_get_info, self.devices))
        return total, free

    def capacity(self, total_memory: int, free_memory: int) -> Capacity:
        """Ranks share the host's memory, but each has a GPU to itself."""
        heads = [rank.heads(self.shape) for rank in self.ranks]
        together = max if self.on_gpu else sum
        keys = together(len(each.kv) for each in heads)
        weights = together(self.loader.size(rank).bytes for rank in self.ranks)
        draft = self.draft
        return size_engine(
            self._settings,
            self.layout.with_heads(keys).block_bytes + (draft.layout.block_bytes if draft else 0),
            on_gpu=self.on_gpu,
            model_context=self.shape.context,
            weights_bytes=weights + (draft.weights_bytes if draft else 0),
            total_memory=total_memory,
            free_memory=free_memory,
            working_bytes=GPU_FIXED_BYTES + self._gpu_working_bytes() if self.on_gpu else 0,
        )

    def pool_bytes(self, rank: Rank, capacity: Capacity) -> int:
        return capacity.blocks * self.layout.with_heads(len(rank.heads(self.shape).kv)).block_bytes

    def new_cache(self, rank: Rank, capacity: Capacity) -> KvCache:
        size = self.pool_bytes(rank, capacity)
        return self.cache_over(
            resident_zeros((size,), torch.uint8, self.devices[rank.number]), rank
        )

    def cache_over(self, memory: torch.Tensor, rank: Rank) -> KvCache:
        heads = rank.heads(self.shape).kv
        return cache_type(self._tier)(self.layout.with_heads(len(heads)), memory, heads.start)

    def _gpu_working_bytes(self) -> int:
        """A step's activations and logits, each with its scratch copy."""
        shape, sequences = self.shape, self._settings.max_num_seqs
        rows = (self._settings.chunk_tokens or GPU_CHUNK_TOKENS) + sequences
        floats = rows * shape.floats_per_row + (sequences + SCORED_PER_STEP) * shape.vocabulary
        return 2 * 4 * floats + (self.draft._gpu_working_bytes() if self.draft else 0)

    def _of_draft_model(self, checkpoint: Checkpoint) -> "Footprint | None":
        if not (name := self._settings.draft_model):
            return None
        files = open_checkpoint(name, flag="--speculate")
        dtype = self._settings.weights_dtype
        if dtype == "auto" and self._tier != CUDA and read_architecture(files):
            dtype = "int8"  # It halves a CPU's time for a draft, and cannot change the output.
        alone = replace(
            self._settings,
            weights_dtype=dtype,
            tensor_parallel=1,
            dist_port=0,
            speculate=None,
            speculate_tokens=None,
            lora=None,
        )
        try:
            draft = Footprint(files, alone, self._tier, leads=False)
        except StartupError as error:
            raise StartupError(f"--speculate is {name!r}, for which: {error}") from error
        if difference := vocabulary_difference(files, checkpoint):
            raise StartupError(
                f"--speculate is {name!r}, whose tokenizer is not --model's: {difference}"
            )
        return draft
