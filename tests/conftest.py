import gc
import os
import shutil
import signal

import pytest
import torch

pytest.register_assert_rewrite("tests.support", "tests.kernels.adapters", "tests.kernels.runs")

from tests.support.interpreter import use_interpreter_without_a_gpu  # noqa: E402

use_interpreter_without_a_gpu()

from kvrelay_decode.speculation import speculator  # noqa: E402
from tests.support import models  # noqa: E402
from tests.support.fleet import Fleet  # noqa: E402
from tests.support.quick_cases import mark_cases_beyond_the_quick  # noqa: E402

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # More would spin against the other processes.
gc.set_threshold(50_000)  # The simulations and Triton's interpreter make millions of objects.


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(items):
    mark_cases_beyond_the_quick(items)


@pytest.fixture(scope="session", autouse=True)
def weights_cache(tmp_path_factory):
    """Keeps the tests' models out of the user's own cache."""
    os.environ["KVRELAY_WEIGHTS_CACHE"] = str(folder := tmp_path_factory.mktemp("packed"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return models.save(models.random_model().bfloat16(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def windowed_model(tmp_path_factory):
    return models.save(models.windowed_model().bfloat16(), tmp_path_factory.mktemp("windowed"))


@pytest.fixture
def fleet(tiny_model):
    with Fleet(tiny_model) as started:
        yield started
        for name, service in started.services.items():  # pytest shows this if the test failed.
            print(f"--- {name}\n{service.output()[-3000:]}")


@pytest.fixture(scope="module")
def tiny(tiny_model):
    """A split cluster on the random model, whose every token depends on all before it."""
    with Fleet(tiny_model) as started:
        started.start(prefill_flags="--chunk-tokens 100", decode_flags="--kv-tokens 30000")
        yield started.client
        started.client.wait_until_idle()


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return models.save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_cluster(scripted_model):
    with Fleet(scripted_model) as started:
        yield started.start(
            prefill_flags="--kv-tokens 3200",
            decode_flags="--kv-tokens 4000 --max-num-seqs 8",
            gateway_flags="--default-max-tokens 30",
        )


@pytest.fixture
def scripted(scripted_cluster):
    """A split cluster whose answers are known. Every test must leave both pools empty."""
    yield scripted_cluster
    scripted_cluster.wait_until_idle()


@pytest.fixture
def drafting(monkeypatch):
    """Speculators in this process draft as much as they may, whatever their timings."""
    monkeypatch.setattr(speculator, "_best_length", lambda hits, misses, price, most: max(most, 0))
    for constant in ("FULL_SHARE", "ALLOWANCE", "MOST_CREDIT"):
        monkeypatch.setattr(speculator, constant, 1e9)


@pytest.fixture
def derived_files(tmp_path_factory, monkeypatch):
    """The folder for the files that are built from a GGUF's metadata."""
    folder = tmp_path_factory.mktemp("assets")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder))
    return folder
