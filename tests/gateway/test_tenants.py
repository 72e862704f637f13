"""Tenants: their file, their limits across gateways, their usage, and what each may see."""

import asyncio
import itertools
import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.error import HTTPError

import grpc
import openai
import pytest

from kvrelay.client import Client as GrpcClient
from kvrelay.client import KvrelayError
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.protocol import OURS
from kvrelay_cli.http_client import call
from kvrelay_gateway.api.http.responses.store import ResponseStore, StoredResponses
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.placement import by_preference
from kvrelay_gateway.routing.worker import Worker
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.keys import read_callers
from kvrelay_gateway.tenants.limits import SETTLING_PERIODS, TenantLimits
from kvrelay_gateway.tenants.tenant import Tenant
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.inference_pb2 import AbortRequest
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support import models
from tests.support.adapters import adapt
from tests.support.cluster import Client, wait_until
from tests.support.collector import Collector
from tests.support.streams import OPTIONS, PROMPT, calm, disturbed, in_background

TENANTS = """\
tenants:
  - {name: ops, keys: [sk-ops], admin: true}
  - {name: red, keys: [sk-red, sk-red2], weight: 3, adapters: ["red/*"]}
  - {name: blue, keys: sk-blue, adapters: [shared]}
  - {name: few, keys: [sk-few], max_concurrent: 3}
  - {name: slow, keys: [sk-slow], tokens_per_minute: 250}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(TENANTS)
    return path


def start(fleet, file, flags="", decode_flags="", decodes=1, **options):
    """Returns a client of each of two gateways, with the admin's key."""
    fleet.add_worker("prefill0")
    for index in range(decodes):
        fleet.add_worker(f"decode{index}", decode_flags)
    flags = f"--tenants-file {file} {flags}"
    gateways = [
        fleet.add_gateway(n, flags, api_key="sk-ops", **options) for n in ("gateway", "other")
    ]
    fleet.client = gateways[0]
    return gateways


def with_key(client, key):
    other = Client(client.url.rpartition(":")[2], api_key=key)
    other.hold = client.hold
    return other


def send(client, key, path="/v1/completions", **body):
    """The status, the headers and the text."""
    try:
        response = call(client.url + path, body or None, 200, api_key=key)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read().decode()


def callers(tmp_path, text, encoding="utf-8", **flags):
    (path := tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
    return read_callers(GatewaySettings(tenants_file=str(path), **flags))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_written(tmp_path, encoding):
    text = """---
    usual: &usual {weight: 0.5, tokens_per_minute: 1_000_000}
    tenants:
    - {<<: *usual, name: no, keys: [0123, 1e5], max_concurrent: }
    - {name: Équipe 2, keys: true, admin: yes}
    """.replace("\n", "\r\n")
    found = callers(tmp_path, text, encoding, api_key="plain,0123")
    assert [(k, t.name, t.weight, t.tokens_per_minute, t.admin) for k, t in found.items()] == [
        ("true", "Équipe 2", 1, None, True),
        ("0123", "no", 0.5, 10**6, False),
        ("1e5", "no", 0.5, 10**6, False),
        ("plain", "key-1", 1, None, False),
    ]
    assert len({each.id for each in found.values()}) == 3


@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_a_file_may_be_pasted_and_a_list_typed_with_commas(tmp_path, space):
    text = "tenants:\n- name: a\n  keys: one,two, three\n  adapters: x, y\n  max_concurrent: NULL"
    found = callers(tmp_path, text.replace(" ", space))
    assert list(found) == ["one", "two", "three"]
    assert list(filter(found["one"].may_use, "xyz")) == ["x", "y"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("[]", "needs `tenants:`, with a list"),
        ("[{keys: [secret]}]", "tenant 1 has no name"),
        ("[{name: a, key: secret}]", "has key: write keys"),
        ("[{name: a, keys: b, secret}]", "a field that is none of name, keys"),
        ("[{name: a, keys: {secret: 1}}]", "keys in the wrong form"),
        ("[{name: a, keys: ['secret word']}]", "'a' has a key that is empty, or has a space"),
        ("[{name: a, keys: secret, weight: 0}]", "has weight '0' .*greater than or equal to 0.001"),
        ("[{name: a, keys: secret, weight: nan}]", "has weight 'nan'"),
        ("[{name: a, keys: secret, tokens_per_minute: 10k}]", "tokens_per_minute '10k' .*integer"),
        ("[{name: a, keys: secret, keys: other}]", "line 1: a field is given twice"),
        ("[{name: a, keys: secret}, {name: a, keys: other}]", "two tenants named 'a'"),
        ("[{name: a, keys: secret}, {name: b, keys: secret}]", "'b' has a key that 'a' has too"),
        ("[{name: a, keys: []}]", "holds no key"),
        ("[{name: a, keys: *secret}]", "not valid YAML at line 1"),
        ("\n- name: a\n\tkeys: secret", "not valid YAML at line 3"),
        ("[secret]", "tenant 1 is not a mapping"),
        ("[{name: a, keys: null}]", "holds no key"),
        ("[{name: a, keys: [secret, ~]}]", "'a' has a key that is empty"),
        ("[{name: a, keys: !env secret}]", "line 1: a value begins with !"),
        ("[{name: a, keys: '${secret}'}]", "'a' has a key that is a variable"),
        ("[{name: a, keys: secret}]\nmax_concurrent: 1", "max_concurrent outside any tenant"),
        ('"\\U99999999"', "not valid YAML"),
    ],
)
def test_a_mistake_is_named_and_shows_no_key(tmp_path, entries, message):
    with pytest.raises(StartupError, match=message) as caught:
        callers(tmp_path, f"tenants: {entries}")
    assert "secret" not in str(caught.value)


