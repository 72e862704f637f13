"""Converts between the protocol's messages and the engine's types, and validates requests."""

import math
from collections.abc import Sequence
from typing import Any

from kvrelay.cache.keys import medium_key, root_of
from kvrelay.cache.proto import capacity_of
from kvrelay.cache.specs import blocks_for
from kvrelay.media.limits import MAX_MEDIUM_TOKENS
from kvrelay.runtime.keepalive import periods_in
from kvrelay.scheduler.events import Scored
from kvrelay.scheduler.media import Medium, PlacedTile
from kvrelay.scheduler.request import Adapter, EngineRequest, Finish, SamplingParams
from kvrelay.worker.prompt_field import highest_token_of, prompt_of
from kvrelay_kernels.sampled import Logprobs
from kvrelay_proto.v1 import inference_pb2
from kvrelay_proto.v1 import worker_pb2 as pb

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
    Finish.STOP_TOKEN: inference_pb2.FINISH_REASON_STOP_TOKEN,
}
# The fields that have the same name and value in pb.Sampling and in SamplingParams.
_SAME_FIELDS = ["max_tokens", "min_tokens", "seed", "temperature", "top_k", "top_p", "min_p"]
_SAME_FIELDS += ["repetition_penalty", "frequency_penalty", "presence_penalty"]
_SAME_FIELDS += ["top_prompt_logprobs", "grammar", "processed_logprobs", "routed_experts"]


def request_from(start: pb.Start, info: pb.WorkerInfo, computes_from: int) -> EngineRequest:
    """Raises ValueError for a request that could never finish here, or that would fail a step."""
    asked, vocabulary = start.sampling, info.vocabulary
    origin = start.prompt_numerics_id if computes_from else info.numerics_id
    cached = info.cache_space and not start.skip_cache
    short_rope = len(start.prompt) + asked.max_tokens <= info.short_context
    root = root_of(info.cache_space, origin, start.cache_salt, short_rope, start.adapter.digest)
    request = EngineRequest(
        prompt_of(start),
        SamplingParams(
            **{name: getattr(asked, name) for name in _SAME_FIELDS},
            stop_tokens=frozenset(asked.stop_tokens),
            logit_bias=dict(asked.logit_bias),
            top_logprobs=asked.top_logprobs if asked.HasField("top_logprobs") else None,
            grammar_prefix=list(asked.grammar_prefix),
            banned_after=_banned_after(asked),
            allowed=_mask_of(asked.allowed_tokens, vocabulary),
            given=[list(tokens.ids) for tokens in asked.given],
        ),
        {choice.index: list(choice.generated) for choice in start.choices},
        start.arrival_unix_ns,
        start.score_from or None,
        start.priority,
        root if cached else b"",
        caches_answer=origin == info.numerics_id,
        retention=periods_in(start.retention_seconds),
        computes_from=computes_from,
        paused=True,
        media=media_from(start, info),
        adapter=_adapter_from(start.adapter, info) if start.HasField("adapter") else None,
        **tenancy_of(start),
    )
    answers = start.part != pb.PART_PROMPT and asked.max_tokens
    length, sequences = len(request.prompt), len(request.choices) if answers else 1
    if not length or not request.choices:
        raise ValueError("there is no prompt, or no choice")
    _at_most("the number of choices", sequences, info.max_sequences)
    _at_most("max_tokens", asked.max_tokens, capacity_of(info).longest_request(sequences) - length)
    _at_most("score_from", start.score_from, length - 1)
    for medium in request.media[-1:]:
        _at_most("the end of a medium", medium.tiles[-1].end, length - 1)
        _at_most("score_from, with media,", start.score_from, 0)
    _at_most("top_logprobs", max(asked.top_logprobs, asked.top_prompt_logprobs), vocabulary)
    in_sampling = asked.stop_tokens, asked.logit_bias, asked.grammar_prefix
    sequences_in_sampling = (each.ids for each in (*asked.given, *asked.bad_sequences))
    highest = [highest_token_of(start)]
    for tokens in (highest, *in_sampling, *request.choices.values(), *sequences_in_sampling):
        _at_most("a token id", max(tokens, default=0), vocabulary - 1)
    if asked.routed_experts and not info.experts_per_token:
        raise ValueError("the model has no experts to report")
    _check_sampling(request)
    return request


