"""Settles each option that a request left unset, and checks that the workers can serve it."""

import secrets
from collections.abc import Sequence
from typing import Any

from kvrelay.checkpoint import Checkpoint
from kvrelay.errors import StartupError
from kvrelay_gateway.errors import ApiError, at_most, beyond_context, invalid
from kvrelay_gateway.limits import Limits
from kvrelay_gateway.prompts import Encoded, check_token_ids
from kvrelay_gateway.request import Options, Request
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.validation import validate
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.inference_pb2 import TokenIds

MAX_CHOICES = 4096  # Over all of a request's prompts.
MAX_PROMPT_ENTRIES = 4_000_000  # Prompt tokens and their alternatives, over all choices.
_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CHOSEN_BY_A_FORMAT = {
    "min_tokens": "where to end",
    "ignore_eos": "where to end",
    "bad_words": "which tokens may come",
    "allowed_token_ids": "which tokens may come",
}


class Orders:
    def __init__(
        self, settings: GatewaySettings, checkpoint: Checkpoint, eos_ids: frozenset[int]
    ) -> None:
        self._default_max_tokens = settings.default_max_tokens
        self._eos_ids = eos_ids
        self.defaults = _model_defaults(checkpoint) if settings.generation_config == "auto" else {}

    def check_options(self, request: Request, limits: Limits) -> None:
        """All that can be checked before the prompts are tokenized."""
        options, prompts = request.options, request.prompts
        named, counted = ("candidates", "has a length of") if request.candidates else ("n", "is")
        at_most(named, options.n, limits.choices, "the workers' --max-num-seqs", of=counted)
        at_most("n", options.n, MAX_CHOICES // len(prompts), f"there are {len(prompts)} prompts")
        at_most("logprobs", options.logprobs or 0, limits.vocabulary, "the vocabulary")
        at_most("prompt_logprobs", _top_scored(options) or 0, limits.vocabulary, "the same")
        check_token_ids("logit_bias", list(options.logit_bias), limits.vocabulary)
        check_token_ids("stop_token_ids", options.stop_token_ids, limits.vocabulary)
        check_token_ids("allowed_token_ids", options.allowed_token_ids, limits.vocabulary)

    def check_prompts(self, options: Options, prompts: Sequence[Encoded], limits: Limits) -> None:
        """After this, `start` raises for none of them."""
        if options.echo or options.return_token_ids or options.prompt_logprobs is not None:
            top = _top_scored(options) or 0
            entries = sum(len(prompt.ids) for prompt in prompts) * options.n * (1 + top)
            because = "tokens times n times logprobs"
            at_most("prompt", entries, MAX_PROMPT_ENTRIES, because, of="would be reported in")
        for name, choice in _CHOSEN_BY_A_FORMAT.items():
            if prompts[0].grammar.source and getattr(options, name):
                raise invalid(name, f"cannot go with an enforced format, which says {choice}")
        self._check_a_token_is_left(options, prompts[0], limits)
        for prompt in prompts:
            self._max_tokens(options, prompt, limits)

    def start(self, options: Options, prompt: Encoded, limits: Limits, tenant: str) -> pb.Start:
        unset = self.defaults.keys() - options.model_fields_set
        options = options.model_copy(update={name: self.defaults[name] for name in unset})
        scored, seed = _top_scored(options), options.seed
        sampling = pb.Sampling(
            max_tokens=self._max_tokens(options, prompt, limits),
            min_tokens=options.min_tokens,
            stop_tokens=self._stop_tokens(options, limits),
            seed=secrets.randbits(64) if seed is None or seed == -1 else seed % 2**64,
            temperature=options.temperature,
            top_k=options.top_k if 0 < options.top_k < limits.vocabulary else 0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            logit_bias=options.logit_bias,
            top_logprobs=options.logprobs,
            top_prompt_logprobs=scored or 0,
            grammar=prompt.grammar.source,
            grammar_prefix=prompt.grammar.prefix,
            bad_sequences=[TokenIds(ids=ids) for ids in prompt.bad_sequences],
            allowed_tokens=options.allowed_token_ids,
            given=[TokenIds(ids=ids) for ids in prompt.candidates],
        )
        return pb.Start(
            prompt=prompt.ids,
            choices=[pb.Start.Choice(index=index) for index in range(options.n)],
            sampling=sampling,
            score_from=int(scored is not None and len(prompt.ids) > 1),
            cache_salt=tenant + (options.cache_salt or ""),  # All tenants have one length.
            priority=options.priority,
            open_ended=options.max_tokens is None and not prompt.candidates,
        )

    def _max_tokens(self, options: Options, prompt: Encoded, limits: Limits) -> int:
        length, n = len(prompt.ids), options.n
        left, pool_room = limits.context - length, max(limits.pool_room(length, n), 0)
        if prompt.candidates:
            name, least = "candidates", max(map(len, prompt.candidates))
        elif options.max_tokens is not None:
            name, least = "max_tokens", options.max_tokens
            at_most("min_tokens", options.min_tokens, least, "max_tokens")
        else:
            name, least = "min_tokens" if options.min_tokens else "prompt", options.min_tokens or 1
        asks = "is" if name.endswith("_tokens") else "needs room for an answer of length"
        if least > left:
            complaint = f"{asks} {least}, above the limit of {left} (the prompt takes {length})"
            raise beyond_context(name, complaint, limits.context)
        at_most(name, least, pool_room, f"{n} choices share one KV pool", of=asks)
        if prompt.candidates or options.max_tokens is not None:
            return least
        if length + least <= limits.short_context:  # Or the short factors would not be chosen.
            left = limits.short_context - length
        return max(min(self._default_max_tokens, left, pool_room), least)

    def _check_a_token_is_left(self, options: Options, prompt: Encoded, limits: Limits) -> None:
        allowed, banned = set(options.allowed_token_ids), set[int]()
        if options.min_tokens:
            banned |= self._stop_tokens(options, limits)
        if banned >= allowed if allowed else len(banned) == limits.vocabulary:
            raise invalid("stop_token_ids", "leaves no token with which to reach min_tokens")
        banned |= {ids[-1] for ids in prompt.bad_sequences}
        if banned >= allowed if allowed else len(banned) == limits.vocabulary:
            raise invalid("bad_words", "may leave no token to sample")

    def _stop_tokens(self, options: Options, limits: Limits) -> set[int]:
        eos = () if options.ignore_eos else self._eos_ids
        return {id_ for id_ in (*eos, *options.stop_token_ids) if id_ < limits.vocabulary}


def _top_scored(options: Options) -> int | None:
    """How many alternatives each prompt token needs. None if the prompt is not scored."""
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
