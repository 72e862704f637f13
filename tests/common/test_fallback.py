"""Unlisted architectures run on transformers' own code, or are refused with the reason."""

from pathlib import Path

import pytest

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.loaders import check_config
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.backends import CUDA
from tests.support import models
from tests.support.engines import distance, generate, load_engine, prompt_of

AWQ = {"quant_method": "awq"}
UNLISTED = {
    "olmo2": {},
    "gpt_neox": {"num_key_value_heads": None},
    "starcoder2": {"sliding_window": 9},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "cohere2": {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
        "logit_scale": 1.0,
    },
    "granitemoe": {"attention_multiplier": 0.5, "residual_multiplier": 0.5},
    "phi": {},
    "phimoe": {"num_local_experts": 4, "sliding_window": 9},  # Only its mask knows the window.
    "llama": {"hidden_act": "relu"},
}


@pytest.mark.parametrize("kind", UNLISTED)
def test_logits_agree_with_transformers_alone_and_in_a_batch(tmp_path, caplog, kind):
    oracle = models.random_model(kind, **UNLISTED[kind])
    engine = load_engine(models.save(oracle, tmp_path), chunk_tokens=30)
    assert "SLOWER" in caplog.text
    assert "transformers" in engine.runner.numerics
    assert distance(engine, oracle) < 2e-4
    requests = [EngineRequest(prompt_of(n, n), SamplingParams(max_tokens=5)) for n in (1, 40, 7)]
    assert generate(engine, *requests) == [generate(engine, request)[0] for request in requests]


def test_overwriting_its_file_does_not_change_a_loaded_model(tmp_path):
    engine = load_engine(models.save(oracle := models.random_model("olmo2"), tmp_path))
    with (file := tmp_path / "model.safetensors").open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert distance(engine, oracle) < 2e-4


@pytest.mark.thorough
def test_logits_agree_on_triton(tmp_path):
    pytest.importorskip("triton")
    folder = models.save(oracle := models.random_model("olmo2"), tmp_path)
    engine = load_engine(folder, CUDA, max_num_seqs=1, chunk_tokens=15)
    assert distance(engine, oracle, 12, 2) < 2e-4


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("granite_swa", {}, "sinks"),
        ("bloom", {}, "takes no positions"),
        ("xglm", {}, "cannot take another attention"),
    ],
)
def test_what_paged_attention_cannot_do_is_refused(tmp_path, kind, settings, reason):
    with pytest.raises(StartupError, match=f"{kind}.*{reason}"):
        load_engine(models.save(models.random_model(kind, **settings), tmp_path))


def test_a_model_whose_tokens_meet_outside_attention_is_found_out(tmp_path, monkeypatch):
    oracle = models.random_model("olmo2")
    monkeypatch.setattr(type(oracle.model.layers[0].mlp), "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(StartupError, match="more than causal attention"):
        load_engine(models.save(oracle, tmp_path))


@pytest.mark.parametrize(
    "flags",
    [{"tensor_parallel": 2}, {"weights_dtype": "int8"}, {"lora": "."}, {"speculate": "ngram"}],
)
def test_flags_that_need_our_own_layers_are_refused(tmp_path, flags):
    with pytest.raises(StartupError, match=f"rules out --{next(iter(flags)).replace('_', '-')}"):
        load_engine(models.save(models.random_model("olmo2"), tmp_path), **flags)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "glm4_moe_lite"}, "latent attention"),
        ({"model_type": "moshi"}, "sound"),
        ({"architectures": ["ChatGLMModel"], "model_type": "chatglm"}, "remote code"),
        ({"architectures": ["Olmo2Model"], "model_type": "olmo2"}, "not a decoder"),
        ({"model_type": "olmoe", "quantization_config": AWQ}, "cannot have quantized"),
        ({"model_type": "gpt2", "n_embd": None}, "n_embd.*expected int"),
        ({"model_type": "olmo2", "hidden_act": "sliu"}, "hidden_act is 'sliu', not one of .*silu"),
    ],
)
def test_the_config_alone_shows_what_is_refused_even_if_only_by_a_default(config, reason):
    with pytest.raises(StartupError, match=reason):
        check_config(Checkpoint(Path(), config))