def tenancy_of(start: pb.Start) -> dict[str, Any]:
    """The request's fields that name its tenant."""
    if not 0 <= start.tenant_weight < math.inf:
        raise ValueError(f"the tenant's weight is {start.tenant_weight}")
    return {"tenant": start.tenant, "weight": start.tenant_weight or 1}


def media_from(start: pb.Start, info: pb.WorkerInfo) -> list[Medium]:
    """Raises ValueError for any that the worker's tower or steps could not take."""
    media, end, vision = [], 0, info.vision
    for given in start.media:
        tiles = [PlacedTile(tile.start, tile.rows, tile.columns) for tile in given.tiles]
        for tile in tiles:
            _at_most("a tile's number of tokens", tile.tokens, vision.max_tile_tokens)
            if tile.start < end or not tile.tokens:
                raise ValueError("a tile is empty, or out of order")
            end = tile.end
        if not tiles:
            raise ValueError("a medium has no tile")
        media.append(
            Medium(medium_key(given.digest, start.encoder_numerics_id), tiles, vision.bidirectional)
        )
        _at_most("a medium's number of tokens", media[-1].tokens, MAX_MEDIUM_TOKENS)
    return media


def sampled_event(
    attempt: int,
    choice: int,
    position: int,
    token_id: int,
    logprobs: Logprobs | None,
    finish: Finish | None,
) -> pb.Event:
    """It runs for every token. Setting fields in place saves copying a message."""
    token = (event := pb.Event()).token
    event.attempt, token.position, token.token_id = attempt, position, token_id
    if choice or finish:
        token.choice, token.finish_reason = choice, _FINISH_REASONS[finish]
    if logprobs:
        _add_logprobs(token, logprobs)
    return event


def scored_from(event: Scored) -> pb.Token:
    token = pb.Token(position=event.position, token_id=event.request.prompt[event.position])
    _add_logprobs(token, event.logprobs)
    return token


def _add_logprobs(token: pb.Token, logprobs: Logprobs) -> None:
    token.logprob, top, token.rank, token.experts = logprobs
    for other, logprob in top:
        token.top_logprobs.add(token_id=other, logprob=logprob)


def _adapter_from(given: pb.Adapter, info: pb.WorkerInfo) -> Adapter:
    _at_most("the adapter's number of parameters", given.parameters or 1, info.adapter_parameters)
    return Adapter(given.digest, given.config, given.file_bytes, given.parameters)


def _banned_after(asked: pb.Sampling) -> dict[int, dict[tuple[int, ...], list[int]]]:
    banned: dict[int, dict[tuple[int, ...], list[int]]] = {}
    for sequence in asked.bad_sequences:
        *before, last = sequence.ids
        banned.setdefault(len(before), {}).setdefault(tuple(before), []).append(last)
    return banned


def _mask_of(tokens: Sequence[int], vocabulary: int) -> bytes | None:
    if not tokens:
        return None
    _at_most("a token id", max(tokens), vocabulary - 1)
    mask = bytearray(4 * blocks_for(vocabulary, 32))  # Kernels read it in words of 32 bits.
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def _check_sampling(request: EngineRequest) -> None:
    sampling, given = request.sampling, request.sampling.given
    numbers = (*vars(sampling).values(), *sampling.logit_bias.values())
    if not all(math.isfinite(number) for number in numbers if isinstance(number, float)):
        raise ValueError("a number is not finite")
    if sampling.grammar and (sampling.min_tokens or sampling.banned_after or sampling.allowed):
        raise ValueError("min_tokens or a ban may leave a grammar no token")
    if request.computes_from and not sampling.max_tokens:
        raise ValueError("there is no token to answer with")
    _at_most("a given choice's length", max(map(len, given), default=0), sampling.max_tokens)
    for index, generated in request.choices.items():
        if given:
            _at_most("a choice's index", index, len(given) - 1)
        most = len(given[index]) if given else max(sampling.max_tokens, 1)
        _at_most("a choice's length", len(generated), most - 1)


def _at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, above this worker's limit of {limit}")
