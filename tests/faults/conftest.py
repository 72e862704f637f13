import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def fleet(tiny_model):
    with Fleet(tiny_model) as started:
        yield started
