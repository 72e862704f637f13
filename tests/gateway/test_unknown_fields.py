"""Fields that are not ours, and the requests of Codex, which has many."""

import json
import logging
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from kvrelay_gateway.api.http.bodies import read_chat, read_completion, read_tokenize
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Options
from tests.support import models, templates
from tests.support.fleet import Fleet

USER = {"role": "user", "content": "hi"}
BASES = {
    read_completion: {"prompt": "a"},
    read_chat: {"messages": [USER]},
    read_tokenize: {"messages": [USER]},
    read_responses: {"input": "a"},
}
SHELL = {"type": "function", "name": "run", "strict": False, "parameters": {"type": "object"}}
CODEX = {
    "instructions": "Be brief",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    ],
    "tools": [
        SHELL,
        {"type": "web_search", "external_web_access": False},
        {
            "type": "namespace",
            "name": "mcp__files__",
            "description": "About files",
            "tools": [SHELL | {"description": "Runs one", "defer_loading": True}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "1",
    "client_metadata": {"x-codex-installation-id": "2"},
    "temperature": 0,
}


def read(reader, fields):
    return reader(json.loads(json.dumps(BASES[reader] | fields)))


def refusal(reader, fields):
    try:
        read(reader, fields)
    except ApiError as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Its model calls the function `run` of the namespace."""
    words = ["<tool_call>", '\n{"name": "mcp__files__run", "arguments": {}}\n', "</tool_call>"]
    folder = models.save_talking(tmp_path_factory.mktemp("calling"), words, templates.HERMES)
    with Fleet(folder) as fleet:
        fleet.start(prefill=0)
        yield fleet


def test_an_unknown_field_at_any_level_changes_nothing_and_is_logged_once(caller):
    def prompt_of(extra):
        function = {"name": "f", "parameters": {}} | extra("of_function")
        call = {"function": {"name": "f", "arguments": ""} | extra("of_called")} | extra("of_call")
        part = {"type": "text", "text": "a"} | extra("of_part")
        body = {
            "messages": [
                {"role": "user", "content": [part]} | extra("of_message"),
                {"role": "assistant", "tool_calls": [call]},
            ],
            "tools": [{"function": function} | extra("of_tool")],
            "stream_options": extra("of_stream"),
            "response_format": {"type": "text"} | extra("of_format"),
            "max_tokens": 0,
            "return_token_ids": True,
        }
        status, answer = caller.client.request("/v1/chat/completions", body | extra("of\nbody"))
        assert status == 200, answer
        return answer["prompt_token_ids"]

    names = []
    plain = prompt_of(lambda name: names.append(name) or {})
    for _ in range(2):
        assert prompt_of(lambda name: {name: "private"}) == plain
    log = caller["gateway"].output()
    assert [log.count(f"unknown field {name!r}") for name in names] == [1] * 9
    assert "private" not in log


def test_the_names_that_are_logged_are_bounded_in_count_and_length(caplog):
    from kvrelay_gateway.inputs.unknown_fields import IgnoredNames

    names = IgnoredNames("field")
    with caplog.at_level(logging.INFO):
        for number in range(1000):
            names.add(f"{number}\x1b" + "x" * 10_000)
    assert len(caplog.messages) == 257
    assert all(len(line) < 150 and line.isprintable() for line in caplog.messages)
    assert caplog.messages[-1] == "no further field will be logged"


@pytest.mark.parametrize(
    ("reader", "fields", "wrong", "right"),
    [
        (read_completion, {"prompt": None, "promt": "a"}, "promt", "prompt"),
        (read_completion, {"maxTokens": 1}, "maxTokens", "max_tokens"),
        (read_completion, {"top-p": 1}, "top-p", "top_p"),
        (read_completion, {"N": 1}, "N", "n"),
        (read_completion, {"stpo": "a"}, "stpo", "stop"),
        (read_completion, {"frequence_penalty": 1}, "frequence_penalty", "frequency_penalty"),
        (read_completion, {"temprture": 1}, "temprture", "temperature"),
        (read_chat, {"steam": True}, "steam", "stream"),
        (read_chat, {"tool": []}, "tool", "tools"),
        (read_chat, {"messages": [USER | {"contnet": "a"}]}, "messages.0.contnet", "content"),
        (read_chat, {"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp", "regex"),
        (read_tokenize, {"toolz": []}, "toolz", "tools"),
        (read_responses, {"instruction": "a"}, "instruction", "instructions"),
        (read_responses, {"reasoning": {"efort": "low"}}, "reasoning.efort", "effort"),
        (read_responses, {"tools": [SHELL | {"parameter": {}}]}, "tools.0.parameter", "parameters"),
    ],
)
def test_a_near_miss_is_refused_with_the_right_spelling(reader, fields, wrong, right):
    assert refusal(reader, fields) == f"{wrong} is not supported: did you mean {right}?"


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from([name for name in Options.model_fields if len(name) > 5]), st.data())
def test_any_one_typo_in_an_option_is_refused(name, data):
    at = data.draw(st.integers(0, len(name) - 1))
    new = data.draw(st.sampled_from(["", *string.ascii_lowercase]))
    typo = name[:at] + new + name[at + data.draw(st.integers(0, 1)) :]
    if typo != name:
        assert f"did you mean {name}?" in refusal(read_completion, {typo: 1})


@pytest.mark.parametrize("reader", [read_completion, read_chat, read_responses])
def test_real_fields_of_other_servers_are_not_taken_for_typos(reader):
    others = """models route provider usage speed cache_prompt id_slot n_keep min_keep n_discard
    mirostat_tau dry_base repeat_last_n timings_per_token reasoning_format return_tokens rid
    stream_interval stream_reasoning stream_timeout kv_transfer_params return_prompt_text
    custom_labels num_retries timeout tags caching drop_params litellm_call_id keep_alive"""
    assert refusal(reader, dict.fromkeys(others.split(), 1)) == ""
    for kind in (CompletionCreateParamsBase, ResponseCreateParamsBase):
        for name in kind.__annotations__:
            assert "did you mean" not in refusal(reader, {name: 1})


@pytest.mark.parametrize(
    ("reader", "name", "neutral", "asking"),
    [
        (read_completion, "typical_p", 1.0, 0.9),
        (read_completion, "mirostat", 0, 2),
        (read_completion, "repeat_penalty", 1, 1.1),
        (read_completion, "n_predict", -1, 5),
        (read_completion, "use_beam_search", False, True),
        (read_completion, "ebnf", "", "root ::= 'a'"),
        (read_completion, "messages", [], [USER]),
        (read_completion, "max_completion_tokens", None, 5),
        (read_chat, "top_a", 0, 0.1),
        (read_chat, "lora_path", None, "a"),
        (read_chat, "truncation_side", "left", "right"),
        (read_chat, "modalities", ["text"], ["text", "audio"]),
        (read_chat, "functions", [], [{"name": "f"}]),
        (read_tokenize, "chat_template", None, "x"),
        (read_responses, "background", False, True),
        (read_responses, "response_format", {"type": "text"}, {"type": "json_object"}),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_unless_neutral(
    reader, name, neutral, asking
):
    assert read(reader, {name: neutral}) == read(reader, {})
    assert refusal(reader, {name: asking}).startswith(f"{name} is not supported")


def test_no_part_of_a_message_is_dropped_as_an_unknown_field():
    for name in ("refusal", "function_call", "thinking_blocks", "images", "text"):
        message = refusal(read_chat, {"messages": [USER | {name: "a"}]})
        assert message.startswith(f"messages.0.{name} is not supported")


@pytest.mark.parametrize(
    ("reader", "fields", "name", "main"),
    [
        (read_chat, {"messages": [{"role": "user", "message": "hi"}]}, "message", "content"),
        (read_chat, {"messages": [USER | {"content": None, "value": ["a"]}]}, "value", "content"),
        (read_responses, {"input": [{"role": "user", "body": "hi"}]}, "body", "content"),
        (
            read_responses,
            {"input": [{"type": "function_call", "call_id": "1", "name": "f", "args": {"a": 1}}]},
            "args",
            "arguments",
        ),
        (
            read_chat,
            {"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
            "type",
            "schema",
        ),
    ],
)
def test_an_unknown_field_is_refused_in_place_of_an_objects_main_one(reader, fields, name, main):
    complaint = f".{name} is not supported, and there is no {main}: use {main}"
    assert refusal(reader, fields).endswith(complaint)


def test_an_object_that_needs_no_main_field_may_have_unknown_ones():
    thought = {"type": "reasoning", "summary": [], "content": None, "origin": "a"}
    fields = {"input": [thought, USER], "text": {"format": {"type": "text", "origin": "a"}}}
    assert refusal(read_responses, fields) == ""


def test_reasoning_that_has_only_a_summary_reaches_the_chat():
    summary = [{"type": "summary_text", "text": text} for text in "ab"]
    items = [USER, {"type": "reasoning", "summary": summary}]
    [chat] = read(read_responses, {"input": items})[0].prompts
    assert chat.messages[1].reasoning == "a\nb"


def test_codex_gets_calls_with_their_namespace_and_can_send_them_back(caller):
    client = caller.client
    with client.sdk() as sdk:
        ask = {"model": "", "input": CODEX["input"], "extra_body": CODEX}
        whole = sdk.responses.create(**ask)
        events = list(sdk.responses.create(**ask, stream=True))
    [call] = whole.output
    items = [event.item for event in events if event.type.startswith("response.output_item")]
    assert [(item.namespace, item.name) for item in (call, *items)] == [("mcp__files__", "run")] * 3
    assert [tool.type for tool in whole.tools] == ["function", "namespace"]
    assert caller["gateway"].output().count("hosted tool 'web_search'") == 1

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "2"}
    history = [*CODEX["input"], call.to_dict(), result]
    assert client.request("/v1/responses", CODEX | {"input": history})[0] == 200
    [chat] = read(read_responses, CODEX | {"input": history})[0].prompts
    assert chat.messages[2].tool_calls[0].function.name == "mcp__files__run"
    assert [(tool.function.name, tool.function.description) for tool in chat.tools] == [
        ("run", None),
        ("mcp__files__run", "About files\n\nRuns one"),
    ]


def test_a_function_of_a_namespace_can_be_chosen_and_never_hides_another():
    tools = [CODEX["tools"][2], SHELL | {"name": "mcp__files__run"}]
    choice = {"type": "function", "name": "run"}
    asked, echo = read(read_responses, {"tools": tools, "tool_choice": choice})
    [chat] = asked.prompts
    assert [tool.function.name for tool in chat.tools] == ["mcp__files__run_", "mcp__files__run"]
    assert chat.tool_choice.function.name == "mcp__files__run_"
    assert {name: callee.names for name, callee in echo.callees.items()} == {
        "mcp__files__run_": {"namespace": "mcp__files__", "name": "run"},
        "mcp__files__run": {"name": "mcp__files__run"},
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tool_choice": {"type": "web_search"}}, "tool_choice has the type 'web_search'"),
        ({"tool_choice": {"type": "function", "name": "web_search"}}, "not among the tools"),
        ({"tools": [{"type": "file_search"}], "tool_choice": "required"}, "there are no tools"),
        ({"tools": [SHELL | {"type": "fuction"}]}, "tools.0.type is 'fuction'"),
    ],
)
def test_a_hosted_tool_cannot_be_demanded(caller, change, message):
    status, body = caller.client.request("/v1/responses", CODEX | change)
    assert status == 400
    assert message in body["error"]["message"]
