"""What of Anthropic's API reaches the prompt, and what comes back. test_sdks.py has its clients."""

import json
import urllib.request

import pytest

from kvrelay.client import Client
from kvrelay_cli.http_client import call
from tests.agents.checkpoint import hermes_call
from tests.support.cluster import wait_until

HI = [{"role": "user", "content": "hi"}]
READ = {"name": "read", "input_schema": {"properties": {"p": {"const": 1}}, "required": ["p"]}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


@pytest.fixture
def ask(keyed_cluster, says):
    def ask(messages=HI, route="", **fields):
        body = {"model": "m", "max_tokens": 99, "messages": messages} | fields
        return keyed_cluster.client.request(f"/v1/messages{route}?beta=true", body)[1]

    return ask


def events(fleet, **fields):
    body = {"messages": HI, "max_tokens": 99, "stream": True} | fields
    with call(f"{fleet.client.url}/v1/messages", body, api_key="one") as response:
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


def test_it_is_one_more_spelling_of_a_chat(keyed_cluster, ask, says):
    use = {"type": "tool_use", "id": "t1", "name": "read", "input": {"p": 1}}
    thought = {"type": "thinking", "thinking": "hm", "signature": ""}
    note = {"type": "document", "source": {"type": "text", "data": "body"}, "title": "Title"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("no")], "is_error": True}
    turns = [
        {"role": "user", "content": [text("a"), note]},
        {"role": "system", "content": "late"},
        {
            "role": "assistant",
            "content": [{"type": "redacted_thinking", "data": "x"}, thought, text("b"), use],
        },
        {"role": "user", "content": [result, text("c", cache_control={"type": "ephemeral"})]},
    ]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    fields = {
        "system": [text("s1"), text("s2")],
        "tools": [READ, hosted],
        "thinking": {"type": "adaptive"},
    }
    prompt = says("ok")
    usage, theirs = ask(turns, **fields)["usage"], prompt()
    function = {"name": "read", "arguments": '{"p": 1}'}
    chat = [
        {"role": "system", "content": "s1\ns2"},
        {"role": "user", "content": "a\nTitle\nbody"},
        {"role": "system", "content": "late"},
        {
            "role": "assistant",
            "content": "b",
            "reasoning": "hm",
            "tool_calls": [{"function": function}],
        },
        {"role": "tool", "content": "Error: no"},
        {"role": "user", "content": "c"},
    ]
    tools = [{"function": {"name": "read", "parameters": READ["input_schema"]}}]
    tokens = keyed_cluster.client.request("/tokenize", {"messages": chat, "tools": tools})[1][
        "tokens"
    ]
    assert theirs == keyed_cluster.client.request("/detokenize", {"tokens": tokens})[1]["prompt"]
    counted = ask(turns, "/count_tokens", **fields)["input_tokens"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == counted == len(tokens)


def test_a_billing_header_that_changes_costs_no_cache(ask, says):
    prompt = says("ok")
    for number in range(2):
        system = [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief. " * 20)]
        usage = ask(system=system)["usage"]
    assert "billing" not in prompt()
    assert usage["cache_read_input_tokens"] > 200 > 17 > usage["input_tokens"]
    ask([{"role": "user", "content": "x-anthropic-billing-header: what is it?"}])
    assert "billing" in prompt()


def test_a_tool_that_a_search_finds_is_described_there_and_can_be_called(ask, says):
    search, deferred = READ | {"name": "search"}, READ | {"defer_loading": True}
    prompt = says("ok")
    ask(tools=[search, deferred])
    first = prompt().removesuffix("<think></think>")
    use = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "t"}
    found["content"] = [{"type": "tool_reference", "tool_name": "read"}]
    turns = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]
    prompt = says(hermes_call("read", p=1))
    reply = ask(turns, tools=[search, deferred], tool_choice={"type": "any"})
    assert ('"read"' in first, prompt().startswith(first), '"read"' in prompt()) == (
        False,
        True,
        True,
    )
    assert (reply["content"][0]["input"], reply["stop_reason"]) == ({"p": 1}, "tool_use")

    chosen = ask(tools=[search, deferred], tool_choice={"type": "tool", "name": "read"})
    assert chosen["stop_reason"] == "tool_use"
    ask(tools=[{"type": "tool_search_tool_regex_20251119", "name": "s"}, deferred])
    assert '"read"' in prompt()
    assert ask(tools=[deferred], tool_choice={"type": "any"})["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("said", "fields", "content", "reason"),
    [
        ("a, b", {"stop_sequences": [","]}, [text("a")], "stop_sequence"),
        ("abc", {"max_tokens": 2}, [text("ab")], "max_tokens"),
        ("abc", {"max_tokens": 128_000}, [text("abc")], "end_turn"),
        ("", {}, [], "end_turn"),
        (
            "<think>hm</think>so",
            {"chat_template_kwargs": {"enable_thinking": True}},
            [text("so")],
            "end_turn",
        ),
    ],
)
def test_why_it_stopped(ask, says, said, fields, content, reason):
    says(said)
    reply = ask(**fields)
    assert (reply["content"], reply["stop_reason"]) == (content, reason)
    assert reply["stop_sequence"] == ("," if "stop_sequences" in fields else None)


