"""Between the protocol's messages and the engine's own types."""

import math
from array import array
from collections.abc import Iterable, Sequence

from kvrelay.engine.job import Finish, Job, Part, Sampled, Sampling, Scored
from kvrelay.kv.keys import root_of
from kvrelay.kv.pool import blocks_for, room_per_choice
from kvrelay_kernels.draw import Pick
from kvrelay_proto.v1 import inference_pb2
from kvrelay_proto.v1 import worker_pb2 as pb

PARTS = {pb.PART_PROMPT: Part.PROMPT, pb.PART_ANSWER: Part.ANSWER, pb.PART_WHOLE: Part.WHOLE}

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
    Finish.STOP_TOKEN: inference_pb2.FINISH_REASON_STOP_TOKEN,
}


def job_from(start: pb.Start, info: pb.WorkerInfo) -> Job:
    """Raises ValueError for a job that could never finish here, or that would fail a step."""
    asked, vocabulary = start.sampling, info.vocabulary
    origin = start.prompt_numerics_id if start.part == pb.PART_ANSWER else info.numerics_id
    cached = info.cache_space and not start.skip_cache
    short_rope = len(start.prompt) + asked.max_tokens <= info.short_context
    job = Job(
        PARTS[start.part],
        array("I", start.prompt),  # A list would take ten times the memory.
        Sampling(
            max_tokens=asked.max_tokens,
            min_tokens=asked.min_tokens,
            stop_tokens=frozenset(asked.stop_tokens),
            seed=asked.seed,
            temperature=asked.temperature,
            top_k=asked.top_k,
            top_p=asked.top_p,
            min_p=asked.min_p,
            repetition_penalty=asked.repetition_penalty,
            frequency_penalty=asked.frequency_penalty,
            presence_penalty=asked.presence_penalty,
            logit_bias=dict(asked.logit_bias),
            top_logprobs=asked.top_logprobs if asked.HasField("top_logprobs") else None,
            top_prompt_logprobs=asked.top_prompt_logprobs,
            grammar=asked.grammar,
            grammar_prefix=list(asked.grammar_prefix),
            banned_after=_banned_after(asked),
            allowed=_mask_of(asked.allowed_tokens, vocabulary),
            given=[list(tokens.ids) for tokens in asked.given],
        ),
        {choice.index: list(choice.generated) for choice in start.choices},
        start.arrival_unix_ns,
        start.score_from or None,
        start.priority,
        root_of(info.cache_space, origin, start.cache_salt, short_rope) if cached else b"",
        caches_answer=origin == info.numerics_id,
        paused=True,
    )
    length, sequences = len(job.prompt), len(job.choices) if job.answers else 1
    if not length or not job.choices:
        raise ValueError("there is no prompt, or no choice")
    room = room_per_choice(length, sequences, info.kv_blocks_total, info.block_size)
    _at_most("the number of choices", sequences, info.max_sequences)
    _at_most("max_tokens", asked.max_tokens, min(room, info.max_context - length))
    _at_most("score_from", start.score_from, length - 1)
    _at_most("top_logprobs", max(asked.top_logprobs, asked.top_prompt_logprobs), vocabulary)
    tokens: Iterable[int]
    lists = (*job.choices.values(), *job.sampling.given, *(s.ids for s in asked.bad_sequences))
    for tokens in (job.prompt, asked.stop_tokens, asked.logit_bias, asked.grammar_prefix, *lists):
        _at_most("a token id", max(tokens, default=0), vocabulary - 1)
    _check_sampling(job)
    return job


def sampled_from(note: Sampled) -> pb.Token:
    token = _token_from(note.position, note.pick)
    token.choice, token.finish_reason = note.choice, _FINISH_REASONS[note.finish]
    return token


def scored_from(note: Scored) -> pb.Token:
    return _token_from(note.position, note.pick)


def _token_from(position: int, pick: Pick) -> pb.Token:
    token = pb.Token(position=position, token_id=pick.token, logprob=pick.logprob, rank=pick.rank)
    for token_id, logprob in pick.top:
        token.top_logprobs.add(token_id=token_id, logprob=logprob)
    return token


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


def _check_sampling(job: Job) -> None:
    sampling, given = job.sampling, job.sampling.given
    numbers = (*vars(sampling).values(), *sampling.logit_bias.values())
    if not all(math.isfinite(number) for number in numbers if isinstance(number, float)):
        raise ValueError("a number is not finite")
    if sampling.grammar and (sampling.min_tokens or sampling.banned_after or sampling.allowed):
        raise ValueError("min_tokens or a ban may leave a grammar no token")
    if job.part is Part.ANSWER and not job.answers:
        raise ValueError("there is no token to answer with")
    _at_most("a given choice's length", max(map(len, given), default=0), sampling.max_tokens)
    for index, generated in job.choices.items():
        if given:
            _at_most("a choice's index", index, len(given) - 1)
        most = len(given[index]) if given else max(sampling.max_tokens, 1)
        _at_most("a choice's length", len(generated), most - 1)


def _at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, above this worker's limit of {limit}")
