"""PEFT adapters with random weights, and ways to serve them."""

import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from kvrelay.scheduler.request import Adapter
from kvrelay_gateway.cluster.adapter_files import describe_adapter


def adapt(model, folder, seed=0, **settings):
    """Changes the model in place, and returns it as PEFT runs it."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
        adapted = get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()


def projections_of(model):
    """The names of all that PEFT can adapt, but for the LM head."""
    beyond_peft = "lm_head", "mixer.out_proj", "o_a_proj", "router"
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(beyond_peft)
    ]


def page_in(engine, folder, evicted=()):
    """Puts it in an engine's memory. Returns what a request names it by."""
    given, resident = describe_adapter(folder), engine.runner.adapters
    file = folder / "adapter_model.safetensors"
    resident.put(given.digest, resident.reader.read(given.config, file), evicted)
    return Adapter(given.digest, given.config, given.file_bytes, given.parameters)
