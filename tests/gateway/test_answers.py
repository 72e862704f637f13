"""Where answers start and end, across the split, on the scripted model."""

import itertools
import string

import pytest

from tests.support.models import CONFIG_EOS, EOS


def alphabet(length):
    return "".join(itertools.islice(itertools.cycle(string.ascii_lowercase), length))


def both_ways(client, prompt, **options):
    """The text, token ids and finish reason, which streaming must not change."""
    whole = client.complete(prompt, **options)
    *events, last = client.stream(prompt, stream_options={"include_usage": True}, **options)
    [choice], pieces = whole["choices"], [event["choices"][0] for event in events]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    assert [piece["token_ids"] for piece in pieces] == ([[t] for t in choice["token_ids"]] or [[]])
    reasons = [piece["finish_reason"] for piece in pieces]
    assert reasons == [None] * (len(pieces) - 1) + [choice["finish_reason"]]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert whole["usage"]["completion_tokens"] == len(choice["token_ids"])
    assert whole["usage"]["prompt_tokens"] == len(choice["prompt_token_ids"])
    return choice["text"], choice["token_ids"], choice["finish_reason"]


@pytest.mark.parametrize("count", [0, 1, 2, 8, 64])
def test_max_tokens_is_exact(scripted, count):
    before = scripted.total("tokens_generated", "decode")
    text, ids, reason = both_ways(scripted, "z", max_tokens=count)
    assert (text, len(ids), reason) == (alphabet(count), count, "length")
    assert scripted.total("tokens_generated", "decode") - before == 2 * max(count - 1, 0)


def test_the_default_bounds_an_answer_and_shrinks_to_fit_the_context(scripted):
    assert scripted.choice("z")["text"] == alphabet(30)
    assert scripted.choice("z" * 3195)["text"] == alphabet(5)


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        (",", {}, ("-.", [*b"-.", EOS], "stop")),
        ("!", {}, ('"', [ord('"'), CONFIG_EOS], "stop")),
        (",", {"ignore_eos": True}, ("-.AB", [*b"-.", EOS, *b"AB"], "length")),
        (".", {"ignore_eos": True, "max_tokens": 2}, ("A", [EOS, *b"A"], "length")),
        (".", {"min_tokens": 1, "max_tokens": 2}, ("\0\1", [0, 1], "length")),
        (",", {"min_tokens": 3}, ("-.\0\1\2", [*b"-.\0\1\2"], "length")),
        (",", {"min_tokens": 2}, ("-.", [*b"-.", EOS], "stop")),
        ("z", {"stop_token_ids": [ord("c")], "ignore_eos": True}, ("ab", [*b"abc"], "stop")),
    ],
)
def test_eos(scripted, prompt, options, expected):
    assert both_ways(scripted, prompt, **{"max_tokens": 5} | options) == expected


@pytest.mark.parametrize(("prompt", "options"), [(".", {}), ('"', {}), ("z", {"stop": "a"})])
def test_an_answer_that_ends_at_its_first_token_runs_no_decode_step(scripted, prompt, options):
    before = scripted.total("tokens_generated", "decode")
    text, ids, reason = both_ways(scripted, prompt, **options)
    assert (text, len(ids), reason) == ("", 1, "stop")
    scripted.wait_until_idle()
    assert scripted.total("tokens_generated", "decode") == before


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("z", {"stop": "ab"}, "", "stop"),
        ("z", {"stop": "", "max_tokens": 3}, "abc", "length"),
        ("z", {"stop": ["", "c"]}, "ab", "stop"),
        ("z", {"stop": ["def", "xx"]}, "abc", "stop"),
        ("z", {"stop": "def", "max_tokens": 5}, "abcde", "length"),
        ("z", {"stop": "de", "max_tokens": 5}, "abc", "stop"),
        (",", {"stop": ".!"}, "-.", "stop"),
        ("A", {"stop": "CD"}, "B", "stop"),
        (
            "A",
            {"stop": "CD", "skip_special_tokens": False, "max_tokens": 4},
            "BC<|turn|>D",
            "length",
        ),
        (",", {"stop": ".A", "ignore_eos": True}, "-", "stop"),
        ("z", {"stop": "b", "min_tokens": 3}, alphabet(27), "stop"),
        ("$", {"max_tokens": 5}, "€ab", "length"),
        ("$", {"max_tokens": 2}, "", "length"),
        ([ord("$"), 0xE2], {"max_tokens": 3}, "€a", "length"),
        ("$", {"stop": "€"}, "", "stop"),
        ("z", {"stop": "cd", "include_stop_str_in_output": True}, "abcd", "stop"),
        ("z", {"stop_token_ids": [99], "include_stop_str_in_output": True}, "abc", "stop"),
        ("yz", {"stop": ["z", "c"], "echo": True}, "yzab", "stop"),
        ([ord("$"), 0xE2], {"max_tokens": 3, "echo": True}, "$€a", "length"),
    ],
)
def test_stop_strings_and_split_characters(scripted, prompt, options, text, reason):
    assert both_ways(scripted, prompt, **options)[::2] == (text, reason)


def test_choices_end_separately_and_the_prompt_is_computed_once(scripted):
    before = scripted.prompt_tokens()
    stops = list(string.ascii_letters)
    body = scripted.complete("z" * 21, n=8, temperature=100, seed=3, stop=stops, max_tokens=9)
    lengths = [len(choice["token_ids"]) for choice in body["choices"]]
    assert {1, 9} < set(lengths)
    usage = {
        "prompt_tokens": 21,
        "completion_tokens": sum(lengths),
        "total_tokens": 21 + sum(lengths),
    }
    assert body["usage"].items() >= usage.items()
    assert scripted.prompt_tokens() - before == 21


def test_choices_that_cannot_fit_a_pool_even_in_turns_are_refused(fleet):
    body = {"prompt": "z" * 4000, "max_tokens": 90, "n": 4}
    status, refusal = fleet.start(prefill=0).request("/v1/completions", body)
    assert status == 400
    assert "90, above the limit of 48 (4 choices share one KV pool)" in refusal["error"]["message"]


def test_the_smaller_pool_is_the_advertised_context(scripted):
    assert scripted.request("/v1/models")[1]["data"][0]["max_model_len"] == 3200
    for body, message in [
        ({"prompt": "z" * 3201}, "3201, above the limit of 3200"),
        ({"prompt": "z" * 3000, "max_tokens": 201}, "max_tokens is 201, above the limit of 200"),
    ]:
        status, refusal = scripted.request("/v1/completions", body)
        assert status == 400
        assert message in refusal["error"]["message"]
    assert scripted.choice("z" * 3000, max_tokens=200)["text"] == alphabet(200)
