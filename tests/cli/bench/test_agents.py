import itertools
import re
from pathlib import Path

import pytest

from benchmarks import agents
from kvrelay_cli.bench.report import load_report
from kvrelay_cli.bench.results import Result, Run
from kvrelay_cli.bench.summary import Turns, spread_ms, summarize

SMALL = "--turns 3 --concurrency 2 --system-tokens 40 --tools 1 --prompt-tokens 6"
SMALL += " --tool-result-tokens 4 --output-tokens 5 --report out.json"


def saved_run():
    [run] = load_report(Path("out.json")).runs
    return run


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_later_turns_find_their_history_in_kvrelays_cache(scripted, bench, protocol, api):
    url = scripted.url if protocol == "http" else f"grpc://{scripted.grpc_address}"
    output = await bench(f"--url {url} --api {api} {SMALL} --pause-seconds 0 --concurrency 1")
    run = saved_run()
    assert [request.turn for request in run.requests] == [0, 1, 2]
    for earlier, later in itertools.pairwise(run.requests):
        assert earlier.prompt_tokens - 16 < later.cached_tokens < later.prompt_tokens
    assert re.search(r"Later turns' TTFT p50, ms +\d", output)
    assert re.search(r"Later turns cached, % +[89]\d", output)


@pytest.mark.parametrize("api", ["completions", "chat"])
async def test_a_turn_sends_the_history_the_answer_and_a_result_after_a_pause(other, bench, api):
    answered = {}

    async def answer(body):
        answered[text := f"<answer {len(answered)}>"] = body
        for field, piece in (("reasoning", text[:3]), ("content", text[3:])):
            yield {"choices": [{"delta": {field: piece}} if api == "chat" else {"text": piece}]}
        yield {"choices": [{"finish_reason": "length"}]}

    def text_of(body):
        return body.get("prompt") or "".join(each["content"] for each in body["messages"])

    other.answer = answer
    await bench(f"--url {other.url} --api {api} {SMALL} --pause-seconds 0.1 --warmup 0")
    prompts = list(map(text_of, other.bodies))
    assert len(set(prompts)) == 6
    [system] = {prompt[: prompt.index('["path"]')] for prompt in prompts}
    assert len(system.partition("\n")[0].split()) == 40
    added = [
        prompt.removeprefix(start)
        for text, body in answered.items()
        for prompt in prompts
        if prompt.startswith(start := text_of(body) + text) and "<" not in prompt[len(start) :]
    ]
    assert [len(result.split()) for result in added] == [4] * 4
    if api == "chat":
        roles = [each["role"] for each in max(other.bodies, key=lambda b: len(str(b)))["messages"]]
        assert roles == ["system", "user", "assistant", "user", "assistant", "user"]
    run = saved_run()
    for turn in (1, 2):
        first_end = min(each.ended for each in run.requests if each.turn == turn - 1)
        later = [each for each in run.requests if each.turn == turn]
        assert all(each.sent >= each.due >= first_end + 0.049 for each in later)
    assert run.summary.turns.later_cached_share is None


async def test_a_failed_turn_ends_its_conversation(other, bench):
    other.refusal = lambda body: len(other.bodies) == 2 and "no"
    flags = "--pause-seconds 0 --warmup 0 --concurrency 1 --requests 2"
    assert "1 failed: not sent" in await bench(f"--url {other.url} {SMALL} {flags}")
    summary = saved_run().summary
    assert (len(other.bodies), summary.planned, summary.completed, summary.errors) == (5, 6, 4, 2)


def test_first_and_later_turns_have_their_own_figures():
    results = [
        Result(0, 1, events=[9], turn=0, prompt_tokens=100),
        Result(10, 1, events=[11], turn=1, prompt_tokens=200, cached_tokens=150),
        Result(20, 1, events=[23], turn=2, prompt_tokens=300),
    ]
    assert summarize(Run(results, 3, 0, 30)).turns == Turns(spread_ms([9]), spread_ms([1, 3]), 0.3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--turns 2 --rate 1", "--turns cannot be used with --rate"),
        ("--pause-seconds 0", "--pause-seconds needs --turns"),
        ("--turns 5 --system-tokens 9 --tools 0", "(the longest is 1097); lower --turns"),
    ],
)
async def test_bad_flags_are_refused_before_any_load(other, bench, flags, message):
    assert message in await bench(f"--url {other.url} {flags}", 1)
    assert not other.bodies


def test_the_comparison_gives_our_ratio_and_doubts_a_peer_without_a_cache():
    own = Turns(spread_ms([6]), spread_ms([1]), 0.9)
    warning, ratio = agents.verdicts(
        {"kvrelay": own, "vllm": Turns(spread_ms([3]), spread_ms([4]), None)}
    )
    assert warning.startswith("Warning: vllm")
    assert "later turns 0.25 at p50 (target 0.5: met) and 0.25 at p90, first turns 2.00" in ratio