def test_edits_are_followed_and_a_broken_one_keeps_the_last_good(fleet, file, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-one")
    admin, _ = start(fleet, file, f"--api-key-file {keys}")

    def accepted():
        known = ("sk-one", "sk-two", "sk-blue", "sk-green")
        return [key for key in known if send(admin, key, "/v1/models")[0] == 200]

    assert accepted() == ["sk-one", "sk-blue"]
    keys.write_text("sk-two")
    file.write_text(TENANTS.replace("sk-blue", "sk-green"))
    wait_until(lambda: accepted() == ["sk-two", "sk-green"])
    for break_it, message in (
        (lambda: file.write_text("tenants: ["), "YAML"),
        (file.unlink, "No such"),
    ):
        break_it()
        wait_until(lambda m=message: m in str(admin.request("/status")[1]["file_errors"]))
        assert accepted() == ["sk-two", "sk-green"]
    assert "last good version stays" in fleet["gateway"].output()
    assert "kvrelay_file_errors 1" in send(admin, None, "/metrics")[2]
    file.write_text(TENANTS)
    wait_until(lambda: accepted() == ["sk-two", "sk-blue"])
    assert admin.request("/status")[1]["file_errors"] == []


def test_no_tenant_sees_anothers_cache_adapters_or_requests(fleet, file, tmp_path):
    adapt(models.random_model(), folder := tmp_path / "adapter")
    admin, other = start(
        fleet, file, f"--lora-modules red/a={folder} shared={folder} --api-key sk-plain"
    )

    def cached(key):
        usage = with_key(other, key).complete(PROMPT, max_tokens=2)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def listed(key):
        return [m["id"] for m in json.loads(send(admin, key, "/v1/models")[2])["data"][1:]]

    assert list(map(cached, ["sk-red", "sk-red2", "sk-blue", "sk-plain"])) == [0, 64, 0, 0]
    seen = list(map(listed, ["sk-red", "sk-blue", "sk-plain", "sk-ops"]))
    assert seen == [["red/a"], ["shared"], [], ["red/a", "shared"]]
    theirs, unknown = (
        send(admin, "sk-blue", model=name, prompt=[1]) for name in ("red/a", "red/b")
    )
    assert (theirs[0], theirs[2]) == (404, unknown[2].replace("red/b", "red/a"))
    assert [send(admin, key, "/v1/models/red/a")[0] for key in ("sk-red", "sk-blue")] == [200, 404]
    shown = [
        key for key in ("sk-ops", "sk-blue", None) if '"red"' in send(other, key, "/metrics")[2]
    ]
    assert shown == ["sk-ops"]
    changes = "/status/probe /status/links /v1/load_lora_adapter /v1/unload_lora_adapter"
    for key in ("sk-red", "sk-plain"):
        assert send(admin, key, "/status")[0] == 403
        for path in (*changes.split(), "/update_weights_from_disk"):
            assert send(admin, key, path, lora_name="shared")[0] == 403

    def abort(key, request_id):
        with grpc.insecure_channel(other.grpc_address) as channel:
            request = AbortRequest(request_id=request_id)
            InferenceStub(channel).Abort(request, metadata=[("authorization", f"Bearer {key}")])

    for key, outcome in (("sk-blue", "length"), ("sk-red2", "aborted"), ("sk-ops", "aborted")):
        admin.hold.touch()
        events = with_key(admin, "sk-red").stream(PROMPT, max_tokens=200, ignore_eos=True)
        abort(key, next(events)["id"])
        admin.hold.unlink()
        assert outcome in json.dumps([*events][-1])


def test_max_concurrent_holds_across_gateways_and_past_the_loss_of_the_worker_that_counts(
    fleet, file
):
    gateways = start(fleet, file, decodes=2)
    body = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True}
    gateways[0].hold.touch()
    with ThreadPoolExecutor(16) as threads, ExitStack() as on_failure:
        on_failure.callback(gateways[0].hold.unlink, missing_ok=True)
        sent = [threads.submit(send, each, "sk-few", **body) for each in gateways * 8]
        wait_until(lambda: sum(each.done() for each in sent) >= 13)
        status, headers, text = next(each for each in sent if each.done()).result()
        assert (status, json.loads(text)["error"]["code"]) == (429, "rate_limit_exceeded")
        assert (headers["x-ratelimit-limit-requests"], headers["Retry-After"]) == ("3", "1")
        tenant = read_callers(GatewaySettings(tenants_file=str(file)))["sk-few"].id
        keeper = by_preference(map(Worker, fleet.addresses), tenant.encode())[0].address
        fleet[keeper].signal(signal.SIGKILL)
        for step in (lambda: fleet.wait_for(keeper, "down"), lambda: fleet.restart(keeper)):
            step()
            assert [send(each, "sk-few", **body)[0] for each in gateways * 3] == [429] * 6
        gateways[0].hold.unlink()
        assert sum(each.result()[0] == 429 for each in sent) == 13
    assert {send(each, "sk-few", **body)[0] for each in gateways * 3} == {200}


