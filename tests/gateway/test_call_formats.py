"""Each format of tool calls: what it spells is parsed back, and what it enforces fits."""

import itertools
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.grammar_tokenizer import load_tokenizer
from kvrelay.text.matchers import new_matcher
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Function, StructuredOutputs
from kvrelay_gateway.settings import TOOL_CALL_PARSERS
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.calls.string_formats import STRING_FORMATS
from kvrelay_gateway.text.grammar import GrammarCompiler
from kvrelay_gateway.text.reply_form import REASONING_FORMATS, THINK, ReplyForm, Thinking
from kvrelay_gateway.text.scanner import Scanner
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.gateway.test_reply_parser import at_every_split, parse
from tests.support import models
from tests.support.call_formats import reasoning_of, reply, tokens_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
each_format = pytest.mark.parametrize("name", TOOL_FORMATS)

CODE = [
    *("\n", "\n\n", " ", "\t", "\r\n", "'", '"', "\\", "\\n", "1", "true", "None", "é😀", "$key"),
    *("<", "</", "<b>", "</parameter>x", "{", "}", "[", "]", "(", ")", ",", ":", "=", "```"),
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
        ("qwen3_coder", "<think>a <tool_call> b</think>c", ("a  b", "c", 0)),
        ("glm47", "<tool_call>is a tag", ("", "is a tag", 0)),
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


STRICT = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "allOf": [{"pattern": "^/[a-z]{1,3}$"}, {"pattern": "a"}]},
        "note": {"type": "string", "minLength": 1, "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "mode": {"enum": ["a", "1", 2, None]},
        "size": {"anyOf": [{"$ref": "#/$defs/size"}, {"type": "string", "maxLength": 2}]},
        "on": {"type": ["boolean", "null"]},
        "rows": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/row"}},
    },
    "required": ["path", "rows"],
    "additionalProperties": False,
    "$defs": {
        "size": {"type": "integer", "minimum": 5, "maximum": 9},
        "row": {
            "type": "object",
            "properties": {"k": {"type": "string", "maxLength": 2}, "c": {"const": [1, "x"]}},
            "required": ["k"],
            "additionalProperties": False,
        },
    },
}
FITS = {"path": "/ab", "note": " \n", "day": "2028-02-29", "mode": "1", "size": 7, "on": True}
FITS |= {"rows": [{"k": "é", "c": [1, "x"]}]}
MISFITS = [
    {"path": "ab"},
    {"path": "/b"},
    {"note": "long"},
    {"day": "2027-02-30"},
    {"mode": 3},
    {"other": 1},
]
MISFITS += [{"rows": [{}]}, {"rows": [{"k": 1}]}, {"size": 100}]


class Enforcer:
    """A model's tokens are the bytes and, if asked, a format's markers."""

    def __init__(self, folder, words):
        models.save_tokenizer(folder, words)
        checkpoint = Checkpoint(folder, {"model_type": "llama"})
        self.tokenizer = Tokenizer(checkpoint)
        self.size = self.tokenizer.backend.get_vocab_size()
        ids = {word: self.tokenizer.backend.token_to_id(word) for word in words}
        self.compiler = GrammarCompiler(self.tokenizer, ids)
        self.tokens = load_tokenizer(checkpoint, self.size)

    def matcher(self, form, structure=None):
        return new_matcher(self.tokens, self.compiler.compile(structure, form).source)

    def takes(self, matcher, text):
        matcher, ids = matcher.deep_copy(), self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    def sample(self, matcher, rng):
        matcher, ids = matcher.deep_copy(), []
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.7)):
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            ids.append(rng.choice(bits[: self.size].nonzero()[0].tolist()))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
            assert len(ids) < 5000
        return self.tokenizer.decode(ids)


@pytest.fixture(scope="module")
def enforcers(tmp_path_factory):
    words = sorted({word for name in TOOL_FORMATS for word in tokens_of(name)})
    return [Enforcer(tmp_path_factory.mktemp("tokens"), each) for each in (words, [])]


@each_format
def test_an_enforced_call_may_be_any_that_fits_and_no_other(enforcers, name):
    tools = [Function(name="edit", parameters=STRICT, strict=True), Function(name="edit_2")]
    count = 2 - TOOL_FORMATS[name].one_call
    for enforcer in enforcers:
        for must_call in (True, False):
            matcher = enforcer.matcher(form_of(name, tools, must_call=must_call))
            assert enforcer.takes(matcher, reply(name, edit(**FITS) * count, "hm"))
            assert enforcer.takes(matcher, reply(name, [("edit_2", {})]))
            assert enforcer.takes(matcher, reply(name, [], "hm", "No <call>")) != must_call
            assert not enforcer.takes(matcher, reply(name, [("other", {})]))
            for misfit in MISFITS:
                assert not enforcer.takes(matcher, reply(name, edit(**FITS | misfit))), misfit


