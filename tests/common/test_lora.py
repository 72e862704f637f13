"""--lora against PEFT's own output."""

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.runtime.errors import StartupError
from tests.support import models
from tests.support.adapters import adapt
from tests.support.architectures import CASES
from tests.support.engines import distance, load_engine
from tests.support.quantizers import compressed_tensors

TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {}),
        (
            "mistral",
            {
                "use_rslora": True,
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"1.mlp.up_proj": 3},
            },
        ),
        ("mistral", {"target_modules": TABLES, "modules_to_save": ["norm"]}),
        ("mistral", {"modules_to_save": TABLES}),
        ("llama-biases", {"bias": "all"}),
        ("llama-linear", {"target_modules": TABLES[:1]}),
        ("llama-linear", {"target_modules": TABLES, "ensure_weight_tying": True}),
        ("llama-linear", {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": [*TABLES, "v_proj"]}),
        ("deepseek-v4", {"target_modules": TABLES}),
        ("phi3", {}),
        ("glm", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3-moe", {"target_modules": ["q_proj", "o_proj"]}),
    ],
    ids=str,
)
def test_logits_agree_with_peft(tmp_path, name, settings):
    folder = models.save(base := CASES[name].model(), tmp_path / "base")
    oracle = adapt(base, tmp_path / "adapter", **settings)
    merged, plain = load_engine(folder, lora=str(tmp_path / "adapter")), load_engine(folder)
    assert distance(merged, oracle) < 3e-4 < distance(plain, oracle) / 100


def test_modules_may_have_the_checkpoints_names_instead(tmp_path):
    folder = models.save(base := CASES["deepseek-v4"].model(), tmp_path / "base")
    oracle = adapt(base, adapter := tmp_path / "adapter", target_modules=["lm_head"])
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name.replace("lm_head.", "head."): each for name, each in tensors.items()}, path)
    assert distance(load_engine(folder, lora=str(adapter)), oracle) < 3e-4


def test_the_digest_follows_the_adapters_weights_and_its_alpha(tiny_model, tmp_path):
    digests = [load_engine(tiny_model).weights_digest]
    for index, settings in enumerate([{}, {"seed": 1}, {"lora_alpha": 9}, {}]):
        adapt(models.random_model(), folder := tmp_path / str(index), **settings)
        digests.append(load_engine(tiny_model, lora=str(folder)).weights_digest)
    assert len(set(digests)) == 4
    assert digests[1] == digests[4]


def test_a_quantized_base_needs_a_dtype_for_the_merged_weights(tmp_path):
    base = models.random_model()
    folder = compressed_tensors(base, tmp_path / "base", "FP8_DYNAMIC")
    oracle, lora = adapt(base, tmp_path / "adapter"), str(tmp_path / "adapter")
    with pytest.raises(StartupError, match="which is quantized: give --weights-dtype"):
        load_engine(folder, lora=lora)
    assert distance(load_engine(folder, lora=lora, weights_dtype="fp32"), oracle) < 3e-4


def test_an_adapter_may_change_only_some_of_the_quantized_weights_that_are_stacked(tmp_path):
    base = models.random_model()
    folder = compressed_tensors(base, tmp_path / "base", "FP8_DYNAMIC")
    oracle = adapt(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    merged = load_engine(folder, lora=str(tmp_path / "adapter"), weights_dtype="int8")
    assert distance(merged, oracle) < distance(load_engine(folder), oracle) / 3


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ({}, {"use_dora": True}, "use_dora is True"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base model too"),
        ({}, {"lora_alpha": float("nan")}, "lora_alpha is nan"),
        ({"intermediate_size": 50}, {}, r"lora_B.weight .* \[50, 4\], but .* \[100, 4\]"),
        ({"num_hidden_layers": 3}, {}, "layers.2.* no such weight"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(
    tiny_model, tmp_path, sizes, settings, message
):
    adapt(models.random_model(**sizes), tmp_path, **settings)
    with pytest.raises(StartupError, match=message):
        load_engine(tiny_model, lora=str(tmp_path))
    with pytest.raises(StartupError, match="an adapter: give it as --lora"):
        load_engine(tmp_path)


def test_an_adapter_whose_training_diverged_is_not_merged(tiny_model, tmp_path):
    adapt(models.random_model(), tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file(tensors | {(name := max(tensors)): tensors[name] / 0}, file)
    with pytest.raises(StartupError, match=f"{name} .* not finite"):
        load_engine(tiny_model, lora=str(tmp_path))
