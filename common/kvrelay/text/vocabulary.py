"""Whether the token ids of two checkpoints mean the same, however their files were saved.

Each function names a token on which they disagree, or returns "".
"""

from collections.abc import Callable, Iterable
from typing import Any

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.tokenizer_files import load_tokenizer


def draft_difference(draft: Checkpoint, target: Checkpoint) -> str:
    """Fine-tunes often rename added tokens, and a draft that gets one wrong is only rejected."""
    return _difference(draft, target, lambda tokenizer: tokenizer.added_tokens_decoder)


def update_difference(new: Checkpoint, served: Checkpoint) -> str:
    """Trainers often add a token for padding, which the model never learns to write."""
    return _difference(new, served, lambda tokenizer: [tokenizer.pad_token_id])


def _difference(one: Checkpoint, other: Checkpoint, exempt: Callable[[Any], Iterable[int]]) -> str:
    if one.tokenizer_digest() == other.tokenizer_digest():
        return ""
    tokenizers = load_tokenizer(one), load_tokenizer(other)
    ours, theirs = ({id_: token for token, id_ in e.get_vocab().items()} for e in tokenizers)
    for id_ in sorted((ours.keys() | theirs.keys()).difference(*map(exempt, tokenizers))):
        if ours.get(id_) != theirs.get(id_):
            return f"token {id_} is {ours.get(id_)!r}, not {theirs.get(id_)!r}"
    return ""
