"""Awkward formats on real services, with a random model and an awkward tokenizer."""

import itertools
import json
import re
import signal

import jsonschema
import pytest
from tokenizers import Tokenizer, normalizers

from kvrelay.client import Client
from tests.support import models, templates
from tests.support.fleet import Fleet

WORDS = ["Zürich", "café", "čaj", "<think>", "</think>", "<tool_call>", "</tool_call>"]
FIRST_WORD = models.TURN + 1
BEYOND_THE_MODEL = "beyond"
HELLO = [{"role": "user", "content": "hi"}]
SAMPLED = {"temperature": 1, "seed": 1, "n": 4, "max_tokens": 300}
BIG = 1234567890123456789


def closed(**properties):
    listed = {"properties": properties, "required": list(properties)}
    return {"type": "object", **listed, "additionalProperties": False}


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Its tokenizer normalizes, has added words, and has one token more than the model."""
    folder = tmp_path_factory.mktemp("odd")
    models.random_model(vocab_size=FIRST_WORD + len(WORDS)).bfloat16().save_pretrained(folder)
    models.save_tokenizer(folder, [*WORDS, BEYOND_THE_MODEL], templates.HERMES)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    with Fleet(folder) as fleet:
        yield fleet.start(prefill=0)


def texts(client, **format_):
    choices = client.complete("a", **SAMPLED | format_)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


def chat(client, messages=HELLO, **options):
    status, answer = client.request(
        "/v1/chat/completions", {"messages": messages} | SAMPLED | options
    )
    assert status == 200, answer
    return [choice["message"] for choice in answer["choices"]]


def refusal(client, **body):
    """It asks for a stream, so a refusal that came after the 200 would not be JSON."""
    status, answer = client.request(
        "/v1/chat/completions", {"messages": HELLO, "stream": True} | body
    )
    assert status == 400
    return answer["error"]["message"]


def calling(parameters, **function):
    tool = {"type": "function", "function": {"name": "act", "parameters": parameters, **function}}
    return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}


def arguments(client, parameters, **function):
    messages = chat(client, **calling(parameters, **function))
    return [json.loads(message["tool_calls"][0]["function"]["arguments"]) for message in messages]


def continuing(begun):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    return {"messages": messages, "continue_final_message": True}


def test_large_numbers_keep_every_digit(tiny):
    assert texts(tiny, guided_json={"enum": [BIG]}) == [str(BIG)] * 4
    value = {"ids": [-BIG, 2**64 - 1, -(2**63), 10**20 + 1], "near": 0.9999999999999999}
    assert texts(tiny, guided_json={"const": value}) == [json.dumps(value)] * 4
    assert arguments(tiny, closed(id={"type": "integer", "enum": [BIG]})) == [{"id": BIG}] * 4
    between = {"type": "integer", "exclusiveMinimum": BIG, "maximum": BIG + 2}
    assert set(texts(tiny, guided_json=between, n=16)) == {str(BIG + 1), str(BIG + 2)}
    assert "digits may have been lost" in refusal(tiny, guided_json={"const": 1e20})


def test_added_words_are_their_own_text_in_a_grammar(odd):
    for id_, word in enumerate(WORDS[:3], FIRST_WORD):
        options = {"guided_choice": [word, "other"], "logit_bias": {id_: 100}}
        choice = odd.choice("a", return_token_ids=True, **options)
        assert (choice["text"], choice["token_ids"][0]) == (word, id_)


@pytest.mark.parametrize("text", ["<|turn|>", "a</s>b<s>"])
def test_a_literal_that_spells_a_special_token_is_text(tiny, text):
    assert texts(tiny, guided_choice=[text]) == [text] * 4
    assert texts(tiny, guided_regex=re.escape(text)) == [text] * 4
    assert texts(tiny, guided_json=closed(**{text: {"enum": [text]}}))[0] == json.dumps(
        {text: text}
    )
    assert [message["content"] for message in chat(tiny, guided_choice=[text])] == [text] * 4
    assert arguments(tiny, closed(a={"const": text})) == [{"a": text}] * 4


@pytest.mark.parametrize("text", [f"far {BEYOND_THE_MODEL} it", "cafe\u0301 au lait", "<think>!"])
def test_a_literal_that_the_tokenizer_would_spell_otherwise(odd, text):
    assert texts(odd, guided_choice=[text]) == [text] * 4


@pytest.mark.parametrize("text", ["<think>a</think>b", " <think>a", " a"])
@pytest.mark.parametrize("will_to_think", [-100, 100])
def test_the_text_of_a_format_is_all_content_on_a_model_that_thinks(odd, text, will_to_think):
    bias = {FIRST_WORD + 3: will_to_think, FIRST_WORD + 4: 100}
    for format_ in ({"guided_choice": [text]}, {"guided_regex": text}):
        messages = chat(odd, **format_, logit_bias=bias)
        assert {message["content"] for message in messages} == {text}


def test_a_regex_that_takes_any_text_leaves_room_to_think(odd):
    bias = {FIRST_WORD + 3: 100, FIRST_WORD + 4: 5, ord("h"): 8}
    messages = chat(odd, guided_regex=".{9}", logit_bias=bias)
    assert any(message.get("reasoning") for message in messages)


def test_a_tokenizer_with_more_tokens_than_the_model(odd):
    assert all(re.fullmatch("[a-z]{6}", text) for text in texts(odd, guided_regex="[a-z]{6}"))
    unthinking = {"chat_template_kwargs": {"enable_thinking": False}}
    [message] = chat(odd, **calling(closed(a={"const": 1})), **unthinking, n=1)
    assert message["tool_calls"][0]["function"] == {"name": "act", "arguments": '{"a": 1}'}


@pytest.mark.parametrize(
    "begun",
    [
        *('{"ok": ', '{"ok":', '{"ok":true,"n', '\n{\n    "ok" : tr', '{"n": 4', '{"n": 4 '),
        *('{"o\\u006b": ', '{"ok": true, "n": 7}\n'),
    ],
)
def test_a_schema_holds_for_the_whole_of_a_continued_message(tiny, begun):
    schema = closed(ok={"type": "boolean"}, n={"type": "integer", "minimum": 0, "maximum": 99})
    for message in chat(tiny, **continuing(begun), guided_json=schema):
        jsonschema.validate(json.loads(begun + message["content"]), schema)


@pytest.mark.parametrize(
    "format_",
    [
        {"guided_regex": "né (un|deux)"},
        {"guided_choice": ["né un", "né deux", "other"]},
        {"guided_grammar": 'root ::= "né " ("un" | "deux")'},
    ],
)
def test_other_formats_hold_for_the_whole_of_a_continued_message(tiny, format_):
    assert {m["content"] for m in chat(tiny, **continuing("né d"), **format_)} == {"eux"}
    assert "leaves the format at 'trois'" in refusal(tiny, **continuing("né trois"), **format_)


def test_a_beginning_that_no_value_has_is_refused(tiny):
    schema = closed(n={"type": "integer"})
    for begun in ('{"n": "', '{"n": 1 2', "Sure: {", '{"n": 1}}'):
        assert "leaves the format" in refusal(tiny, **continuing(begun), guided_json=schema)


def test_a_continued_format_survives_its_decode_worker(fleet):
    client = fleet.start(decode=2)
    body = continuing("go: 12") | SAMPLED | {"guided_regex": "go: [0-9]{200}!", "n": 1}
    [expected] = chat(client, **body)
    assert re.fullmatch("[0-9]{198}!", expected["content"])
    client.hold.touch()
    events = client.events("/v1/chat/completions", body)
    first = list(itertools.islice(events, 20))
    fleet.busy("decode").signal(signal.SIGKILL)
    client.hold.unlink()
    pieces = [event["choices"][0]["delta"].get("content") or "" for event in (*first, *events)]
    assert "".join(pieces) == expected["content"]
    assert [worker["state"] for worker in client.workers("decode")].count("down") == 1


TAGS = {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2}
SHORT = {"type": "string", "pattern": "^[a-c]{3}$"}
BY_COLOUR = {"type": "object", "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize(
    ("hard", "enforced"),
    [
        (TAGS | {"uniqueItems": True}, TAGS),
        (SHORT | {"pattern": "^(?=.*(a|b))[a-c]{3}$"}, SHORT),
        ({"oneOf": [SHORT, {"enum": ["abc", "d"]}]}, {"anyOf": [SHORT, {"const": "d"}]}),
        (BY_COLOUR | {"propertyNames": {"enum": ["red", "blue"]}},) * 2,
    ],
)
def test_a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(tiny, hard, enforced):
    def around(schema):
        return closed(first={"const": 1}, box={"$ref": "#/$defs/Box"}) | {
            "$defs": {"Box": closed(hard=schema)}
        }

    for value in arguments(tiny, around(hard)):
        jsonschema.validate(value, around(enforced))
    message = refusal(tiny, **calling(around(hard), strict=True))
    assert "the function 'act'" in message
    assert "the property 'box.hard'" in message


def test_names_and_patterns_that_look_like_something_else(tiny):
    schema = closed(
        propertyNames={"enum": ["a"]},
        uniqueItems={"type": "null"},
        const={"type": "string", "format": "file-path", "maxLength": 1},
        size={"$ref": "#/$defs/Größe"},
        page={"$ref": "#/$defs/Page[int]"},
        mark={"type": "string", "pattern": r"^[^[\]]$"},
    )
    schema["$defs"] = {"Größe": {"enum": [1, 2]}, "Page[int]": {"type": "boolean"}}
    for text in texts(tiny, guided_json=schema):
        jsonschema.validate(json.loads(text), schema)
    named = closed(propertyNames={"type": "string"})
    brief = {"logit_bias": {ord('"'): 100}}
    assert texts(tiny, guided_json=named, **brief) == ['{"propertyNames": ""}'] * 4


def test_hundreds_of_optional_properties(tiny):
    wide = closed(**{f"p{n}": {"type": "boolean"} for n in range(700)}) | {"required": []}
    for schema in (wide, closed(inner=wide)):
        for text in texts(tiny, guided_json=schema, n=2, max_tokens=2000):
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"$ref": "#"}, "guided_json cannot be enforced: the schema has a $ref that leads back"),
        (closed(next={"$ref": "#"}), "the property 'next' has a $ref that leads back to itself"),
        (closed(a={"$ref": "#/$defs/gone"}), "'a' has the $ref '#/$defs/gone', which names no"),
        (closed(a={"minItems": 10**9}), "'a' has a minItems of 1000000000, above the limit of"),
        (closed(a={"pattern": r"\S", "minLength": 200}), "too complex to combine with its lengths"),
        ({"minLength": 10**9}, "has a minLength of 1000000000, above the limit of 10000000"),
        ({"properties": dict.fromkeys(map(str, range(5001)), True)}, "above the limit of 5000"),
    ],
)
def test_a_schema_that_cannot_be_served_is_refused_before_the_answer(tiny, schema, words):
    assert words in refusal(tiny, guided_json=schema)


ONES = {"type": "array", "items": {"const": 1}, "minItems": 1000, "maxItems": 1000}
DOUBLING = {
    str(n): closed(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}) for n in range(30)
}


@pytest.mark.parametrize(
    ("format_", "text"),
    [
        ({"guided_regex": "a{1000000000}"}, "aaaaaa"),
        ({"guided_regex": "((a{1000}){1000}){1000}"}, "aaaaaa"),
        ({"guided_grammar": 'root ::= "a"{999999999}'}, "aaaaaa"),
        ({"guided_grammar": 'start: "a"~1000000000'}, "aaaaaa"),
        ({"guided_json": {"type": "string", "pattern": "^a{1000000000}$"}}, '"aaaaa'),
        ({"guided_json": ONES | {"minItems": 10**7, "maxItems": 10**7}}, "[1, 1,"),
        ({"guided_json": ONES | {"items": ONES | {"items": ONES}}}, "[[[1, "),
        ({"guided_json": {"$ref": "#/$defs/0", "$defs": DOUBLING | {"30": ONES}}}, '{"a": '),
    ],
)
def test_a_format_whose_text_is_certain_for_gigabytes(tiny, format_, text):
    assert tiny.choice("a", max_tokens=6, **format_)["text"] == text


SQL = {
    "gbnf": """
        root ::= "SELECT " column (", " column)? " FROM t"  # Two at most.
        column ::= "a"
                 | "b" [0-9]
    """,
    "lark": """
        ?start: "SELECT " column [", " column] " FROM t"
        ?column: "a" | "b" DIGIT
        %import common.DIGIT
    """,
}


@pytest.mark.parametrize("grammar", SQL.values(), ids=SQL)
def test_a_grammar(tiny, grammar):
    answers = texts(tiny, guided_grammar=grammar)
    assert all(re.fullmatch(r"SELECT (a|b\d)(, (a|b\d))? FROM t", text) for text in answers)
    assert len(set(answers)) > 1
    assert texts(tiny, structured_outputs={"grammar": grammar}) == answers
    with Client(tiny.grpc_address) as client:
        result = client.generate("a", structured_outputs={"grammar": grammar}, **SAMPLED).result()
    assert [choice.text for choice in result.choices] == answers


@pytest.mark.parametrize("grammar", ['root ::= "ab"', 'start: "a" "b"\n%ignore "_"'])
def test_a_grammar_follows_thinking_and_leaves_room_for_calls(odd, grammar):
    think, end_think, call = range(FIRST_WORD + 3, FIRST_WORD + 6)
    options = calling(closed(a={"const": 1}), strict=True) | {"tool_choice": "auto"}
    bias = {think: 100, end_think: 5, ord("h"): 8, ord("_"): -100, ord("\n"): -100}
    options |= {"guided_grammar": grammar, "n": 8}
    messages = chat(odd, **options, logit_bias=bias | {call: -100})
    assert {message["content"] for message in messages} == {"ab"}
    assert any(message.get("reasoning") for message in messages)
    messages = chat(odd, **options, logit_bias=bias | {call: 100})
    assert {m["tool_calls"][0]["function"]["arguments"] for m in messages} == {'{"a": 1}'}
