"""Shortens a prompt whose caller asked for that instead of a refusal."""

import itertools
from collections.abc import Callable, Sequence

from kvrelay_gateway.inputs.request import Chat, FunctionCall, Message, Options, ToolCall
from kvrelay_gateway.text.media import Plans
from kvrelay_gateway.text.pieces import stopping_after
from kvrelay_gateway.text.tokenizer import Tokenizer

MOST_ROOM_FOR_ANSWER = 8192  # With no max_output_tokens, or an eighth of the context if less.
_INSTRUCTING = ("system", "developer")
_MAX_ATTEMPTS = 8


def tokens_to_keep(options: Options, context: int) -> int | None:
    """The value of `truncate_prompt_tokens`, where -1 is all that leaves room for the answer."""
    if (asked := options.truncate_prompt_tokens) is None:
        return None
    # Keeping one token more than the context is enough to have the request refused.
    return min(asked, context + 1) if asked >= 0 else longest_prompt(options, context)


def longest_prompt(options: Options, context: int) -> int:
    """At least 1, so that a `max_tokens` beyond the context is refused under its own name."""
    answer = max(options.min_tokens, 1) if options.max_tokens is None else options.max_tokens
    return max(context - answer, 1)


def with_last_characters(chat: Chat, most: int) -> Chat:
    """Keeps every message, but only one character of each text before the last `most`.

    A template may move the system messages to the end, so they are counted on their own.
    """
    left = {True: most, False: most}
    messages = []
    for message in reversed(chat.messages):
        instructing, changes = message.role in _INSTRUCTING, dict[str, object]()
        if left[instructing] <= 0:
            changes["tool_calls"] = list(map(_without_arguments, message.tool_calls))
        left[instructing] -= sum(len(str(call.function.arguments)) for call in message.tool_calls)
        for name in ("content", "reasoning", "reasoning_content"):
            if text := getattr(message, name):
                changes[name] = text[-max(left[instructing], 1) :]
                left[instructing] -= len(text)
        messages.append(message.model_copy(update=changes))
    return chat.model_copy(update={"messages": messages[::-1]})


def _without_arguments(call: ToolCall) -> ToolCall:
    return call.model_copy(update={"function": FunctionCall(name=call.function.name)})


class TurnDropper:
    """Drops a chat's oldest messages, apart from the opening system messages, until it fits.

    A call stays or goes with its results. If the last of them alone is too long, its text loses its
    beginning.
    """

    def __init__(
        self, tokenizer: Tokenizer, length_of: Callable[[Chat], int], chat: Chat, plans: Plans
    ) -> None:
        self._plans = plans
        self._tokenizer = tokenizer
        self._length_of = length_of
        self._chat = chat
        opening = itertools.takewhile(lambda each: each.role in _INSTRUCTING, chat.messages[:-1])
        self._opening = list(opening)

    def fitted(self, most: int) -> Chat:
        """The result is still too long if the opening messages and the tools alone are."""
        turns = _turns(self._chat.messages[len(self._opening) :])
        last = self._with_cut_texts(turns.pop(), most)
        fixed = self._length_of(self._with(last))
        # Estimate each turn by its texts' tokens, then render to find what the template adds.
        sizes: list[int] = []
        room = most - fixed
        for turn in reversed(turns):
            size = 1 + sum(len(self._end_of(text, max(room, 0))) for text in _texts_of(turn))
            size += sum(self._plans[each].tokens for message in turn for each in message.media)
            if (room := room - size) < 0:
                break
            sizes.append(size)
        while sizes:
            chat = self._with([*itertools.chain(*turns[-len(sizes) :]), *last])
            if (length := self._length_of(chat)) <= most:
                return chat
            added = (length - fixed - sum(sizes)) / len(sizes)
            totals = itertools.accumulate(size + added for size in sizes[:-1])
            del sizes[sum(total <= most - fixed for total in totals) :]
        return self._with(last)

    def _with_cut_texts(self, turn: list[Message], most: int) -> list[Message]:
        """Gives every message the same allowance, and lowers it until the turn fits."""
        ends = [self._end_of(message.content, most) for message in turn]
        allowance = most
        for _ in range(_MAX_ATTEMPTS):
            cut = [
                message.model_copy(update={"content": self._text_of(ids[len(ids) - allowance :])})
                if len(ids) > allowance
                else message
                for message, ids in zip(turn, ends, strict=True)
            ]
            if (excess := self._length_of(self._with(cut)) - most) <= 0:
                return cut
            wanted = sum(min(len(ids), allowance) for ids in ends) - excess
            if (allowance := _even_share(sorted(map(len, ends)), wanted)) <= 0:
                break
        return turn

    def _with(self, messages: Sequence[Message]) -> Chat:
        return self._chat.model_copy(update={"messages": [*self._opening, *messages]})

    def _end_of(self, text: str, most: int) -> list[int]:
        """All of its tokens, or more than `most` from its end."""
        with stopping_after(most, from_end=True):
            return self._tokenizer.encode(text, add_special_tokens=False)[-most - 1 :]

    def _text_of(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids).lstrip("\N{REPLACEMENT CHARACTER}")


def _even_share(sizes: Sequence[int], total: int) -> int:
    """The highest cap on the ascending `sizes` with which they add up to at most `total`."""
    for index, size in enumerate(sizes):
        if size > (share := total // (len(sizes) - index)):
            return share
        total -= size
    return sizes[-1]


def _turns(messages: Sequence[Message]) -> list[list[Message]]:
    turns: list[list[Message]] = []
    for message in messages:
        if message.role != "tool" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def _texts_of(turn: Sequence[Message]) -> list[str]:
    calls = [call.function.arguments for message in turn for call in message.tool_calls]
    return [*(message.content for message in turn), *map(str, calls)]
