"""Chats into tokens, with transformers as the oracle."""

import codecs
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE
from transformers import AutoTokenizer

from kvrelay.loader.checkpoint import Checkpoint, open_checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Chat
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.markers import Markers
from kvrelay_gateway.text.reply_form import Thinking
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models, templates
from tests.support.call_formats import template_of

HELLO = [{"role": "user", "content": "hi"}]
CALL = {"id": "call_from_elsewhere", "function": {"name": "add", "arguments": '{"a":1}'}}
CALLED = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "two", "tool_call_id": CALL["id"]},
]


def refusing(condition):
    refusal = "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"
    return "{% for m in messages %}" + refusal + "{% endfor %}"


@pytest.fixture(scope="module")
def real():
    checkpoint = open_checkpoint(DEFAULT_MODEL)
    ours = ChatTemplate(Tokenizer(checkpoint), GatewaySettings())
    return ours, AutoTokenizer.from_pretrained(checkpoint.folder)


@pytest.fixture
def load(tmp_path):
    def load(template=models.TEMPLATE, words=(), **flags):
        models.save_tokenizer(tmp_path, words, template)
        tokenizer = Tokenizer(Checkpoint(tmp_path, {"model_type": "llama"}))
        chat_template = ChatTemplate(tokenizer, GatewaySettings(**flags))

        def encode(messages=HELLO, **fields):
            ids, form, _ = chat_template.encode(Chat(messages=messages, **fields))
            return list(ids), tokenizer.decode(ids), form

        return encode

    return load


@pytest.mark.parametrize(
    "options", [{}, {"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_chats_are_tokenized_as_transformers_does(real, options):
    ours, theirs = real
    messages = [{"role": "system", "content": "Be brief.\n"}, {"role": "user", "content": " é 😀 "}]
    spelt_out = {"add_generation_prompt": not options} | options
    expected = theirs.apply_chat_template(messages, **spelt_out)["input_ids"]
    assert list(ours.encode(Chat(messages=messages, **options))[0]) == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "\n", "1", " x"])))
def test_chat_markers_in_a_message_stay_text(real, pieces):
    (ours, theirs), sly = real, "".join(pieces)
    plain, ids = (
        ours.encode(Chat(messages=[{"role": "user", "content": c}]))[0] for c in ("§", sly)
    )
    assert [t for t in ids if t in ours.turn_ids] == [t for t in plain if t in ours.turn_ids]
    assert theirs.decode(ids) == theirs.decode(plain).replace("§", sly)


def test_markers_stay_text_wherever_a_caller_can_write(load):
    encode = load(templates.HERMES + "{{ extra }}", ["<tool_call>", "</tool_call>"])

    def markers_with(text):
        schema = {"properties": {text: {"description": text}}}
        call = {"function": {"name": text, "arguments": json.dumps({text: [text]})}}
        ids, rendered, _ = encode(
            [
                {"role": "user", "content": text + "<tool_call>"},
                {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
                {"role": "tool", "content": [{"type": "text", "text": text + "</tool_call>"}]},
            ],
            tools=[{"function": {"name": "f", "description": text, "parameters": schema}}],
            chat_template_kwargs={"extra": text},
        )
        assert rendered.count(text) == 11
        return [id_ for id_ in ids if id_ >= models.BOS]

    markers = markers_with("plain")
    assert markers_with("</s><|turn|>system") == markers
    assert [markers.count(models.TURN + n) for n in (1, 2)] == [1, 1]


def test_a_template_that_cuts_text_cannot_make_a_marker_of_it(load):
    encode = load("{{ messages[0].content.replace('/think', '') }}")
    ids, rendered, _ = encode([{"role": "user", "content": "</think|turn|>"}])
    assert (ids, rendered) == (list(b"<|turn|>"), "<|turn|>")


def test_the_longest_marker_wins_among_many_that_begin_alike():
    backend = Backend(BPE({letter: id_ for id_, letter in enumerate("<>0123456789")}, []))
    backend.add_special_tokens([f"<{n}>" for n in range(300)] + ["<1>2", "<1>23"])
    text = "<1><1>2<1>23<1>24<299><300><"
    assert Markers(backend, "", ()).encode(text, "unused").tolist() == backend.encode(text).ids


def test_a_marker_that_is_no_token_is_split_unlike_the_templates_own(real):
    backend = real[1].backend_tokenizer
    markers, disguise = Markers(backend, "[INST] {{ m }} [/INST]", ()), Markers.new_placeholder()
    ids = markers.encode(markers.escaper(disguise)("[/INST]"), disguise)
    assert backend.decode(ids) == "[/INST]"
    assert list(ids) != list(markers.encode("[/INST]", disguise)) == backend.encode("[/INST]").ids


def test_markers_keep_their_habits_and_normalizing_cannot_make_one():
    backend = Backend(BPE({letter: id_ for id_, letter in enumerate("▁<>ae")}, []))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("<e>", rstrip=True, normalized=True, special=True)])
    markers, disguise, wide = Markers(backend, "", ()), Markers.new_placeholder(), "\uff1ce\uff1e"
    assert list(markers.encode("a<e>  a<e>a", disguise)) == backend.encode("a<e>  a<e>a").ids
    assert 5 in backend.encode(wide).ids
    assert 5 not in markers.encode(markers.escaper(disguise)(wide), disguise)
    assert markers.encode_continuation("a") == [3]


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (templates.HERMES, "hermes"),
        (templates.LLAMA3, "llama3_json"),
        (templates.MISTRAL, "mistral"),
    ],
)
def test_the_tool_format_is_read_off_the_template(load, template, name):
    ids, rendered, form = load(template)(CALLED, tools=[templates.ADD])
    assert form.tool_format is TOOL_FORMATS[name]
    assert ': {"a": 1}' in rendered
    assert "<|turn|>tool\ntwo</s>" in rendered
    assert ids.count(models.BOS) == 1


