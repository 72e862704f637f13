"""What the text of a reply holds, through a gateway, for models whose answers are known."""

import pytest

from tests.support import models
from tests.support.fleet import Fleet
from tests.support.templates import ADD

HELLO = [{"role": "user", "content": "hi"}]
ADDED = ["Zürich", "café", "čaj"]
WORDS = ["<th", "ink>", "Hm", "</th", "ink>\n", *ADDED]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It thinks, although its template never mentions thinking."""
    folder = models.save_talking(tmp_path_factory.mktemp("thinker"), WORDS, models.TEMPLATE)
    with Fleet(folder) as fleet:
        yield fleet.start()


def chat(cluster, **fields):
    body = {"messages": HELLO, "temperature": 0} | fields
    status, answer = cluster.request("/v1/chat/completions", body)
    assert status == 200, answer
    return answer["choices"][0]


@pytest.mark.parametrize(
    ("prompt", "options", "text", "stopped_by"),
    [
        ("A", {"stop": "<|turn|>"}, "BC", "<|turn|>"),
        ("A", {"stop": "C<|turn|>DE"}, "B", "C<|turn|>DE"),
        ("A", {"stop": "<|turn|>", "include_stop_str_in_output": True}, "BC<|turn|>", "<|turn|>"),
        ("A", {"stop": ["C<|turn|>x", "turn", "<"]}, "BCDEF", None),
        ("A", {"stop": "<|turn|>", "min_tokens": 4}, "BCDEF", None),
        (",", {"stop": ".</s>"}, "-", ".</s>"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(scripted, prompt, options, text, stopped_by):
    choice = scripted.choice(prompt, max_tokens=6, **options)
    assert (choice["text"], choice["stop_reason"]) == (text, stopped_by)


def test_a_chat_stops_at_a_special_token(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "A"}]
    choice = chat(
        scripted, messages=messages, continue_final_message=True, stop="<|turn|>", max_tokens=9
    )
    assert (choice["message"]["content"], choice["finish_reason"]) == ("BC", "stop")


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "offsets"),
    [
        ("🦊", 0, [0, 0, 0, 0]),
        ("aé$", 4, [0, 1, 1, 2, 3, 3, 3, 4]),
        ([ord("$"), 0xE2], 3, [0, 1, 1, 1, 2]),
        ([0x82, 0xE2, ord("a")], 1, [0, 1, 2, 3]),  # Two replacement characters come first.
    ],
)
def test_a_token_has_the_offset_of_the_character_it_starts_in(
    scripted, prompt, max_tokens, offsets
):
    choice = scripted.choice(prompt, max_tokens=max_tokens, echo=True, logprobs=0)
    assert choice["logprobs"]["text_offset"] == offsets


def test_added_tokens_keep_their_letters(thinker):
    choice = thinker.choice(WORDS[4], max_tokens=3, logprobs=0)
    assert choice["text"] == "".join(ADDED)
    assert choice["logprobs"]["tokens"] == ADDED
    assert choice["logprobs"]["text_offset"] == [0, 6, 10]
    tokens = [*"é".encode(), *choice["token_ids"]]
    assert thinker.request("/detokenize", {"tokens": tokens})[1]["prompt"] == "é" + "".join(ADDED)


def test_thinking_that_the_template_never_mentions_goes_to_reasoning(thinker):
    message = chat(thinker)["message"]
    assert (message.get("reasoning"), message["content"]) == ("Hm", "".join(ADDED))
    cut = chat(thinker, max_tokens=4)["message"]
    assert (cut["reasoning"], cut["content"]) == ("Hm", None)

    begun = [*HELLO, {"role": "assistant", "content": "<think>"}]
    message = chat(thinker, messages=begun, continue_final_message=True)["message"]
    assert (message["reasoning"], message["content"]) == ("Hm", "".join(ADDED))

    formatted = chat(thinker, guided_choice=["<think>a</think>"])["message"]
    assert (formatted.get("reasoning"), formatted["content"]) == (None, "<think>a</think>")


@pytest.mark.parametrize("max_tokens", [1, 5, 10])
def test_a_required_call_that_is_cut_in_its_marker_leaves_no_content(scripted, max_tokens):
    choice = chat(scripted, tools=[ADD], tool_choice="required", max_tokens=max_tokens)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


@pytest.mark.parametrize("effort", ["none", "high"])
def test_reasoning_effort_is_served_by_a_template_that_does_not_read_it(scripted, effort):
    assert chat(scripted, reasoning_effort=effort, max_tokens=3)["message"]["content"] == "abc"
