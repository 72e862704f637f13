"""Multi-token prediction in plain torch, as each family publishes it.

transformers runs it for only a few of them, so only the blocks inside are its own.
"""

import copy
import re
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support import models


class Published(NamedTuple):
    layers: dict
    """The settings of a model that is only its MTP blocks."""
    module: str
    """What stands for `layers.N` in those blocks' names. {n} is N, and {end} the model's layers."""
    names: list
    """Of the embedding's and the hidden state's norms, the projections, and the final norm."""


def _in(module, *names):
    return [f"{module}.{name}" for name in names]


_ONE, _USUAL = {"num_hidden_layers": 1}, ("enorm", "hnorm", "eh_proj")
_QWEN = Published(
    _ONE | {"layer_types": ["full_attention"]},
    "mtp.layers.{n}",
    _in("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
)
_DEEPSEEK = Published(
    _ONE | {"first_k_dense_replace": 0},
    "layers.{end}",
    _in("layers.{end}", *_USUAL, "shared_head.norm"),
)
_SPARSE = {
    "layer_types": ["indexed_attention"],
    "mlp_layer_types": ["sparse"],
    "indexer_types": ["full"],
}
_INDEXED = _DEEPSEEK._replace(layers=_ONE | _SPARSE)
PUBLISHED = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN),
    **dict.fromkeys(("glm4_moe", "deepseek_v3"), _DEEPSEEK),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "glm5_next_text"), _INDEXED),
    "nemotron_h": Published(
        {"layers_block_type": ["full_attention", "moe"]},
        "mtp.layers.{n}",
        [*_in("mtp.layers.0", *_USUAL), "mtp.layers.1.final_layernorm"],
    ),
    "mimo_v2_flash": Published(
        _ONE | {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        "mtp.layers.{n}",
        _in("mtp.layers.0", *_USUAL, "final_layernorm"),
    ),
    "deepseek_v4": Published(
        _ONE | {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
        "mtp.{n}",
        _in("mtp.0", "enorm", "hnorm", "e_proj", "h_proj", "norm"),
    ),
}


class _PlainResidual(torch.nn.Module):
    """In place of a hyper-connection, for a block whose streams are all equal."""

    def forward(self, streams):
        identity = torch.eye(streams.shape[2]).expand(*streams.shape[:3], -1)
        return torch.ones(streams.shape[:3]), identity, streams[:, :, 0]


class Mtp:
    @torch.no_grad()
    def __init__(self, model):
        self.model, config = model, copy.deepcopy(model.config)
        self.kind, self.published = config.model_type, PUBLISHED[config.model_type]
        config.update(self.published.layers)
        torch.manual_seed(1)
        self.blocks = models.model_for(config)
        for parameter in self.blocks.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        if self.kind == "glm5_next_text":
            [layer] = self.blocks.model.layers
            layer.attn_hc = layer.ffn_hc = _PlainResidual()
        inner = self.blocks.model
        self.final_norm = inner.norm_f if self.kind == "nemotron_h" else inner.norm
        self.norms = [copy.deepcopy(self.final_norm) for _ in range(2)]
        for norm in self.norms:
            norm.weight += 0.3 * torch.randn_like(norm.weight)
        self.join = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)

    def save(self, folder):
        """With its model, as one checkpoint."""
        self.blocks.save_pretrained(apart := folder / "mtp")
        (_, module, names), end = self.published, self.model.config.num_hidden_layers
        added = {}
        for name, tensor in load_file(apart / "model.safetensors").items():
            name = name.replace("hc_head.hc_", "layers.0.hc_head_")
            if self.kind == "mimo_v2_flash":
                name = name.replace("post_attention_layernorm", "pre_mlp_layernorm")
            if found := re.search(r"layers\.(\d+)(.*)", name):
                added[module.format(n=found[1], end=end) + found[2]] = tensor
        projections = self.join.chunk(len(names) - 3, dim=1)
        own = *(norm.weight for norm in self.norms), *projections, self.final_norm.weight
        added |= {
            f"{n.format(end=end)}.weight": t.detach() for n, t in zip(names, own, strict=True)
        }
        tensors = load_file(path := models.save(self.model, folder) / "model.safetensors")
        added = {name: tensor.to(self.model.dtype).contiguous() for name, tensor in added.items()}
        save_file({name: tensor.clone() for name, tensor in (tensors | added).items()}, path)
        models.edit_json(folder / "config.json", num_nextn_predict_layers=1)
        return folder

    @torch.no_grad()
    def draft_logits(self, tokens, count):
        """For each token of a greedy draft that follows these."""
        hidden, _ = self._run(self.model.model, input_ids=torch.tensor([tokens[:-1]]))
        following, logits = list(tokens[1:]), []
        for _ in range(count):
            embedded = self.norms[0](
                self.model.model.get_input_embeddings()(torch.tensor([following]))
            )
            if hidden.dim() == 4:
                embedded = embedded[:, :, None].expand_as(hidden)
            joined = torch.cat([embedded, self.norms[1](hidden)], -1) @ self.join.T
            passed_on, out = self._run(self.blocks.model, joined)
            logits.append(self.model.lm_head(out[0, -1]))
            hidden = torch.cat([hidden, passed_on[:, -1:]], 1)
            following.append(int(logits[-1].argmax()))
        return torch.stack(logits)

    def _run(self, model, x=None, **inputs):
        """Returns what is passed on to the next token, and the final hidden state.

        DeepSeek V4 takes and passes on all of its streams.
        """
        if self.kind != "deepseek_v4":
            return (model(inputs_embeds=x, **inputs, use_cache=False).last_hidden_state,) * 2
        head = mock.patch.object(model.hc_head, "forward", wraps=model.hc_head.forward)
        with head as seen, model.layers[0].register_forward_pre_hook(lambda *_: x):
            embedded = None if x is None else x[:, :, 0]
            out = model(inputs_embeds=embedded, **inputs, use_cache=False).last_hidden_state
        return seen.call_args.args[0], out
