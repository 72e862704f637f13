"""Turns a request's prompts into checked token ids. All of it may run off the event loop."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay_gateway import truncation
from kvrelay_gateway.errors import CONTEXT_EXCEEDED, ApiError, at_most, beyond_context, invalid
from kvrelay_gateway.limits import Limits
from kvrelay_gateway.request import Chat, Options, Prompt, Request
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.grammar import Grammar, GrammarCompiler
from kvrelay_gateway.text.pieces import stopping_after
from kvrelay_gateway.text.reply_form import ReplyForm
from kvrelay_gateway.text.stops import TextStream
from kvrelay_gateway.text.tokenizer import Tokenizer, special_tokens_around

# Text has about 4 characters to a token. Far longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_BAD_WORDS_CHARACTERS = 1 << 16
MAX_TRUNCATED_CHARACTERS = 1 << 22  # Of a chat, or what could fit the context if that is more.
MAX_BRACKETS = 1 << 18  # In a chat, or twice the context if that is more.

_Tokenized = tuple[Prompt, Sequence[int], ReplyForm]
"""A prompt after any truncation, its tokens, and the form of its reply."""


@dataclass(frozen=True)
class Encoded:
    """A prompt, and all that depends on its text."""

    ids: Sequence[int]
    echo: str = ""
    """What its choices' texts begin with."""
    form: ReplyForm = field(default_factory=ReplyForm)
    hidden_ids: frozenset[int] = frozenset()
    """Tokens that add nothing to a choice's text."""
    grammar: Grammar = field(default_factory=Grammar)
    candidates: Sequence[Sequence[int]] = ()
    bad_sequences: Sequence[Sequence[int]] = ()


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        self._template = template
        self._grammars = GrammarCompiler(tokenizer, template.markers.ids)

    def encode(self, request: Request, limits: Limits) -> list[Encoded]:
        options = request.options
        for prompt in request.prompts:
            if options.truncate_prompt_tokens is None and not request.drops_old_turns:
                _check_size(field_of(prompt), prompt, limits)
        encoded: list[Encoded] = []
        bad_sequences = self._bad_sequences(options.bad_words, limits)
        for prompt in request.prompts:
            spaces = ""
            if isinstance(prompt, str) and request.candidates and (bare := prompt.rstrip(" ")):
                prompt, spaces = bare, prompt[len(bare) :]
            prompt, ids, form = self._fit(prompt, request, limits)
            _check_ids(field_of(prompt), ids, limits)
            form = self._grammars.form_under(options.structured_outputs, form)
            encoded.append(
                Encoded(
                    # An array takes a ninth of a list's memory, but cannot be written as JSON.
                    ids if options.return_token_ids else array("I", ids),
                    self._echo(prompt) if options.echo else "",
                    form,
                    self._hidden_ids(prompt, form) if options.skip_special_tokens else frozenset(),
                    # Only a chat has a form of its own, and it comes alone.
                    encoded[0].grammar
                    if encoded
                    else self._grammars.compile(options.structured_outputs, form),
                    [self._candidate(spaces + text, limits) for text in request.candidates],
                    bad_sequences,
                )
            )
        return encoded

    def tokenize(self, prompt: Prompt, options: Options) -> tuple[Sequence[int], ReplyForm]:
        if isinstance(prompt, Chat):
            if options.add_special_tokens and "add_special_tokens" in options.model_fields_set:
                raise invalid("add_special_tokens", "is for text: a chat's template writes its own")
            return self._template.encode(prompt, structured=bool(options.structured_outputs))
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, options.add_special_tokens), ReplyForm()
        return prompt, ReplyForm()

    def _fit(self, prompt: Prompt, request: Request, limits: Limits) -> _Tokenized:
        """Truncates the prompt if the request asks for that, and otherwise refuses a long one."""
        options = request.options
        if (keep := truncation.tokens_to_keep(options, limits.context)) is not None:
            return self._last_tokens(prompt, options, keep, limits)
        if request.drops_old_turns and isinstance(prompt, Chat):
            return self._last_turns(prompt, options, limits)
        return self._whole(prompt, options, limits)

    def _whole(self, prompt: Prompt, options: Options, limits: Limits) -> _Tokenized:
        with stopping_after(_enough(prompt, limits.context)) as limit:
            ids, form = self.tokenize(prompt, options)
        if limit.reached:
            complaint = f"has at least {len(ids)} tokens, above the limit of {limits.context}"
            raise beyond_context(field_of(prompt), complaint, limits.context)
        return prompt, ids, form

    def _last_tokens(
        self, prompt: Prompt, options: Options, keep: int, limits: Limits
    ) -> _Tokenized:
        """As in vLLM, a text keeps its BOS, which counts among the tokens."""
        if isinstance(prompt, Chat):
            characters = most = _most_truncated(limits)
            while characters > 4 * keep and _excess(prompt, most, limits):
                characters //= 2
                prompt = truncation.with_last_characters(prompt, characters)
            check_chat(prompt, most, limits)
        with stopping_after(_enough(prompt, keep), from_end=True):
            ids, form = self.tokenize(prompt, options)
        if len(ids) <= keep:
            return prompt, ids, form
        adds = isinstance(prompt, str) and options.add_special_tokens
        first = special_tokens_around(self.tokenizer.backend)[0] if adds else []
        first = first if len(first) < keep else []
        rest = ids[len(ids) - keep + len(first) :]
        return prompt if isinstance(prompt, Chat) else rest, [*first, *rest], form

    def _last_turns(self, chat: Chat, options: Options, limits: Limits) -> _Tokenized:
        most = truncation.longest_prompt(options, limits.context)
        try:
            _check_size("messages", chat, limits)
            if len((whole := self._whole(chat, options, limits))[1]) <= most:
                return whole
        except ApiError as error:
            if error.code != CONTEXT_EXCEEDED:
                raise

        def length_of(tried: Chat) -> int:
            check_chat(tried, _most_truncated(limits), limits)
            with stopping_after(4 * limits.context):
                return len(self.tokenize(tried, options)[0])

        if options.max_tokens is None:
            room = min(limits.context // 8, truncation.MOST_ROOM_FOR_ANSWER)
            most = min(most, limits.context - room)
        fitted = truncation.TurnDropper(self.tokenizer, length_of, chat).fitted(most)
        return self._whole(fitted, options, limits)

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
            spellings.add(tuple(self.tokenizer.encode(word, add_special_tokens=False)))
            for text in (word, f" {word}"):
                spellings.add(tuple(self._template.markers.encode_continuation(text)))
        return sorted(ids for ids in spellings if ids and max(ids) < limits.vocabulary)

    def _echo(self, prompt: Prompt) -> str:
        if isinstance(prompt, Chat):
            return prompt.messages[-1].content if prompt.messages[-1].role == "assistant" else ""
        if isinstance(prompt, str):
            return prompt
        return TextStream(()).push(b"".join(map(self.tokenizer.bytes_of, prompt)))

    def _hidden_ids(self, prompt: Prompt, form: ReplyForm) -> frozenset[int]:
        if not isinstance(prompt, Chat):
            return self.tokenizer.special_ids
        parsed = {self._template.markers.ids.get(marker) for marker in form.markers}
        return self._template.turn_ids - parsed


def most_characters(limits: Limits) -> int:
    return limits.context * MAX_CHARACTERS_PER_TOKEN


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def size_of(prompt: Prompt) -> int:
    """In characters, or in tokens where it has none."""
    return len(
        prompt.model_dump_json(exclude_defaults=True) if isinstance(prompt, Chat) else prompt
    )


def _enough(prompt: Prompt, tokens: int) -> int:
    """Up to a third of a chat's tokens may be seams around markers, which are removed later."""
    return tokens * 3 // 2 + 1 if isinstance(prompt, Chat) else tokens


def _most_truncated(limits: Limits) -> int:
    return max(most_characters(limits), MAX_TRUNCATED_CHARACTERS)


def _check_size(name: str, prompt: Prompt, limits: Limits) -> None:
    if isinstance(prompt, Chat):
        check_chat(prompt, most_characters(limits), limits)
        return
    is_text = isinstance(prompt, str)
    unit, most = ("characters", most_characters(limits)) if is_text else ("tokens", limits.context)
    if len(prompt) > most:
        complaint = f"has a length in {unit} of {len(prompt)}, above the limit of {most}"
        raise beyond_context(name, complaint, limits.context)


def check_chat(chat: Chat, most: int, limits: Limits) -> None:
    """Refuses a chat that would take too much memory to render. `most` is in characters."""
    if complaint := _excess(chat, most, limits):
        raise beyond_context("messages", complaint, limits.context)


def _excess(chat: Chat, most: int, limits: Limits) -> str:
    text = chat.model_dump_json(exclude_defaults=True)
    if len(text) > most:
        return f"has a length in characters of {len(text)}, above the limit of {most}"
    # Either may begin a marker, so it is rendered as a placeholder of 23 characters.
    count, most = text.count("<") + text.count("["), max(MAX_BRACKETS, 2 * limits.context)
    return f"has {count} of < and [, above the limit of {most}" if count > most else ""


def _check_ids(name: str, ids: Sequence[int], limits: Limits) -> None:
    if not ids:
        raise invalid(name, "is empty")
    _check_size(name, ids, limits)
    check_token_ids(name, ids, limits.vocabulary)


def check_token_ids(name: str, ids: Sequence[int], vocabulary: int) -> None:
    if min(ids, default=0) < 0:
        raise invalid(name, f"has the token id {min(ids)}, below the limit of 0")
    at_most(name, max(ids, default=0), vocabulary - 1, "the vocabulary", of="has the token id")
