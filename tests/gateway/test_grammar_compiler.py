"""Which texts the compiled grammars take, against other implementations of the same formats."""

import itertools
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer

from kvrelay.engine.grammars import _Guide
from kvrelay.loader.checkpoint import Checkpoint, open_checkpoint
from kvrelay.runtime.threads import deep_threads
from kvrelay.scheduler.request import SamplingParams
from kvrelay.text.grammar_tokenizer import load_tokenizer
from kvrelay.text.matchers import new_matcher
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Function, StructuredOutputs
from kvrelay_gateway.text import lark
from kvrelay_gateway.text.grammar import GrammarCompiler
from kvrelay_gateway.text.regexes import from_ecmascript
from kvrelay_gateway.text.reply_form import ReplyForm
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.gateway.test_chat_templates import DEFAULT_MODEL

BYTES = LLTokenizer("byte")
BIG = 1234567890123456789
QUICK = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def compiled(tiny_model):
    """Gives a function that says whether a format takes a text."""
    compiler = GrammarCompiler(Tokenizer(Checkpoint(tiny_model, {"model_type": "llama"})), {})

    def compile_(form=None, **structure):
        format_ = StructuredOutputs(**structure) if structure else None
        source = threads.submit(compiler.compile, format_, form or ReplyForm()).result().source
        unused = threads.submit(new_matcher, BYTES, source).result()

        def takes(text):
            matcher = unused.deep_copy()
            return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

        return takes

    with deep_threads(1, "test") as threads:
        yield compile_


def written(value):
    return json.dumps(value, ensure_ascii=False)


NUMBERS = st.sampled_from([BIG, BIG + 1, -BIG, 2**64 - 1, -(2**63), 7, 0.9999999999999999])
VALUES = st.recursive(
    NUMBERS | st.sampled_from([None, "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({}, optional={"a": inner}),
    max_leaves=3,
)


def _containers(inner):
    types = st.sampled_from(["object", "array", ["integer", "array", "object"]])
    return st.fixed_dictionaries(
        {},
        optional={
            "type": types,
            "properties": st.fixed_dictionaries({"a": inner}),
            "required": st.just(["a"]),
            "prefixItems": st.lists(inner, min_size=1, max_size=2),
            "items": inner | st.just(False),
            "minItems": st.integers(0, 2),
            "maxItems": st.integers(0, 2),
        },
    ) | st.builds(
        lambda keyword, branches: {keyword: branches},
        st.sampled_from(["anyOf", "allOf"]),
        st.lists(inner, min_size=1, max_size=2),
    )


LISTED = st.lists(VALUES, min_size=1, max_size=3)
SCHEMAS = st.recursive(
    LISTED.map(lambda values: {"enum": [BIG, *values]}) | st.just({"$ref": "#/$defs/id"}),
    _containers,
    max_leaves=4,
)


@QUICK
@given(schema=SCHEMAS, values=st.lists(VALUES, min_size=10, max_size=10))
def test_a_schema_with_large_numbers_takes_just_its_values(compiled, schema, values):
    schema = schema | {"$defs": {"id": {"enum": [BIG + 1, None, [BIG]]}}}
    validator = jsonschema.Draft202012Validator(schema)
    values = [*values, BIG, [BIG], {"a": BIG}, [BIG, BIG + 1]]
    try:
        takes = compiled(json=schema)
    except ApiError as error:
        assert "their own anyOf" in str(error) or not any(map(validator.is_valid, values))  # noqa: PT017
        return
    assert [takes(written(v)) for v in values] == [validator.is_valid(v) for v in values]


@QUICK
@given(
    least=st.integers(2**53, 2**63 - 1),
    span=st.integers(0, 2**62) | st.integers(0, 300),
    sign=st.sampled_from([1, -1]),
    offset=st.integers(0, 2**62),
)
def test_huge_bounds_are_exact(compiled, least, span, sign, offset):
    low, high = sorted([sign * least, sign * min(least + span, 2**63)])
    takes = compiled(json={"type": "integer", "minimum": low, "maximum": high})
    for number in (low - 1, low, high, high + 1, low + offset, low + offset % (span + 1)):
        assert takes(str(number)) == (low <= number <= high)


def test_a_large_number_in_a_recursive_schema_among_other_properties(compiled):
    properties = {"name": {"type": "string"}, "id": {"const": BIG}, "next": {"$ref": "#"}}
    takes = compiled(json={"type": "object", "properties": properties, "required": ["id"]})
    assert takes(written({"name": "n", "id": BIG, "next": {"id": BIG, "more": [1]}}))
    assert not takes(written({"id": BIG, "next": {"id": BIG + 1}}))
    assert not takes(f'{{"id": {BIG}, "id": 1}}')


def test_a_bound_with_many_digits_is_narrowed_and_never_widened(compiled):
    takes = compiled(json={"type": "number", "minimum": 0, "maximum": 0.9999999999999999})
    assert (takes("0.5"), takes("1")) == (True, False)
    takes = compiled(json={"type": "number", "minimum": 5e-324})  # Java's Double.MIN_VALUE.
    assert (takes("0.5"), takes("0")) == (True, False)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^[\]]$", "a", "["),
        (r"^[[a]+$", "[a", "]"),
        (r"^[a&&b~~]+$", "a&~b", "c"),
        (r"^[\w-.]+$", "a-.", ","),
        (r"^[+--]$", ",", "."),
        (r"^[^]$", "\n", "ab"),
        (r"^a[]?$", "a", "a]"),
        (r"^[^]]$", "a", "]"),
        (r"^[\b]\cJ\0$", "\b\n\0", "b"),
        (r"^\uD83E\uDD8A$", "🦊", "a"),
        (r"^\<a\>\/\é$", "<a>/é", "a"),
        (r"^{a}{2}x{,1}$", "{a}}x{,1}", "{a}"),
        (r"^(?<$year>\d+?)$", "12", "٣"),
        (r"^.$", "é", "\r"),
        (r"^[\s\S]$", "\x85", ""),
        (r"^\S[^\s]\s$", "ab\xa0", "a \t"),
        (r"(?i)^[[:alpha:]]\p{Greek}\z", "Aλ", "1λ"),
    ],
)
def test_a_pattern_means_what_it_does_in_ecmascript(compiled, pattern, good, bad):
    takes = compiled(json={"type": "string", "pattern": pattern})
    assert (takes(written(good)), takes(written(bad))) == (True, False)
    keyed = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    takes = compiled(json={"type": "object", **keyed})
    assert (takes(written({good: 1})), takes(written({bad: 1}))) == (True, False)


