"""Ranks divide the hashing of a checkpoint, and arrive at the digest of one rank."""

from collections import Counter

import pytest

from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay_kernels.backends import open_kernels
from kvrelay_kernels.cores import Cores
from tests.common.test_lora import TABLES, adapt
from tests.support import models, quantizers
from tests.support.architectures import CASES
from tests.support.engines import C_BACKENDS
from tests.support.gguf_files import FAMILIES, convert
from tests.support.mtp import Mtp

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.usefixtures("derived_files"),
]
HOSTS = {"nnodes": 2, "dist_address": "first:1", "pipeline_parallel": 2, "expert_parallel": 2}


def tied(folder):
    return models.save(models.random_model(tie_word_embeddings=True), folder), {}


def adapted(folder):
    base = models.save(model := CASES["mistral"].model(), folder / "base")
    adapt(model, folder / "adapter", target_modules=[*TABLES, "v_proj"])
    return base, {"lora": str(folder / "adapter")}


def gptq(folder):
    quantizers.gptq(models.random_model(hidden_size=192, intermediate_size=64), folder, 4, 32)
    return folder, {}


def gguf(folder):
    architecture, case = FAMILIES["qwen3-moe"]
    return convert(architecture, case.model()).write(folder / "model.gguf"), {}


def with_mtp(folder):
    return Mtp(CASES["deepseek-v3"].model()).save(folder), {"speculate": "mtp"}


def load(model, **flags):
    """Returns the digest, and what each rank has hashed."""
    kernels, loaders = open_kernels(C_BACKENDS[0], Cores.exactly(1)), []
    for node in range(flags.get("nnodes", 1)):
        settings = EngineSettings(node_rank=node, **flags)
        for local in range(settings.ranks_per_node):
            files = open_checkpoint(str(model))
            profile = MemoryProfile(files, settings, kernels.backend, local_rank=local)
            profile.loader.load(kernels, profile.rank)
            loaders.append(profile.loader)
    reports = [each.report for each in loaders]
    return loaders[0].digest(reports, "abcd"), [each["tensors"] for each in reports]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("save", [tied, adapted, gptq, gguf, with_mtp])
def test_each_tensor_is_hashed_once_and_the_digest_is_that_of_one_rank(tmp_path, save):
    model, flags = save(tmp_path)
    flags |= {"weights_cache": str(tmp_path / "packed")}
    expected, [every] = load(model, **flags)
    digest, of_ranks = load(model, **flags, **HOSTS)
    assert digest == expected
    assert all(of_ranks)
    # Some tensors hold the matrices of several weights, each of which has a rank to hash it.
    times = Counter(name for each in of_ranks for name in each)
    assert times.keys() == every.keys()
    assert times.total() <= 1.25 * len(every)
    assert load(model, **flags, **HOSTS) == (digest, of_ranks), "from the cache of packed weights"
