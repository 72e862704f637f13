"""EAGLE-3 and DFlash drafters, made and run by the speculators library."""

import functools
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from tests.support import models
from tests.support.quantizers import LIBRARIES

TAPS = [2, 0, 1]


@functools.cache
def library():
    if not (folder := LIBRARIES.with_name("speculators")).is_dir():
        pytest.skip(f"needs {folder}")
    sys.path.append(str(folder))
    for_training = dict.fromkeys(("datasets", "hs_connectors"), mock.MagicMock())
    sys.modules.update(for_training)
    try:
        import speculators.models
    finally:
        for name in for_training:
            del sys.modules[name]
    return speculators


class Drafter:
    """For `model`, with random weights. `layers` has the settings of its own layers."""

    @torch.no_grad()
    def __init__(self, kind, model, layers=None, **settings):
        found, self.model, config = library(), model, model.config
        sizes = {name: getattr(config, name) for name in ("hidden_size", "vocab_size", "head_dim")}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 50}
        own = AutoConfig.for_model(
            **{"model_type": "qwen3", "num_hidden_layers": 1} | sizes | (layers or {})
        )
        own._attn_implementation = "eager"
        settings = {
            "transformer_layer_config": own,
            "draft_vocab_size": config.vocab_size,
        } | settings
        torch.manual_seed(2)
        if kind == "eagle3":
            about = found.models.Eagle3SpeculatorConfig(
                eagle_aux_hidden_state_layer_ids=TAPS, **settings
            )
            self.own = found.models.Eagle3DraftModel(about).eval()
        else:
            about = found.models.DFlashSpeculatorConfig(
                aux_hidden_state_layer_ids=TAPS, mask_token_id=259, **settings
            )
            self.own = found.models.DFlashDraftModel(about).eval()
        for name, parameter in self.own.named_parameters():
            parameter.copy_(0.15 * torch.randn_like(parameter) + ("norm" in name))
        self.tokens = torch.randperm(config.vocab_size)[: about.draft_vocab_size].sort().values
        """Those that it knows."""
        if self.own.use_draft_vocab:
            self.own.d2t.copy_(self.tokens - torch.arange(len(self.tokens)))
        elif kind == "dflash":
            self.own.lm_head.weight.copy_(model.lm_head.weight)
        if not settings.get("embed_requires_grad"):
            self.own.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
        self.draft_logits = self._of_eagle if kind == "eagle3" else self._of_dflash

    def save(self, folder):
        self.own.save_pretrained(folder)
        return str(folder)

    def _tapped(self, tokens):
        """transformers would give the last one after the final norm."""
        with mock.patch.object(self.model.model.norm, "forward", lambda x: x):
            states = self.model.model(
                torch.tensor([tokens]), output_hidden_states=True, use_cache=False
            )
        return torch.cat([states.hidden_states[number] for number in TAPS], -1)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def _of_eagle(self, tokens, count):
        """Its training pass takes each step's next token from the input, so that grows in turn."""
        hidden, following, logits = self._tapped(tokens[:-1]), list(tokens[1:]), []
        last, outputs = len(following) - 1, []
        hook = self.own.lm_head.register_forward_hook(lambda _, __, out: outputs.append(out))
        for step in range(count):
            padded = torch.nn.functional.pad(hidden, (0, 0, 0, step))
            ids = torch.tensor([following])
            self.own(padded, ids, torch.zeros_like(ids), ttt_steps=step + 1)
            logits.append(outputs[-1][0, last])
            following.append(int(self.tokens[logits[-1].argmax()]))
        hook.remove()
        return torch.stack(logits)

    @torch.no_grad()
    def _of_dflash(self, tokens, count):
        ids, hidden = torch.tensor([tokens + [0] * self.own.block_size]), self._tapped(tokens)
        hidden = torch.nn.functional.pad(hidden, (0, 0, 0, self.own.block_size))
        anchor = torch.tensor([len(tokens) - 1]), torch.tensor([True])
        with mock.patch("speculators.models.dflash.core.select_anchors", return_value=anchor):
            unused = hidden[..., : self.own.hidden_size]
            _, logits, *_ = self.own._backbone_forward(
                hidden, ids, torch.ones_like(ids), unused, torch.zeros_like(ids), max_anchors=1
            )
        return logits[0, not self.own.config.sample_from_anchor :][:count]


SLIDING = {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 11}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}
DRAFTERS = {
    "eagle": (
        "eagle3",
        {"model_type": "llama"},
        {"draft_vocab_size": 100, "norm_before_residual": True},
    ),
    "eagle-normed": ("eagle3", {}, {"norm_before_fc": True, "embed_requires_grad": True}),
    "eagle-3.1": ("eagle3", {}, {"fc_norm": True, "norm_output": True}),
    "dflash": ("dflash", SLIDING, {"block_size": 6}),
    "dflash-anchor": (
        "dflash",
        SLIDING,
        {"draft_vocab_size": 100, "sample_from_anchor": True, "sliding_window_non_causal": True},
    ),
}


def saved(tmp_path, name, model=None, **own_layers):
    kind, layers, settings = DRAFTERS[name]
    drafter = Drafter(kind, model or models.random_model(), layers | own_layers, **settings)
    return (
        drafter,
        models.save(drafter.model, tmp_path / "model"),
        drafter.save(tmp_path / "drafter"),
    )
