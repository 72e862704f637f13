import asyncio
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay.runtime.tasks import until
from kvrelay_cli.bench.report import load_report
from tests.support.cluster import Process

SAMPLE = Path(__file__).parents[2] / "surface/samples/bench-report-1.json"
SMALL = "--requests 4 --prompt-tokens 20 --output-tokens 5"


def saved(name="out.json"):
    return load_report(Path(name))


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_kvrelay_is_measured(scripted, bench, protocol, api):
    url = scripted.url if protocol == "http" else f"grpc://{scripted.grpc_address}"
    prompts = "--api chat" if api == "chat" else "--max-token-id 255"
    output = await bench(f"--url {url} {SMALL} {prompts} --max-mean-gap-ms 60000 --report out.json")
    assert "unavailable" not in output
    [run] = saved().runs
    assert (run.concurrency, run.summary.completed, run.summary.attainment) == (4, 4, 1)
    assert {request.output_tokens for request in run.requests} == {5}
    if api == "completions":
        assert {(r.prompt_tokens, len(r.events)) for r in run.requests} == {(20, 5)}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_ids_beyond_the_vocabulary_stop_the_warm_up(scripted, bench, protocol):
    url = scripted.url if protocol == "http" else f"grpc://{scripted.grpc_address}"
    assert "Try a lower --max-token-id" in await bench(f"--url {url} {SMALL}", 1)


async def test_fewer_requests_than_the_usual_streams_need_no_other_flag(other, bench):
    await bench(f"--url {other.url} --requests 2 --report out.json")
    [run] = saved().runs
    assert (run.concurrency, run.summary.completed) == (2, 2)


async def test_no_prompt_is_sent_twice(other, bench):
    for _ in range(2):
        await bench(f"--url {other.url} {SMALL} --rate 200,400 --seed 1")
    assert len({tuple(body["prompt"][:4]) for body in other.bodies}) == len(other.bodies) == 20


async def test_a_trace_that_does_not_fit_is_refused_scaled_or_clipped(other, bench, tmp_path):
    (tmp_path / "t").write_text("timestamp,input_length,output_length\n0,100,4\n9000,3000,10")
    command = f"--url {other.url} --trace t --rate 100 --warmup 0"
    refusal = await bench(command, 1)
    assert "1 of 2 requests are above the server's limit of 1000 tokens" in refusal
    await bench(f"{command} {re.search('--length-scale .*', refusal)[0]}")
    assert "were clipped" in await bench(f"{command} --clip --report out.json")
    assert sorted(len(body["prompt"]) for body in other.bodies) == [33, 100, 990, 995]
    assert [request.due for request in saved().runs[0].requests] == [0, 0.01]


async def test_a_traces_times_can_be_stretched(other, bench, tmp_path):
    (tmp_path / "t").write_text("timestamp,input_length,output_length\n0,10,4\n20,10,4")
    for scale in (1, 3):
        await bench(f"--url {other.url} --trace t --time-scale {scale} --report {scale}.json")
    once, thrice = (saved(f"{scale}.json").runs[0].requests[1].due for scale in (1, 3))
    assert (once, thrice) == pytest.approx((0.02, 0.06))


async def test_prompts_can_be_words_for_a_server_that_takes_no_ids(other, bench):
    other.refusal = lambda body: not isinstance(body["prompt"], str) and "prompt is no string"
    assert "Try --text-prompts" in await bench(f"--url {other.url} {SMALL}", 1)
    await bench(f"--url {other.url} {SMALL} --text-prompts")
    assert len(other.bodies[-1]["prompt"].split()) == 20


async def test_the_search_says_when_nothing_fails_and_when_nothing_passes(other, bench):
    command = f"--url {other.url} {SMALL} --search --rate 500 --max-ttft-ms"
    assert "Even the highest rate tried" in await bench(f"{command} 60000 --report out.json")
    assert saved().search.highest_passed == saved().runs[-1].rate
    assert "No rate met the target" in await bench(f"{command} 0.001")


