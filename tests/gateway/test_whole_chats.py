"""Every part of every message reaches the prompt, in order, or the request is refused."""

import json
import random
import re
from unittest import mock

import pytest

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Chat
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.template.renderer import Renderer
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models
from tests.support.templates import ADD, HABITS, LOSSY

ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
ARGUMENTS = ['{"a": "%s"}', '{"a": "%s"}', '{"%s": 1, "b": [2]}', '{"a": "%s', '["%s"]']
NEMO = "alternates around calls, with the system in a last user turn"
NO_TEXT = "takes one call with no text, and quotes results"
ID = "abcdefghi"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    models.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(Checkpoint(folder, {"model_type": "llama"}))


@pytest.fixture(scope="module")
def prompt(tokenizer):
    loaded = {}

    def prompt(habit, messages, **fields):
        if habit not in loaded:
            settings = GatewaySettings(chat_template=(HABITS | LOSSY).get(habit, habit))
            loaded[habit] = ChatTemplate(tokenizer, settings)
        return tokenizer.decode(loaded[habit].encode(Chat(messages=messages, **fields))[0])

    return prompt


def random_chat(rng):
    """Its parts hold the words w0w, w1w and so on. It also returns the ones that may move."""
    words = (f"w{number}w" for number in range(100))
    kinds = "".join(rng.choices("suuuaacct", k=rng.randint(1, 8)))
    messages = []
    for kind in kinds:
        message = {"role": ROLES[kind], "content": ""}
        if rng.random() < (0.4 if kind == "c" else 0.9):
            middle = rng.choice([" ", '\n"é" <|turn|> ', " long" * 40])
            message["content"] = next(words) + middle + next(words)
        if kind == "c":
            functions = [
                {"name": next(words), "arguments": rng.choice(ARGUMENTS) % next(words)}
                for _ in range(rng.choice([1, 1, 2]))
            ]
            message["tool_calls"] = [{"id": ID, "function": each} for each in functions]
        messages.append(message | ({"tool_call_id": ID} if kind == "t" else {}))
    opening = messages[: len(kinds) - len(kinds.lstrip("s"))]
    return messages, words_in(json.dumps(opening))


def words_in(text):
    return re.findall(r"w\d+w", text)


def holds_all(rendered, messages, movable):
    given, found = words_in(json.dumps(messages)), words_in(rendered)
    in_order = [word for word in found if word not in movable] == given[len(movable) :]
    return in_order and sorted(found) == sorted(given)


def chat(kinds):
    """Message n says its kind and n, and a call has them as its arguments."""
    messages = []
    for number, kind in enumerate(kinds):
        message = {"role": ROLES[kind], "content": f"{kind}{number}"}
        if kind == "c":
            call = {"id": ID, "function": {"name": "add", "arguments": {"c": number}}}
            message |= {"content": "", "tool_calls": [call]}
        messages.append(message | ({"tool_call_id": ID} if kind == "t" else {}))
    return messages


def turns(rendered):
    return re.findall(r"(?s)<\|turn\|>(\w+)\n(.*?)</s>", rendered)


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("habit", HABITS)
def test_any_chat_reaches_the_prompt_whole(prompt, habit):
    rng = random.Random(habit)
    for _ in range(100):
        (messages, movable), tools = random_chat(rng), [ADD] * rng.randrange(2)
        continues = messages[-1].keys() == {"role", "content"} and rng.random() < 0.2
        continues &= messages[-1]["role"] == "assistant"
        rendered = prompt(habit, messages, tools=tools, continue_final_message=continues)
        assert holds_all(rendered, messages, movable), (messages, rendered)
        assert rendered.count("Adds") == len(tools)


@pytest.mark.parametrize("habit", LOSSY)
def test_a_chat_that_would_lose_a_part_is_refused(prompt, habit):
    rng, refusals = random.Random(habit), []
    for _ in range(100):
        messages, movable = random_chat(rng)
        try:
            assert holds_all(prompt(habit, messages), messages, movable), messages
        except ApiError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 100
    assert all(re.search(r"drop or move text of messages\[\d\]$", each) for each in refusals)


@pytest.mark.parametrize("habit", HABITS)
def test_a_chat_that_the_template_renders_whole_is_left_as_it_is(prompt, tokenizer, habit):
    rng, compared = random.Random(habit), 0
    for _ in range(100):
        kinds = rng.choice(["", "s"]) + "".join(rng.choices("uuuaas", k=rng.randint(1, 3)))
        messages = [{"role": ROLES[kind], "content": f" w{n}w\n"} for n, kind in enumerate(kinds)]
        if kinds.startswith("ss"):  # These are always joined for a template that takes only one.
            continue
        if "part" in habit:
            given = [
                each
                if "not system" in habit and each["role"] == "system"
                else each | {"content": [{"type": "text", "text": each["content"]}]}
                for each in messages
            ]
        else:
            given = messages
        try:
            theirs = tokenizer.loaded.apply_chat_template(
                given, chat_template=HABITS[habit], tokenize=False, add_generation_prompt=True
            )
        except Exception:
            continue
        if holds_all(theirs, messages, ["w0w"] * kinds.startswith("s")):
            assert prompt(habit, messages) == theirs
            compared += 1
    assert compared > 5


