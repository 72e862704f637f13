import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvrelay_gateway.api.answer import Delta
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.api.http.responses.writer import ResponsesWriter
from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.reply_form import ReplyForm, Thinking
from kvrelay_gateway.text.reply_parser import ReplyParser

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
TOOLS = [Function(name="f"), Function(name="g")]
HERMES, MISTRAL, LLAMA = (
    ReplyForm(Thinking.MAY_OPEN, TOOL_FORMATS[name], TOOLS)
    for name in ("hermes", "mistral", "llama3_json")
)
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *('{"name": "f", ', '"arguments": ', '"parameters": {', '"name"', '"g"', "<tool", "</"),
    *'{}[]:,;"\\ \na1é',
]
values = st.recursive(
    st.none() | st.integers(-9, 9) | st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"}', max_size=2), inner),
    max_leaves=5,
)


def parse(form, *pieces, cut=False):
    parser, reasoning, content, calls = ReplyParser(form), "", "", []
    for number, piece in enumerate(pieces, 1):
        last = number == len(pieces)
        new = parser.push(piece, last=last, cut=last and cut)
        reasoning, content = reasoning + new.reasoning, content + new.content
        for call in new.calls:
            assert call.arguments, "a blank piece"
            assert bool(call.id) == (call.index == len(calls))
            calls += [[call.name, ""]] if call.id else []
            calls[call.index][1] += call.arguments
    return reasoning, content, [tuple(call) for call in calls], parser.called


def at_every_split(form, text, cut=False):
    whole = parse(form, text, cut=cut)
    assert parse(form, *text, "", cut=cut) == whole
    for at in range(len(text) + 1):
        assert parse(form, text[:at], text[at:], cut=cut) == whole
    return whole


@seeded
@given(
    st.sampled_from([HERMES, MISTRAL, LLAMA]),
    st.sampled_from(Thinking),
    st.tuples(*[st.booleans()] * 5),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
)
def test_streamed_equals_unstreamed_at_every_split_of_any_text(form, thinking, flags, text):
    names = ("must_call", "one_call", "structured", "may_think_unprompted")
    options = dict(zip(names, flags[1:], strict=True))
    at_every_split(replace(form, thinking=thinking, **options), text, cut=flags[0])


@settings(seeded, max_examples=60)
@given(
    st.sampled_from([HERMES, MISTRAL, LLAMA]),
    st.sampled_from(["", "a <b> \n c"]),
    st.lists(
        st.tuples(
            st.sampled_from("fg"), st.dictionaries(st.text("ab", max_size=1), values, max_size=2)
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_what_a_format_spells_is_parsed_back(form, thought, calls):
    opening = f"<think>\n{thought}\n</think>\n\n" if thought else ""
    reasoning, content, parsed, called = at_every_split(
        form, opening + form.tool_format.spell(calls)
    )
    assert (reasoning, content, called) == (thought, "", True)
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == calls


@seeded
@given(st.sampled_from([HERMES, MISTRAL, LLAMA]), st.text('ab <>[{}":,\n'))
def test_text_without_markers_is_content_unchanged(form, text):
    assert parse(form, *text, "") == ("", text, [], False)


@seeded
@given(
    st.sampled_from([HERMES, MISTRAL, LLAMA]),
    st.lists(st.sampled_from([*FRAGMENTS, "1}}x", "1}}; "]), max_size=6),
    st.integers(0, 3),
)
@example(LLAMA, ["1}}x"], 0)
def test_a_response_holds_what_was_parsed_however_it_arrived(form, pieces, again):
    opening = form.tool_format.spell([("f", {"a": 0})]).partition("0")[0]
    pieces = [opening, *pieces[:again], opening * bool(again), *pieces[again:]]
    answer = SimpleNamespace(id="", prompt_tokens=0, completion_tokens=0, reasoning_tokens=0)
    answer.timing, answer.cached_tokens, answer.numerics_changed = None, 0, False
    answer.system_fingerprint = answer.weight_version = ""
    _, echo = read_responses({"input": "", "stream": True, "store": False})
    parser, writer = ReplyParser(form), ResponsesWriter(None, answer, "", echo)
    for number, piece in enumerate(pieces, 1):
        new = parser.push(piece, last=number == len(pieces))
        writer.events([Delta(0, None, new.content, 0, None, new.reasoning, new.calls)])
    items = json.loads(writer.last_events(None).rpartition(b"\ndata: ")[2])["response"]["output"]
    content = "".join(item["content"][0]["text"] for item in items if "content" in item)
    calls = [(item["name"], item["arguments"]) for item in items if "name" in item]
    assert (content, calls) == parse(form, *pieces)[1:3]


F = [("f", '{"a": 1}')]
CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, f"Sure.\n<tool_call>{CALL}</tool_call>\nDone", ("", "Sure.\nDone", F, True)),
        (HERMES, f"<tool_call>{CALL}\n</tool_c", ("", "", F, True)),
        (HERMES, f"<tool_call>{CALL}", ("", "", F, True)),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")], True)),
        (
            HERMES,
            '<tool_call>{"arguments": {"a":1}, "name": "f"}',
            ("", "", [("f", '{"a":1}')], True),
        ),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}', ("", "", [("f", "{}")], True)),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')], False)),
        (HERMES, 'Hm <tool_call>{"name": "', ("", "Hm", [], False)),
        (
            HERMES,
            "<tool_call>{oops} x</tool_call>",
            ("", "<tool_call>{oops} x</tool_call>", [], False),
        ),
        (HERMES, "<think>a<tool_call>b", ("a<tool_call>b", "", [], False)),
        (HERMES, "a</think>b", ("", "a</think>b", [], False)),
        (HERMES, f"<tool_call>{CALL}</tool_call>a</tool_call>", ("", "a", F, True)),
        (
            replace(LLAMA, structured=True),
            '{"name": "<|python_tag|>", "age": 3}',
            ("", '{"name": "<|python_tag|>", "age": 3}', [], False),
        ),
        (LLAMA, "<|python_tag|>print(1)", ("", "print(1)", [], False)),
        (LLAMA, '{"name": "a\n\\d", "age": 3}', ("", '{"name": "a\n\\d", "age": 3}', [], False)),
        (replace(HERMES, thinking=Thinking.OPEN), "a\n</think>\nb\n", ("a", "b\n", [], False)),
        (replace(HERMES, structured=True), '"<tool_call>"', ("", '"<tool_call>"', [], False)),
        (replace(HERMES, one_call=True), f"<tool_call>{CALL}" * 2, ("", "", F, True)),
        (replace(HERMES, must_call=True), f"<tool_call>{CALL}" * 2, ("", "", F * 2, True)),
        (replace(HERMES, must_call=True), (f"<tool_call>{CALL}" * 2)[:-3], ("", "", F, True)),
        (MISTRAL, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "x"}}, {CALL}]', ("", "", F * 2, True)),
        (LLAMA, f"<|python_tag|>{CALL}; {CALL}", ("", "", F * 2, True)),
        (LLAMA, '{"name": "Bo", "age": 3}', ("", '{"name": "Bo", "age": 3}', [], False)),
        (LLAMA, '{"name": "Bo"}', ("", '{"name": "Bo"}', [], False)),
    ],
)
def test_replies_worked_out_by_hand(form, text, expected):
    assert at_every_split(form, text) == expected


