"""A real model's ops over buffers of their own, with no scheduler."""

import torch

from kvrelay.distributed.rank import Rank
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.loaders import loader_for
from kvrelay.loader.source import DTYPE_NAMES
from kvrelay_kernels.backends import open_kernels
from kvrelay_kernels.batch import Batch, BlockTables
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout

BLOCK_SIZE, CONTEXT, CHUNK = 16, 4096, 256


class Step:
    def __init__(self, model, tier, dtype, kv_dtype=torch.bfloat16, *, threads, most_outputs):
        torch.set_num_threads(1)
        checkpoint = open_checkpoint(model)
        loader = loader_for(
            checkpoint,
            EngineSettings(weights_dtype=DTYPE_NAMES.get(dtype, "auto"), weights_cache="off"),
            digest=False,
        )
        shape = loader.shape
        layout = KvLayout(shape.layers, shape.kv_heads, shape.head_dim, BLOCK_SIZE, kv_dtype)
        cache = KvCache.allocate(layout, CONTEXT // BLOCK_SIZE)
        tables = BlockTables(cache, slots=most_outputs, max_context=CONTEXT)
        self.batch, self.outputs = (
            Batch(tables, vocabulary=shape.vocabulary, max_rows=rows, max_source_rows=CHUNK)
            for rows in (CHUNK, most_outputs)
        )
        self.kernels = open_kernels(tier, Cores.exactly(threads))
        self.logits = torch.zeros(most_outputs, shape.vocabulary)
        model = loader.load(self.kernels, Rank())
        self.ops = list(model.programs(self.batch, self.outputs, self.logits)[0])