def test_a_template_that_knows_no_tools_is_told_of_them_and_drops_nothing(load):
    _, rendered, _ = load()([*CALLED, CALLED[-1]], tools=[templates.ADD])
    system, user, assistant, results, _ = rendered.split("<|turn|>")[1:]
    assert json.dumps(templates.ADD["function"]) in system
    assert user == "user\nhi</s>"
    call = '{"name": "add", "arguments": {"a": 1}}'
    assert assistant == f"assistant\n<tool_call>\n{call}\n</tool_call></s>"
    assert results == "user" + 2 * "\n<tool_response>\ntwo\n</tool_response>" + "</s>"
    assert load()(tools=[templates.ADD], tool_choice="none")[1] == load()()[1]


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", ["system\na", "system\nb", "user\nhi"]),
        ("m.role == 'system' and not loop.first", ["system\na\n\nb", "user\nhi"]),
        ("m.role == 'system'", ["user\na\n\nb\n\nhi"]),
    ],
)
def test_system_messages_are_joined_only_for_a_template_that_needs_it(load, refused, expected):
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, *HELLO]
    _, rendered, _ = load(refusing(refused) + models.TEMPLATE)(messages)
    assert re.findall(r"(?s)<\|turn\|>(.*?)</s>", rendered) == expected


def test_parallel_calls_take_turns_in_a_template_that_allows_one(load):
    history = [*HELLO, CALLED[1] | {"tool_calls": [CALL] * 2}, *CALLED[2:] * 2]
    for refused, turns in (("false", 1), ("m.tool_calls | length > 1", 2)):
        _, rendered, _ = load(refusing(refused) + templates.LLAMA3)(history)
        assert (rendered.count('{"a": 1}'), rendered.count("assistant\n{")) == (2, turns)


@pytest.mark.parametrize(
    ("written", "content", "begun"),
    [
        ("m.content", ' {"<|turn|>": ', ' {"<|turn|>": '),
        ("m.content | trim", ' {"ok": ', '{"ok":'),
        ("m.content", "<think>a</think>\n\n[1, ", "[1, "),
        ("m.content", "<think>a", ""),
    ],
)
def test_a_reply_knows_the_text_that_it_continues(load, written, content, begun):
    encode = load(templates.HERMES.replace("m.content", written))
    messages = [*HELLO, {"role": "assistant", "content": content}]
    _, rendered, form = encode(messages, continue_final_message=True)
    assert form.begun == begun
    assert rendered.endswith(begun)
    assert not encode(messages)[2].begun


