"""Larger shapes with random weights, beside the small model, as shares of the machine's limits."""

import contextlib
import tempfile

from benchmarks import works
from benchmarks.limits import Limits, prefill_operations, weights_in_a_step
from benchmarks.servers import ours
from kvrelay.layers.shape import shape_of
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.config import read_config
from kvrelay.runtime.host import usable_cores
from kvrelay_kernels.backends import choose_backend
from kvrelay_kernels.quantized import USUAL_RUN, WeightQuant
from tests.support.models import save_tokenizer
from tests.support.shapes import save_shape

PROMPT, ANSWER = 512, 24


async def shares_of_the_limits(options):
    limits, small = (
        Limits(choose_backend(), usable_cores()),
        open_checkpoint(options.model),
    )
    for name, in_int8 in (("1b", False), ("8b", True)):
        form, prefill = ("int8, colocated", 0) if in_int8 else ("bf16, split", 1)
        flags = "--kv-tokens 2048 --weights-dtype " + ("int8" if in_int8 else "bf16")
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            large = save_shape(folder, name)
            save_tokenizer(folder, numbers=large.config["vocab_size"] - 259)
            shapes = {
                ours(f"small, {form}", options.model, flags, prefill=prefill): small,
                ours(
                    f"{name}, {form}", folder, f"{flags} --load-format random", prefill=prefill
                ): large,
            }
            for server in shapes:
                async with running.enter_context(server).turn() as client:
                    await works.alone(client, 8, 2)
                yield server.name, {"Ready after, s": server.start_seconds}
            for server, checkpoint in [*shapes.items()] * options.rounds:
                async with server.turn() as client:
                    figures = await _measure(
                        client, shape_of(read_config(checkpoint)), limits, in_int8
                    )
                yield server.name, figures


async def _measure(client, shape, limits, in_int8):
    """Each limit is the better of a probe before its work and one after."""
    peak = limits.operations(in_int8)
    seconds = works.ttft(await works.alone(client, PROMPT, 2))
    peak, bandwidth = max(peak, limits.operations(in_int8)), limits.bytes()
    gap = (await works.alone(client, 8, ANSWER)).mean_gap
    bandwidth = max(bandwidth, limits.bytes())
    read = weights_in_a_step(shape) * (
        WeightQuant.INT8.bytes_per_weight(USUAL_RUN) if in_int8 else 2
    )
    return {
        "By size: prefill, tokens/s": PROMPT / seconds,
        "By size: prefill, % of peak": 100 * prefill_operations(shape, PROMPT) / seconds / peak,
        "By size: lone stream, tokens/s": 1 / gap,
        "By size: lone stream, % of bandwidth": 100 * read / gap / bandwidth,
    }
