"""`bad_words` and `allowed_token_ids`, on the model that recites the alphabet."""

import pytest

from kvrelay.client import Client

SECOND_BEST = {"logit_bias": {ord("q"): 5}}


def test_the_token_that_would_complete_a_bad_word_is_never_sampled(scripted):
    def text(*words):
        return scripted.choice("a", max_tokens=5, bad_words=words, **SECOND_BEST)["text"]

    assert text("xd", "ab") == "bcdef"  # Only the answer counts, and only a whole word.
    assert text("cd") == "bcqrs"
    assert text(" b") == "qrstu"


def test_only_allowed_tokens_are_sampled(scripted):
    allowed = [ord("b"), ord("q")]
    assert (
        scripted.choice("a", max_tokens=3, allowed_token_ids=allowed, **SECOND_BEST)["text"]
        == "bqq"
    )
    with Client(scripted.grpc_address) as client:
        asked = {"allowed_token_ids": allowed, "bad_words": ["q"], "temperature": 100}
        assert client.generate("a", max_tokens=9, **asked).result().text == "b" * 9


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": [999]}, "allowed_token_ids has the token id 999"),
        ({"allowed_token_ids": [97], "bad_words": ["aa"]}, "bad_words may leave no token"),
        ({"allowed_token_ids": [97], "stop_token_ids": [97], "min_tokens": 2}, "leaves no token"),
        ({"bad_words": ["a"], "guided_regex": "a"}, "bad_words cannot go with an enforced format"),
        ({"bad_words": ["a" * 1000] * 70}, "of 70000, above the limit of 65536"),
    ],
)
def test_bans_that_could_leave_no_token_are_refused(scripted, fields, message):
    status, body = scripted.request("/v1/completions", {"prompt": "a"} | fields)
    assert (status, message in body["error"]["message"]) == (400, True), body