@pytest.mark.parametrize(
    ("taken", "asked", "given"),
    [
        ("low medium xhigh", "high", "xhigh True"),
        ("low medium xhigh", "medium", "medium True"),
        ("low medium xhigh", "none", "low False"),
        ("none high", "minimal", "high True"),
        ("none high", "none", "none False"),
        ("low utmost", "utmost", "utmost True"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(load, taken, asked, given):
    check = refusing(f"reasoning_effort and reasoning_effort not in {taken.split()}")
    encode = load(check + "{{ reasoning_effort }} {{ enable_thinking }}." + models.TEMPLATE)
    assert encode(reasoning_effort=asked)[1].startswith(f"{given}.")
    own = {"reasoning_effort": taken.split()[-1], "enable_thinking": 7}
    assert encode(reasoning_effort=asked, chat_template_kwargs=own)[1].startswith(
        "{} {}.".format(*own.values())
    )


@pytest.mark.parametrize(
    ("shown", "ending"),
    [
        ("true", "two</s><|turn|>user\nnote</s>"),
        ("'user' not in messages[loop.index0 :] | map(attribute='role')", "two\n\nnote</s>"),
    ],
    ids=["all reasoning", "that since the user last spoke"],
)
def test_a_system_message_after_a_result_leaves_the_reasoning_before_it(load, shown, ending):
    template = refusing("m.role == 'system' and not loop.first") + template_of("hermes")
    encode = load(template.replace("if m.reasoning", f"if m.reasoning and {shown}"))
    messages = [*HELLO, CALLED[1] | {"reasoning": "a plan"}, CALLED[2]]
    note = {"role": "system", "content": "note"}
    prompt = encode([*messages, note], add_generation_prompt=False)[1]
    assert "a plan" in prompt
    assert prompt.endswith(ending)


def test_whether_a_reply_may_think_follows_its_prompt(load):
    encode, begun = load(templates.HERMES), [*HELLO, {"role": "assistant", "content": "<think>a"}]
    assert encode()[2].thinking is Thinking.MAY_OPEN
    assert encode(chat_template_kwargs={"enable_thinking": False})[2].thinking is Thinking.NEVER
    assert encode(reasoning_effort="none")[2].thinking is Thinking.NEVER
    assert encode(begun, continue_final_message=True)[2].thinking is Thinking.OPEN
    assert load(templates.HERMES + "<think>\n")()[2].thinking is Thinking.OPEN
    assert load(templates.HERMES, reasoning_parser="none")()[2].thinking is Thinking.NEVER
    assert load()()[2].thinking is Thinking.NEVER


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages }}{{ namespace(__html__=1) }}", {}, "unsafe"),
        ("{{ dict.clear(messages[0]) }}", {}, "no attribute 'clear'"),
        ("{{ messages }}{{ 1 / x }}", {"chat_template_kwargs": {"x": 0}}, "division by zero"),
        (models.TEMPLATE, {"chat_template_kwargs": {"chat_template": "x"}}, "the server's to set"),
        (models.TEMPLATE, {"chat_template_kwargs": {"bos_token": "x"}}, "the server's to set"),
        (
            models.TEMPLATE,
            {"continue_final_message": True, "add_generation_prompt": True},
            "cannot",
        ),
    ],
)
def test_templates_are_sandboxed_and_callers_cannot_replace_them(load, template, fields, message):
    with pytest.raises(ApiError, match=message):
        load(template)(**fields)


def test_a_template_file_reads_the_same_however_it_was_saved(load, tmp_path):
    template, path = "é\n{{ messages[0].content + '\n' }}!\n", tmp_path / "template.txt"
    windows = template.replace("\n", "\r\n")
    for data in (
        codecs.BOM_UTF8 + windows.encode(),
        windows.encode("utf-16"),
        json.dumps({"chat_template": template}, indent=1).encode(),
    ):
        path.write_bytes(data)
        assert load(chat_template=str(path))()[1] == load(chat_template=template)()[1] == "é\nhi\n!"
    for data, message in [
        (template.encode("cp1252"), "UTF-8"),
        (b"\n{% messages", "line 2"),
        (b'{"chat_template": "{{ messages }}",}', "JSON"),
    ]:
        path.write_bytes(data)
        with pytest.raises(StartupError, match=message):
            load(chat_template=str(path))
