"""Sampling, with random parameters."""

import math
import random

import numpy as np
import pytest
import torch

from kvrelay_kernels.sampling import Constraints, SamplingMetadata, TokenCounts, default_params
from tests.kernels.runs import seed


def sample(kernels, logits, samples):
    """Each sample is a dict of PARAMS' and Constraints' fields, its prompt and its generated."""
    params, constraints = default_params(len(samples)), {}
    counts = TokenCounts(len(samples), logits.shape[1], kernels.device)
    for index, each in enumerate(map(dict, samples)):
        if "prompt" in each:
            params["counts_row"][index] = row = len(samples) - 1 - index
            counts.reset(row, each.pop("prompt"))
            generated = np.array(each.pop("generated", ()), int)
            counts.add(np.full_like(generated, row), generated)
        if own := {name: each.pop(name) for name in Constraints._fields if name in each}:
            constraints[index] = Constraints(**own)
        for name, value in each.items():
            params[name][index] = value
    return kernels.sample(logits.to(kernels.device), SamplingMetadata(params, constraints, counts))


def random_samples(vocabulary, rows, count):
    """Returns logits, and samples from them."""
    rng = random.Random(vocabulary)
    seed(vocabulary)
    logits = 3 * torch.randn(rows, vocabulary)
    logits[0] = logits[0].round()  # Ties.
    return logits, [_random_sample(rng, index % rows, vocabulary) for index in range(count)]


def _random_sample(rng, row, vocabulary):
    mask = bytearray(rng.randbytes(vocabulary // 8 + 1))
    mask[0] |= 1
    prompt, generated = (rng.choices(range(vocabulary), k=vocabulary // 3) for _ in range(2))
    constraints = {
        "allowed": rng.choice([None, None, bytes(mask)]),
        "draft": rng.choices(range(vocabulary), k=rng.choice([0, 4])),
        "logit_bias": {
            token: rng.choice([-math.inf, -2.1, 3])
            for token in rng.sample(range(1, vocabulary), vocabulary // 4)
        },
    }
    return {
        "row": row,
        "given": rng.choice([-1, -1, -1, rng.randrange(vocabulary)]),
        "temperature": (temperature := rng.choice([0, 0.01, 0.7, 1, 30])),
        "processed": row % 2 == 0 and temperature != 0.01,  # There, weights underflow unequally.
        "uniform": rng.random(),
        "top_k": rng.choice([0, 0, 1, 5, vocabulary - 1, vocabulary + 9, 2**32 + 1]),
        "top_p": rng.choice([1, 1, 0, 0.3, 0.95]),
        "min_p": rng.choice([0, 0, 0.1, 1]),
        "repetition_penalty": rng.choice([1, 0.5, 1.7]),
        "frequency_penalty": rng.choice([0, -0.7, 1.1]),
        "presence_penalty": rng.choice([0, -1.3, 0.4]),
        "top_logprobs": rng.choice([-1, 0, 1, min(20, vocabulary)]),
        **rng.choice([{}, constraints, constraints]),
        **rng.choice([{}, *[{"prompt": prompt, "generated": generated}] * 2]),
    }


def assert_same_samples(output, expected):
    assert output.tokens == expected.tokens
    assert output.logprobs.keys() == expected.logprobs.keys()
    for ours, theirs in zip(output.logprobs.values(), expected.logprobs.values(), strict=True):
        assert ours.rank == theirs.rank
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert list(dict(ours.top)) == list(dict(theirs.top))
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5)
