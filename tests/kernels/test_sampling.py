import math
import random
from collections import Counter

import pytest
import torch

from kvrelay_kernels.draw import Draw
from tests.kernels.runs import assert_same_picks, random_draw


@pytest.mark.parametrize("vocabulary", [1, 2, 15, 16, 17, 1003])
def test_picks_equal_the_references(kernels, portable, reference, vocabulary):
    rng = random.Random(vocabulary)
    torch.manual_seed(vocabulary)
    logits = 3 * torch.randn(8, vocabulary)
    logits[0] = logits[0].round()  # Ties.
    draws = [random_draw(rng, index % 8, vocabulary) for index in range(150)]
    picks = kernels.sample(logits, draws)
    assert picks == portable.sample(logits, draws)
    assert_same_picks(picks, reference.sample(logits, draws))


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
        ({"shifts": {1: -math.inf}}, {0: 1 / 6, 2: 2 / 6, 3: 3 / 6}),
        ({"allowed": bytes([0b0101])}, {0: 1 / 3, 2: 2 / 3}),
        ({"allowed": bytes([0b1101]), "top_k": 1}, {3: 1}),
        ({"given": 0}, {0: 1}),
    ],
)
def test_distributions_worked_out_by_hand(kernels, settings, shares):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    draws = [Draw(0, uniform=(i + 0.5) / 630, **{"temperature": 1} | settings) for i in range(630)]
    counts = Counter(pick.token for pick in kernels.sample(logits, draws))
    assert {token: count / 630 for token, count in counts.items()} == pytest.approx(shares)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_gives_no_token_and_spares_its_neighbour(kernels, reference, bad):
    logits = torch.tensor([[1, bad, 2], [1, 3, 2]])
    for backend in (kernels, reference):
        broken, sound = backend.sample(logits, [Draw(0), Draw(1)])
        assert (broken, sound.token) == (None, 1)
