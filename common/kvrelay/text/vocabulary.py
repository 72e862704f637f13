"""Whether the token ids of two checkpoints mean the same, however their files were saved."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.tokenizer_files import load_tokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokens: dict[int, str]
    added: set[int]
    padding: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        tokenizer = load_tokenizer(checkpoint)
        tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
        return cls(tokens, set(tokenizer.added_tokens_decoder), tokenizer.pad_token_id)

    def difference(self, other: Self, exempt: Collection[int | None]) -> str:
        """Names a token on which they disagree, if there is one."""
        ours, theirs = self.tokens, other.tokens
        for id_ in sorted((ours.keys() | theirs.keys()).difference(exempt)):
            if ours.get(id_) != theirs.get(id_):
                return f"token {id_} is {ours.get(id_)!r}, not {theirs.get(id_)!r}"
        return ""


def draft_difference(draft: Checkpoint, target: Checkpoint) -> str:
    """Fine-tunes often rename added tokens, and a draft that gets one wrong is only rejected."""
    if draft.tokenizer_digest() == target.tokenizer_digest():
        return ""
    ours, theirs = Vocabulary.of(draft), Vocabulary.of(target)
    return ours.difference(theirs, ours.added | theirs.added)


class ServedVocabulary:
    """The served tokens, read at once, since a trainer may delete or overwrite their folder."""

    def __init__(self, served: Checkpoint) -> None:
        self._served = Vocabulary.of(served)
        # A trainer saves the same file each time, and comparing pauses the streams.
        self._matching_digest = served.tokenizer_digest()

    def difference(self, new: Checkpoint) -> str:
        """Trainers often add a token for padding, which the model never learns to write."""
        if (digest := new.tokenizer_digest()) == self._matching_digest:
            return ""
        ours, theirs = Vocabulary.of(new), self._served
        if not (difference := ours.difference(theirs, {ours.padding, theirs.padding})):
            self._matching_digest = digest
        return difference
