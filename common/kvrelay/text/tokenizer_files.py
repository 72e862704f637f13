"""Loads a checkpoint's tokenizer, in any form that transformers reads, with no remote code."""

import os
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from kvrelay.loader.checkpoint import (
    TEKKEN,
    TIKTOKEN,
    VOCABULARY_FILES,
    Checkpoint,
    read_json,
)
from kvrelay.runtime.errors import StartupError

_MISTRAL = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}  # As its library has.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = rf"(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'(?:[stmd]|re|ve|ll))?"
_KIMI_PIECES = (
    r"\p{Han}+",
    rf"[^\r\n\p{{L}}\p{{N}}]?{_WORD}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    folder, config = checkpoint.folder, checkpoint.whole_config()
    files = [name for name in VOCABULARY_FILES if (folder / name).exists()]
    try:
        if files[:1] == [TIKTOKEN]:
            return _kimi_tokenizer(checkpoint)
        if checkpoint.is_derived:  # A family's own class would replace the pre-tokenizer.
            return TokenizersBackend.from_pretrained(folder)
        implied = _MISTRAL if files[:1] == [TEKKEN] else {}
        loaded = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False, **implied
        )
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        files = ["tokenizer_config.json"] * (folder / "tokenizer_config.json").exists() + files
        raise StartupError(
            f"cannot load the tokenizer from {' and '.join(files)} in {folder}: {error}"
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {folder} has no tokenizer.json form")
    # The processor of a model that takes images once kept its template in a file of its own.
    if (of_processor := folder / "chat_template.json").exists() and not (
        folder / "chat_template.jinja"
    ).exists():
        loaded.chat_template = read_json(of_processor).get("chat_template") or loaded.chat_template
    return loaded


def _kimi_tokenizer(checkpoint: Checkpoint) -> Any:
    """The file has only the merges. Where to cut a text first is in Kimi's remote code, and
    transformers would cut it as Llama 3 does.
    """
    from transformers import TokenizersBackend

    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # It would reuse whatever was once at that path.
    loaded = TokenizersBackend.from_pretrained(checkpoint.folder)
    loaded.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex("|".join(_KIMI_PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return loaded
