"""Each family still gives the bits that the release which first served it gave.

Stored KV and mixed clusters depend on that. The digests are of random weights, which are the same
on every machine.
"""

import hashlib
import json
from pathlib import Path

import pytest

from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support.engines import C_BACKENDS, generate, load_engine, prompt_of

RELEASED = json.loads(Path(__file__).with_name("samples").joinpath("bits-cpu-2.json").read_text())
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        *((name, "bf16", each["digest"]) for name, each in RELEASED.items()),
        ("gemma2", "fp8", "a848dec889d2a41f"),
    ],
)
def test_tokens_and_logprobs_are_those_of_the_release(tmp_path, name, dtype, expected):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED[name]["config"]))
    sampling = SamplingParams(12, temperature=0.9, logit_bias={7: 2.1}, top_logprobs=2, **PENALTIES)
    for backend in C_BACKENDS:
        engine = load_engine(tmp_path, backend, load_format="random", weights_dtype=dtype)
        [picks] = generate(engine, EngineRequest(prompt_of(270), sampling))
        scored = [(each.token, each.logprob, each.top, each.rank) for each in picks[0]]
        digest = hashlib.sha256(json.dumps(scored).encode()).hexdigest()[:16]
        assert digest == expected, backend


@pytest.mark.parametrize(
    ("dtype", "numerics"),
    [("bf16", "cpu-2"), ("fp8", "cpu-2"), ("int8", "cpu-2+q2"), ("int4", "cpu-2+q2")],
)
def test_only_integer_weights_have_another_numerics_id_than_released(tiny_model, dtype, numerics):
    assert load_engine(tiny_model, weights_dtype=dtype).runner.numerics == numerics
