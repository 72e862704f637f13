import hashlib
import math
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from kvrelay_kernels import sampling
from kvrelay_kernels.sampling import Constraints, SamplingMetadata, TokenCounts, default_params
from tests.kernels.conftest import LIBRARY
from tests.kernels.runs.sampler import assert_same_samples, random_samples, sample


@pytest.mark.parametrize("vocabulary", [1, 2, 15, 16, 17, 1003])
def test_samples_equal_the_references(kernels, portable, reference, vocabulary):
    inputs = random_samples(vocabulary, 8, 150)
    output = sample(kernels, *inputs)
    assert output == sample(portable, *inputs)
    assert_same_samples(output, sample(reference, *inputs))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.2, 3: 0.3}),
        ({"temperature": 0.5}, {0: 1 / 30, 1: 16 / 30, 2: 4 / 30, 3: 9 / 30}),
        ({"top_k": 2}, {1: 4 / 7, 3: 3 / 7}),
        ({"top_p": 0.71}, {1: 4 / 9, 2: 2 / 9, 3: 3 / 9}),
        ({"top_p": 0.69}, {1: 4 / 7, 3: 3 / 7}),
        ({"top_k": 2, "top_p": 0.55}, {1: 1}),
        ({"min_p": 0.6}, {1: 4 / 7, 3: 3 / 7}),
        ({"logit_bias": {1: -math.inf}}, {0: 1 / 6, 2: 2 / 6, 3: 3 / 6}),
        ({"allowed": bytes([0b0101])}, {0: 1 / 3, 2: 2 / 3}),
        ({"allowed": bytes([0b1101]), "top_k": 1}, {3: 1}),
        ({"given": 0}, {0: 1}),
        ({"prompt": [1], "presence_penalty": 9}, {0: 0.1, 1: 0.4, 2: 0.2, 3: 0.3}),
        ({"prompt": [1], "repetition_penalty": 2, "top_k": 2}, {2: 0.4, 3: 0.6}),
        (
            {"prompt": [], "generated": [1], "draft": [1], "frequency_penalty": math.log(2)},
            {0: 1 / 7, 1: 1 / 7, 2: 2 / 7, 3: 3 / 7},
        ),
    ],
)
def test_distributions_worked_out_by_hand(kernels, settings, shares):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    samples = [{"uniform": (i + 0.5) / 630, "temperature": 1} | settings for i in range(630)]
    counts = Counter(sample(kernels, logits, samples).tokens)
    assert {token: count / 630 for token, count in counts.items()} == pytest.approx(shares)
    if "given" not in settings:
        output = sample(kernels, logits, [samples[0] | {"processed": 1, "top_logprobs": 4}])
        [token], processed = output.tokens, output.logprobs[0]
        assert {id_: math.exp(each) for id_, each in processed.top} == pytest.approx(shares, 1e-5)
        assert math.exp(processed.logprob) == pytest.approx(shares[token], 1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_gives_no_token_and_spares_its_neighbour(kernels, reference, bad):
    logits = torch.tensor([[1, bad, 2], [1, 3, 2]])
    for backend in (kernels, reference):
        output = sample(backend, logits, [{"row": row, "top_logprobs": 1} for row in (0, 1)])
        assert (output.tokens, list(output.logprobs)) == ([-1, 1], [1])


def test_a_bias_and_the_penalties_are_summed_in_float64(kernels, reference):
    """In float32 they would cancel, and the tie would go to token 0."""
    settings = {"prompt": [], "generated": [1] * 3, "logit_bias": {1: 4 + 1e-9}}
    samples = [settings | {"frequency_penalty": 1, "presence_penalty": 1}]
    for backend in (kernels, reference):
        assert sample(backend, torch.zeros(1, 2), samples).tokens == [1]


def test_reused_params_and_counts_keep_nothing_of_the_last_request(kernels):
    params, counts, logits = default_params(1), TokenCounts(1, 3), torch.tensor([[3.0, 2, 1]])
    params["counts_row"], params["presence_penalty"] = 0, 9
    counts.add(np.array([0]), np.array([0]))
    banned = {0: Constraints({1: -math.inf})}
    assert kernels.sample(logits, SamplingMetadata(params, banned, counts)).tokens == [2]
    assert kernels.sample(logits, SamplingMetadata(params, {}, counts)).tokens == [1]
    counts.reset(0, [])
    assert kernels.sample(logits, SamplingMetadata(params, {}, counts)).tokens == [0]


@pytest.mark.parametrize("library", [LIBRARY, None], ids=["c", "hashlib"])
@pytest.mark.parametrize("count", [0, 1, 37])
def test_uniforms_are_blake2b_of_seed_choice_and_position(monkeypatch, library, count):
    monkeypatch.setattr(sampling, "installed_library", lambda: library)
    keys = np.random.default_rng(0).integers(2**64, size=(3, count), dtype=np.uint64)
    digests = [hashlib.blake2b(struct.pack("<3Q", *key), digest_size=8).digest() for key in keys.T]
    expected = [(int.from_bytes(digest, "little") >> 11) / 2**53 for digest in digests]
    assert sampling.uniforms(*keys).tolist() == expected


def test_the_output_types_import_no_array_library():
    check = "import sys, kvrelay_kernels.sampled; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
