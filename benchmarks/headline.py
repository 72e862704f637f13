"""A Llama of a size and precision that people run, on the default split, beside every peer.

Peers need the same shape, which `python -m benchmarks.headline SHAPE FOLDER` writes.
"""

import contextlib
import statistics
import sys
import tempfile
from functools import partial

from transformers import AutoTokenizer

from benchmarks import works
from benchmarks.large import random_model
from benchmarks.limits import Limits, weights_in_a_step
from benchmarks.servers import ours
from benchmarks.tables import LATENCY_SCALES, OURS, READ, steady_goodput, stream_at, streams
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.runtime.host import usable_cores
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.results import Target
from kvrelay_cli.bench.summary import summarize
from kvrelay_kernels.backends import choose_backend
from tests.support.models import save_tokenizer
from tests.support.shapes import SHAPES, save_shape

LONG, CONTEXT = 16_384, 17_408
TYPICAL = 180, 30  # A request of the steady load: its prompt's tokens, and its answer's.
WORKS = "prefill", "stream", "batch", "long", "mixed", "longest", "goodput"
ONLY_FOR_1B = "longest", "goodput"


async def beside_peers(options):
    """Yields each server's figures. The servers take turns at each round of each work."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        save_shape(folder, options.shape, max_position_embeddings=CONTEXT)
        save_tokenizer(folder, numbers=SHAPES[options.shape]["vocab_size"] - 259)
        given = {"weights_dtype": options.precision, "load_format": "random"}
        model, given = (options.weights, {}) if options.weights else (folder, given)
        flags = "".join(f"--{name.replace('_', '-')} {value} " for name, value in given.items())
        servers = [ours(OURS, model, f"{flags}--kv-tokens {CONTEXT}"), *options.peer]
        for server in servers:
            async with running.enter_context(server).turn() as client:
                await works.alone(client, 8, 2)
        read = bytes_in_a_step(model, EngineSettings(**given))
        by_name = {
            "prefill": works.prefill,
            "stream": partial(_stream, read=read, limits=Limits(choose_backend(), usable_cores())),
            "batch": _batches,
            "long": works.long_context,
            "mixed": partial(works.mixed, timelines={}),
            "longest": _longest,
        }
        for name in options.works or WORKS:
            if name in ONLY_FOR_1B and options.shape != "1b" and not options.works:
                continue
            if name == "goodput":
                targets = await _latency_targets(servers)
                by_name[name] = partial(_goodput, targets=targets, seconds=options.steady_seconds)
            for server in servers * (1 if name in ONLY_FOR_1B else options.rounds):
                async with server.turn() as client:
                    yield server.name, await by_name[name](client)


def bytes_in_a_step(model, settings):
    """All of the weights, less an embedding table that is not also the LM head."""
    checkpoint = open_checkpoint(model)
    profile = MemoryProfile(checkpoint, settings, choose_backend())
    read, shape = weights_in_a_step(profile.shape), profile.shape
    unread = 0 if checkpoint.config.get("tie_word_embeddings") else shape.hidden * shape.vocabulary
    return profile.weights_bytes * read / (read + unread)


async def _stream(client, read, limits):
    bandwidth, figures = limits.bytes(), await works.stream(client)
    if client.server.name == OURS:
        [speed] = figures.values()
        figures[READ] = 100 * read * speed / max(bandwidth, limits.bytes())
    return figures


async def _batches(client):
    runs = {count: await works.together(client, count, 32, 128) for count in (4, 16)}
    return {streams(count): summarize(run).output_tokens_per_second for count, run in runs.items()}


async def _longest(client):
    return {stream_at(LONG): 1 / (await works.alone(client, LONG, 32)).mean_gap}


async def _latency_targets(servers):
    """Multiples of the best latencies that any server has with no load, to suit any machine."""
    ttfts, gaps = [], []
    for server in servers:
        async with server.turn() as client:
            results = [await works.alone(client, *TYPICAL) for _ in range(3)]
        ttfts.append(1000 * statistics.median(map(works.ttft, results)))
        gaps.append(1000 * statistics.median(result.mean_gap for result in results))
    return {scale: Target(scale * min(ttfts), scale * min(gaps)) for scale in LATENCY_SCALES}


async def _goodput(client, targets, seconds):
    def steady(rate):
        return workload.poisson(max(round(rate * seconds), 2), *TYPICAL, rate)

    return {
        steady_goodput(scale): (await works.highest_rate(client, steady, target))[0].highest_passed
        for scale, target in targets.items()
    }


if __name__ == "__main__":
    model = random_model(sys.argv[1], max_position_embeddings=CONTEXT)
    model.save_pretrained(sys.argv[2], max_shard_size="1GB")
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(sys.argv[2])
