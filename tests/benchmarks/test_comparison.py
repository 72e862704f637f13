"""The comparison's own logic. Nothing here asserts a speed."""

import math
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import gpu, headline, tables, works
from benchmarks.servers import ours
from kvrelay.runtime.errors import StartupError
from kvrelay_cli.bench import workload
from tests.support.cluster import wait_until
from tests.support.engines import C_BACKENDS
from tests.support.models import save_tokenizer
from tests.support.shapes import SHAPES, save_shape


def test_a_target_is_held_against_the_best_setting_of_a_peer_round_by_round():
    speeds = {"kvrelay": [10, 20, 30], "vLLM-bf16": [1], "vllm-fp32": [4, 8, 20], "llama-Q8": [5]}
    gaps = {"kvrelay": [10], "vllm": [140], "vllm-small": [50], "vllm-smaller": [45]}
    lines = tables.targets_table({"Lone stream, tokens/s": speeds, tables.GAP: gaps}).splitlines()
    assert [line.split(" | ", 2)[2] for line in lines[2:] if "unavailable" not in line] == [
        "vllm-fp32 | 2 | 2.5 (1.5 to 2.5) | yes |",
        "vllm | 15 | 14 | no |",
        "vllm-smaller | 4 | 4.5 | yes |",
    ]


def test_bounds_are_judged_by_the_median():
    figures = {
        "Ready after, s": {"kvrelay": [9, 11, 12]},
        "Prefill of 512, % of the cores' peak": {"kvrelay": [60, 71, 72]},
    }
    lines = tables.bounds_table(figures).splitlines()[2:]
    assert [line.split()[-2] for line in lines if "unavailable" not in line] == ["yes", "no"]


@pytest.mark.thorough
async def test_a_server_is_frozen_between_turns_and_its_errors_stop_the_run(tiny_model):
    with ours("tiny", str(tiny_model), "--kv-tokens 64", prefill=0) as server:
        async with server.turn() as client:
            with pytest.raises(StartupError, match="tiny: HTTP 400"):
                await works.goodput(client, [workload.Shape(0, 9999, 2)], {})
        processes = server.processes()
        wait_until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED})
    assert len(processes) == 4  # The launcher, a worker, the gateway and its template renderer.
    assert not any(process.is_running() for process in processes)


@pytest.mark.thorough
def test_the_gpu_benchmark_has_a_figure_for_each_work():
    pytest.importorskip("triton")
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256}
    config = SHAPES["1b"] | tiny | {"num_attention_heads": 2, "num_key_value_heads": 1}
    figures = dict(gpu.against_torch(config, 3, 3, [2], rounds=1, steps=1))
    assert list(figures) == ["Prefill of 3", "2 streams at 3"]
    assert (
        min(gpu.lone_stream(gpu.load(config, 256), config, rounds=1, steps=1), *figures.values())
        > 0
    )


@pytest.mark.thorough
def test_the_gpu_benchmark_times_a_hybrid_with_and_without_its_scans():
    pytest.importorskip("triton")
    tiny = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 256, "head_dim": 16}
    tiny |= {"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 64}
    config = SHAPES["qwen3.5-1b"] | tiny | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    assert 0 < gpu.cost_of_the_fixed_order(config, 16, rounds=1, steps=1) < math.inf


def test_the_gpu_checks_comparison_of_bits_sees_a_difference(monkeypatch):
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256}
    config, load = (
        SHAPES["1b"] | tiny | {"num_attention_heads": 2, "num_key_value_heads": 1},
        gpu.load,
    )
    monkeypatch.setattr(gpu, "CUDA", C_BACKENDS[0])
    assert gpu.has_the_same_bits(config, 300)
    monkeypatch.setattr(
        gpu, "load", lambda *a, **flags: load(*a, kv_dtype="fp32" if flags else "auto")
    )
    assert not gpu.has_the_same_bits(config, 300)


@pytest.mark.thorough
async def test_the_headline_measures_every_server_for_every_target(monkeypatch):
    small = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 10240,
    }
    monkeypatch.setitem(SHAPES, "1b", SHAPES["1b"] | small | {"head_dim": 2})
    with tempfile.TemporaryDirectory() as folder:
        save_shape(folder, "1b", max_position_embeddings=headline.CONTEXT)
        save_tokenizer(folder, numbers=10240 - 259)
        peer = ours("another", folder, "--load-format random --kv-tokens 20000", prefill=0)
        given = {"precision": "int4", "weights": None, "works": None, "steady_seconds": 0.5}
        options, figures = SimpleNamespace(shape="1b", peer=[peer], rounds=1, **given), {}
        monkeypatch.setattr(works, "PAUSE_SECONDS", 0)
        async for server, found in headline.beside_peers(options):
            for figure, value in found.items():
                figures.setdefault(figure, {})[server] = [value]
    for figure, *_ in tables.HEADLINE_TARGETS:
        assert set(figures[figure]) == {"kvrelay", "another"}, figure
    assert figures[tables.READ]["kvrelay"][0] > 0


def test_a_headline_target_is_held_against_the_best_peer_of_any_kind():
    speeds = {"kvrelay": [30], "vllm": [10], "openvino": [25], "llama": [20]}
    lines = tables.targets_table({tables.streams(4): speeds}, tables.HEADLINE_TARGETS).splitlines()
    assert [line for line in lines[2:] if "unavailable" not in line] == [
        "| 4 streams, tokens/s | kvrelay | openvino | 1.5 | 1.2 | no |"
    ]
