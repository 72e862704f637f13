"""Builds a tokenizer, its config and the generation config from GGUF metadata."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

from kvrelay.loader.gguf.header import Header
from kvrelay.loader.gguf.metadata import WAY_OUT

FILES = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
_SPACE = "\u2581"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Splitting(NamedTuple):
    """How a byte-level BPE cuts text into pieces before it merges. The file has only a name."""

    pattern: str
    then_as_gpt2: bool = False
    nfc: bool = False
    whole_pieces: bool = False
    """A piece that is a token is taken as it is, even if no merges lead to it."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_SPLITTINGS = {
    "gpt-2": _Splitting("", then_as_gpt2=True),
    **dict.fromkeys(("smollm", "refact"), _Splitting(_ONE_DIGIT, then_as_gpt2=True)),
    **dict.fromkeys(
        ("llama-bpe", "lfm2"), _Splitting(_words(_THREE_DIGITS), whole_pieces=True, adds_bos=True)
    ),
    "glm4": _Splitting(_words(_THREE_DIGITS), whole_pieces=True),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_words(_THREE_DIGITS))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_words(_ONE_DIGIT), nfc=True)),
    "qwen35": _Splitting(_words(_ONE_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "gpt-4o": _Splitting(_cased_words(_THREE_DIGITS, f"{_ENDING}?")),
    "tekken": _Splitting(_cased_words(_ONE_DIGIT), whole_pieces=True, adds_bos=True),
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<|return|>", "<|call|>", "<|observation|>"),
}
"""The file lacks the generation config's list of EOS tokens, so they are known by their text."""
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def tokenizer_files(header: Header) -> dict[str, str]:
    """The text of each of `FILES`. The header must have been read with its vocabulary."""
    vocabulary = _Vocabulary(header)
    generation = {
        name: header.metadata[key]
        for name, own in _SAMPLING.items()
        if (key := f"general.sampling.{own}") in header.metadata
    }
    config = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": _templates(header.metadata),
        **{f"{role}_token": vocabulary.token(key) for role, key in _ROLES.items()},
    }
    generation["eos_token_id"] = vocabulary.ends()
    texts = vocabulary.tokenizer().to_str(), json.dumps(config), json.dumps(generation)
    return dict(zip(FILES, texts, strict=True))


def _templates(metadata: dict[str, Any]) -> Any:
    key = "tokenizer.chat_template"
    others = [
        {"name": name.removeprefix(f"{key}."), "template": text}
        for name, text in metadata.items()
        if name.startswith(f"{key}.")
    ]
    default = [{"name": "default", "template": metadata[key]}] if key in metadata else []
    return default + others if others else metadata.get(key)


