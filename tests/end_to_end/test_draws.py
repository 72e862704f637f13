"""A few of the draws of `make everything`."""

import pytest

from tests.chaos.everything import check


@pytest.mark.parametrize(
    "seed", [11, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 11))]
)
def test_a_drawn_deployment_gives_a_plain_workers_bits(seed):
    assert check(seed, requests=6)["draws"] == 6


def test_one_that_cannot_work_is_refused_as_the_manual_says():
    assert check(25, requests=1) == {"refused": 1}
