"""Turns an API's request into the `Start` messages that workers take.

This is where the gateway applies defaults, and checks that a request fits every worker.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvrelay.cache.keys import digest
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import format_of
from kvrelay.runtime.clock import steady_unix_ns
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.errors import ApiError, at_most, beyond_context, invalid
from kvrelay_gateway.inputs.cache_control import seconds_of
from kvrelay_gateway.inputs.request import Options, Request
from kvrelay_gateway.inputs.validation import validate
from kvrelay_gateway.requests.prompts import PromptTokenizer, TokenizedPrompt, check_token_ids
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.media import MediaPlanner, Plans
from kvrelay_gateway.text.pieces import caching_for
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_proto.v1 import worker_pb2 as pb

MAX_CHOICES = 4096  # Over all of a request's prompts.
MAX_PROMPT_ENTRIES = 4_000_000  # Prompt tokens and their top logprobs, over all choices.
MAX_ROUTED_EXPERTS = 1 << 26  # Those of the prompts' tokens, over all choices.
MOST_PLANNING_SECONDS = 30
LIKELY_ANSWER = 256  # Tokens, for a request with no max_tokens.
_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CHOSEN_BY_A_FORMAT = {
    "min_tokens": "where to end",
    "ignore_eos": "where to end",
    "bad_words": "which tokens may come",
    "allowed_token_ids": "which tokens may come",
}


class ProcessedRequest(NamedTuple):
    options: Options
    prompts: Sequence[TokenizedPrompt]
    max_tokens: Sequence[int]
    """For each prompt."""
    shared: pb.Start
    """What all prompts share. It may be large, so it is copied only as each prompt starts."""

    def expected_tokens(self) -> tuple[int, int]:
        """Those of the prompts and of `max_tokens`, and a guess for answers that have none."""
        prompts, most = sum(len(prompt.ids) for prompt in self.prompts), self.options.max_tokens
        if most is None:
            return prompts, self.options.n * sum(min(n, LIKELY_ANSWER) for n in self.max_tokens)
        return prompts + self.options.n * sum(self.max_tokens), 0

    def start(self, index: int) -> pb.Start:
        ids, seed = self.prompts[index].ids, self.options.seed
        start = _start_with_prompt(ids)
        start.MergeFrom(self.shared)
        start.media.extend(each.described for each in self.prompts[index].media)
        start.arrival_unix_ns = steady_unix_ns()
        start.score_from = int(_scores_prompt(self.options) and len(ids) > 1)
        start.sampling.max_tokens = self.max_tokens[index]
        start.sampling.seed = secrets.randbits(64) if seed is None or seed == -1 else seed % 2**64
        return start


class InputProcessor:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        form = format_of(checkpoint) if settings.max_media else None
        self._planner = MediaPlanner(checkpoint, form, settings.max_video_frames) if form else None
        self._most_media = settings.max_media
        self.prompts = PromptTokenizer(self.tokenizer, ChatTemplate(self.tokenizer, settings, form))
        self._default_max_tokens = settings.default_max_tokens
        self._defaults = _model_defaults(checkpoint) if settings.generation_config == "auto" else {}
        self._defaults["logprobs_mode"] = settings.logprobs_mode

    def process(self, request: Request, limits: Limits, tenant: str) -> ProcessedRequest:
        """It may run on any thread. The request shares cached KV only within its tenant."""
        _check_options(request, limits)
        unset = self._defaults.keys() - request.options.model_fields_set
        options = request.options.model_copy(update={name: self._defaults[name] for name in unset})
        with caching_for(salt := _salt_of(request, tenant)):
            prompts, sampling = self.prompts.encode(
                request,
                limits,
                self._plans(request, limits, salt, must_fit=not request.drops_old_turns),
            )
        _check_prompts(options, prompts, sampling, limits)
        max_tokens = [self._max_tokens(request, len(p.ids), sampling, limits) for p in prompts]
        sampling.MergeFrom(self._sampling(options, limits))
        _check_a_token_is_left(sampling, limits)
        shared = pb.Start(
            choices=[pb.Start.Choice(index=index) for index in range(options.n)],
            sampling=sampling,
            cache_salt=salt,
            priority=options.priority,
            open_ended=_is_open_ended(request),
            retention_seconds=seconds_of(options.prompt_cache_retention),
        )
        if key := options.prompt_cache_key:
            shared.routing_key = digest(salt.encode(), key.encode())
        return ProcessedRequest(options, prompts, max_tokens, shared)

    def tokenize(self, request: Request, limits: Limits, tenant: str) -> Sequence[int]:
        with caching_for(salt := _salt_of(request, tenant)):
            return self.prompts.tokenize(
                request, limits, self._plans(request, limits, salt, must_fit=False)
            )

    def check_media(self, request: Request, limits: Limits) -> None:
        """Refuses what can be refused before any file is fetched or opened."""
        if not (fields := request.attachments):
            return
        if not (self._planner and limits.image_tokens):
            why = "the model takes none" if self._most_media else "--max-media is 0"
            why = "a worker has no vision tower" if self._planner else why
            raise invalid(
                next(iter(fields.values())),
                f"is an image or a video, but only text is served: {why}",
            )
        at_most(
            "messages",
            len(fields),
            self._most_media,
            "--max-media",
            of="has images and videos in a number of",
        )
        for each, field in fields.items():
            if each.role not in ("user", "tool"):
                raise invalid(
                    field, f"is media, which only a user or a tool can send, not {each.role!r}"
                )
        if _scores_prompt(options := request.options):
            name = "return_routed_experts" if options.return_routed_experts else "prompt_logprobs"
            raise invalid(name, "cannot go with images or video, which have no tokens to score")

    def _plans(self, request: Request, limits: Limits, salt: str, *, must_fit: bool) -> Plans:
        self.check_media(request, limits)
        plans, tokens, deadline = {}, 0, time.monotonic() + MOST_PLANNING_SECONDS
        for each, field in request.attachments.items():
            assert self._planner
            if must_fit and tokens > limits.context:
                complaint = f"has at least {tokens} tokens, above the limit of {limits.context}"
                raise beyond_context("messages", complaint, limits.context, tokens)
            if time.monotonic() > deadline:
                limit = f"the limit of {MOST_PLANNING_SECONDS} s for opening a request's files"
                raise invalid(field, f"was not reached within {limit}")
            plans[each] = self._planner.plan(each, field, limits.image_tokens, limits.context, salt)
            tokens += plans[each].tokens
        return plans

    def _sampling(self, options: Options, limits: Limits) -> pb.Sampling:
        eos = () if options.ignore_eos else self.tokenizer.eos_ids
        has_logprobs = options.logprobs is not None
        return pb.Sampling(
            min_tokens=options.min_tokens,
            stop_tokens={id_ for id_ in (*eos, *options.stop_token_ids) if id_ < limits.vocabulary},
            temperature=options.temperature,
            top_k=options.top_k if 0 < options.top_k < limits.vocabulary else 0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            logit_bias=options.logit_bias,
            top_logprobs=options.logprobs or 0
            if options.return_routed_experts
            else options.logprobs,
            processed_logprobs=has_logprobs and options.logprobs_mode == "processed_logprobs",
            routed_experts=options.return_routed_experts,
            top_prompt_logprobs=_top_scored(options) or 0,
            allowed_tokens=options.allowed_token_ids,
        )

    def _max_tokens(
        self, request: Request, length: int, sampling: pb.Sampling, limits: Limits
    ) -> int:
        """Refuses a prompt of this length if its answer would not fit the context or a KV pool."""
        options, open_ended = request.options, _is_open_ended(request)
        if options.max_tokens is not None and not sampling.given:
            at_most("min_tokens", options.min_tokens, options.max_tokens, "max_tokens")
        left, pool_room = limits.context - length, max(limits.pool_room(length, options.n), 0)
        if sampling.given:
            name, least = "candidates", max(len(each.ids) for each in sampling.given)
        elif open_ended:
            name, least = "min_tokens" if options.min_tokens else "prompt", options.min_tokens or 1
        else:
            name, least = "max_tokens", options.max_tokens or 0
        asks = "is" if name.endswith("_tokens") else "needs room for an answer of length"
        if least > left:
            complaint = f"{asks} {least}, above the limit of {left} (the prompt takes {length})"
            raise beyond_context(name, complaint, limits.context)
        at_most(name, least, pool_room, f"{options.n} choices share one KV pool", of=asks)
        if not open_ended:
            return least
        # A longer default would change LongRoPE's mode.
        if options.max_tokens is None and length + least <= limits.short_context:
            left = limits.short_context - length
        return max(min(options.max_tokens or self._default_max_tokens, left, pool_room), least)


def _salt_of(request: Request, tenant: str) -> str:
    """Tenant ids have one length, so this is unambiguous. With no API keys the id is empty."""
    return tenant + (request.options.cache_salt or "")


def _start_with_prompt(ids: Sequence[int]) -> pb.Start:
    """Parses the field from its wire form, since setting it takes a Python call for each token.

    Protobuf lets a varint be longer than it needs to be, so each takes 4 bytes of 7 bits.
    """
    tag = pb.Start.PROMPT_FIELD_NUMBER << 3 | 2  # Packed: a length, and then the values.
    values = np.concatenate([np.array([4 * len(ids)], "<u4"), np.asarray(ids, "<u4")])
    varints = np.full_like(values, 0x00808080)
    for byte in range(4):
        varints |= values << byte & 0x7F << 8 * byte
    return pb.Start.FromString(bytes([tag]) + varints.tobytes())


def _is_open_ended(request: Request) -> bool:
    """Whether its answer may be given less room than it asks for, or than the default."""
    asked = request.options.max_tokens
    return not request.candidates and (asked is None or (asked > 0 and request.lowers_max_tokens))


def _check_options(request: Request, limits: Limits) -> None:
    """Checks all that can be checked before the prompts are tokenized."""
    options, prompts = request.options, request.prompts
    named, counted = ("candidates", "has a length of") if request.candidates else ("n", "is")
    at_most(named, options.n, limits.choices, "the workers' --max-num-seqs", of=counted)
    at_most("n", options.n, MAX_CHOICES // len(prompts), f"there are {len(prompts)} prompts")
    at_most("logprobs", options.logprobs or 0, limits.vocabulary, "the vocabulary")
    at_most("prompt_logprobs", _top_scored(options) or 0, limits.vocabulary, "the same")
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        check_token_ids(name, getattr(options, name), limits.vocabulary)


def _check_prompts(
    options: Options, prompts: list[TokenizedPrompt], sampling: pb.Sampling, limits: Limits
) -> None:
    if options.return_routed_experts:
        if not limits.experts_per_token:
            raise invalid("return_routed_experts", "needs a model that is a mixture of experts")
        entries = sum(len(p.ids) for p in prompts) * options.n * limits.experts_per_token
        because = "tokens times n times experts"
        at_most("prompt", entries, MAX_ROUTED_EXPERTS, because, of="would be reported in")
    if options.echo or options.return_token_ids or options.prompt_logprobs is not None:
        entries = sum(len(p.ids) for p in prompts) * options.n * (1 + (_top_scored(options) or 0))
        because = "tokens times n times logprobs"
        at_most("prompt", entries, MAX_PROMPT_ENTRIES, because, of="would be reported in")
    for name, choice in _CHOSEN_BY_A_FORMAT.items():
        if getattr(options, name) and sampling.grammar:
            raise invalid(name, f"cannot go with an enforced format, which says {choice}")


def _check_a_token_is_left(sampling: pb.Sampling, limits: Limits) -> None:
    allowed = set(sampling.allowed_tokens)
    banned = set(sampling.stop_tokens if sampling.min_tokens else ())
    if banned >= allowed if allowed else len(banned) == limits.vocabulary:
        raise invalid("stop_token_ids", "leaves no token with which to reach min_tokens")
    banned |= {sequence.ids[-1] for sequence in sampling.bad_sequences}
    if banned >= allowed if allowed else len(banned) == limits.vocabulary:
        raise invalid("bad_words", "may leave no token to sample")


def _scores_prompt(options: Options) -> bool:
    """Only a scored token passes every layer, and so takes all of its experts."""
    return options.return_routed_experts or _top_scored(options) is not None


def _top_scored(options: Options) -> int | None:
    """How many top logprobs each prompt token needs. None if the prompt needs no logprobs."""
    wanted = (options.prompt_logprobs, options.logprobs if options.echo else None)
    return max((count for count in wanted if count is not None), default=None)


def _model_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.generation_config()
    try:
        options = validate(Options, {name: config.get(name) for name in _MODEL_DEFAULTS})
    except ApiError as error:
        message = f"in the model's generation config, {error}; --generation-config none ignores it"
        raise StartupError(message) from None
    return options.model_dump(exclude_unset=True)
