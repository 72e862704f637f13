"""Checkpoints as they are published: inside a vision model, with remote code, or with no
tokenizer.json.
"""

import base64
import json

import pytest
import tiktoken
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import distance, load_engine

EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
EYES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_heads": 1}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("kind", "name", "original_names"),
    [
        ("gemma3", "gemma3", True),
        ("gemma4", "gemma4", True),
        ("gemma4", "gemma4-moe", True),
        ("llama4", "llama4", True),
        ("kimi_k25", "deepseek-v3", True),
        ("mistral3", "mistral4", True),
        ("glm5_next", "glm5-next", True),
        ("qwen3_5", "qwen3.5", False),
        ("qwen3_5_moe", "qwen3.5-moe", False),
    ],
)
def test_the_text_model_of_one_that_also_sees(tmp_path, kind, name, original_names):
    text = CASES[name].model()
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    eyes = {"vision_config": AutoConfig.for_model(kind).to_dict()["vision_config"] or {}}
    eyes["vision_config"] |= EYES
    config = AutoConfig.for_model(kind, text_config=text.config.to_dict(), **eyes | tied)
    whole = AutoModelForImageTextToText.from_config(config)
    if kind == "llama4":
        whole.language_model.load_state_dict(text.state_dict())
    else:
        whole.model.language_model.load_state_dict(text.model.state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
    folder = models.save(whole, tmp_path, save_original_format=original_names)
    stored = load_file(folder / "model.safetensors")
    if kind == "kimi_k25":  # It is published with other names than transformers saves.
        assert distance(load_engine(folder), text) < 1e-4
        stored = {key.replace("model.blocks.", "model.layers."): it for key, it in stored.items()}
        save_file(stored, folder / "model.safetensors")
    assert any("visual" in each or "vision" in each for each in stored)
    assert distance(load_engine(folder), text) < 1e-4


def test_a_block_size_that_would_split_a_compressed_entrys_lanes_is_refused(tmp_path):
    folder = models.save(CASES["deepseek-v4"].model(), tmp_path)
    with pytest.raises(StartupError, match=r"--block-size is 7, .* multiple of 2"):
        load_engine(folder, block_size=7)


TEXT = "HTTPServer's XmlHttp isn't 12345 中文abc字\n\n  done.\n"
# The pieces that Kimi cuts that into. Llama 3 would join all the letters between two spaces.
PIECES = "HTTPServer's| Xml|Http| isn't| |123|45| |中文|abc|字|\n\n| | done|.\n"


def ranks_that_merge_anything_in(text):
    data = text.encode()
    parts = {data[a:b] for b in range(len(data) + 1) for a in range(b - 1)}
    tokens = [bytes([byte]) for byte in range(256)] + sorted(parts, key=lambda p: (len(p), p))
    return {token: rank for rank, token in enumerate(tokens)}


def without_tokenizer_json(name, folder, **tokenizer_config):
    models.save(oracle := CASES[name].model(), folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return oracle


def test_kimi_with_its_tiktoken_file_and_none_of_its_code(tmp_path):
    ranks = ranks_that_merge_anything_in(TEXT)
    added = {len(ranks): "[BOS]", len(ranks) + 1: "[EOS]", len(ranks) + 4: "<|im_end|>"}
    oracle = without_tokenizer_json(
        "deepseek-v3",
        tmp_path,
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["its_code.TikTokenTokenizer", None]},
        added_tokens_decoder={id_: {"content": it, "special": True} for id_, it in added.items()},
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "its_code.py").write_text("raise SystemExit('remote code was run')")
    code = {"AutoConfig": "its_code.Config", "AutoModelForCausalLM": "its_code.Model"}
    models.edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=code)

    tokenizer = Tokenizer(open_checkpoint(str(tmp_path)))
    expected = [ranks[piece.encode()] for piece in PIECES.split("|")] + [len(ranks) + 4]
    assert tokenizer.encode(f"{TEXT}<|im_end|>") == expected
    assert tokenizer.decode(expected[:-1]) == TEXT
    assert len(ranks) + 1 in tokenizer.eos_ids
    assert distance(load_engine(tmp_path), oracle) < 1e-4


def test_mistral_with_its_tekken_file(tmp_path):
    without_tokenizer_json("mistral4", tmp_path)
    ranks, pattern = ranks_that_merge_anything_in(TEXT), r"\p{L}+|\p{N}|[^\p{L}\p{N}]+"
    specials = "<unk>", "<s>", "</s>"
    tekken = {
        "config": {"pattern": pattern, "default_num_special_tokens": 10},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in ranks],
        "special_tokens": [{"rank": n, "token_str": each} for n, each in enumerate(specials)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    own = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    tokenizer = Tokenizer(open_checkpoint(str(tmp_path)))
    assert tokenizer.encode(TEXT) == [1, *(10 + rank for rank in own.encode(TEXT))]
    assert load_engine(tmp_path).weights_digest
