import functools

import pytest
import torch

from tests.support import vision
from tests.support.fleet import Fleet


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name, dtype=torch.bfloat16):
        folder = tmp_path_factory.mktemp(name)
        vision.save(vision.FAMILIES[name], folder, dtype)
        return folder

    return save


@pytest.fixture
def fleet(checkpoint):
    with Fleet(checkpoint("qwen3-vl")) as started:
        yield started
