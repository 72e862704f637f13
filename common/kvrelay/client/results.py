"""The types of a response. A streamed delta and a whole choice are the same type."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from kvrelay_proto.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_STOP_TOKEN: "stop",
    pb.FINISH_REASON_STOP_STRING: "stop",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """The prompt tokens that were found in the prefix cache."""
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top_logprobs: dict[int, float]
    """The likeliest tokens at that position, best first."""


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str
    """JSON. In a stream, the next part of it; only a call's first piece has its id and name."""


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Logprob]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob]
    """From the prompt's second token on. Only a prompt's first choice has them."""
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The request's own stop string or stop token, if one ended it."""
    routed_experts: bytes = b""
    """With `return_routed_experts`: int32 as [token][layer][top k], without the last token."""

    @property
    def message(self) -> dict[str, Any]:
        """The choice as the next message of its chat."""
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


@dataclass(frozen=True)
class Timing:
    ttft_ms: float
    stages_ms: dict[str, float]
    """In order. They add up to `ttft_ms`."""
    trace_id: str


@dataclass(frozen=True)
class Result:
    request_id: str
    choices: list[Choice]
    usage: Usage
    timing: Timing | None
    """With `return_timing`."""
    numerics_changed: bool = False
    """It resumed on workers with other numerics, so its later tokens may not be reproducible."""
    system_fingerprint: str = ""
    """Identifies the weights and numerics that produced it."""
    weight_version: str = ""
    """The name of the weights, if they came by an update."""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


@dataclass(frozen=True)
class Score:
    text: str
    logprob: float
    """Summed over its tokens."""
    token_count: int


@dataclass(frozen=True)
class Selection:
    request_id: str
    index: int
    text: str
    scores: list[Score]
    usage: Usage
    numerics_changed: bool = False
    system_fingerprint: str = ""
    weight_version: str = ""


def is_keepalive(response: pb.GenerateResponse) -> bool:
    return not (response.HasField("token_id") or response.finish_reason or response.prompt_logprobs)


def choice_from(responses: Sequence[pb.GenerateResponse]) -> Choice:
    pieces = (piece for response in responses for piece in response.tool_calls)
    calls = (list(each) for _, each in itertools.groupby(pieces, lambda piece: piece.index))
    stop = responses[-1].WhichOneof("stop_reason")
    return Choice(
        responses[0].index,
        "".join(response.text for response in responses),
        "".join(response.reasoning for response in responses),
        [ToolCall(c[0].index, c[0].id, c[0].name, "".join(p.arguments for p in c)) for c in calls],
        [response.token_id for response in responses if response.HasField("token_id")],
        _logprobs(response for response in responses if response.HasField("logprob")),
        [token for response in responses for token in response.prompt_token_ids],
        _logprobs(entry for response in responses for entry in response.prompt_logprobs),
        _FINISH_REASONS.get(responses[-1].finish_reason),
        stop and getattr(responses[-1], stop),
        responses[-1].routed_experts,
    )


def result_from(responses: Sequence[pb.GenerateResponse]) -> Result:
    in_order = sorted(responses, key=lambda response: response.index)
    choices = itertools.groupby(in_order, lambda response: response.index)
    last, timings = responses[-1], (r.timing for r in responses if r.HasField("timing"))
    return Result(
        last.request_id,
        [choice_from(list(c)) for _, c in choices],
        _usage(last.usage),
        next(map(_timing, timings), None),
        last.numerics_changed,
        last.system_fingerprint,
        last.weight_version,
    )


def selection_from(response: pb.SelectResponse, candidates: Sequence[str]) -> Selection:
    pairs = zip(candidates, response.scores, strict=True)
    scores = [Score(text, score.logprob, score.token_count) for text, score in pairs]
    return Selection(
        response.request_id,
        response.index,
        response.text,
        scores,
        _usage(response.usage),
        response.numerics_changed,
        response.system_fingerprint,
        response.weight_version,
    )


def _logprobs(entries: Iterable[pb.GenerateResponse | pb.PromptLogprob]) -> list[Logprob]:
    return [
        Logprob(e.token_id, e.logprob, {top.token_id: top.logprob for top in e.top_logprobs})
        for e in entries
    ]


def _timing(timing: pb.Timing) -> Timing:
    return Timing(timing.ttft_ms, {each.name: each.ms for each in timing.stages}, timing.trace_id)


def _usage(usage: pb.Usage) -> Usage:
    return Usage(*(getattr(usage, field.name) for field in fields(Usage)))