@pytest.mark.parametrize(
    "habit", [habit for habit in HABITS if habit not in (NEMO, "skips results")]
)
def test_a_chat_keeps_the_start_of_its_prompt_as_it_grows(prompt, habit):
    """Of the two left out, one moves text itself, and one needs tools as text once one is used."""
    messages, earlier = chat("suaucttuuasuaactau"), ""
    for count in range(2, len(messages) + 1):
        rendered = prompt(habit, messages[:count], tools=[ADD], add_generation_prompt=False)
        assert rendered.startswith(earlier.removesuffix("</s>")), count
        earlier = rendered


@pytest.mark.parametrize(
    ("habit", "kinds", "expected"),
    [
        ("reads only parts", "su", [("system", "s0"), ("user", "u1")]),
        (
            "raises on a later system message",
            "suasu",
            [("system", "s0"), ("user", "u1"), ("assistant", "a2"), ("user", "s3"), ("user", "u4")],
        ),
        (
            "alternates and takes no system",
            "suuasu",
            [("user", "s0\n\nu1\n\nu2"), ("assistant", "a3"), ("user", "s4\n\nu5")],
        ),
        ("alternates after a system", "au", [("user", ""), ("assistant", "a0"), ("user", "u1")]),
        (
            "alternates and takes no empty turn",
            "au",
            [("user", "..."), ("assistant", "a0"), ("user", "u1")],
        ),
        (
            NEMO,
            "suctu",
            [
                ("user", "s0\n\nu1"),
                ("assistant", '[TOOL_CALLS][{"name": "add", "arguments": {"c": 2}}]'),
                ("tool", "t3"),
                ("assistant", ""),
                ("user", "u4"),
            ],
        ),
        (
            NEMO,
            "suct",
            [
                ("user", "s0\n\nu1"),
                ("assistant", '[TOOL_CALLS][{"name": "add", "arguments": {"c": 2}}]'),
                ("tool", "t3"),
            ],
        ),
    ],
)
def test_rewrites_worked_out_by_hand(prompt, habit, kinds, expected):
    assert turns(prompt(habit, chat(kinds))) == expected


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "null"])
def test_arguments_that_are_no_object_reach_a_template_that_loops_over_them(prompt, arguments):
    messages = chat("uct")
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    _, (_, call), result = turns(prompt("loops over arguments", messages))
    assert json.dumps({"name": "add", "arguments": {"arguments": arguments}}) in call
    assert result == ("tool", "t2")


def test_text_beside_a_call_is_rewritten_at_the_first_try(prompt):
    messages = chat("uct")
    messages[1]["content"] = "said"
    prompt(NO_TEXT, chat("u"))
    with mock.patch.object(
        Renderer, "rendered", side_effect=Renderer.rendered, autospec=True
    ) as tries:
        assert "said" in prompt(NO_TEXT, messages, tools=[ADD])
    assert tries.call_count == 1


def test_a_thought_beside_a_call_gets_no_turn_of_its_own(prompt):
    plain, thinking = chat("uct"), chat("uct")
    thinking[1]["content"] = "<think>a plan</think>\n"
    source = HABITS[NO_TEXT] + "{# For a model that writes </think>. #}"
    assert prompt(source, thinking, tools=[ADD]) == prompt(source, plain, tools=[ADD])


def test_an_empty_turn_that_is_continued_stays_empty(prompt):
    messages = [*chat("uu"), {"role": "assistant", "content": ""}]
    rendered = prompt("alternates and takes no empty turn", messages, continue_final_message=True)
    assert rendered == "<|turn|>user\nu0\n\nu1</s><|turn|>assistant\n"


def test_a_large_integer_in_arguments_stays_exact(prompt):
    messages, arguments = chat("uct"), json.dumps({"a": 10**30 + 1})
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    assert arguments in prompt("takes anything", messages)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_joined_turns_keep_their_reasoning_and_names(prompt, key):
    template = HABITS["alternates and takes no system"].replace(
        "{{ m.c", f"{{{{ m.{key} }}}}{{{{ m.c"
    )
    extras = [{"name": "Al"}, {"name": "Bo"}, {"reasoning": "r2 "}, {"reasoning_content": "r3 "}]
    messages = [message | extra for message, extra in zip(chat("uuaa"), extras, strict=True)]
    expected = [("user", "Al: u0\n\nBo: u1"), ("assistant", "r2 \n\nr3 a2\n\na3")]
    assert turns(prompt(template, messages)) == expected


def test_a_template_may_leave_out_earlier_thinking(prompt):
    template = models.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    messages = [{"role": role, "content": "<think>a</think>b"} for role in ("user", "assistant")]
    assert turns(prompt(template, messages)) == [("user", "<think>a</think>b"), ("assistant", "b")]


@pytest.mark.parametrize("thought", ["", "<think>a</think>", "a\n</think>"])
def test_an_answer_that_mentions_the_end_of_thinking_is_kept(prompt, thought):
    template = models.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    messages, said = chat("uau"), "Strip up to </think>, or <think>\n</think>."
    messages[1]["content"] = thought + said
    assert turns(prompt(template, messages))[1] == ("assistant", said)
