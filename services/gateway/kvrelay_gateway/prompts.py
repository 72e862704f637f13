"""Turns a request's prompts into checked token ids. All of it may run off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.request import Chat, Options, Prompt, Request
from kvrelay_gateway.routing import Limits
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.grammar import grammar_for
from kvrelay_gateway.text.reply_form import ReplyForm
from kvrelay_gateway.text.stops import TextStream
from kvrelay_gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Encoded:
    """A prompt, and all that depends on its text."""

    ids: Sequence[int]
    echo: str = ""
    """What its choices' texts begin with."""
    form: ReplyForm = field(default_factory=ReplyForm)
    hidden_ids: frozenset[int] = frozenset()
    """Tokens that add nothing to a choice's text."""
    grammar: str = ""
    candidates: Sequence[Sequence[int]] = ()


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        self._template = template

    def encode(self, request: Request, limits: Limits) -> list[Encoded]:
        options, markers = request.options, self._template.markers
        most, because = self.most_characters(limits), f"more cannot fit {limits.context} tokens"
        encoded: list[Encoded] = []
        for prompt in request.prompts:
            name, spaces = field_of(prompt), ""
            if isinstance(prompt, str | Chat):
                at_most(name, size_of(prompt), most, because, of="has a length in characters of")
            if isinstance(prompt, str) and request.candidates and (bare := prompt.rstrip(" ")):
                prompt, spaces = bare, prompt[len(bare) :]
            ids, form = self.tokenize(prompt, options)
            if not ids:
                raise invalid(name, "is empty")
            at_most(name, len(ids), limits.context, "the context", of="has a length in tokens of")
            check_token_ids(name, ids, limits.vocabulary)
            longest = max(map(len, request.candidates), default=0)
            at_most("options", longest, most, because, of="has one with a length in characters of")
            encoded.append(
                Encoded(
                    ids,
                    self._echo(prompt) if options.echo else "",
                    form,
                    self._hidden_ids(prompt, form) if options.skip_special_tokens else frozenset(),
                    # Only a chat has a form of its own, and it comes alone.
                    encoded[0].grammar
                    if encoded
                    else grammar_for(options.structured_outputs, form, markers.ids),
                    [markers.encode_continuation(spaces + text) for text in request.candidates],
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

    def most_characters(self, limits: Limits) -> int:
        return limits.context * self.tokenizer.longest_token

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


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def size_of(prompt: Prompt) -> int:
    """In characters, or in tokens where it has none."""
    return len(
        prompt.model_dump_json(exclude_defaults=True) if isinstance(prompt, Chat) else prompt
    )


def check_token_ids(name: str, ids: Sequence[int], vocabulary: int) -> None:
    if min(ids, default=0) < 0:
        raise invalid(name, f"has the token id {min(ids)}, below the limit of 0")
    at_most(name, max(ids, default=0), vocabulary - 1, "the vocabulary", of="has the token id")
