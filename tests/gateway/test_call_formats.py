"""Each format of tool calls: what it spells is parsed back, however it arrives."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.settings import TOOL_CALL_PARSERS
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.reply_form import ReplyForm, Thinking
from kvrelay_gateway.text.reply_parser import ReplyParser
from kvrelay_gateway.text.scanner import Scanner
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.gateway.test_reply_parser import at_every_split, parse
from tests.support.call_formats import reasoning_of, reply

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
each_format = pytest.mark.parametrize("name", TOOL_FORMATS)

CODE = [
    *("\n", "\n\n", " ", "\t", "\r\n", "'", '"', "\\", "\\n", "1", "true", "None", "é😀", "$key"),
    *("<", "</", "<b>", "</parameter>x", "{", "}", "[", "]", "(", ")", ",", ":", "=", "```"),
    *("</invoke>x", "</tool_call>x", "</function>\n</tool_call>x", "<think>", "</think>"),
]
texts = st.lists(st.sampled_from(CODE), max_size=6).map("".join)
values = st.recursive(
    texts | st.none() | st.booleans() | st.sampled_from([0, -7, 2.5, 1e-7, 10**20]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text("a :", max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
TYPED = {
    "code": ({"type": "string"}, texts),
    "-n": ({"$ref": "#/$defs/count"}, st.integers(-99, 10**20)),
    "on": ({"type": "boolean"}, st.booleans()),
    "maybe": (
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        st.sampled_from([None, "1", "no"]),
    ),
    "kind": ({"enum": ["1", "true", 2]}, st.sampled_from(["1", "true", 2])),
    "list": ({"type": "array"}, st.lists(values, max_size=2)),
    "map": ({"type": "object"}, st.dictionaries(st.text("ab", max_size=1), values, max_size=2)),
}
PARAMETERS = {
    "properties": {key: schema for key, (schema, _) in TYPED.items()},
    "$defs": {"count": {"type": "integer"}},
}
TOOLS = [Function(name=name, parameters=PARAMETERS) for name in ("edit", "mcp:fs.edit-2")]
calls = st.lists(
    st.tuples(
        st.sampled_from([tool.name for tool in TOOLS]),
        st.fixed_dictionaries({}, optional={key: each for key, (_, each) in TYPED.items()}),
    ),
    min_size=1,
    max_size=3,
)


def form_of(name, tools=TOOLS, **fields):
    reasoning = reasoning_of(name)
    return ReplyForm(Thinking.MAY_OPEN, TOOL_FORMATS[name], tools, reasoning=reasoning, **fields)


def loaded(parsed):
    return [(name, json.loads(arguments)) for name, arguments in parsed]


def test_the_flag_offers_every_format():
    assert tuple(sorted(TOOL_CALL_PARSERS)) == tuple(sorted(TOOL_FORMATS))


@each_format
@seeded
@given(calls, st.sampled_from(["", "a <b>\n c"]), st.sampled_from(["", "Sure."]), st.randoms())
def test_any_call_cut_in_any_way_is_parsed_to_its_arguments(name, made, thought, said, rng):
    spelt = TOOL_FORMATS[name]
    made, said = made[: 1 if spelt.one_call else None], said * bool(spelt.opener)
    text = reply(name, made, thought, said)
    whole = parse(form_of(name), text)
    assert (*whole[:2], loaded(whole[2]), whole[3]) == (thought, said, made, True)
    assert parse(form_of(name), *text, "") == whole
    cuts = [0, *sorted(rng.choices(range(len(text)), k=5)), None]
    assert parse(form_of(name), *(text[a:b] for a, b in zip(cuts, cuts[1:], strict=False))) == whole  # noqa: RUF007


@pytest.mark.quick_cases(6)
@each_format
@seeded
@given(st.data(), st.booleans(), st.booleans())
def test_a_garbled_reply_is_parsed_alike_however_it_is_split(name, data, cut, must_call):
    text = reply(name, [("edit", {"code": "a", "list": [1, "b"]})] * 2, "hm", "so")
    pieces = re.findall(r"(?s)<[^<>]*>|\w+|.", text)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(pieces))] * 2)))
    noise = data.draw(st.lists(st.sampled_from(pieces), max_size=3))
    text, form = (
        "".join([*pieces[:start], *noise, *pieces[stop:]]),
        form_of(name, must_call=must_call),
    )
    assert parse(form, *text, "", cut=cut) == parse(form, text, cut=cut)


@each_format
def test_a_required_call_that_is_cut_anywhere_leaks_nothing_and_never_looks_whole(name):
    arguments = {"code": "a b", "-n": 12, "list": ["x"]}
    text = reply(name, [("edit", arguments)] * (2 - TOOL_FORMATS[name].one_call), "hm")
    form = form_of(name, must_call=True)
    for at in range(len(text)):
        whole = reasoning, content, parsed, _ = parse(form, text[:at], cut=True)
        assert parse(form, text[:at], "", cut=True) == whole
        assert (content, "hm".startswith(reasoning.strip())) == ("", True), text[:at]
        for _, written in parsed:
            assert json.dumps(arguments).startswith(written), text[:at]


@each_format
def test_a_string_streams_before_its_call_has_ended(name):
    text = reply(name, [("edit", {"code": "first half, SECOND"})])
    [(_, written)] = parse(form_of(name), text.partition("SECOND")[0], cut=True)[2]
    assert written == '{"code": "first half, '


def edit(**arguments):
    return [("edit", arguments)]


def qwen(body):
    return f"<tool_call>\n<function=edit>\n{body}</function>\n</tool_call>"


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
WIDE = str.maketrans("|~", "\uff5c\u2581")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_coder", qwen("<parameter=code>\n\n a\n\n</parameter>\n"), edit(code="\n a\n")),
        ("qwen3_coder", qwen("<parameter=code>\n</parameter>\n"), edit(code="")),
        ("qwen3_coder", qwen("<parameter=code>007</parameter>"), edit(code="007")),
        ("qwen3_coder", qwen("<parameter=code>\nunclosed\n"), edit(code="unclosed")),
        ("qwen3_coder", qwen("<parameter=code>\na\n") * 2 + "\n", edit(code="a") * 2),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="edit">\n<parameter name="code">a</invoke>\n'
            "</minimax:tool_call>",
            edit(code="a"),
        ),
        (
            "hermes",
            '<tool_call>{"name": "edit", "arguments": {\n"code": "\n\t\\d C:\\users \\u00e9\\\\"}}',
            edit(code="\n\t\\d C:\\users é\\"),
        ),
        (
            "hermes",
            '<tool_call>{"arguments": {"code": "\\d\n"}, "name": "edit"}',
            edit(code="\\d\n"),
        ),
        ("mistral_v11", '[TOOL_CALLS]edit[ARGS]{"code": "\\.\n"}', edit(code="\\.\n")),
        ("pythonic", r'[edit(code="\033[0m\0\1018")]', edit(code="\033[0m\0A8")),
        ("pythonic", r'[edit(code=r"a\",b\\", on=True)]', edit(code=r"a\",b\\", on=True)),
        ("qwen3_coder", qwen("<parameter=on>\nTrue\n</parameter>\n"), edit(on=True)),
        ("qwen3_coder", qwen("<parameter=maybe>\nNone\n</parameter>\n"), edit(maybe=None)),
        (
            "qwen3_coder",
            qwen("<parameter=list>\n['a', None]\n</parameter>"),
            edit(list=["a", None]),
        ),
        ("qwen3_coder", qwen("<parameter=-n>\nmany\n</parameter>\n"), edit(**{"-n": "many"})),
        ("qwen3_coder", qwen("<parameter=new>\n[1]\n</parameter>\n"), edit(new=[1])),
        ("qwen3_coder", qwen("").removeprefix("<tool_call>"), edit()),
        (
            "qwen3_coder",
            qwen("<parameter=code>\na\n<parameter=on>\nTRUE\n"),
            edit(code="a", on=True),
        ),
        ("qwen3_coder", qwen("<parameter=code>\n\n<parameter=x>\n"), edit(code="\n<parameter=x>")),
        (
            "qwen3_coder",
            qwen("<parameter=code>\na\n<parameter=on>\nb\n</parameter>\n<parameter=on>\nTRUE\n"),
            edit(code="a\n<parameter=on>\nb", on=True),
        ),
        (
            "qwen3_coder",
            qwen("<parameter=code>\na\n<parameter=on>\nTRUE\n")
            + qwen("<parameter=code>\nb\n</parameter>\n<parameter=on>\nFALSE\n"),
            edit(code="a", on=True) + edit(code="b", on=False),
        ),
        (
            "qwen3_coder",
            qwen("<parameter=code>\na\n<parameter=on>\nTRUE\n</parameter>\n").replace(
                "</function>\n", ""
            )
            + qwen("<parameter=code>\nb\n</parameter>\n<parameter=on>\nFALSE\n"),
            edit(code="a", on=True) + edit(code="b", on=False),
        ),
        (
            "qwen3_coder",
            qwen("<parameter=code>\na\n</parameter>\n").replace("</function>\n", "") * 2,
            edit(code="a") * 2,
        ),
        (
            "pythonic",
            r'[edit(code=r"\d\n", list=[.5, 1_000])]',
            edit(code=r"\d\n", list=[0.5, 1000]),
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>edit:0<|tool_call_argument_begin|>"
            "<|tool_call_end|><|tool_calls_section_end|>",
            edit(),
        ),
        ("harmony", "<|channel|>commentary to=edit json<|message|>{}", edit()),
        ("mimo", qwen("<parameter=code>\na\n</parameter>"), edit(code="\na\n")),
        (
            "glm47",
            "<tool_call>edit\n<arg_key>code</arg_key>\n<arg_value> 1\n</arg_value>\n</tool_call>",
            edit(code=" 1\n"),
        ),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="edit">\n<parameter name="on">false</parameter>\n'
            '</invoke>\n<invoke name="edit">\n</invoke>\n</minimax:tool_call>',
            edit(on=False) + edit(),
        ),
        (
            "deepseek_v32",
            '<|DSML|function_calls>\n<|DSML|invoke name="edit">\n<|DSML|parameter name="new" '
            'string="true">1</|DSML|parameter>\n<|DSML|parameter name="old" string="false">1'
            "</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls>".translate(WIDE),
            edit(new="1", old=1),
        ),
        (
            "deepseek_v3",
            "<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>edit\n```json\n"
            '{"on": true}\n```<|tool~call~end|><|tool~calls~end|>'.translate(WIDE),
            edit(on=True),
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.other:17 "
            "<|tool_call_argument_begin|> {} <|tool_call_end|> <|tool_calls_section_end|>",
            [("other", {})],
        ),
        ("mistral_v11", '[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"on": true}', edit(on=True)),
        (
            "gemma4",
            '<|tool_call>call:edit{code:<|"|>a\\n"<|"|>,map:{k:[null,1.5]}}<tool_call|>',
            edit(code='a\\n"', map={"k": [None, 1.5]}),
        ),
        (
            "pythonic",
            r"""[edit(code='it's \x41\'\d\U0001f600', list=(True, {'a': None},)), edit()]""",
            edit(code="it's A'\\d😀", list=[True, {"a": None}]) + edit(),
        ),
        (
            "pythonic",
            '<|python_start|>[edit(code="""a "b",\n""")]<|python_end|>',
            edit(code='a "b",\n'),
        ),
        ("harmony", " to=functions.edit<|channel|>commentary json<|message|>{}", edit()),
        ("harmony", "<|channel|>analysis to=functions.edit code<|message|>{}", edit()),
    ],
)
def test_calls_as_models_write_them(name, text, expected):
    reasoning, content, parsed, called = at_every_split(form_of(name), text)
    assert (reasoning, content, loaded(parsed), called) == ("", "", expected, True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("pythonic", "[1, 2] or [edit(a=1)]", ("", "[1, 2] or [edit(a=1)]", 0)),
        ("pythonic", "[max(a, b)]", ("", "[max(a, b)]", 0)),
        ("qwen3_coder", "Write <function=name> there", ("", "Write <function=name> there", 0)),
        ("qwen3_coder", f"<think>hm\n{qwen('')}", ("hm", "", 1)),
        ("qwen3_coder", "<think>a <tool_call> b</think>c", ("a <tool_call> b", "c", 0)),
        ("qwen3_coder", f"<think>hm\n{qwen('')}\n</think>\n", ("hm", "", 1)),
        ("qwen3_coder", f"<think>{qwen('')}? No.</think>c", (f"{qwen('')}? No.", "c", 0)),
        ("qwen3_coder", f"<think>{qwen('')}</think>\n{qwen('')}", (qwen(""), "", 1)),
        (
            "qwen3_coder",
            "<think>hm\n" + reply("qwen3_coder", edit(code="</think>x")),
            ("hm", "", 1),
        ),
        (
            "gemma4",
            reply("gemma4", edit(), "hm").replace("<channel|>", "", 1)
            + reply("gemma4", edit(), "m"),
            ("hmm", "", 2),
        ),
        ("glm47", "<tool_call>is a tag", ("", "<tool_call>is a tag", 0)),
        ("mistral_v11", "[THINK]hm[/THINK]so", ("hm", "so", 0)),
        ("gemma4", "<|channel>thought\nhm\n<channel|>so", ("hm", "so", 0)),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>final<|message|>to=functions.x",
            ("hm", "to=functions.x", 0),
        ),
        ("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", 0)),
        ("harmony", "<|channel|>commentary to=python code<|message|>f(1)", ("", "f(1)", 0)),
        (
            "harmony",
            "<|channel|>commentary<|message|>to=functions.edit soon.<|end|><|start|>assistant"
            "<|channel|>final<|message|> So",
            ("", "to=functions.edit soon. So", 0),
        ),
        ("harmony", f"{ANALYSIS * 2}<|channel|>final<|message|>so", ("hmhm", "so", 0)),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{}",
            ("hm", "Wait.", 1),
        ),
    ],
)
def test_what_is_reasoning_and_what_is_content(name, text, expected):
    reasoning, content, parsed, _ = at_every_split(form_of(name), text)
    assert (reasoning, content, len(parsed)) == expected


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47", "minimax_m2"])
def test_an_answer_may_mention_the_tags(name):
    opener, closer = TOOL_FORMATS[name].markers[:2]
    said = f"`<think>` and </think>, then {opener}, or {opener} {{x}} {closer} as in {opener}"
    assert at_every_split(form_of(name), f"<think>a <think> b</think>{said}") == (
        "a <think> b",
        said,
        [],
        False,
    )


@pytest.mark.parametrize(("name", "family"), [("qwen3_coder", "qwen3_5"), ("gemma4", "gemma4")])
def test_transformers_reads_what_we_spell(tiny_model, name, family):
    [template] = [each for kinds, each in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in kinds]
    arguments = {"code": "12", "on": True, "list": ["a b", 1]}
    theirs = Tokenizer(Checkpoint(tiny_model, {"model_type": "llama"})).loaded.parse_response(
        reply(name, edit(**arguments) * 2, "hm"),
        template,
        prefix="",
        tools=[{"type": "function", "function": TOOLS[0].model_dump()}],
    )
    assert [call["function"]["arguments"] for call in theirs["tool_calls"]] == [arguments] * 2
    assert theirs["reasoning_content"] == "hm"


@each_format
def test_a_reply_that_repeats_the_start_of_a_call_is_read_in_few_steps(name, monkeypatch):
    spelt, real, steps = TOOL_FORMATS[name], Scanner.ahead, itertools.count()
    monkeypatch.setattr(Scanner, "ahead", lambda *given: next(steps) is None or real(*given))
    for head in (spelt.before + spelt.head, *spelt.other_heads):
        for text in (head * 100, f"{head}edit" * 100):
            before = next(steps)
            parse(form_of(name), text)
            assert next(steps) - before < 60 * len(text), head


@pytest.mark.parametrize("pointer", ["#/properties/a/anyOf/0", "#/$defs/Page%5Bstr%5D"])
def test_any_pointer_to_a_string_keeps_its_digits_a_string(pointer):
    listed = {"a": {"anyOf": [{"type": "string"}]}, "b": {"$ref": pointer}}
    schema = {"properties": listed, "$defs": {"Page[str]": {"type": "string"}}}
    form = form_of("qwen3_coder", [Function(name="edit", parameters=schema)])
    assert loaded(parse(form, reply("qwen3_coder", edit(b="12")))[2]) == edit(b="12")


def test_a_value_that_python_cannot_compute_stays_text():
    value = "9" * 400 + "+1j"
    assert loaded(parse(form_of("pythonic"), f"[edit(on={value})]")[2]) == edit(on=value)


def test_reasoning_that_mentions_a_calls_tag_goes_on_streaming():
    text = "I use <tool_call> tags" + ", and so on" * 100
    assert ReplyParser(form_of("qwen3_coder")).push(f"<think>{text}", last=False).reasoning == text