async def test_a_refused_field_can_be_left_out(other, bench):
    other.refusal = lambda body: "ignore_eos" in body and "unknown field ignore_eos"
    assert "Try --omit-fields ignore_eos" in await bench(f"--url {other.url} {SMALL}", 1)
    await bench(f"--url {other.url} {SMALL} --omit-fields ignore_eos")


async def test_failures_show_no_key_no_markup_and_no_zeros(other, bench, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{other.url}/v1")
    other.refusal = lambda body: f"[/bold] {other.keys[-1]}"
    for key in ("", "--api-key sk-secret2"):
        output = await bench(f"--url {other.url} {SMALL} --warmup 0 --report out.json {key}", 1)
        assert "4 failed: HTTP 400: [/bold] Bearer ***" in output
        assert re.search(r"Output tokens/s +unavailable", output)
        assert "secret" not in output + (tmp_path / "out.json").read_text()
    assert set(other.keys) == {"Bearer sk-secret", "Bearer sk-secret2"}
    assert "secret" not in await bench(f"--url {other.url.replace('//', '//me:secret@')}", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1 --concurrency 2", "--concurrency cannot be used with --rate"),
        ("--trace t --prompt-tokens 5", "--trace cannot be used with --prompt-tokens"),
        ("--length-scale 2", "--length-scale needs --trace"),
        ("--search", "--search needs --max-ttft-ms or --max-mean-gap-ms"),
        ("--concurrency 8 --requests 2", "--concurrency is 8, above --requests 2"),
        ("--prompt-tokens 999", "limit of 1000 tokens (the longest is 1063)"),
        ("--report missing/out.json", "cannot write --report missing/out.json"),
        ("--plots /dev/null/plots", "cannot write --plots"),
        ("--trace missing", "--trace missing: No such file"),
    ],
)
async def test_bad_flags_are_refused_before_any_load(other, bench, flags, message):
    assert message in await bench(f"--url {other.url} {flags}", 1)
    assert not other.bodies


async def test_ctrl_c_keeps_the_partial_report(other, tmp_path):
    async def hang(body):
        yield {"choices": [{"text": "a"}]}
        await asyncio.Event().wait()

    other.answer, path = hang, tmp_path / "out.json"
    with Process("bench", "--url", other.url, "--warmup", 0, "--report", path) as process:
        await until(lambda: other.open_streams == 4 or process.popen.poll() is not None)
        process.popen.send_signal(signal.SIGINT)
        await until(lambda: process.popen.poll() is not None)
    assert process.popen.returncode == 130
    assert "Traceback" not in process.output()
    assert [request.cancelled for request in saved(path).runs[0].requests] == [True] * 4


async def test_a_version_1_report_is_compared_and_drawn(bench, tmp_path):
    changed = json.loads(SAMPLE.read_text()) | {"label": r"[/b] $\nope$"}
    changed["workload"]["requests"] += 1
    changed["runs"][0]["summary"]["output_tokens_per_second"] *= 2
    (tmp_path / "b.json").write_text(json.dumps(changed), "utf-16")  # As PowerShell saves it.
    output = await bench(f"compare {SAMPLE} b.json --plots plots")
    assert re.search(r"Output tokens/s .*\(2\.00x\)", output)
    assert changed["label"] in output
    assert re.findall("the workloads differ in (.*)", output) == ["requests: 4 against 5"]
    assert (tmp_path / "plots/latency.png").exists()
    assert (tmp_path / "plots/gaps.png").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "has version 2, and this kvrelay reads only 1"),
        ('"completed":4', '"completed":"all"', "is damaged: runs.0.summary.completed"),
        ("]}", "", "is damaged"),
    ],
)
async def test_a_newer_or_damaged_report_is_refused(bench, tmp_path, old, new, message):
    (tmp_path / "b.json").write_text(SAMPLE.read_text().replace(old, new))
    assert message in await bench(f"compare {SAMPLE} b.json", 1)


def test_help_imports_nothing_heavy():
    script = "import sys, kvrelay_cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "grpc", "numpy", "rich", "matplotlib", "torch"} & set(modules)
