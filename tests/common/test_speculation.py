"""What is drafted, and how much of it."""

import json
import random
from copy import copy
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_cli.doctor.speculation import judge
from kvrelay_decode.speculation.ngram import NgramDrafter
from kvrelay_decode.speculation.speculator import MOST_CREDIT, Speculator
from kvrelay_decode.state import Stream
from tests.support import models
from tests.support.engines import generate, generate_in_loop, load_engine
from tests.support.symbolic import Oracle, SymbolicEngine, not_finite, speculate

FIXED_SECONDS = 8  # A token takes one.


def ngram_draft(prompt, generated, count):
    drafter, request = NgramDrafter(), EngineRequest(prompt, SamplingParams(9))
    stream = Stream(request, 0, None, None)
    for token in generated:
        stream.append(token)
        hits, _ = drafter.estimate(stream, 1)
    return drafter.draft({stream: count})[stream] if hits else None


@pytest.mark.parametrize(
    ("prompt", "generated", "draft"),
    [
        ([1, 2, 3, 4, 5, 6], [2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 9, 2, 3, 5], [1, 2, 3], [4, 9, 2]),
        ([2, 3, 4, 2, 3, 0xD800, 250_000], [2, 3], [0xD800, 250_000, 2]),
        ([7, 8], [7, 8], [7, 8, 7]),
        ([1, 2, 3], [2], None),
    ],
)
def test_ngram_follows_the_longest_and_then_the_latest_match(prompt, generated, draft):
    assert ngram_draft(prompt, generated, 3) == draft


@settings(derandomize=True, deadline=None)
@given(*2 * [st.lists(st.integers(0, 2), min_size=1, max_size=40)])
def test_an_ngram_draft_is_something_that_followed_the_same_two_tokens(prompt, generated):
    text, draft = prompt + generated, ngram_draft(prompt, generated, 1)
    followers = {text[i + 2] for i in range(len(text) - 2) if text[i : i + 2] == text[-2:]}
    assert draft[0] in followers if followers else draft is None


@pytest.mark.parametrize(
    ("matched", "chance_of_hits", "from_text"), [(8, 1, True), (2, 1, False), (2, 0, True)]
)
def test_another_drafter_takes_over_only_from_a_short_match(matched, chance_of_hits, from_text):
    other = SimpleNamespace(
        estimate=lambda *_: (chance_of_hits, 1), draft=lambda wanted: dict.fromkeys(wanted, (77,))
    )
    drafter, request = NgramDrafter(other), EngineRequest(range(20), SamplingParams(99))
    stream = Stream(request, 0, None, None)
    for token in range(matched):
        stream.append(token)
    drafter.estimate(stream, 1)
    assert list(drafter.draft({stream: 1})[stream]) == [matched if from_text else 77]


def run(chance, streams=1, tokens=600, drafting=0, hidden=0, **engine):
    """Returns the speculator, and the time beside that of plain steps."""
    engine = SymbolicEngine(blocks=2000, chunk_tokens=64, **engine)
    cost, seconds = engine.scheduler.context.cost, 0
    cost.observe(1, FIXED_SECONDS + 1)
    speculator = Speculator(engine.scheduler, Oracle(random.Random(0), chance, drafting), 16)
    record = engine.scheduler.update
    engine.scheduler.update = lambda *step: (speculator.learn(*step), record(*step))
    for index in range(streams):
        engine.submit([index], tokens)
    while engine.scheduler.running:
        speculate(speculator, hidden)
        rows = engine.step().values()
        drafted = sum(rows) - len(rows)
        seconds += cost.seconds(sum(rows)) + drafting * drafted + hidden * bool(drafted)
    engine.finish()
    return speculator, seconds / (tokens * cost.seconds(streams))


def test_drafts_grow_while_they_hold_and_stop_when_they_fail():
    right, quick = run(1)
    assert right.accepted == right.drafted
    assert right.drafted[8] > 30
    assert quick < 0.2
    mixed, middling = run(0.7)
    assert mixed.drafted[1] > 10 * mixed.drafted[8]
    assert mixed.accepted[0] / mixed.drafted[0] == pytest.approx(0.7, abs=0.08)
    assert middling < 0.7
    wrong, slow = run(0)
    assert not any(wrong.accepted)
    assert slow < 1.03


def test_a_drafter_that_costs_more_than_it_gains_is_left_idle():
    assert run(0.3, drafting=4)[1] < 1.03


def test_a_loss_that_no_estimate_foresaw_is_bounded():
    tokens = 1500
    assert run(0.5, tokens=tokens, hidden=20)[1] < 1.03 + MOST_CREDIT / tokens


def test_a_draft_that_spoils_its_step_does_not_fail_the_request():
    engine = SymbolicEngine()
    engine.scheduler.context.cost.observe(1, 1)
    speculator, real = (
        Speculator(engine.scheduler, Oracle(random.Random(0), 1), 4),
        engine.runner.run,
    )
    spoilt = []

    def run_step(output):
        sampled = real(output)
        spoilt.append(any(chunk.drafts for chunk in output.chunks))
        return not_finite(sampled) if spoilt[-1] else sampled

    engine.runner.run = run_step
    request = engine.submit([1], 9)
    while engine.step():
        speculate(speculator)
    assert len(engine.answers[request]) == 9
    assert any(spoilt)


