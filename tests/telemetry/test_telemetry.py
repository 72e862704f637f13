"""Spans, metrics and logs, from one split cluster that exports over both protocols."""

import json
import secrets
import shutil
import signal
import socket
import subprocess
import urllib.request

import pytest
from opentelemetry.sdk.trace import TracerProvider

from kvrelay.client import AbortedError, Client
from tests.support.cluster import wait_until
from tests.support.collector import Collector, Scrape
from tests.support.fleet import Fleet

SECRET = "swordfish " * 25
ROOT, CALLER = "text_completion tiny", "00f067aa0ba902b7"
STAGES = ["receive", "tokenize", "route", "reserve", "queue", "prefill", "first_token"]
ENDLESS = {"max_tokens": 3000, "ignore_eos": True}
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def traced(tiny_model, collector):
    over_grpc, over_http = (collector.variables(p) | AT_ONCE for p in ("grpc", "http/protobuf"))
    over_http["OTEL_EXPORTER_OTLP_ENDPOINT"] += "/v1/traces"  # As people often write it.
    with Fleet(tiny_model) as fleet:
        fleet.add_worker("prefill0", "--chunk-tokens 96", env=over_grpc)
        fleet.add_worker("decode0", "--log-level debug", env=over_http)
        flags = "--served-model-name tiny --log-format json"
        fleet.client = fleet.add_gateway(flags=flags, env=over_grpc)
        yield fleet


def post(client, body, traceparent):
    headers = {"traceparent": traceparent, "X-Request-Id": "theirs"}
    request = urllib.request.Request(
        f"{client.url}/v1/completions", json.dumps(body).encode(), headers
    )
    return urllib.request.urlopen(request)


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{CALLER}-{flags}"


def test_one_trace_over_three_services_whose_stages_add_up(traced, collector):
    trace_id, header = new_trace()
    body = {
        "prompt": SECRET,
        "max_tokens": 50,
        "ignore_eos": True,
        "seed": 7,
        "return_timing": True,
    }
    answer = json.load(post(traced.client, body, header))
    spans = collector.trace(trace_id, ROOT, "prefill", "decode")
    [root], [prefill] = spans[ROOT], spans["prefill"]

    shape = {
        name: (each[0].service.removeprefix("kvrelay-"), len(each)) for name, each in spans.items()
    }
    assert shape == {
        **dict.fromkeys([ROOT, *STAGES], ("gateway", 1)),
        **dict.fromkeys(["queue", "prefill"], ("prefill", 1)),
        **dict.fromkeys(["admit", "decode"], ("decode", 1)),
        "prefill_chunk": ("prefill", 3),
        "transfer": ("decode", len(spans["transfer"])),
    }
    parents = {name: each[0].parent for name, each in spans.items()}
    assert parents == dict.fromkeys(spans, root.id) | {ROOT: CALLER, "prefill_chunk": prefill.id}
    assert [chunk.attributes["kvrelay.tokens"] for chunk in spans["prefill_chunk"]] == [96, 96, 58]
    moved = [transfer.attributes for transfer in spans["transfer"]]
    assert sum(each["kvrelay.bytes"] for each in moved) == traced.client.total("kv_bytes_received")
    assert {each["kvrelay.transport"] for each in moved} == {"ucx"}
    expected = {"operation.name": "text_completion", "request.model": "tiny", "request.seed": 7}
    expected |= {"usage.input_tokens": 250, "usage.output_tokens": 50}
    expected |= {"response.finish_reasons": ["length"], "request.max_tokens": 50}
    assert {key: root.attributes[f"gen_ai.{key}"] for key in expected} == expected

    assert root.attributes["gen_ai.response.id"] == answer["id"]
    assert root.attributes["kvrelay.client_request_id"] == "theirs"

    timing = answer["timing"]
    assert (timing["trace_id"], timing["ttft_ms"]) == (trace_id, root.attributes["kvrelay.ttft_ms"])
    assert [stage["name"] for stage in timing["stages"]] == STAGES
    assert [stage["ms"] for stage in timing["stages"]] == [spans[name][0].ms for name in STAGES]
    assert sum(spans[name][0].ms for name in STAGES) == pytest.approx(timing["ttft_ms"])

    [line] = wait_until(
        lambda: [s for s in traced["gateway"].output().splitlines() if trace_id in s]
    )
    assert json.loads(line)["request_id"] == answer["id"].removeprefix("cmpl-")
    assert (
        f"request_id={json.loads(line)['request_id']} trace_id={trace_id}"
        in traced["decode0"].output()
    )
    everything = str(collector.requests) + "".join(s.output() for s in traced.services.values())
    assert "swordfish" not in everything


