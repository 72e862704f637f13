"""The parts of the Responses API that agents use: other kinds of tools, and stored responses."""

import json

import openai
import pytest

from kvrelay_gateway.api.http.responses import store
from kvrelay_gateway.errors import ApiError
from tests.agents.checkpoint import hermes_call

PATCH = '*** Begin\n-  a\n+\t"é"\n'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "patch", "format": GRAMMAR}
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def sdk(keyed_cluster, says):
    with keyed_cluster.client.sdk().with_options(api_key="one") as client:
        yield client


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("tool", "name", "arguments", "expected", "output"),
    [
        (CUSTOM, "patch", {"input": PATCH}, {"type": "custom_tool_call", "input": PATCH}, "done"),
        (
            {"type": "namespace", "name": "fs", "description": "", "tools": [CUSTOM]},
            "fs__patch",
            {"input": PATCH},
            {"type": "custom_tool_call", "namespace": "fs", "name": "patch"},
            "done",
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            [{"stdout": "done", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
        ),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
            "done",
        ),
        (
            {"type": "apply_patch"},
            "apply_patch",
            {"path": "a", "type": "delete_file"},
            {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
            "done",
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": "ls"},
            {"type": "function_call", "name": "shell"},
            "done",
        ),
    ],
)
def test_each_kind_of_call_comes_back_as_the_model_wrote_it(
    sdk, says, tool, name, arguments, expected, output
):
    prompt = says(said := hermes_call(name, **arguments))
    ask = {"model": "m", "tools": [tool], "store": False}
    [whole] = sdk.responses.create(**ask, input=HI).output
    with sdk.responses.stream(**ask, input=HI) as stream:
        deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        [streamed] = stream.get_final_response().output
    assert "".join(deltas) == arguments.get("input", "")
    for item in (whole, streamed):
        assert item.to_dict().items() >= expected.items()
    result = {"type": f"{whole.type}_output", "call_id": whole.call_id, "output": output}
    sdk.responses.create(**ask, input=[*HI, whole.model_dump(), result])
    assert "done" in prompt().partition(said)[2]
    assert (GRAMMAR["definition"] in prompt()) == ("input" in arguments)


def test_a_stream_gets_events_while_a_call_is_held_back(sdk, says):
    """Codex gives up after five minutes with no event, and a comment is none."""
    says(hermes_call("patch", input=(patch := "a" * 500)))  # That takes a worker over 2 s.
    with sdk.responses.stream(model="m", tools=[CUSTOM], input=HI) as stream:
        events = list(stream)
        assert stream.get_final_response().output[0].input == patch
    assert "keepalive" in [each.type for each in events]
    assert [each.sequence_number for each in events] == list(range(len(events)))


def test_what_follows_a_call_in_its_turn_stays_in_that_turn(sdk, says):
    prompt = says("ok")
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "done"}

    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    def said(text):
        return {"role": "assistant", "content": text}

    sdk.responses.create(model="m", input=[*HI, thought("a\nb"), said("c d"), call, result])
    as_one, prompt = prompt(), says("ok")
    apart = [thought("a"), said("c"), call, thought("b"), said(" d")]
    sdk.responses.create(model="m", input=[*HI, *apart, result])
    assert prompt() == as_one


def test_tools_may_come_as_an_item_and_a_custom_one_can_be_demanded(sdk, says):
    says(hermes_call("patch", input="x"))
    tools = {"type": "additional_tools", "role": "developer", "tools": [CUSTOM]}
    choice = {"type": "custom", "name": "patch"}
    assert (
        sdk.responses.create(model="m", input=[tools, *HI], tool_choice=choice).output[0].input
        == "x"
    )


def test_reasoning_comes_back_through_its_encrypted_content_alone(sdk, says):
    prompt = says("<think>é hm</think>so")
    first = sdk.responses.create(model="m", input=HI, include=["reasoning.encrypted_content"])
    thought, message = first.to_dict()["output"]
    sdk.responses.create(model="m", input=[*HI, thought | {"content": None}, message, *HI])
    assert "<think>é hm</think>so" in prompt()


def test_an_id_stands_for_what_was_stored_without_its_instructions(sdk, says):
    prompt = says("<think>hm</think>so")
    first = sdk.responses.create(model="m", input="one", instructions="Not carried over")
    second = sdk.responses.create(model="m", input="two", previous_response_id=first.id)
    third = sdk.responses.create(model="m", input="three", previous_response_id=second.id)
    by_id = prompt()
    assert third.previous_response_id == second.id
    for spell in (
        lambda item: item,
        lambda item: {"type": "item_reference", "id": item.id},
        lambda item: {"id": item.id},
    ):
        one, two, three = ({"role": "user", "content": text} for text in ("one", "two", "three"))
        history = [one, *map(spell, first.output), two, *map(spell, second.output), three]
        prompt = says("ok")
        sdk.responses.create(model="m", input=history)
        assert prompt() == by_id
    assert by_id.count("<think>hm</think>so") == 2


def test_another_key_finds_nothing_and_is_told_how_to_do_without(sdk):
    first, other = sdk.responses.create(model="m", input="one"), sdk.with_options(api_key="two")
    reference = [{"type": "item_reference", "id": first.output[0].id}]
    for fields in ({"input": "two", "previous_response_id": first.id}, {"input": reference}):
        with pytest.raises(openai.BadRequestError, match=r"does not have.*set store to false"):
            other.responses.create(model="m", **fields)
    with pytest.raises(openai.BadRequestError, match=r"input\.0\.id"):
        sdk.responses.create(model="m", input=[reference[0] | {"id": f"{first.output[0].id}1"}])


def test_a_name_that_is_spelt_with_escapes_still_refers():
    assert store.may_refer(bytearray(rb'{"previous\u005fresponse_id": "resp_1"}'))
    assert not store.may_refer(bytearray(json.dumps({"input": 'é\x1b "item_reference"'}).encode()))


def test_the_store_and_what_it_expands_to_are_bounded():
    own = store.ResponseStore(store.StoredResponses(4 << 20), "")
    for name in "abcd":
        own.add(name, b"[1]", [{"text": "x" * (1 << 20)}])
    assert json.loads(own.expanded({"previous_response_id": "resp_b"}))["input"][0] == 1
    with pytest.raises(ApiError, match="does not have"):
        own.expanded({"previous_response_id": "resp_a"})
    with pytest.raises(ApiError, match="above the limit of 16777216"):
        own.expanded({"input": [{"type": "item_reference", "id": "msg_d_0"}] * 1000})
