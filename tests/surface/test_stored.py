"""What a release stored opens in every later one. Samples are added to, and never written again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from kvrelay_cli.bench.report import load_report
from kvrelay_cli.plan.kinds import read_kinds
from tests.helm import chart
from tests.support.fleet import Fleet

SAMPLES = Path(__file__).with_name("samples")
PROMPT = [1, 2, 3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "turbo4", "turbo3"])
def test_disk_kv_of_version_1_is_found_and_gives_the_bits_of_a_cold_run(tmp_path, dtype):
    """So the keys, the fingerprint, the layout and the kernels' bits must all have held."""
    shutil.copytree(SAMPLES / "disk-kv-1", folder := tmp_path / "kv")
    with Fleet(SAMPLES / "model") as fleet:
        flags = f"--load-format random --block-size 8 --kv-dtype {dtype} --kv-disk-dir {folder}"
        client = fleet.start(prefill=0, decode_flags=flags)
        found, cold = (
            client.complete(PROMPT, max_tokens=3, logprobs=1, **salt)
            for salt in ({}, {"cache_salt": "other"})
        )
    assert found["usage"]["prompt_tokens_details"]["cached_tokens"] == 8
    assert found["choices"] == cold["choices"]


def test_a_bench_report_of_version_1_opens_whole():
    path = SAMPLES / "bench-report-1.json"
    assert json.loads(load_report(path).model_dump_json()) == json.loads(path.read_text())


def test_a_costs_file_of_version_1_opens_whole():
    path = SAMPLES / "costs-1.yaml"
    kinds = {
        name: kind.model_dump(exclude_unset=True) for name, kind in read_kinds(str(path)).items()
    }
    assert kinds == yaml.safe_load(path.read_text())["kinds"]


def test_the_values_of_the_first_chart_render():
    assert chart.render(file=SAMPLES / "chart-values-0.1.yaml")