def test_tokens_per_minute_holds_across_gateways_with_openais_headers(fleet, file):
    first, second = start(fleet, file)
    body = {"prompt": PROMPT, "max_tokens": 30, "ignore_eos": True}
    left = [
        send(each, "sk-slow", **body)[1]["x-ratelimit-remaining-tokens"] for each in (first, second)
    ]
    assert left == ["150", "50"]
    for each in (first, second):
        sdk = openai.OpenAI(base_url=f"{each.url}/v1", api_key="sk-slow", max_retries=0)
        with pytest.raises(openai.RateLimitError, match="200 of its 250 tokens") as caught:
            sdk.completions.create(model="", prompt=PROMPT, max_tokens=30)
        headers = caught.value.response.headers
        assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == (
            "250",
            "50",
        )
        assert (
            1 < int(headers["retry-after"]) <= int(headers["x-ratelimit-reset-tokens"][:-1]) <= 60
        )
    with (
        GrpcClient(first.grpc_address, api_key="sk-slow") as client,
        pytest.raises(KvrelayError, match="250 tokens a minute"),
    ):
        client.generate(PROMPT).result()
    for too_large in ({"prompt": [1] * 251}, {"prompt": [1], "max_tokens": 125, "n": 2}):
        status, headers, _ = send(first, "sk-slow", **too_large)
        assert (status, headers["x-should-retry"]) == (429, "false")
    assert send(first, "sk-slow", prompt=[1] * 40, max_tokens=10)[0] == 200
    assert send(first, "sk-blue", **body)[0] == 200


