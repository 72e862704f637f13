"""Quantized checkpoints, packed by each format's own library.

Each function leaves the model that it is given holding the dequantized weights.
"""

import contextlib
import copy
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import models

LIBRARIES = Path(__file__).parents[2] / "build/tools/quantizers"  # .ci/run puts them there.


def _projections(model):
    linears = (
        (name, each) for name, each in model.named_modules() if "_proj" in name or "_linear" in name
    )
    return dict(linears)


@torch.no_grad()
def compressed_tensors(model, folder, preset, **changes):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, quantized = quantization.preset_name_to_scheme(preset, ["Linear"]), copy.deepcopy(model)
    numbers = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(quantized, config)
    for name, module in _projections(quantized).items():
        rows, groups = torch.atleast_2d(module.weight_scale).shape
        blocks = module.weight.view(rows, -1, groups, module.in_features // groups)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), numbers)
        scale = scale.half().float().view_as(module.weight_scale)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero.view_as(scale)
        rounded = quantization.fake_quantize(module.weight, scale, zero.view_as(scale), numbers)
        model.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    compressor.update_config(models.save(quantized, folder))
    return folder


def compressed_fp4(model, folder, preset, only=""):
    """It works on the stored tensors whose names contain `only`, such as the experts'."""
    return _save(model, folder, *_fp4_packer(preset), only)


def _fp4_packer(preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    kind = f"{preset[:5].lower()}-pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(kind)

    def pack(weight):
        tensors = {"weight": weight.clone()}
        if preset.startswith("NV"):
            tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        groups = weight.unflatten(1, (-1, scheme.weights.group_size))
        tensors["weight_scale"], _ = calculate_qparams(
            groups.amin(-1), groups.amax(-1), scheme.weights, tensors.get("weight_global_scale")
        )
        packed = compressor.compress(tensors, scheme)
        scale, whole = tensors["weight_scale"], tensors.get("weight_global_scale")
        weight.copy_(
            quantization.fake_quantize(weight, scale, None, scheme.weights, global_scale=whole)
        )
        return packed

    config = quantization.QuantizationConfig(config_groups={"all": scheme}, format=kind)
    return pack, config.model_dump(mode="json")


def gpt_oss_mxfp4(model, folder):
    """Returns transformers' reading of the folder."""
    from transformers import Mxfp4Config

    tensors = load_file(path := models.save(model, folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        stacked = tensors.pop(name).mT
        codes, scales = _mxfp4(stacked.flatten(0, 1))
        tensors[f"{name}_blocks"] = codes.view(*stacked.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.view(*stacked.shape[:2], -1)
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    models.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return _read_back(model, folder, Mxfp4Config(dequantize=True))


def deepseek_mxfp4(model, folder, block=()):
    """As DeepSeek V4 is published: its experts, and with a `block` its other large matrices in FP8.

    Returns transformers' reading of the folder.
    """
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    about = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": block or (128, 128)}
    to_fp8 = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(**about)))
    tensors, packed = load_file(path := models.save(model, folder) / "model.safetensors"), {}
    for name, tensor in tensors.items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        name = name.replace("attn.norm", "attn.kv_norm").replace("hc_head.hc_", "hc_head_")
        if ".experts." in name:
            codes, scales = _mxfp4(tensor)
            codes = codes.view(torch.int8)
        elif block and re.search(r"(attn\.wkv|w[qo]_[ab]|shared_experts\.w\d)\.weight", name):
            codes, scales = to_fp8.convert({"a.weight": [tensor]}).values()
        else:
            packed[name] = tensor.clone()
            continue
        packed |= {
            name: codes,
            name.replace(".weight", ".scale"): scales.view(torch.float8_e8m0fnu),
        }
    save_file(packed, path)
    models.edit_json(folder / "config.json", quantization_config=about, expert_dtype="fp4")
    return _read_back(model, folder, FineGrainedFP8Config(**about, dequantize=True))


def _read_back(model, folder, quantization):
    read, report = type(model).from_pretrained(
        folder,
        quantization_config=quantization,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    return read.float()  # Some versions unpack to bf16, which holds these numbers exactly.


def _mxfp4(weight):
    """transformers packs it only on a GPU. The codes and scales are the same in every layout."""
    packed = _fp4_packer("MXFP4A16")[0](weight.contiguous())
    return packed["weight_packed"], packed["weight_scale"]


def modelopt(model, folder, recipe):
    if not (library := LIBRARIES.with_name("modelopt")).is_dir():
        pytest.skip(f"needs {library}")
    source = models.save(model, folder / "floats")
    path = os.pathsep.join([str(library), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.support.modelopt_export", source, folder, recipe]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    model.load_state_dict(type(model).from_pretrained(source).state_dict())
    models.save_tokenizer(folder)
    return folder


def fp8(model, folder, scale_fmt="float", **more):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(
        quantization_config=FineGrainedFP8Config(weight_block_size=(32, 64), scale_fmt=scale_fmt)
    )

    def pack(weight):
        tensors = Fp8Quantize(quantizer).convert({"a.weight": [weight]})
        weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32))
        return {name.removeprefix("a."): tensor for name, tensor in tensors.items()}

    return _save(model, folder, pack, quantizer.quantization_config.to_dict() | more)


def awq(model, folder, group):
    with _module_of("awq.modules.linear.gemm") as library:

        def pack(weight):
            groups = weight.unflatten(1, (-1, group))
            scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float().T
            zeros = (-groups.amin(-1).T / scales).round()
            scale, zero = scales.T[..., None], zeros.T[..., None]
            groups.copy_(((groups / scale + zero).round().clamp(0, 15) - zero) * scale)
            return library.WQLinear_GEMM.from_linear(
                _linear(weight), 4, group, False, scales, zeros
            ).state_dict()

        return _save(
            model,
            folder,
            pack,
            {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"},
        )


def gptq(model, folder, bits, group, *, sym=True, desc_act=False, v2=False):
    with (
        _module_of("auto_gptq.quantization.gptq") as algorithm,
        _module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda") as library,
        mock.patch("torch.cuda.synchronize"),
    ):

        def pack(weight):
            solver, (outputs, inputs) = (
                algorithm.GPTQ(linear := _linear(weight.clone())),
                weight.shape,
            )
            solver.quantizer.configure(bits, perchannel=True, sym=sym)
            solver.add_batch(torch.randn(300, inputs, generator=torch.manual_seed(0)), None)
            found = solver.fasterquant(group_size=group, actorder=desc_act)
            packed = library.QuantLinear(bits, group, inputs, outputs, bias=False)
            packed.pack(linear, *found)
            packed.scales = packed.scales.half().float()
            weight.copy_(packed(torch.eye(inputs)).T)
            packed.half()
            packed.qzeros += 0x11111111 * v2  # AutoGPTQ never wrote this form.
            return packed.state_dict()

        config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
        return _save(
            model, folder, pack, config | {"checkpoint_format": "gptq_v2"} if v2 else config
        )


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


@torch.no_grad()
def _save(model, folder, pack, config, only=""):
    """It works on the stored tensors, where each expert has its own."""
    path = models.save(model, folder) / "model.safetensors"
    floats, packed = {name: each.clone() for name, each in load_file(path).items()}, {}
    for name, tensor in floats.items():
        is_large = (
            name.endswith(("_proj.weight", "_proj_qkvz.weight", "_mqa.weight")) and only in name
        )
        parts = pack(tensor) if is_large else {name.rpartition(".")[2]: tensor}
        packed |= {
            f"{name.rpartition('.')[0]}.{part}": each.contiguous() for part, each in parts.items()
        }
    save_file(floats, path)
    model.load_state_dict(type(model).from_pretrained(folder).state_dict())
    save_file(packed, path)
    models.edit_json(folder / "config.json", quantization_config=config)
    return folder


@contextlib.contextmanager
def _module_of(name):
    """Without running its packages' own code, which fails beside today's transformers."""
    parts = name.split(".")
    if not (LIBRARIES / parts[0]).is_dir():
        pytest.skip(f"needs {parts[0]} in {LIBRARIES}")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(path := ".".join(parts[:count]), ModuleType(path))
        package.__path__ = [str(LIBRARIES.joinpath(*parts[:count]))]
    try:
        yield importlib.import_module(name)
    finally:  # Or PEFT would find them.
        for each in [each for each in sys.modules if each.split(".")[0] == parts[0]]:
            del sys.modules[each]
