"""Grammars on a random model, which would never keep to a format unaided."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from kvrelay.client import Client
from kvrelay_gateway.text.schemas import as_arguments
from tests.support import templates
from tests.support.cluster import transcript
from tests.support.models import EOS
from tests.support.streams import calm, disturbed
from tests.support.templates import ADD, PAINT

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "additionalProperties": False} | PAINT["function"]["parameters"]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in (ADD, PAINT)}
SAMPLED = {"temperature": 1, "seed": 1, "n": 4, "max_tokens": 300}
SOON_DONE = {EOS: 3, ord("]"): 2}  # Or the model would go on calling.


def texts(client, **format_):
    choices = client.complete("a", **SAMPLED | format_)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


def check_calls(choice, finish="tool_calls"):
    assert (choice.finish_reason, choice.message.content) == (finish, None)
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return choice.message.tool_calls


def test_each_spelling_of_a_schema_gives_the_same_valid_json(tiny):
    answers = texts(tiny, guided_json=json.dumps(SCHEMA))
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) == 4
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    assert texts(tiny, response_format=named) == answers
    assert texts(tiny, structured_outputs={"json": SCHEMA}) == answers
    with Client(tiny.grpc_address) as client:
        result = client.generate("a", structured_outputs={"json": SCHEMA}, **SAMPLED).result()
    assert [choice.text for choice in result.choices] == answers


def test_the_deepest_schema_admitted_overflows_no_stack(tiny):
    assert texts(tiny, guided_json=templates.chain_of_references(3333)) == ["null"] * 4


def test_what_generators_write_is_enforced_where_it_asks_anything(tiny):
    properties = {
        "format": {"type": "string", "format": "file-path", "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "count": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "none": {"type": "array", "uniqueItems": False, "maxItems": 0},
        "fixed": {"const": {"format": "kept"}},
    }
    schema = SCHEMA | {"properties": properties, "required": list(properties)}
    for answer in texts(tiny, guided_json=schema | {"propertyNames": {"type": "string"}}):
        jsonschema.validate(json.loads(answer), schema)
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", json.loads(answer)["day"])


@pytest.mark.parametrize(
    ("parameters", "closed"),
    [(None, True), ({"properties": {"a": {}}}, True), ({"type": "object"}, False)],
)
def test_a_function_that_lists_its_arguments_takes_no_others(parameters, closed):
    assert jsonschema.Draft202012Validator(as_arguments(parameters)).is_valid({"b": 1}) != closed


def test_json_mode(tiny):
    brief = {ord(character): 4 for character in '"}'}
    for answer in texts(tiny, response_format={"type": "json_object"}, logit_bias=brief):
        assert isinstance(json.loads(answer), dict)


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-cé]{2}\n\"", r"^(yes|no)$", "a|b", ""])
def test_regex(tiny, pattern):
    assert all(re.fullmatch(pattern, answer) for answer in texts(tiny, guided_regex=pattern))


def test_choice_returns_as_it_does_with_streaming(tiny):
    choices = ["yes", "yes, sir", 'n"o\\\n', "€"]
    answers = texts(tiny, guided_choice=choices, n=24)
    assert set(answers) == set(choices)
    streamed = transcript(tiny.stream("a", **SAMPLED | {"n": 24}, guided_choice=choices))
    assert ["".join(piece[1] for piece in streamed[index]) for index in range(24)] == answers


def test_a_grammar_that_leaves_no_token_fails_only_its_request(tiny):
    body = {"prompt": "a", "guided_regex": "ab", "stop_token_ids": [ord("b")]}
    status, refusal = tiny.request("/v1/completions", body)
    assert status == 400
    assert "leaves no token" in refusal["error"]["message"]
    assert {worker["state"] for worker in tiny.workers()} == {"ready"}


@pytest.mark.thorough
def test_200_required_calls_32_at_a_time_all_fit_their_schemas(tiny):
    def ask(seed):
        options = {"tools": [ADD, PAINT], "tool_choice": "required", "logit_bias": SOON_DONE}
        answer = sdk.chat.completions.create(model="", messages=HELLO, seed=seed, **options)
        return answer.choices[0]

    with tiny.sdk() as sdk, ThreadPoolExecutor(32) as pool:
        answers = [check_calls(choice) for choice in pool.map(ask, range(200))]
    calls = [call for answer in answers for call in answer]
    assert len({call.id for call in calls}) == len(calls) > 200
    assert {call.function.name for call in calls} == {"add", "paint"}


@pytest.mark.thorough
def test_each_tool_format_is_enforced_and_parsed(fleet, tmp_path):
    fleet.start()
    for name, template in (("llama", templates.LLAMA3), ("mistral", templates.MISTRAL)):
        (tmp_path / name).write_text(template)
        with fleet.add_gateway(name, f"--chat-template {tmp_path / name}").sdk() as sdk:

            def calls(bias, finish="tool_calls", sdk=sdk, **options):
                options |= {"model": "", "messages": HELLO, "tools": [ADD, PAINT], "seed": 2}
                choices = sdk.chat.completions.create(**options, n=3, logit_bias=bias).choices
                return [[call.function.name for call in check_calls(c, finish)] for c in choices]

            stop, go_on = {EOS: 100, ord("]"): 100}, {EOS: -100, ord("]"): -100}
            required = {"tool_choice": "required", "max_tokens": 300}
            assert set(map(len, calls(stop, **required))) == {1}
            assert min(map(len, calls(go_on, "length", **required))) > 1
            assert set(map(len, calls(go_on, **required, parallel_tool_calls=False))) == {1}
            named = {"type": "function", "function": {"name": "paint"}}
            assert calls(go_on, tool_choice=named) == [["paint"]] * 3


def test_a_constrained_stream_keeps_its_bits_when_its_decode_worker_is_killed(fleet):
    client = fleet.start(decode=2)
    schema = {
        "type": "array",
        "items": SCHEMA,
        "minItems": 5,
        "maxItems": 6,
        "$defs": SCHEMA["$defs"],
    }
    options = {"guided_json": schema, "min_tokens": 0, "max_tokens": 900, "prompt_logprobs": 1}
    expected = calm(client, **options)
    assert (
        disturbed(client, lambda: fleet.busy("decode").signal(signal.SIGKILL), **options)
        == expected
    )
    assert [worker["state"] for worker in client.workers("decode")].count("down") == 1
    for pieces in expected.values():
        jsonschema.validate(json.loads("".join(piece[1] for piece in pieces)), schema)


def test_a_grammar_that_is_stuck_stalls_no_other_stream(fleet):
    client = fleet.start()
    expected = transcript(client.stream("a", guided_regex="(stuck){40}", max_tokens=300))
    events = client.stream("a", guided_regex="(stuck){40}", max_tokens=300)
    fleet["decode0"].switch("stuck_grammar").touch()
    first = next(events)
    assert len(client.choice("a", max_tokens=50, ignore_eos=True)["token_ids"]) == 50
    assert texts(client, guided_regex="other") == ["other"] * 4
    assert client.total("running", "decode") == 1
    fleet["decode0"].switch("stuck_grammar").unlink()
    assert transcript([first, *events]) == expected