@pytest.mark.parametrize("form", [HERMES, MISTRAL, LLAMA])
@pytest.mark.parametrize("thought", ["", "<think>\nab\n</think>\n\n"])
def test_a_required_call_cut_anywhere_leaves_no_marker(form, thought):
    call = form.tool_format.spell([("f", {"a": 1})] * 2)
    text = thought + ("" if form.tool_format.before else "<|python_tag|>") + call
    for at in range(len(text)):
        reasoning, content, _, _ = parse(replace(form, must_call=True), *text[:at], "", cut=True)
        assert content == ""
        assert "ab".startswith(reasoning) or reasoning == "ab\n"


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content"),
    [
        (HERMES, "<thi", "", ""),
        (HERMES, "<think>a\n</th", "a", ""),
        (HERMES, "Sure.\n<tool_ca", "", "Sure."),
        (HERMES, "Sure.\n<tool_call>\n", "", "Sure."),
        (MISTRAL, f"[TOOL_CALLS][{CALL}][TOOL", "", ""),
        (HERMES, "if a <", "", "if a <"),
        (HERMES, "use a <tool", "", "use a <tool"),
        (MISTRAL, "x = [", "", "x = ["),
        (replace(HERMES, structured=True), '"<tool_cal', "", '"<tool_cal'),
        (ReplyForm(may_think_unprompted=True), "<th", "", "<th"),
    ],
)
def test_a_cut_marker_is_dropped_and_ordinary_text_is_kept(form, text, reasoning, content):
    assert at_every_split(form, text, cut=True)[:2] == (reasoning, content)


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_unprompted_thinking_counts_only_where_it_opens_the_reply(tools):
    form = ReplyForm(tools=tools, may_think_unprompted=True)
    assert at_every_split(form, "\n<think>\na\n</think>\n\nb")[:2] == ("a", "b")
    for text in (" \n a <think>b</think> c ", "</think>", "<thin k", " "):
        assert at_every_split(form, text)[:2] == ("", text)


def test_a_reply_that_does_not_think_streams_as_it_is_written():
    parser, pieces = ReplyParser(ReplyForm(may_think_unprompted=True)), ["a", " ", "<", "think>\n"]
    assert [parser.push(piece, last=False).content for piece in pieces] == pieces
