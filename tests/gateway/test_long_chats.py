"""A chat's history is not tokenized again, and the ids are those that doing so would give."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.worker.prompt_field import prompt_of
from kvrelay_gateway.api.http.bodies import read_chat
from kvrelay_gateway.api.http.messages.body import read_messages
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import Chat
from kvrelay_gateway.requests.input_processor import InputProcessor, _start_with_prompt
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text import markers
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.pieces import stopping_after
from tests.support.templates import HABITS, LOSSY

CODE = (Path(markers.__file__).parent / "schemas.py").read_text() + "日本語。 🦊 é" * 200


@pytest.fixture(scope="module")
def processor():
    return InputProcessor(GatewaySettings(), open_checkpoint(DEFAULT_MODEL))


@pytest.fixture(scope="module")
def start_of(processor):
    limits = SimpleNamespace(context=1 << 17, vocabulary=49152, choices=1, short_context=0)
    limits.pool_room = lambda length, choices: limits.context

    def start_of(messages, tenant="", **fields):
        request, _ = read_chat({"messages": messages, **fields})
        return processor.process(request, limits, tenant).start(0)

    return start_of


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    real, sizes = markers.encode_at_once, []
    monkeypatch.setattr(markers, "encode_at_once", lambda b, t: sizes.append(len(t)) or real(b, t))
    return sizes


def turns(rng, count):
    starts = [rng.randrange(len(CODE)) for _ in range(count)]
    texts = [CODE[start : start + rng.choice([1, 50, 4000])] for start in starts]
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_each_turn_has_the_ids_of_transformers_for_the_cost_of_its_end(start_of, tokenized):
    rng, theirs = random.Random(0), AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    start_of(messages := turns(rng, 80))
    assert sum(tokenized) > 100_000
    for turn in range(8):
        messages = messages[: -3 if turn == 4 else None] + turns(rng, 2)  # Once, it goes back.
        tokenized.clear()
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert start_of(messages).prompt == expected
        assert sum(tokenized) < 20_000


def test_no_other_key_or_salt_finds_those_tokens_cached(start_of, tokenized):
    messages, costs = turns(random.Random(1), 30), []
    for fields in ({"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}) * 2:
        tokenized.clear()
        start_of(messages, **fields)
        costs.append(sum(tokenized))
    assert costs == [costs[0]] * 3 + [0] * 3
    assert costs[0] > 10_000


def test_a_long_chat_is_checked_as_a_short_one_is(processor):
    def encode(template, roles):
        ours = ChatTemplate(processor.tokenizer, GatewaySettings(chat_template=template))
        messages = [{"role": role, "content": f"w{n}w"} for n, role in enumerate(roles)]
        return processor.tokenizer.decode(ours.encode(Chat(messages=messages))[0])

    roles = ["user", "assistant"] * 32 + ["system", "user"]
    assert "user\nw64w" in encode(HABITS["skips a later system message"], roles)
    with pytest.raises(ApiError, match=r"drop or move text of messages\[0\]"):
        encode(LOSSY["keeps the last five messages"], roles)


def test_a_text_that_its_check_rejects_does_not_count_against_the_context(processor):
    """The template drops a later system message, and then writes a long complaint instead."""
    source = (
        "{% for m in messages %}{{ 'no ' * 9000 if m.role == 'system' and not loop.first "
        "else m.content }}{% endfor %}"
    )
    ours = ChatTemplate(processor.tokenizer, GatewaySettings(chat_template=source))
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "system", "user")]
    with stopping_after(100) as limit:
        ids = ours.encode(Chat(messages=messages)).ids
    assert (processor.tokenizer.decode(ids), limit.reached) == ("userassistantsystemuser", False)


@pytest.mark.parametrize("ids", [[0], [127, 128, 2**14, 2**21, 2**28 - 1], list(range(70_000))])
def test_a_prompt_is_put_into_its_message_and_read_out_unchanged(ids):
    start = _start_with_prompt(ids)
    assert (start.prompt, prompt_of(start).tolist()) == (ids, ids)


@pytest.mark.parametrize(
    ("fields", "mark", "seconds"),
    [
        ({}, None, 0),
        ({"prompt_cache_retention": "in_memory"}, None, 300),
        ({"prompt_cache_retention": "24h"}, {"type": "ephemeral"}, 86400),
        ({"prompt_cache_retention": "999h"}, None, 86400),
        ({}, {"type": "ephemeral"}, 300),
        ({"cache_control": {"type": "ephemeral"}}, {"type": "ephemeral", "ttl": "1h"}, 3600),
    ],
)
def test_how_long_a_chat_asks_to_be_retained(start_of, fields, mark, seconds):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a", "cache_control": mark}]}]
    assert start_of(messages, **fields).retention_seconds == seconds


def test_a_mark_may_be_inside_a_tools_result():
    marked = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [marked]}
    request, _ = read_messages({"messages": [{"role": "user", "content": [result]}]})
    assert request.options.prompt_cache_retention == "300s"


def test_a_cache_key_is_its_tenants_own(start_of):
    hello = [{"role": "user", "content": "a"}]
    asked = [("a", "k"), ("a", "k"), ("b", "k"), ("a", "l"), ("a", None)]
    same, *keys = (start_of(hello, t, prompt_cache_key=key).routing_key for t, key in asked)
    assert (same, len(set(keys)), keys[-1]) == (keys[0], 4, b"")
