"""Whether a draft model's token ids mean what the target model's do."""

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.text.tokenizer_files import load_tokenizer


def vocabulary_difference(draft: Checkpoint, target: Checkpoint) -> str:
    """Names a token on which the two tokenizers disagree, or is empty.

    How the files were saved does not matter, and neither do added tokens, which fine-tunes often
    rename: a draft that gets one wrong is only rejected.
    """
    if draft.tokenizer_digest() == target.tokenizer_digest():
        return ""
    (ours, our_added), (theirs, their_added) = _tokens(draft), _tokens(target)
    for id_ in sorted((ours.keys() | theirs.keys()) - our_added - their_added):
        if ours.get(id_) != theirs.get(id_):
            return f"token {id_} is {ours.get(id_)!r}, not {theirs.get(id_)!r}"
    return ""


def _tokens(checkpoint: Checkpoint) -> tuple[dict[int, str], set[int]]:
    """Each token by its id, and the ids of those that were added."""
    tokenizer = load_tokenizer(checkpoint)
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    return tokens, set(tokenizer.added_tokens_decoder)