def test_a_regex_is_rusts_or_else_ecmascripts(compiled):
    assert not compiled(regex="[a-c&&[^b]]")("b")
    assert compiled(regex=r"^[^[\]]$")("b")


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a b%25~1", "$defs": {"a b%/": {"const": 1}}},
        {"$ref": "#/$defs/Gr%C3%B6%C3%9Fe", "$defs": {"Größe": {"const": 1}}},
        {"$ref": "#/components/Page[int]", "components": {"Page[int]": {"const": 1}}},
        {"$ref": "#one", "$defs": {"a": {"$anchor": "one", "const": 1}}},
        {"$id": "https://a.test/x", "$ref": "y", "$defs": {"a": {"$id": "y", "const": 1}}},
        {"$id": "dir/x.json", "$ref": "#/$defs/a", "$defs": {"a": {"const": 1}}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"const": 1}, "broken": {"properties": 3}}},
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "allOf": [{"$ref": "#one"}],
            "definitions": {"a": {"$id": "#one", "const": 1}},
        },
    ],
)
def test_each_kind_of_reference(compiled, schema):
    takes = compiled(json=schema)
    assert (takes("1"), takes("2")) == (True, False)


@pytest.mark.parametrize(
    ("hard", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, "aa", "aaa"),
        ({"type": "string", "pattern": r"^\b(?<!x)a+\b$"}, "aa", "b"),
        ({"type": "integer", "not": {"const": 1}, "required": True}, 2, "a"),
        ({"type": "object", "properties": {"a": {}}, "minProperties": 1}, {"a": 1}, 1),
        ({"type": "str", "enum": ["a"]}, "a", "b"),
        ({"type": "array", "items": {"$ref": "#/gone"}}, [1], 1),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, {"ab": 1}, 1),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"type": "object", "propertyNames": {"$ref": "#/$defs/name"}}, {"x": 1}, {"y": 1}),
        ({"type": "number", "enum": [1e300, 2]}, 1e300, "a"),
    ],
)
def test_what_is_left_of_a_tool_that_is_not_strict(compiled, hard, good, bad):
    parameters = {"properties": {"p": hard}, "$defs": {"name": {"enum": ["x"]}}}

    def form(strict):
        tool = Function(name="f", parameters=parameters, strict=strict)
        return ReplyForm(tools=[tool], must_call=True)

    takes, spell = compiled(form(False)), ReplyForm().tool_format.spell
    assert [takes(spell([("f", {"p": value})])) for value in (good, bad)] == [True, False]
    with pytest.raises(ApiError, match=r"function 'f', which .* the property 'p"):
        compiled(form(True))


