"""Turns a request's prompts into checked token ids. All of it may run off the event loop."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvrelay_gateway.errors import CONTEXT_EXCEEDED, ApiError, at_most, beyond_context, invalid
from kvrelay_gateway.inputs.request import Chat, Options, Prompt, Request
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.text import truncation
from kvrelay_gateway.text.chat import ChatTemplate, EncodedPrompt
from kvrelay_gateway.text.grammar import GrammarCompiler
from kvrelay_gateway.text.media import Plans
from kvrelay_gateway.text.pieces import stopping_after
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_gateway.text.reply_form import ReplyForm
from kvrelay_gateway.text.stops import TextStream
from kvrelay_gateway.text.tokenizer import Tokenizer, special_tokens_around
from kvrelay_proto.v1.worker_pb2 import Sampling

# Text has about 4 characters to a token. Far longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_BAD_WORDS_CHARACTERS = 1 << 16
MAX_BRACKETS = 1 << 18  # In a chat, or twice the context if that is more.
# Each of these is raised to what could fit the context, if that is more.
MAX_TRUNCATED_CHARACTERS = 1 << 22
MAX_TOKENIZED_CHARACTERS = 1 << 20
MAX_TOKENIZED_TOKENS = 1 << 22
MAX_DETOKENIZED_TOKENS = 1 << 18

_Tokenized = tuple[Prompt, EncodedPrompt]
"""A prompt after any truncation, and its tokens."""


class TokenizedPrompt(NamedTuple):
    ids: Sequence[int]
    echo: str
    """The text that each of its choices begins with."""
    form: ReplyForm
    hidden_ids: frozenset[int]
    """Tokens that add nothing to a choice's text."""
    media: Sequence[PlacedMedium] = ()


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._grammars = GrammarCompiler(tokenizer, template.markers.ids)

    def encode(
        self, request: Request, limits: Limits, plans: Plans
    ) -> tuple[list[TokenizedPrompt], Sampling]:
        """Also returns the sampling parameters that needed the tokenizer, which all prompts share.

        A chat, or a prompt with candidates, is always the only prompt of its request.
        """
        options, sampling, prompts = request.options, Sampling(), []
        for prompt in request.prompts:
            if options.truncate_prompt_tokens is None and not request.drops_old_turns:
                _check_size(_field_of(prompt), prompt, limits)
        for bad in self._bad_sequences(options.bad_words, limits):
            sampling.bad_sequences.add(ids=bad)
        for prompt in request.prompts:
            spaces = ""  # Trailing spaces move to the candidates, whose first tokens include them.
            if isinstance(prompt, str) and request.candidates and (bare := prompt.rstrip(" ")):
                prompt, spaces = bare, prompt[len(bare) :]
            prompt, (ids, form, media) = self._fit(prompt, request, limits, plans)
            _check_ids(_field_of(prompt), ids, limits)
            form = self._grammars.form_under(options.structured_outputs, form)
            # An array takes a ninth of a list's memory, but cannot be written as JSON.
            ids = list(ids) if options.return_token_ids else array("I", ids)
            echo = self._echo(prompt) if options.echo else ""
            hidden = self._hidden_ids(prompt, form) if options.skip_special_tokens else frozenset()
            prompts.append(TokenizedPrompt(ids, echo, form, hidden, media))
        sampling.grammar, prefix = self._grammars.compile(options.structured_outputs, form)
        sampling.grammar_prefix.extend(prefix)
        for text in request.candidates:
            sampling.given.add(ids=self._candidate(spaces + text, limits))
        return prompts, sampling

    def _tokenize(self, prompt: Prompt, options: Options, plans: Plans) -> EncodedPrompt:
        if isinstance(prompt, Chat):
            if options.add_special_tokens and "add_special_tokens" in options.model_fields_set:
                raise invalid("add_special_tokens", "is for text: a chat's template writes its own")
            return self._template.encode(prompt, bool(options.structured_outputs), plans)
        if isinstance(prompt, str):
            return EncodedPrompt(
                self._tokenizer.encode(prompt, options.add_special_tokens), ReplyForm()
            )
        return EncodedPrompt(prompt, ReplyForm())

    def tokenize(self, request: Request, limits: Limits, plans: Plans) -> Sequence[int]:
        """For /tokenize. The prompt need not fit the context: callers ask to find that out."""
        [prompt], because = request.prompts, "the most that is tokenized"
        most, field = max(MAX_TOKENIZED_CHARACTERS, _most_characters(limits)), _field_of(prompt)
        text = prompt.model_dump_json(exclude_defaults=True) if isinstance(prompt, Chat) else prompt
        at_most(field, len(text), most, because, of="has a length in characters of")
        if isinstance(prompt, Chat):
            _check_chat(prompt, most, limits)
        most = max(MAX_TOKENIZED_TOKENS, limits.context)
        with stopping_after(most) as limit:
            ids = self._tokenize(prompt, request.options, plans).ids
        if limit.reached or len(ids) > most:
            raise invalid(field, f"has more tokens than the limit of {most} ({because})")
        return list(ids)

    def detokenize(self, ids: Sequence[int], limits: Limits) -> str:
        most = max(MAX_DETOKENIZED_TOKENS, limits.context)
        at_most("tokens", len(ids), most, "the most that is detokenized", of="has a length of")
        check_token_ids("tokens", ids, limits.vocabulary)
        return self._tokenizer.decode(ids)

    def _fit(self, prompt: Prompt, request: Request, limits: Limits, plans: Plans) -> _Tokenized:
        """Truncates the prompt if the request asks for that, and otherwise refuses a long one."""
        options = request.options
        if (keep := truncation.tokens_to_keep(options, limits.context)) is not None:
            if plans:
                raise invalid(
                    "truncate_prompt_tokens", "cannot go with images or video, which it would cut"
                )
            return self._last_tokens(prompt, options, keep, limits)
        if request.drops_old_turns and isinstance(prompt, Chat):
            return self._last_turns(prompt, options, limits, plans)
        return self._whole(prompt, options, limits, plans)

    def _whole(self, prompt: Prompt, options: Options, limits: Limits, plans: Plans) -> _Tokenized:
        with stopping_after(limits.context) as limit:
            ids = (encoded := self._tokenize(prompt, options, plans)).ids
        if limit.reached:
            complaint = f"has at least {len(ids)} tokens, above the limit of {limits.context}"
            raise beyond_context(_field_of(prompt), complaint, limits.context, len(ids))
        return prompt, encoded

    def _last_tokens(
        self, prompt: Prompt, options: Options, keep: int, limits: Limits
    ) -> _Tokenized:
        """As in vLLM, a text keeps its BOS, which counts among the tokens."""
        if isinstance(prompt, Chat):
            characters = most = _most_truncated(limits)
            while characters > 4 * keep and _excess(prompt, most, limits):
                characters //= 2
                prompt = truncation.with_last_characters(prompt, characters)
            _check_chat(prompt, most, limits)
        with stopping_after(keep, from_end=True):
            ids, form, _ = encoded = self._tokenize(prompt, options, {})
        if len(ids) <= keep:
            return prompt, encoded
        adds = isinstance(prompt, str) and options.add_special_tokens
        first = special_tokens_around(self._tokenizer.backend)[0] if adds else []
        first = first if len(first) < keep else []
        rest = ids[len(ids) - keep + len(first) :]
        return prompt if isinstance(prompt, Chat) else rest, EncodedPrompt([*first, *rest], form)

    def _last_turns(self, chat: Chat, options: Options, limits: Limits, plans: Plans) -> _Tokenized:
        most = truncation.longest_prompt(options, limits.context)
        try:
            _check_size("messages", chat, limits)
            if len((whole := self._whole(chat, options, limits, plans))[1].ids) <= most:
                return whole
        except ApiError as error:
            if error.code != CONTEXT_EXCEEDED:
                raise

        def length_of(tried: Chat) -> int:
            _check_chat(tried, _most_truncated(limits), limits)
            with stopping_after(4 * limits.context):
                return len(self._tokenize(tried, options, plans).ids)

        if options.max_tokens is None:
            room = min(limits.context // 8, truncation.MOST_ROOM_FOR_ANSWER)
            most = min(most, limits.context - room)
        fitted = truncation.TurnDropper(self._tokenizer, length_of, chat, plans).fitted(most)
        return self._whole(fitted, options, limits, plans)

    def _candidate(self, text: str, limits: Limits) -> Sequence[int]:
        _check_size("candidates", text, limits)
        _check_ids("candidates", ids := self._template.markers.encode_continuation(text), limits)
        return ids

    def _bad_sequences(self, words: Sequence[str], limits: Limits) -> list[tuple[int, ...]]:
        """Each word's tokens, both after a space and directly after other text."""
        size, counted = sum(map(len, words)), "has a length in characters of"
        at_most("bad_words", size, MAX_BAD_WORDS_CHARACTERS, "all words together", of=counted)
        spellings = set[tuple[int, ...]]()
        for word in filter(None, map(str.lstrip, words)):
            spellings.add(tuple(self._tokenizer.encode(word, add_special_tokens=False)))
            for text in (word, f" {word}"):
                spellings.add(tuple(self._template.markers.encode_continuation(text)))
        return sorted(ids for ids in spellings if ids and max(ids) < limits.vocabulary)

    def _echo(self, prompt: Prompt) -> str:
        if isinstance(prompt, Chat):
            return prompt.messages[-1].content if prompt.messages[-1].role == "assistant" else ""
        if isinstance(prompt, str):
            return prompt
        return TextStream(()).push(b"".join(map(self._tokenizer.bytes_of, prompt)))

    def _hidden_ids(self, prompt: Prompt, form: ReplyForm) -> frozenset[int]:
        if not isinstance(prompt, Chat):
            return self._tokenizer.special_ids
        return self._template.turn_ids - self._template.markers.ids_in(form.markers)


def _most_characters(limits: Limits) -> int:
    return limits.context * MAX_CHARACTERS_PER_TOKEN


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _most_truncated(limits: Limits) -> int:
    return max(_most_characters(limits), MAX_TRUNCATED_CHARACTERS)


def _check_size(name: str, prompt: Prompt, limits: Limits) -> None:
    if isinstance(prompt, Chat):
        _check_chat(prompt, _most_characters(limits), limits)
        return
    is_text = isinstance(prompt, str)
    unit, most = ("characters", _most_characters(limits)) if is_text else ("tokens", limits.context)
    if len(prompt) > most:
        complaint = f"has a length in {unit} of {len(prompt)}, above the limit of {most}"
        raise beyond_context(name, complaint, limits.context, 0 if is_text else len(prompt))


def _check_chat(chat: Chat, most: int, limits: Limits) -> None:
    """Refuses a chat that would take too much memory to render. `most` is in characters."""
    if complaint := _excess(chat, most, limits):
        raise beyond_context("messages", complaint, limits.context)


def _excess(chat: Chat, most: int, limits: Limits) -> str:
    # Writing out a huge chat would hold the GIL for long, and its texts alone may be too much.
    length = sum(len(message.content) for message in chat.messages)
    text = "" if length > most else chat.model_dump_json(exclude_defaults=True)
    if (length := max(length, len(text))) > most:
        return f"has a length in characters of {length}, above the limit of {most}"
    # Either may begin a marker, so it is rendered as a placeholder of 23 characters.
    most = max(MAX_BRACKETS, 2 * limits.context)
    count = text.count("<") + text.count("[") if len(text) > most else 0
    return f"has {count} of < and [, above the limit of {most}" if count > most else ""


def _check_ids(name: str, ids: Sequence[int], limits: Limits) -> None:
    if not ids:
        raise invalid(name, "is empty")
    _check_size(name, ids, limits)
    # A tokenizer's array has no negative id, and NumPy finds its largest far sooner.
    check_token_ids(name, [int(np.max(ids))] if isinstance(ids, array) else ids, limits.vocabulary)


def check_token_ids(name: str, ids: Sequence[int], vocabulary: int) -> None:
    if min(ids, default=0) < 0:
        raise invalid(name, f"has the token id {min(ids)}, below the limit of 0")
    at_most(name, max(ids, default=0), vocabulary - 1, "the vocabulary", of="has the token id")