@each_format
def test_whatever_the_grammar_allows_is_parsed_to_arguments_that_fit(enforcers, name):
    rng, tools = random.Random(name), [Function(name="edit", parameters=STRICT, strict=True)]
    form = replace(form_of(name, tools, must_call=True), thinking=Thinking.NEVER)
    for enforcer in enforcers:
        matcher = enforcer.matcher(form)
        for _ in range(12):
            _, content, parsed, called = parse(form, text := enforcer.sample(matcher, rng))
            assert (content, called) == ("", True), text
            for _, arguments in loaded(parsed):
                jsonschema.validate(arguments, STRICT, format_checker=FORMATS)


@each_format
def test_a_string_with_a_large_bound_is_guided_to_its_end(enforcers, name):
    parameters = {"properties": {"code": {"type": "string", "minLength": 1, "maxLength": 2000}}}
    tools = [Function(name="edit", parameters=parameters, strict=True)]
    matcher = enforcers[0].matcher(form_of(name, tools, must_call=True))
    taken = [enforcers[0].takes(matcher, reply(name, edit(code="a\n" * n))) for n in (0, 999, 1001)]
    assert taken == [False, True, False]
    for token in enforcers[0].tokenizer.encode(reply(name, edit(code="a <\n" * 20)), False):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


def test_no_call_can_hide_from_the_grammar_in_the_reasoning(enforcers):
    matcher = enforcers[1].matcher(form_of("glm47", must_call=True))
    hidden = reply("glm47", edit(unlisted=1))
    assert not enforcers[1].takes(matcher, reply("glm47", edit(), thought=hidden))


@each_format
def test_a_reply_that_repeats_the_start_of_a_call_is_read_in_few_steps(name, monkeypatch):
    spelt, real, steps = TOOL_FORMATS[name], Scanner.ahead, itertools.count()
    monkeypatch.setattr(Scanner, "ahead", lambda *given: next(steps) is None or real(*given))
    for head in (spelt.before + spelt.head, *spelt.other_heads):
        for text in (head * 100, f"{head}edit" * 100):
            before = next(steps)
            parse(form_of(name), text)
            assert next(steps) - before < 60 * len(text), head


@each_format
def test_beside_a_strict_tool_another_takes_any_arguments(enforcers, name):
    tools = [Function(name="strict", strict=True), *TOOLS]
    matcher = enforcers[0].matcher(form_of(name, tools))
    text = reply(name, edit(code="a\n <b>", n=1, map={"a": [None, "b"]}))
    assert enforcers[0].takes(matcher, text)


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_a_format_is_enforced_after_the_reasoning(enforcers, name):
    spelt = REASONING_FORMATS[name]
    form = ReplyForm(Thinking.MAY_OPEN, structured=True, reasoning=spelt)
    matcher = enforcers[0].matcher(form, StructuredOutputs(regex="a+"))
    for thought in ("", f"{spelt.opener}hm{spelt.closer}"):
        assert enforcers[0].takes(matcher, text := f"{thought}{spelt.before_answer}aa")
        assert at_every_split(form, text)[:2] == ("hm" * bool(thought), "aa")
        assert not enforcers[0].takes(matcher, f"{text}b")
    assert spelt is THINK or not enforcers[0].takes(matcher, "<think>hm</think>aa")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("b+", "abc", "ac"),
        ("^a|c$", "xc", "xa"),
        (r"^(a|b)\$", "a$x", "xa$"),
        ("[|^]$", "a|", "|a"),
    ],
)
def test_a_pattern_in_a_bare_string_is_searched_for(enforcers, pattern, good, bad):
    parameters = {"properties": {"p": {"type": "string", "pattern": pattern}}}
    form = form_of("mimo", [Function(name="edit", parameters=parameters, strict=True)])
    matcher = enforcers[0].matcher(form)
    taken = [enforcers[0].takes(matcher, reply("mimo", edit(p=text))) for text in (good, bad)]
    assert taken == [True, False]


@pytest.mark.parametrize("kind", sorted(STRING_FORMATS.keys() & FORMATS.checkers.keys()))
@seeded
@given(st.data())
def test_the_regex_of_a_string_format_takes_only_valid_strings(kind, data):
    text = data.draw(st.from_regex(STRING_FORMATS[kind], fullmatch=True))
    assert len(text) > 253 or FORMATS.conforms(text, kind)


@pytest.mark.parametrize(
    ("schema", "what"),
    [
        ({"format": "ipv6"}, "a string of the format 'ipv6'"),
        ({"allOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "subschemas .* own multipleOf"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_only_in_a_strict_tool(enforcers, schema, what):
    parameters = {"properties": {"p": schema}}
    tool = Function(name="edit", parameters=parameters)
    enforcers[0].matcher(form_of("mimo", [tool], must_call=True))
    with pytest.raises(ApiError, match=f"function 'edit'.*cannot hold {what}"):
        enforcers[0].matcher(form_of("mimo", [tool.model_copy(update={"strict": True})]))
