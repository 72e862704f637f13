"""Quantizes the model in one folder into another, with ModelOpt. It patches transformers, so it
runs in a process of its own. The first folder is left with the dequantized weights.
"""

import copy
import sys

import modelopt.torch.quantization as quantization
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def main(source, target, recipe):
    model = AutoModelForCausalLM.from_pretrained(source)
    config = copy.deepcopy(getattr(quantization, recipe))
    # MXFP4 needs no calibration, and running a model in it would need a GPU.
    calibrate = None if "MXFP4" in recipe else lambda model: model(torch.arange(64)[None])
    quantization.quantize(model, config, calibrate)
    export_hf_checkpoint(model, export_dir=target)
    floats, stored = (load_file(f"{folder}/model.safetensors") for folder in (source, target))
    for name, tensor in floats.items():
        stacked = tensor.dim() == 3  # As [experts, inputs, outputs].
        prefix = f"{name}_weight" if stacked else name
        if (scale := stored.get(f"{prefix}_scale")) is None:
            continue
        second = stored.get(f"{prefix}_scale_2")
        if stored[name].dtype != torch.uint8:
            floats[name] = stored[name].float() * scale
            continue
        codes, scale = (each.mT.contiguous() if stacked else each for each in (stored[name], scale))
        kind, group = (MXFP4QTensor, 32) if second is None else (NVFP4QTensor, 16)
        packed = kind((tensor.mT if stacked else tensor).shape, torch.float32, codes)
        unpacked = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: group})
        floats[name] = (unpacked.mT if stacked else unpacked).contiguous()
    save_file({name: each.clone() for name, each in floats.items()}, f"{source}/model.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
