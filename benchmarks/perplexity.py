"""Perplexity on real prose: the language reference that comes with Python."""

from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from benchmarks.step import BLOCK_SIZE, CHUNK, Step
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.host import usable_cores
from kvrelay_kernels.backends import choose_backend
from kvrelay_kernels.batch import Span


def prose(model):
    """The tokens of each topic that is longer than a chunk."""
    folder = open_checkpoint(model).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = (tokenizer.encode(" ".join(text.split())).ids for text in sorted(set(topics.values())))
    return [tokens for tokens in texts if len(tokens) > CHUNK]


def perplexity(model, dtype, passages, kv_dtype=torch.bfloat16):
    """Over the first 256 tokens of that many topics."""
    step = Step(
        model, choose_backend(), dtype, kv_dtype, threads=usable_cores(), most_outputs=CHUNK
    )
    run, losses = step.kernels.record(step.ops), []
    for tokens in prose(model)[:passages]:
        spans = [Span(tokens[:CHUNK], 0, range(CHUNK // BLOCK_SIZE))]
        step.batch.load(spans)
        step.outputs.load(spans, range(CHUNK))
        run()
        following = torch.tensor(tokens[1 : CHUNK + 1])
        losses.append(torch.nn.functional.cross_entropy(step.logits, following))
    return float(torch.stack(losses).mean().exp())
