"""What a checkpoint will take in memory under an engine's flags, known before any of it loads."""

import torch

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.architecture import read_architecture
from kvrelay.engine.scheduler import Capacity
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import size_engine
from kvrelay.engine.weights import DTYPES, Weights
from kvrelay_kernels import int8
from kvrelay_kernels.kv_cache import KvLayout


class Footprint:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self._settings = settings
        self.shape = shape = read_architecture(checkpoint)
        self.weights = Weights(checkpoint.folder)
        floats = DTYPES.get(settings.weights_dtype, self.weights.dtype)
        quantized = settings.weights_dtype == "int8"
        self.weights_dtype = torch.int8 if quantized else floats
        bytes_per_weight = int8.BYTES_PER_WEIGHT if quantized else floats.itemsize
        self.weights_bytes = int(self.weights.parameters * bytes_per_weight)
        kv_dtype = DTYPES.get(settings.kv_dtype, floats)
        self.layout = KvLayout(
            shape.layers, shape.kv_heads, shape.head_dim, settings.block_size, kv_dtype
        )

    def capacity(self, total_memory: int, free_memory: int) -> Capacity:
        return size_engine(
            self._settings,
            self.layout,
            model_context=self.shape.context,
            weights_bytes=self.weights_bytes,
            total_memory=total_memory,
            free_memory=free_memory,
        )