def test_the_caller_decides_whether_to_trace_and_a_bad_header_is_harmless(traced, collector):
    unsampled, header = new_trace("00")
    body = {"prompt": "abc", "max_tokens": 2, "ignore_eos": True}
    assert "timing" not in json.load(post(traced.client, body, header))
    fresh = json.load(post(traced.client, body | {"return_timing": True}, "00-nonsense"))
    assert (
        collector.trace(fresh["timing"]["trace_id"], ROOT, "prefill", "decode")[ROOT][0].parent
        == ""
    )
    assert not collector.spans(unsampled)


def test_a_request_that_is_given_up_has_one_whole_trace(traced, collector):
    client, (left, header) = traced.client, new_trace()
    with post(client, {"prompt": "abc", "stream": True} | ENDLESS, header) as response:
        assert all(response.readline() for _ in range(9))
    tracer = TracerProvider().get_tracer("caller")
    with tracer.start_as_current_span("call") as span, Client(client.grpc_address) as caller:
        pieces = iter(stream := caller.generate("abc", **ENDLESS))
        assert all(next(pieces) for _ in range(4))
        caller.abort(stream.request_id)
        with pytest.raises(AbortedError):
            stream.result()

    for trace_id, reason in ((left, "disconnected"), (f"{span.context.trace_id:032x}", "aborted")):
        spans = collector.trace(trace_id, ROOT, "abort", "prefill", "decode")
        ids = {each.id for named in spans.values() for each in named}
        assert {
            each.name for named in spans.values() for each in named if each.parent not in ids
        } == {ROOT}
        assert spans["abort"][0].attributes["kvrelay.reason"] == reason
        assert spans[ROOT][0].attributes["error.type"] == "aborted"
        metrics = Scrape(f"{client.url}/metrics")
        assert metrics("kvrelay_aborts_total", reason=reason) == 1


def test_a_caller_that_hangs_up_on_a_finished_answer_has_aborted_nothing(traced):
    before = scrape_all(traced)[0]("kvrelay_aborts_total")
    with Client(traced.client.grpc_address) as caller:
        for _ in range(40):
            with caller.generate("a", max_tokens=1) as stream:
                assert next(iter(stream)).finish_reason
    wait_until(lambda: not scrape_all(traced)[0]("kvrelay_requests_open"))
    assert scrape_all(traced)[0]("kvrelay_aborts_total") == before


def test_a_resume_has_a_span_with_its_reason(traced, collector):
    traced["decode0"].switch("damage_once").touch()
    with Client(traced.client.grpc_address) as caller:
        timing = (
            caller.generate("abc", max_tokens=3, ignore_eos=True, return_timing=True)
            .result()
            .timing
        )
    spans = collector.trace(timing.trace_id, ROOT, "prefill", "prefill", "decode")
    [resume] = spans["resume"]
    assert resume.attributes["kvrelay.reason"] == "transfer"
    assert "checksum" in resume.attributes["kvrelay.detail"]
    assert len(spans["reserve"]) == 2
    assert sum(timing.stages_ms.values()) == pytest.approx(timing.ttft_ms)
    assert Scrape(f"{traced.client.url}/metrics")("kvrelay_resumes_total", reason="transfer") == 1
    assert Scrape(traced.status("decode0")["metrics_url"])("kvrelay_transfer_failures_total") == 1


def scrape_all(fleet):
    urls = [f"{fleet.client.url}/metrics", *(w["metrics_url"] for w in fleet.client.workers())]
    return list(map(Scrape, urls))


