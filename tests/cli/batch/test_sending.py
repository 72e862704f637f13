"""What is sent, and what follows from each kind of failure."""

import asyncio
import ssl
import time

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvrelay.runtime.tasks import until
from tests.support.cluster import free_ports


def refusal(status, **headers):
    body = {"type": "error", "error": {"type": "some_error", "message": "not now"}}
    return web.json_response(body, status=status, headers=headers)


async def test_no_request_goes_ahead_of_the_batchs_priority(files, fake, batch):
    own = [None, -5, 5000, "high"]
    files.write(*(files.line(str(each), "/v1/messages", priority=each) for each in own))
    await batch("--concurrency 1")
    assert [body["priority"] for body in fake.bodies] == [1000, 1000, 5000, "high"]


async def test_no_more_requests_are_open_than_the_concurrency(files, fake, batch):
    async def wait_for_three(request, body):
        open_counts.append(len(fake.bodies) - len(files.results()))
        await asyncio.wait_for(until(lambda: len(fake.bodies) >= 3), 30)

    files.ask("abcdefghi")
    fake.fail, open_counts = wait_for_three, []
    await batch("--concurrency 3")
    assert max(open_counts) == 3


@pytest.mark.parametrize("failure", [429, 503, "cut", "garbled"])
async def test_a_passing_failure_is_retried(files, fake, batch, failure):
    async def fail_twice(request, body):
        if len(fake.bodies) > 2:
            return None
        if failure == "cut":
            request.transport.abort()
        return refusal(failure) if isinstance(failure, int) else web.Response(text="{")

    files.ask("a")
    fake.fail = fail_twice
    assert (await batch()).count("Retrying for up to 300 s") == 1
    assert (files.answered(), len(fake.bodies)) == (["a"], 3)


async def test_retry_after_is_obeyed_within_the_bound(files, fake, batch):
    async def busy(request, body):
        times.append(time.monotonic())
        return refusal(429, **{"Retry-After": "3600"})

    files.ask("a")
    fake.fail, times = busy, []
    assert "HTTP 429: not now, after --retry-seconds 0.3" in await batch("--retry-seconds 0.3", 1)
    assert len(times) <= 3  # A timer may end just before the bound does.
    assert times[1] - times[0] > 0.25


@pytest.mark.parametrize("flag", ["--retry-seconds 0", "--timeout-seconds 1"])
async def test_a_request_that_gets_no_answer_is_left_for_the_next_run(files, fake, batch, flag):
    async def fail_some(request, body):
        if body["prompt"] not in "ac":
            return None
        return await asyncio.Event().wait() if "timeout" in flag else refusal(503)

    files.ask("abcd")
    fake.fail, working = fail_some, fake.fail
    assert flag in await batch(f"--concurrency 1 {flag}", 1)
    assert [result["custom_id"] for result in files.results()] == ["b", "d"]
    fake.fail = working
    await batch()
    assert files.answered() == list("abcd")


@pytest.mark.parametrize(("status", "sent"), [(503, 2), (401, 1), (307, 1)])
async def test_a_failure_of_every_request_ends_the_run_with_no_result(
    files, fake, batch, status, sent
):
    async def refuse(request, body):
        return refusal(status, Location="/v1/completions")

    files.ask("abcdef")
    fake.fail = refuse
    assert f"HTTP {status}" in await batch("--concurrency 1 --retry-seconds 0", 1)
    assert (files.results(), len(fake.bodies)) == ([], sent)


async def test_a_lasting_refusal_is_a_result(files, fake, batch):
    async def refuse(request, body):
        if body["prompt"] == "c":
            return refusal(429, **{"x-should-retry": "false"})
        return refusal(400) if body["prompt"] == "a" else web.Response(status=413, text="<big>")

    files.ask("abc")
    fake.fail = refuse
    await batch("--concurrency 1 --retry-seconds 0")
    assert [(each["response"]["status_code"], each["error"]) for each in files.results()] == [
        (400, {"code": "some_error", "message": "not now"}),
        (413, {"code": "http_413", "message": '"<big>"'}),
        (429, {"code": "some_error", "message": "not now"}),
    ]


async def test_a_wrong_address_writes_no_result(files, fake, batch):
    files.ask("a")
    for url, cause in [
        (f"{fake.url}/other", "/other/v1/models gives HTTP 404"),
        (f"127.0.0.1:{free_ports(1)[0]}", "after --retry-seconds 0"),
        (fake.url.replace("http", "grpc"), "not http[s]://HOST"),
        (fake.url.replace("//", "//me:secret@"), "cannot have credentials"),
    ]:
        assert cause in await batch(f"--url {url} --retry-seconds 0", 1)
    assert files.results() == []
    await batch(f"--url {fake.url}/v1/")
    assert files.answered() == ["a"]


async def test_a_certificate_must_be_trusted(files, fake, batch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    files.ask("a")
    server = TestServer(type(fake)().app, host="127.0.0.1")
    await server.start_server(ssl=context)
    async with server:
        assert "see --tls-ca" in await batch(f"--url https://127.0.0.1:{server.port}", 1)
        await batch(f"--url 127.0.0.1:{server.port} --tls-ca ca.pem")
    assert files.answered() == ["a"]
