"""Prompt logprobs, echo and Select across the split, with transformers as the oracle."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrelay.client import Client
from tests.support.cluster import transcript

TEXT = "".join(random.Random(1).choices("abc def", k=230))  # Several chunks, of either budget.


@pytest.fixture(scope="module")
def oracle(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(text):
        ids = torch.tensor(list(text.encode()))
        return (
            model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
        )

    return logprobs


def test_max_tokens_0_scores_a_prompt_and_runs_no_decode_step(tiny, oracle):
    before = tiny.total("kv_bytes_received"), tiny.total("tokens_generated")
    with tiny.sdk() as sdk:
        answer = sdk.completions.create(model="", prompt=TEXT, max_tokens=0, echo=True, logprobs=2)
    [choice], usage = answer.choices, answer.usage
    assert (choice.text, choice.finish_reason, usage.completion_tokens) == (TEXT, "length", 0)
    assert choice.logprobs.tokens == list(TEXT)
    assert choice.logprobs.text_offset == list(range(len(TEXT)))
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(oracle(TEXT), abs=0.15)
    assert (tiny.total("kv_bytes_received"), tiny.total("tokens_generated")) == before
    assert tiny.choice("a", max_tokens=0, echo=True, logprobs=0)["logprobs"]["tokens"] == ["a"]


def test_scoring_an_answer_gives_the_bits_that_generating_it_did(tiny):
    first = tiny.choice(TEXT, max_tokens=70, ignore_eos=True, echo=True, logprobs=3, temperature=1)
    ids = first["prompt_token_ids"] + first["token_ids"]
    again = tiny.choice(ids, max_tokens=0, echo=True, logprobs=3)
    for column in ("tokens", "token_logprobs", "top_logprobs"):
        assert again["logprobs"][column] == first["logprobs"][column]


def test_prompt_logprobs_are_the_same_streamed_or_not_in_chats_and_over_grpc(tiny):
    options = {"max_tokens": 3, "echo": True, "logprobs": 1, "prompt_logprobs": 20, "n": 2}
    whole, events = tiny.choice(TEXT, **options), list(tiny.stream(TEXT, **options))
    streamed = transcript(events)[1]
    assert len(streamed) == 3
    assert "".join(piece[1] for piece in streamed) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [entry for piece in streamed for entry in piece[2][name]] == column
    assert events[0]["choices"][0]["prompt_logprobs"] == whole["prompt_logprobs"]

    nothing, *entries = whole["prompt_logprobs"]
    assert nothing is None
    for entry in entries:
        ranked = sorted(entry.values(), key=lambda each: each["rank"])
        assert [each["rank"] for each in ranked[:20]] == list(range(1, 21))
        assert ranked == sorted(ranked, key=lambda each: -each["logprob"])
    own = [entry[str(ord(c))]["logprob"] for entry, c in zip(entries, TEXT[1:], strict=True)]
    with Client(tiny.grpc_address) as client:
        [choice] = client.generate(TEXT, max_tokens=0, prompt_logprobs=0).result().choices
    assert [entry.logprob for entry in choice.prompt_logprobs] == own

    chat = {"messages": [{"role": "user", "content": "a"}], "prompt_logprobs": 0, "max_tokens": 1}
    body = tiny.request("/v1/chat/completions", chat)[1]
    assert len(body["prompt_logprobs"]) == body["usage"]["prompt_tokens"]
    assert (
        next(tiny.events("/v1/chat/completions", chat))["prompt_logprobs"]
        == body["prompt_logprobs"]
    )


def test_each_of_a_list_of_prompts_is_answered_as_it_would_be_alone(tiny):
    prompts = [TEXT[start : start + 1 + start % 9] for start in range(150)]
    options = {"max_tokens": 2, "n": 2, "seed": 3, "temperature": 1, "echo": True, "logprobs": 1}
    body = tiny.complete(prompts, **options)
    assert [choice.pop("index") for choice in body["choices"]] == list(range(300))
    assert body["usage"]["prompt_tokens"] == sum(map(len, prompts))
    for index in (0, 70, 149):
        alone = tiny.complete(prompts[index], **options)["choices"]
        assert [each.pop("index") for each in alone] == [0, 1]
        assert body["choices"][2 * index : 2 * index + 2] == alone
    nothing = tiny.complete(prompts, max_tokens=0, echo=True)["choices"]
    assert [choice["text"] for choice in nothing] == prompts


def test_choices_differ_repeat_with_their_seed_and_share_one_prompt(tiny):
    before = tiny.prompt_tokens()
    options = {"n": 4, "seed": 7, "temperature": 1, "max_tokens": 8, "cache_salt": "choices"}
    first, again = (tiny.complete(TEXT, **options) for _ in range(2))
    assert first["choices"] == again["choices"]
    assert len({tuple(choice["token_ids"]) for choice in first["choices"]}) == 4
    assert first["usage"]["prompt_tokens"] == len(TEXT)
    assert first["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert tiny.prompt_tokens() - before == 2 * len(TEXT)


def test_select_scores_each_option_on_one_shared_prompt(tiny, oracle):
    options, before = ["a", "bc def", "</s>", "fed cba" * 4], tiny.prompt_tokens()
    with Client(tiny.grpc_address) as client:
        summed = client.select(TEXT + "!", options)
        assert tiny.prompt_tokens() - before == len(TEXT) + 1
        mean = client.select(TEXT + "!", options, per_token=True)
        spaced = client.select(TEXT + "! ", options)
        assert spaced.scores[0].logprob == client.select(TEXT + "!", [" a"]).scores[0].logprob
        scored = client.generate(TEXT + "!bc def", max_tokens=0, prompt_logprobs=0).result()
    assert summed.scores[1].logprob == sum(
        e.logprob for e in scored.choices[0].prompt_logprobs[-6:]
    )
    expected = [sum(oracle(f"{TEXT}!{option}")[-len(option) :]) for option in options]
    assert [score.logprob for score in summed.scores] == pytest.approx(expected, rel=0.01)
    assert [score.token_count for score in summed.scores] == list(map(len, options))
    means = [total / len(option) for total, option in zip(expected, options, strict=True)]
    assert (summed.text, mean.index) == ("a", means.index(max(means)))