def test_a_full_batch_gets_no_drafts():
    assert any(run(1, streams=3, tokens=30, sequences=4)[0].drafted)
    assert not any(run(1, streams=4, tokens=30, sequences=4)[0].drafted)
    assert not any(run(1, streams=13, tokens=30)[0].drafted)


@pytest.mark.parametrize(
    ("acceptance", "verdict", "words"),
    [
        ({"drafted": [200, 90, 0], "accepted": [150, 45, 0], "streams": 9}, "ok", "0.75 0.50 acc"),
        ({"drafted": [200, 90, 0], "accepted": [200, 90, 0], "streams": 9}, "FAIL", "a fault"),
        ({"drafted": [9000], "accepted": [8999], "streams": 9}, "FAIL", "a fault"),
        ({"drafted": [900], "accepted": [0], "streams": 9}, "FAIL", "0.00"),
        ({"drafted": [900, 800], "accepted": [900, 800], "streams": 2}, "skip", "too little"),
        ({"drafted": [20, 9], "accepted": [20, 9], "streams": 9}, "skip", "too little"),
        ({"drafted": [200], "streams": 9}, "warn", "cannot judge"),
        (None, "warn", "cannot judge"),
    ],
)
def test_doctors_verdicts(acceptance, verdict, words):
    finding = judge({"id": "decode-0", "acceptance": acceptance})
    assert finding.verdict == verdict
    assert words in finding.text


@pytest.mark.parametrize("plans_ahead", [False, True])
async def test_a_tight_pool_of_compact_kv_keeps_its_bits(tiny_model, monkeypatch, plans_ahead):
    monkeypatch.setattr(
        "kvrelay_decode.speculation.speculator._best_length",
        lambda hits, *rest: min(rest[-1], 5) * bool(hits),
    )
    monkeypatch.setattr("kvrelay_decode.speculation.speculator.FULL_SHARE", 1)
    flags = {"kv_dtype": "turbo3", "block_size": 7, "max_num_seqs": 3}
    sampling = SamplingParams(
        40, temperature=0.5, top_logprobs=1, logit_bias={97: 12, 98: 12}, frequency_penalty=0.1
    )
    requests = [EngineRequest([seed] * 9, sampling, arrival=seed) for seed in range(5)]
    expected = generate(load_engine(tiny_model, **flags), *requests)
    engine = load_engine(tiny_model, speculate="ngram", kv_tokens=154, **flags)
    engine._most_under_way, runner = 1 + plans_ahead, engine.runner
    # With followers it waits for the picks before it goes on, so a CPU's kernels can stand in.
    runner.tell_followers = lambda step: None
    runner.kernels.queue_sample = lambda *given: partial(copy, runner.kernels.sample(*given))
    assert await generate_in_loop(engine, *requests) == expected
    assert any(engine.speculator.accepted)


async def test_a_draft_model_with_a_shorter_context_stops_at_its_end(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "kvrelay_decode.speculation.speculator._best_length", lambda hits, *rest: 5 * bool(hits)
    )
    monkeypatch.setattr("kvrelay_decode.speculation.speculator.FULL_SHARE", 1)
    short = models.random_model("gpt2", max_position_embeddings=32, num_key_value_heads=6)
    engine = load_engine(tiny_model, speculate=str(models.save(short, tmp_path)))
    await generate_in_loop(engine, EngineRequest(range(26), SamplingParams(20, temperature=5)))
    assert engine.scheduler.context.tokens_generated == 20
    assert any(engine.speculator.drafted)


@pytest.mark.parametrize(("ours", "drafts"), [(400, 261), (261, 400)])
async def test_a_draft_model_may_be_padded_differently_and_saved_again(
    tmp_path, monkeypatch, ours, drafts
):
    monkeypatch.setattr(
        "kvrelay_decode.speculation.speculator._best_length", lambda hits, *rest: 3 * bool(hits)
    )
    monkeypatch.setattr("kvrelay_decode.speculation.speculator.FULL_SHARE", 1)
    model = models.random_model(vocab_size=400)
    for size in (400, 261):
        model.resize_token_embeddings(size)
        models.save(model, tmp_path / str(size))
    target, draft = tmp_path / str(ours), tmp_path / str(drafts)
    saved = json.loads((draft / "tokenizer.json").read_text())
    (draft / "tokenizer.json").write_text(json.dumps(saved, sort_keys=True))
    last = ours - 1
    bytes_only = (b"\xff" * 32).ljust((ours + 7) // 8, b"\0")  # On these the two models agree.
    shifted = SamplingParams(30, temperature=1, repetition_penalty=1.2, logit_bias={last: 2})
    requests = [
        EngineRequest([4, 5, 6], SamplingParams(30, allowed=bytes_only)),
        EngineRequest([last, 5, 6], SamplingParams(30, top_logprobs=2)),
        EngineRequest([last, 5, 7], shifted),
    ]
    expected = generate(load_engine(target), *requests)
    engine = load_engine(target, speculate=str(draft), weights_dtype="fp32")
    assert await generate_in_loop(engine, *requests) == expected
    assert any(engine.speculator.accepted)
