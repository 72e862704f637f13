"""A hybrid model of about 1B, as shares of the machine's limits and beside its peers.

Peers need a checkpoint with the same shape, which `python -m benchmarks.hybrid FOLDER` writes.
"""

import contextlib
import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from benchmarks import works
from benchmarks.limits import Limits
from benchmarks.servers import ours
from benchmarks.tables import (
    HYBRID_LONG,
    HYBRID_PEAK,
    HYBRID_PREFILL,
    HYBRID_READ,
    HYBRID_STREAM,
    OURS,
)
from kvrelay.layers.attention import Attention
from kvrelay.layers.recurrent import GatedDeltaNet
from kvrelay.layers.weights import Linear
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.runtime.host import usable_cores
from kvrelay_kernels.backends import choose_backend
from tests.support.models import save_tokenizer
from tests.support.shapes import SHAPES, save_shape

SHAPE, PROMPT, LONG, ANSWER = "qwen3.5-1b", 2048, 32_000, 48


def weights_of(*specs):
    linears = (each for each in specs if isinstance(each, Linear))
    return sum(each.inputs * sum(part.outputs for part in each.projections) for each in linears)


def prefill_operations(decoder, tokens):
    """Only work that is done counts: the last block goes past its KV for the final token alone."""
    *whole, last, _ = (each.layer for each in decoder.residuals)
    sums = tokens * weights_of(last.qkv) + weights_of(decoder.head)
    for layer in whole:
        sums += tokens * weights_of(*layer.weights)
        if isinstance(layer, Attention):
            sums += layer.out.inputs * tokens * (tokens + 1)
        if isinstance(layer, GatedDeltaNet):  # To recall, to update and to read.
            sums += 3 * tokens * layer.heads.values * layer.heads.key_dim
    return 2 * sums


async def beside_peers(options):
    """Each limit is the better of a probe before its work and one after."""
    limits = Limits(choose_backend(), usable_cores())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        checkpoint = save_shape(folder, SHAPE)
        save_tokenizer(folder, numbers=checkpoint.config["vocab_size"] - 259)
        decoder = build_decoder(checkpoint, read_config(checkpoint))
        operations, read = (
            prefill_operations(decoder, PROMPT),
            2 * weights_of(*decoder.weights, decoder.head),
        )
        own = ours(OURS, folder, "--load-format random --max-model-len 40000 --kv-tokens 60000")
        for server in (servers := [own, *options.hybrid_peer]):
            async with running.enter_context(server).turn() as client:
                await works.alone(client, 40, 8)
        for server in servers * options.rounds:
            async with server.turn() as client:
                peak = limits.operations()
                seconds = works.ttft(await works.alone(client, PROMPT, 2))
                peak, bandwidth = max(peak, limits.operations()), limits.bytes()
                gap = (await works.alone(client, 32, ANSWER)).mean_gap
                bandwidth = max(bandwidth, limits.bytes())
            figures = {HYBRID_PREFILL: PROMPT / seconds, HYBRID_STREAM: 1 / gap}
            shares = {
                HYBRID_PEAK: 100 * operations / seconds / peak,
                HYBRID_READ: 100 * read / gap / bandwidth,
            }
            yield server.name, figures | shares
        async with own.turn() as client:
            late = await works.alone(client, LONG, ANSWER)
            early = await works.alone(client, 32, ANSWER)
        figures = {HYBRID_LONG: 100 * early.mean_gap / late.mean_gap}
        yield OURS, figures | {"Hybrid: prefill of 32,000, tokens/s": LONG / works.ttft(late)}


def save_for_peers(folder):
    """As Qwen 3.5 is published, with a vision tower, though a tiny one."""
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision["out_hidden_size"] = SHAPES[SHAPE]["hidden_size"]
    config = AutoConfig.for_model(
        "qwen3_5", text_config=SHAPES[SHAPE], vision_config=vision, tie_word_embeddings=True
    )
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save_for_peers(sys.argv[1])
