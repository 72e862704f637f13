"""Each kind of checkpoint through the split, in real processes."""

import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.quantized_kv.code import is_codable
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import generate, load_engine
from tests.support.fleet import Fleet
from tests.support.quantizers import compressed_tensors
from tests.support.streams import PROMPT, in_background

SAMPLING = {"max_tokens": 16, "temperature": 1, "seed": 3, "frequency_penalty": 0.2}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("llama-3", "llama-linear")]
)
def test_a_family_keeps_the_bits_of_a_lone_engine_with_everything_on_at_once(tmp_path, name):
    """Two ranks, the split, unlike blocks, quantized KV, drafts, a resume, the cache and a disk."""
    model, folder = CASES[name].model(), tmp_path / "model"
    if name == "mistral":
        model = models.random_model(name, intermediate_size=64, head_dim=32, **CASES[name].features)
        compressed_tensors(model, folder, "W4A16_ASYM", group_size=32)
    else:
        models.save(model.bfloat16(), folder)
    shape = load_engine(folder).profile.shape
    kv_dtype = "fp8" if is_codable(shape.head_dim) and is_codable(shape.value_dim) else "fp16"
    request = EngineRequest(PROMPT, SamplingParams(top_logprobs=0, **SAMPLING))
    [picks] = generate(load_engine(folder, kv_dtype=kv_dtype), request)
    expected = [pick.logprob for pick in picks[0]]
    with Fleet(folder) as fleet:
        flags = f"--kv-dtype {kv_dtype} --kv-disk-dir {tmp_path / 'kv'}"
        size = 7 * CASES[name].block_multiple
        fleet.start_with("always_drafts", "decode0")
        fleet.add_worker(
            "prefill0", f"{flags} --tensor-parallel 2 --block-size {size} --chunk-tokens 30"
        )
        fleet.add_worker("decode0", f"{flags} --speculate {folder}")
        client = fleet.client = fleet.add_gateway()

        def serve():
            answer = client.choice(PROMPT, ignore_eos=True, logprobs=0, **SAMPLING)
            return answer["logprobs"]["token_logprobs"]

        fleet["decode0"].switch("killed_midway").touch()
        served = in_background(serve)
        assert fleet["decode0"].exit_code() == -signal.SIGKILL
        fleet["decode0"].start()
        assert served.result() == serve() == expected
        assert client.prompt_tokens("decode") == 0 < client.total("prompt_tokens_cached")
        assert any(fleet.status("decode0")["acceptance"]["accepted"])


def worst_greedy_token(model, prompt):
    """How far below the best logit of fp32 transformers it is."""
    with Fleet(model) as fleet:
        client = fleet.start()
        oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        answer = client.choice(prompt, max_tokens=16, ignore_eos=True)["token_ids"]
        assert client.total("kv_bytes_received") > 0 == client.prompt_tokens("decode")
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + answer[:-1]])).logits[0, -16:]
    return float((logits.amax(-1) - logits[range(16), answer]).max())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["olmo2", "starcoder2"])
def test_an_unlisted_architecture(tmp_path, kind):
    assert worst_greedy_token(models.save(models.random_model(kind), tmp_path), PROMPT) < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        ("distilbert/distilgpt2", 1e-3),
        ("openai-community/gpt2", 1e-3),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", 0.3),
    ],
)
def test_a_real_model(model, tolerance):
    prompt = AutoTokenizer.from_pretrained(model).encode(f"{pytest.raises.__doc__[:300]}")
    assert worst_greedy_token(model, prompt) < tolerance
