"""Multi-token prediction in plain torch, as Qwen 3.5 and Nemotron 3 publish it.

transformers drops those weights, so only the blocks inside are its own.
"""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import models

# For each family: the layers of a model that is only its MTP blocks, and the published names of the
# norms of the embedding and of the hidden state, of the projection, and of the final norm.
_QWEN = (
    {"layer_types": ["full_attention"], "num_hidden_layers": 1},
    ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"],
)
_NEMOTRON = (
    {"layers_block_type": ["full_attention", "moe"]},
    ["layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm"],
)


class Mtp:
    @torch.no_grad()
    def __init__(self, model):
        self.model, config = model, copy.deepcopy(model.config)
        is_qwen = config.model_type != "nemotron_h"
        layers, self.names = _QWEN if is_qwen else _NEMOTRON
        config.update(layers)
        torch.manual_seed(1)
        self.blocks = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for parameter in self.blocks.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        self.final_norm = self.blocks.model.norm if is_qwen else self.blocks.model.norm_f
        self.norms = [copy.deepcopy(self.final_norm) for _ in range(2)]
        for norm in self.norms:
            norm.weight += 0.3 * torch.randn_like(norm.weight)
        self.join = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)

    def save(self, folder):
        """With its model, as one checkpoint."""
        self.blocks.save_pretrained(apart := folder / "mtp")
        blocks = load_file(apart / "model.safetensors").items()
        added = {f"mtp.layers.{n.split('layers.')[1]}": t for n, t in blocks if "layers." in n}
        own = *(norm.weight for norm in self.norms), self.join, self.final_norm.weight
        added |= {f"mtp.{n}.weight": t.detach() for n, t in zip(self.names, own, strict=True)}
        tensors = load_file(path := models.save(self.model, folder) / "model.safetensors")
        added = {name: tensor.to(self.model.dtype) for name, tensor in added.items()}
        save_file({name: tensor.clone() for name, tensor in (tensors | added).items()}, path)
        return folder

    @torch.no_grad()
    def draft_logits(self, tokens, count):
        """For each token of a greedy draft that follows these."""
        hidden = self.model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following, logits = list(tokens[1:]), []
        for _ in range(count):
            embedded = self.model.get_input_embeddings()(torch.tensor([following]))
            joined = torch.cat([self.norms[0](embedded), self.norms[1](hidden)], -1) @ self.join.T
            out = self.blocks.model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            logits.append(self.model.lm_head(out).flatten())
            hidden = torch.cat([hidden, out], 1)
            following.append(int(logits[-1].argmax()))
        return torch.stack(logits)
