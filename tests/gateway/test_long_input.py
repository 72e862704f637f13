"""Long prompts: tokenizing in pieces, early refusals, and truncation."""

import itertools
import random
import re
import shutil
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay_gateway.api.http.bodies import read_completion
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.requests.prompts import PromptTokenizer
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text import pieces
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.tokenizer import Tokenizer as ModelTokenizer
from kvrelay_gateway.text.tokenizer import encode_at_once, special_tokens_around
from tests.support.models import BOS, EOS, TURN

WORDS = [
    *("the", " relay", " don't", "Team", "ran", " ", "  ", "\n", "\n\n", "\r\n", "\t", ".", "..."),
    *(",", "'s", "1", "23", "4567", "é", "e\u0301", "日本", "語。", "🦊", "_", "<|end|>", "<mask>"),
    *(" " * 300, "a" * 300, "7" * 301, "=" * 300),
]
THREE_DIGITS = r"'s|'t|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"


def some_text(seed, words):
    weights = [1 if len(word) > 99 else 20 for word in WORDS]
    return "".join(random.Random(seed).choices(WORDS, weights, k=words))


@pytest.fixture(scope="module", params=["gpt2", "llama3", "llama2", "metaspace"])
def backend(request):
    """Small tokenizers that split, or do not split, a text as each family does."""
    tokenizer = Tokenizer(models.BPE())
    match request.param:
        case "gpt2":
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        case "llama3":
            split = pre_tokenizers.Split(Regex(THREE_DIGITS), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
            tokenizer.normalizer = normalizers.NFC()
        case "llama2":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        case "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=400, max_token_length=16, show_progress=False)
    tokenizer.train_from_iterator([some_text(seed, 50) for seed in range(100)], trainer)
    tokenizer.add_special_tokens(["<s>", "<|end|>", AddedToken("<mask>", lstrip=True, rstrip=True)])
    around = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "<|end|>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|end|>", None, around)
    return tokenizer


@settings(derandomize=True, deadline=None, max_examples=25)
@given(seed=st.integers(0, 10**6), most=st.integers(1, 500))
def test_pieces_give_the_tokens_of_the_whole(backend, seed, most):
    text, encode = some_text(seed, 1000), lambda piece: array("I", encode_at_once(backend, piece))
    whole = backend.encode(text, add_special_tokens=False).ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARACTERS", 400)
        before, after = special_tokens_around(backend)
        assert [*before, *pieces.encode_in_pieces(encode, text), *after] == backend.encode(text).ids
        with pieces.stopping_after(most, from_end=True) as limit:
            end = pieces.encode_in_pieces(encode, text).tolist()
    assert limit.reached
    assert most < len(end) < len(whole)
    assert end[-most:] == whole[-most:]


def test_a_cut_is_not_judged_from_inside_a_long_run(backend, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 400)
    for first, second in itertools.product(WORDS[:5], WORDS[:24]):
        text = f"{'the ' * 24}<mask>{' ' * 298}{first}{second}{' relay' * 9}"
        found = pieces.encode_in_pieces(lambda t: array("I", encode_at_once(backend, t)), text)
        assert list(found) == encode_at_once(backend, text)


def test_a_long_text_costs_little_more_than_once_and_in_bounded_calls(backend):
    sizes, text = [], some_text(0, 45_000)

    def encode(piece):
        sizes.append(len(piece))
        return array("I", encode_at_once(backend, piece))

    pieces.encode_in_pieces(encode, text)
    assert max(sizes) < 2 * pieces.PIECE_CHARACTERS < len(text) / 3
    assert sum(sizes) < 1.15 * len(text)


@pytest.mark.parametrize("text", ["a log line\n" * 8000, "z" * 99_000], ids=["words", "one word"])
@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_tokenizing_stops_once_a_prompt_is_surely_too_long(scripted, path, text):
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    error = scripted.request(f"/v1/{path}", body)[1]["error"]
    assert error["code"] == "context_length_exceeded"
    assert 3200 < int(re.search(r"at least (\d+) tokens", error["message"])[1]) < 40_000


def numbered(count):
    return "".join(f"{number} " for number in range(count))


@pytest.mark.parametrize("text", [numbered(20), numbered(200_000), "z" * 1_100_000 + "yz"], ids=len)
def test_truncate_prompt_tokens_keeps_the_end(scripted, text):
    data = text.encode()
    for prompt in (text, list(data[-50_000:])):
        choice = scripted.choice(prompt, truncate_prompt_tokens=9, max_tokens=0, echo=True)
        assert (choice["prompt_token_ids"], choice["text"]) == (list(data[-9:]), text[-9:])
    for max_tokens, kept in [(0, 3200), (3, 3197), (None, 3199)]:
        choice = scripted.choice(text, truncate_prompt_tokens=-1, max_tokens=max_tokens)
        assert choice["prompt_token_ids"] == list(data[-kept:])

    chat = {"messages": [{"role": "user", "content": text}] * 2, "return_token_ids": True}
    chat |= {"truncate_prompt_tokens": 20, "max_tokens": 0}
    ids = scripted.request("/v1/chat/completions", chat)[1]["prompt_token_ids"]
    assert ids == [*data[-8:], EOS, TURN, *b"assistant\n"]