def test_a_pattern_that_is_too_long_is_left_out_of_a_tool_that_is_not_strict(compiled):
    long = "a" * 4097
    keyed = {"type": "object", "patternProperties": {long: {}}, "additionalProperties": False}
    properties = {"p": {"type": "string", "pattern": long, "maxLength": 1}, "q": keyed}
    tool = Function(name="f", parameters={"properties": properties})
    takes, spell = compiled(ReplyForm(tools=[tool], must_call=True)), ReplyForm().tool_format.spell
    assert takes(spell([("f", {"p": "b", "q": {long: 1}})]))
    assert not takes(spell([("f", {"p": "bb"})]))


def test_a_pattern_that_counts_words_is_guided_to_its_end():
    """It takes a real vocabulary to use up the lexer's fuel."""
    tokenizer = load_tokenizer(open_checkpoint(DEFAULT_MODEL), 49152)
    schema = {
        "type": "string",
        "pattern": from_ecmascript(r"^(?:\S+\s*){10,200}$"),
        "maxLength": 2000,
    }
    matcher = new_matcher(tokenizer, f"start: %json {written(schema)}")
    for token in tokenizer.tokenize_str(written("hello there you are " * 10)):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()


@pytest.mark.parametrize("count", [1500, pytest.param(5000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("last", [{"type": "null"}, {"const": BIG}], ids=["plain", "exact"])
def test_the_widest_objects(compiled, count, last):
    properties = {f"p{n}": {"type": "null"} for n in range(count - 1)} | {"last": last}
    takes = compiled(json={"type": "array", "items": {"properties": properties}})
    assert takes(written([{"p0": None, "p900": None, "last": last.get("const")}]))


def test_a_max_length_that_stands_for_no_limit(compiled):
    assert compiled(json={"type": "string", "maxLength": 2**53 - 1})('"abc"')


def test_a_long_string_with_a_max_length_is_guided_to_its_end():
    length, quote = 40_000, ord('"')
    grammar = f"start: %json {written({'type': 'string', 'maxLength': length})}"
    guide = _Guide(BYTES, 256, SamplingParams(length, grammar=grammar))
    for token in b'"' + b"a" * length:
        count, [mask] = guide.masks({0: ([token], ())})[0]
    assert (count, int.from_bytes(mask, "little")) == (length + 1, 1 << quote)


def test_a_union_of_models_that_a_property_tells_apart(compiled):
    def pet(kind):
        return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}

    union = {"oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]}
    takes = compiled(json=union | {"$defs": {"Cat": pet("cat"), "Dog": pet("dog")}})
    assert (takes('{"kind": "dog"}'), takes('{"kind": "eel"}')) == (True, False)


def test_optional_properties_that_alternatives_multiply(compiled):
    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(300)}}
    either = wide | {"anyOf": [{"required": [f"p{n}"]} for n in range(290, 300)]}
    assert compiled(json={"type": "array", "items": either})('[{"p1": null, "p299": null}]')


EXPRESSIONS = st.recursive(
    st.sampled_from([('"a"', "a"), ('"ab"', "ab"), ("[ab]", "[ab]"), ("[^a]", "[^a]"), ('""', "")]),
    lambda inner: st.builds(
        lambda a, b, mark, count: (
            f"({a[0]} {mark} {b[0]}){count}",
            f"(?:{a[1]}{mark}{b[1]}){count}",
        ),
        inner,
        inner,
        st.sampled_from(["", "|"]),
        st.sampled_from(["", "*", "+", "?", "{2}", "{0}", "{1,2}", "{2,}"]),
    ),
    max_leaves=5,
)
SHORT_TEXTS = ["".join(t) for length in range(5) for t in itertools.product("ab", repeat=length)]


@QUICK
@given(expression=EXPRESSIONS, recursive=st.booleans())
def test_gbnf_takes_what_the_same_regex_does(compiled, expression, recursive):
    gbnf, regex = expression
    takes = compiled(grammar=f"root ::= {gbnf}" + ' | "(" root ")"' * recursive)
    assert list(filter(takes, SHORT_TEXTS)) == [t for t in SHORT_TEXTS if re.fullmatch(regex, t)]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', "(cats)", "(cat)"),
        (r'root ::= "\u00e9\x41\t" [\]/\-^] .', "éA\t-\n", "éA\ta\n"),
        (
            '# start: no\nroot ::= a-b a_b start\na-b ::= "1"\na_b ::= "2"\nstart ::= "#"',
            "12#",
            "1",
        ),
        ('root ::= "<s>" "<[257]>"', "<s><[257]>", "<s>"),
        ('root ::= item ("," root)?\nitem ::= "a" item | ""', "a" * 9000 + ",a" * 9000, "b"),
        ("sum: sum '+' N | N\nN.2: /\\d/~1..2", "1+22", "1+222"),
        ('start: "a"i -> one\n  // Or.\n\n  | "b" start\n%ignore " "', "b A", "b"),
        ('%llguidance {}\nstart: "=" %json {"enum": [1234567890123456789]}', f"={BIG}", "=1"),
    ],
    ids=range(8),
)
def test_grammars_as_people_write_them(compiled, grammar, good, bad):
    takes = compiled(grammar=grammar)
    assert (takes(good), takes(bad)) == (True, False)