def test_metrics_count_what_happened(traced):
    traced.client.wait_until_idle()
    before = scrape_all(traced)
    traced.client.complete("a" * 40, max_tokens=9, n=2, ignore_eos=True)
    wait_until(lambda: not scrape_all(traced)[0]("kvrelay_requests_open"))
    after = scrape_all(traced)
    for service, name, rise in [
        (0, "gen_ai_server_time_to_first_token_seconds_count", 1),
        (0, "gen_ai_server_time_per_output_token_seconds_count", 1),
        (0, "gen_ai_server_request_duration_seconds_count", 1),
        (0, "kvrelay_token_gap_seconds_count", 16),
        (1, "kvrelay_prompt_tokens_computed_total", 40),
        (1, "kvrelay_queue_seconds_count", 1),
        (2, "kvrelay_tokens_generated_total", 16),
        (2, "kvrelay_transfer_seconds_count", 1),
    ]:
        assert after[service](name) - before[service](name) == rise, name
    assert after[2]("kvrelay_transfer_bytes_total") == traced.client.total("kv_bytes_received")
    assert after[0]("kvrelay_workers", state="ready") == 2
    assert all(
        each("vllm:cache_config_info", block_size="16", num_gpu_blocks="256") for each in after
    )


def test_the_gauges_to_scale_on_follow_the_load_and_preemptions_are_counted(traced):
    with Client(traced.client.grpc_address) as caller:
        traced["prefill0"].switch("frozen").touch()
        traced["decode0"].switch("frozen").touch()
        streams = [caller.generate(each * 2030, max_tokens=40, ignore_eos=True) for each in "xyz"]
        wait_until(lambda: scrape_all(traced)[1]("kvrelay_queued_tokens") == 3 * 2030)
        traced["prefill0"].switch("frozen").unlink()
        wait_until(lambda: scrape_all(traced)[1]("kvrelay_queued_tokens") == 0)
        wait_until(lambda: scrape_all(traced)[2]("kvrelay_requests_waiting") == 1)
        counts = "vllm:num_requests_waiting", "vllm:num_requests_running"
        wait_until(lambda: [*map(scrape_all(traced)[0], counts)] == [1, 2])
        gateway, _, decode = scrape_all(traced)
        traced["decode0"].switch("frozen").unlink()
        assert all(stream.result() for stream in streams)
    assert decode("kvrelay_kv_usage_ratio") == gateway("vllm:kv_cache_usage_perc") == 254 / 256
    assert gateway("vllm:num_requests_running") == 2
    gateway, _, decode = scrape_all(traced)
    preemptions = decode("kvrelay_preemptions_total")
    assert preemptions == gateway("kvrelay_resumes_total", reason="preempted") > 0


def test_unknown_paths_and_models_add_no_series(traced):
    def series_after(numbers):
        for number in numbers:
            assert traced.client.request(f"/{number}")[0] == 404
            assert (
                traced.client.request("/v1/completions", {"model": f"m{number}", "prompt": "a"})[0]
                == 404
            )
        return len(scrape_all(traced)[0].samples)

    assert series_after([0]) == series_after(range(1000))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_objects_only_to_the_colons_that_others_require(traced):
    for scrape in scrape_all(traced):
        ours = "".join(line for line in scrape.text.splitlines(True) if "vllm:" not in line)
        check = ["promtool", "check", "metrics"]
        subprocess.run(check, input=ours, text=True, check=True)
        complaints = subprocess.run(check, input=scrape.text, text=True, capture_output=True).stderr
        assert all("should not contain ':'" in line for line in complaints.splitlines())


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(traced):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        env |= {"OTEL_EXPORTER_OTLP_COMPRESSION": "none"}
        env |= AT_ONCE | {"OTEL_EXPORTER_OTLP_TIMEOUT": "900", "OTEL_BSP_MAX_QUEUE_SIZE": "512"}
        client = traced.add_gateway("unheard", env=env)
        assert len(client.complete(["a"] * 400, max_tokens=1)["choices"]) == 400
        traced["unheard"].signal(signal.SIGTERM)
        assert traced["unheard"].exit_code() == 0
