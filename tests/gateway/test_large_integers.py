"""An integer of over 64 bits stays exact wherever a request may hold any JSON."""

import json

import orjson
import pytest

from kvrelay_gateway.api.http.responses.tools import Callee
from kvrelay_gateway.inputs.request import Options

HUGE = 10**30 + 1
SCHEMA = {"type": "object", "properties": {"id": {"enum": [HUGE, -HUGE]}}}
USER = {"role": "user", "content": "hi"}


def test_arguments_that_are_an_object_reach_the_prompt(tiny):
    def tokens(arguments):
        call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
        messages = [USER, {"role": "assistant", "tool_calls": [call]}]
        return tiny.request("/tokenize", {"messages": messages})[1]["tokens"]

    _, body = tiny.request("/detokenize", {"tokens": tokens({"id": HUGE})})
    assert str(HUGE) in body["prompt"]
    assert tokens(f'{{"id": {HUGE}}}') == tokens({"id": HUGE})


@pytest.mark.parametrize("strict", [False, True])
def test_a_response_repeats_it_and_can_be_continued(tiny, strict):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": strict}]
    text = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    result = {"type": "shell_call_output", "call_id": "a", "output": [{"code": HUGE}]}
    asked = {"input": [USER, result], "tools": tools, "text": text, "max_output_tokens": 2}
    _, first = tiny.request("/v1/responses", asked)
    _, second = tiny.request("/v1/responses", asked | {"previous_response_id": first["id"]})
    for body in (first, second):
        assert body["tools"][0]["parameters"] == body["text"]["format"]["schema"] == SCHEMA


def test_a_call_of_a_clients_own_tool_can_be_written_with_it():
    item = Callee("shell", "shell").item(json.dumps({"commands": ["ls"], "timeout_ms": HUGE}))
    assert json.loads(orjson.dumps(item))["action"]["timeout_ms"] == HUGE


@pytest.mark.parametrize("number", [HUGE, -HUGE])
def test_no_option_fails_the_gateway_with_it(tiny, number):
    for name in [*Options.model_fields, "prompt"]:
        for value in (number, [number], {"1": number}):
            asked = {"prompt": "a", "max_tokens": 1, name: value}
            status, body = tiny.request("/v1/completions", asked)
            assert status in (200, 400), (asked, body)


@pytest.mark.parametrize("number", [HUGE, -HUGE, 10**300])
def test_no_keyword_of_a_schema_fails_the_gateway_with_it(tiny, number):
    ends = ("imum", "Length", "Items", "Properties")
    keywords = [side + end for side in ("min", "max") for end in ends]
    keywords += ["exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "default", "type"]
    for keyword in keywords:
        for kind in ("integer", "number", "string", "array", "object"):
            asked = {"prompt": "a", "max_tokens": 1, "guided_json": {"type": kind, keyword: number}}
            status, body = tiny.request("/v1/completions", asked)
            assert status in (200, 400), (asked, body)
