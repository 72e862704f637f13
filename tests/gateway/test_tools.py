"""A model that thinks, speaks and calls two tools unaided, through each API."""

import json

import openai
import pytest

from kvrelay.client import Client
from tests.support import models, templates
from tests.support.fleet import Fleet
from tests.support.templates import ADD, PAINT

# Each is one token. The second call's markers are spelt in pieces.
WORDS = [
    *(
        "<think>",
        "\nHm",
        "m.\n",
        "</think>",
        "\n\nSure",
        ".\n",
        "<tool_call>",
        '\n{"name": "add", ',
    ),
    *('"arguments": {"a"', ": 1}}\n", "</tool_call>", "\n<tool_", 'call>{"name": "paint", '),
    *('"arguments": {}}</tool', "_call>"),
]
HELLO = [{"role": "user", "content": "hi"}]
ASK = {"model": "talker", "messages": HELLO, "tools": [ADD, PAINT]}
CALLS = [("add", '{"a": 1}'), ("paint", "{}")]
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in (ADD, PAINT)]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = models.save_talking(tmp_path_factory.mktemp("talking"), WORDS, templates.HERMES)
    models.edit_json(folder / "generation_config.json", temperature=50, top_k=1)
    with Fleet(folder) as fleet:
        yield fleet.start(gateway_flags="--served-model-name talker,org/alias")


@pytest.fixture
def sdk(talker):
    with talker.sdk() as client:
        yield client


def summary(choice):
    calls = [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ]
    return (
        getattr(choice.message, "reasoning", None),
        choice.message.content,
        calls,
        choice.finish_reason,
    )


def test_reasoning_content_and_parallel_calls_streamed_or_not(sdk):
    whole = sdk.chat.completions.create(**ASK, logprobs=True)
    [choice] = whole.choices
    assert summary(choice) == ("Hmm.", "Sure.", CALLS, "tool_calls")
    assert [entry.token for entry in choice.logprobs.content] == [*WORDS, "</s>"]
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2
    for options in ({"logprobs": True}, {}):
        with sdk.chat.completions.stream(
            **ASK | {"tools": openai.omit}, extra_body={"tools": ASK["tools"]}, **options
        ) as stream:
            pieces = [
                e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"
            ]
            [streamed] = stream.get_final_completion().choices
        assert summary(streamed) == summary(choice)
        assert pieces == ['{"a"', ": 1}", "{}"]
        assert streamed.logprobs == (choice.logprobs if options else None)


def test_a_reply_can_be_sent_back_as_it_came(sdk):
    message = sdk.chat.completions.create(**ASK).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in message.tool_calls]
    ask = ASK | {"messages": [*HELLO, message.model_dump(), *results]}
    answer = sdk.chat.completions.create(**ask, extra_body={"return_token_ids": True})
    prompt = sdk.post(
        str(sdk.base_url.join("/detokenize")),
        cast_to=object,
        body={"tokens": answer.prompt_token_ids},
    )
    assert (
        '<think>Hmm.</think>Sure.<tool_call>\n{"name": "add", "arguments": {"a": 1}}'
        in prompt["prompt"]
    )


def test_the_other_tool_choices(sdk):
    def answer(**options):
        return summary(sdk.chat.completions.create(**ASK | options).choices[0])

    assert answer(parallel_tool_calls=False) == ("Hmm.", "Sure.", CALLS[:1], "tool_calls")
    assert answer(tool_choice="none") == ("Hmm.", "".join(WORDS[4:]).lstrip(), [], "stop")
    assert answer(max_tokens=9) == ("Hmm.", "Sure.", [("add", '{"a"')], "length")
    reasoning, _, [(name, arguments)], _ = answer(
        tool_choice={"type": "function", "function": {"name": "add"}}
    )
    assert (reasoning, name, list(json.loads(arguments))) == ("Hmm.", "add", ["a"])

    schema = {"properties": {"b": {"const": 2}}, "required": ["b"]}
    strict = {"type": "function", "function": {"name": "add", "parameters": schema, "strict": True}}
    expected = ("Hmm.", "Sure.", [("add", '{"b": 2}')], "tool_calls")
    assert answer(tools=[strict], parallel_tool_calls=False) == expected
    assert answer(tools=[], extra_body={"guided_choice": ["x"]}) == ("Hmm.", "x", [], "stop")


def test_the_same_reply_over_grpc(talker):
    with Client(talker.grpc_address, model="org/alias") as client:
        [choice] = client.chat(HELLO, tools=[ADD, PAINT]).result().choices
        again = client.chat([*HELLO, choice.message], return_token_ids=True, max_tokens=1).result()
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hmm.", "Sure.", "tool_calls")
    assert [(call.name, call.arguments) for call in choice.tool_calls] == CALLS
    over_http = talker.request("/tokenize", {"messages": [*HELLO, choice.message]})[1]
    assert again.choices[0].prompt_token_ids == over_http["tokens"]


def test_responses_streamed_or_not_and_sent_back(sdk, talker):
    def items(response):
        thought, message, *calls = response.output
        return (
            thought.content[0].text,
            message.content[0].text,
            [(c.name, c.arguments) for c in calls],
        )

    ask = {"model": "talker", "instructions": "Be kind", "tools": FLAT_TOOLS, "store": False}
    whole = sdk.responses.create(**ask, input="hi")
    assert (whole.status, whole.output_text, items(whole)) == (
        "completed",
        "Sure.",
        ("Hmm.", "Sure.", CALLS),
    )
    with sdk.responses.stream(**ask, input=[{"role": "user", "content": "hi"}]) as stream:
        events = list(stream)
        assert items(stream.get_final_response()) == items(whole)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Sure."

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "2"}
        for c in whole.output[2:]
    ]
    second = sdk.responses.create(
        **ask, input=[*HELLO, *whole.output, *results], max_output_tokens=2
    )
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    turn = {"role": "assistant", "reasoning": "Hmm.", "content": "Sure.", "tool_calls": calls}
    chat = [
        {"role": "system", "content": "Be kind"},
        *HELLO,
        turn,
        *[{"role": "tool", "content": "2"}] * 2,
    ]
    tokenized = talker.request("/tokenize", {"messages": chat, "tools": [ADD, PAINT]})[1]
    assert second.usage.input_tokens == tokenized["count"]

    only = {"type": "json_schema", "name": "n", "schema": {"const": [1]}}
    assert (
        sdk.responses.create(model="talker", input="hi", text={"format": only}).output_text == "[1]"
    )
    with pytest.raises(openai.BadRequestError, match=r"does not have.*send the whole history"):
        sdk.responses.create(**ask, input="hi", previous_response_id=whole.id)


def test_the_models_own_sampling_defaults_hold_unless_overridden(talker):
    def text(**options):
        return talker.choice("\n", temperature=None, seed=1, max_tokens=4, **options)["text"]

    assert text() == text(top_k=0, top_p=0) == "".join(WORDS[:4])
    assert text(top_k=0) != text()


def test_served_model_names(sdk):
    assert [model.id for model in sdk.models.list()] == ["talker", "org/alias"]
    assert sdk.models.retrieve("org/alias").id == "org/alias"
    assert sdk.completions.create(model="org/alias", prompt="a", max_tokens=0).model == "org/alias"
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")
