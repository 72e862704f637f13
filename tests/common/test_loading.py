import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import share_cores, size_engine
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.engines import generate, load_engine


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "state_size is 16.*recurrent state"),
        ({"model_type": "llama9"}, "'llama9'.*remote code is never run"),
        ({"model_type": None}, "no model_type"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention layers"),
        ({"mamba_d_state": 16}, "mamba_d_state is 16, so it keeps recurrent state"),
        ({"kv_lora_rank": 512}, "latent attention"),
        ({"vision_config": {"depth": 2}}, "takes images"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes', not one of"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "version is 'gemv'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type is 'spiral'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "Missing required keys.*low_freq_factor"),
        ({"rope_parameters": {"type": "spiral", "rope_type": None}}, "rope_type is 'spiral'"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({"hidden_size": "wide", "head_dim": None}, "hidden_size is 'wide'"),
        ({"num_attention_heads": 0, "head_dim": None}, "num_attention_heads is 0"),
    ],
)
def test_unsupported_models_are_refused_by_name_without_their_weights(folder, change, named):
    (folder / "model.safetensors").unlink()
    models.edit_json(folder / "config.json", **change)
    with pytest.raises(StartupError, match=named):
        load_engine(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lack the tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(5), r"model.norm.weight.*\[5\].*\[96\]"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(5), "no use for tensor.*q_norm"),
        ("model.layers.2.mlp.up_proj.weight", torch.ones(5), r"no use for tensor.*layers\.2"),
        ("model.embed_norm.weight", torch.ones(96), "no use for tensor model.embed_norm"),
        ("lm_head.bias", torch.ones(261), "no use for tensor lm_head.bias"),
        ("logit_scale", torch.ones(1), "no use for tensor logit_scale"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, message):
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file(
        {k: v.clone() for k, v in tensors.items() if v is not None}, folder / "model.safetensors"
    )
    with pytest.raises(StartupError, match=message):
        load_engine(folder)


def test_tensors_that_take_no_part_are_left_out_and_logged(tiny_model, folder, caplog):
    names = ["v_head.summary.weight", "v_head.summary.bias", "reward.0.weight"]
    names += ["model.value_head.weight", "model.layers.2.eh_proj.weight"]
    # Together they outnumber the model's own weights, and must not decide its dtype.
    extra = {name: torch.ones(100_000) for name in names}
    extra["model.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    models.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    plain, trained = load_engine(tiny_model), load_engine(folder)
    request = EngineRequest(range(20), SamplingParams(8, top_logprobs=2))
    assert generate(trained, request) == generate(plain, request)
    assert trained.weights_digest == plain.weights_digest
    [line] = [message for message in caplog.messages if "left out" in message]
    assert all(name in line for name in names)


def test_a_truncated_shard_is_named(folder):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(StartupError, match=r"cannot read the weights shard.*model\.safetensors"):
        load_engine(folder)


def test_the_weights_digest_follows_the_values_and_not_the_sharding(tiny_model, tmp_path):
    model = models.random_model().bfloat16()
    sharded = models.save(model, tmp_path / "sharded", max_shard_size="50KB")
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] += 1
    changed = models.save(model, tmp_path / "changed")
    digests = [load_engine(folder).weights_digest for folder in (tiny_model, sharded, changed)]
    assert digests[0] == digests[1] != digests[2]


def test_random_weights_need_no_file_and_are_the_same_each_time(folder):
    stored = load_engine(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="--load-format random needs no weights"):
        load_engine(folder)
    one, other = (load_engine(folder, load_format="random") for _ in range(2))
    assert one.weights_bytes == stored.weights_bytes
    assert one.weights_digest == other.weights_digest != stored.weights_digest
    request = EngineRequest([1, 2, 3], SamplingParams(max_tokens=20, top_logprobs=0))
    [picks] = generate(one, request)
    assert [picks] == generate(other, request)
    assert len({pick.logprob for pick in picks[0]}) == 20


def test_a_config_saved_by_notepad_is_the_same_config(tiny_model, folder):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=4)
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    clean, saved = (open_checkpoint(str(each)) for each in (tiny_model, folder))
    assert saved.config_digest() == clean.config_digest()


