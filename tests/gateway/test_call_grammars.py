"""Each format of tool calls: its grammar takes the calls that fit a schema, and no others."""

import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.grammar_tokenizer import load_tokenizer
from kvrelay.text.matchers import new_matcher
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Function, StructuredOutputs
from kvrelay_gateway.text import json_rules
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.calls.rules import arguments_rule
from kvrelay_gateway.text.calls.string_formats import STRING_FORMATS
from kvrelay_gateway.text.grammar import GrammarCompiler
from kvrelay_gateway.text.marker_rules import MarkerRules
from kvrelay_gateway.text.reasoning_formats import REASONING_FORMATS, THINK
from kvrelay_gateway.text.reply_form import ReplyForm, Thinking
from kvrelay_gateway.text.schemas import enforceable
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.gateway.test_call_formats import TOOLS, each_format, edit, form_of, loaded, seeded
from tests.gateway.test_reply_parser import at_every_split, parse
from tests.support import models
from tests.support.call_formats import reply, tokens_of

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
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


@pytest.mark.quick_cases(2)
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
@pytest.mark.parametrize("bound", [{}, {"maxLength": 2000}])
def test_an_enforced_string_may_spell_the_end_of_its_call(enforcers, name, bound):
    listed = {"code": {"type": "string"} | bound, "on": {"type": "boolean"}}
    parameters = {"properties": listed, "required": ["code", "on"]}
    form = form_of(name, [Function(name="edit", parameters=parameters, strict=True)])
    spelt, enforcer = TOOL_FORMATS[name], enforcers[1]
    ends = spelt.tail.replace("\n", " ") + spelt.between + spelt.head
    made = edit(code=f"<parameter=on>\n{ends}\n<parameter=on>\n{spelt.tail}", on=True)
    assert enforcer.takes(enforcer.matcher(form), reply(name, made))
    assert loaded(parse(form, reply(name, made))[2]) == made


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


@pytest.mark.parametrize("key", [" a", "a\n", "a>b"])
def test_a_strict_tool_is_refused_if_a_tag_would_change_an_arguments_name(enforcers, key):
    tool = Function(name="edit", parameters={"properties": {key: {}}}, strict=True)
    with pytest.raises(ApiError, match="cannot hold an argument named"):
        enforcers[0].matcher(form_of("mimo", [tool]))


def test_an_arguments_alternatives_are_not_compared_pair_by_pair():
    comparisons = []

    class Counting(dict):
        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    schema = enforceable({"type": "object"})
    schema["properties"] = {"a": {"anyOf": [{"anyOf": [Counting(const=n)]} for n in range(100)]}}
    arguments_rule(schema, TOOL_FORMATS["mimo"], MarkerRules({}, ()))
    assert len(comparisons) < 2000


def test_a_definition_is_not_read_for_each_argument_without_limit(enforcers, monkeypatch):
    monkeypatch.setattr(json_rules, "_MOST_BYTES_READ", 100_000)
    listed = {f"p{n}": {"$ref": "#/$defs/a"} for n in range(200)}
    schema = {"properties": listed, "$defs": {"a": {"anyOf": [{"const": n} for n in range(100)]}}}
    with pytest.raises(ApiError, match="so many combinations"):
        enforcers[0].matcher(form_of("mimo", [Function(name="f", parameters=schema, strict=True)]))
