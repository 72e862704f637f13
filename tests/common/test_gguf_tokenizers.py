"""The tokenizer, templates and sampling defaults that are built from a GGUF file's metadata."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf import TokenType

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models
from tests.support.gguf_files import FAMILIES, byte_vocabulary, convert, tokenizer_keys

pytestmark = pytest.mark.usefixtures("derived_files")


@pytest.fixture(scope="module")
def llama():
    return convert("llama", models.random_model())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def tokenizer_of(contents, path, **fields):
    return Tokenizer(open_checkpoint(str(contents.changed(tokenizer_keys(**fields)).write(path))))


def with_tokens(added):
    """The byte vocabulary's fields, with these tokens and their types in place of its padding."""
    own = byte_vocabulary()
    tokens, types = (own[f"tokenizer.ggml.{name}"][:259] for name in ("tokens", "token_type"))
    return {"tokens": [*tokens, *added], "token_type": [*types, *map(int, added.values())]}


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", "aB|'|S| 1234|!/|\n|/| e|\u0301| \u0915|\u0940"),
        ("smollm", "aB|'|S| |1|2|3|4|!/|\n|/| e|\u0301| \u0915|\u0940"),
        ("llama-bpe", "aB|'S| |123|4|!/\n|/| e|\u0301| \u0915|\u0940"),
        ("qwen2", "aB|'S| |1|2|3|4|!/\n|/| \xe9| \u0915|\u0940"),
        ("qwen35", "aB|'S| |1|2|3|4|!/\n|/| \xe9| \u0915\u0940"),
        ("gpt-4o", "a|B'S| |123|4|!/\n/| e\u0301| \u0915\u0940"),
        ("tekken", "a|B|'S| |1|2|3|4|!/\n/| e\u0301| \u0915\u0940"),
    ],
)
def test_text_is_cut_as_the_named_pre_tokenizer_cuts_it(path, name, pieces):
    """For Qwen 2, transformers would choose a class that has a pre-tokenizer of its own."""
    contents = convert("qwen2", FAMILIES["qwen2"].case.model())
    backend, text = (
        tokenizer_of(contents, path, pre=name).backend,
        "aB'S 1234!/\n/ e\u0301 \u0915\u0940",
    )
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    cut = backend.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cut) == pieces


def test_merges_added_tokens_and_bos_are_as_the_file_says(llama, path):
    added = dict.fromkeys(("ab", "abc"), TokenType.NORMAL) | {"<think>": TokenType.USER_DEFINED}
    fields, text = with_tokens(added) | {"merges": ["a b"]}, "abc<think></s>"
    plain = tokenizer_of(llama, path, **fields)
    assert plain.encode(text) == [259, ord("c"), 261, models.EOS]
    assert plain.special_ids == {models.BOS, models.EOS, models.TURN}
    fields["pre"] = "llama-bpe"
    assert tokenizer_of(llama, path, **fields).encode("abc") == [models.BOS, 260]
    fields |= {"add_bos_token": False, "add_eos_token": True}
    assert tokenizer_of(llama, path, **fields).encode("abc") == [260, models.EOS]


@pytest.mark.parametrize(
    ("name", "prefixed", "expected"),
    [
        ("mistral", None, "<s> _ a bc <0x21> <|end|> _ a"),
        ("gemma2", False, "<s> a bc <0x21> <|end|> _ a"),
        ("phi3", None, "<s> _ a bc <0x21> <|end|> _ a"),
    ],
)
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(path, name, prefixed, expected):
    tokens = ["<unk>", "<s>", "<|end|>", "<0x21>", "\u2581", "a", "b", "c", "ab", "bc"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, TokenType.BYTE, *[TokenType.NORMAL] * 6]
    fields = {"model": "llama", "tokens": tokens, "token_type": list(map(int, types))}
    fields |= {"scores": [0.0] * 8 + [-2.0, -1.0], "add_space_prefix": prefixed}
    fields |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    architecture, case = FAMILIES[name]
    tokenizer = tokenizer_of(convert(architecture, case.model()), path, **fields)
    ids = tokenizer.encode("abc!<|end|>\n a" if name == "phi3" else "abc!<|end|> a")
    assert " ".join(tokens[id_] for id_ in ids).replace("\u2581", "_") == expected
    assert tokenizer.decode(ids[1:-3]).strip() == "abc!"


@pytest.mark.parametrize(("name", "ends"), [("phi3", {259, 260}), ("gpt-oss", {260})])
def test_every_token_that_ends_an_answer_is_an_eos(path, name, ends):
    added = dict.fromkeys(("<|end|>", "<|call|>"), TokenType.CONTROL) | {"<eos>": TokenType.NORMAL}
    architecture, case = FAMILIES[name]
    contents = convert(architecture, case.model())
    tokenizer = tokenizer_of(contents, path, **with_tokens(added), eot_token_id=models.TURN)
    assert tokenizer.eos_ids == {models.EOS, models.TURN, *ends}


def test_templates_and_sampling_defaults_are_kept(llama, path):
    assert tokenizer_of(llama, path).loaded.chat_template == models.TEMPLATE
    keys = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.6}
    checkpoint = open_checkpoint(str(llama.changed(keys).write(path)))
    templates = Tokenizer(checkpoint).loaded.chat_template
    assert templates == {"default": models.TEMPLATE, "tool_use": "tools"}
    assert checkpoint.generation_config()["temperature"] == 0.6


def test_derived_files_are_built_once_and_need_no_cache(llama, path, derived_files):
    model = str(llama.write(path))
    with ThreadPoolExecutor(4) as pool:
        [folder] = {each.folder for each in pool.map(open_checkpoint, [model] * 4)}
    built = (folder / "tokenizer.json").stat().st_ino
    assert (open_checkpoint(model).folder / "tokenizer.json").stat().st_ino == built
    assert list(folder.parent.iterdir()) == [folder]
    shutil.rmtree(derived_files)
    derived_files.touch()  # Now nothing can be written there.
    assert json.loads((open_checkpoint(model).folder / "tokenizer.json").read_text())