def test_a_path_that_is_not_a_folder_and_a_revision_of_one_are_refused(folder):
    with pytest.raises(StartupError, match="is not a folder"):
        open_checkpoint(str(folder / "absent"))
    with pytest.raises(StartupError, match="--revision is 'v2'"):
        open_checkpoint(str(folder), "v2")


def capacity(free_mib=1100, on_gpu=False, working_mib=0, **flags):
    memory = {"weights_bytes": 100 << 20, "total_memory": 2000 << 20, "free_memory": free_mib << 20}
    memory["working_bytes"] = working_mib << 20
    return size_engine(
        EngineSettings(**flags), 16 << 10, on_gpu=on_gpu, model_context=8192, **memory
    )


@pytest.mark.parametrize(
    ("flags", "tokens", "context"),
    [
        ({}, 204_800, 8192),
        ({"workers_on_host": 4}, 35_840, 8192),
        ({"free_mib": 100_000, "max_num_seqs": 999}, 1 << 20, 8192),
        ({"free_mib": 130}, 8192, 8192),
        ({"free_mib": 108}, 4096, 4096),
        ({"max_num_seqs": 2, "max_model_len": 100}, 224, 100),
        ({"kv_tokens": 1000}, 992, 992),
        ({"gpu_memory_utilization": 0.25}, 409_600, 8192),
        ({"on_gpu": True}, 911_360, 8192),
        ({"on_gpu": True, "workers_on_host": 4}, 358_400, 8192),
        ({"on_gpu": True, "workers_on_host": 4, "working_mib": 300}, 102_400, 8192),
    ],
)
def test_pool_sizes(flags, tokens, context):
    sized = capacity(**flags)
    assert (sized.blocks * sized.block_size, sized.max_context) == (tokens, context)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_tokens": 15}, "--kv-tokens 15 with --block-size 16"),
        ({"kv_tokens": 64, "max_model_len": 100}, "--kv-tokens 64.*--max-model-len 100"),
        ({"max_model_len": 9000}, "--max-model-len is 9000, above the model's 8192"),
        ({"gpu_memory_utilization": 0.01}, "--gpu-memory-utilization 0.01"),
        ({"kv_tokens": 64, "gpu_memory_utilization": 0.5}, "give one"),
        ({"kv_tokens": 10**7}, "--kv-tokens 10000000 needs 9.54 GiB"),
        ({"free_mib": 50}, "needs 0.10 GiB for its weights, but the free memory is 0.05 GiB"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, message):
    with pytest.raises(StartupError, match=message):
        capacity(**flags)


@pytest.mark.parametrize(
    ("flags", "own", "most"),
    [
        ({}, 4, 8),
        ({"workers_on_host": 16}, 1, 8),
        ({"no_borrow_cores": True}, 4, 4),
        ({"threads": 3}, 3, 3),
        ({"cores_file": None}, 4, 4),
    ],
)
def test_shares_of_the_cores(tmp_path, flags, own, most):
    settings = EngineSettings(**{"workers_on_host": 2, "cores_file": tmp_path / "cores"} | flags)
    cores = share_cores(settings, 8)
    assert (cores.own, cores.most) == (own, most)


def test_a_split_of_a_model_that_fits_only_once_starts_if_its_weights_are_shared(
    tiny_model, tmp_path
):
    def capacity(cache, times_the_weights):
        settings = EngineSettings(workers_on_host=2, weights_cache=str(cache))
        profile = MemoryProfile(open_checkpoint(str(tiny_model)), settings, "reference")
        return profile.capacity(1 << 30, int(times_the_weights * profile.weights_bytes))

    assert capacity(tmp_path, 1.9).max_context > 0
    with pytest.raises(StartupError, match="leaves room for"):
        capacity("off", 1.9)
    assert capacity(tmp_path, 1000) == capacity("off", 1000)


def test_a_cores_file_that_holds_something_else_is_left_alone(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(StartupError, match=r"--cores-file .*notes: it holds 4 bytes"):
        share_cores(EngineSettings(cores_file=notes), 8)
    assert notes.read_text() == "mine"