def test_an_answer_may_fill_the_context_and_a_longer_prompt_is_refused_in_known_words(ask, says):
    says("abcdefgh" * 9)
    reply = ask([{"role": "user", "content": "x" * 2000}])
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert sum(reply["usage"].values()) == 2048
    refusal = ask([{"role": "user", "content": "x" * 3000}])["error"]
    assert refusal["message"].startswith("prompt is too long: 3021 tokens > 2048 maximum")


def test_a_final_assistant_message_is_continued_under_a_format(ask, says):
    prompt = says("1}")
    output = {"format": {"type": "json_schema", "schema": READ["input_schema"]}}
    reply = ask([*HI, {"role": "assistant", "content": '{"p": '}], output_config=output)
    assert (prompt().endswith('assistant\n{"p": '), reply["content"]) == (True, [text("1}")])


def test_a_call_that_is_cut_still_has_an_object_as_its_input(ask, says):
    says(said := hermes_call("read", p=1))
    reply = ask(tools=[READ], max_tokens=said.index("1"))
    assert (reply["content"][0]["input"], reply["stop_reason"]) == (
        {"arguments": '{"p": '},
        "max_tokens",
    )


def test_a_stream_that_waits_gets_pings(keyed_cluster, says):
    says("<think>a</think>b")
    (frozen := keyed_cluster["prefill0"].switch("frozen")).touch()
    stream = events(keyed_cluster, thinking={"type": "enabled", "budget_tokens": 1024})
    try:
        assert next(stream) == {"type": "ping"}
    finally:
        frozen.unlink()
    kinds = [e.get("delta", e).get("type", e["type"]) for e in stream if e["type"] != "ping"]
    assert kinds == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def test_a_stream_gets_pings_while_its_thinking_is_hidden(keyed_cluster, says):
    says(f"<think>{'a' * 500}</think>b")  # That takes a worker over two seconds.
    stream = events(keyed_cluster, max_tokens=600, chat_template_kwargs={"enable_thinking": True})
    kinds = [each["type"] for each in stream]
    assert "ping" in kinds[kinds.index("message_start") : kinds.index("content_block_start")]


def test_a_failure_in_a_stream_is_an_error_event(keyed_cluster, says):
    says("abc" * 20)
    keyed_cluster.client.hold.touch()
    try:
        stream = events(keyed_cluster)
        with Client(keyed_cluster.client.grpc_address, api_key="one") as client:
            client.abort(next(e for e in stream if e["type"] != "ping")["message"]["id"])
        *_, last = stream
    finally:
        keyed_cluster.client.hold.unlink()
    assert (last["type"], "abort" in last["error"]["message"]) == ("error", True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "audio"}]}]},
            "content.0.type is 'audio'",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0."),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n is not supported by /v1/messages"),
        ({"prompt_cache_retention": "for ever"}, "prompt_cache_retention is 'for ever'"),
    ],
)
def test_refusals_name_the_field(ask, fields, message):
    refusal = ask(**fields)
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "invalid_request_error")
    assert message in refusal["error"]["message"]


def test_the_key_may_be_in_either_header_beside_a_placeholder(keyed_cluster):
    def status(**headers):
        request = urllib.request.Request(f"{keyed_cluster.client.url}/v1/models", headers=headers)
        try:
            return urllib.request.urlopen(request).status
        except OSError as error:
            return error.code

    for key, token, expected in (("one", "no", 200), ("no", "two", 200), ("no", "no", 401)):
        assert status(**{"x-api-key": key, "Authorization": f"Bearer {token}"}) == expected


def test_a_marked_conversation_stays_cached_while_others_fill_both_pools(keyed_cluster, ask):
    def cached(letter, **mark):
        turns = [{"role": "user", "content": [text(letter * 600, **mark)]}]
        return ask(turns)["usage"]["cache_read_input_tokens"]

    cached("k", cache_control={"type": "ephemeral"}), cached("l")
    for letter in "mnopqrst":
        cached(letter)
    wait_until(lambda: not keyed_cluster.client.total("kv_blocks_held"))
    assert cached("k") > 600 > 16 > cached("l")
