"""Between the protocol's messages and the engine's own types."""

from collections.abc import Iterable

from kvrelay.engine.job import Finish, Job, Part, Sampled, Sampling
from kvrelay.engine.scheduler import Capacity
from kvrelay.kv.pool import room_per_choice
from kvrelay_proto.v1 import inference_pb2
from kvrelay_proto.v1 import worker_pb2 as pb

PARTS = {pb.PART_PROMPT: Part.PROMPT, pb.PART_ANSWER: Part.ANSWER, pb.PART_WHOLE: Part.WHOLE}

_FINISH_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
    Finish.STOP_TOKEN: inference_pb2.FINISH_REASON_STOP_TOKEN,
}


def job_from(start: pb.Start, capacity: Capacity, vocabulary: int) -> Job:
    """Raises ValueError for a job that could never finish here, or that would fail a step."""
    asked = start.sampling
    job = Job(
        PARTS[start.part],
        list(start.prompt),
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
        ),
        {choice.index: list(choice.generated) for choice in start.choices},
        start.arrival_unix_ns,
    )
    length, sequences = len(job.prompt), 1 if job.part is Part.PROMPT else len(job.choices)
    if not length or not job.choices:
        raise ValueError("there is no prompt, or no choice")
    room = room_per_choice(length, sequences, capacity.blocks, capacity.block_size)
    _at_most("the number of choices", sequences, capacity.max_sequences)
    _at_most("max_tokens", asked.max_tokens, min(room, capacity.max_context - length))
    _at_most("a choice's length", max(map(len, job.choices.values())), asked.max_tokens - 1)
    _at_most("top_logprobs", asked.top_logprobs, vocabulary)
    tokens: Iterable[int]
    for tokens in (job.prompt, asked.stop_tokens, asked.logit_bias, *job.choices.values()):
        _at_most("a token id", max(tokens, default=0), vocabulary - 1)
    return job


def token_from(note: Sampled) -> pb.Token:
    token = pb.Token(
        choice=note.choice,
        position=note.position,
        token_id=note.pick.token,
        logprob=note.pick.logprob,
        finish_reason=_FINISH_REASONS[note.finish],
    )
    for token_id, logprob in note.pick.top:
        token.top_logprobs.add(token_id=token_id, logprob=logprob)
    return token


def _at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, above this worker's limit of {limit}")
