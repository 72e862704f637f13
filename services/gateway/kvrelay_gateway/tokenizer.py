"""The model's tokenizer and chat template."""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Callable
from typing import Any

import jinja2
import tokenizers

from kvrelay.checkpoint import VOCABULARY_FILES, Checkpoint, read_json
from kvrelay.errors import StartupError
from kvrelay_gateway.errors import ApiError, invalid
from kvrelay_gateway.request import Chat, Message
from kvrelay_gateway.token_bytes import TokenBytes


def keep_torch_out() -> None:
    """transformers imports torch wherever it can, at a cost of seconds and hundreds of MB.

    This makes the process look as if torch were not installed.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores are the workers'.


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._loaded = _load(checkpoint)
        self._backend: tokenizers.Tokenizer = self._loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._plain: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(self._backend.to_str())
        self._plain.encode_special_tokens = True

        added = self._backend.get_added_tokens_decoder()
        self._markers = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.special_ids = frozenset(self._markers.values())
        self.eos_ids = _eos_ids(checkpoint, self._loaded.eos_token_id)
        self.bytes_of: Callable[[int], bytes] = TokenBytes(self._backend).__getitem__
        self.longest_token = max(map(len, self._backend.get_vocab()))
        with contextlib.suppress(ApiError):  # Compiles the template before anyone waits for it.
            self.encode_chat(Chat(messages=[Message(role="user")]))

    def encode(self, text: str) -> list[int]:
        return _encode(self._backend, text, add_special_tokens=True)

    def encode_chat(self, chat: Chat) -> list[int]:
        """Only the template may write special tokens. Those in a message are spelt out as text."""
        nonce = secrets.token_hex(16)

        def disguise(marker: re.Match[str]) -> str:
            return f"{nonce}{self._markers[marker[0]]}{nonce}"

        messages = [message.model_dump(exclude_none=True) for message in chat.messages]
        for message in messages:
            message.update({key: self._marker.sub(disguise, text) for key, text in message.items()})
            if message["role"] == "developer":
                message["role"] = "system"
        rendered = self._render(messages)
        if nonce not in rendered:
            return _encode(self._backend, rendered)

        ids: list[int] = []
        for index, piece in enumerate(self._marker.split(rendered)):
            if index % 2:
                ids.append(self._markers[piece])
            else:
                parts = piece.split(nonce)
                parts[1::2] = [self._backend.id_to_token(int(id_)) or "" for id_ in parts[1::2]]
                ids += _encode(self._plain, "".join(parts))
        return ids

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._loaded.chat_template:
            raise invalid("messages", "need a chat template, and this model has none")
        try:
            return str(
                self._loaded.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
        except jinja2.TemplateError as error:
            raise invalid("messages", f"do not suit the model's chat template: {error}") from error


def _encode(
    backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _load(checkpoint: Checkpoint) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    folder = checkpoint.folder
    try:
        config = AutoConfig.for_model(**checkpoint.config)
    except Exception as error:  # Config classes validate with error types of their own.
        reason = " ".join(str(error).split())
        raise StartupError(f"{folder / 'config.json'} is not valid: {reason}") from error
    try:
        loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        names = ("tokenizer_config.json", *VOCABULARY_FILES)
        files = " and ".join(name for name in names if (folder / name).exists())
        raise StartupError(
            f"cannot load the tokenizer from {files} in {folder}: {error}"
        ) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {folder} has no tokenizer.json form")
    return loaded


def _eos_ids(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    path = checkpoint.folder / "generation_config.json"
    # With no generation config, transformers derives one from the model's.
    configured = (read_json(path) if path.exists() else checkpoint.config).get("eos_token_id")
    ids = [tokenizer_eos, *(configured if isinstance(configured, list) else [configured])]
    if not all(id_ is None or (isinstance(id_, int) and id_ >= 0) for id_ in ids):
        raise StartupError(f"eos_token_id is {configured!r}, not a token id or a list of them")
    return frozenset(id_ for id_ in ids if id_ is not None)
