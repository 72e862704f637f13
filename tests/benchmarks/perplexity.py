"""Perplexity on real prose: the language reference that comes with Python."""

from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from kvrelay.checkpoint import open_checkpoint
from kvrelay.host import usable_cores
from kvrelay_kernels.batch import Span
from kvrelay_kernels.tiers import choose_tier
from tests.benchmarks.step import BLOCK_SIZE, CHUNK, Step


def perplexity(model, dtype, passages):
    """Over the first 256 tokens of that many topics."""
    folder = open_checkpoint(model, weights=False).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = (tokenizer.encode(" ".join(text.split())).ids for text in sorted(set(topics.values())))
    step = Step(model, choose_tier(), dtype, threads=usable_cores(), most_outputs=CHUNK)
    run, losses = step.kernels.record(step.ops), []
    for tokens in [tokens for tokens in texts if len(tokens) > CHUNK][:passages]:
        spans = [Span(tokens[:CHUNK], 0, range(CHUNK // BLOCK_SIZE))]
        step.batch.load(spans)
        step.outputs.load(spans, range(CHUNK))
        run()
        following = torch.tensor(tokens[1 : CHUNK + 1])
        losses.append(torch.nn.functional.cross_entropy(step.logits, following))
    return float(torch.stack(losses).mean().exp())
