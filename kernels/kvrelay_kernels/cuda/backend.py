"""Queues recorded ops on a GPU: small steps as one CUDA graph, and large ones op by op."""

import logging
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from triton import next_power_of_2
from triton.testing import do_bench

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require
from kvrelay_kernels.cuda import (
    attention,
    by_row,
    experts,
    indexer,
    low_rank,
    matmul,
    recurrent,
    rope,
    sample,
    streams,
    weights,
)
from kvrelay_kernels.cuda.devices import describe
from kvrelay_kernels.cuda.kv import compile_transfers
from kvrelay_kernels.cuda.language import INTERPRETED
from kvrelay_kernels.cuda.launch import DeviceBatch, Step, Tile
from kvrelay_kernels.cuda.shadow import MOST_ROWS_CHECKED, Shadow
from kvrelay_kernels.cuda.tuning import Tuner
from kvrelay_kernels.matrix import Matrix, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import FlatSampling, SamplingMetadata

log = logging.getLogger(__name__)

NUMERICS_VERSION = 1
MOST_SAMPLES = 1 << 16
MOST_ROWS_IN_A_GRAPH = 512  # A larger step takes longer to compute than to queue.
MOST_TUNED = 4096  # Rows. With more, the largest tile is the best.
_WITH_OPS = attention, by_row, experts, indexer, low_rank, matmul, recurrent, rope, streams
REPLAY = ops.replay_table(ChainMap(*map(vars, _WITH_OPS)))