async def test_tokens_count_for_a_minute_and_what_was_only_reserved_comes_back():
    now, tenant = 0, Tenant("a", tokens_per_minute=100)
    limits = TenantLimits([], lambda: now)
    for now, used in ((0, 30), (20, 50)):  # noqa: B007 (the clock reads it)
        ticket = await limits.admit(tenant, 10, 60)
        with pytest.raises(ApiError):
            await limits.admit(tenant, 31, 0)
        ticket.used = lambda used=used: used
        ticket.close()
    for needed, wait in ((21, "40"), (51, "60")):
        with pytest.raises(ApiError) as caught:
            await limits.admit(tenant, needed, 0)
        assert caught.value.headers["Retry-After"] == wait
    now = 60
    assert (await limits.admit(tenant, 50, 0)).headers["x-ratelimit-remaining-tokens"] == "0"


def boot(worker, boot_id, open_elsewhere):
    """Attaches a worker that has heard of so many requests from the other gateways."""
    info = pb.WorkerInfo(id=worker.address, boot_id=boot_id, protocol=OURS)
    worker.attach(info, lambda command: None)
    worker.ask = lambda command, answer: answer(pb.Event(tally={"requests": open_elsewhere}))


@pytest.mark.parametrize("periods", [0, 1, SETTLING_PERIODS])
@pytest.mark.parametrize("open_here", [0, 1])
async def test_a_worker_that_has_just_restarted_is_not_asked_for_the_tallies(periods, open_here):
    tenant = Tenant("a", max_concurrent=3)
    workers = by_preference(map(Worker, "xy"), tenant.id.encode())
    for worker in workers:
        boot(worker, worker.address, 3 - open_here)
    limits = TenantLimits(workers)
    with suppress(ApiError):
        await limits.admit(tenant, 1, 0)
    for _ in range(periods):
        limits.tick()
    boot(workers[0], "restarted", 0)
    for _ in range(SETTLING_PERIODS):
        with pytest.raises(ApiError, match="limit of 3 requests"):
            await limits.admit(tenant, 1, 0)
        limits.tick()
    assert await limits.admit(tenant, 1, 0)


@pytest.mark.parametrize("joins_after", range(SETTLING_PERIODS))
async def test_a_new_gateway_asks_the_same_worker_as_the_others_whichever_it_met_first(joins_after):
    tenant = Tenant("a", max_concurrent=3)
    *keepers, unused = workers = by_preference(map(Worker, "xyz"), tenant.id.encode())
    limits = TenantLimits(workers)
    boot(unused, "unused", 0)
    for _ in range(joins_after):
        limits.tick()
    for worker in keepers:
        boot(worker, worker.address, 3)
    for _ in range(SETTLING_PERIODS + 1):
        with pytest.raises(ApiError, match="limit of 3 requests"):
            await limits.admit(tenant, 1, 0)
        limits.tick()


@pytest.mark.parametrize("was_listed", [False, True])
async def test_a_new_gateway_does_not_ask_a_worker_that_came_after_it(was_listed):
    tenant = Tenant("a", max_concurrent=3)
    late, early = by_preference(map(Worker, "xy"), tenant.id.encode())
    limits = TenantLimits(workers := [early, late][: 1 + was_listed])
    boot(early, "early", 3)
    late.connection_error = "refused"
    limits.tick()
    workers[1:] = [late]
    boot(late, "late", 0)
    with pytest.raises(ApiError, match="limit of 3 requests"):
        await limits.admit(tenant, 1, 0)


async def test_a_burst_that_another_gateway_is_refusing_does_not_keep_a_request_out():
    boot(worker := Worker("x"), "x", 0)
    counts = iter([8, 3, 2])
    worker.ask = lambda command, answer: answer(pb.Event(tally={"requests": next(counts)}))
    ticket = await TenantLimits([worker]).admit(Tenant("a", max_concurrent=3), 1, 0)
    assert ticket.headers["x-ratelimit-remaining-requests"] == "0"


