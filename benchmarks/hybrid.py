"""A hybrid model of about 1B, as shares of the machine's limits and beside its peers.

Peers need a checkpoint with the same shape, which `python -m benchmarks.hybrid FOLDER` writes.
"""

import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.servers import ours
from benchmarks.tables import HYBRID, HYBRID_LONG, HYBRID_PEAK, OURS, figures_of
from benchmarks.turns import PROMPT, started, stream_at, turns
from kvrelay.layers.attention import Attention
from kvrelay.layers.recurrent import GatedDeltaNet
from kvrelay.layers.weights import Linear
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.runtime.flags import DEFAULT_MODEL
from tests.support.models import save_tokenizer
from tests.support.shapes import SHAPES, save_shape

LONG = 32_000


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
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_shape(folder, HYBRID)
        save_tokenizer(folder, numbers=checkpoint.config["vocab_size"] - 259)
        decoder = build_decoder(checkpoint, read_config(checkpoint))
        operations = prefill_operations(decoder, PROMPT)
        read = 2 * weights_of(*decoder.weights, decoder.head)
        own = ours(OURS, folder, "--load-format random --max-model-len 4096 --kv-tokens 8192")
        async with started(own, options, HYBRID) as servers:
            async for server, ttft, gap, peak, bandwidth in turns(servers * options.rounds):
                values = PROMPT / ttft, 1 / gap, 100 * read / gap / bandwidth
                figures = dict(zip(figures_of(HYBRID), values, strict=True))
                yield server, figures | {HYBRID_PEAK: 100 * operations / ttft / peak}
    early, late = (stream_at(context, HYBRID) for context in (32, LONG))
    for _ in range(2 * options.rounds + 1):
        yield OURS, {HYBRID_LONG: 100 * early() / late()}


def save_for_peers(folder):
    """As Qwen 3.5 is published, with a vision tower, though a tiny one."""
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision["out_hidden_size"] = SHAPES[HYBRID]["hidden_size"]
    config = AutoConfig.for_model(
        "qwen3_5", text_config=SHAPES[HYBRID], vision_config=vision, tie_word_embeddings=True
    )
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save_for_peers(sys.argv[1])