def test_the_deepest_grammar_admitted_overflows_no_stack(compiled):
    rules = [f"r{n}:(r{n + 1})" for n in range(1999)]
    assert compiled(grammar="\n".join([*rules, 'r1999: "a"']))("a")


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("start: <[257]>", "cannot name a token"),
        ("start: <|turn|>", "cannot name a token"),
        ("root ::= <[257]>", "cannot name a token"),
        ('start: ~"a"', "line 1 has an unexpected '~"),
        (r"start: /(?-u:\xFF)/", "cannot be enforced"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "unexpected '%llguidance"),
        ('start: "a"\n}\nother: %lark {', "line 2 has an unexpected '}"),
        ("start: @other", "unexpected '@other'"),
        ("start: rule_0", "rule_0"),
        ("start: A\n%import other.A", "other.A"),
        ('start: %json {"$ref": "other.json"}', "names no part of the schema"),
        ('start: a\na[stop="a"]: /.*/', "line 2 has an unexpected"),
        (r"start: /\u{\d}/", "cannot be enforced"),
        ("root ::= root", "the rule 'root' leads back to itself"),
        ('start: "a" | more\nmore: ("b" more)+', "the rule 'more' leads back to itself"),
        ("root ::= other", "no rule called 'other'"),
        ('root ::= ("a"', "line 1 has an unexpected '("),
        ("", "it has no rule"),
        ("root ::= " + "(" * 99, "depth of 21, above the limit of 20"),
        ("#" * 65537, "length of 65537, above the limit of 65536"),
        ("\n".join(f'r{n}: "a"' for n in range(2002)), "above the limit of 2000"),
        (f"start: /{'a' * 4097}/", "regex of length 4097"),
        ("root ::= " + "." * 10_000, "symbols numbering 10001, above the limit of 10000"),
        ("start: A\nA: " + "B " * 99 + "\nB: " + '"b"? ' * 99, "terminal of size 19701"),
    ],
    ids=range(24),
)
def test_a_grammar_that_is_broken_or_reaches_outside_itself_is_refused(compiled, grammar, words):
    with pytest.raises(ApiError, match=re.escape(words)):
        compiled(grammar=grammar)


def test_a_required_property_that_is_not_listed_cannot_nest_without_end(compiled):
    endless = {"type": "object", "required": ["a"], "additionalProperties": {"$ref": "#"}}
    with pytest.raises(ApiError, match="leads back to itself"):
        compiled(json=endless)
    assert compiled(json=endless | {"patternProperties": {"^a$": {"const": 1}}})('{"a": 1}')


# Strings that match all of these take llguidance gigabytes to find, within one step of its own.
TANGLED = ["|".join(f"[^{a}]{b}{a}" for a in "abcdefghij") for b in "klmnopqr"]


@pytest.mark.parametrize(
    "structure",
    [
        {"json": {"type": "string", "allOf": [{"pattern": each} for each in TANGLED]}},
        {"grammar": "start: A\nA: " + " & ".join(f"/.*({each}).*/" for each in TANGLED)},
    ],
    ids=["schema", "lark"],
)
def test_patterns_that_explode_when_combined_cannot_harm_the_gateway(
    compiled, monkeypatch, structure
):
    monkeypatch.setattr(lark, "SECONDS", 0.2)
    with pytest.raises(ApiError, match=r"takes more than the limit of 0.2 s or 512 MiB"):
        compiled(**structure)
    assert compiled(regex="a")("a")