async def test_each_of_two_requests_that_arrive_together_goes_by_its_own_answer():
    boot(worker := Worker("x"), "x", 0)
    counts, loop = itertools.chain([2], itertools.repeat(3)), asyncio.get_running_loop()
    worker.ask = lambda _, answer: loop.call_soon(
        answer, pb.Event(tally={"requests": next(counts)})
    )
    limits, tenant = TenantLimits([worker]), Tenant("a", max_concurrent=3)
    both = (limits.admit(tenant, 1, 0) for _ in range(2))
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert [isinstance(each, ApiError) for each in outcomes] == [False, True]


async def test_what_an_answer_took_beyond_the_limit_is_owed():
    now, tenant = 0, Tenant("a", tokens_per_minute=100)
    limits = TenantLimits([], lambda: now)
    ticket = await limits.admit(tenant, 10, 256)
    ticket.used = lambda: 350
    ticket.close()
    now = 179
    with pytest.raises(ApiError, match="used or reserved 150"):
        await limits.admit(tenant, 1, 0)
    now = 180
    assert (await limits.admit(tenant, 1, 0)).headers["x-ratelimit-remaining-tokens"] == "49"


def test_adapters_are_open_to_all_only_while_no_tenant_lists_any(tmp_path):
    text = "tenants: [{name: a, keys: a}, {name: b, keys: b%s}]"
    found = [callers(tmp_path, text % listed)["a"] for listed in ("", ", adapters: [b]")]
    assert [bool(each.may_use("new")) for each in found] == [True, False]


def test_usage_is_counted_once_across_a_resume_in_metrics_logs_and_traces(fleet, file):
    with Collector() as collector:
        env = collector.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        admin, _ = start(fleet, file, "--log-format json", decodes=2, env=env)
        red = with_key(admin, "sk-red")
        assert calm(red) == disturbed(red, lambda: fleet.busy("decode").signal(signal.SIGKILL))
        generated = OPTIONS["n"] * OPTIONS["max_tokens"]

        def logged():
            lines = map(json.loads, fleet["gateway"].output().splitlines())
            names = "tenant", "input_tokens", "cached_tokens", "output_tokens"
            return [[line[name] for name in names] for line in lines if "duration_ms" in line]

        wait_until(lambda: len(logged()) == 2)
        assert logged() == [["red", 70, 0, generated], ["red", 70, 64, generated]]
        wait_until(lambda: str(collector.requests).count('string_value: "red"') == 2)
    text = send(admin, "sk-ops", "/metrics")[2]
    for kind, count in {"prompt": 140, "cached": 64, "generated": 2 * generated}.items():
        assert f'kvrelay_tenant_tokens_total{{kind="{kind}",tenant="red"}} {count}.0' in text
    assert 'kvrelay_resumes_total{reason="worker_lost"} 1.0' in text
    assert "sk-" not in text + fleet["gateway"].output() + str(collector.requests)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("gateway", "worker"), [("--max-requests 6", ""), ("", "--max-waiting 3")])
def test_a_flood_that_is_refused_leaves_room_for_another_tenant(fleet, file, gateway, worker):
    admin, _ = start(fleet, file, gateway, f"--max-num-seqs 3 {worker}")
    admin.hold.touch()
    body = {"prompt": PROMPT, "max_tokens": 300, "ignore_eos": True}
    flood = [in_background(send, admin, "sk-red", **body, cache_salt=str(n)) for n in range(12)]
    wait_until(lambda: any(each.done() for each in flood))
    wait_until(lambda: fleet.status("decode0")["waiting"] == 3)
    light = in_background(send, admin, "sk-blue", prompt=[1, 2], max_tokens=5)
    wait_until(lambda: light.done() or fleet.status("decode0")["waiting"] > 3)
    admin.hold.unlink()
    assert light.result()[0] == 200
    assert {each.result()[0] for each in flood} == {200, 429}


def test_one_tenants_stored_responses_do_not_push_out_anothers():
    shared, kept = StoredResponses(100_000), uuid.uuid4().hex
    light, heavy = ResponseStore(shared, "light"), ResponseStore(shared, "heavy")
    light.add(kept, b'["mine"]', [])
    for number in range(100):
        heavy.add(str(number), b'["%b"]' % (b"x" * 9000), [])
    assert b"mine" in light.expanded({"previous_response_id": kept})
    assert [bool(shared.get("heavy", each)) for each in ("0", "99")] == [False, True]