def test_brackets_which_swell_in_rendering_are_bounded_and_can_be_truncated(scripted):
    chat = {"messages": [{"role": "user", "content": "<[" * 300_000}]}
    error = scripted.request("/tokenize", chat)[1]["error"]
    assert "600001 of < and [, above the limit of 262144" in error["message"]
    chat |= {"truncate_prompt_tokens": 14, "max_tokens": 0, "return_token_ids": True}
    ids = scripted.request("/v1/chat/completions", chat)[1]["prompt_token_ids"]
    assert ids[:3] == [*b"<[", EOS]


def test_truncation_that_leaves_no_room_is_refused(scripted):
    for change, message in [
        ({"truncate_prompt_tokens": 0}, "prompt is empty"),
        ({"truncate_prompt_tokens": 5000}, "above the limit of 3200"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 3200}, "max_tokens is 3200"),
    ]:
        body = scripted.request("/v1/completions", {"prompt": "z" * 9000} | change)[1]
        assert message in body["error"]["message"]


@pytest.fixture(scope="module")
def encode(scripted_model, tmp_path_factory):
    """Gives the text of the prompt that a body becomes. Its tokenizer adds a BOS."""
    folder = shutil.copytree(scripted_model, tmp_path_factory.mktemp("bos") / "model")
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = ModelTokenizer(open_checkpoint(str(folder), None))
    encoder = PromptTokenizer(tokenizer, ChatTemplate(tokenizer, GatewaySettings()))
    limits = SimpleNamespace(context=400, vocabulary=261)

    def encode_(read, body):
        [prompt], _ = encoder.encode(read(body)[0], limits, {})
        return tokenizer.decode(list(prompt.ids))

    return encode_


def test_a_truncated_text_keeps_its_bos(encode):
    assert encode(read_completion, {"prompt": "abcdef", "truncate_prompt_tokens": 3}) == "<s>ef"


def auto(encode, items, max_output_tokens=100):
    body = {"instructions": "Be kind", "input": items, "max_output_tokens": max_output_tokens}
    return encode(read_responses, body | {"truncation": "auto"})


@pytest.mark.parametrize("count", [3, 30, 9000])
def test_auto_truncation_keeps_the_instructions_and_the_newest_items_that_fit(encode, count):
    roles = ["user", "assistant"]
    items = [{"role": roles[(count - 1 - n) % 2], "content": f"#{n:04}."} for n in range(count)]
    prompt = auto(encode, items)
    kept = [int(number) for number in re.findall(r"#(\d+)\.", prompt)]
    assert prompt.startswith("<s><|turn|>system\nBe kind</s>")
    assert kept == list(range(count))[-len(kept) :]
    # 17 for the system message and 11 to open the answer leave 272, and two items take 31.
    assert min(count, 16) <= len(kept) <= 17


def test_auto_truncation_keeps_a_call_with_its_result_and_cuts_a_lone_text(encode):
    def step(name, output):
        call = {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": name, "output": output}]

    steps = [item for n in range(50) for item in step(f"f{n}", f"result {n};")]
    for room in range(100, 200, 10):
        prompt = auto(encode, [{"role": "user", "content": "go"}, *steps], room)
        assert re.findall(r'"f(\d+)"', prompt) == re.findall(r"result (\d+);", prompt) != []

    prompt = auto(encode, [*steps, *step("last", numbered(100_000))])
    assert '"last"' in prompt
    assert "99998 99999 " in prompt
    assert auto(encode, numbered(100_000)) == (
        f"<s><|turn|>system\nBe kind</s><|turn|>user\n{numbered(100_000)[-265:]}</s>"
        "<|turn|>assistant\n"
    )


def test_auto_truncation_is_served_and_leaves_room_for_an_answer(scripted):
    body = {"input": "z" * 2_000_000, "truncation": "auto", "temperature": 0}
    response = scripted.request("/v1/responses", body)[1]
    assert (response["truncation"], response["usage"]["input_tokens"]) == ("auto", 2800)
    assert response["output"][0]["content"][0]["text"].startswith("abc")
    error = scripted.request("/v1/responses", body | {"instructions": "z" * 4000})[1]["error"]
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