class _Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header, self._architecture = header, header.metadata.get("general.architecture")
        self._tokens: list[str] = self._get("tokens", [])
        self._types: list[int] = self._get("token_type", [TokenType.NORMAL] * len(self._tokens))
        if set(self._types) <= {TokenType.UNUSED} or len(self._types) != len(self._tokens):
            raise header.unsupported(f"it has no whole vocabulary: {WAY_OUT}")
        # Unused tokens at the end only pad the vocabulary to the size of the embeddings.
        used = 1 + max(id_ for id_, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        self._ids: dict[str, int] = {}
        for id_, token in enumerate(self._tokens[:used]):
            self._ids[f"[PAD{id_}]" if token in self._ids else token] = id_

    def token(self, role: str) -> str | None:
        id_ = self._get(f"{role}_token_id", -1)
        return self._tokens[id_] if 0 <= id_ < len(self._ids) else None

    def ends(self) -> list[int]:
        named = {token for token in _ENDS & self._ids.keys() if self._is_added(token)}
        named |= {token for role in ("eos", "eot", "eom") if (token := self.token(role))}
        if self._architecture == "gpt-oss":  # It ends each of the messages of one answer.
            named.discard("<|end|>")
        return sorted(self._ids[token] for token in named)

    def tokenizer(self) -> Tokenizer:
        model, name = self._get("model"), self._get("pre")
        if model == "llama":
            tokenizer, adds_bos = self._sentencepiece(), True
        elif model != "gpt2":
            raise self._header.unsupported(f"its tokenizer is of the kind {model!r}: {WAY_OUT}")
        elif splitting := _SPLITTINGS.get(name):
            tokenizer, adds_bos = self._byte_level(splitting), splitting.adds_bos
        else:
            raise self._header.unsupported(
                f"its pre-tokenizer is {name!r}, not one of {', '.join(_SPLITTINGS)}: {WAY_OUT}"
            )
        tokenizer.add_tokens([self._added(each) for each in self._ids if self._is_added(each)])
        bos = self.token("bos") if self._get("add_bos_token", adds_bos) else None
        eos = self.token("eos") if self._get("add_eos_token", False) else None
        if around := {name: each for name, each in (("bos", bos), ("eos", eos)) if each}:
            tokenizer.post_processor = processors.TemplateProcessing(
                single=["bos"] * bool(bos) + ["$A"] + ["eos"] * bool(eos),
                special_tokens=[
                    {"id": name, "ids": [self._ids[each]], "tokens": [each]}
                    for name, each in around.items()
                ],
            )
        return tokenizer

    def _byte_level(self, splitting: _Splitting) -> Tokenizer:
        merges = [tuple(merge.split(" ")) for merge in self._get("merges", [])]
        tokenizer = self._bpe(merges, ignore_merges=splitting.whole_pieces)
        if splitting.nfc:
            tokenizer.normalizer = normalizers.NFC()
        cuts = [pre.Split(Regex(splitting.pattern), "isolated")] if splitting.pattern else []
        to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=splitting.then_as_gpt2)
        tokenizer.pre_tokenizer = pre.Sequence([*cuts, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        """SentencePiece merges the two neighbours that make the token with the best score."""
        scores, prefixed = self._get("scores", []), self._get("add_space_prefix", True)
        if len(scores) != len(self._tokens):
            raise self._header.unsupported(f"its tokens have no scores: {WAY_OUT}")
        plain = {t: id_ for t, id_ in self._ids.items() if self._types[id_] == TokenType.NORMAL}
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(plain, key=lambda token: -scores[plain[token]])
            for cut in range(1, len(token))
            if token[:cut] in plain and token[cut:] in plain
        ]
        tokenizer = self._bpe(merges, unk_token=self.token("unknown"), byte_fallback=True)
        if prefixed and self._architecture == "phi3":  # Even before text that starts with a space.
            steps = [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
            tokenizer.normalizer = normalizers.Sequence(steps)
        else:
            scheme = "always" if prefixed else "never"
            tokenizer.pre_tokenizer = pre.Metaspace(_SPACE, scheme, split=False)
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(back + [decoders.Strip(" ", left=1)] * prefixed)
        return tokenizer

    def _bpe(self, merges: Sequence[Any], **options: Any) -> Tokenizer:
        try:
            return Tokenizer(BPE(self._ids, list(merges), **options))
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise self._header.unsupported(f"its merges are wrong ({error}): {WAY_OUT}") from error

    def _is_added(self, token: str) -> bool:
        kind = self._types[self._ids[token]]
        return kind in (TokenType.CONTROL, TokenType.USER_DEFINED) or token == self.token("unknown")

    def _added(self, token: str) -> AddedToken:
        special = self._types[self._ids[token]] != TokenType.USER_DEFINED
        # Phi-3's markers take in the white space after them, which the file does not record.
        is_phi3 = self._architecture == "phi3" and self._get("model") == "llama"
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, special=special, normalized=False, rstrip=strips)

    def _get(self, key: str, default: Any = None) -> Any:
        return self._header.metadata.get(f"tokenizer.ggml.{key}", default)
