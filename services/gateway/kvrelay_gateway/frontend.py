"""The way in that both APIs share: tokenizes a request, checks that it fits, and submits it."""

import asyncio
import reprlib
import secrets
import time
import uuid
from collections.abc import Sequence

from kvrelay.keepalive import periods_in
from kvrelay_gateway.answer import Answer
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.request import Chat, Options, Request
from kvrelay_gateway.routing import Limits
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tokenizer import Tokenizer
from kvrelay_proto.v1 import worker_pb2 as pb

INLINE_CHARACTERS = 2000  # Longer text is tokenized off the event loop, so that streams go on.


class Frontend:
    def __init__(self, settings: GatewaySettings, tokenizer: Tokenizer, cluster: Cluster) -> None:
        self.model_name = settings.model
        self.cluster = cluster
        self.settings = settings
        self.answers: set[Answer] = set()
        """Those whose callers are still being written to."""
        self._tokenizer = tokenizer
        self._tokenizing = 0

    def tick(self) -> None:
        keepalive_periods = periods_in(self.settings.keepalive_seconds)
        for answer in self.answers:
            answer.tick(keepalive_periods)

    @property
    def open_requests(self) -> int:
        return len(self.answers) + self._tokenizing

    async def submit(self, request: Request) -> Answer:
        arrival = time.time_ns()
        if request.model and request.model != self.model_name:
            message = (
                f"model is {reprlib.repr(request.model)}, but only {self.model_name!r} is served"
            )
            raise ApiError(Problem.NOT_FOUND, message, "model")
        limits, options = self.cluster.limits(), request.options
        if self.open_requests >= (most := self.settings.max_requests):
            message = f"the gateway is at capacity: {most} requests are open (--max-requests)"
            raise ApiError(Problem.OVERLOADED, message)
        self._tokenizing += 1
        try:
            prompt = await self._tokenize(request.prompt, limits)
        finally:
            self._tokenizing -= 1
        sampling = self._sampling(options, len(prompt), limits)

        answer = Answer(request.id or uuid.uuid4().hex, prompt, options, self._tokenizer)
        start = pb.Start(
            request_id=answer.id,
            arrival_unix_ns=arrival,
            prompt=prompt,
            choices=[pb.Start.Choice(index=index) for index in range(options.n)],
            sampling=sampling,
        )
        if sampling.max_tokens:
            answer.abort = self.cluster.dispatcher.submit(start, answer).end
        else:
            answer.end_empty()
        self.answers.add(answer)
        answer.on_close = lambda: self.answers.remove(answer)
        return answer

    async def _tokenize(self, prompt: str | Sequence[int] | Chat, limits: Limits) -> Sequence[int]:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, str | Chat):
            if isinstance(prompt, Chat):
                size = sum(len(message.content) + 1 for message in prompt.messages)
            else:
                size = len(prompt)
            most = limits.context * self._tokenizer.longest_token
            because = f"more cannot fit the context of {limits.context} tokens"
            at_most(field, size, most, because, of="has a length in characters of")
            inline = size <= INLINE_CHARACTERS
            prompt = (
                self._encode(prompt) if inline else await asyncio.to_thread(self._encode, prompt)
            )
        if not prompt:
            raise invalid(field, "is empty")
        at_most(field, len(prompt), limits.context, "the context", of="has a length in tokens of")
        _check_token_ids(field, prompt, limits)
        return prompt

    def _encode(self, prompt: str | Chat) -> list[int]:
        tokenizer = self._tokenizer
        return (
            tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
        )

    def _sampling(self, options: Options, prompt: int, limits: Limits) -> pb.Sampling:
        at_most("n", options.n, limits.choices, "the workers' --max-num-seqs")
        at_most("logprobs", options.logprobs or 0, limits.vocabulary, "the vocabulary")
        _check_token_ids("logit_bias", list(options.logit_bias), limits)
        _check_token_ids("stop_token_ids", options.stop_token_ids, limits)

        room, because = min(
            (
                limits.context - prompt,
                f"the prompt takes {prompt} of {limits.context} context tokens",
            ),
            (max(limits.pool_room(prompt, options.n), 0), f"{options.n} choices share one KV pool"),
            key=lambda limit: limit[0],
        )
        max_tokens = options.max_tokens
        if max_tokens is None:
            if not room:
                raise invalid("prompt", f"leaves no room for an answer ({because})")
            at_most("min_tokens", options.min_tokens, room, because)
            max_tokens = max(min(self.settings.default_max_tokens, room), options.min_tokens)
        at_most("max_tokens", max_tokens, room, because)
        at_most("min_tokens", options.min_tokens, max_tokens, "max_tokens")

        eos = () if options.ignore_eos else self._tokenizer.eos_ids
        stop_tokens = {id_ for id_ in (*eos, *options.stop_token_ids) if id_ < limits.vocabulary}
        if options.min_tokens and len(stop_tokens) == limits.vocabulary:
            raise invalid("stop_token_ids", "leaves no token with which to reach min_tokens")
        return pb.Sampling(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            stop_tokens=stop_tokens,
            seed=secrets.randbits(64)
            if options.seed in (None, -1)
            else (options.seed or 0) % 2**64,
            temperature=options.temperature,
            top_k=options.top_k if 0 < options.top_k < limits.vocabulary else 0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            logit_bias=options.logit_bias,
            top_logprobs=options.logprobs,
        )


def _check_token_ids(field: str, ids: Sequence[int], limits: Limits) -> None:
    if min(ids, default=0) < 0:
        raise invalid(field, f"has the token id {min(ids)}, below the limit of 0")
    at_most(
        field, max(ids, default=0), limits.vocabulary - 1, "the vocabulary", of="has the token id"
    )