class CudaKernels(ops.QueuingKernels):
    backend = "cuda"

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or (HOST if INTERPRETED else torch.device("cuda", 0))
        self.gpu = describe(self.device)
        self.stream = None if self.device == HOST else torch.cuda.Stream(self.device)
        # Each GPU generation rounds differently, and each Triton version may sum in another order.
        target = "interpreted" if INTERPRETED else f"sm{self.gpu.capability}"
        self.numerics = f"cuda-{NUMERICS_VERSION}-{target}-triton{triton.__version__}"
        self.sampled = torch.zeros(MOST_SAMPLES, dtype=torch.int32, device=self.device)
        self.queued = 0
        self.events: list[torch.cuda.Event] = []
        """Events in the latest step, by which `progress` sees that the device is advancing."""
        self.shadow: Shadow | None = None
        self.tuner: Tuner | None = None
        if self.stream:
            torch.cuda.set_device(self.device)
            name = f"{torch.cuda.get_device_name(self.device)} {self.numerics}"
            self.shadow, self.tuner = Shadow(), Tuner(name, self._time)
        if INTERPRETED:
            log.warning("TRITON_INTERPRET is set, so the cuda kernels run on the CPU: VERY SLOWLY")

    def pack(self, source: Unpacked, /) -> Matrix:
        return weights.pack(source, self.device)

    def record(self, recorded: Sequence[ops.Op], /) -> Callable[[], None]:
        return Program(self, recorded)

    def sample(self, logits: torch.Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        return self.queue_sample(logits, metadata)()

    def queue_sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata
    ) -> Callable[[], SamplerOutput]:
        require(logits.device == self.device, f"the logits are not on {self.device}")
        if self.shadow:
            self.shadow.check_sampler(self, logits.shape[1])
        flat = FlatSampling(logits, metadata)
        results = sample.queue(logits, flat, metadata.counts.data)
        self.sampled[: len(results)] = results[:, 0]
        on_host = results.to(HOST, non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.stream else None

        def wait() -> SamplerOutput:
            if done:
                done.synchronize()
            return flat.output(on_host.numpy())

        return wait

    def rows_to_check(self) -> int:
        """Past attention's first segment, and too many for a graph."""
        return attention.SEGMENT.value + 8 if self.shadow else 0

    def progress(self) -> int:
        return self.queued + sum(event.query() for event in self.events)

    def _time(self, run: Callable[[], None]) -> float:
        """It empties the GPU's L2 cache before each run, as the other layers' weights would."""
        self.queued += 1
        return float(do_bench(run, warmup=2, rep=10, return_mode="median"))


class Program:
    """Recorded ops. A call leaves its thread on the compute stream, which transfers do not use."""

    def __init__(self, kernels: CudaKernels, recorded: Sequence[ops.Op]) -> None:
        self._kernels, self._ops = kernels, recorded
        tile_rows: dict[Batch, int] = {op.batch: attention.MOST_LANES for op in recorded}
        scratch = 4
        for op in recorded:
            require(op.batch.device == kernels.device, f"the batch is not on {kernels.device}")
            op.batch.accept_queued_samples(MOST_SAMPLES)
            for operand in vars(op).values():
                if isinstance(operand, Matrix):
                    weights.check_packed(operand, kernels.device)
                if isinstance(operand, ops.CacheLayer):
                    require(op.batch.cache.layout.by_token, "on a GPU, KV must lie by token")
            if isinstance(op, ops.Matmul):
                scratch = max(scratch, matmul.scratch_bytes(op))
            if isinstance(op, ops.SelectKeys):
                scratch = max(scratch, indexer.scratch_bytes(op))
            if isinstance(op, ops.Attend):
                scratch = max(scratch, attention.scratch_bytes(op))
                tile_rows[op.batch] = min(tile_rows[op.batch], attention.tile_rows(op))
        self._batches = {batch: DeviceBatch(batch, rows) for batch, rows in tile_rows.items()}
        self._scratch = torch.zeros(scratch, dtype=torch.uint8, device=kernels.device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._tuned: dict[tuple[object, int], Tile] = {}
        self._unchecked = {False, True}
        """The sizes of step that are yet to be checked: small, or not. They take other kernels."""

    def __call__(self) -> None:
        kernels = self._kernels
        if kernels.stream:
            torch.cuda.set_stream(kernels.stream)
            if not self._graphs:
                self._capture()
        for batch in self._batches.values():
            batch.upload()
        kernels.queued, kernels.events = kernels.queued + len(kernels.events) + 1, []
        rows = max(batch.rows for batch in self._batches)
        bound, is_small = next_power_of_2(max(rows, 1)), rows <= attention.MOST_ROWS_TO_SPLIT
        is_due = 0 < rows <= MOST_ROWS_CHECKED and is_small in self._unchecked
        shadow = kernels.shadow if is_due else None
        if shadow:
            self._unchecked.remove(is_small)
        elif graph := self._graphs.get(bound):
            graph.replay()
            return
        for op in self._ops:
            exact = op.batch.rows, self._batches[op.batch].tiles
            sizes = (bound, bound) if bound <= MOST_ROWS_IN_A_GRAPH else exact
            queue = partial(self._queue, op, *sizes)
            if shadow:
                shadow.run(op, queue, is_small, kernels.sampled)
            else:
                queue()
            kernels.queued += 1
            if kernels.stream and isinstance(op, ops.Attend | ops.Scan):
                kernels.events.append(kernels.stream.record_event())

    def compile(self) -> list[int]:
        """Tunes and compiles the kernels by queuing an empty step at each size. Returns those."""
        most = next_power_of_2(max(batch.max_rows for batch in self._batches))
        bounds = [1 << power for power in range(most.bit_length())]
        tuner = self._kernels.tuner
        for bound in bounds:
            for op in self._ops:
                if tuner and isinstance(op, ops.Matmul) and not op.routes and bound <= MOST_TUNED:
                    step = self._step(op, bound, bound)
                    self._tuned[op, next_power_of_2(step.rows)] = tuner.best_tile(op, step)
                self._queue(op, bound, bound)
                self._kernels.queued += 1
        compile_transfers(self._ops[0].batch.cache.layout, self._kernels.device)
        return bounds

    def _capture(self) -> None:
        torch.cuda.synchronize()  # Weights and buffers were written on another stream.
        # One graph runs at a time, so all share their temporaries. The largest goes first.
        memory = torch.cuda.graph_pool_handle()
        for bound in reversed(self.compile()):
            if bound <= MOST_ROWS_IN_A_GRAPH:
                graph = self._graphs[bound] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
                    for op in self._ops:
                        self._queue(op, bound, bound)

    def _queue(self, op: ops.Op, rows: int, tiles: int) -> None:
        """Queues the op with grids that cover so many rows and tiles."""
        step = self._step(op, rows, tiles)
        if isinstance(op, ops.Collective):
            op.over_rows(step.rows)
        else:
            REPLAY[type(op)](op, step)

    def _step(self, op: ops.Op, rows: int, tiles: int) -> Step:
        batch, kernels = self._batches[op.batch], self._kernels
        rows, tiles = (min(max(count, 1), op.batch.max_rows) for count in (rows, tiles))
        return Step(batch, rows, tiles, self._scratch, kernels.sampled, kernels.gpu, self._tuned)
